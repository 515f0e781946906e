import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import peak_tensor_bytes
from revformer.errors import ConfigError
from revformer.models.language_model import LanguageModel
from revformer.runs import dry_run
from tests.tiny_runs import TINY, command, configure
from tests.training.test_ngram_tables import tables_of

SIZES = """model.dim=64 model.depth=8 model.heads=2 data.seq_len=1024 trainer.micro_batch_size=2
    trainer.precision=fp32 trainer.device=cpu model.n_features=16""".split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "model.memory=reversible",
        "model.memory=store",
        "model.memory=checkpoint",
        "model.memory=auto model.memory_budget=48MiB",
        "model=performer model.slice_len=256",
    ],
)
def test_the_memory_extended_from_small_probes_is_near_the_real_peak(settings, monkeypatch):
    monkeypatch.setitem(dry_run.LARGEST_PROBE, "cpu", 64 * 512)
    config = configure(*SIZES, *settings.split())
    expected = dry_run.estimate(config)
    model, x = LanguageModel(config.model), torch.randint(256, (2, 1024))
    with tables_of(model, config.trainer).training():  # as in training
        model(x[:, :8], targets=x[:, :8]).backward()
        peak = peak_tensor_bytes(lambda: model(x, targets=x).backward())
    assert expected.activations == pytest.approx(peak, rel=0.25)
    assert expected.parameters == sum(p.numel() for p in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["", "data.seq_len=2048", "model.depth=16", "trainer.batch_size=16"]
)
def test_the_time_extended_from_small_probes_follows_the_work(settings, monkeypatch):
    """The clock is replaced by a count of arithmetic, which no other load can change."""

    def count(work, device=None):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    monkeypatch.setattr(dry_run, "_seconds", count)
    monkeypatch.setitem(dry_run.LARGEST_PROBE, "cpu", 64 * 256)
    shared = "model=performer", "optim=adamw", "trainer.batch_size=2"
    config = configure(*SIZES, *shared, "data.seq_len=512", *settings.split())
    model, x = LanguageModel(config.model), torch.randint(256, (2, config.data.seq_len))
    a_pass = count(lambda: model(x, targets=x).backward())
    passes = config.trainer.batch_size // 2
    assert dry_run.estimate(config).seconds == pytest.approx(passes * a_pass, rel=0.05)


@pytest.mark.parametrize("task", ["mlm", "classification", "reversal", "duplication"])
def test_every_task_has_a_dry_run(task):
    estimate = dry_run.estimate(configure(f"+experiment={task}", *TINY, "optim=adamw"))
    assert estimate.state == 16 * estimate.parameters
    assert estimate.activations > 0


@pytest.mark.slow
def test_a_dry_run_needs_no_data_writes_nothing_and_says_what_does_not_fit(tmp_path):
    arguments = "data=enwik8", *TINY, "data.seq_len=32,1000000000", "model.dim=256"
    shown = command("revformer.train", "-m", *arguments, "--dry-run", cwd=tmp_path).stdout
    assert shown.index("fits in") < shown.index("DOES NOT FIT")
    command("revformer.train", *TINY, "--dry-run", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_refuses_what_the_run_would_refuse_or_could_not_hold():
    with pytest.raises(ConfigError, match="DOES NOT FIT"):
        dry_run.estimate(configure(*TINY, "model.vocab_size=1000000000", "model.dim=1024"))
    short = "model.positions=learned", "model.max_len=16", "model.slice_len=4"
    with pytest.raises(ConfigError, match="more than the 16 positions"):
        dry_run.estimate(configure(*TINY, "model=performer", *short))
