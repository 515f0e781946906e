"""Fine-tuning in little memory: quantized weights, 8-bit AdamW, adapters and what fits."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer.errors import ConfigError, DataError, UnsupportedError
from revformer.hf import pretrained
from revformer.hf.export import export_peft, export_transformers
from revformer.models.config import ModelConfig
from revformer.runs import dry_run
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.train import build_model, run
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.checkpoints.shards import own_files
from revformer.training.distributed.world import World
from tests.hf.test_finetune import finetune, settings, write_chats, write_text
from tests.hf.tiny import rewind_for_training, save_base
from tests.support import assert_equal, slow
from tests.tiny_runs import TINY, column, command, configure, weights

LEARNING = "optim.lr=0.01", "optim.decay_steps=4", "trainer.sample=false"
CPU = World(0, 1, torch.device("cpu"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    return save_base(tmp_path_factory.mktemp("base"), **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "model.lora_rank=2 model.base_dtype=nf4",
        "optim.name=adamw8bit",
        "model.lora_rank=2 model.base_dtype=int8",
        "model.lora_rank=64 model.base_dtype=nf4 optim.name=adamw8bit trainer.precision=bf16",
    ],
)
def test_a_narrow_run_follows_a_wide_one_and_resumes_exactly_and_exports(
    keys, base, tmp_path, device, monkeypatch
):
    monkeypatch.setattr("revformer.hf.fast.attention.mkl_is_slow", lambda: True)  # ours, in bf16
    keys, data = [*keys.split(), f"trainer.device={device}"], write_text(tmp_path)
    wide = [key for key in keys if key.startswith(("model.lora_rank", "trainer."))]
    with torch.device("cpu"):
        finetune(tmp_path / "wide", base, data, *LEARNING, *wide)
        score = finetune(tmp_path / "whole", base, data, *LEARNING, *keys, "trainer.eval_every=1")
        finetune(tmp_path / "run", base, data, *LEARNING, *keys, "trainer.steps=2")
        run(configure(f"resume={tmp_path / 'run'}", "trainer.steps=4"), tmp_path / "run")
        assert_equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))
        assert column(tmp_path / "run") != column(tmp_path / "wide")
        assert column(tmp_path / "run") == pytest.approx(column(tmp_path / "wide"), rel=0.01)
        assert evaluate(tmp_path / "run", EvaluationOptions())["bpb"] == pytest.approx(score)
        assert export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out") < 0.03


@pytest.mark.parametrize(("dtype", "bits"), [("nf4", 4), ("int8", 8)])
def test_a_quantized_base_holds_that_many_bits(dtype, bits, base, tmp_path):
    keys = settings(base, write_text(tmp_path), "model.lora_rank=2", f"model.base_dtype={dtype}")
    layers = build_model(open_task(configure(*keys))).base.get_decoder().layers
    assert layers[0].mlp.up_proj.base_layer.weight.nbytes == 64 * 128 * bits // 8


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2", "model.base_dtype=nf4 model.lora_targets=[c_attn]"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", "model.base_dtype=int8 model.lora_targets=[q_proj,embed_tokens,lm_head]"),
                ("mixtral", "model.base_dtype=nf4"),
            ]
        ),
    ],
)
def test_a_quantized_base_exports_whichever_layers_have_adapters(name, keys, tmp_path):
    base = save_base(tmp_path / "base", name, hidden_size=64, num_hidden_layers=2)
    keys = "model.lora_rank=2", *keys.split()
    finetune(tmp_path / "run", base, write_text(tmp_path), *LEARNING, *keys)
    assert export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out") < 0.03
    assert all(
        x.is_floating_point() for x in load_file(tmp_path / "out/model.safetensors").values()
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "mamba"])
def test_a_dry_run_counts_the_weights_that_are_loaded_and_trained(name, tmp_path):
    config = configure(f"model.pretrained={save_base(tmp_path, name)}", "model.lora_rank=2")
    trained, total = pretrained.PretrainedLM(config.model).base.get_nb_trainable_parameters()
    need = dry_run.Need(config, 8, CPU.device, 1)
    assert need.state == pytest.approx(4 * total + 12 * trained, abs=64)  # but for buffers


@pytest.mark.parametrize("is_training", [True, *slow(False)], ids=["the CPU's form", "the GPU's"])
def test_eight_bit_layers_hold_no_input_until_the_backward_pass(is_training, tmp_path):
    def held(depth):
        base = save_base(
            tmp_path / str(depth), hidden_size=64, num_hidden_layers=depth, attention_dropout=0.0
        )
        config = ModelConfig(pretrained=str(base), lora_rank=2, base_dtype="int8", snapshots=1)
        model = pretrained.PretrainedLM(config).train(is_training)
        rewind_for_training(model, config, CPU.device)
        return peak_tensor_bytes(lambda: model(tokens, targets=tokens).backward())

    tokens = torch.randint(200, (4, 128))
    assert held(6) < 1.1 * held(3)


def test_eight_bit_adamw_keeps_two_bytes_for_a_weight(base, tmp_path):
    finetune(tmp_path / "run", base, write_text(tmp_path), "optim.name=adamw8bit", *LEARNING)
    state = load_file(find_checkpoint(tmp_path / "run").path / "optimizer.safetensors")
    assert sum(x.numel() for x in state.values() if x.dtype == torch.uint8) == 2 * (
        6 * 64 * 128 + 300 * 64
    )


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.base_dtype=nf4", "optim.name=adamw8bit"])
def test_two_ranks_follow_one_process_and_fsdp_is_refused(key, base, tmp_path):
    common = base, write_chats(tmp_path), "model.lora_rank=64", key, *LEARNING
    finetune(tmp_path / "one", *common)
    finetune(tmp_path / "two", *common, "trainer.nproc=2")
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), rel=1e-3)
    with pytest.raises(ConfigError, match=r"(?i)fsdp"):
        finetune(tmp_path / "sharded", *common, "trainer.nproc=2", "trainer.strategy=fsdp")


def test_a_frozen_base_stays_in_bf16_if_it_was_saved_so_and_the_run_computes_in_it(
    base, tmp_path, monkeypatch
):
    def dtype_of(folder, *keys):
        return open_task(
            configure(*settings(folder, write_text(tmp_path), *keys))
        ).config.model.base_dtype

    monkeypatch.setattr("revformer.runs.backbones.pretrained.has_bf16", lambda device: True)
    narrow = save_base(tmp_path / "narrow")
    tf.AutoModelForCausalLM.from_pretrained(narrow, dtype=torch.bfloat16).save_pretrained(narrow)
    assert dtype_of(narrow, "model.lora_rank=2", "trainer.precision=auto") == "bf16"
    assert dtype_of(narrow, "model.lora_rank=2", "trainer.precision=fp32") == "fp32"
    assert dtype_of(narrow, "trainer.precision=auto") == "fp32"
    assert dtype_of(base, "model.lora_rank=2", "trainer.precision=auto") == "fp32"


@pytest.mark.parametrize(
    "targets", ["[q_proj,down_proj]", *slow(r"'.*\.(q|down)_proj'")], ids=["list", "pattern"]
)
def test_peft_loads_the_adapter_and_a_checkpoint_holds_nothing_else(
    targets, base, tmp_path, capsys
):
    keys = "model.lora_rank=2", "model.lora_alpha=16", f"model.lora_targets={targets}"
    finetune(tmp_path / "run", base, write_text(tmp_path), *LEARNING, *keys)
    assert "sample" not in "".join(capsys.readouterr())
    assert {name.split(".")[-4] for name in weights(tmp_path / "run")} == {"q_proj", "down_proj"}
    files = find_checkpoint(tmp_path / "run").files
    assert files.keys() == {"model.safetensors", "optimizer.safetensors"}

    export_peft(revformer.load(tmp_path / "run"), tmp_path / "out")
    saved = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (saved["lora_alpha"], saved["base_model_name_or_path"]) == (16, str(base))
    tokens, loaded = (
        torch.arange(3, 40)[None],
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    torch.testing.assert_close(loaded(tokens).logits, revformer.load(tmp_path / "run")(tokens))
    with loaded.disable_adapter():
        assert not torch.allclose(loaded(tokens).logits, revformer.load(tmp_path / "run")(tokens))


def test_no_command_lets_bitsandbytes_repack_a_base(base, tmp_path, monkeypatch):
    """As it would on a processor with bf16, for a kernel that rounds differently."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    keys = "model.lora_rank=2", "model.base_dtype=nf4"
    finetune(tmp_path / "run", base, write_text(tmp_path), *LEARNING, *keys)
    assert export_peft(revformer.load(tmp_path / "run"), tmp_path / "out") == 0
    nf4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    streamed = revformer.stream(base, quantization_config=nf4)
    streamed(torch.arange(9)[None])
    revformer.rewind(streamed)  # which refuses repacked weights


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.base_dtype=nf4", "model.trained_tokens=[1,2]"])
def test_the_command_exports_an_adapter(key, base, tmp_path):
    finetune(tmp_path / "run", base, write_text(tmp_path), *LEARNING, "model.lora_rank=2", key)
    assert (
        "relative error of 0"
        in command("revformer.export", "run", "--format=peft", cwd=tmp_path).stdout
    )
    assert all(
        "lora_" in k or "tokens" in k
        for k in load_file(tmp_path / "run/peft/adapter_model.safetensors")
    )


