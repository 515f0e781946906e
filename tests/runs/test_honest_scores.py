"""On random labels, each task scores at chance, in each format and with each way of splitting.

The learner is the strongest cheat there is: a table of all that training has shown it.
"""

import random
import string

import numpy as np
import pytest

from revformer.runs.config import Scoring
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.registry import construct_task
from tests.data.files import as_csv, as_jsonl, as_parquet, save
from tests.hf.test_finetune import turns
from tests.hf.tiny import save_base
from tests.runs.test_tasks import QUICK
from tests.tiny_runs import TINY, configure, train

FORMATS = {
    "classification": "jsonl csv parquet fa npz npy",
    "regression": "jsonl csv parquet fa npz npy",
    "tagging": "jsonl csv parquet conll npz",
    "seq2seq": "jsonl csv parquet",
    "chat": "jsonl parquet",
    "lm": "jsonl csv fa txt npz",
    "mlm": "jsonl fa",
}
WAYS = "content", "names", "paths", "field"
CASES = [
    pytest.param(task, format, way, marks=[] if way == "content" else pytest.mark.slow)
    for task, formats in FORMATS.items()
    for format in formats.split()
    for way in WAYS
    if way != "field" or format not in ("npy", "conll", "txt")
]


def draw(count, rng):
    """Eight letters, and a label that has nothing to do with them. Each comes three times."""
    pairs = [
        ("".join(rng.choices(string.ascii_lowercase, k=8)), rng.randrange(2)) for _ in range(count)
    ]
    return rng.sample(pairs * 3, 3 * count)


def write(folder, name, format, task, triples):
    """Of a text, a label and a split. For a language model, the label ends the text."""
    triples = [(text + str(y) * (task in ("lm", "mlm")), y, split) for text, y, split in triples]
    x, y = np.array([[*t.encode()] for t, _, _ in triples]), np.array([y for _, y, _ in triples])
    y = np.repeat(y[:, None], 8, 1) if task == "tagging" else y
    fields = {
        "tagging": lambda t, y: {"tokens": [t], "tags": [f"T{y}"]},
        "seq2seq": lambda t, y: {"source": t, "target": str(y)},
        "chat": lambda t, y: turns(t, str(y)),
    }.get(task, lambda t, y: {"text": t, "label": y})
    records = [fields(t, y) | {"part": split} for t, y, split in triples]
    folder.mkdir(exist_ok=True)
    if format == "npz":
        np.savez(folder / name, x=x, y=y, part=[split for *_, split in triples])
    elif format == "npy":
        np.save(folder / f"x_{name}", x)
        np.save(folder / f"y_{name}", y)
    elif format == "txt":
        save(folder / name, {f"{n}.txt": t.encode() for n, (t, _, _) in enumerate(triples)})
    else:
        writers = {
            "jsonl": as_jsonl,
            "csv": as_csv,
            "parquet": as_parquet,
            "fa": lambda _: "".join(
                f">s label={y} part={s}\n{t}\n" for t, y, s in triples
            ).encode(),
            "conll": lambda _: "".join(f"{t}\tT{y}\n\n" for t, y, _ in triples).encode(),
        }
        save(folder, {f"{name}.{format}": writers[format](records)})
    return folder / {"npy": f"x_{name}.npy", "txt": name}.get(format, f"{name}.{format}")


def keys_for(folder, task, format, way):
    rng, data = random.Random(0), folder / "set"
    sizes = {"train": 60, "val": 30, "test": 30}
    parts = {name: [(*pair, name) for pair in draw(n, rng)] for name, n in sizes.items()}
    keys = [f"task.name={task}", f"data.dir={folder / 'data'}"]
    if way in ("content", "field"):
        mixed = rng.sample([x for part in parts.values() for x in part], 360)
        keys += ["data.split_field=part"] if way == "field" else ["data.split=[2,1,1]"]
        return [*keys, f"data.path={write(data, 'all', format, task, mixed)}"]
    names = [*parts] if way == "names" else ["one", "two", "three"]
    paths = [
        write(data, n, format, task, part) for n, part in zip(names, parts.values(), strict=True)
    ]
    keys += [f"data.val_path={paths[1]}", f"data.test_path={paths[2]}"] * (way == "paths")
    return [*keys, f"data.path={data}"]


def answers(task, samples):
    """The input of each example, and whether its label is 1."""
    if task.config.task.name in ("lm", "mlm"):
        tokens = np.concatenate([sample.tokens[1:] for sample in samples]).tolist()
        ends = (n for n in range(8, len(tokens)) if tokens[n] in (*b"01",))
        return [(bytes(x % 256 for x in tokens[n - 8 : n]), tokens[n] == ord("1")) for n in ends]
    batches = (task.goal.batch([sample]) for sample in samples)
    pairs = [(b.get("source", b["tokens"])[0], b["targets"].ravel()) for b in batches]
    pairs = [
        (x[: int((y >= 0).int().argmax()) + 1] if task.config.task.name == "chat" else x, y)
        for x, y in pairs
    ]
    first = min(float(y[y >= 0][0]) for _, y in pairs)
    return [((*x.ravel().tolist(),), float(y[y >= 0][0]) > first) for x, y in pairs]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.mark.parametrize(("task", "format", "way"), CASES)
def test_a_table_of_the_training_data_scores_at_chance(task, format, way, tmp_path, request):
    model = [f"model.pretrained={request.getfixturevalue('base')}"] if task == "chat" else TINY
    opened = open_task(
        configure(
            *model,
            "data.reshuffle=false",
            "data.seq_len=64",
            *keys_for(tmp_path, task, format, way),
        )
    )
    trained = answers(opened.task, opened.task.input.train(range(opened.task.train_size())))
    table = dict(trained)
    assert np.mean([table[x] == y for x, y in trained]) > 0.9  # so the cheat would work
    for split in "val", "test":
        scored = construct_task(opened.config, opened.tokenizer, Scoring(split)).task
        held_out = answers(scored, scored.input.val(range(scored.val_size())))
        assert len(held_out) > 5
        assert not table.keys() & {x for x, _ in held_out}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_real_model_learns_random_labels_by_heart_and_scores_at_chance(way, tmp_path):
    keys = keys_for(tmp_path, "classification", "jsonl", way)
    run = train(tmp_path / "run", *keys, *QUICK, "model=transformer", "trainer.steps=120")
    train_score, test_score = (
        evaluate(run, EvaluationOptions(split=split, best=False, batch_size=64))["accuracy"]
        for split in ("train", "test")
    )
    assert train_score > 0.95
    assert 0.25 < test_score < 0.75


def test_a_run_from_anothers_weights_holds_out_what_that_one_held_out(tmp_path, capsys):
    records = [{"text": text, "label": y} for text, y in draw(200, random.Random(0))[:300]]
    old, new = (
        f"data.path={save(tmp_path, {f'{n}.jsonl': as_jsonl(records[n:])})}" for n in (9, 0)
    )
    keys = "task=classification", "data.split=[2,1,1]", "data.split_seed=7", "trainer.steps=1"
    first = train(tmp_path / "first", old, *keys)
    assert "\n0 of the " in capsys.readouterr().out
    before, after = (
        open_task(configure(*k)).task.corpus.splits
        for k in ([f"resume={first}"], [f"init_from={first}", new, f"data.dir={tmp_path}"])
    )
    assert {*before["test"].keys()} <= {*after["test"].keys()}
    assert not {*before["train"].keys()} & {*after["test"].keys(), *after["val"].keys()}
