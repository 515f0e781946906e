"""One step of a fixed-point stream: rounding, the addition, the range test and the checksum."""

import torch
from torch import Tensor

from revformer.kernels.dispatch import are_ordinary, triton_runs_on
from revformer.kernels.stream import cpu, plain


def add_to_stream(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    """`stream += direction * round(scale * update)`. Returns the step's report."""
    if _fits_a_kernel(stream, update) and (sheets := _as_sheets(stream)) is not None:
        if triton_runs_on(stream):
            from revformer.kernels.stream import gpu

            return gpu.add(sheets, update.contiguous(), scale, direction)
        if cpu.supports(sheets):
            return cpu.add(sheets, update, scale, direction)
    return plain.add(stream, update, scale, direction)


def _fits_a_kernel(stream: Tensor, update: Tensor) -> bool:
    fits = stream.dtype == torch.int32 and stream.shape == update.shape and stream.dim() >= 2
    is_float = update.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return fits and is_float and are_ordinary(stream, update)


def _as_sheets(stream: Tensor) -> Tensor | None:
    """View a stream, or a chunk of its rows, as [sheets, rows, columns] with dense sheets."""
    try:
        sheets = stream.view(-1, *stream.shape[-2:])
    except RuntimeError:  # its leading dimensions do not merge
        return None
    return sheets if sheets[0].is_contiguous() else None
