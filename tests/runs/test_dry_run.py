"""The oracle is the peak of the tensors in real steps of the whole model, on the task's batches."""

import random

import pytest
import torch
import transformers as tf
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import peak_tensor_bytes
from revformer.errors import ConfigError
from revformer.kernels.head import TILE
from revformer.models.language_model import LanguageModel
from revformer.reversible import chunking
from revformer.runs import dry_run, need
from revformer.runs.opening import open_task
from revformer.runs.registry import backbone_for
from revformer.runs.train import build_model
from revformer.training import probing
from tests.data.files import as_jsonl, save
from tests.hf.test_finetune import turns, write_chats
from tests.hf.tiny import save_base
from tests.runs.test_own_parts import IMPORT
from tests.support import sample_text, slow
from tests.tiny_runs import TINY, command, configure

CPU = torch.device("cpu")
RUN = "trainer.precision=fp32 trainer.device=cpu trainer.batch_size=4 trainer.micro_batch_size=2"
OURS = f"{RUN} model.dim=64 model.depth=8 model.heads=2 model.n_features=16".split()


def real_peak(config):
    """Of weights, gradients, the optimizer's state and activations."""
    opened = open_task(config)
    model, task = build_model(opened).train(), opened.task
    backbone_for(opened.config).prepare_for_training(model, CPU)
    run = need.Need(opened.config, 1, CPU, 1)  # only for the optimizers and the callbacks

    def steps():
        optimizers = run._optimizers(model)
        for _ in range(2):
            for first in 0, 2:
                with run._world.autocast(run.precision):
                    loss = task.loss(model, task.train_batch(range(first, first + 2)))[0]
                loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    with run._training(model):
        return sum(p.nbytes for p in model.parameters()) + peak_tensor_bytes(steps)


def assert_near_the_real_peak(*keys):
    expected = dry_run.estimate(config := configure(*keys))
    assert expected.state + expected.activations == pytest.approx(real_peak(config), dry_run.ERROR)
    assert expected.seconds > 0


@pytest.fixture
def text(tmp_path):
    path = save(tmp_path, {"a.txt": sample_text(40_000).encode()})
    return f"data.path={path}", f"data.dir={tmp_path}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "model.memory=reversible",
        "model.memory=store",
        "model.memory=checkpoint",
        "model.memory=auto model.memory_budget=48MiB",
        "model=performer model.slice_len=48 model.ngrams=[2,3]",
        "model=delta model.ngrams=[2,3] optim=adamw",
    ],
)
def test_the_memory_extended_from_small_probes_is_near_the_real_peak(settings, text, monkeypatch):
    monkeypatch.setitem(need.ENOUGH, "cpu", 3 << 20)
    assert_near_the_real_peak(*OURS, *text, *settings.split())


def records(folder, task):
    words = sample_text(250).split()  # in any order, so that each batch has the longest rows
    texts = [" ".join(random.Random(seed).sample(words, len(words))) for seed in range(40)]
    rows = [
        {"text": t, "label": n % 2, "source": t, "target": t, "tokens": t.split()}
        for n, t in enumerate(texts)
    ]
    rows = [row | {"tags": ["XY"[len(word) % 2] for word in row["tokens"]]} for row in rows]
    if task == "lm":  # in which no document is shorter than a row
        return f"data.path={save(folder, {'a.txt': sample_text(40_000).encode()})}"
    if task == "chat":
        return f"data.path={write_chats(folder, [turns(t[:50], t) for t in texts])}"
    return f"data.path={save(folder, {'a.jsonl': as_jsonl(rows)})}"


@pytest.mark.parametrize(
    "task",
    [
        "tagging",
        *slow(
            "lm",
            "mlm",
            "classification",
            "regression",
            "seq2seq",
            "listops",
            "duplication",
            "recall",
        ),
    ],
)
def test_each_task_is_near_its_real_peak(task, tmp_path):
    """Where records are shorter than data.seq_len, it is their length that counts."""
    is_made = task in ("listops", "duplication", "recall")
    data = ["data.seq_len=256"] if is_made else [records(tmp_path, task), "data.seq_len=512"]
    assert_near_the_real_peak(*OURS, "model.depth=2", f"task={task}", f"data.dir={tmp_path}", *data)


