"""The names by which files, folders, arrays and records say which split they belong to."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from revformer.data.members import plain_name

SPLITS = "train", "val", "test"
UNNAMED, TRAIN, VAL, TEST = range(4)  # the number of a split is one more than its place in SPLITS
# Added for a file of plain text, whose name may be chance, as in requirements-dev.txt.
_DOUBTFUL = 4

_WORDS = dict.fromkeys(["train", "training"], TRAIN)
_WORDS |= dict.fromkeys(["val", "valid", "validation", "dev", "testa"], VAL)
_WORDS |= dict.fromkeys(["test", "testing", "eval", "evaluation", "testb"], TEST)
_OF_RECORDS = re.compile(
    r".*\.(jsonl|ndjson|csv|tsv|parquet|arrow|feather|np[yz]|bin|conllu?|iob2?|bio|fa|fasta|f[an]a)"
)
_OF_TEXT = re.compile(rf"[^.]*|.*\.(txt|text|json|raw|tokens|{'|'.join(_WORDS)})")


def split_in(name: str) -> int:
    """The split that a word of `name` stands for, as in x_test, wiki.valid.raw or trainImages."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = (re.sub("(data|set|dataset)$", "", word) for word in words)
    found = {_WORDS[stem] for stem in stems if stem in _WORDS}
    return found.pop() if len(found) == 1 else UNNAMED


def namer_for(files: list[Path], are_records: bool = False) -> Callable[[str], int]:
    """Gives the split of one of these files, or of a member of it, by its name or a folder's.

    `are_records` if that holds whatever a file's suffix. The folders that all files share do not
    count. Pass the results through `believed`.
    """
    root = os.path.commonpath([file.parent for file in files])

    def name_of(label: str) -> int:
        *folders, file = re.split(r"[/\\:]", label.removeprefix(root).lstrip("/\\"))
        found = next(filter(None, map(split_in, [file, *reversed(folders)])), UNNAMED)
        name = plain_name(file)
        if not found or are_records or _OF_RECORDS.fullmatch(name):
            return found
        is_plain = not folders and name.partition(".")[0] in _WORDS
        return found + _DOUBTFUL * (not is_plain) if _OF_TEXT.fullmatch(name) else UNNAMED

    return name_of


def is_test(name: int) -> bool:
    return name % _DOUBTFUL == TEST


def believed(names: np.ndarray) -> np.ndarray:
    """Doubtful names count if some data is named for training. None does if all is held out."""
    splits = names % _DOUBTFUL
    splits = splits if (splits == TRAIN).any() else np.where(names > _DOUBTFUL, UNNAMED, splits)
    return splits if (splits <= TRAIN).any() else np.zeros_like(splits)
