"""Coupling layers: half of a tensor's channels transforms the other half, and then the reverse."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputError
from revformer.reversible.grid import Grid, check_fraction_bits
from revformer.reversible.guards import Watch
from revformer.reversible.invertible import SelfInverting, call_invertibly
from revformer.reversible.sources.inverse import HeldOutput, Probe
from revformer.reversible.sources.streams import Step, Tape
from revformer.reversible.widening import FixedPoint
from revformer.torch_private import graph_is_retained, is_traced, never_compiled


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
    """`y1 = x1 + f(x2)` and `y2 = x2 + g(y1)` on the two halves of dimension `dim`.

    It runs on fixed-point streams, so its gradients equal those with stored activations bit for
    bit. `g` is a copy of `f` by default. Keyword arguments go to both.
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
        if is_traced():  # in floats, as a stack does
            halves = self._halves(x)
            for target, sublayer in [(0, self.f), (1, self.g)][::sign]:
                update = sublayer(halves[1 - target].clone(), **kwargs)
                halves[target] = halves[target] + sign * update
            return torch.cat(halves, self.dim)
        grid = Grid.for_dtype(x.dtype, self.fraction_bits, exact=True)
        tape = _CouplingTape(grid, settings.memory, self.dim, settings.tolerance, self._watch)
        proxies = tape.begin(x, self._halves(x))
        for letter, target, sublayer in [("f", 0, self.f), ("g", 1, self.g)][::sign]:
            name = f"sublayer {letter} of an AdditiveCoupling ({type(sublayer).__name__})"
            proxies[target] = tape.apply(
                Step(name, sublayer, target, sign, x.dtype), proxies, kwargs
            )
        return tape.end(x, proxies)


class AffineCoupling(_Coupling):
    """`y1 = x1 * exp(s) + t` with `(s, t) = f(x2)`, and likewise `y2` from `g(y1)`.

    `f` and `g` return the pair, or one tensor with `s` and then `t` along `dim`. The inverse is
    in floats, so rounding grows along a chain; `max_log_scale` bounds `s` softly, which slows that.

    Given a running log-determinant of shape [batch], as in `y, log_det = coupling(x, log_det)`,
    each direction adds that of its own Jacobian.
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


class _CouplingTape(Tape):
    """A tape whose final streams are a link in a chain. Exact neighbours pass integers."""

    def __init__(
        self, grid: Grid, memory: str, dim: int, tolerance: float | None, watch: Watch | None
    ) -> None:
        super().__init__(grid, memory, watch=watch)
        self._dim, self._tolerance = dim, tolerance
        self.outputs: list[HeldOutput] = []
        self._source: weakref.ref[HeldOutput] | None = None
        self._is_pulled = False
        self._is_exact = True  # until a float inverse has rebuilt the output

    def begin(self, x: Tensor, halves: list[Tensor]) -> list[Tensor]:
        self._dtype, self._held = x.dtype, HeldOutput.claim(x)
        if self._held and self._held.grid not in (None, self.grid):
            self._held = None
        if self._held and self._held.grid:
            return self.start(halves, self._split(self._held.take(keep=True)))
        return self.start(halves)

    def end(self, x: Tensor, proxies: list[Tensor]) -> Tensor:
        output = HeldOutput(torch.cat(self.streams, self._dim), self.grid)
        y = torch.cat(self.finish(proxies), self._dim).to(self._dtype)
        if not self.is_poisoned:  # its integers mean nothing, so the next call must not take them
            output.tag(y)
        if self.memory == "reversible":
            self.outputs, self._probe = [output], Probe([x], [y])
            self._source = self._held.release(self) if self._held else None
        self.streams, self._held = [], None
        return y

    def rebuild_inputs(self) -> None:
        self._is_pulled = True
        try:
            self._empty_slots()
            self._refill(0)
            self._empty_slots()
        finally:
            self._is_pulled = False

    def _can_restart(self) -> bool:
        return self.outputs[0].is_available

    def _final_streams(self) -> list[Tensor]:
        value = self.outputs[0].take(keep=self._is_pulled or graph_is_retained())
        if value.is_floating_point():
            self._is_exact = self._verify = False
            value = self.grid.round(value)
        return self._split(value)

    def _on_rewound(self) -> None:
        held = self._source() if self._source else None
        if held is not None or not self._is_exact:
            value = torch.cat(self.streams, self._dim)
            if not (held and held.grid and self._is_exact):
                value = self.grid.decode(value, self._dtype)
            if not self._is_exact:
                self._probe.check(
                    "An AdditiveCoupling before a float module",
                    [value],
                    self._tolerance,
                    self._watch,
                )
            if held:
                held.give_back(value, can_repeat=self._is_pulled or graph_is_retained())
        self.streams = []

    def _split(self, bits: Tensor) -> list[Tensor]:
        return [half.clone() for half in bits.chunk(2, self._dim)]
