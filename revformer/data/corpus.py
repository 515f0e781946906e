"""A corpus: the token stores that a `DataConfig` names, divided into splits."""

import bisect
import hashlib
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from revformer.data import arrays
from revformer.data.bpe import train_bpe
from revformer.data.built_in import GENERATED, generated_corpus, standard_library
from revformer.data.config import BPE, DataConfig
from revformer.data.download import named_corpus
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.id_store import IdStore, id_files
from revformer.data.members import plain_name
from revformer.data.prepared import file_stats, named, try_open
from revformer.data.store import TokenStore
from revformer.data.store_writer import open_store, shuffled_store
from revformer.data.tokenizer import IdTokenizer, LevelTokenizer, Tokenizer
from revformer.errors import DataError
from revformer.migrate import earlier_store_keys

logger = logging.getLogger(__name__)

_BENCHMARK = re.compile(r"(enwik\d|text8)(\.txt)?")
_WITH_FIELDS = {"jsonl", "csv", "raw_tsv", "parquet", "arrow"}

Store = TokenStore | IdStore


def check_options(formats: set[str], label: str, given: dict[str, str]) -> None:
    """Refuse an option that none of the formats has a use for. `given` has the flag of each."""
    takers = {
        "text_field": _WITH_FIELDS | {"fasta", "conll", "rows"},
        "encoding": {"text", "jsonl", "csv", "raw_tsv", "fasta", "conll"},
        "token_dtype": {"tokens"},
    }
    for name, flag in given.items():
        if not formats & takers[name]:
            raise DataError(
                f"{label} is read as {' and '.join(sorted(formats))}, to which {flag} does not "
                "apply; leave that out, or name the right format."
            )


@dataclass(frozen=True)
class Split:
    """A run of tokens, which is also a run of whole records if the store has any."""

    store: Store
    tokens: range
    records: range

    @classmethod
    def whole(cls, store: Store) -> "Split":
        return cls(store, range(1, len(store)), range(store.n_records))

    @property
    def record_store(self) -> TokenStore:
        assert isinstance(self.store, TokenStore)
        return self.store

    @property
    def row_length(self) -> int | None:
        """Of each record, if they are the rows of an array."""
        return self.record_store.longest if self.store.formats == ["rows"] else None

    def lengths(self) -> np.ndarray:
        """The tokens of each document, without the separator."""
        store, records = self.record_store, self.records
        ends = store.document_ends[
            records.start * store.n_fields : records.stop * store.n_fields, 0
        ]
        return np.diff(ends, prepend=self.tokens.start) - 1

    def labels(self) -> Counter[str]:
        store, counts = self.record_store, Counter[str]()
        for start in self.records[:: 1 << 20]:
            part = store.labels[start : min(start + (1 << 20), self.records.stop)]
            counts.update(dict(zip(store.label_names, np.bincount(part).tolist(), strict=False)))
        return +counts

    def numbers(self) -> np.ndarray:
        """[records, numbers], if those are the labels."""
        store = self.record_store
        return store.labels.reshape(store.n_records, -1)[self.records.start : self.records.stop]

    def label(self, record: int) -> Any:
        """The name of this record's class, its numbers, or the tokens of its second field."""
        store = self.record_store
        if store.label_kind == "numbers":
            return self.numbers()[record]
        if store.label_names:
            return store.label_names[store.labels[self.records[record]]]
        return self.document(record, 1)

    def tags(self, record: int) -> np.ndarray:
        """For each token of this split's record, its place in the store's `label_names`, or -1."""
        store, number = self.record_store, self.records[record]
        return store.labels[store.document_start(number) : store.document_start(number + 1) - 1]

    def document(self, record: int, field: int = 0) -> np.ndarray:
        """The tokens of one field of this split's record, without the separator."""
        store = self.record_store
        number = self.records[record] * store.n_fields + field
        start, stop = map(store.document_start, (number, number + 1))
        return store.tokens[start : stop - 1].astype(np.int64)


