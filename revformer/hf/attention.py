"""Keep a transformers model's attention on fused kernels, whose memory is linear in the length."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from revformer.kernels.dispatch import is_before_ampere
from revformer.kernels.layout import result_dtype
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.undo import defer

_find_packed = masking_utils.find_packed_sequence_indices


def declare_unpacked() -> None:
    """Until `undoing` ends, transformers does not look for documents among the positions.

    To look makes the host wait. In the capture of a graph it cannot, and would build a full mask.
    """
    defer(setattr, masking_utils, "find_packed_sequence_indices", _find_packed)
    vars(masking_utils)["find_packed_sequence_indices"] = lambda positions: None


def keep_attention_fused(model: nn.Module) -> None:
    """transformers leaves it to PyTorch to share keys among heads. On a GPU only the flash kernels
    do that, and they need 16 bits and Ampere or later. Any other would write out all weights."""
    for module in model.modules():
        if getattr(module, "num_key_value_groups", 1) > 1:
            _GroupedAttention(module)


class _GroupedAttention(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if x is None or not _lacks_flash(x):
            return self.inner(*args, **kwargs)
        with _RepeatedKeys():
            return self.inner(*args, **kwargs)


def _lacks_flash(x: Tensor) -> bool:
    return x.is_cuda and (result_dtype(x) == torch.float32 or is_before_ampere(x.device))


class _RepeatedKeys(TorchFunctionMode):
    """With keys and values for every head, the memory-efficient kernel takes the call."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        is_attention = func is F.scaled_dot_product_attention and len(args) >= 3
        if is_attention and kwargs.pop("enable_gqa", False):
            q = args[0]
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in args[1:3])
            args = q, k, v, *args[3:]
        return func(*args, **kwargs)
