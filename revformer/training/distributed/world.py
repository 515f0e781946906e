"""This process's place among the ranks, and the device that it trains on."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from revformer.allocator import cpu_pool
from revformer.errors import ConfigError, RevformerError
from revformer.torch_private import tree_map

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, device: str = "auto") -> "World":
        """Join the process group that a launcher has announced, if there is one."""
        chosen = pick_device(device, int(os.environ.get("LOCAL_RANK", 0)))
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        if is_launched() and not dist.is_initialized():
            dist.init_process_group(backend_for(chosen))
        if not dist.is_initialized():
            return cls(0, 1, chosen)
        return cls(dist.get_rank(), dist.get_world_size(), chosen)

    def sum(self, values: list[Any]) -> list[float]:
        """Add up numbers or scalar tensors over the ranks, in double precision and in one wait."""
        totals = torch.stack([self.scalar(value) for value in values])
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def scalar(self, value: Any) -> torch.Tensor:
        """In double precision on the device. A number is filled in, since a copy would wait."""
        if isinstance(value, torch.Tensor):
            return value.detach().to(self.device, torch.float64).reshape(())
        return torch.full((), float(value), dtype=torch.float64, device=self.device)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_first_rank(self, function: Callable[[], T]) -> T:
        """Run on rank 0. Every rank gets the result, or the `RevformerError`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except RevformerError as error:
                outcome[0] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], RevformerError):
            raise outcome[0]
        return outcome[0]

    def deal(self, items: range, size: int, even: bool) -> Iterator[tuple[int, range, bool]]:
        """Cut `items` into batches and yield this rank's as (number, indices, is_real).

        Collective operations need every rank, so each gets at least one batch and, if `even`, as
        many as any other. Fillers repeat the first batch and are not real.
        """
        starts = range(0, len(items), size)
        mine = range(self.rank, len(starts), self.size)
        for number in mine:
            yield number, items[starts[number] : starts[number] + size], True
        for _ in range((-(-len(starts) // self.size) if even else 1) - len(mine)):
            yield 0, items[:size], False

    def move(self, batch: T) -> T:
        def move(x: Any) -> Any:
            return x.to(self.device, non_blocking=True) if isinstance(x, torch.Tensor) else x

        return tree_map(move, batch)

    def resolve_precision(self, precision: str) -> str:
        """ "auto" is bf16 where the hardware of every rank has it, and fp32 elsewhere."""
        if precision != "auto":
            return precision
        return "bf16" if all(self.gather(has_bf16(self.device))) else "fp32"

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=precision != "fp32")

    def peak_memory(self) -> int:
        """In bytes: allocated on the GPU, or resident in this process."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        with suppress(OSError):  # unlike getrusage, this does not inherit the parent's peak
            if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
                return int(found[1]) * 1024
        with suppress(ImportError):
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return 0


def is_launched() -> bool:
    """Whether this process is already one rank of a job."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_first_rank() -> bool:
    if dist.is_initialized():
        return dist.get_rank() == 0
    return not is_launched() or os.environ["RANK"] == "0"


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"trainer.device={name} needs GPU number {index}, but this machine has "
            f"{torch.cuda.device_count()}; lower trainer.nproc, or use trainer.device=cpu."
        )
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with suppress(OSError):
        return bool(re.search(rb"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_bytes()))
    return False


@contextmanager
def tuned_process(
    device: torch.device, threads: int | None = None, deterministic: bool = False
) -> Iterator[None]:
    """The settings of the whole process under which a model runs. They are undone on exit."""
    with ExitStack() as undo:
        if device.type == "cpu":
            undo.enter_context(cpu_pool())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            before = torch.are_deterministic_algorithms_enabled()
            undo.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
        yield
