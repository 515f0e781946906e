"""Writing files so that a kill or a full disk loses nothing."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from revformer.drafts import replacing
from revformer.errors import CheckpointError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error.strerror}). Earlier checkpoints are intact: free "
            "some space or mend the permissions, then resume."
        ) from None


def write_atomically(path: Path, contents: str | bytes) -> None:
    with writing(path), replacing(path) as draft:
        draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def set_aside(path: Path) -> Path:
    """Rename a file or a folder that is in the way."""
    names = (path.with_name(f"{path.name}.unused-{n}") for n in itertools.count(1))
    with writing(path):
        return path.rename(next(name for name in names if not name.exists()))
