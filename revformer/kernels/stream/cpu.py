"""The step of a stream through the compiled kernel in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read, sheets_of

_add = CppFunction(Path(__file__).with_name("cpu.cpp"), "add_to_stream", "pppiiiiidii")
is_available = _add.is_available


def add(stream: Tensor, update: Tensor, scale: float, direction: int) -> Tensor:
    update, report = as_read(update), stream.new_empty(2)
    tensors = stream.data_ptr(), update.data_ptr(), report.data_ptr()
    is_bf16 = update.dtype == torch.bfloat16
    _add(*tensors, is_bf16, *sheets_of(stream), scale, direction, torch.get_num_threads())
    return report
