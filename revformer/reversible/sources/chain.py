"""Layers that follow each other, of whose inputs only a few are held.

A call joins a chain if it takes an output of that chain's latest call, unchanged. Such an input
need not be held, since it comes back by running on from an earlier snapshot. Nothing else is
assumed of a model, so a loop over one module makes a chain too.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.reversible.engine.tape import Call, Calls, tensors_in
from revformer.reversible.forwards import Forward, forwards_of
from revformer.reversible.replay.recording import uncached_autocast
from revformer.reversible.replay.saved import effective_memory
from revformer.reversible.snapshots import Snapshots, fewest_for_one_repeat
from revformer.torch_private import (
    is_plain,
    is_under_fsdp,
    is_under_fsdp1,
    never_compiled,
    version,
)

# The chain whose latest call has an output in this storage. Wrappers such as FSDP hand on aliases
# of a tensor, so the object itself would not do.
_origins: "weakref.WeakKeyDictionary[Any, weakref.ref[Chain]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Group:
    """What the layers of one stack share. A chain stays within a group."""

    depth: int
    snapshots: int | None
    budget: int | None  # in bytes
    must_store: Callable[[tuple, dict[str, Any]], bool] | None = None  # a call with these arguments


class RewoundLayer(Forward):
    def __init__(self, layer: nn.Module, group: Group, index: int) -> None:
        super().__init__(layer)
        self.group, self.index = group, index

    @never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs)) if effective_memory("reversible") != "store" else []
        if not tensors or (self.group.must_store and self.group.must_store(args, kwargs)):
            with uncached_autocast() if torch.is_grad_enabled() else nullcontext():
                return self.inner(*args, **kwargs)
        chain = Chain.ending_in(tensors, self.group)
        call = Call(f"Layer {self.index} ({type(self.module).__name__})", self.module, self.inner)
        return (chain or Chain(self)).extend(call, args, kwargs, tensors)


def rewound_layers(model: nn.Module) -> list[RewoundLayer]:
    return [f for m in model.modules() for f in forwards_of(m) if isinstance(f, RewoundLayer)]


class _State(NamedTuple):
    """The inputs that a call took from the one before."""

    tensors: list[Tensor]
    versions: list[int]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "_State":
        return cls([x.detach() for x in tensors], [*map(version, tensors)])

    def is_spoilt(self) -> bool:
        return [*map(version, self.tensors)] != self.versions


class Chain(Calls):
    def __init__(self, first: RewoundLayer) -> None:
        super().__init__(first._watch)
        self._group, self._expected = first.group, first.group.depth - first.index
        self._links: list[list[int]] = []  # which outputs of each call the next one takes
        self._ends: dict[tuple, tuple[int, Any]] = {}  # the latest outputs: numbers and storages
        self._largest_state = self._largest_call = 0  # in bytes
        self._is_closed = False
        if self._group.budget and _is_spread(first.module):
            raise ConfigError(
                "With memory_budget, ranks could gather the weights of different layers and wait "
                "for each other for ever; give a sharded model a number of snapshots instead."
            )

    @staticmethod
    def ending_in(tensors: Sequence[Tensor], group: Group) -> "Chain | None":
        """A detached input links nothing: the graph before it may be long gone."""
        for x in tensors:
            reference = _origins.get(x.untyped_storage()) if is_plain(x) and x.grad_fn else None
            chain = reference() if reference else None
            if chain and chain._group is group and chain._number_of(x) is not None:
                return chain
        return None

    def extend(self, call: Call, args: tuple, kwargs: dict, tensors: Sequence[Tensor]) -> Any:
        if self._calls:
            links = {id(x): (n, x) for x in tensors if (n := self._number_of(x)) is not None}
            self._links.append([number for number, _ in links.values()])
            inputs = [x for _, x in links.values()]
            self._largest_state = max(self._largest_state, sum(x.nbytes for x in inputs))
            self._snapshots.capacity = self._count_snapshots() - 1
            self._snapshots.append(_State.of(inputs), self._expected)
        else:
            # A copy, since nothing could bring this input back if it were changed in place.
            inputs = [x for x in tensors[:1] if _fills_its_storage(x)]
            self._snapshots: Snapshots[_State] = Snapshots(
                _State.of([x.detach().clone() for x in inputs]), 0
            )
        self._ends = {}
        result = self._run(call, args, kwargs, inputs)
        for number, y in enumerate(tensors_in(result) if _can_run_early(call.module) else ()):
            if is_plain(y):
                self._ends[_identity(y)] = number, weakref.ref(y.untyped_storage())
                _origins[y.untyped_storage()] = weakref.ref(self)
        return result

    def _number_of(self, x: Tensor) -> int | None:
        """Among the outputs of the latest call."""
        if not is_plain(x) or (found := self._ends.get(_identity(x))) is None:
            return None
        return found[0] if found[1]() is x.untyped_storage() else None

    def _weigh(self, call: Call) -> None:
        if self._group.budget:
            self._largest_call = max(self._largest_call, call.saved.count_bytes(call.module))

    def _count_snapshots(self) -> int:
        group, length = self._group, max(self._expected, len(self._calls) + 1)
        if not group.budget:
            return group.snapshots or fewest_for_one_repeat(length)
        # Room for a layer with gradients as large as its activations, and for its two ends.
        room = group.budget - 2 * self._largest_call - 2 * self._largest_state
        if room < self._largest_state:
            warnings.warn(
                f"memory_budget={group.budget / 2**20:.4g}MiB is too small for this input, even "
                "with one snapshot; use fewer or shorter sequences in a pass.",
                stacklevel=1,
            )
        return max(1, min(length, room // max(1, self._largest_state)))

    def _inputs_of(self, index: int) -> Sequence[Tensor]:
        if not (self._is_closed or self._group.snapshots or self._group.budget):
            self._snapshots.widen_for_one_repeat()
        self._is_closed, self._ends = True, {}  # weights may change before a later call
        self._snapshots.forget(_State.is_spoilt)

        def step(number: int, state: _State) -> _State:
            call = self._calls[number]
            with _gathered(call.module, unless=self._calls[index].module):
                outputs = call.outputs(state.tensors, self._repeats)
            return _State.of([outputs[link] for link in self._links[number]])

        return self._snapshots.seek(index, step).tensors


def _identity(x: Tensor) -> tuple:
    view = x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()
    return id(x.untyped_storage()), view, version(x)


def _fills_its_storage(x: Tensor) -> bool:
    """Then a copy has the same strides and alignment, and so gets the same kernels."""
    return is_plain(x) and x.nbytes == x.untyped_storage().nbytes() and 0 not in x.stride()


def _is_under_zero3(parameters: Iterable[Tensor]) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in parameters)


def _is_spread(layer: nn.Module) -> bool:
    return is_under_fsdp(layer) or _is_under_zero3(layer.parameters())


def _can_run_early(layer: nn.Module) -> bool:
    """Before the backward pass reaches it. FSDP1 gathers no weights until then, and ZeRO 3 only
    those of the layer's submodules."""
    return not (is_under_fsdp1(layer) or _is_under_zero3(layer.parameters(recurse=False)))


@contextmanager
def _gathered(layer: Any, unless: nn.Module) -> Iterator[None]:
    """FSDP2 gathers only the layer that the backward pass has reached, `unless`."""
    if layer is unless or not hasattr(layer, "unshard"):
        yield
        return
    layer.unshard()
    try:
        yield
    finally:
        layer.reshard()
