"""What a run finds out about a pretrained model before it trains. The oracle is the plain model."""

import pytest
import torch
import transformers as tf
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

import revformer
from revformer import ConfigError
from revformer.hf.body import longest_input
from revformer.hf.hub import Source
from revformer.hf.pretrained import PretrainedLM
from revformer.models.config import ModelConfig
from revformer.reversible.layers import rewound_layers
from revformer.runs.opening import open_task
from revformer.runs.train import build_model, run
from revformer.training.checkpoints.format import find_checkpoint
from tests.hf import test_heads
from tests.hf.shrinking import tiny_model
from tests.hf.test_finetune import finetune, settings, write_chats, write_text
from tests.hf.tiny import rewind_for_training, save_base, save_tokenizer
from tests.support import assert_equal, slow
from tests.tiny_runs import column, configure, weights

LORA = "model.lora_rank=2", "optim.lr=0.01", "optim.decay_steps=4", "trainer.sample=false"


def tiny_base(folder, name, auto=tf.AutoModelForCausalLM):
    save_tokenizer(folder)
    tiny_model(auto, name).save_pretrained(folder)
    return folder


def adapted(folder, **options):
    model = PretrainedLM(ModelConfig(pretrained=str(folder), lora_rank=2, **options))
    return {name.partition(".1.")[2].partition(".lora_")[0] for name in model.state_dict()} - {""}


@pytest.mark.parametrize("dtype", ["fp32", "bf16", *slow("int8")])
@pytest.mark.parametrize(("name", "changes"), [("roberta", {}), ("llama", {"is_causal": False})])
def test_a_model_that_reads_ahead_is_refused_as_a_language_model(name, changes, dtype, tmp_path):
    base, keys = save_base(tmp_path / "base", name, **changes), (*LORA, f"model.base_dtype={dtype}")
    with pytest.raises(ConfigError, match="sees the later ones"):
        finetune(tmp_path / "run", base, write_text(tmp_path), *keys)


@pytest.mark.parametrize("task", ["classification", "tagging"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_padded_row_gets_what_it_gets_alone(is_causal, task, tmp_path):
    keys = test_heads.settings(tmp_path, "llama", task)
    tf.AutoConfig.from_pretrained(tmp_path / "base", is_causal=is_causal).save_pretrained(
        tmp_path / "base"
    )
    model = build_model(open_task(configure(*keys))).eval()
    tokens, lengths = torch.randint(5, 14, (3, 9)), [4, 9, 4]
    together = model(tokens, torch.arange(9) < torch.tensor(lengths)[:, None])
    for row, length in enumerate(lengths):
        alone = model(tokens[row : row + 1, :length])[0]
        torch.testing.assert_close(together[row, : len(alone)], alone)


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("gpt_oss", "mlp.experts mlp.experts.base_layer self_attn.q_proj", "router"),
        ("jamba", "feed_forward.experts self_attn.o_proj", "router"),
        ("llama4_text", "feed_forward.experts feed_forward.shared_expert.up_proj", "router"),
        ("mamba", "mixer.in_proj mixer.x_proj", "out_proj"),
        ("falcon_h1", "mamba.in_proj self_attn.q_proj", "out_proj"),
    ],
)
def test_lora_reaches_experts_and_state_spaces_and_no_router(name, wanted, unwanted, tmp_path):
    found = adapted(tiny_base(tmp_path, name))
    assert found >= {*wanted.split()}
    assert not any(unwanted in layer for layer in found)


@pytest.mark.parametrize("lora", ["model.lora_rank=2", "model.lora_rank=null"])
@pytest.mark.slow
def test_a_model_that_also_sees_trains_on_text_on_two_ranks_and_its_tower_stays(lora, tmp_path):
    base = tiny_base(tmp_path / "base", "gemma3")
    keys = *LORA, lora, "trainer.nproc=2", "optim.weight_decay=0.1"
    finetune(tmp_path / "run", base, write_chats(tmp_path), *keys)
    before, after = tf.AutoModelForCausalLM.from_pretrained(base), revformer.load(tmp_path / "run")
    assert_equal(
        after.unwrapped.model.vision_tower.state_dict(), before.model.vision_tower.state_dict()
    )
    assert all(x.any() for name, x in weights(tmp_path / "run").items() if "lora_B" in name)


@pytest.mark.parametrize("dtype", ["nf4", "int8"])
@pytest.mark.slow
def test_a_quantized_model_trains_though_its_code_reads_some_weights_directly(dtype, tmp_path):
    base = tiny_base(tmp_path / "base", "gemma3n_text")
    finetune(tmp_path / "run", base, write_text(tmp_path), *LORA, f"model.base_dtype={dtype}")
    assert all(x.any() for name, x in weights(tmp_path / "run").items() if "q_proj.lora_B" in name)


