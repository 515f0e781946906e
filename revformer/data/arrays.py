"""Arrays whose rows are examples, in .npy or .npz, with their labels beside them."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from revformer.data.formats.base import MissingField, Reading, Row, warn_once
from revformer.data.members import check_expansion, unreadable
from revformer.data.records import Record, record_of
from revformer.data.split_names import TRAIN, is_test, namer_for, split_in
from revformer.errors import DataError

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
    shape, name_of = None, namer_for(files)
    for path in files:
        for name in _example_names(path, reading):
            split = (split_in(name or "") or name_of(str(path))) * reading.by_names
            try:
                examples, labels = _open(path, name, reading)
            except MissingField as error:
                if not (is_test(split) and (name or len(files) > 1)):
                    raise
                warn_once(f"Left out: {error}")
                continue
            if examples.shape[1:] != (shape := shape or examples.shape[1:]):
                found, earlier = (" x ".join(map(str, x)) for x in (examples.shape[1:], shape))
                raise DataError(
                    f"{path} has rows of {found} numbers, and an earlier array of {earlier}; make "
                    "them alike, or join all with data.format=tokens."
                )
            for number, example in enumerate(examples):
                values = {"file": str(path), "row": number}
                values |= {key: _as_label(array[number]) for key, array in labels.items()}
                row = Row(f"{path}, row {number}", values, iter([example.reshape(-1)]))
                yield record_of(row, "rows", reading, split)
        on_read(path.stat().st_size)


def _as_label(values: np.ndarray) -> Any:
    own = np.reshape(values, -1)
    label = (np.char.decode(own, errors="replace") if own.dtype.kind == "S" else own).tolist()
    return label[0] if len(label) == 1 else label


def row_shape(path: Path, reading: Reading) -> list[int]:
    """From the header alone."""
    if path.suffix.lower() != ".npz":
        return [*_load(path).shape[1:]]
    with _reading(path, name := _example_names(path, reading)[0]):
        return [*_stored_shape(path, name)[1:]]


def first_rows(path: Path, reading: Reading) -> np.ndarray:
    """About a million numbers, as [rows, numbers]."""
    examples = _load(path, _example_names(path, reading)[0])
    count = max(16, _BLOCK * len(examples) // examples.size)
    return np.asarray(examples[:count], np.float64).reshape(min(count, len(examples)), -1)


def _stored_shape(path: Path, name: str) -> tuple[int, ...]:
    """Of an array in an .npz. NumPy would reserve its memory before it finds the data missing."""
    npy = np.lib.format
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        is_first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            file
        )
        size = archive.getinfo(f"{name}.npy").file_size
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name} claims the shape {shape}, but has only {size:,} bytes")
    return shape


def count_ids(files: list[Path], reading: Reading) -> int | None:
    """The size of the vocabulary if the numbers are token ids, which are whole. None otherwise."""
    largest, negatives = 0.0, set()
    for examples in (_load(path, name) for path in files for name in _example_names(path, reading)):
        limit = _LARGEST_FLOAT_ID if examples.dtype.kind == "f" else _LARGEST_ID
        if examples.ndim < 2 or not examples.size or examples.dtype.kind not in "biuf":
            return None  # which is refused later
        rows = max(1, _BLOCK * len(examples) // examples.size)
        for start in range(0, len(examples), rows):
            block = np.asarray(examples[start : start + rows], np.float64).reshape(-1)
            block = block[np.isfinite(block)]  # the rest is refused later too
            largest = block.max(initial=largest)
            negatives |= {*np.unique(block[block < 0])[:2].tolist()}
            if largest > limit or (block != block.round()).any():
                return None
    # One negative number among many others is padding, which is refused with its row.
    return int(largest) + 1 if not negatives or (len(negatives) == 1 and largest > 16) else None


def _open(
    path: Path, name: str | None, reading: Reading
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The examples of this name, and their labels under the names of the reading's fields."""
    wanted = [key for key in getattr(reading, "label_fields", [reading.label_field]) if key]
    examples = _load(path, name)
    if name is not None:
        sources = _label_arrays(path, name, [*wanted, *filter(None, [reading.split_field])])
        labels = {key: _load(path, source) for key, source in sources.items()}
    else:
        beside = labels_beside(path)
        labels = {[*wanted, "label"][0]: _load(beside)} if beside else {}
        if wanted and not beside:
            raise MissingField(
                f"{path} has no labels beside it; save them as {path.stem}_labels.npy, or both in "
                "one file with numpy.savez(FILE, x=examples, y=labels)."
            )
    if examples.ndim < 2 or not examples.size or examples.dtype.kind not in "biuf":
        raise DataError(
            f"{path} holds {examples.dtype.name} of shape {examples.shape}; give numbers, with a "
            "row for each example."
        )
    for key, array in labels.items() if wanted else ():
        if array.shape[:1] != examples.shape[:1]:
            raise DataError(
                f"{path} has {len(examples):,} examples, and labels of shape {array.shape}; give "
                "one row of labels for each."
            )
        tags, shape = array.size // len(array), examples.shape[1:]
        if (
            reading.label_kind == "tags"
            and key in wanted
            and tags not in (shape[0], math.prod(shape))
        ):
            raise DataError(
                f"{path} has {tags:,} tags for each row of shape {shape}; give one for each "
                "number, or for each step of a signal of shape [example, time, channel]."
            )
    return examples, {k: x for k, x in labels.items() if x.shape[:1] == examples.shape[:1]}


