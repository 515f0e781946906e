"""The source for `GradCache`: the inputs of an encoder, which are simply held."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.errors import InputTypeError, UnsupportedError
from revformer.reversible.auxiliary import (
    with_auxiliary_losses,
)
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.replay.saved import save
from revformer.reversible.replay.undo import undoing
from revformer.torch_private import (
    next_node_number,
    reaches_before,
    tensors_in,
)

Represent = Callable[[Any], Tensor]

_counter = itertools.count()


class Cached(Tape):
    """One call of an encoder, whose graph is thrown away whole.

    Even a graph with empty slots would grow with the batch, by megabytes for each chunk of a large
    encoder. So its outputs are leaves, and a second run builds the graph for their gradients.
    """

    def __init__(self, encoder: nn.Module, represent: Represent | None) -> None:
        super().__init__(None)
        module = (
            nn.ModuleList([encoder, represent]) if isinstance(represent, nn.Module) else encoder
        )
        forward = partial(with_auxiliary_losses, _encode, encoder, represent)
        name = f"The encoder {type(encoder).__name__}"
        self._call = Call(name, module, forward, is_deep=True, is_alone=False)
        self.ddps = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
        self.number, self.is_expected = next(_counter), False

    def record(self, batch: Any) -> list[Tensor]:
        """The representation, and any auxiliary losses."""
        inputs = [*{id(x): x for x in tensors_in(batch)}.values()]
        self._inputs = [save(self._call.name, x) for x in inputs]
        self.upstream = [x for x in inputs if x.requires_grad]
        with ExitStack() as stack:
            for ddp in self.ddps:
                stack.enter_context(ddp.no_sync())
            results = tensors_in(self._record(self._call, (batch,), {}, inputs))
        # Copies, because a view such as `hidden[:, 0]` would keep all of `hidden` alive.
        outputs: list[Any] = [y.detach().clone().requires_grad_(y.requires_grad) for y in results]
        for number, leaf in enumerate(outputs):
            if leaf.requires_grad:
                leaf._cached = self, number
                leaf.register_hook(self._refuse_other_passes)
        return outputs

    def deliver(self, leaves: dict[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Backpropagate the gradients of `leaves` to the weights. Returns those of the inputs."""
        self.is_expected = False
        first_node = next_node_number()
        batch, results = self._run_with_graph()
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves.values()]
        for leaf in leaves.values():
            leaf.grad = None
        # The graph behind a tensor from outside the encoder must serve every chunk.
        backward([results[number] for number in leaves], grads, reaches_before(results, first_node))
        copies = {id(x): x for x in tensors_in(batch) if x.requires_grad}.values()
        return [
            (x, copy.grad)
            for x, copy in zip(self.upstream, copies, strict=True)
            if copy.grad is not None
        ]

    def check(self) -> None:
        self._repeats.check()

    @undoing
    def _run_with_graph(self) -> tuple[Any, list[Tensor]]:
        _, (batch,), _ = self._call.enter([slot.unpack() for slot in self._inputs])
        self._compare(0, result := self._call.forward(batch))
        self._call.recording.require_same_weights(self._call.name, result)
        return batch, tensors_in(result)

    def _refuse_other_passes(self, _: Tensor) -> None:
        if not self.is_expected:
            raise UnsupportedError(
                "What cached_forward returns has no graph, so only cached_backward(loss) reaches "
                "the weights. For autograd.grad or a second derivative, call the encoder itself."
            )


def _encode(encoder: nn.Module, represent: Represent | None, batch: Any) -> Tensor:
    if isinstance(batch, dict):
        out = encoder(**batch)
    else:
        out = encoder(*batch) if isinstance(batch, tuple | list) else encoder(batch)
    out = represent(out) if represent else out
    if not isinstance(out, Tensor):
        raise InputTypeError(
            f"The encoder returned a {type(out).__name__}; pass `represent`, a function that "
            "picks one tensor from it."
        )
    return out


def backward(outputs: list[Tensor], grads: list[Tensor] | None, retain_graph: bool = False) -> None:
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward(outputs, grads, retain_graph=retain_graph)
