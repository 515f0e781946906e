"""Contrastive batches larger than memory (Gao et al. 2021).

The encoders run on small chunks without a graph. The loss over all representations gives each
chunk its gradient, and the chunk then runs again, as it ran before, to take that on to the weights.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer.errors import InputError, InputTypeError, ReplayError, require_at_least
from revformer.reversible.auxiliary import count_auxiliary_losses
from revformer.reversible.replay.arguments import Arguments
from revformer.reversible.replay.recording import Recording
from revformer.torch_private import can_skip_sync, graph_leaves, tree_leaves, tree_map

Represent = Callable[[Any], Tensor]

_TOLERANCE = 0.02  # kernels may round otherwise without a graph; another dropout mask is far off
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
        for encoder, size, batch in zip(encoders, sizes, inputs, strict=True):
            chunks = [
                cached_forward(encoder, chunk, represent=self.represent)
                for chunk in _split(batch, size)
            ]
            whole = torch.cat(chunks)
            representations.append(gather_ranks(whole) if self.gather else whole)
        loss = self.loss_fn(*representations, **loss_kwargs)
        cached_backward(loss, self.scaler)
        return loss.detach()


@dataclass(frozen=True)
class _Chunk:
    number: int
    name: str
    encode: Callable[[Any], Tensor]
    ddps: list[DistributedDataParallel]
    recording: Recording
    arguments: Arguments
    upstream: list[Tensor]  # the inputs that need gradients themselves


def cached_forward(encoder: nn.Module, batch: Any, *, represent: Represent | None = None) -> Tensor:
    """Encode one small batch without a graph. Use the result in a loss for `cached_backward`."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    tensors = [x for x in tree_leaves(batch) if isinstance(x, Tensor)]
    module = nn.ModuleList([encoder, represent]) if isinstance(represent, nn.Module) else encoder
    devices = {x.device for x in itertools.chain(tensors, module.parameters())}
    n_auxiliary = count_auxiliary_losses()
    with Recording.first_run(module, devices, alone=False) as recording, torch.no_grad():
        # A copy, because a view such as `hidden[:, 0]` would keep all of `hidden` alive.
        out: Any = _encode(encoder, batch, represent).clone()
    if count_auxiliary_losses() > n_auxiliary:
        raise ReplayError(
            f"The encoder {type(encoder).__name__} has an auxiliary loss, which would get no "
            "gradient here; return it as one more column of the representation."
        )
    upstream = [x for x in tensors if x.requires_grad]
    # `represent` may use weights that we cannot see.
    if upstream or represent or any(parameter.requires_grad for parameter in encoder.parameters()):
        ddps = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
        encode = partial(_encode, encoder, represent=represent)
        arguments, name = Arguments(batch, backups=None), type(encoder).__name__
        out.requires_grad_()
        out._chunk = _Chunk(next(_counter), name, encode, ddps, recording, arguments, upstream)
    return out


def cached_backward(loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
    """`loss.backward()`, continued through every `cached_forward` that `loss` depends on."""
    found: list[Any] = [leaf for leaf in graph_leaves(loss) if hasattr(leaf, "_chunk")]
    found.sort(key=lambda leaf: leaf._chunk.number)
    has_upstream = any(leaf._chunk.upstream for leaf in found)
    _backward([scaler.scale(loss) if scaler else loss], None, retain_graph=has_upstream)

    last = {ddp: leaf for leaf in found for ddp in leaf._chunk.ddps}
    upstream, upstream_grads, errors = [], [], []
    for leaf in found:
        chunk, grad, leaf.grad = leaf._chunk, leaf.grad, None
        batch = chunk.arguments.get()
        with ExitStack() as stack:
            for ddp in chunk.ddps:
                if last[ddp] is not leaf and can_skip_sync(ddp):
                    stack.enter_context(ddp.no_sync())
            with chunk.recording.second_run(alone=False):
                out = chunk.encode(batch)
            chunk.recording.require_same_weights(f"The encoder {chunk.name}", out)
            first = leaf.detach().float()
            errors.append(((out.detach() - first).norm() / first.norm()).to(loss.device))
            if out.requires_grad:
                _backward([out], [torch.zeros_like(out) if grad is None else grad])
        copies = [x for x in tree_leaves(batch) if isinstance(x, Tensor) and x.requires_grad]
        for original, stand_in in zip(chunk.upstream, copies, strict=True):
            if stand_in.grad is not None:
                upstream.append(original)
                upstream_grads.append(stand_in.grad)
                stand_in.grad = None  # it may stand twice among the arguments
    if upstream:
        _backward(upstream, upstream_grads)
    if errors and (wrong := torch.stack(errors) > _TOLERANCE).any():
        name = found[int(wrong.nonzero()[0])]._chunk.name
        raise ReplayError(
            f"The encoder {name} did not repeat itself, so the cached gradients "
            "are wrong. Draw random numbers from torch's default generator, and change neither "
            "weights nor batches before cached_backward."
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


def _encode(encoder: nn.Module, batch: Any, represent: Represent | None) -> Tensor:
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


def _split(batch: Any, size: int) -> list[Any]:
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    lengths = {len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.dim()}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            f"The tensors of an input have {sorted(lengths)} rows; give them all one row for each "
            "example, or cut the chunks yourself and use cached_forward."
        )

    def rows(start: int) -> Any:
        return tree_map(
            lambda x: x[start : start + size] if isinstance(x, Tensor) and x.dim() else x, batch
        )

    return [rows(start) for start in range(0, lengths.pop(), size)]


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, Sequence | nn.ModuleList):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries for {count} inputs; give one for each.")
    return list(value)
