"""Keep idle OpenMP threads from spinning while other processes want the same cores.

Between two operations they spin for milliseconds, which is fastest on a quiet machine. On a busy
one it uses up the share of the processor that they need for the next operation. GNU OpenMP has no
switch for this once it has started, but it spins only briefly while it has more threads than there
are cores. So for as long as the machine is busy, we hold a team of threads that sleep.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_INTERVAL = 0.25  # seconds
# The share of the time that our threads wait for a core, above which the machine is busy and below
# which it is quiet again.
_BUSY, _QUIET = 0.15, 0.05


@contextmanager
def yielding_when_busy() -> Iterator[None]:
    """No result depends on it. It does nothing outside Linux, or with a single thread."""
    if torch.get_num_threads() == 1 or not Path("/proc/self/schedstat").exists():
        yield
        return
    threading.Thread(target=_watch, args=(ended := threading.Event(),), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch(ended: threading.Event) -> None:
    while not ended.is_set():
        if _share_of_waiting(ended) > _BUSY:
            holder = threading.Thread(target=_hold_team, args=(ended,), daemon=True)
            holder.start()
            holder.join()


def _hold_team(ended: threading.Event) -> None:
    """OpenMP keeps a thread's team of workers alive until that thread ends."""
    with suppress(OSError, AttributeError):  # this torch has another OpenMP
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    while max(_share_of_waiting(ended) for _ in range(4)) > _QUIET:
        pass


def _share_of_waiting(ended: threading.Event) -> float:
    before = _waited_seconds()
    return 0 if ended.wait(_INTERVAL) else (_waited_seconds() - before) / _INTERVAL


def _waited_seconds() -> float:
    """Summed over this process's threads."""
    total = 0
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError, IndexError):  # it has just ended
            total += int(Path(f"/proc/self/task/{task}/schedstat").read_text().split()[1])
    return total / 1e9
