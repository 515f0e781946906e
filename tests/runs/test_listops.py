"""ListOps. The oracle is a reader of the expressions' text."""

import numpy as np
import pytest

from revformer.data.listops import WORDS, expression
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.train import run
from tests.data.files import save
from tests.runs.test_predict import lines
from tests.tiny_runs import TINY, column, configure

OPERATORS = {"[MIN": min, "[MAX": max, "[MED": np.median, "[SM": lambda xs: sum(xs) % 10}


def value_of(tokens):
    stack = [[]]
    for word in (WORDS[token] for token in tokens):
        if word in OPERATORS:
            stack.append([word])
            assert len(stack) <= 10
        elif word == "]":
            name, *values = stack.pop()
            assert 2 <= len(values) <= 10
            stack[-1].append(int(OPERATORS[name](values)))
        else:
            stack[-1].append(int(word))
    ((value,),) = stack
    return value


def test_expressions_follow_the_published_grammar_and_have_their_values():
    for tokens, value in (expression(seed, 2000) for seed in range(100)):
        assert 500 < len(tokens) < 2000
        assert value == value_of(tokens)


@pytest.mark.parametrize("first", [0, 16 * 1999])
def test_micro_batches_share_out_a_steps_examples_with_their_values(first):
    task = open_task(configure("+experiment=listops")).task

    def rows(size):
        batches = (task.train_batch(range(at, at + size)) for at in range(first, first + 16, size))
        found = [row for batch in batches for row in zip(*batch.values(), strict=True)]
        return [(tokens[mask].tolist(), int(value)) for tokens, mask, value in found]

    assert rows(4) == rows(16)
    assert len(rows(4)) == (16 if first else 256)
    assert all(value_of(tokens) == value for tokens, value in rows(4))


@pytest.mark.slow
def test_a_run_beats_the_majority_and_predicts_from_the_benchmarks_own_spelling(tmp_path):
    keys = "task=listops model=delta data.seq_len=16 trainer.nproc=2 trainer.batch_size=64"
    more = "trainer.micro_batch_size=32", "model.dim=32", "optim.lr=0.02", "trainer.steps=30"
    run(configure(*TINY, *keys.split(), *more), tmp_path)
    run(configure(f"resume={tmp_path}", "trainer.steps=60"), tmp_path)
    scores = evaluate(tmp_path, EvaluationOptions(split="test", batch_size=500))
    majority = max(sum(row.values()) for row in scores["confusion"].values()) / 2000
    assert scores["accuracy"] > majority + 0.1
    assert column(tmp_path, "step")[-1] == 60
    data = save(tmp_path, {"a.tsv": b"Source\tTarget\n( ( ( [MAX 2 ) 9 ) ] )\t9\n[MAX 2 9]\t9\n"})
    first, second = lines(tmp_path, data, text_field="Source")
    assert first["probabilities"] == second["probabilities"]
