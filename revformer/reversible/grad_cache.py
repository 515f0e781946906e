"""Contrastive batches larger than memory (Gao et al. 2021).

The encoders run on small chunks without a graph. The loss over all representations gives each
chunk its gradient, and the chunk then runs again, as it ran before, to take that on to the weights.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.errors import InputError, InputTypeError, UnsupportedError, require_at_least
from revformer.reversible.auxiliary import (
    add_auxiliary_loss,
    auxiliary_losses,
    on_share,
    with_auxiliary_losses,
)
from revformer.reversible.engine.call import Call
from revformer.reversible.engine.tape import Tape
from revformer.reversible.replay.saved import save
from revformer.reversible.replay.undo import undoing
from revformer.torch_private import (
    can_skip_sync,
    graph_leaves,
    next_node_number,
    reaches_before,
    tensors_in,
    tree_map,
)

Represent = Callable[[Any], Tensor]

_counter = itertools.count()


class GradCache:
    """Computes a loss over whole batches, and its gradients, in the memory of one chunk.

    Args:
        encoders: One for each input. The same module may stand several times; a single module
            encodes all inputs. DDP modules reduce their gradients once a call.
        chunk_size: Examples in a chunk, for all encoders or for each.
        loss_fn: Takes the representations of each input, and returns a scalar.
        represent: Picks the representation from an encoder's output, if that is no tensor.
        gather: Give `loss_fn` the representations of all ranks, through `gather_ranks`.
        scaler: The `GradScaler` of fp16 training. Autocast is taken from around the call.
    """

    def __init__(
        self,
        encoders: nn.Module | Sequence[nn.Module],
        chunk_size: int | Sequence[int],
        loss_fn: Callable[..., Tensor],
        *,
        represent: Represent | None = None,
        gather: bool = False,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        for size in [chunk_size] if isinstance(chunk_size, int) else chunk_size:
            require_at_least(1, chunk_size=size)
        self.encoders, self.chunk_size, self.loss_fn = encoders, chunk_size, loss_fn
        self.represent, self.gather, self.scaler = represent, gather, scaler

    def __call__(self, *inputs: Any, **loss_kwargs: Any) -> Tensor:
        """Add the gradients to `.grad`, and return the detached loss.

        An input is a tensor, a tuple of an encoder's arguments, or a dict of its keyword arguments.
        """
        encoders = _one_each("encoders", self.encoders, len(inputs))
        sizes = _one_each("chunk_size", self.chunk_size, len(inputs))
        representations = []
        with auxiliary_losses() as extra:
            for encoder, size, batch in zip(encoders, sizes, inputs, strict=True):
                encode = partial(cached_forward, encoder, represent=self.represent)
                whole = torch.cat([on_share(share, encode, x) for share, x in _split(batch, size)])
                representations.append(gather_ranks(whole) if self.gather else whole)
            loss = self.loss_fn(*representations, **loss_kwargs)
        cached_backward(loss := sum(extra, loss), self.scaler)
        return loss.detach()


def cached_forward(encoder: nn.Module, batch: Any, *, represent: Represent | None = None) -> Tensor:
    """Encode one small batch, and keep no graph. Use the result in a loss for `cached_backward`."""
    out, *extra = _Cached(encoder, represent).record(
        dict(batch) if isinstance(batch, Mapping) else batch
    )
    for loss in extra:
        add_auxiliary_loss(loss)
    return out


def cached_backward(loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
    """`loss.backward()`, continued through every `cached_forward` that `loss` depends on."""
    leaves: dict[_Cached, dict[int, Tensor]] = {}
    leaf: Any
    for leaf in graph_leaves(loss):
        if hasattr(leaf, "_cached"):
            leaves.setdefault(leaf._cached[0], {})[leaf._cached[1]] = leaf
    chunks = sorted(leaves, key=lambda chunk: chunk.number)
    for chunk in chunks:
        chunk.is_expected = True
    _backward([scaler.scale(loss) if scaler else loss], None, any(c.upstream for c in chunks))

    last = {ddp: chunk for chunk in chunks for ddp in chunk.ddps}
    upstream: list[tuple[Tensor, Tensor]] = []
    for chunk in chunks:
        with ExitStack() as stack:
            for ddp in chunk.ddps:
                if last[ddp] is not chunk and can_skip_sync(ddp):
                    stack.enter_context(ddp.no_sync())
            upstream += chunk.deliver(leaves[chunk])
    if upstream:
        _backward([x for x, _ in upstream], [grad for _, grad in upstream])
    for chunk in chunks:
        chunk.judge()


class _Cached(Tape):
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
        """Take the gradients of `leaves` to the weights. Returns those of the upstream tensors."""
        self.is_expected = False
        first_node = next_node_number()
        batch, results = self._run_with_graph()
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves.values()]
        for leaf in leaves.values():
            leaf.grad = None
        # The graph behind a tensor from outside the encoder must serve every chunk.
        _backward(
            [results[number] for number in leaves], grads, reaches_before(results, first_node)
        )
        copies = {id(x): x for x in tensors_in(batch) if x.requires_grad}.values()
        return [
            (x, copy.grad)
            for x, copy in zip(self.upstream, copies, strict=True)
            if copy.grad is not None
        ]

    def judge(self) -> None:
        self._repeats.judge()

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


def gather_ranks(x: Tensor) -> Tensor:
    """Join every rank's `x` along dimension 0, in the order of the ranks. Sizes may differ.

    After DDP's averaging, the gradients are those of the mean of the ranks' losses. That holds
    whether each rank scores all pairs or only its own rows.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return x
    return _GatherRanks.apply(x)


class _GatherRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        counts = x.new_zeros(dist.get_world_size(), dtype=torch.long)
        counts[dist.get_rank()] = len(x)
        dist.all_reduce(counts)
        ctx.sizes = sizes = counts.tolist()
        padded = x.new_zeros(max(sizes), *x.shape[1:])
        padded[: len(x)] = x
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.split(ctx.sizes)[dist.get_rank()]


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


def _backward(
    outputs: list[Tensor], grads: list[Tensor] | None, retain_graph: bool = False
) -> None:
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward(outputs, grads, retain_graph=retain_graph)


def _split(batch: Any, size: int) -> list[tuple[float, Any]]:
    """Each chunk, after its share of the examples."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    lengths = {len(x) for x in tensors_in(batch) if x.dim()}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            f"The tensors of an input have {sorted(lengths)} rows; give them all one row for each "
            "example, or cut the chunks yourself and use cached_forward."
        )

    def rows(start: int) -> Any:
        return tree_map(
            lambda x: x[start : start + size] if isinstance(x, Tensor) and x.dim() else x, batch
        )

    count = lengths.pop()
    return [(min(size, count - start) / count, rows(start)) for start in range(0, count, size)]


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, Sequence | nn.ModuleList):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries for {count} inputs; give one for each.")
    return list(value)
