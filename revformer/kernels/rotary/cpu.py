"""Rotary positions through the compiled kernel in cpu.cpp."""

from pathlib import Path

import torch
from torch import Tensor

from revformer.kernels.build import CppFunction
from revformer.kernels.layout import as_read, token_major

_turn = CppFunction(Path(__file__).with_name("cpu.cpp"), "turn_pairs", "ppp" + "i" * 11)
is_available = _turn.is_available


def turn(x: Tensor, turns: Tensor, sign: int) -> Tensor:
    x, turns = as_read(x if x.stride(3) == 1 else x.contiguous()), turns.contiguous()
    out, is_shared = token_major(x, x.dtype), turns.shape[0] == 1
    tensors, is_bf16 = (x.data_ptr(), turns.data_ptr(), out.data_ptr()), x.dtype == torch.bfloat16
    _turn(*tensors, is_bf16, is_shared, sign, *x.shape, *x.stride()[:3], torch.get_num_threads())
    return out
