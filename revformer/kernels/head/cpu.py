"""The passes of plain.py through the compiled kernels in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction

_SOURCE = Path(__file__).with_name("cpu.cpp")
_log_sums = CppFunction(_SOURCE, "log_sums", "pppiiiii")
_to_gradients = CppFunction(_SOURCE, "to_gradients", "pppppiiiii")
is_available = _log_sums.is_available


def log_sums(z: Tensor, targets: Tensor, start: int) -> Tensor:
    sums = z.new_empty(len(z), dtype=torch.float32)
    _log_sums(z.data_ptr(), targets.data_ptr(), sums.data_ptr(), *_sizes(z, start))
    return sums


def to_gradients(z: Tensor, targets: Tensor, start: int, *columns: Tensor) -> None:
    _to_gradients(*(x.data_ptr() for x in (z, targets, *columns)), *_sizes(z, start))


def _sizes(z: Tensor, start: int) -> tuple[int, ...]:
    return z.dtype == torch.bfloat16, *z.shape, start, torch.get_num_threads()
