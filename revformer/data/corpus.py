"""A corpus: the token stores that a `DataConfig` names, divided into splits."""

import bisect
import hashlib
import itertools
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from revformer.data.built_in import GENERATED, generated_corpus, standard_library
from revformer.data.config import DataConfig
from revformer.data.download import named_corpus
from revformer.data.files import find_files, plain_name
from revformer.data.records import Reading
from revformer.data.store import TokenStore, open_store
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError

logger = logging.getLogger(__name__)

_BENCHMARK = re.compile(r"(enwik\d|text8)(\.txt)?")


@dataclass(frozen=True)
class Split:
    """A run of tokens, which is also a run of whole records if the store has any."""

    store: TokenStore
    tokens: range
    records: range

    @classmethod
    def whole(cls, store: TokenStore) -> "Split":
        return cls(store, range(1, len(store.tokens)), range(store.n_records))

    def document(self, record: int, field: int = 0) -> np.ndarray:
        """The tokens of one field of this split's record, without the separator."""
        number = self.records[record] * self.store.n_fields + field
        start, stop = map(self.store.document_start, (number, number + 1))
        return self.store.tokens[start : stop - 1].astype(np.int64)


@dataclass(frozen=True)
class Corpus:
    label: str  # for messages
    store: TokenStore
    splits: dict[str, Split]  # train, val, test and all

    @property
    def has_documents(self) -> bool:
        return any(split.store.n_records for split in self.splits.values())

    @property
    def fingerprint(self) -> str:
        parts = [(s.store.fingerprint, s.tokens.start, s.tokens.stop) for s in self.splits.values()]
        return f"{self.store.fingerprint}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:8]}"

    def check_shares(self, shares: list[float]) -> None:
        """A few large documents, which stay whole, may leave the training split a small rest."""
        train, val, test = (len(self.splits[name].tokens) for name in ("train", "val", "test"))
        if (
            self.splits["val"].store is not self.store
            or train * sum(shares) >= shares[0] * (train + val + test) * 0.75
        ):
            return
        message = (
            f"{self.label} has too few documents for data.split: training gets {train:,} tokens, "
            f"validation {val:,} and test {test:,}. Name the held-out files in data.val_path."
        )
        if max(val, test) > 4 * train:
            raise DataError(message)
        logger.warning("%s", message)

    def split(self, name: str) -> Split:
        if not self.splits[name].tokens:
            raise DataError(
                f"{self.label} is too short: its {name} split is empty. Use more data, give that "
                "split a larger share in data.split, or set data.val_path."
            )
        return self.splits[name]


def open_corpus(config: DataConfig, tokenizer: Tokenizer, reading: Reading | None = None) -> Corpus:
    """`reading` names the fields of a task's records; by default there is one, of text."""
    reading = reading or Reading(fields=(config.text_field,))
    reading = replace(reading, format=config.format, encoding=config.encoding)

    def prepare(label: str, files: list[Path]) -> TokenStore:
        as_published = reading.format == "auto" and _is_benchmark(files, config)
        how = replace(reading, format="bytes") if as_published else reading
        store = open_store(files, how, tokenizer, Path(config.dir, ".prepared"))
        if len(store.tokens) <= 1:
            raise DataError(f"{label} is empty; give a corpus that holds some text.")
        return store

    if config.path is not None:
        label, files = f"data.path={config.path}", find_files(config.path)
    elif config.name == "stdlib":
        label, files = "Python's standard library", standard_library()
    elif config.name in GENERATED:
        label, files = config.name, [generated_corpus(config.name, Path(config.dir))]
    else:
        label, files = config.name, [named_corpus(config).absolute()]
    val_files = None if config.val_path is None else find_files(config.val_path, "data.val_path")
    held_out = {file.resolve() for file in val_files or []}
    if not (files := [file for file in files if file.resolve() not in held_out]):
        raise DataError(f"data.val_path covers all of {label}; leave it out, or name other files.")
    store = prepare(label, files)
    splits = _divide(store, [1, 0, 0] if val_files else [*config.split, 0][:3])
    if val_files:
        splits["val"] = Split.whole(prepare(f"data.val_path={config.val_path}", val_files))
    return Corpus(label, store, splits | {"all": Split.whole(store)})


def _is_benchmark(files: list[Path], config: DataConfig) -> bool:
    """A benchmark's own file, or a stand-in for it whose name gives no other format."""
    name = plain_name(files[0].name)
    stands_in = config.name not in ("stdlib", *GENERATED) and Path(name).suffix in (
        "",
        ".bin",
        ".raw",
        ".dat",
    )
    is_own_archive = files[0].suffix == ".zip" and name != config.name
    return len(files) == 1 and (
        bool(_BENCHMARK.fullmatch(name)) or (stands_in and not is_own_archive)
    )


def _divide(store: TokenStore, shares: list[float]) -> dict[str, Split]:
    """Cut by bytes of text, so that a split holds the same text under every tokenizer."""
    offsets = [round(store.n_bytes * s / sum(shares)) for s in itertools.accumulate(shares)]
    records = [0] * 4
    if store.n_records:
        records = [0, *_record_borders(store, offsets, shares)]
        tokens = [store.document_start(record * store.n_fields) for record in records]
    else:
        tokens = [1, *map(store.token_at_byte, offsets)]
    return {
        name: Split(store, range(*tokens[i : i + 2]), range(*records[i : i + 2]))
        for i, name in enumerate(("train", "val", "test"))
    }


def _record_borders(store: TokenStore, offsets: list[int], shares: list[float]) -> list[int]:
    """The borders nearest to `offsets` that leave a record for each split, earlier ones first."""
    ends = store.document_ends[store.n_fields - 1 :: store.n_fields, 1]
    borders = [0]
    for index, offset in enumerate(offsets):
        border = bisect.bisect_right(ends, offset)
        start = ends[border - 1] if border else 0
        if border < len(ends) and ends[border] - offset < offset - start:
            border += 1
        border = min(border, len(ends) - sum(share > 0 for share in shares[index + 1 :]))
        borders.append(min(max(border, borders[-1] + (shares[index] > 0)), len(ends)))
    return borders[1:]
