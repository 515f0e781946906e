"""Measure the memory and FLOPs of training a model that may be far too large to train here."""

import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from revformer.torch_private import (
    TorchDispatchMode,
    storages_in,
    tensors_in,
    tree_leaves,
    tree_map,
)
from revformer.training.optim.optimizers import Optimizers

_LARGE = 1 << 22  # numbers in a weight that is left at zero
_SMALL = 1 << 16  # numbers in the factors of a product that is not worth a closer look
_COSTLY = 1 << 27  # operations of a product that is left out
_FILLS = {"normal_", "uniform_", "erfinv_", "mul_", "add_", "clamp_", "fill_", "zero_"}
# For the products on the CPU that PyTorch's own counter has no formula for.
_FLOPS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda q, k, *_, **__: (
        4 * q.numel() * k.shape[2]
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, q, k, *__, **___: (
        10 * q.numel() * k.shape[2]
    ),
    "_grouped_mm": lambda a, b, *_, **__: 2 * a.numel() * b.shape[-1],
}


Size = tuple[int, int]  # of a micro-batch: its rows and their length


class Cost(NamedTuple):
    bytes: float  # the most that the tensors of a pass hold at once
    flops: float
    forward_flops: float

    def times(self, factor: float) -> "Cost":
        return Cost(*(factor * x for x in self))

    def towards(self, other: "Cost", share: float) -> "Cost":
        """Interpolate linearly, where 0 gives this cost and 1 the other."""
        return Cost(*(a + share * max(0, b - a) for a, b in zip(self, other, strict=True)))

    def with_forward_passes(self, count: float) -> "Cost":
        return self._replace(flops=self.flops + count * self.forward_flops)


class ZeroWeights(TorchDispatchMode):
    """Inside, large weights are zeros. On the CPU they take no memory until they are written."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in _FILLS and args[0].numel() >= _LARGE:
            return args[0]
        if func is not torch.ops.aten.empty.memory_format or math.prod(args[0]) < _LARGE:
            return func(*args, **kwargs)
        like = func([0], **kwargs)
        if not like.is_cpu:
            return like.new_zeros(args[0])
        pages = torch.from_numpy(np.zeros(math.prod(args[0]) * like.itemsize, np.uint8))
        return like.set_(pages.untyped_storage(), 0, args[0])


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made inside, and the operations of products.

    PyTorch's large products give zeros. All tensors are real, so any model's code runs as usual.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = self.flops = self.forward_flops = 0

    def end_forward(self) -> None:
        self.forward_flops = self.flops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        formula = flop_registry.get(packet) or _FLOPS.get(packet.__name__)
        result = self._product(func, formula, args, kwargs) if formula else func(*args, **kwargs)
        given = storages_in((args, kwargs))
        for key, storage in storages_in(result).items():
            if key not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _product(self, func: Any, formula: Callable[..., int], args: Any, kwargs: Any) -> Any:
        # The results of our other kernels may decide what runs next, and grouped products take
        # only bf16 on the meta device.
        is_known = func.namespace == "aten" or "band_attention" in func.name()
        must_run = not is_known or "grouped" in func.name()
        if must_run or all(x.numel() < _SMALL for x in tensors_in(args)):
            result = func(*args, **kwargs)
            self.flops += formula(*args, **kwargs, out_val=result)
            return result
        meta_args, meta_kwargs = tree_map(lambda x: _like(x, "meta"), (args, kwargs))
        shapes = func(*meta_args, **meta_kwargs)
        self.flops += (flops := formula(*args, **kwargs, out_val=shapes))
        if flops < _COSTLY:
            return func(*args, **kwargs)
        if "out" in kwargs:
            return kwargs["out"].zero_()
        return tree_map(lambda x: _like(x, args[0].device), shapes)

    def _count(self, change: int) -> None:
        self.held += change
        self.peak = max(self.peak, self.held)


def _like(x: Any, device: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).zero_()


class Curve:
    """The cost of a model's pass by its rows and its length, from passes of sizes that double.

    Args:
        a_pass: Takes a size, and a function to call between the forward and the backward pass.
        sizes: Rows and length. They are measured in turn, until one takes more than `enough` bytes.
    """

    def __init__(
        self, a_pass: Callable[[Size, Callable[[], Any]], Any], sizes: list[Size], enough: float
    ) -> None:
        self.measured: dict[Size, Cost] = {}
        with Meter():
            a_pass((1, min(sizes[0][1], 128)), lambda: None)  # builds kernels, and makes gradients
        for size in sizes:
            with Meter() as meter:
                a_pass(size, meter.end_forward)
            self.measured[size] = Cost(meter.peak, meter.flops, meter.forward_flops)
            # In the first two, copies of weights may still hide a part that is quadratic.
            if len(self.measured) > 2 and meter.peak > enough:
                break

    def at(self, rows: int, length: int) -> Cost:
        if (rows, length) in self.measured:
            return self.measured[rows, length]
        sizes = [*self.measured][-2:]
        (few, short), half, whole = sizes[-1], self.measured[sizes[0]], self.measured[sizes[-1]]
        if sizes[0][0] < few:  # the rows have doubled last
            return _extended(half, whole, rows * length / (few * short))
        return _extended(half, whole, length / short).times(rows / few)


def doubling_sizes(rows: int, length: int) -> Iterator[Size]:
    """Batch shapes that double up to this one, first in length and then in rows."""
    yield from ((1, -(-length // 2**n)) for n in reversed(range(31)) if length >> n >= 128 or not n)
    yield from ((min(rows, 2 << n), length) for n in range((rows - 1).bit_length()))


def _extended(half: Cost, whole: Cost, factor: float) -> Cost:
    """The cost at `factor` times the size of `whole`, which is twice that of `half`.

    What has at most doubled is a constant and a linear part. What has grown more is a linear and a
    quadratic one.
    """

    def one(half: float, whole: float) -> float:
        square = max(0, 2 * (whole - 2 * half))
        linear = max(0, 2 * (whole - half) - 1.5 * square)
        return whole + linear * (factor - 1) + square * (factor**2 - 1)

    return Cost(*map(one, half, whole))


def optimizer_bytes(
    skeleton: nn.Module, make: Callable[[nn.Module], Optimizers], device: torch.device
) -> float:
    """Of the state for a model on the meta device. Once the optimizers are made, a corner of each
    weight takes its place in them. They take a step, and their state is scaled up again."""

    def corner_of(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_meta):
            return x
        return torch.ones([min(n, 128) for n in x.shape], dtype=x.dtype, device=device)

    optimizers, scales = make(skeleton), dict[Tensor, float]()
    for optimizer in optimizers:
        for weights in (group["params"] for group in optimizer.param_groups):
            for place, weight in enumerate(weights):
                weights[place] = corner = nn.Parameter(corner_of(weight))
                corner.grad = torch.ones_like(corner) if weight.requires_grad else None
                scales[corner] = weight.numel() / max(1, corner.numel())
                if state := optimizer.state.pop(weight, None):  # that a constructor has made
                    optimizer.state[corner] = tree_map(corner_of, state)
    total = 0.0
    for optimizer in optimizers:
        optimizer.step()
        for weight, state in optimizer.state.items():
            tensors = (x for x in tree_leaves(state) if isinstance(x, Tensor) and x.dim())
            total += scales.get(weight, 0) * sum(x.nbytes for x in tensors)
    return total


def least_seconds(work: Callable[[], Any], device: torch.device) -> float:
    """The faster of two runs."""
    sync, seconds = torch.get_device_module(device).synchronize, []
    for _ in range(2):
        sync(device)
        began = time.perf_counter()
        work()
        sync(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds)
