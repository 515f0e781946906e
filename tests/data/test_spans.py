"""Spans from tags. The oracle is seqeval, on the same tags in the spelling that it knows."""

import random

import pytest
from seqeval.metrics import classification_report

from revformer.data.scores import tag_scores

BIO = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BIOES = [*BIO, "E-PER", "S-PER", "E-LOC", "S-LOC"]
SCHEMES = {
    "BIO": (BIO, BIO),
    "BIOES": (BIOES, BIOES),
    "BILOU": ([x.replace("E-", "L-").replace("S-", "U-") for x in BIOES], BIOES),
    "marks last": (["O", "PER-B", "PER-I", "LOC-B", "LOC-I"], BIO),
    "a stray tag": ([*BIO, "tag"], [*BIO, "O"]),
    "BMES": ([*"BMES"], ["B-_", "I-_", "E-_", "S-_"]),
    "runs": ([*"HEC"], ["I-H", "I-E", "I-C"]),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_spans_are_scored_as_seqeval_scores_them(scheme):
    (ours, theirs), rng = SCHEMES[scheme], random.Random(0)
    true = [rng.choices(range(len(ours)), k=rng.randint(1, 12)) for _ in range(200)]
    said = [[x if rng.random() < 0.8 else rng.randrange(len(ours)) for x in own] for own in true]
    scores = tag_scores(true, said, ours)
    named = ([[theirs[x] for x in own] for own in side] for side in (true, said))
    report = classification_report(*named, output_dict=True)
    for key, name in {"precision": "precision", "recall": "recall", "f1": "f1-score"}.items():
        assert scores[f"span_{key}"] == pytest.approx(report["micro avg"][name])
        for kind in {"PER", "LOC"} & report.keys():
            assert scores["by_type"][kind][key] == pytest.approx(report[kind][name])
