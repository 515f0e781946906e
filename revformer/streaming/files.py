"""Read numbers from a file of weights, and make sure that it is still the file that was loaded."""

import mmap
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from revformer.errors import CheckpointError
from revformer.kernels.build import load_library

_GUARD = Path(__file__).with_name("bus_errors.cpp")


class WeightsFile:
    """It is opened anew for each read, since a model may have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._identity = self._identify()

    def require_unchanged(self) -> None:
        if (now := self._identify()) == self._identity:
            return
        what = "removed" if not now else "cut short" if now < self._identity[:1] else "changed"
        raise CheckpointError(
            f"{self.path} has been {what} while a model was reading its weights from it. Put the "
            "file back as it was, and start again; a run goes on from its last checkpoint."
        )

    def _identify(self) -> tuple[int, ...]:
        """A write sets the ctime before it changes any byte, and no program can set it back."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return ()
        return stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(eq=False)
class Stored:
    """A tensor's `count` numbers, from byte `start` of a file. Read them inside `reading`."""

    file: WeightsFile
    start: int
    dtype: torch.dtype
    count: int
    is_head: bool = False
    on_use: Callable[[], None] = lambda: None

    def offset(self, number: int) -> int:
        return self.start + number * self.dtype.itemsize

    def mapped(self, first: int, count: int) -> Tensor:
        """Its pages are the file cache's own, so all processes share them. They leave this process
        with the tensor. The map is private, so not even a stray write could reach the file."""
        skipped = self.offset(first) % mmap.ALLOCATIONGRANULARITY
        start, end = self.offset(first) - skipped, self.offset(first + count)
        with self.file.path.open("rb", buffering=0) as file:
            pages = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
        # Linux then reads a cold file in blocks of 2 MiB, for a tenth of the processor's time.
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=self.dtype, offset=skipped)

    def rows(self, firsts: Sequence[int], width: int) -> Tensor:
        """Copies, since touching a map may bring in megabytes around each row."""
        data = bytearray()
        with self.file.path.open("rb", buffering=0) as file:
            for first in firsts:
                file.seek(self.offset(first))
                data += file.read(width * self.dtype.itemsize)
        return torch.frombuffer(data, dtype=self.dtype).view(len(firsts), width)


@contextmanager
def reading(files: Collection[WeightsFile]) -> Iterator[None]:
    """Raises at the end, unless all that was read inside is what the files held when loaded."""
    guard = load_library(_GUARD) if os.name == "posix" else None
    if guard:
        guard.begin_guard()
    try:
        yield
    finally:
        has_failed = guard and guard.end_guard()
        for file in files:
            file.require_unchanged()
    if has_failed:
        names = " or ".join(str(file.path) for file in files)
        raise CheckpointError(f"A part of {names} could not be read; check its disk.")
