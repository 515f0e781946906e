"""What a module and its arguments held when it was called, for a second run to see again."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.torch_private import (
    NormWithStatistics,
    is_sharded,
    own_buffers,
    own_parameters,
    tree_flatten,
    tree_unflatten,
    version,
)

_PLAIN = (bool, int, float, str, type(None))
# Smaller buffers are always copied, so that even a change in place before the backward pass is
# undone. Copying larger ones, such as a mask in each layer, would make memory grow with depth.
_SMALL_BUFFER_BYTES = 64 * 1024


class _Detached:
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
        self._copy = _copy(tensor)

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
            return _Detached(leaf)
        if backups is None:
            return leaf
        key = id(leaf), version(leaf)
        if key not in backups:
            backups[key] = _Backup(leaf)
        return backups[key]

    def get(self) -> Any:
        leaves = {
            key: leaf.get() if isinstance(leaf, _Detached | _Backup) else leaf
            for key, leaf in self._leaves.items()
        }
        return tree_unflatten([leaves[key] for key in self._order], self._structure)


class ModuleState:
    """The flags, plain attributes, parameter objects and buffers of a module and all below it.

    Create it before the first run and call `settle` after. Parameter values are not copied.
    """

    def __init__(self, module: nn.Module) -> None:
        # DDP's flags follow the passes that have really run, so they must not be turned back.
        children = (m for m in module.modules() if not isinstance(m, DistributedDataParallel))
        self._states = [_OwnState(child) for child in children]

    def settle(self, like: "ModuleState | None" = None) -> None:
        for state in self._states:
            state.settle()
        if like and len(like._states) == len(self._states):
            pairs = zip(self._states, like._states, strict=True)
            self._states = [other if state.equals(other) else state for state, other in pairs]

    def weights_changed(self) -> bool:
        return any(version(p) != before for state in self._states for p, before in state.versions)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Show the recorded state, and on exit undo whatever the second run did to it."""
        with ExitStack() as undo:
            for state in self._states:
                state.swap_in(undo)
            yield


class _OwnState:
    """The state of one module without that of its children."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._training = module.training
        self._attributes = {
            name: _Detached(value) if isinstance(value, Tensor) else value
            for name, value in vars(module).items()
            if isinstance(value, (*_PLAIN, Tensor))
        }
        self._parameters = {
            name: (parameter, parameter.requires_grad)
            for name, parameter in own_parameters(module).items()
            if parameter is not None
        }
        self.versions: list[tuple[Tensor, int]] = []
        self._buffers = dict(own_buffers(module).items())
        self._copies = {
            name: (_copy(buffer), version(buffer))
            for name, buffer in self._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }

    def settle(self) -> None:
        """Let go of what the first run has shown to be of no use to the second."""
        self.versions = [(p, version(p)) for p, _ in self._parameters.values()]
        for name, (copy, before) in list(self._copies.items()):
            buffer = self._buffers[name]
            assert buffer is not None
            is_small = copy.numel() * copy.element_size() < _SMALL_BUFFER_BYTES
            # Some batch-norm kernels write their statistics without counting a version.
            changed = version(buffer) != before or isinstance(self._module, NormWithStatistics)
            if not (is_small or changed):
                del self._copies[name]
        for name, kept in list(self._attributes.items()):
            now = vars(self._module).get(name)
            is_result = isinstance(now, Tensor) and now.grad_fn is not None
            if is_result and isinstance(kept, _Detached) and kept.original() is not now:
                del self._attributes[name]

    def equals(self, other: "_OwnState") -> bool:
        """Says no whenever there are buffers or tensor attributes."""

        def summary(state: _OwnState) -> tuple:
            parameters = [(name, id(p), flag) for name, (p, flag) in state._parameters.items()]
            counts = [count for _, count in state.versions]
            return id(state._module), state._training, state._attributes, parameters, counts

        return not (self._buffers or other._buffers) and summary(self) == summary(other)

    def swap_in(self, undo: ExitStack) -> None:
        module = self._module
        attributes = vars(module)
        undo.callback(setattr, module, "training", module.training)
        undo.callback(_reset, attributes, dict(attributes))
        module.training = self._training
        for name, value in self._attributes.items():
            if not isinstance(value, _Detached):
                attributes[name] = value
            elif value.original() is None or value.original() is not attributes.get(name):
                attributes[name] = value.get()

        for name, buffer in own_buffers(module).items():
            undo.callback(own_buffers(module).__setitem__, name, buffer)
        for name, buffer in self._buffers.items():
            # Swapped, not copied into: other graphs may have saved the live buffer.
            own_buffers(module)[name] = (
                _copy(self._copies[name][0]) if name in self._copies else buffer
            )

        for name, now in list(own_parameters(module).items()):
            if name not in self._parameters:
                continue
            parameter, required_grad = self._parameters[name]
            if is_sharded(parameter) or is_sharded(now):
                continue  # FSDP swaps these itself, and keeps track of which one is in place
            if now is not parameter:
                undo.callback(own_parameters(module).__setitem__, name, now)
                own_parameters(module)[name] = parameter
            if parameter.requires_grad != required_grad:
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(required_grad)


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.update(before)
    for name in attributes.keys() - before.keys():
        if isinstance(attributes[name], (*_PLAIN, Tensor)):
            del attributes[name]


def _copy(tensor: Tensor) -> Tensor:
    """Clone a tensor, leaving its broadcast dimensions broadcast."""
    data = tensor.detach()
    if data.is_sparse or data.is_sparse_csr or 0 not in data.stride():
        return data.clone().requires_grad_(tensor.requires_grad)
    distinct = tuple(slice(None) if stride else slice(1) for stride in data.stride())
    return data[distinct].clone().expand(data.shape).requires_grad_(tensor.requires_grad)
