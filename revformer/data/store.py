"""The token store: a corpus prepared once, then memory-mapped. docs/formats.md has the layout."""

import json
import mmap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from revformer.data.formats.base import Reading
from revformer.data.prepared import file_stats, named, prepared, try_open
from revformer.data.records import read_records, survey
from revformer.data.sampling import shuffled
from revformer.data.store_writer import FORMAT, copy_store, write_store
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError


class TokenStore:
    """Token 0 is context for token 1 and is never scored. A separator ends each document.

    A store of a single text has no documents, and may be split anywhere.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        meta = json.loads((folder / "meta.json").read_text("utf-8"))
        if meta["format"] != FORMAT:
            raise DataError(f"format {meta['format']}")
        for name, size in meta["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise DataError(f"{name} is cut short")
        self.fingerprint: str = meta["fingerprint"]
        self.label_names: list[str] = meta["labels"]
        self.formats: list[str] = meta.get("formats", ["text or jsonl"])  # of its sources
        self.n_fields: int = meta["fields"]
        self.n_bytes: int = meta["bytes"]
        self.longest: int = meta["longest"]  # document, in tokens
        self._separator: int | None = meta["separator"]
        self.tokens = _map(folder / "tokens.bin", meta["dtype"])
        self.widths = _map(folder / "widths.bin", "<u2")
        self.labels = _map(folder / "labels.bin", "<i4")
        # For each document, the count of tokens and of bytes up to its end.
        self.document_ends = _map(folder / "documents.bin", "<i8").reshape(-1, 2)

    def __len__(self) -> int:
        return len(self.tokens)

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
            int(self.widths[start:stop].sum(dtype=np.int64)) if len(self.widths) else stop - start
        )

    def token_at_byte(self, offset: int) -> int:
        """The first token that ends after `offset` bytes of text."""
        if not len(self.widths):
            return 1 + offset
        for start in range(1, len(self.tokens), 1 << 20):
            block = self.widths[start : start + (1 << 20)]
            if offset < (total := int(block.sum(dtype=np.int64))):
                return start + int(block.cumsum(dtype=np.int64).searchsorted(offset, "right"))
            offset -= total
        return len(self.tokens)


def open_store(files: list[Path], reading: Reading, tokenizer: Tokenizer, root: Path) -> TokenStore:
    """Open the store of these files under `root`. The first process to ask prepares it."""
    stats = file_stats(files)

    def folder_of(reading: Reading) -> Path:
        options = asdict(reading)
        if reading.version == 1:
            del options["version"]
        return named(root, [FORMAT, stats, options, tokenizer.key])

    def write(folder: Path) -> None:
        size = sum(size for _, size, _ in stats)
        with tqdm(desc="preparing", total=size, unit="B", unit_scale=True, delay=1) as bar:
            records = read_records(files, reading, bar.update)
            write_store(folder, records, reading, tokenizer)

    older = try_open(folder_of(replace(reading, version=1)), TokenStore)
    if (
        older is not None
        and reading.version > 1
        and (formats := _formats_if_alike(files, reading, older))
    ):
        older.formats = formats
        return older
    return prepared(folder_of(reading), write, TokenStore)


def shuffled_store(store: TokenStore, seed: int, tokenizer: Tokenizer) -> TokenStore:
    """A copy with the records in an order that the seed decides."""
    folder = named(store.folder.parent, [FORMAT, store.fingerprint, store.label_names, seed])
    order = (shuffled(index, store.n_records, seed) for index in range(store.n_records))
    return prepared(folder, lambda to: copy_store(to, store, order, tokenizer), TokenStore)


def _formats_if_alike(files: list[Path], reading: Reading, older: TokenStore) -> list[str]:
    """The files' formats, if version 1 of the reader has made of them what this one would."""
    if any(not name or name != name.strip() for name in older.label_names):
        return []
    if reading.format == "bytes" and not reading.needs_fields:
        return [] if any(file.suffix.startswith(".zst") for file in files) else ["bytes"]
    then, now = (
        [(s.member.label, name) for s, name in survey(files, how) if isinstance(name, str)]
        for how in (replace(reading, version=1), reading)
    )
    return sorted({name for _, name in now}) if then == now else []


def _map(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.empty(0, dtype)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
