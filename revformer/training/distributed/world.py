"""This process's place among the ranks, and the device that it trains on."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from revformer.allocator import cpu_pool
from revformer.errors import ConfigError, RevformerError
from revformer.torch_private import tree_map
from revformer.training.distributed.slurm import slurm_ranks
from revformer.training.distributed.spinning import yielding_when_busy

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT = 1800.0  # seconds that a rank waits for the others


class RankError(RevformerError, RuntimeError):
    """A rank crashed, hangs or was killed."""


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    sequence_ranks: int = 1
    sequence_group: Any = None

    @classmethod
    def join(cls, device: str = "auto", timeout: float = TIMEOUT) -> "World":
        """Join the process group that a launcher has announced, if there is one."""
        os.environ.update(slurm_ranks())
        chosen = pick_device(device, int(os.environ.get("LOCAL_RANK", 0)))
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        if is_launched() and not dist.is_initialized():
            start_group(chosen, timeout)
        if not dist.is_initialized():
            return cls(0, 1, chosen)
        return cls(dist.get_rank(), dist.get_world_size(), chosen)

    def with_sequence_ranks(self, count: int, timeout: float = TIMEOUT) -> "World":
        """Each run of `count` neighbouring ranks gets the same micro-batches."""
        check_divides(count, self.size)
        if count == 1:
            return self
        group, _ = dist.new_subgroups(count, timeout=timedelta(seconds=timeout))
        return replace(self, sequence_ranks=count, sequence_group=group)

    @property
    def replicas(self) -> int:
        """The number of data-parallel replicas: ranks, or groups of ranks that share a sequence."""
        return self.size // self.sequence_ranks

    def sum(self, values: list[Any]) -> list[float]:
        """Add up numbers or scalar tensors over the ranks, in double precision and with one GPU
        sync.
        """
        totals = torch.stack([self.scalar(value) for value in values])
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def scalar(self, value: Any) -> torch.Tensor:
        """A float64 scalar on the device. A number is filled in, since a copy would sync."""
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
        return self.on_each_rank(function if self.rank == 0 else lambda: cast(T, None))[0]

    def on_each_rank(self, function: Callable[[], T]) -> list[T]:
        """Every rank gets all the results, or the first `RevformerError`."""
        outcome: Any
        try:
            outcome = function()
        except RevformerError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for failure in filter(lambda x: isinstance(x, RevformerError), outcomes):
            raise failure
        return outcomes

    def own_batches(self, batches: list[range], even: bool) -> Iterator[tuple[int, range, bool]]:
        """Yield this rank's batches as (number, indices, is_real).

        Collective operations need every rank, so each gets at least one batch and, if `even`, as
        many as any other. Fillers repeat the first batch and are not real.
        """
        mine = range(self.rank // self.sequence_ranks, len(batches), self.replicas)
        for number in mine:
            yield number, batches[number], True
        for _ in range((-(-len(batches) // self.replicas) if even else 1) - len(mine)):
            yield 0, batches[0], False

    def move(self, batch: T) -> T:
        def move(x: Any) -> Any:
            return x.to(self.device, non_blocking=True) if isinstance(x, torch.Tensor) else x

        return tree_map(move, batch)

    def resolve_precision(self, precision: str) -> str:
        """For "auto", a 16-bit format that is fast on the hardware of every rank, or else fp32."""
        if precision != "auto":
            return precision
        shared = set.intersection(*self.gather(_fast_precisions(self.device)))
        return next((name for name in ("bf16", "fp16") if name in shared), "fp32")

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=precision != "fp32")

    def peak_memory(self) -> int:
        """In bytes: allocated on the GPU, or resident in this process."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if peak := getattr(psutil.Process().memory_info(), "peak_wset", None):  # only on Windows
            return peak
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_launched() -> bool:
    """Whether this process is already one rank of a job."""
    is_announced = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() or slurm_ranks()
    return dist.is_initialized() or bool(is_announced)


def is_first_rank() -> bool:
    if dist.is_initialized():
        return dist.get_rank() == 0
    return not is_launched() or {**os.environ, **slurm_ranks()}["RANK"] == "0"


def start_group(device: torch.device, timeout: float, **meeting: Any) -> None:
    """Without `device_id`, NCCL would take GPU number LOCAL_RANK, whichever this rank uses."""
    is_gpu = device.type == "cuda"
    options: Any = {"timeout": timedelta(seconds=timeout), "device_id": device if is_gpu else None}
    stdout = os.dup(1)
    os.dup2(2, 1)  # in torch 2.10 gloo prints a greeting, which would spoil the output of --json
    try:
        dist.init_process_group("nccl" if is_gpu else "gloo", **options, **meeting)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def explaining_timeouts(timeout: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_ours = isinstance(error, RevformerError) or not dist.is_initialized()
        if is_ours or not re.search(r"Timed out waiting \d+ms|operation timeout", str(error)):
            raise
        raise RankError(
            f"Rank {dist.get_rank()} has waited trainer.timeout={timeout:g} seconds for another, "
            "which hangs. Checkpoints are intact. If that rank is only slow, raise the time-out."
        ) from None


def check_divides(sequence_ranks: int, size: int) -> None:
    if size % sequence_ranks:
        raise ConfigError(
            f"trainer.sequence_ranks={sequence_ranks} does not divide the number of ranks, {size}; "
            "set trainer.nproc to a multiple of it."
        )


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        _warn_of_unusable_gpu()
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"trainer.device={name} needs GPU number {index}, but this machine has "
            f"{torch.cuda.device_count()}; lower trainer.nproc, or use trainer.device=cpu."
        )
    return torch.device("cuda", index)


@cache
def _warn_of_unusable_gpu() -> None:
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        logger.warning(
            "This machine has NVIDIA's driver, but torch %s, which %s, finds no GPU, so the CPU is "
            "used. Install a build for the CUDA version that nvidia-smi shows, or set "
            "trainer.device=cpu.",
            *(torch.__version__, build),
        )


def _fast_precisions(device: torch.device) -> set[str]:
    has_fp16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return {name for name, is_fast in (("bf16", has_bf16(device)), ("fp16", has_fp16)) if is_fast}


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
        if device.type == "cpu":
            undo.enter_context(yielding_when_busy())
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            before = torch.are_deterministic_algorithms_enabled()
            undo.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
        yield
