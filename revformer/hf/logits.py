"""Logits that are not computed until their loss is, and then a chunk at a time.

A model's own code still runs. What it does between its head and its cross-entropy, such as scaling,
capping or shifting, is noted, and done to each chunk. Anything else that it asks of the logits
makes them whole first, so no architecture can get another function.
"""

import operator
import weakref
from collections.abc import Callable, Iterable
from functools import partial, partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.errors import UnsupportedError
from revformer.hf.rows import may_split, on_rows
from revformer.reversible.chunking import count_chunks
from revformer.reversible.forwards import Forward, forwards_of
from revformer.reversible.guards import Watch
from revformer.reversible.replay.undo import defer
from revformer.reversible.sources.chunks import FrozenLosses, in_chunks
from revformer.torch_private import tree_map

# In multiples of the hidden states. The two that exist at once weigh about as much as a layer.
_CHUNK_SIZE = 3
_GROUPS = 4
_ARITHMETIC = "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "div", "neg"
_POINTWISE = {*_ARITHMETIC, "tanh", "sigmoid", "float", "to", "contiguous"}
_POINTWISE |= {f"__{name}__" for name in _ARITHMETIC}

Change = Callable[[Tensor], Tensor]


def defer_logits(head: nn.Module, watch: Watch | None) -> None:
    """Until `undoing` ends, `head` returns `Logits` in place of a tensor that would be large."""
    defer(_remove_deferring, head)
    _DeferringHead(head)._watch = watch


def _remove_deferring(head: nn.Module) -> None:
    for forward in forwards_of(head):
        if isinstance(forward, _DeferringHead):
            forward.remove()


class _DeferringHead(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        width = getattr(self.module, "out_features", 0)
        is_large = isinstance(x, Tensor) and x.dim() > 1 and count_chunks(x, width, _CHUNK_SIZE) > 1
        if not (is_large and may_split(self.module, self.inner, args[0])):
            return self.inner(*args, **kwargs)
        change = partial(on_rows, self.inner, dims=args[0].dim())
        row = change(args[0].detach().flatten(0, -2)[:1])
        family = _Family(self, is_frozen=not row.requires_grad)
        return Logits(family, args[0], (change,), row.detach(), partial(self.inner, args[0]))


class _Family:
    """All `Logits` that derive from one call of a head.

    They become whole together, each from its parent. So views stay views, and a change in place
    reaches just those that it would have reached.
    """

    def __init__(self, head: Forward, is_frozen: bool) -> None:
        self.head, self.is_frozen, self.has_gradients = head, is_frozen, torch.is_grad_enabled()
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
    """Stands for `changes`, applied in turn to each row of `hidden`."""

    _whole: Tensor  # what `make` gives, once the family is whole

    def __init__(
        self,
        family: _Family,
        hidden: Tensor,
        changes: tuple[Change, ...],
        row: Tensor,
        make: Callable[[], Tensor],
    ) -> None:
        self._family, self._hidden, self._changes, self._make = family, hidden, changes, make
        self._row = row  # one real row, for its size, dtype and device
        family.members.append(weakref.ref(self))
        self.shape = torch.Size([*hidden.shape[:-1], row.shape[-1]])
        self.dtype, self.device, self.ndim = row.dtype, row.device, hidden.dim()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def for_output(self) -> Tensor | None:
        """Nothing, if they have served a loss without ever being whole."""
        return None if self._family.is_scored and not self._family.is_whole else self.whole()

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
                return self._derive(self._hidden, change, change)
            if not kwargs and (hidden := self._rearranged(name, args)) is not None:
                return self._derive(hidden, change)
        args, kwargs = tree_map(_made_whole, (args, kwargs))
        return getattr(self.whole(), name)(*args, **kwargs)

    def _derive(self, hidden: Tensor, of_whole: Change, *of_rows: Change) -> "Logits":
        changes, row = self._changes + of_rows, _apply(of_rows, self._row)
        return Logits(self._family, hidden, changes, row, lambda: of_whole(self._whole))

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
        options["reduction"] = "none"
        head, *changes = self._changes  # without `self`, whose graph the chunks must not hold

        def losses(rows: Tensor, targets: Tensor) -> Tensor:
            # The head needs many rows to be fast. What follows does not, and has temporaries.
            groups = zip(head(rows).chunk(_GROUPS), targets.chunk(_GROUPS), strict=True)
            return torch.cat(
                [
                    F.cross_entropy(_apply(changes, logits), part, **options)
                    for logits, part in groups
                ]
            )

        count = count_chunks(self._hidden, self.shape[-1], _CHUNK_SIZE)
        owner = self._family.head
        if self._family.is_frozen:
            each = FrozenLosses.apply(owner.module, losses, self._hidden, target, count)
        else:
            each = in_chunks(owner.module, losses, [self._hidden, target], count, owner._watch)
        self._family.is_scored = True
        if reduction == "none":
            return each
        total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
        if reduction == "mean":
            total = total / (target != options.get("ignore_index", -100)).sum()
        return total.to(each.dtype)


for _name in (
    *_ARITHMETIC, "getitem", "setitem", "len", "iter", "matmul", "pow", "rtruediv", "abs",
    "lt", "le", "gt", "ge", "eq", "ne",
):  # fmt: skip
    setattr(Logits, f"__{_name}__", partialmethod(Logits._method, f"__{_name}__"))


def _apply(changes: Iterable[Change], rows: Tensor) -> Tensor:
    for change in changes:
        rows = change(rows)
    return rows


def _made_whole(value: Any) -> Any:
    return value.whole() if isinstance(value, Logits) else value
