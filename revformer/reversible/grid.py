"""Fixed-point streams, on which addition can be undone exactly.

A stream is a pair. Its *bits* are an integer tensor that holds the value. Its *proxy* is a float
tensor that represents it in the autograd graph, and need not hold any value. Gradients pass
straight through the rounding between the two.

Each addition returns a *report* of two int32, which stays on the device to be checked later. The
first holds the float32 bits of the largest magnitude in the update or the sum, in steps of the
grid. The second is a checksum of the update before rounding. Casting inf or too large a value gives
a finite, wrong integer, so the magnitude is taken before the cast.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from revformer.errors import ConfigError, InputTypeError
from revformer.kernels.stream import add_to_stream
from revformer.torch_private import direct_apply


@dataclass(frozen=True)
class Grid:
    """How a stream stores numbers: as multiples of 1/scale, or as floats when not exact."""

    fraction_bits: int
    exact: bool
    float_dtype: torch.dtype
    is_wide: bool = False  # int64, with 32 more bits of precision
    shift: int = 0  # the range and the steps are 2**shift times the usual ones

    @classmethod
    def for_dtype(cls, dtype: torch.dtype, fraction_bits: int, exact: bool) -> "Grid":
        if not dtype.is_floating_point:
            raise InputTypeError(f"Streams hold floats, but the input is {dtype}; embed it first.")
        return cls(
            fraction_bits, exact, torch.promote_types(dtype, torch.float32), dtype == torch.float64
        )

    @property
    def smallest_input(self) -> float:
        """The magnitude below which a whole stream would lose more than about 3e-4 to rounding."""
        return 2.0 ** (12 - max(self.fraction_bits, 18) - 32 * self.is_wide)

    def fitted(self, peaks: Sequence[float], may_grow: bool) -> "Grid":
        """A grid for inputs of these largest magnitudes. For most, that is this one.

        A finer int32 grid would not do for small ones, since a sublayer with a norm turns them
        into numbers near 1.
        """
        if not (peaks := [peak for peak in peaks if 0 < peak < math.inf]):
            return self
        if may_grow and max(peaks) > self.limit / 2:
            return replace(self, is_wide=True, shift=math.frexp(max(peaks))[1])
        if min(peaks) >= self.smallest_input:
            return self
        finer = min(0, math.frexp(min(peaks))[1] + 8 + self.fraction_bits)  # keeps 24 bits
        room = min(0, math.frexp(max(peaks))[1])  # for the larger of the two
        return replace(self, is_wide=True, shift=max(finer, room, -64))

    @property
    def _dtype(self) -> torch.dtype:
        return (torch.int64 if self.is_wide else torch.int32) if self.exact else self.float_dtype

    @cached_property
    def scale(self) -> float:
        return 2.0 ** (self.fraction_bits + 32 * self.is_wide - self.shift)

    @cached_property
    def _step(self) -> Tensor:
        """The grid's spacing as a tensor, so that a product with it has the float dtype."""
        return torch.full((), 1 / self.scale, dtype=self.float_dtype, device="cpu")

    @property
    def limit(self) -> float:
        """The largest magnitude allowed, less a margin for the rounding of the range test."""
        return 2.0 ** (31 - self.fraction_bits + self.shift) * (1 - 2.0**-22)

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=self._dtype)

    def add(self, bits: Tensor, x: Tensor, sign: int = 1, direction: int = 1) -> Tensor | None:
        """`bits += direction * round(sign * x)`, for a detached `x`. Floats have no report."""
        if not self.exact or bits.numel() == 0:
            bits.add_(x.to(bits.dtype), alpha=sign * direction)
            return None
        return add_to_stream(bits, x, sign * self.scale, direction)

    def peaks(self, reports: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(reports)).view(torch.float32)[:, 0] / self.scale

    def decode(self, bits: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not self.exact:
            return bits.to(dtype or self.float_dtype, copy=True)
        # On the CPU, the one operation would hold a second large tensor.
        is_large = bits.is_cpu and bits.numel() > 2**16
        x = bits.to(self.float_dtype).mul_(self._step) if is_large else bits * self._step
        return x if dtype in (None, x.dtype) else x.to(dtype)

    def read(self, proxy: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor with the value of `bits`, whose gradient goes to `proxy`."""
        return _read(proxy, bits, self, dtype)

    def blank(self, bits: Tensor) -> Tensor:
        """A tensor of a stream's shape that takes no memory. It is NaN, so that any use of it
        shows.
        """
        return bits.new_full((), math.nan, dtype=self.float_dtype).expand(bits.shape)


def proxy_of(x: Tensor, blank: Tensor) -> Tensor:
    """A proxy that holds no value, and whose gradient goes to `x`."""
    return _join(x, None, blank, None, 1, None)


def join(
    proxy: Tensor,
    update: Tensor,
    blank: Tensor,
    chunk: slice | None,
    sign: int,
    hook: Callable[[], None] | None,
) -> Tensor:
    """The proxy after `stream[..., chunk, :] += sign * update`.

    `hook` runs when the backward pass arrives, before it enters the graph of `update`.
    """
    return _join(proxy, update, blank, chunk, sign, hook)


def check_fraction_bits(fraction_bits: int) -> None:
    if not 0 <= fraction_bits <= 30:
        raise ConfigError(f"fraction_bits={fraction_bits} is out of range; use 0 to 30.")


# Autograd itself casts each gradient to its input's dtype and sums it over broadcast dimensions.


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Tensor, bits: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        return grid.decode(bits, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Tensor, update: Tensor | None, blank: Tensor, *how: Any) -> Any:
        ctx.how = how
        return blank.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chunk, sign, hook = ctx.how
        if hook is not None:
            hook()
        part = None
        if ctx.needs_input_grad[1]:
            part = grad if chunk is None else grad[..., chunk, :]
            part = part if sign > 0 else -part
        return grad, part, None, None, None, None


_read, _join = direct_apply(_Read), direct_apply(_Join)
