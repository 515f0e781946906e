"""Coupling layers: half of a tensor's channels transforms the other half, and then the reverse."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputError
from revformer.reversible.grid import check_fraction_bits
from revformer.reversible.invertible import SelfInverting, call_invertibly
from revformer.reversible.replay.saved import effective_memory
from revformer.reversible.sources.inverse import ALLOWANCE, InverseChain
from revformer.reversible.sources.streams import Step, Streams
from revformer.reversible.widening import FixedPoint
from revformer.torch_private import is_traced, never_compiled, version


class _Coupling(SelfInverting):
    def __init__(self, f: nn.Module, g: nn.Module | None, dim: int, memory: str) -> None:
        super().__init__()
        self.f, self.g = f, copy.deepcopy(f) if g is None else g
        self.dim, self.memory = dim, memory

    def _halves(self, x: Tensor) -> list[Tensor]:
        if x.shape[self.dim] < 2:
            raise InputError(
                f"A coupling splits dimension {self.dim}, but the input has shape "
                f"{tuple(x.shape)}; give that dimension a size of 2 or more, or choose another dim."
            )
        return list(x.chunk(2, self.dim))


class AdditiveCoupling(_Coupling, FixedPoint):
    """An invertible layer: `y1 = x1 + f(x2)` and `y2 = x2 + g(y1)` on the two halves of a tensor.

    The output has the input's shape. Gradients equal those with stored activations, bit for bit.
    Keyword arguments of a call go to both `f` and `g`.

    Args:
        f: Maps one half to the shape of the other.
        g: The same; a copy of `f` by default.
        dim: The dimension that is split.
        memory: "reversible", "checkpoint" or "store", as in `ReversibleSequence`.
        fraction_bits: As in `ReversibleSequence`.

    Examples:
        >>> coupling = revformer.AdditiveCoupling(nn.Conv2d(4, 4, 3, padding=1))
        >>> x = torch.randn(2, 8, 16, 16)
        >>> torch.allclose(coupling.inverse(coupling(x)), x, atol=1e-4)
        True
    """

    def __init__(
        self,
        f: nn.Module,
        g: nn.Module | None = None,
        dim: int = 1,
        *,
        memory: str = "reversible",
        fraction_bits: int = 18,
    ) -> None:
        super().__init__(f, g, dim, memory)
        check_fraction_bits(fraction_bits)
        self.fraction_bits = fraction_bits

    def forward(self, x: Tensor, *, _settings: Any = None, **kwargs: Any) -> Tensor:
        return self._run(x, 1, _settings or self, kwargs)

    def inverse(self, y: Tensor, *, _settings: Any = None, **kwargs: Any) -> Tensor:
        return self._run(y, -1, _settings or self, kwargs)

    @never_compiled
    def _run(self, x: Tensor, sign: int, settings: Any, kwargs: dict[str, Any]) -> Tensor:
        if is_traced():  # plain float equations, as in a traced stack
            halves = self._halves(x)
            for target, sublayer in [(0, self.f), (1, self.g)][::sign]:
                update = sublayer(halves[1 - target].clone(), **kwargs)
                halves[target] = halves[target] + sign * update
            return torch.cat(halves, self.dim)
        if not InverseChain.ending_in([x], ALLOWANCE):
            return self._on_streams(sign, settings.memory, True, x, **kwargs)
        # After a module that inverts in floats, join its chain and invert in floats too.
        run, undo = (partial(self._on_streams, way, "store", False) for way in (sign, -sign))
        return call_invertibly(self, run, undo, [x], kwargs, settings)

    def _on_streams(
        self, sign: int, memory: str, may_go_on: bool, x: Tensor, /, **kwargs: Any
    ) -> Tensor:
        """If `x` is another coupling's unchanged output, continue on that coupling's integer
        streams.
        """
        halves, kind = self._halves(x), (effective_memory(memory), self.dim, self.fraction_bits)
        notes: Any = x.grad_fn.metadata if x.grad_fn else {}
        tape, bits, made_by = notes.pop("revformer", (None, None, None))
        if made_by != (kind, version(x)) or tape.has_rewound:
            tape, bits = (
                Streams(self._grid_for(halves, x.dtype, True), memory, deferred=self._deferred),
                None,
            )
        proxies = tape.start(halves, bits)
        for letter, target, sublayer in [("f", 0, self.f), ("g", 1, self.g)][::sign]:
            name = f"sublayer {letter} of an AdditiveCoupling ({type(sublayer).__name__})"
            proxies[target] = tape.apply(
                Step(name, sublayer, target, sign, x.dtype), proxies, kwargs
            )
        bits = tape.bits
        y = torch.cat(tape.finish(proxies), self.dim).to(x.dtype)
        if (
            may_go_on and y.grad_fn and not tape.has_nonfinite
        ):  # after NaN, the integers are meaningless
            notes = y.grad_fn.metadata
            notes["revformer"] = tape, bits, (kind, version(y))
        return y


class AffineCoupling(_Coupling):
    """An invertible layer for flows, which scales and shifts each half of a tensor by the other.

    It computes `y1 = x1 * exp(s) + t` with `(s, t) = f(x2)`, and likewise `y2` from `g(y1)`. The
    output has the input's shape. Given a running log-determinant of shape `[batch]`, each direction
    also returns it, with that of its own Jacobian added.

    Args:
        f: Returns the pair `(s, t)`, or one tensor with `s` and then `t` along `dim`.
        g: The same; a copy of `f` by default.
        dim: The dimension that is split.
        memory: "reversible", "checkpoint" or "store", as in `Invertible`.
        max_log_scale: A soft bound on `s`.

    Examples:
        >>> coupling = revformer.AffineCoupling(nn.Linear(4, 8))
        >>> y, log_det = coupling(torch.randn(3, 8), torch.zeros(3))
    """

    def __init__(
        self,
        f: nn.Module,
        g: nn.Module | None = None,
        dim: int = 1,
        *,
        memory: str = "reversible",
        max_log_scale: float | None = None,
    ) -> None:
        super().__init__(f, g, dim, memory)
        self.max_log_scale = max_log_scale

    def forward(self, x: Tensor, log_det: Tensor | None = None, **kwargs: Any) -> Any:
        return self._run(self._scale, self._unscale, x, log_det, kwargs)

    def inverse(self, y: Tensor, log_det: Tensor | None = None, **kwargs: Any) -> Any:
        return self._run(self._unscale, self._scale, y, log_det, kwargs)

    @never_compiled
    def _run(self, run: Any, undo: Any, x: Tensor, log_det: Tensor | None, kwargs: dict) -> Any:
        settings = kwargs.pop("_settings", self)
        inputs = (
            [x]
            if log_det is None
            else [x, torch.as_tensor(log_det, device=x.device).expand(len(x))]
        )
        return call_invertibly(self, run, undo, inputs, kwargs, settings)

    def _scale(self, x: Tensor, log_det: Tensor | None = None, **kwargs: Any) -> Any:
        x1, x2 = self._halves(x)
        s1, t1 = self._coefficients(self.f, x2, x1, kwargs)
        y1 = x1 * s1.exp() + t1
        s2, t2 = self._coefficients(self.g, y1, x2, kwargs)
        y = torch.cat([y1, x2 * s2.exp() + t2], self.dim)
        return y if log_det is None else (y, log_det + _per_example(s1) + _per_example(s2))

    def _unscale(self, y: Tensor, log_det: Tensor | None = None, **kwargs: Any) -> Any:
        y1, y2 = self._halves(y)
        s2, t2 = self._coefficients(self.g, y1, y2, kwargs)
        x2 = (y2 - t2) / s2.exp()
        s1, t1 = self._coefficients(self.f, x2, y1, kwargs)
        x = torch.cat([(y1 - t1) / s1.exp(), x2], self.dim)
        return x if log_det is None else (x, log_det - _per_example(s2) - _per_example(s1))

    def _coefficients(
        self, module: nn.Module, source: Tensor, target: Tensor, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        out = module(source.clone(), **kwargs)  # its own copy, which it may change in place
        if isinstance(out, Tensor):
            if out.shape[self.dim] != 2 * target.shape[self.dim]:
                raise InputError(
                    f"{type(module).__name__} returned shape {tuple(out.shape)} for a half of "
                    f"{tuple(target.shape)}; return twice that along dim {self.dim}, or a pair."
                )
            out = out.chunk(2, self.dim)
        s, t = (part.to(target.dtype) for part in out)
        if self.max_log_scale is not None:
            s = self.max_log_scale * torch.tanh(s / self.max_log_scale)
        return s.expand_as(target), t


def _per_example(s: Tensor) -> Tensor:
    return s.reshape(len(s), -1).sum(1, dtype=torch.promote_types(s.dtype, torch.float32))
