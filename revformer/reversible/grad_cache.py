"""Contrastive batches larger than memory (Gao et al. 2021).

The encoders run on small chunks without a graph. The loss over all representations gives each
chunk its gradient, and the chunk then runs again, as it ran before, to take that on to the weights.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputError, require_at_least
from revformer.reversible.auxiliary import (
    add_auxiliary_loss,
    auxiliary_losses,
    on_share,
)
from revformer.reversible.gathering import gather_ranks
from revformer.reversible.sources.cached import Cached, Represent, backward
from revformer.torch_private import (
    can_skip_sync,
    graph_leaves,
    tensors_in,
    tree_map,
)


class GradCache:
    """Computes a contrastive loss over whole batches, and its gradients, in the memory of one
    chunk.

    Args:
        encoders: One for each input, mapping `[examples, ...]` to representations `[examples,
            ...]`. The same module may stand several times, and a single module encodes all inputs.
            DDP modules reduce their gradients once a call.
        chunk_size: The examples in a chunk, for all encoders or for each.
        loss_fn: Takes the representations of each input, and returns a scalar.
        represent: Picks the representation from an encoder's output, if that is no tensor.
        gather: Give `loss_fn` the representations of all ranks, through `gather_ranks`.
        scaler: The `GradScaler` of fp16 training. Autocast is taken from around the call.

    Examples:
        >>> def in_batch(queries, passages):
        ...     return F.cross_entropy(queries @ passages.T, torch.arange(len(queries)))
        >>> cache = revformer.GradCache(nn.Linear(32, 16), 8, in_batch)
        >>> loss = cache(torch.randn(64, 32), torch.randn(64, 32))  # fills .grad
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
    """Encode one small batch without keeping a graph, for a loss that goes to `cached_backward`.

    Args:
        encoder: Maps the batch to its representations.
        batch: A tensor, a tuple of the encoder's arguments, or a dict of its keyword arguments. It
            must stay unchanged until `cached_backward`.
        represent: Picks the representations from the encoder's output, if that is no tensor.

    Examples:
        >>> encoder = nn.Linear(32, 16)
        >>> parts = [revformer.cached_forward(encoder, torch.randn(8, 32)) for _ in range(4)]
        >>> torch.cat(parts).shape
        torch.Size([32, 16])
    """
    out, *extra = Cached(encoder, represent).record(
        dict(batch) if isinstance(batch, Mapping) else batch
    )
    for loss in extra:
        add_auxiliary_loss(loss)
    return out


def cached_backward(loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
    """`loss.backward()`, continued through every `cached_forward` that the loss depends on.

    Args:
        loss: A scalar.
        scaler: The `GradScaler` of fp16 training.

    Examples:
        >>> encoder = nn.Linear(32, 16)
        >>> revformer.cached_backward(revformer.cached_forward(encoder, torch.randn(8, 32)).sum())
        >>> encoder.weight.grad.shape
        torch.Size([16, 32])
    """
    leaves: dict[Cached, dict[int, Tensor]] = {}
    leaf: Any
    for leaf in graph_leaves(loss):
        if hasattr(leaf, "_cached"):
            leaves.setdefault(leaf._cached[0], {})[leaf._cached[1]] = leaf
    chunks = sorted(leaves, key=lambda chunk: chunk.number)
    for chunk in chunks:
        chunk.is_expected = True
    backward([scaler.scale(loss) if scaler else loss], None, any(c.upstream for c in chunks))

    last = {ddp: chunk for chunk in chunks for ddp in chunk.ddps}
    upstream: list[tuple[Tensor, Tensor]] = []
    for chunk in chunks:
        with ExitStack() as stack:
            for ddp in chunk.ddps:
                if last[ddp] is not chunk and can_skip_sync(ddp):
                    stack.enter_context(ddp.no_sync())
            upstream += chunk.deliver(leaves[chunk])
    if upstream:
        backward([x for x, _ in upstream], [grad for _, grad in upstream])
    for chunk in chunks:
        chunk.check()


def _split(batch: Any, size: int) -> list[tuple[float, Any]]:
    """Each chunk, paired with its fraction of the examples."""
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
