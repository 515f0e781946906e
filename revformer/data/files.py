"""Find the files that a path, folder or glob names, and open them through any compression."""

import bz2
import glob
import gzip
import hashlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from revformer.errors import DataError

BLOCK = 1 << 20

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ZIP = rb"PK(\x03\x04|\x05\x06)"
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


@dataclass(frozen=True)
class Member:
    """The plain contents of a file, or of one entry of a zip archive."""

    label: str  # for messages
    name: str  # in lower case, without the suffix of its compression
    blocks: Iterator[bytes]
    is_alone: bool  # in its file


def find_files(pattern: str, key: str = "data.path") -> list[Path]:
    """In a fixed order. Folders are searched to any depth, without their hidden entries."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]
    if not matches:
        raise DataError(f"{key}={pattern} matches no file; give a file, a folder or a glob.")
    files = {match.absolute() for match in matches if not match.is_dir()}
    visited = set()
    for folder in sorted(filter(Path.is_dir, matches)):
        for parent, folders, names in os.walk(folder.absolute(), followlinks=True):
            if (real := os.path.realpath(parent)) in visited:  # a link has led back here
                folders.clear()
                continue
            visited.add(real)
            folders[:] = [name for name in sorted(folders) if not _is_clutter(name)]
            files.update(Path(parent, name) for name in names if not _is_clutter(name))
    if not files:
        raise DataError(f"{key}={pattern} is an empty folder; put text or JSON Lines files in it.")
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is a broken link or no ordinary file; mend or remove it.")
    return sorted(files)


def open_members(path: Path, on_read: Callable[[int], Any] = lambda _: None) -> Iterator[Member]:
    """Yield each member in turn. `on_read` hears of the bytes read from the disk."""
    try:
        with io.BufferedReader(_Counted(path, on_read), 1 << 16) as file:
            if not re.match(_ZIP, file.peek(4)):
                yield _member(str(path), path.name, file, is_alone=True)
                return
            with zipfile.ZipFile(file) as archive:
                names = [
                    name
                    for name in sorted(archive.namelist())
                    if name[-1] != "/" and not any(map(_is_clutter, PurePosixPath(name).parts))
                ]
                for name in names:
                    with archive.open(name) as entry:
                        yield _member(f"{path}:{name}", name, entry, is_alone=len(names) == 1)
    except _DAMAGE as error:
        raise _unreadable(str(path), error) from None


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()


def plain_name(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zip)$", "", PurePosixPath(name).name.lower())


def _member(label: str, name: str, file: Any, is_alone: bool) -> Member:
    start = file.peek(10)
    opener = next((o for magic, o in _COMPRESSIONS.items() if re.match(magic, start)), None)
    return Member(
        label, plain_name(name), _blocks(label, opener(file) if opener else file), is_alone
    )


def _blocks(label: str, file: IO[bytes]) -> Iterator[bytes]:
    try:
        while block := file.read(BLOCK):
            yield block
    except _DAMAGE as error:
        raise _unreadable(label, error) from None


def _unreadable(label: str, error: Exception) -> DataError:
    return DataError(f"{label} cannot be read ({error}); replace it with a whole, readable copy.")


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


class _Counted(io.FileIO):
    def __init__(self, path: Path, on_read: Callable[[int], Any]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._on_read(count)
        return count
