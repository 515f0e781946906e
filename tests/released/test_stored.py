"""What users stored with a release opens whole, and goes on as it would have there.

The tolerances cover the rounding of another processor.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import revformer.hf  # noqa: F401
from revformer import CheckpointError, DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.sweep import list_jobs
from revformer.runs.train import run
from revformer.training.checkpoints.format import find_checkpoint
from tests.released import record
from tests.released.conftest import RELEASES
from tests.tiny_runs import column, command, configure, train

STORED = [(release, run.name) for release in RELEASES for run in sorted(release.glob("runs/*"))]
BY_COMMIT = {release.name: release for release in RELEASES}
# This release guessed the encoding of the file of its run "table".
GUESSED = BY_COMMIT["764cc58"], "table"


def on_runs(*but):
    chosen = [pair for pair in STORED if pair not in but and pair[1] not in but]
    ids = [f"{release.name}-{name}" for release, name in chosen]
    return pytest.mark.parametrize(("release", "name"), chosen, ids=ids)


def expected(release, name):
    return json.loads((release / "expected.json").read_text())[name]


@on_runs()
def test_a_stored_model_gives_its_logits(name, copy, kernels):
    logits = load_file(copy / "logits.safetensors")[name]
    torch.testing.assert_close(record.logits(copy / "runs" / name), logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@on_runs(GUESSED)
def test_a_stored_run_resumes_with_the_losses_that_it_would_have_had(name, copy):
    folder = copy / "runs" / name
    if name == "python":
        record.fit_own_model(folder, 6)
    else:
        train(folder, f"resume={folder}", "trainer.steps=6", "trainer.nproc=1")
    assert column(folder) == pytest.approx(expected(copy, name)["losses"], abs=1e-4)


@on_runs("python", GUESSED)
def test_a_stored_run_evaluates_to_its_scores(name, copy):
    scores = evaluate(Path("runs", name), EvaluationOptions(tokens=200))
    recorded = expected(copy, name)["scores"]
    assert scores.get("confusion") == recorded.pop("confusion", scores.get("confusion"))
    assert {key: scores[key] for key in recorded} == pytest.approx(recorded, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlm", "classification"])
def test_the_command_of_a_stored_run_goes_on_though_defaults_have_changed(name, copy):
    folder = copy / "runs" / name
    for steps in 4, 6:
        overrides = *record.overrides(name), f"trainer.steps={steps}"
        run(configure(*overrides, directory=folder), folder)
    assert column(folder) == pytest.approx(expected(copy, name)["losses"], abs=1e-4)


@pytest.mark.parametrize("release", GUESSED[:1])
def test_a_run_whose_file_is_read_differently_now_is_told_how_to_go_on(copy):
    folder = copy / "runs/table"
    with pytest.raises(DataError, match=r"data\.encoding=cp1252"):
        train(folder, f"resume={folder}", "trainer.steps=6")
    with pytest.raises(CheckpointError, match="is read differently now"):
        train(folder, f"resume={folder}", "trainer.steps=6", "data.encoding=cp1251")
    train(folder, f"resume={folder}", "trainer.steps=6", "data.encoding=cp1252")
    assert column(folder) == pytest.approx(expected(copy, "table")["losses"], abs=1e-4)


@pytest.mark.parametrize("release", [BY_COMMIT["72d07aa"], BY_COMMIT["764cc58"]])
def test_a_stored_run_goes_on_with_its_stored_tokens_which_new_runs_do_not_get(copy):
    """The file is overwritten in secret, so only the store can give the right tokens."""
    folder, file = copy / "runs/reformer", copy / "text.txt"
    file.write_bytes(b"\xff" * 3000)
    # A store's name depends on the place and time of its file, so it gets the name of this copy.
    reading = {"format": "auto", "encoding": None, "fields": ["text"], "label_field": None}
    reading |= {"version": 2} if copy.joinpath("export").exists() else {}
    key = json.dumps([1, [[str(file), 3000, file.stat().st_mtime_ns]], reading, None])
    fingerprint = find_checkpoint(folder).fingerprint.partition("-")[0]
    meta = next(p for p in copy.glob("stores/*/meta.json") if fingerprint in p.read_text())
    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    shutil.copytree(meta.parent, copy / "data/.prepared" / name)

    scores = evaluate(folder, EvaluationOptions(tokens=200))
    assert scores["loss"] == pytest.approx(expected(copy, "reformer")["scores"]["loss"], abs=1e-4)
    train(folder, f"resume={folder}", "trainer.steps=6")
    assert column(folder) == pytest.approx(expected(copy, "reformer")["losses"], abs=1e-4)
    with pytest.raises(DataError, match="not valid utf-8"):
        run(configure(*record.overrides("reformer")), copy / "new")


def test_a_stored_run_generates(copy):
    done = command("revformer.generate", "runs/tied", "--prompt=the", "--seed=0", cwd=copy)
    assert done.stdout.startswith("the")
    assert len(done.stdout) > 100


@pytest.mark.parametrize("release", [r for r in RELEASES if (r / "export").exists()])
def test_a_stored_export_gives_its_logits(release):
    model = transformers.AutoModelForCausalLM.from_pretrained(release / "export")
    logits = load_file(release / "logits.safetensors")["delta"]
    torch.testing.assert_close(model(record.TOKENS).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_stored_sweep_is_not_run_again(copy):
    before = list_jobs(copy / "sweep")
    assert [job.state for job in before] == ["finished"] * 2
    assert command("revformer.train", *record.SWEEP, cwd=copy).stdout.count("finished before") == 2
    assert list_jobs(copy / "sweep") == before