@dataclass(frozen=True)
class Corpus:
    label: str  # for messages
    store: Store
    splits: dict[str, Split]  # train, val, test and all
    reading: Reading
    tokenizer: Tokenizer
    row_shape: list[int] | None = None  # of an example in an array

    @property
    def formats(self) -> set[str]:
        return {name for split in self.splits.values() for name in split.store.formats}

    def describe(self) -> str:
        """What was read, in one line."""
        parts = [" and ".join(sorted(self.formats))]
        if self.formats & _WITH_FIELDS and self.reading.names:
            names = ", ".join(f'"{name}"' for name in self.reading.names)
            parts.append(f"field{'s' * (len(self.reading.names) > 1)} {names}")
        splits = [self.splits[name] for name in ("train", "val", "test")]
        for noun, sizes in (
            ("documents", [len(split.records) for split in splits]),
            ("tokens", [len(split.tokens) for split in splits]),
        ):
            shares = "/".join(f"{size:,}" for size in sizes)
            parts.append(f"{sum(sizes):,} {noun} ({shares})" if sum(sizes) else "1 document")
        if self.reading.label_field is not None and self.reading.label_kind == "class":
            counts = sum((split.labels() for split in splits), Counter[str]())
            shown = [f"{name[:60]!r} {count:,}" for name, count in sorted(counts.items())[:50]]
            parts.append(
                f"{len(counts)} classes: {', '.join(shown + ['...'] * (len(counts) > 50))}"
            )
        if isinstance(self.tokenizer, LevelTokenizer):
            parts.append(f"rounded to {self.tokenizer.base_size} levels")
        return f"Read {self.label}: {', '.join(parts)}"

    @property
    def longest(self) -> int:
        """The tokens of its longest document."""
        return max(split.record_store.longest for split in self.splits.values())

    @property
    def label_names(self) -> set[str]:
        return {name for split in self.splits.values() for name in split.record_store.label_names}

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


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    reading: Reading | None = None,
    for_ids: Callable[[IdTokenizer], Tokenizer] | None = None,
    trained_on: str = "",
) -> Corpus:
    """Prepare the stores that `config` names, if need be, and divide them.

    Args:
        tokenizer: With `data.tokenizer=bpe`, bytes stand for one that is still to be trained.
        reading: Names the fields of a task's records. By default there is one, of text.
        for_ids: Gives the tokenizer of a corpus of numbers, from one that would fit them.
        trained_on: The corpus's fingerprint in a run that goes on. If that run's stores of these
            files are still there, they are used, however the files would be read now.
    """
    reading, root = reading_of(config, reading), Path(config.dir, ".prepared")
    labels, sources = zip(*_sources(config), strict=True)
    ids = [id_files(files, reading) for files in sources]
    are_rows = any(arrays.has_rows(file, reading) for files in ids for file in files)
    id_stores = [IdStore(f, config.token_dtype, root) if f and not are_rows else None for f in ids]
    is_untrained = config.tokenizer == BPE and not tokenizer.definition
    if is_untrained and any(ids):
        raise DataError(f"{labels[0]} holds token ids already; set data.tokenizer to null.")
    if for_ids and are_rows:
        tokenizer = for_ids(arrays.tokenizer_of([*itertools.chain(*ids)], reading))
    elif for_ids and any(ids):
        tokenizer = for_ids(IdTokenizer(1 + max(s.largest for s in id_stores if s is not None)))
    shape = arrays.row_shape(ids[0][0], reading) if are_rows and ids[0] else None

    def corpus_of(stores: Sequence[Store]) -> Corpus:
        for label, store in zip(labels, stores, strict=True):
            if len(store) <= 1:
                raise DataError(f"{label} is empty; give a corpus that holds some text.")
        return replace(_split_up(labels[0], stores, config, reading, tokenizer), row_shape=shape)

    def open_one(files: list[Path], found_ids: list[Path], store: IdStore | None) -> Store:
        if store is not None:
            store.check(tokenizer)
            return store
        if not found_ids:
            return open_store(files, as_published(files, config, reading), tokenizer, root)
        beside = [*filter(None, map(arrays.labels_beside, found_ids))]
        rows = replace(reading, format="rows")
        return open_store(found_ids, rows, tokenizer, root, arrays.array_records, beside)

    if is_untrained:  # the splits hold the same text under every tokenizer
        train = corpus_of([*map(open_one, sources, ids, id_stores)]).split("train")
        tokenizer = train_bpe(train.record_store, train.tokens, config.vocab_size, root)
    if trained_on:
        options = [_earlier_stores(files, config, reading, tokenizer, root) for files in sources]
        for corpus in map(corpus_of, itertools.product(*options)):
            if corpus.fingerprint == trained_on:
                return corpus
    return corpus_of([*map(open_one, sources, ids, id_stores)])


