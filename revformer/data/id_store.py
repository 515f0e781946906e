"""Files of token ids, mapped where they lie, with the interface of a token store."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from revformer.data.arrays import without_labels
from revformer.data.formats.base import Reading, Row
from revformer.data.formats.tokens import IdFile, open_ids
from revformer.data.prepared import file_stats, named, prepared
from revformer.data.records import Record, is_description, survey, warn_once
from revformer.data.tokenizer import LARGEST_VOCABULARY, Tokenizer
from revformer.errors import DataError

FORMAT = 1


class IdStore:
    """The files in turn, as one text. As in a token store, token 0 is only context."""

    n_records, formats = 0, ["tokens"]

    def __init__(self, files: list[Path], dtype: str | None, root: Path) -> None:
        self._files = [ids for file in files if (ids := open_ids(file, dtype)).length]
        self._starts = [*itertools.accumulate((file.length for file in self._files), initial=1)]
        self._mapped: dict[int, np.ndarray] = {}
        self.widths: np.ndarray | None = None  # the bytes of text of each id, if they are known
        folder = named(root, ["ids", FORMAT, file_stats(files), dtype])
        facts = prepared(folder, self._scan, lambda at: json.loads((at / "ids.json").read_bytes()))
        self.fingerprint: str = facts["fingerprint"]
        self.largest: int = facts["largest"]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}

    @property
    def n_bytes(self) -> int:
        """For splitting, which here goes by tokens."""
        return len(self) - 1

    def token_at_byte(self, offset: int) -> int:
        return 1 + offset

    def read(self, start: int, stop: int, separator: int) -> np.ndarray:
        parts: list[Any] = [[separator] * (start == 0 < stop)]
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for number in range(first, min(bisect.bisect_left(self._starts, stop), len(self._files))):
            at = self._starts[number]
            parts.append(self._map(number)[max(0, start - at) : stop - at])
        return np.concatenate([np.asarray(part, np.int64) for part in parts])

    def bytes_between(self, start: int, stop: int) -> int:
        return 0 if self.widths is None else int(self.widths[self.read(start, stop, 0)].sum())

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse ids that `tokenizer` does not have, and take the widths of those that it has."""
        if self.largest >= tokenizer.base_size:
            for file in self._files:
                check_ids(file, tokenizer.base_size)
        self.widths = tokenizer.widths

    def _map(self, number: int) -> np.ndarray:
        if number not in self._mapped:
            if len(self._mapped) >= 64:  # each holds a file open
                del self._mapped[next(iter(self._mapped))]
            self._mapped[number] = self._files[number].mapped()
        return self._mapped[number]

    def _scan(self, folder: Path) -> None:
        digest, largest = hashlib.sha256(), 0
        with tqdm(desc="checking", total=len(self) - 1, unit="id", unit_scale=True, delay=1) as bar:
            for file in self._files:
                digest.update(file.dtype.encode())
                for number, block in enumerate(file.blocks()):
                    largest = max(largest, _check_range(file, number, block, LARGEST_VOCABULARY))
                    digest.update(block.data)
                    bar.update(len(block))
        facts = {"format": FORMAT, "largest": largest, "fingerprint": digest.hexdigest()[:32]}
        (folder / "ids.json").write_text(json.dumps(facts))


def id_files(files: list[Path], reading: Reading) -> list[Path]:
    """Those of `files` that hold token ids or other arrays, if those are what they are about."""
    if reading.format != "auto" and (reading.format != "tokens" or reading.needs_fields):
        return []
    files = without_labels(files) if reading.format == "auto" else files
    named_so = [file for file in files if file.suffix.lower() in (".bin", ".npy")]
    if reading.format == "tokens":
        ids = named_so or [file for file in files if not is_description(file.name)]
        for file in ids:
            source, _ = next(survey([file], reading), (None, None))
            if source is None or source.member.path is None:
                raise DataError(f"{file} is packed, and token ids are mapped; unpack it first.")
    else:
        found = survey(named_so, reading)
        ids = [s.member.path for s, name in found if name == "tokens" and s.member.path]
        ids = sorted(ids + [file for file in files if file.suffix.lower() == ".npz"])
    if not ids:
        return []
    others = sorted(set(files) - set(ids))
    data = [file for file in others if not is_description(file.name)]
    if reading.format == "auto":
        texts = [s.member.label for s, name in survey(data, reading) if isinstance(name, str)]
        if texts and 10 * _size(ids) < _size(data):
            return []  # stray files among texts, which are left out
        if texts:
            raise DataError(
                f"{ids[0]} holds token ids and {texts[0]} does not; choose between them with "
                "data.format=tokens or data.format=text."
            )
    for file in others[:10]:
        warn_once(f"Left out: {file} holds no token ids.")
    return ids


def id_records(files: list[Path], dtype: str | None) -> Iterator[Record]:
    """Each file is a record."""
    for path in files:
        blocks = open_ids(path, dtype).blocks()
        yield Record([blocks], None, Row(str(path), {"file": str(path)}, blocks), "tokens")


def check_ids(file: IdFile, size: int) -> None:
    for number, block in enumerate(file.blocks()):
        _check_range(file, number, block, size)


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _check_range(file: IdFile, number: int, block: np.ndarray, size: int) -> int:
    """Returns the largest id of this block of the file."""
    if (largest := int(block.max())) < size and block.min() >= 0:
        return largest
    index = int(((block < 0) | (block.astype(np.float64) >= size)).argmax())
    raise DataError(
        f"{file.path}, index {(number << 20) + index:,}: the id {block[index]} is outside the "
        f"vocabulary, which has 0 to {size - 1:,}; check data.token_dtype, data.tokenizer and "
        "model.vocab_size."
    )
