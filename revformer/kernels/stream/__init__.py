"""Hand the step of a stream to a compiled kernel, where one fits."""

from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import are_ordinary, load_library, triton_runs_on

_SOURCE = Path(__file__).with_name("cpu.cpp")
_SMALLEST_ON_CPU = 1 << 14  # those who never go beyond need no compiler


def add(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor | None:
    """Do what `Grid.add_plainly` does, or return None."""
    fits = stream.dtype == torch.int32 and stream.shape == update.shape and stream.dim() >= 2
    if not (fits and stream.numel() and are_ordinary(stream, update)):
        return None
    if update.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    if (sheets := _as_sheets(stream)) is None:
        return None
    if triton_runs_on(stream):
        from revformer.kernels.stream import gpu as streams_triton

        return streams_triton.add(sheets, update.contiguous(), scale, direction)
    if not (stream.is_cpu and stream.numel() >= _SMALLEST_ON_CPU):
        return None
    if (library := load_library(_SOURCE)) is None:
        return None
    is_bf16 = update.dtype == torch.bfloat16
    update, report = (update if is_bf16 else update.float()).contiguous(), stream.new_empty(2)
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


def _as_sheets(stream: Tensor) -> Tensor | None:
    """View a stream, or a chunk of its rows, as [sheets, rows, columns] with dense sheets."""
    try:
        sheets = stream.view(-1, *stream.shape[-2:])
    except RuntimeError:  # its leading dimensions do not merge
        return None
    return sheets if sheets[0].is_contiguous() else None
