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

from revformer import cpu_pool

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def in_fresh_process(
    function: Callable[..., T], *arguments: Any, device: str = "cpu", weighing: bool = False
) -> T:
    """Every contestant runs inside `cpu_pool`, so that all have the same allocator.

    For a GPU, where resident memory does not count, the process need not import torch anew.
    """
    context = multiprocessing.get_context("spawn" if device == "cpu" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "revformer"])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_call, function, arguments, weighing).result()


def _call(function: Callable[..., T], arguments: tuple, weighing: bool) -> T:
    if not weighing:
        with cpu_pool():
            return function(*arguments)
    return_memory_at_once()
    return function(*arguments)  # `peak_mib` opens the pool, so that it holds no warm-up's pages


def seconds(work: Callable[[], Any], device: str = "cpu") -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def peak_mib(work: Callable[[], Any], device: str = "cpu") -> float:
    """The peak above what was held before. On the CPU this is the kernel's count of resident
    memory, so it includes workspaces and Python's objects. It needs a `weighing` process."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = status_mib("VmRSS")
    with cpu_pool():
        work()
    return status_mib("VmHWM") - before


def peak_tensor_bytes(work: Callable[[], Any]) -> int:
    """The most bytes that the CPU's allocator held for `work` at any time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.experimental_event_tree()
    for event in events:
        events += event.children
    sizes: dict[int, int] = {}  # by address: PyTorch also reports frees of earlier profiles' blocks
    now = peak = 0
    for event in sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns):
        address, size = event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)
        now += size - sizes.get(address, 0)
        sizes[address], peak = size, max(peak, now)
    return peak


def status_mib(field: str, pid: int | str = "self") -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def allocate_gradients(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)


def return_memory_at_once() -> None:
    """Or the holes that a warm-up and small tensors leave in the heap would count as memory."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 64 << 10)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 10)
