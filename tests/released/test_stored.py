"""What users stored with a release opens whole, and goes on as it would have there.

The tolerances cover the rounding of another processor.
"""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.sweep import list_jobs
from revformer.runs.train import open_task
from tests.released import record
from tests.tiny_runs import column, command, configure, train

every_run = pytest.mark.parametrize("name", [*record.RUNS, "python"])


def expected(release, name):
    return json.loads((release / "expected.json").read_text())[name]


def data_of(name):
    """The data has moved since the run was stored."""
    return [key for key in record.RUNS[name].split() if key.startswith("data.path")]


@every_run
def test_a_stored_model_gives_its_logits(name, release, kernels):
    logits = load_file(release / "logits.safetensors")[name]
    torch.testing.assert_close(record.logits(release / "runs" / name), logits, atol=1e-4, rtol=0)


@every_run
def test_a_stored_run_resumes_with_the_losses_that_it_would_have_had(name, copy):
    run = copy / "runs" / name
    if name == "python":
        record.fit_own_model(run, 6)
    else:
        train(run, f"resume={run}", "trainer.steps=6", "data.dir=data", *data_of(name))
    assert column(run) == pytest.approx(expected(copy, name)["losses"], abs=1e-4)


@pytest.mark.parametrize("name", record.RUNS)
def test_a_stored_run_evaluates_to_its_scores(name, copy):
    data = next((key.partition("=")[2] for key in data_of(name)), None)
    scores = evaluate(Path("runs", name), EvaluationOptions(data=data, tokens=200))
    del scores["checkpoint"]
    assert scores == pytest.approx(expected(copy, name)["scores"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "fields", "label"),
    [
        ("reformer", ["text"], None),
        ("tied", ["text"], None),
        ("classification", ["text"], "label"),
        ("seq2seq", ["source", "target"], None),
    ],
)
def test_a_stored_token_store_is_found_and_holds_what_a_fresh_one_does(name, fields, label, copy):
    overrides = [*record.SHARED, *record.RUNS[name].split()]
    fresh = open_task(configure(*overrides, "data.dir=fresh")).task
    metas = {p.parent: json.loads(p.read_text()) for p in copy.glob("stores/*/meta.json")}
    (stored,) = (p for p in metas if metas[p]["fingerprint"] == fresh.corpus.store.fingerprint)

    # A store's name depends on the place and time of its file, so it gets the name of this copy.
    file = Path(fresh.config.data.path)
    reading = {"format": "auto", "encoding": None, "fields": fields, "label_field": label}
    stats = [[str(file), file.stat().st_size, file.stat().st_mtime_ns]]
    key = json.dumps([1, stats, reading, fresh.tokenizer.definition])
    (root := copy / "data" / ".prepared").mkdir(parents=True)
    stored = stored.rename(root / hashlib.sha256(key.encode()).hexdigest()[:24])

    task = open_task(configure(*overrides)).task
    assert list(root.iterdir()) == [stored]
    for batch in "train_batch", "val_batch":
        torch.testing.assert_close(*(getattr(t, batch)(range(1)) for t in (task, fresh)))


def test_a_stored_sweep_is_not_run_again(copy):
    before = list_jobs(copy / "sweep")
    assert [job.state for job in before] == ["finished"] * 2
    assert command("revformer.train", *record.SWEEP, cwd=copy).stdout.count("finished before") == 2
    assert list_jobs(copy / "sweep") == before
