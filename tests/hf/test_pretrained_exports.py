"""Exports of fine-tuned models, in the next tool. The oracle is the model that `load` gives."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import revformer
from revformer.errors import UnsupportedError
from revformer.hf.export import export_peft, export_transformers
from revformer.runs.train import run
from tests.data.files import as_jsonl, save
from tests.hf import test_heads
from tests.hf.test_finetune import finetune, write_text
from tests.hf.test_probes import LORA, tiny_base
from tests.hf.tiny import save_base
from tests.runs.test_predict import lines
from tests.support import assert_equal, slow
from tests.tiny_runs import configure

TOKENS = torch.arange(20, 50)[None]
WHOLE = tf.AutoModelForImageTextToText


def tensors_in(folder):
    return {(f.name, k): x for f in folder.glob("*.safetensors") for k, x in load_file(f).items()}


def test_an_export_is_the_folder_of_its_base_with_the_trained_tensors_replaced(tmp_path):
    base = tiny_base(tmp_path / "base", "qwen3_5", WHOLE)
    model = WHOLE.from_pretrained(base)
    model.save_pretrained(base, max_shard_size="60kB")
    (base / "model.safetensors").unlink(missing_ok=True)
    first = min(base.glob("*.safetensors"))
    stored = load_file(first, backend="pread") | {"mtp.fc.weight": torch.ones(3, dtype=torch.half)}
    save_file(stored, first, {"format": "pt"})
    kept = "tokenizer.model", "LICENSE", "templates/tools.jinja"
    for name in *kept, "modeling.py", "original/params.json", "original/weights.pth", "a.gguf":
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(name)
    finetune(tmp_path / "run", base, write_text(tmp_path), *LORA)
    expected = revformer.load(tmp_path / "run")(TOKENS)

    export_transformers(revformer.load(tmp_path / "run"), out := tmp_path / "merged")
    before, after = tensors_in(base), tensors_in(out)
    assert after.keys() == before.keys()
    changed = {name for file, name in before if not before[file, name].equal(after[file, name])}
    assert all(".language_model.layers." in name and "proj" in name for name in changed)
    left_out = {path.name for path in base.iterdir()} - {path.name for path in out.iterdir()}
    assert left_out == {"modeling.py", "original", "a.gguf"}
    for name in *kept, "config.json", "tokenizer.json", "chat_template.jinja":
        assert (out / name).read_bytes() == (base / name).read_bytes()
    torch.testing.assert_close(WHOLE.from_pretrained(out)(TOKENS).logits, expected)

    export_peft(revformer.load(tmp_path / "run"), tmp_path / "adapter")
    served = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    torch.testing.assert_close(served(input_ids=TOKENS).logits, expected)


@pytest.mark.parametrize(
    "case",
    [
        "gpt2 model.lora_rank=null",
        "llama +model.lora_options.use_dora=true",
        *slow("llama +model.lora_options.use_rslora=true model.trained_tokens=[21,22]"),
        *slow("llama +model.lora_options.use_dora=true model.base_dtype=nf4"),
        *slow("mixtral model.lora_rank=null"),
        *slow("llama +model.lora_options.modules_to_save=[embed_tokens,lm_head]"),
        *slow("mamba model.base_dtype=nf4"),
    ],
)
def test_a_base_in_pytorchs_own_format_is_merged_whatever_was_trained(case, tmp_path):
    name, *keys = case.split()
    base = save_base(tmp_path / "base", name, hidden_size=64, tie_word_embeddings=True)
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    finetune(tmp_path / "run", base, write_text(tmp_path), *LORA, *keys)
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out")
    assert {*load_file(tmp_path / "out/model.safetensors")} == {
        *torch.load(base / "pytorch_model.bin")
    }
    logits = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits
    rounding = {"rtol": 0, "atol": 0.01} if name == "mamba" else {}  # some layers are the base's
    torch.testing.assert_close(logits, revformer.load(tmp_path / "run")(TOKENS), **rounding)


@pytest.mark.parametrize(
    "case",
    [
        "bert classification",
        "llama regression model.lora_rank=2",
        *slow("bert regression model.lora_rank=2", "bert tagging model.lora_rank=2"),
    ],
)
def test_a_pipeline_says_what_predict_does(case, tmp_path):
    name, task, *more = case.split()
    keys = test_heads.settings(tmp_path, name, task, *more, "trainer.steps=6")
    run(configure(*keys), tmp_path / "run")
    text, kind = "a b the c", "token" if task == "tagging" else "text"
    record = {"tokens": text.split()} if task == "tagging" else {"text": text}
    (ours,) = lines(tmp_path / "run", save(tmp_path, {"new.jsonl": as_jsonl([record])}))
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "merged")
    models = [tf.pipeline(f"{kind}-classification", str(tmp_path / "merged"))]
    if more:
        export_peft(revformer.load(tmp_path / "run"), out := tmp_path / "adapter")
        auto = getattr(
            tf, f"AutoModelFor{'Token' if kind == 'token' else 'Sequence'}Classification"
        )
        adapted = auto.from_pretrained(out, config=tf.AutoConfig.from_pretrained(out / "base"))
        models.append(tf.pipeline(f"{kind}-classification", adapted, tokenizer=str(out)))
    for model in models:
        if task == "tagging":
            assert [word["entity"] for word in model(text, ignore_labels=[])] == ours["tags"]
        elif task == "regression":
            assert model(text)[0]["score"] == pytest.approx(ours["label"], rel=1e-4)
        else:
            scores = {row["label"]: row["score"] for row in model(text, top_k=None)}
            assert scores == pytest.approx(ours["probabilities"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_regressor_on_a_base_of_16_bits_keeps_its_digits(dtype, tmp_path):
    keys = "trainer.steps=1 task.scaling=[[2001.0],[0.5]] model.lora_rank=2".split()
    keys = test_heads.settings(tmp_path, "bert", "regression", *keys, f"model.base_dtype={dtype}")
    base = tf.AutoModel.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    run(configure(*keys), tmp_path / "run")
    auto, expected = tf.AutoModelForSequenceClassification, revformer.load(tmp_path / "run")(TOKENS)
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "merged")
    export_peft(revformer.load(tmp_path / "run"), out := tmp_path / "adapter")
    adapted = auto.from_pretrained(out, config=tf.AutoConfig.from_pretrained(out / "base"))
    for model in auto.from_pretrained(tmp_path / "merged"), adapted:
        assert model(TOKENS).logits.item() == pytest.approx(expected.item(), abs=0.02)


@pytest.mark.slow
def test_quantizing_leaves_no_trace_in_a_tower_and_one_that_came_so_is_refused(tmp_path):
    base, data = tiny_base(tmp_path / "base", "gemma3"), write_text(tmp_path)
    finetune(tmp_path / "run", base, data, *LORA, "model.base_dtype=nf4")
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out")
    assert_equal(
        *(
            {k: x for k, x in tensors_in(f).items() if "vision" in k[1]}
            for f in (base, tmp_path / "out")
        )
    )
    base = tiny_base(tmp_path / "packed", "qwen3_5", WHOLE)
    nf4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    WHOLE.from_pretrained(base, quantization_config=nf4).save_pretrained(base)
    finetune(tmp_path / "other", base, data, *LORA)
    with pytest.raises(UnsupportedError, match="no part of this run"):
        export_transformers(revformer.load(tmp_path / "other"), tmp_path / "refused")


@pytest.mark.slow
def test_a_head_that_transformers_could_not_compute_is_refused(tmp_path):
    keys = test_heads.settings(tmp_path, "llama", "regression", "trainer.steps=1")
    run(configure(*keys, "model.head=mean"), tmp_path / "mean")
    with pytest.raises(UnsupportedError, match=r"model\.head=native"):
        export_transformers(revformer.load(tmp_path / "mean"), tmp_path / "out")
    run(configure(*keys, "task.scaling=[[2000.0],[10.0]]"), tmp_path / "far")
    with pytest.raises(UnsupportedError, match="no bias"):
        export_transformers(revformer.load(tmp_path / "far"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_adapter_with_trained_tokens_says_that_other_servers_need_a_merge(tmp_path, caplog):
    base = save_base(tmp_path / "base")
    finetune(tmp_path / "run", base, write_text(tmp_path), *LORA, "model.trained_tokens=[21]")
    export_peft(revformer.load(tmp_path / "run"), tmp_path / "out")
    assert "merge it with --format transformers" in caplog.text
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["trainable_token_indices"]
    served = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_equal(served(TOKENS).logits, revformer.load(tmp_path / "run")(TOKENS))
