"""Our CPU kernels inside transformers' models. The oracle is the same model without them."""

import copy
import itertools
import logging

import peft
import pytest
import torch
import transformers as tf
from transformers.models.llama.modeling_llama import LlamaAttention

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer.hf.fast import use_fast_paths
from revformer.hf.fast.attention import band_of
from revformer.kernels.band.spec import Band, naive_band_attention
from revformer.reversible import chunking
from revformer.reversible.forwards import Forward, forwards_of
from revformer.reversible.layers import rewound_layers
from tests.hf import tiny
from tests.hf.shrinking import tiny_config
from tests.support import assert_equal, grads, relative_error, slow


def build(name, rank=2, auto=tf.AutoModelForCausalLM, **changes):
    model = auto.from_config(tiny_config(name, **changes))
    if rank:
        settings = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return model.train()


def batch(layout, length=70):
    tokens = torch.randint(3, 290, (3, length), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}
    if layout == "padded":
        mask = torch.ones_like(tokens)
        mask[1, -9:] = mask[2, :20] = 0
        inputs["labels"][(mask & mask.roll(1, 1)) == 0] = -100
        return inputs | {"attention_mask": mask}
    positions = torch.cat([torch.arange(n) for n in (30, 1, length - 31)])
    return inputs | ({"position_ids": positions[None]} if layout == "packed" else {})


def outcome(model, inputs, dtype=None):
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), grads(model)


def operators_of(model, inputs):
    with torch.profiler.profile() as profile:
        outcome(model, inputs)
    return {event.key for event in profile.key_averages()}


CASES = {
    "llama": ({"num_key_value_heads": 1}, "band_attention rms_norm swiglu_apart"),
    "gpt_oss": ({"sliding_window": 9, "rank": None}, "band_attention"),
    "gemma3_text": ({"sliding_window": 9, "rank": None}, "band_attention rms_norm"),
    "qwen3_5_text": ({}, "delta_rule short_convolution band_attention rms_norm"),
    "qwen3_next": ({"rank": None}, "delta_rule short_convolution"),
    "llama4_text": ({"attention_chunk_size": 16, "rank": None}, "band_attention"),
    "gemma2": ({"sliding_window": 9}, "rms_norm"),  # whose attention caps its logits
}


@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
@pytest.mark.parametrize("name", [*[*CASES][:4], *slow(*[*CASES][4:])])
def test_rows_longer_than_any_probe_get_the_plain_models_gradients(name, layout):
    changes, kernels = CASES[name]
    fast = revformer.speed_up(copy.deepcopy(plain := build(name, **changes)), snapshots=1)
    got, expected = (outcome(model, batch(layout)) for model in (fast, plain))
    torch.testing.assert_close(got[0], expected[0])
    assert relative_error(got[1], expected[1]) < 1e-4
    assert operators_of(fast, batch(layout)) >= {f"revformer::{k}" for k in kernels.split()}


def test_an_encoder_attends_both_ways_within_its_padding():
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    fast = revformer.speed_up(
        copy.deepcopy(plain := build("bert", 2, tf.AutoModelForMaskedLM, **off))
    )
    got, expected = (outcome(model, batch("padded")) for model in (fast, plain))
    assert relative_error(got[1], expected[1]) < 1e-4
    assert "revformer::band_attention" in operators_of(fast, batch("padded"))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_bf16_the_gradients_are_as_near_to_exact_ones_as_the_plain_models(weights):
    exact = build("llama")
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else weights)
    fast, expected = revformer.speed_up(copy.deepcopy(plain)), outcome(exact, batch("packed"))[1]
    ours, theirs = (
        relative_error(outcome(model, batch("packed"), torch.bfloat16)[1], expected)
        for model in (fast, plain)
    )
    assert ours < 1.5 * theirs
    assert "_Joined" in operators_of(fast, batch("plain")) or weights == torch.bfloat16


def test_no_bit_depends_on_the_memory_and_with_enough_nothing_runs_twice(monkeypatch):
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1)
    plain, results, products = build("llama", num_hidden_layers=6, attention_dropout=0.1), [], []
    for how in {"snapshots": 1}, {"memory_budget": "2MB"}, {}:
        model = revformer.speed_up(copy.deepcopy(plain), **how)
        with torch.profiler.profile() as profile:
            results.append(outcome(model, batch("packed")))
        products += [event.count for event in profile.key_averages() if event.key == "_Joined"]
        assert_equal(results[-1], results[0])
    chunks = 3
    assert products[0] > products[1] > products[2] == 6 * (4 + 3 * chunks) + 3 * chunks


