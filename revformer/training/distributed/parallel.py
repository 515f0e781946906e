"""Spread a model over the ranks, by replicating it (DDP) or by sharding it (FSDP2)."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from revformer.errors import ConfigError
from revformer.reversible.diagnostics import unused_parameters
from revformer.reversible.gathering import gather_ranks
from revformer.torch_private import hide_from_ddp, is_streamed
from revformer.training.compiling import compile_sublayers
from revformer.training.config import TrainerConfig
from revformer.training.distributed.sharding import broadcast, shard_model
from revformer.training.distributed.world import World


class ParallelModel:
    """`module` is what training calls. Gradients come out averaged over the ranks.

    DDP's hooks would not run in the replay of a graph. So if `is_graphed`, the replicas do without
    its wrapper, and average their gradients in `finish_accumulating`.
    """

    def __init__(
        self,
        model: nn.Module,
        world: World,
        config: TrainerConfig,
        precision: str,
        is_graphed: bool,
        load: Callable[[], None],
    ) -> None:
        self._model, self._size = model, world.size
        self._is_unwrapped = is_graphed and world.size > 1
        self.module = model
        self.is_sharded = world.size > 1 and config.strategy == "fsdp"
        if config.compile:
            compile_sublayers(model)
        if self.is_sharded:  # which moves a block at a time, so the whole need not fit the device
            shard_model(model, world, precision)
        else:
            model.to(world.device)
        load()
        if self._is_unwrapped:
            broadcast(model.state_dict().values())
        elif world.size > 1 and not self.is_sharded:
            hide_from_ddp(model, (name for name, p in model.named_parameters() if is_streamed(p)))
            self.module = DistributedDataParallel(
                model, find_unused_parameters=config.find_unused_parameters
            )
            if world.device.type == "cpu" and any(map(_has_sparse_gradients, model.modules())):
                self.module.register_comm_hook(world, _average_without_sparse_collectives)
        self.needs_every_parameter = self.module is not model and not config.find_unused_parameters

    @contextmanager
    def accumulating(self, is_last: bool, auxiliary: list[Tensor]) -> Iterator[None]:
        """DDP reduces once a step. FSDP reduces each time, or it would hold whole gradients."""
        with ExitStack() as stack:
            if isinstance(self.module, DistributedDataParallel):
                if not is_last:
                    stack.enter_context(self.module.no_sync())
                elif self.module.find_unused_parameters:
                    # DDP takes a parameter for unused unless an output depends on it. So the
                    # auxiliary losses are outputs too, between the model and DDP.
                    for hook in (
                        self._model.register_forward_hook(lambda _, __, out: (out, [*auxiliary])),
                        self.module.register_forward_hook(lambda _, __, out: out[0]),
                    ):
                        stack.enter_context(hook)
            yield

    def check_all_used(self, loss: Tensor) -> None:
        """DDP would wait for the missing gradients, and a step later list only their indices."""
        if self.needs_every_parameter and (names := unused_parameters(self._model, loss)):
            raise _unused(names)

    def finish_accumulating(self) -> None:
        if not self._is_unwrapped:
            return
        trained = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if names := [name for name, parameter in trained.items() if parameter.grad is None]:
            raise _unused(names)
        grads: Any = [parameter.grad for parameter in trained.values()]
        flat = torch.cat([grad.flatten() for grad in grads]).div_(self._size)
        dist.all_reduce(flat)
        for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view_as(grad))
        broadcast(self._model.buffers())


def _has_sparse_gradients(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


def _average_without_sparse_collectives(world: World, bucket: dist.GradBucket) -> Future[Tensor]:
    """A sparse gradient is averaged as a dense matrix of the rows that any rank has.

    Gloo's own sparse all-reduce now and then corrupts the heap (torch 2.13). Its threads note the
    name of their last operation in one string without a lock, and this name is too long to be
    stored in place.
    """
    if not (grad := bucket.buffer()).is_sparse:
        return allreduce_hook(cast(dist.ProcessGroup, dist.group.WORLD), bucket)
    grad = grad.coalesce()
    own = grad.indices()[0]
    rows = gather_ranks(own).unique()
    values = grad.values().new_zeros(len(rows), *grad.shape[1:])
    values[torch.searchsorted(rows, own)] = grad.values() / world.size
    dist.all_reduce(values)
    mean: Future[Tensor] = Future()
    mean.set_result(
        torch.sparse_coo_tensor(
            rows[None], values, grad.shape, is_coalesced=True, check_invariants=False
        )
    )
    return mean


def _unused(names: list[str]) -> ConfigError:
    return ConfigError(
        f"These parameters took no part in the loss: {', '.join(names)}. Freeze them, or "
        "set trainer.find_unused_parameters=true."
    )
