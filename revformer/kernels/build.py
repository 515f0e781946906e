"""Build C++ for this processor on first use, and keep the result in the user's cache."""

import ctypes
import hashlib
import logging
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from revformer.drafts import publish

logger = logging.getLogger(__name__)

_FLAGS = "-O3 -std=c++17 -shared -fPIC -fno-math-errno -fno-trapping-math"
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}


def load_library(source: Path, with_torch: bool = False) -> ctypes.CDLL | None:
    """Build `source` for this processor, into the user's cache. None without a compiler."""
    return _load(source, with_torch) if kernels_are_on() else None


def kernels_are_on() -> bool:
    return os.environ.get("REVFORMER_KERNELS") != "0"


class CppFunction:
    """A function in `source`, which is built when it is first needed.

    `signature` has a letter for each argument: p for a pointer, i for int64_t and d for double.
    """

    def __init__(self, source: Path, name: str, signature: str) -> None:
        self._source, self._name, self._signature = source, name, signature

    def is_available(self) -> bool:
        return self._function is not None

    def __call__(self, *arguments: Any) -> int:
        return self._function(*arguments)

    @cached_property
    def _function(self) -> Any:
        if (library := _load(self._source, False)) is None:
            return None
        function = getattr(library, self._name)
        function.argtypes = [_C_TYPES[letter] for letter in self._signature]
        return function


@cache
def _load(source: Path, with_torch: bool) -> ctypes.CDLL | None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    linking = _torch_flags() if with_torch else []
    try:
        # The predefined macros name the compiler and the instruction set, so machines that share
        # a home directory never load each other's builds.
        command, macros = _for_this_processor(*compiler, *_FLAGS.split())
        code = _with_headers(source)
        identity = b"".join([*sorted(macros.splitlines()), str([_FLAGS, linking]).encode(), *code])
        digest = hashlib.sha256(identity).hexdigest()[:16]
        name, folder = f"{source.parent.name}-{digest}.so", _cache_folder()
        if folder and (folder / name).exists():
            return ctypes.CDLL(str(folder / name))
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            built = Path(scratch, name)
            _run([*command, str(source), "-o", str(built), *linking])
            if folder:
                publish(built, folder / name)
            return ctypes.CDLL(str(folder / name if folder else built))
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-2000:]
        logger.warning(
            "%s could not be built, so plain PyTorch runs in its place, which is slower. Install "
            "g++ or clang++, or name a compiler in CXX. The cause:\n%s",
            *(source, said or error),
        )
        return None


@cache
def _for_this_processor(*base: str) -> tuple[list[str], bytes]:
    """The command with those further flags that the compiler takes, and the macros of that.

    Without OpenMP, as under Apple's clang, each kernel runs on one thread.
    """
    command, empty = list(base), ["-x", "c++", os.devnull]
    with tempfile.TemporaryDirectory() as scratch:
        for choices in ["-march=native", "-mcpu=native"], ["-fopenmp"]:
            for flag in choices:
                with suppress(subprocess.CalledProcessError):  # linked too, to find the library
                    _run([*command, flag, *empty, "-o", str(Path(scratch, "empty.so"))])
                    command.append(flag)
                    break
    return command, _run([*command, "-dM", "-E", *empty])


def _with_headers(source: Path) -> Iterator[bytes]:
    """The text of `source`, and of every header of ours that it includes, directly or not."""
    yield (code := source.read_bytes())
    for name in re.findall(rb'^#include "(.+)"', code, re.MULTILINE):
        yield from _with_headers(source.parent / name.decode())


def _torch_flags() -> list[str]:
    """For code that uses PyTorch's own classes, and so must be built anew for each version."""
    root = Path(torch.__file__).parent
    return [
        "-std=c++20",
        f'-DBUILT_FOR_TORCH="{torch.__version__}"',
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{root / 'include'}",
        f"-L{root / 'lib'}",
        "-lc10",
    ]


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout


def _cache_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "revformer")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
