"""LSH's hashing through the compiled kernel in cpu.cpp."""

from array import array
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from revformer.kernels.cpu_attention import Array, CpuKernel, Rows


class _Problem(NamedTuple):
    rounds: int
    n_directions: int
    factors: int  # an address
    n_factors: int
    rotations: Array
    buckets: Array
    q: Rows


_kernel = CpuKernel(Path(__file__).with_name("cpu.cpp"), _Problem)
is_available = _kernel.is_available


def hash_into(buckets: Tensor, qk: Tensor, rotations: Tensor, factors: list[int]) -> None:
    rounds, n_directions, _ = rotations.shape
    numbers = array("q", factors)
    _kernel(_Problem(rounds, n_directions, *numbers.buffer_info(), rotations, buckets, qk))
