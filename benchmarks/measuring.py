"""Time and peak memory of a piece of work, in a process of its own. Memory needs Linux or CUDA."""

import ctypes
import gc
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from revformer.allocator import keep_freed_memory

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def in_fresh_process(function: Callable[..., T], *arguments: Any, device: str = "cpu") -> T:
    """For a GPU, where resident memory does not count, the process need not import torch anew."""
    context = multiprocessing.get_context("spawn" if device == "cpu" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "revformer"])
    with ProcessPoolExecutor(1, context, initializer=_return_memory_at_once) as pool:
        return pool.submit(function, *arguments).result()


def seconds(work: Callable[[], Any], device: str = "cpu") -> float:
    keep_freed_memory()  # as the trainer does, and for every contestant alike
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def peak_mib(work: Callable[[], Any], device: str = "cpu") -> float:
    """The peak above what was held before. On the CPU this is the kernel's count of resident
    memory, so it includes workspaces and Python's objects. Call it before `seconds`."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = status_mib("VmRSS")
    work()
    return status_mib("VmHWM") - before


def status_mib(field: str, pid: int | str = "self") -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def allocate_gradients(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)


def _return_memory_at_once() -> None:
    """From the start, or the holes that a warm-up leaves in the heap would count as memory."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 64 << 10)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 10)
