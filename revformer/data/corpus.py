"""A corpus: the token stores that a `DataConfig` names, divided into splits."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from revformer.data import arrays
from revformer.data.bpe import train_bpe
from revformer.data.built_in import GENERATED, generated_corpus, standard_library
from revformer.data.config import BPE, DataConfig
from revformer.data.download import named_corpus
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.id_store import IdStore, id_files
from revformer.data.measurements import are_symbols
from revformer.data.members import plain_name
from revformer.data.prepared import file_stats, named, try_open
from revformer.data.records import read_records
from revformer.data.split_names import SPLITS, TRAIN, believed, namer_for
from revformer.data.splitting import Store, divide
from revformer.data.store import TokenStore
from revformer.data.store_writer import open_store
from revformer.data.tokenizer import IdTokenizer, LevelTokenizer, Measurements, Tokenizer
from revformer.errors import DataError
from revformer.migrate import earlier_store_keys

_BENCHMARK = re.compile(r"(enwik\d|text8)(\.txt)?")
_WITH_FIELDS = {"jsonl", "csv", "raw_tsv", "parquet", "arrow"}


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
        """The tokens of each record, without separators."""
        store, records = self.record_store, self.records
        ends = store.document_ends[
            records.start * store.n_fields : records.stop * store.n_fields, 0
        ]
        return (np.diff(ends, prepend=self.tokens.start) - 1).reshape(-1, store.n_fields).sum(1)

    def labels(self) -> Counter[str]:
        """How often each class or tag occurs."""
        store, counts = self.record_store, Counter[str]()
        places = self.tokens if store.label_kind == "tags" else self.records
        for start in places[:: 1 << 20]:
            part = store.labels[start : min(start + (1 << 20), places.stop)]
            found = np.bincount(part[part >= 0]).tolist()
            counts.update(dict(zip(store.label_names, found, strict=False)))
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

    def input(self, record: int) -> Any:
        """The tokens of this record's text, or a tuple for the two texts of a pair."""
        store = self.record_store
        is_pair = store.n_fields == 2 and len(store.labels)
        return (
            (self.document(record), self.document(record, 1)) if is_pair else self.document(record)
        )

    def rows(self) -> np.ndarray:
        """[records, tokens], if all have one field of the same length."""
        tokens = self.record_store.tokens[self.tokens.start : self.tokens.stop]
        return tokens.reshape(len(self.records), -1)[:, :-1]

    def keys(self) -> np.ndarray:
        """The hash of each record's input, where that is known."""
        records = self.store.records if isinstance(self.store, TokenStore) else None
        return (
            np.empty(0)
            if records is None
            else records["key"][self.records.start : self.records.stop]
        )

    def tags(self, record: int) -> np.ndarray:
        """For each token of this split's record, its place in the store's `label_names`, or -1."""
        store, number = self.record_store, self.records[record]
        return store.labels[store.document_start(number) : store.document_start(number + 1) - 1]

    def document(self, record: int, field: int = 0) -> np.ndarray:
        """The tokens of one field of this split's record, without the separator."""
        store = self.record_store
        number = self.records[record] * store.n_fields + field
        start, stop = map(store.document_start, (number, number + 1))
        return store.tokens[start : stop - 1].astype(float if store.has_floats else np.int64)