def test_windows_and_sinks_take_memory_that_is_linear_in_the_length():
    model = revformer.speed_up(build("gpt_oss", None, sliding_window=9), snapshots=2)
    outcome(model, batch("plain"))
    short, long = (
        peak_tensor_bytes(lambda n=n: outcome(model, batch("plain", n))) for n in (1024, 2048)
    )
    assert long < 2.1 * short


def test_a_band_is_found_only_for_masks_that_it_gives():
    places, found = torch.arange(9), 0
    for _ in range(400):
        ids = torch.randint(3, (9,)).sort().values
        before, after, first, end = (
            int(torch.randint(*n, ())) for n in [(9,), (3,), (3,), (7, 10)]
        )
        distance, is_real = places[:, None] - places, (places >= first) & (places < end)
        mask = (ids[:, None] == ids) & (distance <= before) & (distance >= -after) & is_real
        mask ^= torch.rand(9, 9) < 0.01
        seen = mask[None].byte()
        runs = seen.argmax(2), 8 - seen.flip(2).argmax(2), seen.sum(2), mask.diagonal()[None]
        if band := band_of(*runs):
            zeros, values = torch.zeros(1, 1, 9, 1), torch.eye(9)[None, None]
            given = band[0][:, None, None], Band(9, *band[1:], True)
            weights = naive_band_attention(zeros, zeros, values, *given)[0, 0]
            assert_equal((weights > 0)[mask.diagonal()], mask[mask.diagonal()])
            found += 1
    assert 100 < found < 350


def test_a_path_that_gives_other_gradients_is_left_out_and_the_others_stay(monkeypatch, caplog):
    def with_a_bias(self, *args, attention_mask=None, **kwargs):
        bias = torch.arange(kwargs["hidden_states"].shape[1]).sin()[None, None, None]
        return forward(
            self, *args, attention_mask=bias if attention_mask is None else attention_mask, **kwargs
        )

    forward = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", with_a_bias)
    with caplog.at_level(logging.INFO, "revformer"):
        fast = revformer.speed_up(copy.deepcopy(plain := build("llama")))
    assert "keeps its own code for attention" in caplog.text
    assert relative_error(*(outcome(model, batch("plain"))[1] for model in (fast, plain))) < 1e-4
    assert "revformer::rms_norm" in operators_of(fast, batch("plain"))


@pytest.mark.parametrize("spoilt", [["q_proj", "k_proj"], ["q_proj", "q_proj"]])
def test_in_bf16_a_path_is_left_out_only_if_it_spoils_the_same_gradient_twice(spoilt, monkeypatch):
    def install(model):
        name = spoilt[next(passes) % 2]
        Tripling(model.model.model.layers[0].self_attn.get_submodule(name).lora_B.default)

    class Tripling(Forward):
        is_fast_path = True

        def run(self, x):
            weight = self.module.weight
            return torch.nn.functional.linear(x, weight + 2 * (weight - weight.detach()))

    passes = itertools.count()
    monkeypatch.setattr("revformer.hf.fast.PATHS", {"tripling": install})
    use_fast_paths(model := build("llama").bfloat16())
    assert any(map(forwards_of, model.modules())) == (spoilt[0] != spoilt[1])


def test_a_loaded_model_keeps_every_path_when_its_mode_changes(tmp_path):
    build("llama", None).save_pretrained(tmp_path)
    model = revformer.speed_up(tf.AutoModelForCausalLM.from_pretrained(tmp_path)).eval().train()
    assert operators_of(model, batch("plain")) >= {"revformer::rms_norm", "_Turned"}


def test_a_model_that_needs_more_than_a_text_is_only_rewound():
    plain = tiny.build("t5")
    models = plain, revformer.speed_up(copy.deepcopy(plain))
    assert relative_error(*(outcome(model, tiny.batch_for("t5"))[1] for model in models)) < 1e-5
    assert rewound_layers(models[1])


def test_a_fast_model_generates_saves_and_is_taken_back(tmp_path):
    plain, inputs = build("gpt_oss", None, sliding_window=9).eval(), batch("padded")
    fast, prompt = revformer.speed_up(copy.deepcopy(plain)), {"input_ids": inputs["input_ids"][::2]}
    prompt |= {"attention_mask": inputs["attention_mask"][::2], "max_new_tokens": 4}
    assert_equal(fast.generate(**prompt), plain.generate(**prompt))
    fast.save_pretrained(tmp_path)
    assert "revformer" not in (tmp_path / "config.json").read_text()
    revformer.undo_rewind(fast)
    assert not any(map(forwards_of, fast.modules()))
    assert_equal(outcome(fast, inputs), outcome(plain, inputs))
    with pytest.raises(revformer.RevformerError, match="to rewind"):
        revformer.speed_up(torch.nn.Linear(1, 1))
