"""Default settings on labelled data, beside a linear model that is fitted to the same file.

FOLDER has a folder for each set, with a file `train` and a file `test`, both .jsonl or both .npz.
The task follows from the labels. A run gets that and the training file, and its predictions for the
test file are scored here, by scikit-learn, SciPy and seqeval.

To choose between settings, use --tune. It scores a fifth of the training file instead, which the
run does not see, and never opens the test file.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as span_f1
from sklearn import linear_model, metrics, multiclass, preprocessing
from sklearn.feature_extraction.text import TfidfVectorizer

from revformer.cli.console import table


def read(file: Path) -> list[dict]:
    if file.suffix != ".npz":
        return [*map(json.loads, file.read_bytes().splitlines())]
    with np.load(file) as arrays:
        return [
            {"x": x, "label": y} for x, y in zip(arrays["x"], arrays["y"].tolist(), strict=True)
        ]


def write(records: list[dict], stem: Path) -> Path:
    if "x" in records[0]:
        np.savez(stem, x=[r["x"] for r in records], y=labels_of(records))
        return stem.with_suffix(".npz")
    (file := stem.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, records)))
    return file


def labels_of(records: list[dict]) -> list:
    return [record.get("tags", record.get("label")) for record in records]


def task_of(records: list[dict]) -> str:
    if "tags" in records[0]:
        return "tagging"
    return "regression" if isinstance(records[0]["label"], float) else "classification"


def score(test: list[dict], said: list) -> tuple[str, float]:
    true, task = labels_of(test), task_of(test)
    if task == "regression":
        return "Spearman", spearmanr(true, said).statistic
    if task == "tagging" and any(tag.startswith("B-") for tags in true for tag in tags):
        return "span F1", span_f1(true, said)
    if task == "tagging":
        true, said = np.concatenate(true), np.concatenate(said)
    elif isinstance(true[0], list):
        flags = preprocessing.MultiLabelBinarizer().fit([*true, *said]).transform
        return "micro F1", metrics.f1_score(flags(true), flags(said), average="micro")
    return "accuracy", metrics.accuracy_score([*map(str, true)], [*map(str, said)])


def simple_model(train: list[dict], test: list[dict]) -> list:
    """A linear model on standardised numbers, or on the character n-grams of a text. For pairs it
    is their cosine, and for tags each word's commonest one."""
    y, task = labels_of(train), task_of(train)
    if task == "tagging":
        return commonest_tags(train, test)
    if "x" in train[0]:
        x, new = ([r["x"].ravel() for r in part] for part in (train, test))
        x, new = map(preprocessing.StandardScaler().fit(x).transform, (x, new))
        strength = 1
    else:
        has_words = " " in train[0]["text"]
        counts = {} if has_words else {"use_idf": False, "norm": None}
        grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3 + has_words), **counts)
        x = grams.fit_transform(r["text"] for r in train)
        new, strength = grams.transform(r["text"] for r in test), 10
        if "text_pair" in train[0] and task == "regression":
            return new.multiply(grams.transform(r["text_pair"] for r in test)).sum(1).A1
    if task == "regression":
        return linear_model.Ridge().fit(x, y).predict(new)
    model = linear_model.LogisticRegression(C=strength, max_iter=300)
    if not isinstance(y[0], list):
        return model.fit(x, y).predict(new)
    flags = preprocessing.MultiLabelBinarizer()
    model = multiclass.OneVsRestClassifier(model).fit(x, flags.fit_transform(y))
    return flags.inverse_transform(model.predict(new))


def commonest_tags(train: list[dict], test: list[dict]) -> list[list[str]]:
    """An unknown word gets the commonest tag of the words that occur once."""
    counts = defaultdict(Counter)
    for record in train:
        for word, tag in zip(record["tokens"], record["tags"], strict=True):
            counts[word][tag] += 1
    best = {word: max(own, key=own.get) for word, own in counts.items()}
    once = Counter(best[word] for word, own in counts.items() if own.total() == 1)
    return [[best.get(word, max(once, key=once.get)) for word in r["tokens"]] for r in test]


def our_model(train: list[dict], test: list[dict], settings: list[str]) -> list:
    with tempfile.TemporaryDirectory() as scratch:
        known, new = write(train, Path(scratch, "known")), write(test, Path(scratch, "new"))
        commands = {
            "train": [
                f"task={task_of(train)}",
                f"data.path={known}",
                "hydra.run.dir=run",
                *settings,
            ],
            "predict": ["run", f"--data={new}", "--output=said.jsonl"],
        }
        for name, arguments in commands.items():
            argv = [sys.executable, "-m", f"revformer.{name}", *arguments]
            done = subprocess.run(argv, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
        return labels_of(read(Path(scratch, "said.jsonl")))


def compare(folder: Path, settings: list[str], seeds: int, is_tuning: bool) -> list[str]:
    simple, ours, seconds = [], [], []
    for seed in range(seeds):
        train = read(next(folder.glob("train.*")))
        if is_tuning:
            random.Random(seed).shuffle(train)
            test, train = train[: len(train) // 5], train[len(train) // 5 :]
        else:
            test = read(next(folder.glob("test.*")))
        if is_tuning or not simple:
            simple.append(score(test, simple_model(train, test))[1])
        began = time.perf_counter()
        metric, reached = score(test, our_model(train, test, [*settings, f"seed={seed}"]))
        ours.append(reached)
        seconds.append(time.perf_counter() - began)
    spread = f" ({min(ours):.3f}-{max(ours):.3f})" if seeds > 1 else ""
    figures = f"{mean(simple):.3f}", f"{mean(ours):.3f}{spread}", f"{mean(seconds):.0f}"
    print(folder.name, *settings, metric, *figures, file=sys.stderr, flush=True)
    return [folder.name, metric, *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", help="only these")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--tune", action="store_true")
    flags = parser.parse_args()
    names = flags.sets or sorted(path.parent.name for path in flags.folder.glob("*/train.*"))
    rows = [compare(flags.folder / n, flags.settings, flags.seeds, flags.tune) for n in names]
    print(table(["", "metric", "linear model", "ours", "seconds"], rows))