def test_targets_that_match_nothing_and_a_run_without_an_adapter_are_refused(base, tmp_path):
    data = write_text(tmp_path)
    for targets in "[q_proj,up]", "q_proj", "'('", "[]":
        with pytest.raises(ConfigError, match=r"matches no layer.*q_proj,k_proj"):
            finetune(
                tmp_path / "run", base, data, "model.lora_rank=2", f"model.lora_targets={targets}"
            )
    with pytest.raises(UnsupportedError, match="no adapter"):
        export_peft(build_model(open_task(configure(*settings(base, data)))), tmp_path / "out")


def test_our_own_models_point_preference_pairs_to_the_example_too(tmp_path):
    data = write_chats(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 9)
    with pytest.raises(DataError, match=r"examples/trl_dpo\.py"):
        open_task(configure(*TINY, f"data.path={data}", f"data.dir={tmp_path}"))


def test_saving_copies_only_tensors_that_share_their_memory():
    whole, own = torch.zeros(4), torch.zeros(4)
    (saved,) = own_files({"file": {"a": whole, "b": whole[1:], "c": own}}, CPU, False).values()
    assert [saved[name].data_ptr() for name in "ac"] == [whole.data_ptr(), own.data_ptr()]
    assert saved["b"].untyped_storage().data_ptr() != whole.data_ptr()


