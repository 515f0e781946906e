"""`model.weights=disk`. The oracle is the same run with its weights in memory."""

import json
import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import revformer
from revformer.hf.export import export_peft, export_transformers
from revformer.kernels.head import TILE
from revformer.runs import dry_run
from revformer.runs.backbones import pretrained
from revformer.runs.predict import PredictionOptions, predict
from revformer.runs.train import run
from revformer.streaming.tensor import StreamedTensor, streamed_bytes
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.step import Stepper
from tests.hf.test_finetune import finetune, settings, write_text
from tests.hf.test_streaming import T5, WIDE, cache  # noqa: F401 (a fixture)
from tests.hf.tiny import download, save_base
from tests.support import assert_equal, sample_text, slow
from tests.tiny_runs import column, configure, weights

LORA = "model.lora_rank=2", "trainer.steps=2", "optim.lr=0.01", "trainer.eval_tokens=48"
LORA += ("trainer.sample=false", "optim.decay_steps=3")
DISK = "model.weights=disk"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def base_of(name, folder):
    return save_base(folder / "base", name, **T5 if name == "t5" else WIDE)


def write_labels(folder):
    records = ({"text": sample_text(30 + n % 9, n), "label": "ab"[n % 2]} for n in range(40))
    (path := folder / "labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def assert_same_runs(one, other):
    assert_equal(weights(one), weights(other))
    for key in "train/loss", "train/grad_norm":
        assert column(one, key) == column(other, key)


@pytest.mark.parametrize(
    "case", ["llama", *slow("mixtral", "llama model.base_dtype=nf4", "llama model.base_dtype=int8")]
)
def test_the_whole_job_gives_the_same_bits_and_may_change_its_place_on_resuming(case, tmp_path):
    name, *keys = case.split()
    base, data = base_of(name, tmp_path), write_text(tmp_path)
    memory, disk = tmp_path / "memory", tmp_path / "disk"
    finetune(memory, base, data, *LORA, *keys, "trainer.steps=3")
    finetune(disk, base, data, *LORA, *keys, "trainer.steps=1")
    run(configure(f"resume={disk}", "trainer.steps=3", "trainer.sample=true", DISK), disk)
    assert_same_runs(disk, memory)
    (records := tmp_path / "new.jsonl").write_text('{"text": "the block adds"}')
    results = []
    for folder in memory, disk:
        model = revformer.load(folder, best=False)
        assert bool(streamed_bytes(model)) == (folder == disk)
        text = model.generate(torch.arange(5, 9), 4, temperature=0)
        export_transformers(model, folder / "merged")
        export_peft(revformer.load(folder, best=False), folder / "adapter")
        predict(folder, PredictionOptions(str(records), folder / "out.jsonl", best=False))
        merged = load_file(folder / "merged/model.safetensors")
        results.append(({"text": text, **merged}, (folder / "out.jsonl").read_text()))
    assert_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smol", "bert", "t5", "mixtral"])
def test_two_ranks_get_the_same_bits(name, tmp_path):
    if name == "smol":
        download(SMOL)
    base, is_lm = SMOL if name == "smol" else base_of(name, tmp_path), name in ("smol", "mixtral")
    data = write_text(tmp_path) if is_lm else write_labels(tmp_path)
    keys = [*LORA, "trainer.nproc=2", *["task=classification"] * (not is_lm)]
    for place in "memory", "disk":
        finetune(tmp_path / place, base, data, *keys, f"model.weights={place}")
    assert_same_runs(tmp_path / "disk", tmp_path / "memory")


def test_short_rows_under_a_large_head_get_the_same_bits(tmp_path, monkeypatch):
    for module in "streaming.tensor", "hf.pretrained":
        monkeypatch.setattr(f"revformer.{module}.LARGE_HEAD", 1000)
    monkeypatch.setattr("revformer.streaming.tensor._PART", 50_000)
    monkeypatch.setitem(TILE, "cpu", 1 << 14)
    base, data = base_of("llama", tmp_path), write_text(tmp_path)
    for place in "memory", "disk":
        finetune(tmp_path / place, base, data, *LORA, "data.seq_len=8", f"model.weights={place}")
    assert_same_runs(tmp_path / "disk", tmp_path / "memory")


def test_by_default_weights_stay_on_disk_only_where_they_would_not_fit(
    tmp_path, monkeypatch, caplog
):
    base = save_base(tmp_path / "base", **WIDE | {"num_hidden_layers": 12, "head_dim": 128})
    size, data = (base / "model.safetensors").stat().st_size, write_text(tmp_path)
    with monkeypatch.context() as patch:
        for module in dry_run, pretrained:
            patch.setattr(module, "free_memory", lambda _: size)
        finetune(small := tmp_path / "small", base, data, *LORA, "data.seq_len=16")
        assert "stay on disk" in caplog.text
        assert streamed_bytes(revformer.load(small))
        with pytest.raises(revformer.ConfigError, match=r"would fit:\s+model.weights=auto"):
            finetune(tmp_path / "refused", base, data, *LORA, "model.weights=memory")
    assert not streamed_bytes(revformer.load(small))


@pytest.mark.slow
def test_a_dry_run_predicts_the_bytes_that_a_step_reads(tmp_path, monkeypatch):
    sizes = WIDE | {"num_hidden_layers": 8, "head_dim": 128, "num_key_value_heads": 2}
    base, data = save_base(tmp_path / "base", **sizes), write_text(tmp_path)
    keys = settings(base, data, *LORA, DISK, "trainer.steps=1")
    expected, read = dry_run.estimate(configure(*keys)).read, []
    numbers, take = StreamedTensor._numbers, Stepper.take

    def counting(*args):
        with monkeypatch.context() as patch:
            noting = lambda x, *how: read.append(x.nbytes) or numbers(x, *how)  # noqa: E731
            patch.setattr(StreamedTensor, "_numbers", noting)
            return take(*args)

    monkeypatch.setattr(Stepper, "take", counting)
    run(configure(*keys), tmp_path / "run")
    assert sum(read) == pytest.approx(expected, rel=dry_run.ERROR)


def test_a_file_that_changes_during_a_run_ends_it_and_costs_no_checkpoint(tmp_path, monkeypatch):
    base, data, take = base_of("llama", tmp_path), write_text(tmp_path), Stepper.take
    content = (file := base / "model.safetensors").read_bytes()

    def harming(stepper, progress, signals):
        if progress.step == 1:
            file.write_bytes(content[:-4] + b"abcd")
        return take(stepper, progress, signals)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "take", harming)
        with pytest.raises(revformer.CheckpointError, match=re.escape(f"{file} has been changed")):
            finetune(tmp_path / "run", base, data, *LORA, DISK, "trainer.save_every=1")
    assert find_checkpoint(tmp_path / "run").step == 1
    with pytest.raises(revformer.ConfigError, match="restore the model"):
        run(configure(f"resume={tmp_path / 'run'}"), tmp_path / "run")
    file.write_bytes(content)
    run(configure(f"resume={tmp_path / 'run'}"), tmp_path / "run")
    finetune(tmp_path / "unbroken", base, data, *LORA)
    assert_same_runs(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["model.lora_rank=null", "model.lora_rank=2"])