def _earlier_stores(
    files: list[Path], config: DataConfig, reading: Reading, tokenizer: Tokenizer, root: Path
) -> list[TokenStore]:
    options = asdict(as_published(files, config, reading))
    keys = earlier_store_keys(file_stats(files), options, tokenizer.key)
    found = (try_open(named(root, key), TokenStore.verified) for key in keys)
    return [store for store in found if store is not None]


def _split_up(
    label: str, stores: Sequence[Store], config: DataConfig, reading: Reading, tokenizer: Tokenizer
) -> Corpus:
    """Records are shuffled first, since they may be sorted. Text files stay in their order."""
    store, *held_out = stores
    seed = config.split_seed
    if isinstance(seed, str):
        seed = None if store.formats == ["text"] else 0
    if seed is not None and not held_out and isinstance(store, TokenStore) and store.n_records:
        store = shuffled_store(store, seed)
    splits = _divide(store, [1, 0, 0] if held_out else [*config.split, 0][:3])
    if held_out:
        splits["val"] = Split.whole(held_out[0])
    return Corpus(label, store, splits | {"all": Split.whole(store)}, reading, tokenizer)


def reading_of(config: DataConfig, reading: Reading | None = None) -> Reading:
    reading = reading or Reading(fields=(config.text_field,))
    return replace(reading, format=config.format, encoding=config.encoding)


def as_published(files: list[Path], config: DataConfig, reading: Reading) -> Reading:
    """Benchmarks are read byte for byte."""
    is_raw = reading.format == "auto" and _is_benchmark(files, config)
    return replace(reading, format="bytes") if is_raw else reading


def _sources(config: DataConfig) -> list[tuple[str, list[Path]]]:
    """The label and the files of the corpus and, if it is given apart, of validation."""
    if config.path is not None:
        label, files = f"data.path={config.path}", find_files(config.path)
    elif config.name == "stdlib":
        label, files = "Python's standard library", standard_library()
    elif config.name in GENERATED:
        label, files = config.name, [generated_corpus(config.name, Path(config.dir))]
    else:
        label, files = config.name, [named_corpus(config).absolute()]
    if config.val_path is None:
        return [(label, files)]
    val_files = find_files(config.val_path, "data.val_path")
    held_out = {file.resolve() for file in val_files}
    if not (files := [file for file in files if file.resolve() not in held_out]):
        raise DataError(f"data.val_path covers all of {label}; leave it out, or name other files.")
    return [(label, files), (f"data.val_path={config.val_path}", val_files)]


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


def _divide(store: Store, shares: list[float]) -> dict[str, Split]:
    """Cut by bytes of text, so that a split holds the same text under every tokenizer."""
    offsets = [round(store.n_bytes * s / sum(shares)) for s in itertools.accumulate(shares)]
    records = [0] * 4
    if isinstance(store, TokenStore) and store.n_records:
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
