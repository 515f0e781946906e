"""The commands in docs/tasks.md, as they stand there, with a tiny model."""

import json
import random
import re
import shlex

import numpy as np
import pytest

from tests.data.files import as_fasta, save
from tests.tiny_runs import ROOT, TINY, command


def follow(heading, folder, *overrides):
    section = (ROOT / "docs/tasks.md").read_text().partition(f"## {heading}\n")[2]
    for line in re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines():
        _, _, module, *arguments = shlex.split(line)
        smaller = [*TINY, *overrides] if module == "revformer.train" else []
        given = {argument.partition("=")[0] for argument in arguments}
        smaller = [key for key in smaller if key.partition("=")[0] not in given]
        yield command(module, *arguments, *smaller, cwd=folder).stdout


def sequences(count, seed):
    rng, kinds = random.Random(seed), {"at": "AAAATTTTCG", "gc": "GGGGCCCCAT"}
    return [
        {"id": f"{label}{n}", "label": label, "text": "".join(rng.choices(letters, k=90))}
        for label, letters in kinds.items()
        for n in range(count)
    ]


@pytest.mark.slow
def test_from_fasta_to_predictions(tmp_path):
    unlabelled = [re.sub(rb" label=\w+", b"", as_fasta(sequences(20, seed))) for seed in (0, 1)]
    files = dict(zip(("genome.fa", "new.fa"), unlabelled, strict=True))
    save(tmp_path, files | {"labelled.fa": as_fasta(sequences(100, 2))})
    outputs = list(follow("From a FASTA file to predictions", tmp_path, "trainer.steps=30"))
    assert "fasta, 200 documents" in outputs[1]
    rows = [*map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())]
    assert [row["id"] for row in rows] == [record["id"] for record in sequences(20, 1)]
    assert np.mean([row["id"].startswith(row["label"]) for row in rows]) > 0.85
    assert len(rows[0]["embedding"]) == 16


@pytest.mark.slow
def test_from_signals_to_predictions(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=220)
    x = 50 * rng.normal(size=(220, 30, 3)) + 100 * y[:, None, None]
    np.savez(tmp_path / "signals.npz", x=x[:200], y=y[:200])
    np.save(tmp_path / "new.npy", x[200:])
    _, scores, _ = follow("Signals", tmp_path, "trainer.steps=30")
    assert "accuracy" in scores
    rows = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [int(row["label"]) for row in rows] == y[200:].tolist()
