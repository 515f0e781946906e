"""Capture the forward and backward pass of a micro-batch as a CUDA graph, and replay it.

A graph repeats its kernels on the same addresses, and runs no Python. So the batch, the gradients
and the buffers are copied into the tensors that it was captured with, and the result of the
deferred checks is one of its outputs. Random numbers are fresh, since a replay starts from the
current RNG state.
"""

import logging
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.errors import ReplayError, UnsupportedError
from revformer.kernels.tables import own_tables
from revformer.reversible.blocks import ReversibleSequence
from revformer.reversible.guards import DeferredChecks, deferring_checks
from revformer.reversible.replay.recording import RngState
from revformer.torch_private import is_streamed, own_buffers, tree_flatten, tree_leaves, tree_map
from revformer.training.config import TrainerConfig
from revformer.training.distributed.world import World
from revformer.training.rollback import mark

logger = logging.getLogger(__name__)

Outputs = tuple[Any, ...]  # numbers, and tensors of one number
Pass = Callable[[Any], Outputs]  # forward and backward on a batch

_MOST_MISMATCHES = 20  # by which other shapes may outnumber the graph's


def _capture_on_cuda(work: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), _warming_up():
            work()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    # The threads of NCCL and of data loaders go on calling CUDA meanwhile.
    # The outer context leaves the stream even if the end of the capture fails.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with torch.cuda.stream(stream), capture:
        outputs = work()
    return graph.replay, outputs


@contextmanager
def _warming_up() -> Iterator[None]:
    """In warm-up a host sync raises cleanly; in capture it would corrupt the graph.

    Libraries such as transformers skip their syncs during a capture, so they are told that one is
    running.
    """
    mode, is_capturing = torch.cuda.get_sync_debug_mode(), torch.cuda.is_current_stream_capturing
    try:
        torch.cuda.set_sync_debug_mode("error")
        torch.cuda.is_current_stream_capturing = lambda: True
        yield
    finally:
        torch.cuda.is_current_stream_capturing = is_capturing
        torch.cuda.set_sync_debug_mode(mode)


# For each kind of device: a function that captures work, and returns its replay and its outputs.
CAPTURES = {"cuda": _capture_on_cuda}


def uses_graphs(model: nn.Module, world: World, config: TrainerConfig) -> bool:
    """Whether they are asked for and possible, which is the same on all ranks."""
    if not config.cuda_graphs:
        return False
    modules = list(model.modules())
    obstacles = {
        "the device is no GPU": world.device.type not in CAPTURES,
        "FSDP cannot be captured": world.size > 1 and config.strategy == "fsdp",
        "find_unused_parameters is set": world.size > 1 and config.find_unused_parameters,
        "layer_dropout decides on the host": any(
            isinstance(module, ReversibleSequence) and module.layer_dropout for module in modules
        ),
        "the weights are read from disk": any(map(is_streamed, model.parameters())),
        "an embedding has sparse gradients": any(getattr(m, "sparse", 0) is True for m in modules),
    }
    reason = next((reason for reason, is_met in obstacles.items() if is_met), None)
    if reason and world.rank == 0:
        _warn(reason)
    return reason is None


