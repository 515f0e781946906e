"""Fixed-point streams, on which addition can be undone exactly.

A stream is a pair. Its *bits* are integers that hold the value. Its *carrier* is a float tensor
of the same value that stands for it in the autograd graph. Gradients pass straight through the
rounding between the two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from revformer.errors import ConfigError


@dataclass(frozen=True)
class Grid:
    """How a stream stores numbers: as multiples of 1/scale, or as floats when not exact."""

    fraction_bits: int
    exact: bool
    carrier_dtype: torch.dtype

    @classmethod
    def for_dtype(cls, dtype: torch.dtype, fraction_bits: int, exact: bool) -> "Grid":
        if not dtype.is_floating_point:
            raise TypeError(f"Streams hold floats, but the input is {dtype}; embed it first.")
        return cls(fraction_bits, exact, torch.promote_types(dtype, torch.float32))

    @property
    def _wide(self) -> bool:
        return self.carrier_dtype == torch.float64

    @property
    def scale(self) -> float:
        """int64 spends its 32 further bits on precision, so the range is that of int32."""
        return 2.0 ** (self.fraction_bits + 32 * self._wide)

    @property
    def limit(self) -> float:
        """The largest magnitude allowed, less a margin for the rounding of the range test."""
        return 2.0 ** (31 - self.fraction_bits) * (1 - 2.0**-22)

    def encode(self, x: Tensor, onto: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the bits of `x`, and the largest magnitude in `x` or in `onto + x`.

        Casting inf or too large a value gives a finite, wrong integer. The magnitude is taken
        before the cast and stays on the device, for the caller to judge later.
        """
        x = x.detach()
        if not self.exact:
            return x.to(self.carrier_dtype, copy=True), None
        scaled = self._scaled(x)
        bits = scaled.to(torch.int64 if self._wide else torch.int32)
        if bits.numel() == 0 or (onto is not None and onto.numel() == 0):
            return bits, None
        extremes = [scaled.amax(), scaled.amin()]
        if onto is not None:
            total = onto.to(self.carrier_dtype).add_(scaled)
            extremes += [total.amax(), total.amin()]
        return bits, torch.stack(extremes).abs().amax() / self.scale

    def round(self, x: Tensor) -> Tensor:
        """The bits of a value whose range has been checked before."""
        if not self.exact:
            return x.detach().to(self.carrier_dtype)
        return self._scaled(x.detach()).to(torch.int64 if self._wide else torch.int32)

    def decode(self, bits: Tensor) -> Tensor:
        if not self.exact:
            return bits.clone()
        return bits.to(self.carrier_dtype).mul_(1 / self.scale)

    def read(self, carrier: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor with the value of `bits`, whose gradient goes to `carrier`."""
        return _Read.apply(carrier, bits, self, dtype)

    def join(
        self, carrier: Tensor, update: Tensor, bits: Tensor, sign: int, hook: Callable[[], None]
    ) -> Tensor:
        """The carrier of `carrier + sign * update`, a sum that `bits` already holds.

        `hook` runs when the backward pass arrives, before it enters the graph of `update`.
        """
        return _Join.apply(carrier, update, bits, self, sign, hook)

    def _scaled(self, x: Tensor) -> Tensor:
        return (x.to(self.carrier_dtype) * self.scale).round_()


def check_fraction_bits(fraction_bits: int) -> None:
    if not 0 <= fraction_bits <= 30:
        raise ConfigError(f"fraction_bits={fraction_bits} is out of range; use 0 to 30.")


def checksum(bits: Tensor) -> Tensor:
    """A sum weighted by position. Integers wrap, so the order of addition cannot change it."""
    rows = torch.atleast_1d(bits)
    columns = _weights(rows.shape[-1], rows.device)
    sums = (rows * columns).sum(-1, dtype=bits.dtype).flatten()
    return (sums * _weights(len(sums), rows.device).flip(0)).sum(dtype=bits.dtype)


@lru_cache(maxsize=16)
def _weights(count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(1, count + 1, dtype=torch.int32, device=device) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 15)) * 0x297A2D39 | 1


# Autograd itself casts each gradient to its input's dtype and sums it over broadcast dimensions.


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, bits: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
        return grid.decode(bits).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        carrier: Tensor,
        update: Tensor,
        bits: Tensor,
        grid: Grid,
        sign: int,
        hook: Callable[[], None],
    ) -> Tensor:
        ctx.sign, ctx.hook = sign, hook
        return grid.decode(bits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.hook()
        return grad, grad if ctx.sign > 0 else -grad, None, None, None, None