def test_long_rows_of_documents_need_no_mask_of_the_length_squared(base):
    model = pretrained.PretrainedLM(ModelConfig(pretrained=str(base))).eval()
    tokens, documents = torch.randint(3, 200, (1, 6000)), torch.arange(6000)[None] // 3500
    with torch.no_grad():
        assert (
            peak_tensor_bytes(lambda: model(tokens, targets=tokens, documents=documents)) < 6000**2
        )


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_told_what_would_before_any_weight_is_read(tmp_path, monkeypatch):
    folder, data = save_base(tmp_path / "base"), write_text(tmp_path)
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"vocab_size": 128_256, "num_key_value_heads": 8, "tie_word_embeddings": True}
    tf.LlamaConfig(**sizes).save_pretrained(folder)
    monkeypatch.setattr(dry_run, "free_memory", lambda device: 4 * 2**30)
    with pytest.raises(ConfigError, match=r"needs about (18|19|20)\.\d GiB") as refusal:
        finetune(tmp_path / "run", folder, data)
    offers = [line.split()[:-2] for line in str(refusal.value).splitlines()[1:]]
    narrow = (["model.lora_rank=8", f"model.base_dtype={d}"] for d in ("int8", "nf4"))
    assert offers == [["model.lora_rank=8"], *narrow]  # the first keeps the weights on disk
    shown = str(dry_run.estimate(configure(*settings(folder, data))))
    assert "1,235,814,400 parameters" in shown
    assert "DOES NOT FIT" in shown
    assert " ".join(offers[0]) in shown
    with pytest.raises(ConfigError, match="cannot be loaded"):  # which it gets to only now
        finetune(tmp_path / "run", folder, data, *offers[0])
