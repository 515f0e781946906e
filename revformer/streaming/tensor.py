"""A tensor whose numbers stay in a file.

To autograd, peft and a model's own code it is an ordinary frozen weight. Its views, casts and moves
to a device only change its description. Any other operation gets the numbers, with the strides that
a weight in memory would have, and so computes the same bits. They go again when it ends.
"""

import math
from copy import deepcopy
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import UnsupportedError
from revformer.streaming.files import Stored, reading
from revformer.streaming.gpu import on_side_stream
from revformer.torch_private import (
    NO_TORCH_FUNCTION,
    own_parameters,
    tensor_without_storage,
    tensors_in,
    tree_map,
    written_arguments,
)

aten = torch.ops.aten

LARGE_HEAD = 1 << 25  # numbers, above which a head is never in memory whole
_PIECE = 1 << 23  # numbers that are converted at a time
_PART = 48 << 20  # bytes of such a head at a time. glibc returns blocks above 32 MiB at once
_PRODUCTS = aten.mm.default, aten.addmm.default
_BASE: Any = Tensor


class StreamedTensor(Tensor):
    """It has the shape, strides and dtype of `like`, which is on the meta device."""

    is_streamed = True
    stored: Stored
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, stored: Stored, like: Tensor, device: Any = "cpu") -> Any:
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        x = tensor_without_storage(cls, like.shape, like.dtype, device, **layout)
        x.stored = stored
        return x

    def read(self) -> Tensor:
        """An ordinary tensor with memory of its own."""
        with reading([self.stored.file]):
            return self._numbers(may_map=False)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        # In inference mode, operations that consist of others arrive whole.
        is_whole = torch.is_inference_mode_enabled()
        if is_whole and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(x, StreamedTensor) for x in written_arguments(func, args, kwargs)):
            # DDP, `load_state_dict` and parametrizations give a weight the values that it has.
            is_assigned = func in (aten.copy_.default, aten.set_.source_Tensor)
            if is_assigned and (args[1] is first or torch.equal(first, args[1].to(first))):
                return first
            raise UnsupportedError(
                f"A weight that stays in its file cannot be changed in place (by {func}); first "
                "call requires_grad_() on it, which reads it into memory."
            )
        if isinstance(first, StreamedTensor):
            for shortcut in first._described, first._gathered:
                if (result := shortcut(func, args[1:], kwargs)) is not None:
                    return result
        if func in _PRODUCTS and isinstance(args[-1], StreamedTensor) and not kwargs:
            stored = args[-1].stored
            if stored.is_head and args[-1].numel() == stored.count > LARGE_HEAD:
                return _product_in_parts(*args[-2:], *args[:-2])
        return _computed(func, args, kwargs)

    def _described(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a view, a cast or a move, if the stored numbers can stand for it."""
        device = self.device
        if func is aten._to_copy.default:
            device = kwargs.get("device") or device
            like = func(self._meta(), **kwargs | {"device": "meta", "pin_memory": None})
            if device.type == "meta":
                return like
            if like.stride() != self.stride() or not self._casts_as_stored(like.dtype):
                return None
            like = self._meta(like.dtype)
        elif func.is_view and func is not aten.view.dtype:
            like = func(self._meta(), *args, **kwargs)
        else:
            return None
        with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
            return tree_map(lambda x: type(self)(self.stored, x, device), like)

    def _casts_as_stored(self, dtype: torch.dtype) -> bool:
        """Whether one cast of the stored numbers gives what a cast of this tensor would."""
        kinds = self.stored.dtype, self.dtype, dtype
        are_floats = all(kind.is_floating_point and kind.itemsize > 1 for kind in kinds)
        is_unrounded = are_floats and torch.promote_types(*kinds[:2]) == self.dtype
        return dtype == self.dtype or is_unrounded

    def _gathered(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that picks rows or numbers. Only those are read."""
        if func is aten.embedding.default:
            indices, row = args[0], self.shape[1:]
        elif func is aten.index_select.default and args[0] == 0:
            indices, row = args[1].flatten(), self.shape[1:]
        elif func is aten.take.default:
            indices, row = args[0], torch.Size()
        else:
            return None
        if not (self.is_contiguous() and indices.numel() and self.numel()):
            return None
        width, (used, places) = row.numel(), indices.cpu().long().unique(return_inverse=True)
        if used[0] < 0 or used[-1] >= self.numel() // width:
            return None  # for PyTorch's own error
        with reading([self.stored.file]):
            rows = self.stored.rows((self.storage_offset() + used * width).tolist(), width)
        return rows[places].view(*indices.shape, *row).to(self.device, self.dtype)

    def _numbers(self, may_map: bool) -> Tensor:
        stored, first = self.stored, int(self.storage_offset())
        steps = zip(self.shape, self.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps) if self.numel() else 0

        def copy() -> Tensor:
            numbers = torch.empty(count, dtype=self.dtype, device=self.device)
            for start in range(0, count, _PIECE):
                piece = stored.mapped(first + start, min(_PIECE, count - start))
                numbers[start : start + _PIECE].copy_(piece.to(self.device))
            return numbers

        stored.on_use()
        if self.is_cuda:
            numbers = on_side_stream(self.device, copy)
        elif may_map and count and self.is_cpu and self.dtype == stored.dtype:
            numbers = stored.mapped(first, count)
        else:
            numbers = copy()
        return numbers.as_strided(self.shape, self.stride())

    def _meta(self, dtype: torch.dtype | None = None) -> Tensor:
        numbers = torch.empty(self.stored.count, dtype=dtype or self.dtype, device="meta")
        return numbers.as_strided(self.shape, self.stride(), self.storage_offset())

    # A weight that is to be trained, or is given other values, becomes an ordinary parameter.

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            self._become(self.read())
        return _BASE.requires_grad_(self, requires_grad)

    def _set_data(self, data: Tensor) -> None:
        if isinstance(data, StreamedTensor):
            _BASE.data.__set__(self, data)
            self.stored = data.stored
        else:
            self._become(data)

    def _become(self, data: Tensor) -> None:
        torch.utils.swap_tensors(self, nn.Parameter(data, self.requires_grad))

    requires_grad: Any = property(_BASE.requires_grad.__get__, requires_grad_)
    data: Any = property(_BASE.data.__get__, _set_data)

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """For `weight.data += update`, by which peft merges an adapter."""
        return self.read().add_(other)

    def data_ptr(self) -> int:
        """A null pointer would crash a kernel, or pass for a weight that is tied to all others."""
        raise UnsupportedError(
            "This needs a weight's address, and the weight stays in its file. Save only the "
            "adapter, or load the model into memory with from_pretrained."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = type(self)(self.stored, self._meta(), self.device)
        memo[id(self.stored)] = self.stored
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved must not depend on another file."""
        data = self.read()
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter(data, False) if is_parameter else data).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({[*self.shape]}, {self.dtype}, in {self.stored.file.path})"


def _in_memory(weight: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """A model may rescale its own weights. A view cannot do this for the weight that it shows."""
    is_parameter = isinstance(weight, nn.Parameter)
    if is_parameter:
        weight._become(weight.read())
    return getattr(Tensor, method)(weight, *args, **kwargs)


for _method in "mul_", "div_", "add_", "sub_", "zero_", "fill_", "normal_", "uniform_":
    setattr(StreamedTensor, _method, partialmethod(_in_memory, _method))


def _computed(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    # A file aligns a tensor to 8 bytes at best. Some kernels need 16, and MKL's product with a
    # single row rounds otherwise without them.
    is_tolerant = func in _PRODUCTS and (len(args[-2]) > 1 or args[-2].itemsize < 4)

    def numbers(x: Any) -> Any:
        if not isinstance(x, StreamedTensor):
            return x
        start = x.stored.offset(int(x.storage_offset()))
        return x._numbers(not func.is_view and start % (x.itemsize if is_tolerant else 16) == 0)

    streamed = (x for x in tensors_in((args, kwargs)) if isinstance(x, StreamedTensor))
    with reading({x.stored.file for x in streamed}):
        return func(*tree_map(numbers, args), **tree_map(numbers, kwargs))


def _product_in_parts(x: Tensor, head: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ head + bias`, for a part of the vocabulary at a time."""
    count = math.ceil(head.nbytes / _PART)
    if head.stride(0) == 1:  # transposed, as in the forward pass
        result = torch.cat([x.mm(part) for part in head.chunk(count, 1)], 1)
    else:
        pairs = zip(x.chunk(count, 1), head.chunk(count), strict=True)
        wide = torch.promote_types(x.dtype, torch.float32)
        result = sum((a.mm(b).to(wide) for a, b in pairs), x.new_zeros(())).to(x.dtype)
    return result if bias is None else result.add_(bias)


def streamed_bytes(model: nn.Module) -> int:
    """Of its files, which one pass reads at most."""
    stored = {p.stored for p in model.parameters() if isinstance(p, StreamedTensor)}
    return sum(x.count * x.dtype.itemsize for x in stored)


def read_into_memory(model: nn.Module) -> None:
    """Put ordinary parameters in place of the streamed ones. Tied ones stay tied."""
    weights = (p for p in model.parameters() if isinstance(p, StreamedTensor))
    read = {p: nn.Parameter(p.read(), p.requires_grad) for p in weights}
    for table in map(own_parameters, model.modules()):
        table.update({name: read[p] for name, p in table.items() if p in read})
