"""Arrays whose rows are examples, in .npy or .npz, with their labels beside them."""

import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from revformer.data.formats.base import Reading, Row
from revformer.data.members import check_expansion, unreadable
from revformer.data.records import Record, record_of
from revformer.data.tokenizer import IdTokenizer, LevelTokenizer
from revformer.errors import DataError

logger = logging.getLogger(__name__)

# The usual names of examples, and of their labels. Either may be part of a name, as in x_train.
_EXAMPLES = "x", "data", "images", "inputs", "features", "signals", "tokens", "arr_0"
_LABELS = "y", "labels", "label", "targets", "target", "tags", "arr_1"
# Above these, whole numbers are measurements: in an array of integers, and in one of floats.
_LARGEST_ID, _LARGEST_FLOAT_ID = 300_000, 4095
_BLOCK = 1 << 20  # numbers that are looked at together


def has_rows(path: Path, reading: Reading) -> bool:
    """Otherwise a file of numbers is one stream of token ids."""
    if reading.format != "auto" or path.suffix.lower() not in (".npy", ".npz"):
        return False
    if path.suffix.lower() == ".npz" or reading.needs_fields:
        return True
    array = _load(path)
    is_table = array.ndim > 1 and array.dtype.kind == "f"
    return is_table or sum(size > 1 for size in array.shape) > 1


def labels_beside(path: Path) -> Path | None:
    """For images.npy that is images_labels.npy or labels.npy, and for x_train.npy y_train.npy."""
    names = _label_names(path.stem) if path.suffix.lower() == ".npy" else []
    return next(
        (found for n in names if (found := path.with_name(n + path.suffix)).is_file()), None
    )


def without_labels(files: list[Path]) -> list[Path]:
    beside = set(map(labels_beside, files))
    return [file for file in files if file not in beside]


def array_records(
    files: list[Path], reading: Reading, on_read: Callable[[int], Any] = lambda _: None
) -> Iterator[Record]:
    shape = None
    for path in files:
        examples, labels = _open(path, reading)
        if examples.shape[1:] != (shape := shape or examples.shape[1:]):
            found, earlier = (" x ".join(map(str, x)) for x in (examples.shape[1:], shape))
            raise DataError(
                f"{path} has rows of {found} numbers, and an earlier file of {earlier}; make them "
                "alike, or join all with data.format=tokens."
            )
        for number, example in enumerate(examples):
            values = {"file": str(path), "row": number}
            for name, array in labels.items():
                own = array[number].reshape(-1)
                label = (
                    np.char.decode(own, errors="replace") if own.dtype.kind == "S" else own
                ).tolist()
                values[name] = label[0] if len(label) == 1 else label
            row = Row(f"{path}, row {number}", values, iter([example.reshape(-1)]))
            yield record_of(row, "rows", reading)
        on_read(path.stat().st_size)


def row_shape(path: Path, reading: Reading) -> list[int]:
    """From the header alone."""
    if path.suffix.lower() != ".npz":
        return [*_load(path).shape[1:]]
    name, npy = _names_in_npz(path, reading.fields[0], [])[0], np.lib.format
    with (
        _reading(path, name),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{name}.npy") as file,
    ):
        is_first = npy.read_magic(file) == (1, 0)
        shape = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)[0]
    return [*shape[1:]]