def _example_names(path: Path, reading: Reading) -> list[Any]:
    """Of the arrays of examples in an .npz: first the one to train on, and if names count, those
    of the other splits. An .npy has only one, without a name."""
    if path.suffix.lower() != ".npz":
        return [None]
    names, field = _names_in(path), reading.fields[0]
    usual = [n for n in names if _name_parts(n) & {*_EXAMPLES} or n in _EXAMPLES or _stem(n) == ""]
    usual = [n for n in usual if not _name_parts(n) & {*_LABELS}]
    usual.sort(key=lambda name: (split_in(name) > TRAIN, split_in(name) != TRAIN))
    wanted = [field, *usual, *names * (len(names) == 1)] if field == "text" else [field]
    if not (name := next((n for n in wanted if n in names), None)):
        raise _no_array(path, "examples in data.text_field")
    has_others = reading.by_names and split_in(name) <= TRAIN
    return [
        name,
        *(n for n in names if has_others and split_in(n) > TRAIN and _stem(n) == _stem(name)),
    ]


def _label_arrays(path: Path, name: str, fields: list[str]) -> dict[str, str]:
    """For each field, the array that goes with the examples `name`."""
    names, split, found = _names_in(path), split_in(name), {}
    of_split = [n for n in names if split_in(n) == split and n != name]
    beside = [n for n in _label_names(name) if n in names]
    beside += [n for label in _LABELS for n in of_split if _stem(n) == label]
    beside += [n for n in _LABELS if n in names and split <= TRAIN]
    for field in fields:
        own = [n for n in of_split if split and _stem(n) == _stem(field)] + [field] * (
            field in names
        )
        if not (candidates := own + beside * (field == "label")):
            raise _no_array(path, f"labels of {name} in task.label_field")
        found[field] = candidates[0]
    return found or dict(zip(["label"], beside, strict=False))


def _names_in(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise unreadable(str(path), error) from None
    check_expansion(str(path), path.stat().st_size, sum(entry.file_size for entry in entries))
    return [entry.filename[:-4] for entry in entries if entry.filename.endswith(".npy")]


def _no_array(path: Path, what: str) -> MissingField:
    return MissingField(f"{path} has the arrays {_names_in(path)[:12]}; name that of the {what}.")


def _stem(name: str) -> str:
    """Without the word for its split."""
    return "_".join(word for word in _words(name) if not split_in(word))


def _words(name: str) -> list[str]:
    return re.split("[_.-]", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _name_parts(name: str) -> set[str]:
    return {*_words(name)}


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
        _stored_shape(path, name)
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
