"""Hold the tensors that a call was given, for its second run."""

import weakref
from typing import Any

from torch import Tensor

from revformer.torch_private import tree_flatten, tree_unflatten, version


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


Backups = dict[tuple[int, int], _Backup]


class Arguments:
    """A copy of nested arguments. Given `backups`, constant tensors are copied too, once each."""

    def __init__(self, arguments: Any, backups: Backups | None) -> None:
        leaves, self._structure = tree_flatten(arguments)
        # One entry for each object: `nn.MultiheadAttention` branches on `key is value`.
        self._order = [id(leaf) for leaf in leaves]
        self._leaves = {id(leaf): self._keep(leaf, backups) for leaf in leaves}

    @staticmethod
    def _keep(leaf: Any, backups: Backups | None) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.requires_grad:
            return Detached(leaf)
        if backups is None:
            return leaf
        key = id(leaf), version(leaf)
        if key not in backups:
            backups[key] = _Backup(leaf)
        return backups[key]

    def get(self) -> Any:
        leaves = {
            key: leaf.get() if isinstance(leaf, Detached | _Backup) else leaf
            for key, leaf in self._leaves.items()
        }
        return tree_unflatten([leaves[key] for key in self._order], self._structure)


def copy_of(tensor: Tensor) -> Tensor:
    """Clone a tensor, leaving its broadcast dimensions broadcast."""
    data = tensor.detach()
    if data.is_sparse or data.is_sparse_csr or 0 not in data.stride():
        return data.clone().requires_grad_(tensor.requires_grad)
    distinct = tuple(slice(None) if stride else slice(1) for stride in data.stride())
    return data[distinct].clone().expand(data.shape).requires_grad_(tensor.requires_grad)
