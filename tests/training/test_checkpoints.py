import json
import resource
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from filelock import FileLock

import revformer
from revformer.data.files import json_digest
from revformer.errors import CheckpointError
from revformer.training.checkpoints.format import find_checkpoint, list_checkpoints, step_of
from tests.support import assert_equal, sample_text, slow, write_tokenizer
from tests.tiny_runs import ROOT, assert_same_run, column, command, configure, train, weights


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An unbroken run with three checkpoints, to be copied and compared with."""
    return train(tmp_path_factory.mktemp("unbroken") / "run", "trainer.save_every=2")


def steps(run):
    return [step_of(path) for path in list_checkpoints(run)]


@pytest.mark.parametrize(
    "options",
    [
        "optim=muon",
        "optim=adamw",
        "trainer.precision=fp16",
        "trainer.precision=bf16",
        "model=performer model.redraw_every=2",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(options, tmp_path):
    whole = train(tmp_path / "whole", *options.split())
    run = train(tmp_path / "run", *options.split(), "trainer.steps=3", "optim.decay_steps=6")
    assert_same_run(train(run, f"resume={run}", "trainer.steps=6"), whole)
    assert find_checkpoint(run).scaler == find_checkpoint(whole).scaler


def test_validation_and_the_memory_mode_do_not_change_training(tmp_path):
    other = train(tmp_path / "b", "trainer.eval_every=1", "model.memory=store")
    assert_same_run(other, train(tmp_path / "a"))


def test_an_extended_run_goes_on_at_the_rates_of_a_run_of_that_length(tmp_path):
    run, whole = train(tmp_path / "run"), train(tmp_path / "whole", "trainer.steps=12")
    rates = column(train(run, f"resume={run}", "trainer.steps=12"), "train/lr")
    assert rates[6:] == column(whole, "train/lr")[6:]


def test_the_same_command_finds_its_own_checkpoint_and_repeats_no_row(tmp_path):
    whole, run = train(tmp_path / "whole", "trainer.save_every=2"), tmp_path / "run"
    shutil.copytree(whole, run)
    last = list_checkpoints(run)[-1]
    last.rename(last.with_name(f".partial-{last.name}"))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train/lo')
    assert_same_run(train(run, "trainer.save_every=2"), whole)
    assert_same_run(train(run, "trainer.save_every=2"), whole)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "model.n_hashes=3",
        *slow("optim.lr=0.5", "trainer.batch_size=2", "trainer.precision=bf16"),
    ],
)
def test_a_new_run_never_touches_the_files_of_another(change, tmp_path):
    run = train(tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file()}
    with pytest.raises(CheckpointError, match=f"belongs to a run with {change.partition('=')[0]}="):
        train(run, change)
    with pytest.raises(CheckpointError, match="another run"):
        train(run, f"resume={train(tmp_path / 'other', change)}")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_two_runs_cannot_write_to_one_directory(tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(CheckpointError, match="Another run"):
        train(tmp_path / "run")


def test_moved_data_is_accepted_and_changed_data_is_not(tmp_path):
    run = train(tmp_path / "run")
    moved = (tmp_path / "corpus.txt").rename(tmp_path / "moved.txt")
    assert steps(train(run, f"resume={run}", f"data.path={moved}", "trainer.steps=7"))[-1] == 7
    moved.write_text(sample_text(6010, seed=1))
    with pytest.raises(CheckpointError, match="The data has changed"):
        train(run, f"resume={run}", "trainer.steps=8")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(
    name, damage, whole, tmp_path, caplog
):
    run = shutil.copytree(whole, tmp_path / "run")
    file = list_checkpoints(run)[-1] / name
    data = bytearray(file.read_bytes())
    data[-20] ^= 1
    file.unlink() if damage == "delete" else file.write_bytes(
        data[:99] if damage == "cut" else data
    )
    assert_same_run(train(run, f"resume={run}"), whole)
    assert f"{file.parent} is damaged: {name}" in caplog.text
    assert (run / "checkpoints" / "step-00000006.unused-1").is_dir()


@pytest.mark.parametrize("version", [0, 1, 2, 7, "3", None, [3]])
def test_a_damaged_format_field_is_damage_like_any_other(version, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    file = list_checkpoints(run)[-1] / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": version}))
    assert find_checkpoint(run).step == 4


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoints_and_a_clear_error(tmp_path):
    run = train(tmp_path / "run")
    small_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    arguments = f"resume={run}", "trainer.steps=8"
    done = command("revformer.train", *arguments, cwd=tmp_path, status=1, preexec_fn=small_disk)
    assert "step-00000008 cannot be written" in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000006"]
    assert column(train(run, *arguments), "step") == list(range(1, 9))


def test_the_last_few_and_the_best_are_kept(tmp_path):
    (tmp_path / "val.txt").write_text("QZXJ" * 20)  # the better the model, the worse it does here
    every = [
        "trainer.eval_every=1",
        "trainer.save_every=1",
        "trainer.keep_last=2",
        "trainer.steps=12",
    ]
    run = train(tmp_path / "run", *every, f"data.val_path={tmp_path / 'val.txt'}", "optim.lr=0.05")
    scores = column(run, "val/bpb")
    best = scores.index(min(scores)) + 1
    assert best < 11
    assert steps(run) == [best, 11, 12]
    newest, chosen = revformer.load(run, best=False), revformer.load(run)
    assert_equal(chosen.state_dict(), revformer.load(list_checkpoints(run)[0]).state_dict())
    assert not torch.equal(newest.head.weight, chosen.head.weight)


def test_init_from_takes_the_weights_the_model_and_the_tokenizer_alone(tmp_path):
    first = train(
        tmp_path / "first", f"data.tokenizer={write_tokenizer(tmp_path)}", "model.ff_dim=7"
    )
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "corpus.txt").write_text(sample_text(3000, seed=2))
    second = train(tmp_path / "second", f"init_from={first}", "optim.lr=0", "trainer.steps=2")
    assert column(second, "step") == [1, 2]
    assert_equal(weights(second), weights(first))
    assert len(revformer.load(second).tokenizer.encode("the stream")) < 5
    with pytest.raises(CheckpointError, match="does not fit this model"):
        train(tmp_path / "third", f"init_from={first}", "model.dim=32")


def test_init_from_keeps_the_model_settings_that_nothing_spells_out_again(tmp_path):
    first = train(tmp_path / "first", "task=mlm", "model.window=24", "model.n_hashes=3")
    tuned = configure("+experiment=classification", f"init_from={first}", "model.dropout=0.3").model
    assert (tuned.dim, tuned.window, tuned.n_hashes, tuned.dropout) == (16, 24, 3, 0.3)
    other = configure("model=performer", "task=lm", f"init_from={first}").model
    assert (other.pattern, other.window, other.causal) == (["favor", "local"], 24, True)


def test_init_from_goes_on_with_the_data_task_and_optimizer_at_a_rate_for_tuning(tmp_path):
    first = train(tmp_path / "first", "task=mlm", "optim=adamw", "optim.lr=0.01")
    alone = configure(f"init_from={first}")
    assert (alone.data.path, alone.data.seq_len) == (str(tmp_path / "corpus.txt"), 32)
    assert (alone.task.name, alone.optim.name, alone.optim.lr) == ("mlm", "adamw", 0.003)
    named = configure(f"init_from={first}", "+experiment=classification")
    assert (named.data.name, named.data.path, named.optim.lr) == ("modules", None, 0.003)
    assert configure(f"init_from={first}", "optim.lr=0.5").optim.lr == 0.5
    second = train(tmp_path / "second", f"init_from={first}", "trainer.steps=1")
    train(second, f"resume={second}", "trainer.steps=2")
    assert (
        configure(f"init_from={second}").optim.lr == find_checkpoint(second).config["optim"]["lr"]
    )


def test_a_checkpoint_is_plain_data_with_a_version(tmp_path):
    (path,) = list_checkpoints(train(tmp_path / "run"))
    assert {file.suffix for file in path.iterdir()} == {".json", ".safetensors"}
    manifest = json.loads((path / "checkpoint.json").read_text())
    manifest = {key: value for key, value in manifest.items() if key != "sha256"} | {"format": 99}
    (path / "checkpoint.json").write_text(json.dumps(manifest | {"sha256": json_digest(manifest)}))
    with pytest.raises(CheckpointError, match=r"has format 99, .* upgrade"):
        revformer.load(path)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "kills"), [("ddp", 2), ("fsdp", 1)])
def test_a_run_survives_sigkill_at_random_moments(strategy, kills, tmp_path):
    script = [sys.executable, ROOT / "benchmarks" / "kill_and_resume.py", f"--kills={kills}"]
    script += ["--strategy", strategy]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{kills} kills" in done.stdout


def test_resuming_with_the_experiment_named_again_keeps_the_saved_settings(tmp_path):
    run = train(tmp_path / "run", "+experiment=enwik8_small")
    config = configure("+experiment=enwik8_small", f"resume={run}")
    assert (config.optim.lr, config.trainer.steps, config.trainer.micro_batch_size) == (3e-3, 6, 2)
