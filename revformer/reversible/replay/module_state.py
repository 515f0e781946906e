"""A module's state at the time of a call, which is restored for the recomputation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.errors import ReplayError
from revformer.reversible.replay.arguments import copy_of
from revformer.reversible.replay.attributes import Attributes
from revformer.reversible.replay.undo import defer
from revformer.torch_private import (
    NormWithStatistics,
    is_sharded,
    own_buffers,
    own_parameters,
    submodules,
    version,
)

# Smaller buffers are always copied, so that even a change in place before the backward pass is
# undone. Copying larger ones, such as a mask in each layer, would make memory grow with depth.
_SMALL_BUFFER_BYTES = 64 * 1024


class ModuleState:
    """The attributes, parameter objects and buffers of a module and all below it.

    Create it before the first run and call `end_first_run` after. Parameter values are not copied.
    """

    def __init__(self, module: nn.Module) -> None:
        # DDP's flags track the passes that have really run, so they must not be restored.
        modules = [m for m in submodules(module) if not isinstance(m, DistributedDataParallel)]
        self._buffers = [_Buffers(module) for module in modules if own_buffers(module)]
        self._parameters: list[tuple[dict[str, Any], str, Any, bool]] = [
            (table, name, parameter, parameter.requires_grad)
            for table in map(own_parameters, modules)
            for name, parameter in table.items()
            if parameter is not None
        ]
        if any(type(p) is nn.UninitializedParameter for _, _, p, _ in self._parameters):
            raise ReplayError(
                f"{type(module).__name__} has lazy parameters, which its first run would draw "
                "and its second would not. Call the model once under torch.no_grad() beforehand."
            )
        self._versions = [(p, version(p)) for _, _, p, _ in self._parameters]
        self.devices = {p.device for p, _ in self._versions}
        # A quantized weight has attributes too, which its layer may take over at its first call.
        quantized = [p for p, _ in self._versions if p.element_size() == 1]
        self._attributes = Attributes([*modules, *quantized])

    def end_first_run(self, like: "ModuleState | None" = None) -> None:
        """Drop copies that the first run has shown to be needless, and share what equals `like`."""
        # A module may change its own weights at every call, as an embedding with `max_norm` does.
        self._versions = [(p, before) for p, before in self._versions if version(p) == before]
        self._attributes.end_first_run()
        for buffers in self._buffers:
            buffers.end_first_run()
        if like and self._attributes.equals(like._attributes):
            self._attributes = like._attributes

    def changed_weights(self) -> list[Tensor]:
        """The parameters that have been changed in place since the first run."""
        return [p for p, before in self._versions if version(p) != before]

    def swap_in(self) -> None:
        """Restore the recorded state. When `undoing` ends, the current state comes back."""
        self._attributes.swap_in()
        for buffers in self._buffers:
            buffers.swap_in()
        for table, name, parameter, required_grad in self._parameters:
            now: Any = table[name] if name in table else None  # noqa: SIM401 (a script's has no `get`)
            if parameter.requires_grad == required_grad and now is parameter:
                continue
            # FSDP swaps its parameters itself, and keeps track of which one is in place.
            if name not in table or is_sharded(parameter) or is_sharded(now):
                continue
            defer(table.__setitem__, name, now)
            table[name] = parameter
            if parameter.requires_grad != required_grad:
                defer(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(required_grad)


class _Buffers:
    """The buffers of one module, without its children's."""

    def __init__(self, module: nn.Module) -> None:
        self._table = own_buffers(module)
        self._buffers = dict(self._table.items())
        # Some batch-norm kernels write their statistics without counting a version.
        self._changes_unseen = isinstance(module, NormWithStatistics)
        self._copies = {
            name: (buffer if _is_quantised(buffer) else copy_of(buffer), version(buffer))
            for name, buffer in self._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }

    def end_first_run(self) -> None:
        for name, (copy, before) in list(self._copies.items()):
            is_changed = self._changes_unseen or version(self._buffers[name]) != before
            if not (is_changed or _is_small(copy)):
                del self._copies[name]

    def swap_in(self) -> None:
        for pair in self._table.items():
            defer(self._table.__setitem__, *pair)
        for name, buffer in self._buffers.items():
            # Swapped, not copied into: other graphs may have saved the live buffer.
            self._table[name] = copy_of(self._copies[name][0]) if name in self._copies else buffer


def _is_small(buffer: Tensor) -> bool:
    return buffer.numel() * buffer.element_size() < _SMALL_BUFFER_BYTES


def _is_quantised(buffer: Tensor) -> bool:
    """Quantized weights held as buffers are too large to copy. If one does change, the
    recomputation sees its new value, and the checksums show whether that mattered.
    """
    is_bytes = buffer.element_size() == 1 and buffer.dtype != torch.bool
    return (is_bytes or buffer.dtype == torch.int32) and not _is_small(buffer)