@dataclass(frozen=True)
class Corpus:
    label: str  # for messages
    store: Store
    splits: dict[str, Split]  # train, val, test and all
    reading: Reading
    tokenizer: Tokenizer
    method: str  # of splitting, for people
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
        splits = [self.splits[name] for name in SPLITS]
        for noun, sizes in (
            ("documents", [len(split.records) for split in splits]),
            ("tokens", [len(split.tokens) for split in splits]),
        ):
            shares = "/".join(f"{size:,}" for size in sizes)
            count = self.store.n_records or 1
            parts.append(
                f"{sum(sizes):,} {noun} ({shares})"
                if sum(sizes)
                else f"{count:,} document{'s' * (count > 1)}"
            )
        parts.append(f"split {self.method}")
        if isinstance(self.tokenizer, LevelTokenizer):
            parts.append(f"rounded to {self.tokenizer.base_size} levels")
        return f"Read {self.label}: {', '.join(parts)}"

    def describe_copies(self) -> str:
        """How many held-out records also occur in training, but for case and spaces."""
        trained, held_out = self.splits["train"].keys(), [self.splits[n].keys() for n in SPLITS[1:]]
        if not (len(trained) and (total := sum(map(len, held_out)))):
            return ""
        val, test = (int(np.isin(keys, trained).sum()) for keys in held_out)
        where = f" ({val:,} in validation and {test:,} in test), which flatters their scores"
        where *= bool(val + test)
        return f"{val + test:,} of the {total:,} held-out records also occur in training{where}."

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
    numbers: str = "tokens",
) -> Corpus:
    """Prepare the stores that `config` names, if need be, and divide them.

    Args:
        tokenizer: With `data.tokenizer=bpe`, bytes stand for one that is still to be trained.
        reading: Names the fields of a task's records. By default there is one, of text.
        for_ids: Gives the tokenizer of a corpus of numbers, from one that would fit them.
        trained_on: The corpus's fingerprint in a run that goes on. If that run's stores of these
            files are still there, they are used, however the files would be read now.
        numbers: What the rows of an array or a table are taken for, as in `data.numbers`.
    """
    reading, root = reading_of(config, reading), Path(config.dir, ".prepared")
    reading = replace(reading, split_field=config.split_field, by_names=config.split_by == "auto")
    sources = _sources(config, reading)
    ids = [file for source in sources for file in source.ids]
    are_rows = bool(reading.columns) or any(arrays.has_rows(file, reading) for file in ids)
    if config.split_field and not are_rows and (sources[0].ids or reading.format == "bytes"):
        raise DataError(f"{sources[0].label} has no records; unset data.split_field.")
    if config.tokenizer == BPE and not tokenizer.definition and any(s.ids for s in sources):
        raise DataError(f"{sources[0].label} holds token ids already; set data.tokenizer to null.")
    shape = arrays.row_shape(sources[0].ids[0], reading) if are_rows and sources[0].ids else None

    def corpus_of(stores: Sequence[Store], tokenizer: Tokenizer) -> Corpus:
        corpus = _split_up(sources, stores, config, reading, tokenizer)
        return replace(corpus, row_shape=[corpus.longest] if reading.columns else shape)

    def opened(tokenizer: Tokenizer) -> Corpus:
        stores = [source.open(config, reading, tokenizer, root, are_rows) for source in sources]
        return corpus_of(stores, tokenizer)

    # What is fitted sees only the training split, which is the same under every tokenizer.
    if for_ids and are_rows:
        size = arrays.count_ids(ids, reading) if ids and numbers != "measurements" else None
        if size and (numbers == "tokens" or are_symbols(arrays.first_rows(ids[0], reading))):
            tokenizer = for_ids(IdTokenizer(size))
        elif numbers != "tokens":
            tokenizer = Measurements()
        else:
            tokenizer = LevelTokenizer.fitted(opened(Measurements()).split("train").rows())
    elif for_ids and ids:
        largest = (IdStore(s.ids, config.token_dtype, root).largest for s in sources if s.ids)
        tokenizer = for_ids(IdTokenizer(1 + max(largest)))
    elif config.tokenizer == BPE and not tokenizer.definition:
        train = opened(tokenizer).split("train")
        tokenizer = train_bpe(train.record_store, train.tokens, config.vocab_size, root)
    if trained_on:
        earlier = [source.earlier_stores(config, reading, tokenizer, root) for source in sources]
        for stores in itertools.product(*earlier):
            if (corpus := corpus_of(stores, tokenizer)).fingerprint == trained_on:
                return corpus
    return opened(tokenizer)


