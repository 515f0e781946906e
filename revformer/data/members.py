"""Open a file through any compressions and archives, as a sequence of plain members."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from backports import zstd

from revformer.data.files import BLOCK, is_clutter
from revformer.errors import DataError

DEEPEST = 8  # compressions and archives inside each other
# Beyond this many bytes, a file may unpack to only so many times its size. Text shrinks tenfold.
ALWAYS_UNPACKED, LARGEST_EXPANSION = 1 << 28, 500

_LONG_WINDOWS: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as from `zstd --long`
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18", partial(zstd.open, options=_LONG_WINDOWS)),
}
_ZIP = rb"PK(\x03\x04|\x05\x06)"
_TAR = rb"(?s).{257}ustar(\x0000|  \x00)"
_DAMAGE = (
    *(OSError, EOFError, RuntimeError),
    *(zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError),
)


@dataclass(frozen=True)
class Member:
    """The plain contents of a file, or of one entry of an archive. They can be read once."""

    label: str  # for messages
    name: str  # in lower case, without the suffix of its compression
    start: bytes  # the first of the blocks
    blocks: Iterator[bytes]
    path: Path | None  # if the contents lie on the disk as they are

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For formats that cannot be read from front to back."""
        if self.path:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as scratch:
            with Path(scratch, "member").open("wb") as file:
                file.writelines(self.blocks)
            yield Path(scratch, "member")


def open_members(
    path: Path, on_read: Callable[[int], Any] = lambda _: None, packed: Collection[str] = ()
) -> Iterator[Member]:
    """Yield each member in turn.

    Args:
        on_read: Hears of the bytes read from the disk.
        packed: Those of "tar" and "office" (a zip that is one document) not to open.
    """
    try:
        with io.BufferedReader(disk := _Counted(path, on_read), 1 << 16) as file:
            if re.match(_ZIP, file.peek(4)):
                with zipfile.ZipFile(file) as archive:
                    names = sorted(archive.namelist())
                    is_document = {"[Content_Types].xml", "mimetype"} & set(names)
                    if not (is_document and "office" in packed):
                        for name in filter(_is_wanted, names):
                            with archive.open(name) as entry:
                                yield from _unpack(f"{path}:{name}", name, entry, packed, disk, 1)
                        return
                file.seek(0)
            yield from _unpack(str(path), path.name, file, packed, disk, 0)
    except _DAMAGE as error:
        raise unreadable(str(path), error) from None


def check_expansion(label: str, packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, LARGEST_EXPANSION * packed):
        raise DataError(
            f"{label} unpacks to more than the limit of {LARGEST_EXPANSION} times its size; if "
            "that is as it should be, unpack it yourself."
        )


def plain_name(name: str) -> str:
    return re.sub(r"\.(gz|bgz|bz2|xz|zstd?|zip)$", "", PurePosixPath(name).name.lower())


def unreadable(label: str, error: Exception | str) -> DataError:
    return DataError(f"{label} cannot be read ({error}); replace it with a whole, readable copy.")


def _unpack(
    label: str, name: str, file: Any, packed: Collection[str], disk: "_Counted", depth: int
) -> Iterator[Member]:
    if depth > DEEPEST:
        raise DataError(f"{label} is packed more than {DEEPEST} times over; unpack it first.")
    rest = _blocks(label, file, disk)
    start = next(rest, b"")
    blocks = itertools.chain([start], rest)
    for magic, opener in _COMPRESSIONS.values():
        if re.match(magic, start):
            yield from _unpack(label, name, opener(_Stream(blocks)), packed, disk, depth + 1)
            return
    if "tar" not in packed and re.match(_TAR, start):
        for name, entry in _tar_entries(label, blocks):
            yield from _unpack(f"{label}:{name}", name, entry, packed, disk, depth + 1)
    else:
        yield Member(label, plain_name(name), start, blocks, None if depth else disk.path)


def _tar_entries(label: str, blocks: Iterator[bytes]) -> Iterator[tuple[str, Any]]:
    """In the archive's own order, since a compressed one cannot be read in another."""
    stream = _Stream(blocks)
    archive: Any
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        while entry := archive.next():
            archive.members.clear()  # or it would grow with the archive
            if entry.isfile() and _is_wanted(entry.name):
                yield entry.name, archive.extractfile(entry)
        # tarfile takes a cut or damaged header for the end. The true end is a run of zeros.
        while stream.read(BLOCK):
            pass
        if stream.position < archive.offset + 512 or stream.last_nonzero > archive.offset:
            raise unreadable(label, f"the tar archive breaks off at byte {archive.offset:,}")


def _is_wanted(name: str) -> bool:
    parts = (part for part in PurePosixPath(name).parts if part != "..")
    return not name.endswith("/") and not any(map(is_clutter, parts))


def _blocks(label: str, file: Any, disk: "_Counted") -> Iterator[bytes]:
    try:
        while block := file.read(BLOCK):
            disk.n_unpacked += len(block)
            check_expansion(str(disk.path), min(disk.n_read, disk.size), disk.n_unpacked)
            yield block
    except _DAMAGE as error:
        raise unreadable(label, error) from None


class _Stream(io.RawIOBase):
    """Blocks as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")
        self.position = self.last_nonzero = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(block := next(self._blocks, b""))
            if used := len(block.rstrip(b"\0")):
                self.last_nonzero = self.position + used
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self.position += count
        return count


class _Counted(io.FileIO):
    def __init__(self, path: Path, on_read: Callable[[int], Any]) -> None:
        super().__init__(path)
        self.path, self.size, self._on_read = path, path.stat().st_size, on_read
        self.n_read = self.n_unpacked = 0  # the second counts every layer of packing

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.n_read += count
        self._on_read(count)
        return count
