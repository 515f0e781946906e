"""Hold the arguments that a call was given, for its second run."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from revformer.errors import ReplayError
from revformer.reversible.replay.saved import Slot, is_nested, save
from revformer.torch_private import tree_flatten, tree_unflatten, version

_LEAVES = frozenset([Tensor, bool, int, float, str, type(None)])


class _Input(NamedTuple):
    """A placeholder for an argument that the source supplies anew for each recomputation."""

    number: int
    requires_grad: bool


class _Held(NamedTuple):
    """A detached tensor. With its graph, it would form a reference cycle that is never freed."""

    slot: Slot
    requires_grad: bool


class _Backup:
    """A constant tensor, with a copy for the case that its owner refills it in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)
        self._copy = copy_of(tensor)

    def get(self) -> Tensor:
        return self._tensor if version(self._tensor) == self._version else self._copy


# Shared, so that a mask is copied once however many layers take it.
_backups: "weakref.WeakValueDictionary[tuple[int, int], _Backup]" = weakref.WeakValueDictionary()


class Arguments:
    """All arguments of a call but its `inputs`. Call `end_first_run` after the first run."""

    __slots__ = ("_changed", "_first", "_leaves", "_name", "_order", "_structure", "_versions")

    def __init__(self, name: str, args: tuple, kwargs: dict, inputs: Sequence[Tensor]) -> None:
        leaves = [*args, *kwargs.values()]
        self._structure: Any = (*kwargs,)
        # Most calls have only flat arguments, which need no pytree flattening.
        if not _LEAVES.issuperset(map(type, leaves)):
            leaves, self._structure = tree_flatten((args, kwargs))
        # One entry for each object: `nn.MultiheadAttention` branches on `key is value`.
        self._name, self._order = name, [*map(id, leaves)]
        self._leaves: dict[int, Any] = dict(zip(self._order, leaves, strict=True))
        self._versions = [(x, version(x)) for x in self._leaves.values() if isinstance(x, Tensor)]
        self._first = id(self._versions[0][0]) if self._versions else 0
        numbers = {id(x): number for number, x in enumerate(inputs)}
        for x, count in self._versions:
            if (key := id(x)) in numbers:
                self._leaves[key] = _Input(numbers[key], x.requires_grad)
            elif x.requires_grad or is_nested():
                self._leaves[key] = _Held(save(name, x), x.requires_grad)
            else:
                self._leaves[key] = _backups.get((key, count)) or _Backup(x)
                _backups[key, count] = self._leaves[key]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensor arguments. Only valid before `end_first_run`."""
        return [x for x, _ in self._versions]

    def end_first_run(self) -> None:
        """Note which tensors the call has changed in place: further runs get copies of those."""
        self._changed = [id(x) for x, count in self._versions if version(x) != count]
        self._versions = []
        if any(isinstance(self._leaves[key], _Held) for key in self._changed):
            raise ReplayError(
                f"{self._name} changes one of its arguments in place, so its second run could not "
                "get the earlier value; have it work on a copy, as in `x = x + y` for `x += y`."
            )

    def get(self, inputs: Sequence[Tensor]) -> tuple[Tensor | None, tuple, dict[str, Any]]:
        """The first tensor, and all arguments. Call it with gradients on."""
        leaves = dict(self._leaves)
        for key, leaf in leaves.items():
            if (kind := type(leaf)) is _Input:
                leaves[key] = inputs[leaf.number].detach().requires_grad_(leaf.requires_grad)
            elif kind is _Held:
                leaves[key] = leaf.slot.unpack().detach().requires_grad_(leaf.requires_grad)
            elif kind is _Backup:
                leaves[key] = leaf.get()
        for key in self._changed:
            leaves[key] = leaves[key].clone()
        ordered = [*map(leaves.__getitem__, self._order)]
        if type(names := self._structure) is not tuple:
            args, kwargs = tree_unflatten(ordered, self._structure)
            return leaves.get(self._first), args, kwargs
        count = len(ordered) - len(names)
        return (
            leaves.get(self._first),
            (*ordered[:count],),
            dict(zip(names, ordered[count:], strict=True)),
        )


def copy_of(tensor: Tensor) -> Tensor:
    """Clone a tensor, leaving its broadcast dimensions broadcast."""
    data = tensor.detach()
    if data.is_sparse or data.is_sparse_csr or 0 not in data.stride():
        return data.clone().requires_grad_(tensor.requires_grad)
    distinct = tuple(slice(None) if stride else slice(1) for stride in data.stride())
    return data[distinct].clone().expand(data.shape).requires_grad_(tensor.requires_grad)