def test_a_run_keeps_the_targets_that_it_found_and_resumes_exactly(tmp_path):
    base, data = tiny_base(tmp_path / "base", "mixtral"), write_text(tmp_path)
    finetune(tmp_path / "whole", base, data, *LORA)
    finetune(tmp_path / "run", base, data, *LORA, "trainer.steps=2")
    run(configure(*settings(base, data, *LORA), directory=tmp_path / "run"), tmp_path / "run")
    assert_equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))
    found = find_checkpoint(tmp_path / "run").config["model"]["lora_targets"]
    assert found["target_parameters"] == ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]


def test_further_settings_reach_peft_and_unsafe_or_impossible_ones_are_refused(tmp_path):
    base, data = save_base(tmp_path / "base"), write_text(tmp_path)
    keys = [f"+model.lora_options.{key}" for key in ("use_dora=true", "lora_dropout=0.1")]
    finetune(tmp_path / "run", base, data, *LORA, *keys)
    assert any("magnitude" in name for name in weights(tmp_path / "run"))
    assert revformer.load(tmp_path / "run").base.active_peft_config.lora_dropout == 0.1
    with pytest.raises(ConfigError, match="megatron_core"):
        configure(*settings(base, data, *LORA, "+model.lora_options.megatron_core=os"))
    with pytest.raises(ConfigError, match="modules_to_save, nope matches no layer"):
        adapted(base, lora_options={"modules_to_save": "nope"})
    experts = tiny_base(tmp_path / "experts", "mixtral")
    with pytest.raises(ConfigError, match=r"target_parameters=\[\]"):
        adapted(experts, lora_options={"lora_dropout": 0.1})
    assert adapted(experts, lora_options={"lora_dropout": 0.1, "target_parameters": []})


def _mixing_later(forward):
    """Mixes positions only in rows of more than five, so a trial on five sees nothing."""
    return lambda self, x: forward(self, x) + (x.shape[1] > 5) * x.cumsum(1)


def _counting(forward, calls=iter(range(10**6))):  # noqa: B008
    """Saves another tensor at each call, which changes no result."""
    return lambda self, x, **more: forward(self, x + 0 * (x + next(calls)).sin(), **more)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [(LlamaMLP, _mixing_later, "stay whole"), (LlamaDecoderLayer, _counting, "stores all")],
)
def test_a_lean_way_that_would_give_other_gradients_gives_way_to_a_safe_one(
    kind, change, message, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(kind, "forward", change(kind.forward))
    monkeypatch.setitem(revformer.reversible.chunking.USUAL_CHUNK, "cpu", 1)
    base = save_base(tmp_path, attention_dropout=0.0)
    model = PretrainedLM(config := ModelConfig(pretrained=str(base))).train()
    rewind_for_training(model, config, torch.device("cpu"))
    assert message in caplog.text
    assert bool(rewound_layers(model)) == (kind is LlamaMLP)
    plain, tokens = tf.AutoModelForCausalLM.from_pretrained(base), torch.randint(3, 99, (1, 20))
    model(tokens, targets=tokens).backward()
    plain(tokens, labels=tokens, shift_labels=tokens).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_the_probes_leave_no_trace_and_a_usual_model_takes_the_leanest_way(tmp_path, caplog):
    model = PretrainedLM(config := ModelConfig(pretrained=str(save_base(tmp_path)), lora_rank=2))
    before = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    rewind_for_training(model, config, torch.device("cpu"))
    assert_equal((dict(model.state_dict()), torch.get_rng_state()), before)
    assert [module.training for module in model.modules()] == modes
    assert all(p.grad is None for p in model.parameters())
    assert "because otherwise" not in caplog.text


@pytest.mark.parametrize("name", ["bert", "roberta", "data2vec-text", "mpnet", *slow("longformer")])
def test_the_longest_input_is_the_longest_that_the_model_takes(name, tmp_path):
    (model := tiny_model(tf.AutoModel, name)).save_pretrained(tmp_path)
    most = longest_input(Source.find(str(tmp_path), None))
    model(torch.full((1, most), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, most + 1), 7))


def test_a_model_in_fp8_trains_or_is_refused(tmp_path):
    base = save_base(tmp_path / "base", num_hidden_layers=2)
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[f"{name}_scale_inv"] = torch.full([-(-n // 8) for n in state[name].shape], 1 / 64)
        state[name] = (64 * state[name]).to(torch.float8_e4m3fn)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    finetune(tmp_path / "wide", base, write_text(tmp_path), *LORA)
    model.save_pretrained(base, state_dict=state)
    finetune(tmp_path / "run", base, write_text(tmp_path), *LORA)  # a CPU gets floats
    assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "wide"), rel=0.01)
