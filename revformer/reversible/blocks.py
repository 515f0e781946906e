"""Reversible blocks, and stacks of them whose memory does not grow with depth."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from revformer.errors import (
    InputError,
    InputTypeError,
    ReplayError,
    require_at_least,
    require_probability,
)
from revformer.reversible.budget import parse_budget
from revformer.reversible.grid import check_fraction_bits
from revformer.reversible.guards import MemoryMode, check
from revformer.reversible.replay.recording import is_replaying
from revformer.reversible.sources.streams import Step, Streams
from revformer.reversible.widening import FixedPoint
from revformer.torch_private import (
    has_forward_hooks,
    is_traced,
    never_compiled,
    tensors_in,
    version,
)

Kwargs = Mapping[str, Any]
PerBlock = Kwargs | Sequence[Kwargs | None] | None
Pair = tuple[Tensor, Tensor]
Chunks = int | Callable[[Tensor], int]

STACK_MEMORY_MODES = (*MemoryMode.memory_modes, "auto")


class ReversibleBlock(nn.Module):
    """Two sublayers that update two streams in turn, so that the inputs follow from the outputs.

    The forward pass computes `y1 = x1 + f(x2)` and `y2 = x2 + g(y1)`. The backward pass gets the
    inputs back as `x2 = y2 - g(y1)` and `x1 = y1 - f(x2)`. The streams may have any shape, usually
    `[batch, length, dim]`. Put several blocks into a `ReversibleSequence`.

    Args:
        f: A module that returns one tensor, which broadcasts to the stream that it is added to.
        g: Another such module.
        f_chunks: Run `f` on this many chunks of dimension -2, with only one chunk's activations in
            memory. `f` must treat each position independently. A function is asked for the number
            at each call, and gets a tensor with the input's shape and device but not its values.
        g_chunks: The same for `g`.

    Examples:
        >>> block = revformer.ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8))
        >>> y1, y2 = block(torch.randn(2, 5, 8), torch.randn(2, 5, 8))
    """

    def __init__(
        self, f: nn.Module, g: nn.Module, *, f_chunks: Chunks = 1, g_chunks: Chunks = 1
    ) -> None:
        super().__init__()
        for name, sublayer in ("f", f), ("g", g):
            if not isinstance(sublayer, nn.Module):
                raise InputTypeError(
                    f"{name} is a {type(sublayer).__name__}; wrap it in an nn.Module."
                )
        for name, chunks in ("f_chunks", f_chunks), ("g_chunks", g_chunks):
            require_at_least(1, **{name: None if callable(chunks) else chunks})
        self.f, self.g = f, g
        self.f_chunks, self.g_chunks = f_chunks, g_chunks

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        f_kwargs: Kwargs | None = None,
        g_kwargs: Kwargs | None = None,
        *,
        _pass: Any = None,
    ) -> Pair:
        """Return `(y1, y2)`. Called alone, a block acts as a stack of one."""
        if is_traced():
            return self._in_floats(x1, x2, f_kwargs, g_kwargs, _pass)
        return self._on_tape(x1, x2, f_kwargs, g_kwargs, _pass)

    def _in_floats(
        self, x1: Tensor, x2: Tensor, f_kwargs: Kwargs | None, g_kwargs: Kwargs | None, sign: Any
    ) -> Pair:
        """The plain float equations, for export and tracing, which take no custom operators."""
        if sign == -1:
            x2 = x2 - self.g(x1, **g_kwargs or {})
            return x1 - self.f(x2, **f_kwargs or {}), x2
        x1 = x1 + self.f(x2, **f_kwargs or {})
        return x1, x2 + self.g(x1, **g_kwargs or {})

    @never_compiled
    def _on_tape(
        self,
        x1: Tensor,
        x2: Tensor,
        f_kwargs: Kwargs | None,
        g_kwargs: Kwargs | None,
        _pass: "_Pass | None",
    ) -> Pair:
        shared = _pass or _Pass((x1, x2), None)
        proxies = [x1, x2] if _pass else list(shared.proxies)
        dtype = shared.receive(proxies)
        if shared.skip:
            given = tensors_in((f_kwargs, g_kwargs))
            proxies[0] = _ZeroGradients.apply(proxies[0], *self.parameters(), *given)
        else:
            halves = [
                ("f", 0, self.f, f_kwargs, self.f_chunks),
                ("g", 1, self.g, g_kwargs, self.g_chunks),
            ]
            for letter, target, sublayer, kwargs, chunks in halves[:: shared.sign]:
                name = f"sublayer {letter} of block {shared.index} ({type(sublayer).__name__})"
                step = Step(name, sublayer, target, shared.sign, dtype)
                count = chunks(proxies[1 - target]) if callable(chunks) else chunks
                proxies[target] = shared.tape.apply(step, proxies, kwargs or {}, count)
        proxies = shared.hand_out(proxies)
        y1, y2 = proxies if _pass else (y.to(dtype) for y in shared.finish(proxies))
        return y1, y2


class ReversibleSequence(MemoryMode, FixedPoint):
    """A stack of reversible blocks, whose memory does not grow with their number.

    It maps a tensor, or a pair of them, to the same shape. The backward pass rebuilds the
    activations, and gives the gradients that stored ones would give, bit for bit.

    Args:
        blocks: The blocks in order. One that appears more than once has tied weights.
        memory: "reversible" keeps only the final streams, "checkpoint" each sublayer's input, and
            "store" all activations. "auto" stores as many sublayers as fit the budget, and
            recomputes the rest. The choice changes time and memory, never a result.
        fraction_bits: Streams hold multiples of `2**-fraction_bits`, of magnitude below `2**(31 -
            fraction_bits)`.
        exact: False gives float streams, of unlimited range, whose reversal is approximate.
        layer_dropout: The chance of skipping each block in training. A skipped block's parameters
            get zero gradients, so that distributed ranks stay in step.
        memory_budget: The memory for activations under "auto", in bytes or as in "2GiB". By
            default, half of the memory that is free at the call.

    Examples:
        >>> blocks = [revformer.ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)]
        >>> stack = revformer.ReversibleSequence(blocks)
        >>> stack(torch.randn(2, 5, 8)).sum().backward()
    """

    memory_modes = STACK_MEMORY_MODES
    _skips: tuple[bool, ...] | None = None  # fixed while several calls must skip the same blocks

    def __init__(
        self,
        blocks: Iterable[ReversibleBlock],
        memory: str = "reversible",
        fraction_bits: int = 18,
        *,
        exact: bool = True,
        layer_dropout: float = 0.0,
        memory_budget: int | str | None = None,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        for index, block in enumerate(self.blocks):
            if not any(isinstance(module, ReversibleBlock) for module in block.modules()):
                raise InputTypeError(
                    f"Block {index} is a {type(block).__name__}; pass ReversibleBlock(f, g)."
                )
        check_fraction_bits(fraction_bits)
        require_probability(layer_dropout=layer_dropout)
        self.memory, self.memory_budget = memory, memory_budget
        self.fraction_bits, self.exact, self.layer_dropout = fraction_bits, exact, layer_dropout

    @property
    def memory_budget(self) -> int | str | None:
        return self._memory_budget

    @memory_budget.setter
    def memory_budget(self, budget: int | str | None) -> None:
        self._budget_bytes, self._memory_budget = parse_budget(budget), budget

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.blocks)

    def __getitem__(self, index: int) -> nn.Module:
        return self.blocks[index]

    def extra_repr(self) -> str:
        return f"memory={self.memory!r}, fraction_bits={self.fraction_bits}, exact={self.exact}"

    @overload
    def forward(self, x: Tensor, f_kwargs: PerBlock = ..., g_kwargs: PerBlock = ...) -> Tensor: ...
    @overload
    def forward(self, x: Pair, f_kwargs: PerBlock = ..., g_kwargs: PerBlock = ...) -> Pair: ...
    def forward(
        self, x: Tensor | Pair, f_kwargs: PerBlock = None, g_kwargs: PerBlock = None
    ) -> Tensor | Pair:
        """Map two streams to two, or one tensor to the mean of the streams that start as it.

        `f_kwargs` and `g_kwargs` are a dict for all blocks, or a list with one for each block.
        """
        if isinstance(x, Tensor):
            y1, y2 = self._run((x, x), f_kwargs, g_kwargs, sign=1)
            return ((y1 + y2) * 0.5).to(x.dtype)
        y1, y2 = self._run(x, f_kwargs, g_kwargs, sign=1)
        return y1.to(x[0].dtype), y2.to(x[1].dtype)

    def inverse(self, y: Pair, f_kwargs: PerBlock = None, g_kwargs: PerBlock = None) -> Pair:
        """Undo `forward` on two streams. Differentiable, and in as little memory."""
        x1, x2 = self._run(y, f_kwargs, g_kwargs, sign=-1)
        return x1.to(y[0].dtype), x2.to(y[1].dtype)

    def _draw_skips(self) -> tuple[bool, ...]:
        if not (self.training and self.layer_dropout):
            return (False,) * len(self.blocks)
        return self._skips or (
            *(torch.rand(len(self.blocks), device="cpu") < self.layer_dropout).tolist(),
        )

    def _run(self, pair: Pair, f_kwargs: PerBlock, g_kwargs: PerBlock, sign: int) -> list[Tensor]:
        depth = len(self.blocks)
        f_list = _per_block("f_kwargs", f_kwargs, depth)
        g_list = _per_block("g_kwargs", g_kwargs, depth)
        skips = self._draw_skips()
        if not is_traced():
            return self._on_tape(pair, f_list, g_list, skips, sign)
        for index in range(depth)[::sign]:
            if not skips[index]:
                pair = self.blocks[index](*pair, f_list[index], g_list[index], _pass=sign)
        return list(pair)

    @never_compiled
    def _on_tape(
        self, pair: Pair, f_list: Sequence, g_list: Sequence, skips: Sequence[bool], sign: int
    ) -> list[Tensor]:
        shared = _Pass(pair, self, sign)
        proxies = shared.proxies
        for index in range(len(skips))[::sign]:
            shared.index, shared.skip = index, skips[index]
            # Through `__call__`, so that FSDP and other hooks on the block run.
            proxies = self.blocks[index](*proxies, f_list[index], g_list[index], _pass=shared)
            if is_replaying() and hasattr(block := self.blocks[index], "reshard"):
                block.reshard()  # type: ignore[operator] # FSDP would leave every block gathered
        return shared.finish(proxies)


class _Pass:
    """The state that the blocks share during one forward call of a stack."""

    def __init__(self, pair: Pair, stack: ReversibleSequence | None, sign: int = 1) -> None:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(isinstance(x, Tensor) for x in pair)):
            raise InputTypeError(
                f"Expected two streams, as in (x1, x2); got a {type(pair).__name__}."
            )
        self._dtype = torch.promote_types(pair[0].dtype, pair[1].dtype)
        stack = ReversibleSequence([]) if stack is None else stack
        grid = stack._grid_for(pair, self._dtype, stack.exact)
        self._deferred = stack._deferred
        self.tape = Streams(grid, stack.memory, stack._budget_bytes, self._deferred)
        # Decode the streams to float between blocks only for hooks and wrappers.
        self._has_observers = any(
            type(block) is not ReversibleBlock or has_forward_hooks(block) for block in stack
        )
        self.sign, self.index, self.skip = sign, 0, False
        self._casts: list[tuple[int, Tensor]] = []  # each block's index, and if it only cast
        self.hand_out(self.tape.start(pair))

    def hand_out(self, proxies: list[Tensor]) -> list[Tensor]:
        self.proxies = self.tape.values(proxies) if self._has_observers else list(proxies)
        self._versions = [version(proxy) for proxy in self.proxies]
        return self.proxies

    def receive(self, proxies: Sequence[Tensor]) -> torch.dtype:
        """Take the proxies back after the hooks between blocks have run; return the sublayers'
        dtype.

        The values are held by the tape, so a hook's change to a proxy would be silently lost. Only
        a cast is allowed, since that is how FSDP's mixed precision chooses a block's dtype.
        """
        sent, self.proxies, dtype = self.proxies, [], self._dtype
        if not sent:
            raise ReplayError(
                "A block was run again outside of its stack, as torch.utils.checkpoint does. "
                'Remove that wrapper; the stack has memory="checkpoint".'
            )
        for got, expected, count in zip(proxies, sent, self._versions, strict=True):
            if version(expected) != count or got.shape != expected.shape:
                raise _changed_by_hook(self.index)
            if got.dtype != expected.dtype:
                dtype, cast = got.dtype, expected.detach().to(got.dtype)
                self._casts.append((self.index, got.detach().isclose(cast, 0, 0, True).all()))
            elif got is not expected and not got.is_set_to(expected):
                raise _changed_by_hook(self.index)
        return dtype

    def finish(self, proxies: Sequence[Tensor]) -> list[Tensor]:
        self.receive(proxies)
        if self._casts:  # all at once, to sync with the GPU once
            indices, kept = zip(*self._casts, strict=True)
            check(
                ~torch.stack(kept),
                lambda flags: _changed_by_hook(indices[flags.index(True)]),
                self._deferred,
            )
        return self.tape.finish(proxies)


def _changed_by_hook(index: int) -> ReplayError:
    return ReplayError(
        f"A hook changed the streams next to block {index}, which could not be undone. Put the "
        "hook on a sublayer, or split the stack in two."
    )


class _ZeroGradients(torch.autograd.Function):
    """The identity, which also gives `parameters` a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = [p.detach() for p in parameters]
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.parameters, ctx.needs_input_grad[1:], strict=True)
        return grad, *(torch.zeros_like(p) if is_needed else None for p, is_needed in pairs)


def _per_block(name: str, kwargs: PerBlock, depth: int) -> Sequence[Kwargs | None]:
    if kwargs is None or isinstance(kwargs, Mapping):
        return [kwargs] * depth
    if len(kwargs) != depth:
        raise InputError(
            f"{name} has {len(kwargs)} entries for {depth} blocks; pass one dict for all blocks, "
            "or a list with one for each."
        )
    return kwargs
