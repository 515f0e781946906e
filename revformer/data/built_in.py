"""Corpora and tasks that need no download."""

import json
import random
import string
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from revformer.data.sampling import mix
from revformer.drafts import replacing
from revformer.errors import DataError

DUPLICATION_SYMBOLS = 127
_FILLERS, _FEWEST_KEYS = 64, 96  # symbols of the recall task; there are as many values as keys


def standard_library() -> list[Path]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not files:
        raise DataError("This Python has no source files to train on; set data.path.")
    return [file for file in files if not file.name.startswith("_sysconfigdata")]


def duplication(length: int, seed: int, index: int) -> np.ndarray:
    """`0w0w`, where w is random (Kitaev et al. 2020)."""
    word = (
        np.random.default_rng(mix(seed, index)).integers(DUPLICATION_SYMBOLS, size=length // 2) + 1
    )
    word[0] = 0
    return np.tile(word, 2)


def recall_symbols(pairs: int) -> int:
    return _FILLERS + 2 * max(_FEWEST_KEYS, pairs)


def recall(
    shape: tuple[int, int], pairs: int, early: int, late: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of filler, with keys and values among their `early` first symbols and each key again
    among the `late` last. With each row come the values at those queries, and -1 elsewhere."""
    rng, n_keys = np.random.default_rng(seed), max(_FEWEST_KEYS, pairs)
    for row in rng.integers(_FILLERS, size=shape):
        keys = _FILLERS + rng.choice(n_keys, pairs, replace=False)
        values = _FILLERS + n_keys + rng.choice(n_keys, pairs, replace=False)
        places = np.sort(rng.choice(early - pairs, pairs, replace=False)) + np.arange(pairs)
        queries, answers = (
            len(row) - 1 - rng.choice(late, pairs, replace=False),
            np.full_like(row, -1),
        )
        row[places], row[places + 1] = keys, values
        row[queries], answers[queries] = keys, values
        yield row, answers


def generated_corpus(name: str, folder: Path) -> Path:
    """Write a corpus as JSON Lines, once. The file also shows the form that the task reads."""
    path = (folder / f"{name}.jsonl").absolute()
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            lines = (json.dumps(record) + "\n" for record in GENERATED[name](random.Random(0)))
            draft.write_text("".join(lines), "utf-8")
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}); set data.dir.") from None
    return path


def _reversal(rng: random.Random) -> Iterator[dict[str, str]]:
    """Distinct words of 4 to 20 letters, so that no validation word is in training."""
    words = (
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 20))) for _ in range(100_000)
    )
    return ({"source": word, "target": word[::-1]} for word in dict.fromkeys(words))


def _modules(rng: random.Random) -> Iterator[dict[str, str]]:
    """Pieces of the eight largest modules of the standard library, labelled with their module."""
    records = []
    for file in sorted(standard_library(), key=lambda file: -file.stat().st_size)[:8]:
        text = " ".join(file.read_text("utf-8").split())
        records += [
            {"text": text[i : i + 200], "label": file.stem} for i in range(0, len(text), 200)
        ]
    return iter(rng.sample(records, len(records)))


GENERATED: dict[str, Callable[[random.Random], Iterator[dict[str, str]]]] = {
    "reversal": _reversal,
    "modules": _modules,
}
