"""How much memory this process could still take."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from revformer.errors import ConfigError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for both versions: the names of a limit, its use, and its reclaimable file cache.
_NAMES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory(device: torch.device) -> int | None:
    """If it is known. On the CPU, this is a share among the local ranks."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_budget(device: torch.device) -> int:
    if (free := free_memory(device)) is None:
        raise ConfigError(
            f'memory="auto" cannot tell how much memory is free on this {device.type}; '
            "give a memory_budget, as in 8GB."
        )
    return free // 2


def format_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**31 else f"{count / 2**20:,.1f} MiB"


def _room_in_cgroups() -> Iterator[int]:
    """Under the limit of this process's group and of each above it, as Slurm and containers set."""
    lines = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        for controller in _NAMES.keys() & controllers.split(","):
            limit, use, cache = _NAMES[controller]
            for part in (own := Path(group.lstrip("/"))), *own.parents:
                with suppress(OSError, ValueError, IndexError):  # absent, or without a limit
                    folder = _CGROUPS / controllers / part
                    most, used = (int((folder / name).read_text()) for name in (limit, use))
                    stats = (folder / "memory.stat").read_text()
                    yield most - used + int(re.findall(rf"(?m)^{cache} (\d+)", stats)[0])
