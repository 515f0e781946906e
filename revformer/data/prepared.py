"""Folders that are prepared once from some files, by whichever process asks first."""

import hashlib
import json
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from revformer.drafts import publish
from revformer.errors import DataError

T = TypeVar("T")


def file_stats(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]


def named(root: Path, key: Any) -> Path:
    """`key` holds all that decides the folder's contents, as JSON values."""
    return root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def try_open(folder: Path, opener: Callable[[Path], T]) -> T | None:
    try:
        return opener(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def prepared(
    folder: Path,
    write: Callable[[Path], None],
    opener: Callable[[Path], T],
    setting: str = "data.dir",
) -> T:
    """Open `folder`. If it is absent or damaged, `write` first fills an empty one.

    An error names `setting` as the way to choose another place.

    Some network file systems lock only within a machine. So each machine has a draft of its own,
    and the first to finish wins.
    """
    if (found := try_open(folder, opener)) is not None:
        return found
    draft = folder.with_name(f"{folder.name}.{socket.gethostname()}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (found := try_open(folder, opener)) is not None:
                return found
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                write(draft)
                _publish(draft, folder, opener)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"The prepared data cannot be written to {folder.parent} ({error.strerror}); free some "
            f"space, or set {setting} to another folder."
        ) from None
    return opener(folder)


def _publish(draft: Path, folder: Path, opener: Callable[[Path], Any]) -> None:
    try:
        publish(draft, folder)
    except OSError:
        if try_open(folder, opener) is None:
            shutil.rmtree(folder)
            publish(draft, folder)