def test_fsdp_shards_from_the_files(lora, tmp_path):
    base, data = base_of("qwen3", tmp_path), write_text(tmp_path)
    keys = *LORA, lora, "optim.lr=1e-4"
    finetune(tmp_path / "one", base, data, *keys)
    finetune(tmp_path / "two", base, data, *keys, "trainer.nproc=2", "trainer.strategy=fsdp")
    for key in "train/loss", "train/grad_norm":
        assert column(tmp_path / "two", key) == pytest.approx(column(tmp_path / "one", key), 1e-4)


@pytest.mark.parametrize(
    "keys", [["model.lora_rank=null"], ["model.lora_rank=2", "trainer.strategy=fsdp"]]
)
def test_weights_that_cannot_stay_on_disk_are_refused(keys, tmp_path):
    base = save_base(tmp_path / "base")
    with pytest.raises(revformer.ConfigError, match=r"model\.weights=disk"):
        finetune(tmp_path / "run", base, write_text(tmp_path), DISK, *keys)


@pytest.mark.slow
def test_trl_trains_a_streamed_model_to_the_same_bits(tmp_path):
    import datasets
    import peft
    import trl

    base, results = base_of("llama", tmp_path), []
    rows = datasets.Dataset.from_dict({"text": [sample_text(80, n) for n in range(4)]})
    for load in revformer.stream, tf.AutoModelForCausalLM.from_pretrained:
        tf.set_seed(0)
        config = trl.SFTConfig(tmp_path / "out", max_steps=2, use_cpu=True, report_to=[])
        model, lora = revformer.rewind(load(base)), peft.LoraConfig()
        trl.SFTTrainer(model, config, train_dataset=rows, peft_config=lora).train()
        file = tmp_path / "out/checkpoint-2/adapter_model.safetensors"
        results.append(load_file(file, backend="pread"))
    assert_equal(*results)
