"""Hold the tensors that a call was given, for its second run."""

import weakref
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor

from revformer.torch_private import tree_flatten, tree_unflatten, version

_LEAVES = frozenset([Tensor, bool, int, float, str, type(None)])


class Detached:
    """A tensor without its graph, which would tie the tape into a cycle that is never freed."""

    def __init__(self, tensor: Tensor) -> None:
        self.original = weakref.ref(tensor)
        self._data = tensor.detach()
        self._requires_grad = tensor.requires_grad

    def get(self) -> Tensor:
        return self._data.detach().requires_grad_(self._requires_grad)


class _Backup:
    """A constant tensor, with a copy for the case that its owner refills it in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)
        self._copy = copy_of(tensor)

    def get(self) -> Tensor:
        return self._tensor if version(self._tensor) == self._version else self._copy


Backups = MutableMapping[tuple[int, int], _Backup]


class Arguments:
    """A copy of nested arguments. Given `backups`, constant tensors are copied too, once each."""

    _structure: Any  # a tree's, or the keys of a flat dict

    def __init__(self, arguments: Any, backups: Backups | None) -> None:
        # The usual case, which is too common to pay for a walk through a tree.
        if type(arguments) is dict and _LEAVES.issuperset(map(type, arguments.values())):
            leaves, self._structure = [*arguments.values()], (*arguments,)
        else:
            leaves, self._structure = tree_flatten(arguments)
        # One entry for each object: `nn.MultiheadAttention` branches on `key is value`.
        self._order = [*map(id, leaves)]
        self._leaves = dict(zip(self._order, leaves, strict=True))
        for key, leaf in self._leaves.items():
            if isinstance(leaf, Tensor):
                self._leaves[key] = self._keep(leaf, backups)

    @staticmethod
    def _keep(leaf: Tensor, backups: Backups | None) -> Any:
        if leaf.requires_grad:
            return Detached(leaf)
        if backups is None:
            return leaf
        key = id(leaf), version(leaf)
        return backups.get(key) or backups.setdefault(key, _Backup(leaf))

    def get(self) -> Any:
        leaves = dict(self._leaves)
        for key, leaf in leaves.items():
            if isinstance(leaf, _Backup | Detached):
                leaves[key] = leaf.get()
        ordered = map(leaves.__getitem__, self._order)
        if type(self._structure) is tuple:
            return dict(zip(self._structure, ordered, strict=True))
        return tree_unflatten(ordered, self._structure)


def copy_of(tensor: Tensor) -> Tensor:
    """Clone a tensor, leaving its broadcast dimensions broadcast."""
    data = tensor.detach()
    if data.is_sparse or data.is_sparse_csr or 0 not in data.stride():
        return data.clone().requires_grad_(tensor.requires_grad)
    distinct = tuple(slice(None) if stride else slice(1) for stride in data.stride())
    return data[distinct].clone().expand(data.shape).requires_grad_(tensor.requires_grad)
