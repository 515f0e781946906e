"""Find the files that a path, folder or glob names."""

import glob
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from revformer.errors import DataError

BLOCK = 1 << 20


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
            folders[:] = [name for name in sorted(folders) if not is_clutter(name)]
            files.update(Path(parent, name) for name in names if not is_clutter(name))
    if not files:
        raise DataError(f"{key}={pattern} is an empty folder; put your data in it.")
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is a broken link or no ordinary file; mend or remove it.")
    return sorted(files)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()


def json_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