class GraphedPass:
    """Calls `run`, or replays a graph of it for batches that have the shape of the first one.

    The first such batch warms up, the second is captured, and on the third a replay is compared
    with `run`. The graph is used only if they agree.
    """

    def __init__(self, model: nn.Module, device: torch.device, run: Pass) -> None:
        self._model, self._device, self._run = model, device, run
        self._parameters, self._is_given_up = list(model.parameters()), False
        self.discard()

    @property
    def is_replayed(self) -> bool:
        return self._is_checked

    def discard(self) -> None:
        """Start afresh, as is needed after any change to what a pass does."""
        self._layout: Any = None
        self._graph: _Graph | None = None
        self._is_checked, self._mismatches = False, 0
        self._recent: deque[Any] = deque(maxlen=4)

    def __call__(self, batch: Any, deferred: DeferredChecks) -> Outputs:
        if not self._is_given_up:
            try:
                graph = self._graph_for(batch)
            except Exception as error:  # a fault of the pass itself will be raised again below
                self.discard()
                self._is_given_up, graph = True, None
                _warn(str(error).strip().partition("\n")[0] or repr(error))
            if graph:
                *outputs, failed = graph.replay(batch)
                deferred.note_check(failed[None].clone(), lambda _: ReplayError("A replay failed."))
                return tuple(outputs)
        return self._run(batch)

    def _graph_for(self, batch: Any) -> "_Graph | None":
        layout = _layout_of(batch)
        if self._layout is None:
            self._layout = layout
            return None
        self._mismatches += 1 if layout != self._layout else -1
        self._recent.append(layout)
        if layout != self._layout:
            if self._recent.count(layout) == self._recent.maxlen:  # as when the length has grown
                self.discard()
            elif self._mismatches > _MOST_MISMATCHES:
                raise UnsupportedError("the micro-batches differ in shape")
            return None
        if self._graph is None:
            before = self._host_generators()
            with self._trial():
                self._graph = _Graph(self._model, self._device, self._run_with_checks, batch)
                if self._host_generators() != before:
                    raise UnsupportedError("the pass draws random numbers on the host")
            return None
        if self._graph.anchors != _anchors(self._parameters, self._graph.tables):
            raise UnsupportedError("a parameter has been replaced or frozen, or a buffer resized")
        self._is_checked = self._is_checked or self._agrees(self._graph, batch)
        return self._graph if self._is_checked else None

    def _agrees(self, graph: "_Graph", batch: Any) -> bool:
        """Compare a replay with an eager pass. False if this batch cannot tell, as after fp16
        overflow.
        """
        results = []
        for run in self._run_with_checks, graph.replay:
            with self._trial():
                outputs = torch.tensor([*map(float, run(_cloned(batch)))], device="cpu")
                grads = [p.grad for p in self._model.parameters() if p.grad is not None]
            results.append((outputs, grads))
        (expected, expected_grads), (got, grads) = results
        norm = nn.utils.get_total_norm(expected_grads)
        if expected[-1] or not (expected.isfinite().all() and norm.isfinite()):
            return False
        # Not bit for bit, since some of PyTorch's kernels add up in any order.
        if len(grads) == len(expected_grads) and got.allclose(expected, rtol=1e-4):
            differences = [a.sub_(b) for a, b in zip(expected_grads, grads, strict=True)]
            if nn.utils.get_total_norm(differences) <= 1e-2 * norm:
                return True
        raise UnsupportedError("a replay differed from an ordinary pass")

    def _run_with_checks(self, batch: Any) -> Outputs:
        with deferring_checks(self._model) as deferred:
            return *self._run(batch), deferred.any_failed(self._device)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Run passes from zero gradients, and then restore gradients, buffers and the RNG state."""
        grads = [(parameter, parameter.grad) for parameter in self._model.parameters()]
        generators, start_over = RngState([self._device]), mark(self._model)
        self._model.zero_grad()
        try:
            yield
        finally:
            start_over()
            generators.restore()
            for parameter, grad in grads:
                parameter.grad = grad

    def _host_generators(self) -> bytes:
        own = None if self._device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((own, random.getstate(), np.random.get_state()))


class _Graph:
    """One capture, and the tensors at whose addresses it reads and writes."""

    def __init__(self, model: nn.Module, device: torch.device, run: Pass, batch: Any) -> None:
        self._batch = _cloned(batch)
        run(_cloned(batch))  # allocates the gradients, to which the captured pass then adds
        self._grads = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        self.tables = tables = [
            own_buffers(module) for module in model.modules() if own_buffers(module)
        ]

        def buffers() -> list[tuple[dict, str, Tensor]]:
            return [(t, name, x) for t in tables for name, x in t.items() if x is not None]

        def work() -> Outputs:
            self._read = buffers()
            with own_tables():
                outputs = run(self._batch)
            self._written = buffers()
            return outputs

        self._replay, self._outputs = CAPTURES[device.type](work)
        self.anchors = _anchors(model.parameters(), tables)

    @torch.no_grad()
    def replay(self, batch: Any) -> Outputs:
        """Adds to the gradients. The next replay overwrites the outputs."""
        for own, given in zip(tree_leaves(self._batch), tree_leaves(batch), strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        for table, name, own in self._read:
            if table[name] is not own:  # as after FAVOR+ has drawn new features
                own.copy_(table[name])
        for parameter, own in self._grads:
            if parameter.grad is not own:
                parameter.grad = (
                    own.zero_() if parameter.grad is None else own.copy_(parameter.grad)
                )
        self._replay()
        for table, name, own in self._written:
            table[name] = own
        return self._outputs


def _anchors(parameters: Iterable[Tensor], tables: list[dict]) -> list[Any]:
    """What must stay as it was at the capture."""
    shapes = [x is not None and (x.shape, x.dtype) for table in tables for x in table.values()]
    return [*((p.data_ptr(), p.requires_grad) for p in parameters), *shapes]


def _layout_of(batch: Any) -> Any:
    leaves, structure = tree_flatten(batch)
    for x in leaves:
        if not isinstance(x, Tensor | int | float | str | None):
            raise UnsupportedError(f"a batch holds a {type(x).__name__}")
    return structure, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]


def _cloned(batch: Any) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, batch)


def _warn(reason: str) -> None:
    logger.warning("trainer.cuda_graphs is set, but training goes on without: %s", reason)