SIZES = {
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_hidden_layers": 8,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "llama lm model.lora_rank=8 model.memory=reversible",
        "llama lm model.lora_rank=8 model.base_dtype=nf4",
        "llama lm model.lora_rank=8 model.memory=auto model.memory_budget=24MiB",
        "llama lm optim.name=adamw8bit model.snapshots=2",
        "llama chat",
        "llama classification",
        "gpt_oss lm model.lora_rank=8",
        # Its own attention holds a tensor of the length squared.
        "gpt_oss lm model.lora_rank=8 model.fast_kernels=false model.memory=reversible",
        "bert tagging model.lora_rank=8",
    ],
)
def test_a_pretrained_model_is_near_its_real_peak(case, tmp_path, monkeypatch):
    for sizes, size in (need.ENOUGH, 6 << 20), (chunking.USUAL_CHUNK, 1 << 13), (TILE, 1 << 14):
        monkeypatch.setitem(
            sizes, "cpu", size
        )  # as small, for this model, as they are for real ones
    name, task, *keys = case.split()
    more = {
        "gpt_oss": {"num_key_value_heads": 2, "head_dim": 32, "num_local_experts": 4},
        "llama": {"head_dim": 32, "attention_dropout": 0.0},
    }
    base = save_base(tmp_path / "base", name, **SIZES, **more.get(name, {}))
    keys += [f"model.pretrained={base}", f"task.name={task}", f"data.dir={tmp_path}"]
    keys += ["data.seq_len=1024"] * (task == "lm")
    assert_near_the_real_peak(*RUN.split(), records(tmp_path, task), *keys)


def test_a_users_optimizer_is_charged_its_own_state(tmp_path):
    keys = f"model.pretrained={save_base(tmp_path)}", IMPORT, "optim.name=sgd"
    found = need.Need(configure(*keys, "+optim.options.momentum=0"), 8, CPU, 1)
    assert found.state == pytest.approx(
        8 * sum(p.numel() for p in found.skeleton.parameters()), abs=64
    )


@pytest.mark.slow
def test_a_large_model_is_charged_each_layer_input_that_it_keeps(tmp_path, monkeypatch):
    monkeypatch.setitem(need.ENOUGH, "cpu", 16 << 20)
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 32}
    tf.LlamaConfig(**sizes, vocab_size=4096, num_key_value_heads=8).save_pretrained(tmp_path)
    keys = f"model.pretrained={tmp_path}", "model.lora_rank=8", "trainer.precision=fp32"
    lean, full = (
        need.Need(configure(*keys, key), 32_768, CPU, 1).activations()
        for key in ("model.snapshots=2", "model.memory=checkpoint")
    )
    assert full - lean == pytest.approx(30 * 32_768 * 1024 * 4, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["", "data.seq_len=2048", "model.depth=16", "trainer.batch_size=16"]
)
def test_the_time_extended_from_small_probes_follows_the_work(settings, text, monkeypatch):
    """The clock is replaced by a count of arithmetic, which no other load can change."""

    def count(work, device=None):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    monkeypatch.setattr(probing, "least_seconds", count)
    monkeypatch.setitem(need.ENOUGH, "cpu", 1 << 20)
    shared = "model=performer", "optim=adamw", "trainer.batch_size=2"
    config = configure(*OURS, *text, *shared, "data.seq_len=512", *settings.split())
    model, x = LanguageModel(config.model), torch.randint(256, (2, config.data.seq_len))
    a_pass = count(lambda: model(x, targets=x).backward())
    passes = config.trainer.batch_size // 2
    assert dry_run.estimate(config).seconds == pytest.approx(passes * a_pass, rel=0.05)


@pytest.mark.slow
def test_a_dry_run_needs_no_data_writes_nothing_and_says_what_does_not_fit(tmp_path):
    arguments = "data=enwik8", *TINY, "data.seq_len=32,1000000000", "model.dim=256"
    shown = command("revformer.train", "-m", *arguments, "--dry-run", cwd=tmp_path).stdout
    assert shown.index("fits in") < shown.index("DOES NOT FIT")
    command("revformer.train", *TINY, "--dry-run", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_refuses_what_the_run_would_refuse_and_measures_nothing_that_cannot_fit():
    huge = configure(*TINY, "data=enwik8", "model.vocab_size=1000000000", "model.dim=1024")
    assert "DOES NOT FIT" in (shown := str(dry_run.estimate(huge)))
    assert "Lower one of model.dim=1024" in shown
    short = "model.positions=learned", "model.max_len=16", "model.slice_len=4"
    with pytest.raises(ConfigError, match=r"beyond the model\.max_len=16"):
        dry_run.estimate(configure(*TINY, "data=enwik8", "model=performer", *short))
