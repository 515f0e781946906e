"""Logits that are not computed until their loss is, and then a tile at a time.

A model's own code still runs. What it does between its head and its cross-entropy, such as scaling,
capping or shifting, is noted, and done to each tile. Anything else that it asks of the logits
makes them whole first, so no architecture can get another function.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.errors import UnsupportedError
from revformer.hf.lazy import lazy_logits
from revformer.hf.rows import may_split, on_rows
from revformer.kernels.head import Change
from revformer.kernels.layout import result_dtype
from revformer.kernels.linear import is_bare
from revformer.models.head import IGNORED, tiled_losses
from revformer.reversible.chunking import count_chunks
from revformer.reversible.forwards import Forward, forwards_of
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.undo import defer
from revformer.reversible.sources.chunks import in_chunks
from revformer.torch_private import tree_map

# In multiples of the hidden states. The two that exist at once weigh about as much as a layer.
_CHUNK_SIZE = 3
_GROUPS = 4
_ARITHMETIC = "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "div", "neg"
_CASTS = {"float", "to", "contiguous"}
_POINTWISE = {*_ARITHMETIC, *_CASTS, "tanh", "sigmoid"}
_POINTWISE |= {f"__{name}__" for name in _ARITHMETIC}


class _Step(NamedTuple):
    """One thing that a model does to each row of its logits."""

    change: Change
    is_cast: bool = False
    is_by_token: bool = False  # such as a bias: it cannot be done to a tile


def defer_logits(
    head: nn.Module, deferred: DeferredChecks | None, even_if_small: bool = False
) -> None:
    """Until `undoing` ends, `head` returns `Logits` in place of a tensor that would be large."""
    defer(_remove_deferring, head)
    forward = _DeferringHead(head)
    forward._deferred, forward.even_if_small = deferred, even_if_small


def _remove_deferring(head: nn.Module) -> None:
    for forward in forwards_of(head):
        if isinstance(forward, _DeferringHead):
            forward.remove()


class _DeferringHead(Forward):
    even_if_small: bool

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        width = getattr(self.module, "out_features", 0)
        if not (isinstance(x, Tensor) and x.dim() > 1):
            return self.inner(*args, **kwargs)
        if not (self.even_if_small or count_chunks(x, width, _CHUNK_SIZE) > 1):
            return self.inner(x)
        family = _Family(self, partial(on_rows, self.inner, dims=x.dim()))
        if family.is_bare:  # even for one row, autocast would copy all its weights
            row = x.new_zeros(1, width, dtype=result_dtype(x))
        elif may_split(self.module, self.inner, x):
            row = family.on_rows(x.detach().flatten(0, -2)[:1]).detach()
        else:
            return self.inner(x)
        return Logits(family, x, (), row, partial(self.inner, x))


class _Family:
    """All `Logits` that derive from one call of a head.

    They become whole together, each from its parent. So views stay views, and a change in place
    reaches just those that it would have reached.
    """

    def __init__(self, head: Forward, on_rows: Change) -> None:
        self.head, self.on_rows, self.has_gradients = head, on_rows, torch.is_grad_enabled()
        self.is_bare = is_bare(head.module, with_forward=False) and head.is_innermost
        self.members: list[weakref.ref[Logits]] = []
        self.is_scored = self.is_whole = False

    def make_whole(self) -> None:
        if self.has_gradients and not torch.is_grad_enabled():
            raise UnsupportedError(
                "This model uses its logits where gradients are off, so rewind cannot defer "
                "them; call it without labels, and take the loss from its logits."
            )
        self.is_whole = True
        for reference in self.members:
            if (member := reference()) is not None:
                member._whole = member._make()


class Logits:
    """Stands for the head and then `steps`, applied to each row of `hidden`."""

    _whole: Tensor  # what `make` gives, once the family is whole

    def __init__(
        self,
        family: _Family,
        hidden: Tensor,
        steps: tuple[_Step, ...],
        row: Tensor,
        make: Callable[[], Tensor],
    ) -> None:
        self._family, self._hidden, self._steps, self._make = family, hidden, steps, make
        self._row = row  # for its size, dtype and device
        family.members.append(weakref.ref(self))
        self.shape = torch.Size([*hidden.shape[:-1], row.shape[-1]])
        self.dtype, self.device, self.ndim = row.dtype, row.device, hidden.dim()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def for_output(self) -> Tensor | None:
        """If they have served a loss without ever being whole, training gets none."""
        family = self._family
        if family.is_whole or not family.is_scored:
            return self.whole()
        if family.has_gradients:
            return None
        head: Any = family.head.module
        return lazy_logits(head, self._hidden, _chained(self._steps), self._row)

    def whole(self) -> Tensor:
        if not self._family.is_whole:
            self._family.make_whole()
        return self._whole

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_method = callable(getattr(Tensor, name, None))
        return partial(self._method, name) if is_method else getattr(self.whole(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, Logits) and not first._family.is_whole:
            if func is F.cross_entropy and (loss := first._loss(*args[1:], **kwargs)) is not None:
                return loss
            if func in (torch.tanh, torch.sigmoid):
                return first._method(func.__name__, *args[1:], **kwargs)
        args, kwargs = tree_map(_made_whole, (args, kwargs))
        return func(*args, **kwargs)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self._family.is_whole:
            change = operator.methodcaller(name, *args, **kwargs)
            if name in _POINTWISE and all(map(self._is_constant, (*args, *kwargs.values()))):
                tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                step = _Step(change, name in _CASTS, any(x.numel() > 1 for x in tensors))
                return self._derive(self._hidden, change, step)
            if not kwargs and (hidden := self._rearranged(name, args)) is not None:
                return self._derive(hidden, change)
        args, kwargs = tree_map(_made_whole, (args, kwargs))
        return getattr(self.whole(), name)(*args, **kwargs)

    def _derive(self, hidden: Tensor, of_whole: Change, *steps: _Step) -> "Logits":
        row, make = _chained(steps)(self._row), lambda: of_whole(self._whole)
        return Logits(self._family, hidden, self._steps + steps, row, make)

    def _is_constant(self, value: Any) -> bool:
        """The same for every row, and without a gradient."""
        if isinstance(value, Tensor):
            is_row = value.dim() <= 2 and value.shape[:-1].numel() == 1
            return is_row and not value.requires_grad
        return isinstance(value, int | float | str | torch.dtype | torch.device)

    def _rearranged(self, name: str, args: tuple) -> Tensor | None:
        """The hidden states after a method that only picks or regroups rows."""
        if name in ("view", "reshape"):
            sizes = args[0] if isinstance(args[0], tuple | list) else args
            if len(sizes) > 1 and sizes[-1] == self.shape[-1]:
                return self._hidden.reshape(*sizes[:-1], self._hidden.shape[-1])
        if name == "flatten" and len(args) == 2 and args[1] % self.ndim < self.ndim - 1:
            return self._hidden.flatten(*args)
        if name == "__getitem__" and isinstance(index := args[0], tuple):
            is_slices = all(part is ... or isinstance(part, slice) for part in index)
            if is_slices and (
                index[-1] == slice(None) or (... not in index and len(index) < self.ndim)
            ):
                return self._hidden[index]
        return None

    def _loss(self, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor | None:
        is_usual = self.ndim == 2 and target.shape == self.shape[:1] and len(target) > 0
        if not is_usual or any(
            options.get(k) is not None for k in ("weight", "size_average", "reduce")
        ):
            return None
        is_scored = target != options.get("ignore_index", IGNORED)
        can_tile = self._family.is_bare and self._hidden.device == target.device
        if can_tile and not (
            options.get("label_smoothing") or any(s.is_by_token for s in self._steps)
        ):
            total = self._in_tiles(target.masked_fill(~is_scored, IGNORED), reduction != "none")
        else:
            total = self._in_chunks(target, options | {"reduction": "none"})
            wide = torch.promote_types(total.dtype, torch.float32)
            total = total if reduction == "none" else total.sum(dtype=wide)
        self._family.is_scored = True
        total = total / is_scored.sum() if reduction == "mean" else total
        return total.to(F.cross_entropy(self._row, target.new_zeros(1)).dtype)

    def _in_tiles(self, target: Tensor, is_summed: bool) -> Tensor:
        head: Any = self._family.head.module
        steps = [step for step in self._steps if not step.is_cast]
        change = _chained(steps) if steps else None
        return tiled_losses(head, self._hidden, target, is_summed, may_sync=True, change=change)

    def _in_chunks(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        # Without `self`, whose graph the chunks must not hold.
        owner, head, change = self._family.head, self._family.on_rows, _chained(self._steps)

        def losses(rows: Tensor, targets: Tensor) -> Tensor:
            # The head needs many rows to be fast. What follows does not, and has temporaries.
            groups = zip(head(rows).chunk(_GROUPS), targets.chunk(_GROUPS), strict=True)
            return torch.cat([F.cross_entropy(change(z), part, **options) for z, part in groups])

        count = count_chunks(self._hidden, self.shape[-1], _CHUNK_SIZE)
        return in_chunks(owner.module, losses, [self._hidden, target], count, owner._deferred)


for _name in (
    *_ARITHMETIC, "getitem", "setitem", "len", "iter", "matmul", "pow", "rtruediv", "abs",
    "lt", "le", "gt", "ge", "eq", "ne",
):  # fmt: skip
    setattr(Logits, f"__{_name}__", partialmethod(Logits._method, f"__{_name}__"))


def _chained(steps: Sequence[_Step]) -> Change:
    return lambda rows: reduce(lambda x, step: step.change(x), steps, rows)


def _made_whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Logits) else value
