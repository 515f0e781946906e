"""The source for consecutive calls: it keeps a few snapshots, and recomputes forward from them.

A call joins a chain if it takes an unchanged output of that chain's latest call. Such an input need
not be kept, since it can be recomputed from an earlier snapshot. Nothing else is assumed of a
model, so a loop over one module makes a chain too.
"""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.guards import DeferredChecks
from revformer.reversible.replay.saved import Slot, is_nested, save
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.snapshots import Snapshots, fewest_for_one_repeat
from revformer.reversible.sources.chunks import ChunkTally, count_chunks_in
from revformer.torch_private import is_plain, is_under_fsdp, is_under_fsdp1, tensors_in, version

State = list[Slot]  # the inputs that a call took from the one before

# The chain whose latest call has an output in this storage. Wrappers such as FSDP hand on aliases
# of a tensor, so the object itself would not do.
_origins: "weakref.WeakKeyDictionary[Any, weakref.ref[Chain]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Allowance:
    """What a chain may keep. By default, enough to recompute each call only once more."""

    snapshots: int | None = None  # with a budget, the minimum
    budget: int | None = None  # in bytes
    stacks: int = 1  # how many stacks share the budget for layers that keep their activations


class Chain(Tape):
    """`expected` is the number of calls that the snapshots are planned for. More may come."""

    _snapshots: Snapshots[State]
    _chunks: ChunkTally  # of the latest call

    def __init__(
        self, allowance: Allowance, expected: int, deferred: DeferredChecks | None
    ) -> None:
        super().__init__(deferred)
        self._allowance, self._expected = allowance, expected
        self._links: list[list[int]] = []  # which outputs of each call the next one takes
        self._ends: dict[tuple, tuple[int, Any]] = {}  # the latest outputs: numbers and storages
        self._largest_state = self._largest_call = self._kept = 0  # in bytes
        self._largest_whole = 0  # a call's bytes together with its chunks'
        self._is_closed = False

    @staticmethod
    def ending_in(tensors: Sequence[Tensor], allowance: Allowance) -> "Chain | None":
        """The chain with this very allowance whose latest call has made one of `tensors`.

        A detached input links nothing: the graph before it may be long gone.
        """
        for x in tensors:
            reference = _origins.get(x.untyped_storage()) if is_plain(x) and x.grad_fn else None
            chain = reference() if reference else None
            if chain and chain._allowance is allowance and chain._number_of(x) is not None:
                return chain
        return None

    @undoing
    def extend(self, call: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        if self.calls:
            links = {id(x): (n, x) for x in tensors if (n := self._number_of(x)) is not None}
            self._links.append([number for number, _ in links.values()])
            inputs = [x for _, x in links.values()]
            self._largest_state = max(self._largest_state, sum(x.nbytes for x in inputs))
            self._snapshots.capacity = self._count_snapshots() - 1
            self._snapshots.append(_held(call, inputs), self._expected)
        else:
            if self._allowance.budget and _is_spread(call.module):
                raise ConfigError(
                    "With memory_budget, ranks could gather the weights of different layers and "
                    "wait for each other for ever; give a sharded model a number of snapshots."
                )
            # A copy, since nothing could bring this input back if it were changed in place.
            inputs = [x for x in tensors[:1] if _fills_its_storage(x)]
            self._snapshots = Snapshots(_held(call, [x.detach().clone() for x in inputs]), 0)
        self._ends = {}
        may_keep = bool(self._allowance.budget) and not is_nested()
        # Whether chunks keep their activations must be decided before the layer's size is known.
        self._chunks = ChunkTally(may_keep and bool(self.calls) and self._fits(self._largest_whole))
        count_chunks_in(self._chunks if may_keep else None)
        result = self._record_and_hook(call, args, kwargs, inputs, may_keep)
        for number, y in enumerate(tensors_in(result)):
            if is_plain(y):
                self._ends[_identity(y)] = number, weakref.ref(y.untyped_storage())
                if _can_run_early(call.module):
                    _origins[y.untyped_storage()] = weakref.ref(self)
        return result

    def _number_of(self, x: Tensor) -> int | None:
        """The index of `x` among the outputs of the latest call, if it is one of them."""
        if not is_plain(x) or (found := self._ends.get(_identity(x))) is None:
            return None
        return found[0] if found[1]() is x.untyped_storage() else None

    def _count_saved(self, call: Call) -> None:
        if not self._allowance.budget:
            return
        size = call.saved.count_bytes(call.module)
        whole = size + self._chunks.size
        self._largest_call = max(self._largest_call, size)
        self._largest_whole = max(self._largest_whole, whole)
        if not self._fits(whole):
            call.saved.clear()
            size = 0
        self._kept += size + self._chunks.size * self._chunks.are_kept

    def _fits(self, size: int) -> bool:
        """A call keeps its activations if those of all later ones fit too, beside a snapshot for
        each. The backward pass frees the last layers first, so they are the best ones to keep."""
        later, budget = self._expected - len(self.calls) - 1, self._allowance.budget or 0
        # Before a second call has shown a state's size, a layer's activations are its bound.
        snapshots = (self._expected + 2) * (self._largest_state or size)
        need = self._kept + size + (later + 1) * self._largest_whole + snapshots
        return later >= 0 and self._expected > 1 and need <= budget / self._allowance.stacks

    def _count_snapshots(self) -> int:
        budget, length = self._allowance.budget, max(self._expected, len(self.calls) + 1)
        if not budget:
            return self._allowance.snapshots or fewest_for_one_repeat(length)
        # Room for a layer with gradients as large as its activations, and for its two ends.
        room = budget - 2 * self._largest_call - 2 * self._largest_state
        if room < self._largest_state and not self._allowance.snapshots:
            warnings.warn(
                f"memory_budget={budget / 2**20:.4g}MiB is too small for this input, even "
                "with one snapshot; use fewer or shorter sequences in a pass.",
                stacklevel=1,
            )
        return max(self._allowance.snapshots or 1, min(length, room // max(1, self._largest_state)))

    def _restore(self, index: int) -> None:
        self._close()
        self._fill(index, self._from_snapshots(index))

    def _close(self) -> None:
        """Accept no more calls once the backward pass has begun, since weights may then change."""
        if not (self._is_closed or self._allowance.snapshots or self._allowance.budget):
            self._snapshots.widen_for_one_repeat()
        self._is_closed, self._ends = True, {}
        self._snapshots.forget(lambda state: any(slot.is_stale() for slot in state))

    def _from_snapshots(self, index: int) -> list[Tensor]:
        @undoing
        def step(number: int, state: State) -> State:
            call = self.calls[number]
            gather(call.module, unless=self.calls[index].module)
            self._compare(number, result := call.rerun([slot.unpack() for slot in state]))
            outputs = tensors_in(result)
            return _held(call, [outputs[link] for link in self._links[number]])

        return [slot.unpack() for slot in self._snapshots.seek(index, step)]


def gather(layer: Any, unless: nn.Module) -> None:
    """All-gather a layer's weights until `undoing` ends. FSDP2 gathers only the layer that the
    backward pass has reached.
    """
    if layer is not unless and hasattr(layer, "unshard"):
        defer(layer.reshard)
        layer.unshard()


def _held(call: Call, tensors: Sequence[Tensor]) -> State:
    return [save(call.name, x) for x in tensors]


def _identity(x: Tensor) -> tuple:
    view = x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()
    return id(x.untyped_storage()), view, version(x)


def _fills_its_storage(x: Tensor) -> bool:
    """Whether a copy of `x` has the same strides and alignment, and so gets the same kernels."""
    return is_plain(x) and x.nbytes == x.untyped_storage().nbytes() and 0 not in x.stride()


def _is_under_zero3(parameters: Iterable[Tensor]) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in parameters)


def _is_spread(layer: nn.Module) -> bool:
    return is_under_fsdp(layer) or _is_under_zero3(layer.parameters())


def _can_run_early(layer: nn.Module) -> bool:
    """Whether a layer can be recomputed before the backward pass reaches it. FSDP1 gathers no
    weights until then, and ZeRO 3 only those of its submodules.
    """
    return not (is_under_fsdp1(layer) or _is_under_zero3(layer.parameters(recurse=False)))