class _Source(NamedTuple):
    """The files of one store."""

    split: str  # that they are or, for "train", that are divided
    label: str
    files: list[Path]
    ids: list[Path]  # those of them that hold numbers

    def open(
        self, config: DataConfig, reading: Reading, tokenizer: Tokenizer, root: Path, are_rows: bool
    ) -> Store:
        if self.ids and not are_rows:
            (store := IdStore(self.ids, config.token_dtype, root)).check(tokenizer)
            return store
        files, reading, beside = self._as_read(config, reading)
        read = arrays.array_records if self.ids else read_records
        return open_store(files, reading, tokenizer, root, read, beside)

    def earlier_stores(
        self, config: DataConfig, reading: Reading, tokenizer: Tokenizer, root: Path
    ) -> list[TokenStore]:
        files, reading, beside = self._as_read(config, reading)
        stats = file_stats([*files, *beside])
        keys = earlier_store_keys(stats, asdict(reading), reading.label_kind, tokenizer.key)
        found = (try_open(named(root, key), TokenStore.verified) for key in keys)
        return [store for store in found if store is not None]

    def _as_read(
        self, config: DataConfig, reading: Reading
    ) -> tuple[list[Path], Reading, list[Path]]:
        """The files, how they are read, and the files of labels beside them."""
        if self.split != "train":  # all of it is held out, whatever its names say
            reading = replace(reading, split_field=None, by_names=False)
        if not self.ids:
            return self.files, as_published(self.files, config, reading), []
        beside = [*filter(None, map(arrays.labels_beside, self.ids))]
        return self.ids, replace(reading, format="rows"), beside


def _split_up(
    sources: list[_Source],
    stores: Sequence[Store],
    config: DataConfig,
    reading: Reading,
    tokenizer: Tokenizer,
) -> Corpus:
    for source, store in zip(sources, stores, strict=True):
        if len(store) <= 1:
            raise DataError(f"{source.label} is empty; give a corpus that holds some text.")
    apart = {
        source.split: Split.whole(store)
        for source, store in zip(sources[1:], stores[1:], strict=True)
    }
    train, val, test = [*config.split, 0][:3]
    shares: list[float] = [1, 0, 0] if "val" in apart else [train, val, 0 if apart else test]
    is_stream = not reading.needs_fields and stores[0].formats != ["rows"]
    store, tokens, records, method = divide(stores[0], config, shares, is_stream)
    splits = {
        name: Split(store, range(*tokens[n : n + 2]), range(*records[n : n + 2]))
        for n, name in enumerate(SPLITS)
    }
    splits |= apart | {"all": Split.whole(store)}
    return Corpus(
        sources[0].label, store, splits, reading, tokenizer, "by file" if apart else method
    )


def reading_of(config: DataConfig, reading: Reading | None = None) -> Reading:
    reading = reading or Reading(fields=config.text_fields)
    return replace(reading, format=config.format, encoding=config.encoding)


def as_published(files: list[Path], config: DataConfig, reading: Reading) -> Reading:
    """Benchmarks are read byte for byte."""
    is_raw = reading.format == "auto" and _is_benchmark(files, config)
    return replace(reading, format="bytes") if is_raw else reading


def _sources(config: DataConfig, reading: Reading) -> list[_Source]:
    """First what is to be divided, and then the files that are a split by themselves."""
    if config.path is not None:
        label, files = f"data.path={config.path}", find_files(config.path)
    elif config.name == "stdlib":
        label, files = "Python's standard library", standard_library()
    elif config.name in GENERATED:
        label, files = config.name, [generated_corpus(config.name, Path(config.dir))]
    else:
        label, files = config.name, [named_corpus(config).absolute()]
    apart = []
    for split, path in ("val", config.val_path), ("test", config.test_path):
        if path is not None:
            own = find_files(path, key := f"data.{split}_path")
            held_out = {file.resolve() for file in own}
            held_out |= {x.resolve() for file in own if (x := arrays.labels_beside(file))}
            if not (files := [file for file in files if file.resolve() not in held_out]):
                raise DataError(f"{key} covers all of {label}; leave it out, or name other files.")
            apart.append(_Source(split, f"{key}={path}", own, id_files(own, reading)))
    ids = id_files(files, reading)
    # Token ids and raw bytes have no records that could carry the name of their file.
    is_stream = (
        not any(arrays.has_rows(file, reading) for file in ids)
        if ids
        else reading.format == "bytes"
    )
    if is_stream and reading.by_names and not reading.needs_fields:
        files, name_of = ids or files, namer_for(ids or files)
        names = believed(np.array([name_of(str(file)) for file in files])).clip(TRAIN)
        files, *others = ([*itertools.compress(files, names == n)] for n in range(TRAIN, TRAIN + 3))
        for split, own in zip(SPLITS[1:], others, strict=True):
            if own and split not in (source.split for source in apart):
                apart.append(_Source(split, str(own[0]), own, own if ids else []))
        ids = files if ids else []
    return [_Source("train", label, files, ids), *sorted(apart, reverse=True)]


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
