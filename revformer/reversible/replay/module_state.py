"""What a module held when it was called, for a second run to see again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.reversible.replay.arguments import copy_of
from revformer.reversible.replay.attributes import Attributes
from revformer.torch_private import (
    NormWithStatistics,
    is_sharded,
    own_buffers,
    own_parameters,
    version,
)

# Smaller buffers are always copied, so that even a change in place before the backward pass is
# undone. Copying larger ones, such as a mask in each layer, would make memory grow with depth.
_SMALL_BUFFER_BYTES = 64 * 1024


class ModuleState:
    """The attributes, parameter objects and buffers of a module and all below it.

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

    def changed_weights(self) -> list[Tensor]:
        """The parameters that have been changed in place since the first run."""
        return [p for state in self._states for p, before in state.versions if version(p) != before]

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
        self._attributes = Attributes(module)
        self._parameters = {
            name: (parameter, parameter.requires_grad)
            for name, parameter in own_parameters(module).items()
            if parameter is not None
        }
        self.versions = [(p, version(p)) for p, _ in self._parameters.values()]
        self._buffers = dict(own_buffers(module).items())
        self._copies = {
            name: (copy_of(buffer), version(buffer))
            for name, buffer in self._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }

    def settle(self) -> None:
        """Let go of what the first run has shown to be of no use to the second."""
        # Such as an embedding with `max_norm`, a module may change its own weights at every call.
        self.versions = [(p, before) for p, before in self.versions if version(p) == before]
        self._attributes.settle()
        for name, (copy, before) in list(self._copies.items()):
            buffer = self._buffers[name]
            assert buffer is not None
            is_small = copy.numel() * copy.element_size() < _SMALL_BUFFER_BYTES
            # Some batch-norm kernels write their statistics without counting a version.
            changed = version(buffer) != before or isinstance(self._module, NormWithStatistics)
            if not (is_small or changed):
                del self._copies[name]

    def equals(self, other: "_OwnState") -> bool:
        """Whether two recordings can share this state. Each has its own copies of any buffers."""

        def summary(state: _OwnState) -> tuple:
            parameters = [(name, id(p), flag) for name, (p, flag) in state._parameters.items()]
            counts = [count for _, count in state.versions]
            return id(state._module), parameters, counts

        is_alike = summary(self) == summary(other) and self._attributes.equals(other._attributes)
        return is_alike and not (self._buffers or other._buffers)

    def swap_in(self, undo: ExitStack) -> None:
        module = self._module
        self._attributes.swap_in(undo)

        for name, buffer in own_buffers(module).items():
            undo.callback(own_buffers(module).__setitem__, name, buffer)
        for name, buffer in self._buffers.items():
            # Swapped, not copied into: other graphs may have saved the live buffer.
            own_buffers(module)[name] = (
                copy_of(self._copies[name][0]) if name in self._copies else buffer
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
