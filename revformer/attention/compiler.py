"""Build a C++ kernel for this processor on first use, and keep it in the user's cache."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

_FLAGS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-march=native", "-fopenmp", "-fno-math-errno"]


def load_library(source: Path) -> ctypes.CDLL | None:
    """None where there is no compiler with OpenMP, or where REVFORMER_KERNELS=0."""
    return None if os.environ.get("REVFORMER_KERNELS") == "0" else _load(source)


@cache
def _load(source: Path) -> ctypes.CDLL | None:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    try:
        # The predefined macros name the compiler and the instruction set, so machines that share
        # a home directory never load each other's builds.
        macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
        identity = b"".join([*sorted(macros.splitlines()), str(_FLAGS).encode()])
        digest = hashlib.sha256(identity + source.read_bytes()).hexdigest()[:16]
        name, folder = f"{source.stem}-{digest}.so", _cache_folder()
        if folder and (folder / name).exists():
            return ctypes.CDLL(str(folder / name))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, name)
            _run([*command, str(source), "-o", str(built)])
            return ctypes.CDLL(str(built.replace(folder / name) if folder else built))
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning(
            "Attention on the CPU runs on plain PyTorch, which is slower, because %s could not be "
            "built (%s). Install g++, or name a compiler with OpenMP in CXX.",
            source.name,
            error,
        )
        return None


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout


def _cache_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "revformer")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
