"""The token store: a corpus prepared once, then memory-mapped. docs/formats.md has the layout."""

import hashlib
import json
import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np

from revformer.data.files import BLOCK, file_digest, json_digest
from revformer.errors import DataError
from revformer.migrate import lift_store

FORMAT = 3
FILES = "tokens.bin", "widths.bin", "documents.bin", "labels.bin"  # that the fingerprint covers
RECORDS = "records.bin"
RECORD = np.dtype([("key", "<u8"), ("name", "u1")])  # the hash of its input, and its named split


class TokenStore:
    """Token 0 is context for token 1 and is never scored. A separator ends each document.

    A store of a single text has no documents, and may be split anywhere.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        meta = lift_store(json.loads((folder / "meta.json").read_text("utf-8")), json_digest)
        if meta.pop("sha256") != json_digest(meta) or meta["format"] != FORMAT:
            raise DataError(f"{folder} is damaged, or of another format.")
        self.fingerprint: str = meta["fingerprint"]
        self.label_names: list[str] = meta["labels"]
        self.formats: list[str] = meta["formats"]  # of its sources
        self.n_fields: int = meta["fields"]
        self.n_bytes: int = meta["bytes"]
        self.longest: int = meta["longest"]  # document, in tokens
        self.separator: int | None = meta["separator"]  # as it is stored
        self.tokens = _map(folder / "tokens.bin", meta["dtype"])
        self.widths = _map(folder / "widths.bin", "<u2")
        self.label_kind: str = meta["label_kind"]
        self.labels = _map(folder / "labels.bin", "<f8" if self.label_kind == "numbers" else "<i4")
        # For each document, the count of tokens and of bytes up to its end.
        self.document_ends = _map(folder / "documents.bin", "<i8").reshape(-1, 2)
        self._records_digest: str | None = meta["records"]
        self.records = _map(folder / RECORDS, RECORD) if self._records_digest else None

    @classmethod
    def verified(cls, folder: Path) -> "TokenStore":
        """Reads the whole store once, so that damage on the disk is never trained on."""
        store = cls(folder)
        is_whole = store.records is None or file_digest(folder / RECORDS) == store._records_digest
        if not is_whole or store.fingerprint != store.measure_fingerprint():
            raise DataError(f"{folder} is damaged.")
        return store

    def measure_fingerprint(self) -> str:
        """A hash of all files. A single text counts as if it were stored as one document."""
        digests = {name: hashlib.sha256() for name in FILES}
        is_single = len(self) > 1 and not len(self.document_ends)
        separator = np.array(255 if self.separator is None else self.separator, self.tokens.dtype)
        for name, digest in digests.items():
            with (self.folder / name).open("rb") as file:
                if name == "tokens.bin" and self.separator is None and file.read(1) == b"\n":
                    digest.update(separator.tobytes())
                while block := file.read(BLOCK):
                    digest.update(block)
        if is_single:
            digests["tokens.bin"].update(separator.tobytes())
            digests["widths.bin"].update(struct.pack("<H", 1) if len(self.widths) else b"")
            digests["documents.bin"].update(struct.pack("<qq", len(self) + 1, self.n_bytes + 1))
        return hashlib.sha256(b"".join(d.digest() for d in digests.values())).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.folder,)

    @property
    def n_records(self) -> int:
        return len(self.document_ends) // self.n_fields

    @property
    def has_floats(self) -> bool:
        """Whether it holds measurements in place of tokens."""
        return self.tokens.dtype.kind == "f"

    def read(self, start: int, stop: int, separator: int) -> np.ndarray:
        tokens = self.tokens[start:stop].astype(np.int64)
        if self.separator is not None:
            tokens[tokens == self.separator] = separator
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


def _map(path: Path, dtype: Any) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.empty(0, dtype)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
