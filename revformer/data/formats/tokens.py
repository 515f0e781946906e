"""Token ids: an array of integers in `.npy`, or bare ones in `.bin`, as nanoGPT writes them."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from revformer.data.formats.base import Source
from revformer.data.members import unreadable
from revformer.data.text import is_binary
from revformer.errors import DataError

_NPY = b"\x93NUMPY"
_LLM_C = struct.pack("<ii", 20240520, 1)  # begins a header of 1,024 bytes before uint16 ids


class IdFile(NamedTuple):
    path: Path
    dtype: str
    offset: int
    length: int

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.length,))

    def blocks(self) -> Iterator[np.ndarray]:
        """Read and not mapped, so that a pass over the file leaves none of it in memory."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, 1 << 20):
                yield np.fromfile(file, self.dtype, min(1 << 20, self.length - start))


def matches(source: Source) -> bool:
    """Not in `source.encoding`: the ids of letters are also those letters in UTF-16."""
    name, start = source.member.name, source.member.start
    return (
        start.startswith(_NPY)
        or name.endswith(".npy")
        or (name.endswith(".bin") and (is_binary(start) or not start.strip(b"\0")))
    )


def open_ids(path: Path, dtype: str | None) -> IdFile:
    """`dtype` is that of a file which does not name its own."""
    with path.open("rb") as file:
        start = file.read(8192)
    if start.startswith(_NPY) or path.suffix.lower() == ".npy":
        return _open_npy(path, dtype)
    offset = 1024 if start.startswith(_LLM_C) else 0
    kind, size = np.dtype(dtype or "uint16").newbyteorder("<"), path.stat().st_size - offset
    if size % kind.itemsize or size < 0:
        raise DataError(
            f"{path} has {size:,} bytes, which is no whole number of {kind.name} ids; replace it "
            "with a whole copy, or set data.token_dtype. For raw bytes, set data.format=bytes."
        )
    low, high = np.frombuffer(start[offset : len(start) // 4 * 4], "<u2").reshape(-1, 2).T
    if not dtype and len(low) >= 16 and high.max() < min(4, low.max()) and not np.median(high):
        raise DataError(
            f"Read as uint16, every second id in {path} is near 0, so its ids seem to be wider; "
            "set data.token_dtype=uint32 or int64, whichever they have."
        )
    return IdFile(path, kind.str, offset, size // kind.itemsize)


def _open_npy(path: Path, dtype: str | None) -> IdFile:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError) as error:
        raise unreadable(str(path), error) from None
    if dtype and np.dtype(dtype).name != array.dtype.name:
        raise DataError(f"{path} holds {array.dtype.name}, and says so; unset data.token_dtype.")
    if array.dtype.kind not in "iub" or not array.flags.c_contiguous:
        raise DataError(
            f"{path} holds {array.dtype.name} of shape {array.shape}; a stream of token ids has "
            "integers that follow each other. Give measurements a row for each example."
        )
    return IdFile(path, array.dtype.str.replace("b", "u"), array.offset, array.size)
