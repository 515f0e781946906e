"""Write a token store, in memory that does not grow with it."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from revformer.data.formats.base import Reading
from revformer.data.records import Record
from revformer.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from revformer.data.store import TokenStore

FORMAT = 1

_BYTE_SEPARATOR = 0xFF  # no UTF-8 text holds it, so documents of bytes need only one byte a token


def write_store(
    folder: Path, records: Iterable[Record], reading: Reading, tokenizer: Tokenizer
) -> None:
    with ExitStack() as stack:
        writer, formats = _Writer(folder, tokenizer, stack), set()
        for record in records:
            formats.add(record.format)
            for document in record.documents:
                writer.add_document(document, record.row.place)
            if record.label is not None:
                writer.add_label(record.label)
        is_single = writer.n_documents <= 1 and not reading.needs_fields
        writer.finish(is_single, fields=len(reading.fields), formats=sorted(formats))


def copy_store(
    folder: Path, store: "TokenStore", records: Iterable[int], tokenizer: Tokenizer
) -> None:
    with ExitStack() as stack:
        writer = _Writer(folder, tokenizer, stack)
        for record in records:
            for document in range(record * store.n_fields, (record + 1) * store.n_fields):
                start, stop = store.document_start(document), store.document_start(document + 1) - 1
                writer.add_tokens(store.tokens[start:stop], store.widths[start:stop])
                writer.end_document()
            if store.label_names:
                writer.add_label(store.label_names[store.labels[record]])
        writer.finish(False, fields=store.n_fields, formats=store.formats)


class _Writer:
    def __init__(self, folder: Path, tokenizer: Tokenizer, stack: ExitStack) -> None:
        names = "tokens.bin", "widths.bin", "documents.bin", "labels.bin"
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self._digests = {name: hashlib.sha256() for name in names}
        self._tokenizer = tokenizer if tokenizer.definition else None
        self._separator = tokenizer.base_size if self._tokenizer else _BYTE_SEPARATOR
        self._dtype = np.dtype(np.min_scalar_type(self._separator)).newbyteorder("<")
        self._separator_bytes = np.array(self._separator, self._dtype).tobytes()
        self._n_tokens, self._n_bytes, self.n_documents = 0, -1, 0
        self._folder, self._longest = folder, 0
        self._labels: dict[str, int] = {}
        self._add_separator()

    def write(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._digests[name].update(data)

    def add_document(self, blocks: Iterable[Any], place: str) -> None:
        if self._tokenizer is None:  # without numpy, which costs more than a short record does
            for block in blocks:
                data = block.encode() if isinstance(block, str) else block
                self.write("tokens.bin", data)
                self._n_tokens += len(data)
                self._n_bytes += len(data)
        else:
            for ids, widths in self._tokenizer.encode_document(blocks, place):
                self.add_tokens(ids, widths)
        self.end_document()

    def add_tokens(self, ids: np.ndarray, widths: np.ndarray) -> None:
        self.write("tokens.bin", ids.astype(self._dtype).tobytes())
        self.write("widths.bin", widths.astype("<u2").tobytes())
        self._n_tokens += len(ids)
        self._n_bytes += int(widths.sum()) if self._tokenizer else len(ids)

    def end_document(self) -> None:
        self._longest = max(self._longest, self._n_tokens - self._document_start)
        self._add_separator()
        self.write("documents.bin", struct.pack("<qq", self._n_tokens, self._n_bytes))
        self.n_documents += 1

    def add_label(self, name: str) -> None:
        self.write(
            "labels.bin", struct.pack("<i", self._labels.setdefault(name, len(self._labels)))
        )

    def finish(self, single_text: bool, **facts: Any) -> None:
        separator: int | None = self._separator
        if single_text:
            self._n_tokens -= self.n_documents
            self._n_bytes -= self.n_documents
            self._files["tokens.bin"].truncate(self._n_tokens * self._dtype.itemsize)
            self._files["widths.bin"].truncate(self._n_tokens * 2 if self._tokenizer else 0)
            self._files["documents.bin"].truncate(0)
            if self._tokenizer is None:  # raw bytes may take any value
                self._files["tokens.bin"].seek(0)
                self._files["tokens.bin"].write(b"\n")
                separator = None
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        digests = b"".join(digest.digest() for digest in self._digests.values())
        meta = {
            "format": FORMAT,
            **facts,
            "labels": [*self._labels],
            "dtype": self._dtype.str,
            "separator": separator,
            "bytes": self._n_bytes,
            "longest": self._longest,
            "sizes": {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()},
            "fingerprint": hashlib.sha256(digests).hexdigest()[:32],
        }
        with (self._folder / "meta.json").open("w", encoding="utf-8") as text:
            json.dump(meta, text)
            text.flush()
            os.fsync(text.fileno())

    def _add_separator(self) -> None:
        self.write("tokens.bin", self._separator_bytes)
        if self._tokenizer:
            self.write("widths.bin", struct.pack("<H", 1))
        self._n_tokens += 1
        self._n_bytes += 1
        self._document_start = self._n_tokens