def tokenizer_of(files: list[Path], reading: Reading) -> IdTokenizer:
    """Whole numbers are their own ids. Measurements are rounded to levels."""
    are_ids, largest, count, samples, negatives = True, 0.0, 0, [], set()
    for path in files:
        examples = _open(path, reading)[0]
        rows = max(1, _BLOCK * len(examples) // examples.size)
        for start in range(0, len(examples), rows):
            block = np.asarray(examples[start : start + rows], np.float64).reshape(-1)
            count += block.size
            block = block[np.isfinite(block)]  # the rest is refused later
            are_ids &= bool((block == block.round()).all())
            largest = block.max(initial=largest)
            are_ids &= largest <= (_LARGEST_FLOAT_ID if examples.dtype.kind == "f" else _LARGEST_ID)
            negatives |= {*np.unique(block[block < 0])[:2].tolist()}
            kept = np.random.default_rng(0).permutation(len(block))
            samples.append(block[kept[: max(1, _BLOCK * len(block) // examples.size)]])
    # One negative number among many others is padding, which is refused later too.
    if are_ids and (not negatives or (len(negatives) == 1 and largest > 16)):
        return IdTokenizer(int(largest) + 1)
    return LevelTokenizer.fitted(np.concatenate(samples), count)


def _open(path: Path, reading: Reading) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The examples, and their labels under the names of the reading's fields."""
    wanted = [name for name in getattr(reading, "label_fields", [reading.label_field]) if name]
    if path.suffix.lower() == ".npz":
        name, sources = _names_in_npz(path, reading.fields[0], wanted)
        examples, labels = _load(path, name), {k: _load(path, n) for k, n in sources.items()}
    else:
        examples, beside = _load(path), labels_beside(path)
        labels = {[*wanted, "label"][0]: _load(beside)} if beside else {}
        if wanted and not beside:
            raise DataError(
                f"{path} has no labels beside it; save them as {path.stem}_labels.npy, or both in "
                "one file with numpy.savez(FILE, x=examples, y=labels)."
            )
    if examples.ndim < 2 or not examples.size or examples.dtype.kind not in "biuf":
        raise DataError(
            f"{path} holds {examples.dtype.name} of shape {examples.shape}; give numbers, with a "
            "row for each example."
        )
    for array in labels.values() if wanted else ():
        if reading.label_kind == "class" and array.size > len(examples) == len(array):
            raise DataError(
                f"{path} has labels of shape {array.shape}; give one class for each example, as "
                ".argmax(1) makes of one-hot rows."
            )
        if array.shape[:1] != examples.shape[:1]:
            raise DataError(
                f"{path} has {len(examples):,} examples, and labels of shape {array.shape}; give "
                "one row of labels for each."
            )
    return examples, {k: x for k, x in labels.items() if x.shape[:1] == examples.shape[:1]}


def _names_in_npz(path: Path, field: str, wanted: list[str]) -> tuple[str, dict[str, str]]:
    """That of the examples, and for each of the `wanted` fields that of its labels."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise unreadable(str(path), error) from None
    check_expansion(str(path), path.stat().st_size, sum(entry.file_size for entry in entries))
    names = [entry.filename[:-4] for entry in entries if entry.filename.endswith(".npy")]

    def first(candidates: list[str], what: str) -> str:
        if found := next((name for name in candidates if name in names), None):
            return found
        raise DataError(f"{path} has the arrays {names[:12]}; name that of the {what}.")

    usual = [n for n in names if n.lower() in _EXAMPLES or _name_parts(n) & {*_EXAMPLES}]
    usual.sort(key=lambda name: "train" not in name)
    lone = names if len(names) == 1 else []
    name = first(
        [field, *usual, *lone] if field == "text" else [field], "examples in data.text_field"
    )
    beside = [n for n in (*_label_names(name), *_LABELS) if n in names]
    sources = {
        key: first([key, *beside] if key == "label" else [key], "labels in task.label_field")
        for key in wanted
    }
    sources = sources or dict(zip(["label"], beside, strict=False))
    if held_out := [n for n in usual if n != name and "train" in name]:
        _warn_once(
            f"Of {path}, only {name} is read. To score {held_out[0]}, evaluate with --data {path} "
            f"--text-field {held_out[0]}."
        )
    return name, sources


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _name_parts(name: str) -> set[str]:
    return {*re.split("[_.-]", name.lower())}


def _label_names(name: str) -> list[str]:
    if _name_parts(name) & {*_LABELS}:
        return []
    part = re.compile(rf"(?i)(?<![^_.-])({'|'.join(_EXAMPLES)})(?![^_.-])")
    swapped = [part.sub(label, name, 1) for label in (*_LABELS, "Y")] if part.search(name) else []
    return [*(f"{name}{gap}{label}" for label in _LABELS for gap in "_.-"), *swapped]


def _load(path: Path, name: str | None = None) -> np.ndarray:
    """An .npy file is mapped. An array in an .npz file is read whole."""
    with _reading(path, name):
        if name is None:
            return np.lib.format.open_memmap(path, "r")
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[name]


@contextmanager
def _reading(path: Path, name: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise DataError(
                f"{path} cannot be read: {name or 'it'} holds Python objects, as an array with "
                "rows of different lengths does. Make the rows alike, or save them as JSON Lines; "
                "save names with .astype(str)."
            ) from None
        raise unreadable(str(path), error) from None
