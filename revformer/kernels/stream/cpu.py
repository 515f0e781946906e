"""The step of a stream through the compiled kernel in cpu.cpp."""

from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import load_library

_SOURCE = Path(__file__).with_name("cpu.cpp")
_SMALLEST = 1 << 14  # elements; those who never go beyond need no compiler


def supports(sheets: Tensor) -> bool:
    return sheets.is_cpu and sheets.numel() >= _SMALLEST and load_library(_SOURCE) is not None


def add(sheets: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    library = load_library(_SOURCE)
    assert library is not None
    is_bf16 = update.dtype == torch.bfloat16
    update, report = (update if is_bf16 else update.float()).contiguous(), sheets.new_empty(2)
    library.add_to_stream(
        c_void_p(sheets.data_ptr()),
        c_int64(sheets.stride(0)),
        c_void_p(update.data_ptr()),
        is_bf16,
        *map(c_int64, sheets.shape[:2]),
        sheets.shape[2],
        c_float(scale),
        direction,
        torch.get_num_threads(),
        c_void_p(report.data_ptr()),
    )
    return report
