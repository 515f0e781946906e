"""The token store: a corpus prepared once, then memory-mapped. docs/formats.md has the layout."""

import codecs
import hashlib
import json
import mmap
import os
import shutil
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from revformer.data.records import Reading, Record, read_records
from revformer.data.tokenizer import FileTokenizer, Tokenizer
from revformer.errors import DataError

FORMAT = 1

_BYTE_SEPARATOR = 0xFF  # no UTF-8 text holds it, so documents of bytes need only one byte a token


class TokenStore:
    """Token 0 is context for token 1 and is never scored. A separator ends each document.

    A store of a single text has no documents, and may be split anywhere.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        meta = json.loads((folder / "meta.json").read_text("utf-8"))
        if meta["format"] != FORMAT:
            raise ValueError(f"format {meta['format']}")
        for name, size in meta["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} is cut short")
        self.fingerprint: str = meta["fingerprint"]
        self.label_names: list[str] = meta["labels"]
        self.n_fields: int = meta["fields"]
        self.n_bytes: int = meta["bytes"]
        self.longest: int = meta["longest"]  # document, in tokens
        self._separator: int | None = meta["separator"]
        self.tokens = _map(folder / "tokens.bin", meta["dtype"])
        self._widths = _map(folder / "widths.bin", "<u2")
        self.labels = _map(folder / "labels.bin", "<i4")
        # For each document, the count of tokens and of bytes up to its end.
        self.document_ends = _map(folder / "documents.bin", "<i8").reshape(-1, 2)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.folder,)

    @property
    def n_records(self) -> int:
        return len(self.document_ends) // self.n_fields

    def read(self, start: int, stop: int, separator: int) -> np.ndarray:
        tokens = self.tokens[start:stop].astype(np.int64)
        if self._separator is not None:
            tokens[tokens == self._separator] = separator
        return tokens

    def document_start(self, document: int) -> int:
        return int(self.document_ends[document - 1, 0]) if document else 1

    def bytes_between(self, start: int, stop: int) -> int:
        """The bytes of text that these tokens stand for. A separator counts as one."""
        return (
            int(self._widths[start:stop].sum(dtype=np.int64)) if len(self._widths) else stop - start
        )

    def token_at_byte(self, offset: int) -> int:
        """The first token that ends after `offset` bytes of text."""
        if not len(self._widths):
            return 1 + offset
        for start in range(1, len(self.tokens), 1 << 20):
            block = self._widths[start : start + (1 << 20)]
            if offset < (total := int(block.sum(dtype=np.int64))):
                return start + int(block.cumsum(dtype=np.int64).searchsorted(offset, "right"))
            offset -= total
        return len(self.tokens)


def open_store(files: list[Path], reading: Reading, tokenizer: Tokenizer, root: Path) -> TokenStore:
    """Open the store of these files under `root`. The first process to ask prepares it."""
    stats = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    key = json.dumps([FORMAT, stats, asdict(reading), tokenizer.key])
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:24]
    if store := _try_open(folder):
        return store
    partial = folder.with_suffix(".partial")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if store := _try_open(folder):
                return store
            for stale in folder, partial:
                shutil.rmtree(stale, ignore_errors=True)
            try:
                size = sum(size for _, size, _ in stats)
                with tqdm(desc="preparing", total=size, unit="B", unit_scale=True, delay=1) as bar:
                    _write(partial, read_records(files, reading, bar.update), reading, tokenizer)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"The prepared data cannot be written to {root} ({error.strerror}); free some space, "
            "or set data.dir to another folder."
        ) from None
    return TokenStore(folder)


def _try_open(folder: Path) -> TokenStore | None:
    try:
        return TokenStore(folder)
    except (OSError, ValueError, KeyError):
        return None


def _write(folder: Path, records: Iterable[Record], reading: Reading, tokenizer: Tokenizer) -> None:
    folder.mkdir()
    with ExitStack() as stack:
        writer = _Writer(folder, tokenizer, stack)
        labels: dict[str, int] = {}
        for record in records:
            try:
                for document in record.documents:
                    writer.add_document(document)
            except DataError as error:
                if not record.place:
                    raise
                raise DataError(f"{record.place}: {error}") from None
            if record.label is not None:
                writer.write(
                    "labels.bin", struct.pack("<i", labels.setdefault(record.label, len(labels)))
                )
        meta = writer.finish(single_text=writer.n_documents <= 1 and not reading.needs_json)
    with (folder / "meta.json").open("w", encoding="utf-8") as file:
        json.dump(
            {"format": FORMAT, "fields": len(reading.fields), "labels": [*labels], **meta}, file
        )
        file.flush()
        os.fsync(file.fileno())


class _Writer:
    def __init__(self, folder: Path, tokenizer: Tokenizer, stack: ExitStack) -> None:
        names = "tokens.bin", "widths.bin", "documents.bin", "labels.bin"
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self._digests = {name: hashlib.sha256() for name in names}
        self._tokenizer = tokenizer if isinstance(tokenizer, FileTokenizer) else None
        self._separator = tokenizer.base_size if self._tokenizer else _BYTE_SEPARATOR
        self._dtype = np.dtype(np.min_scalar_type(self._separator)).newbyteorder("<")
        self._separator_bytes = np.array(self._separator, self._dtype).tobytes()
        self._n_tokens, self._n_bytes, self.n_documents = 0, -1, 0
        self._longest = 0
        self._add_separator()

    def write(self, name: str, data: bytes) -> None:
        self._files[name].write(data)
        self._digests[name].update(data)

    def add_document(self, blocks: Iterable[Any]) -> None:
        start = self._n_tokens
        if self._tokenizer is None:
            for block in blocks:
                data = block.encode() if isinstance(block, str) else block
                self.write("tokens.bin", data)
                self._n_tokens += len(data)
                self._n_bytes += len(data)
        else:
            utf8 = codecs.getincrementaldecoder("utf-8")("replace")
            text = (block if isinstance(block, str) else utf8.decode(block) for block in blocks)
            for ids, widths in self._tokenizer.encode_blocks(text):
                self.write("tokens.bin", ids.astype(self._dtype).tobytes())
                self.write("widths.bin", widths.astype("<u2").tobytes())
                self._n_tokens += len(ids)
                self._n_bytes += int(widths.sum())
        self._longest = max(self._longest, self._n_tokens - start)
        self._add_separator()
        self.write("documents.bin", struct.pack("<qq", self._n_tokens, self._n_bytes))
        self.n_documents += 1

    def finish(self, single_text: bool) -> dict[str, Any]:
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
        return {
            "dtype": self._dtype.str,
            "separator": separator,
            "bytes": self._n_bytes,
            "longest": self._longest,
            "sizes": {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()},
            "fingerprint": hashlib.sha256(digests).hexdigest()[:32],
        }

    def _add_separator(self) -> None:
        self.write("tokens.bin", self._separator_bytes)
        if self._tokenizer:
            self.write("widths.bin", struct.pack("<H", 1))
        self._n_tokens += 1
        self._n_bytes += 1


def _map(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.empty(0, dtype)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
