"""Share out a machine's GPUs among the jobs that run on it side by side."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from revformer.training.config import TrainerConfig


@contextmanager
def claim_slot(folder: Path, name: str, count: int) -> Iterator[int]:
    """Wait for one of `count` slots. The system frees it even if this process is killed."""
    while True:
        for slot in range(count):
            lock = FileLock(folder / f".{name}-{slot}.lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                continue
            try:
                yield slot
            finally:
                lock.release()
            return
        time.sleep(0.5)


@contextmanager
def own_devices(config: TrainerConfig, sweep: Path) -> Iterator[str]:
    """Jobs that run side by side on one machine each get GPUs of their own."""
    device, nproc = config.device, config.nproc
    slots = torch.cuda.device_count() // nproc
    # Slurm has already given its job the devices that it sees.
    if (
        device not in ("auto", "cuda")
        or not slots
        or os.environ.get("SUBMITIT_EXECUTOR") == "slurm"
    ):
        yield device
        return
    with claim_slot(sweep, f"gpu-{socket.gethostname()}", slots) as slot:
        yield f"cuda:{slot * nproc}"
