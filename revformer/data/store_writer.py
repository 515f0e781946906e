"""Prepare a token store from records, once, in memory that does not grow with it."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from revformer.data.files import json_digest
from revformer.data.formats.base import Reading
from revformer.data.labels import MOST_TAGS, Tags, last_tokens
from revformer.data.prepared import file_stats, named, prepared
from revformer.data.records import Record, read_records
from revformer.data.store import FILES, FORMAT, RECORDS, TokenStore
from revformer.data.tokenizer import Measurements, Tokenizer
from revformer.errors import DataError

_BYTE_SEPARATOR = 0xFF  # no UTF-8 text holds it, so documents of bytes need only one byte a token

Reader = Callable[[list[Path], Reading, Callable[[int], Any]], Iterable[Record]]


def open_store(
    files: list[Path],
    reading: Reading,
    tokenizer: Tokenizer,
    root: Path,
    read: Reader = read_records,
    also_read: Sequence[Path] = (),
) -> TokenStore:
    """Open the store of these files under `root`. The first process to ask prepares it."""
    stats = file_stats([*files, *also_read])
    are_bytes = not tokenizer.definition and reading.format != "rows"

    def write(folder: Path) -> None:
        size = sum(size for _, size, _ in stats)
        with ExitStack() as stack:
            bar = tqdm(
                desc="preparing", total=size, unit="B", unit_scale=True, delay=1, disable=None
            )
            separator = None if are_bytes else tokenizer.base_size
            writer = _Writer(folder, separator, tokenizer.dtype, reading.label_kind, stack)
            formats = set()
            for record in read(files, reading, stack.enter_context(bar).update):
                formats.add(record.format)
                writer.add_record(record, reading, tokenizer)
            is_single = writer.n_documents <= 1 and not reading.needs_fields
            writer.finish(is_single, fields=len(reading.fields), formats=sorted(formats))

    key = [FORMAT, stats, asdict(reading), reading.label_kind, tokenizer.key]
    return prepared(named(root, key), write, TokenStore.verified)


def reordered_store(store: TokenStore, order: Iterable[int], name: Any = None) -> TokenStore:
    """A copy with the records in this order. Unless that is an array, it needs a `name`."""
    if isinstance(order, np.ndarray):
        if (np.diff(order) > 0).all():
            return store
        name = hashlib.sha256(order.tobytes()).hexdigest()

    def write(folder: Path) -> None:
        with ExitStack() as stack:
            separator = store.separator if len(store.widths) else None
            writer = _Writer(folder, separator, store.tokens.dtype, store.label_kind, stack)
            for record in tqdm(
                order, "splitting", store.n_records, unit=" records", delay=1, disable=None
            ):
                if store.records is not None:
                    writer.write(RECORDS, store.records[record].tobytes())
                for document in range(record * store.n_fields, (record + 1) * store.n_fields):
                    start, stop = map(store.document_start, (document, document + 1))
                    writer.add_tokens(
                        store.tokens[start : stop - 1], store.widths[start : stop - 1]
                    )
                    writer.end_document()
                if store.label_kind == "tags":
                    writer.add_tags(store.label_names, store.labels[start : stop - 1])
                elif store.label_kind == "numbers":
                    writer.add_numbers(store.labels.reshape(store.n_records, -1)[record], "")
                elif store.label_names:
                    writer.add_label(store.label_names[store.labels[record]])
            writer.finish(False, fields=store.n_fields, formats=store.formats)

    key = [FORMAT, store.fingerprint, store.label_kind, store.label_names, store.formats, name]
    key += [store.folder.name]  # which stands for the names of its records
    return prepared(named(store.folder.parent, key), write, TokenStore.verified)


def _hashed(blocks: Iterable[Any], reading: Reading, key: Any) -> Iterator[Any]:
    """The same blocks, each of which goes into `key` on its way."""
    for block in blocks:
        if isinstance(block, np.ndarray):
            key.update((block.astype("<f8") + 0.0).tobytes())  # the sum makes -0 into 0
        else:
            key.update(reading.input_of(block).encode() if isinstance(block, str) else block)
        yield block


class _Writer:
    """`separator` is the id above the vocabulary, or None if the tokens are bytes of text."""

    def __init__(
        self, folder: Path, separator: int | None, dtype: Any, label_kind: str, stack: ExitStack
    ) -> None:
        self._files = {
            name: stack.enter_context((folder / name).open("wb")) for name in (*FILES, RECORDS)
        }
        self._digests = {name: hashlib.sha256() for name in self._files}
        self._are_bytes = separator is None
        self._separator = _BYTE_SEPARATOR if separator is None else separator
        self._dtype = np.dtype(dtype or np.min_scalar_type(self._separator)).newbyteorder("<")
        self._separator_bytes = np.array(self._separator, self._dtype).tobytes()
        self._n_tokens, self._n_bytes, self.n_documents = 0, -1, 0
        self._folder, self._longest, self._row_length = folder, 0, 0
        self._labels: dict[str, int] = {}
        self._last_names: list[str] | None = None
        self._label_kind, self._n_numbers = label_kind, 0
        self._add_separator()
        if label_kind == "tags":  # which line up with the tokens
            self.add_tags([], np.empty(0, int))

    def write(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._digests[name].update(data)

    def add_record(self, record: Record, reading: Reading, tokenizer: Tokenizer) -> None:
        """Its key is that of its input. The two texts of a pair may come in either order."""
        count = len(record.documents) if reading.label_field else 1
        keys = [hashlib.blake2b(digest_size=8) for _ in range(count)]
        inputs = map(_hashed, record.documents, [reading] * count, keys)
        self._add_fields(record._replace(documents=[*inputs, *record.documents[count:]]), tokenizer)
        key = sum(int.from_bytes(key.digest(), "little") for key in keys) % 2**64
        self.write(RECORDS, struct.pack("<QB", key, record.split))

    def _add_fields(self, record: Record, tokenizer: Tokenizer) -> None:
        place, label = record.row.place, record.label
        if isinstance(label, Tags):
            ids, widths = tokenizer.encode_whole(record.documents[0], place)
            tagged = last_tokens(widths, label.ends, place)
            if isinstance(tokenizer, Measurements) and len(ids) % len(label.names) == 0:
                channels = len(ids) // len(label.names)  # of a step, whose last one has the tag
                tagged = tagged[channels - 1 :: channels]
            if len(tagged) != len(label.names):
                raise DataError(
                    f"{place}: there are {len(label.names)} tags for {len(ids)} tokens; give one "
                    "for each."
                )
            self.add_tokens(ids, widths[:0] if self._are_bytes else widths)
            self.end_document()
            names, numbers = np.unique(label.names, return_inverse=True)
            (tags := np.full(len(ids), -1))[tagged] = numbers
            self.add_tags(names.tolist(), tags)
            if len(self._labels) > MOST_TAGS + 1:  # of which one may be that of unscored words
                raise DataError(
                    f"{place}: there are over {MOST_TAGS:,} different tags up to here, as in "
                    f"{[*self._labels][-3:]}, too many to learn; check task.label_field."
                )
            return
        start = self._n_tokens
        for document in record.documents:
            self.add_document(document, place, tokenizer)
        if record.format == "rows":
            self._row_length = self._row_length or self._longest
            if (length := self._n_tokens - start - 1) != self._row_length:
                raise DataError(
                    f"{place}: this row has {length:,} numbers, and earlier ones have "
                    f"{self._row_length:,}; make them alike."
                )
        if isinstance(label, np.ndarray):
            self.add_numbers(label, place)
        elif label is not None:
            self.add_label(label)

    def add_document(self, blocks: Iterable[Any], place: str, tokenizer: Tokenizer) -> None:
        if self._are_bytes:  # without numpy, which costs more than a short record does
            for block in blocks:
                data = block.encode() if isinstance(block, str) else block
                self.write("tokens.bin", data)
                self._n_tokens += len(data)
                self._n_bytes += len(data)
        else:
            for ids, widths in tokenizer.encode_document(blocks, place):
                self.add_tokens(ids, widths)
        self.end_document()

    def add_tokens(self, ids: np.ndarray, widths: np.ndarray) -> None:
        self.write("tokens.bin", ids.astype(self._dtype).tobytes())
        self.write("widths.bin", widths.astype("<u2").tobytes())
        self._n_tokens += len(ids)
        self._n_bytes += len(ids) if self._are_bytes else int(widths.sum())

    def end_document(self) -> None:
        self._longest = max(self._longest, self._n_tokens - self._document_start)
        self._add_separator()
        self.write("documents.bin", struct.pack("<qq", self._n_tokens, self._n_bytes))
        self.n_documents += 1

    def add_label(self, name: str) -> None:
        self.write(
            "labels.bin", struct.pack("<i", self._labels.setdefault(name, len(self._labels)))
        )

    def add_numbers(self, numbers: np.ndarray, place: str) -> None:
        self._n_numbers = self._n_numbers or len(numbers)
        if len(numbers) != self._n_numbers:
            raise DataError(
                f"{place}: this record has {len(numbers)} numbers to predict, and earlier ones "
                f"have {self._n_numbers}; make them alike."
            )
        self.write("labels.bin", numbers.astype("<f8").tobytes())

    def add_tags(self, names: list[str], tags: np.ndarray) -> None:
        """`tags` has a place in `names`, or -1, for each token. The separator gets -1."""
        if names is not self._last_names:
            numbers = [self._labels.setdefault(name, len(self._labels)) for name in names]
            self._last_names, self._last_numbers = names, np.array([*numbers, -1], "<i4")
        self.write("labels.bin", self._last_numbers[np.append(tags, -1)].tobytes())

    def finish(self, single_text: bool, **facts: Any) -> None:
        separator: int | None = self._separator
        if single_text:
            self._n_tokens -= self.n_documents
            self._n_bytes -= self.n_documents
            self._files["tokens.bin"].truncate(self._n_tokens * self._dtype.itemsize)
            self._files["widths.bin"].truncate(0 if self._are_bytes else self._n_tokens * 2)
            self._files["documents.bin"].truncate(0)
            if self._are_bytes:  # raw bytes may take any value
                self._files["tokens.bin"].seek(0)
                self._files["tokens.bin"].write(b"\n")
                separator = None
        digests = b"".join(self._digests[name].digest() for name in FILES)
        meta = {
            "format": FORMAT,
            **facts,
            "labels": [*self._labels],
            "label_kind": self._label_kind,
            "dtype": self._dtype.str,
            "separator": separator,
            "bytes": self._n_bytes,
            "longest": self._longest,
            "records": self._digests[RECORDS].hexdigest() if self._files[RECORDS].tell() else None,
            "fingerprint": hashlib.sha256(digests).hexdigest()[:32],
        }
        text = json.dumps(meta | {"sha256": json_digest(meta)})
        (self._folder / "meta.json").write_text(text, "utf-8")

    def _add_separator(self) -> None:
        self.write("tokens.bin", self._separator_bytes)
        if not self._are_bytes:
            self.write("widths.bin", struct.pack("<H", 1))
        self._n_tokens += 1
        self._n_bytes += 1
        self._document_start = self._n_tokens
