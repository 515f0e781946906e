"""Write a file or a folder so that it is either absent or whole."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path` to write to, which then takes its place.

    After an error, `path` is as it was and the draft is gone.
    """
    draft = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name[-100:]}")
    try:
        yield draft
        publish(draft, path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Flush a file or a folder of files to the disk, and rename it."""
    for written in *(draft.iterdir() if draft.is_dir() else ()), draft:
        sync(written)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Windows syncs only files that are open for writing, and cannot open a folder."""
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
