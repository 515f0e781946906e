"""Shard a model with FSDP2: each block is a unit, and all the rest is one more."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from revformer.models.causality import check_causal
from revformer.models.stack import on_each_block
from revformer.models.token_model import TokenModel
from revformer.reversible.blocks import ReversibleBlock
from revformer.reversible.layers import rewound_layers
from revformer.streaming.tensor import read_into_memory
from revformer.torch_private import is_sharded
from revformer.training.distributed.world import World


@contextmanager
def sharding_blocks(world: World, precision: str) -> Iterator[None]:
    """Inside, each block of one of our models is sharded as soon as it is built.

    So a rank never holds more than one whole block. On the meta device it would hold none, but
    the weights could not be those that one process draws from the same seed.
    """

    def place(block: nn.Module) -> None:
        check_causal(block)
        _shard(block, world, is_mixed=precision == "bf16")

    token = on_each_block.set(place)
    try:
        yield
    finally:
        on_each_block.reset(token)


def shard_model(model: nn.Module, world: World, precision: str) -> None:
    """Our models gather their weights in bf16 if they run in it. Others may need them in fp32."""
    from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

    is_mixed = precision == "bf16" and isinstance(model, TokenModel)
    blocks: list[nn.Module] = [m for m in model.modules() if isinstance(m, ReversibleBlock)]
    blocks += [forward.module for forward in rewound_layers(model)]
    parameters = [id(parameter) for block in blocks for parameter in block.parameters()]
    if len(set(parameters)) == len(parameters):  # a parameter can belong to one unit only
        for block in blocks:
            if not isinstance(block, FSDPModule):
                _shard(block, world, is_mixed)
    _shard(model, world, is_mixed)
    if hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")


def broadcast(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        torch.distributed.broadcast(tensor, 0)


def _shard(module: nn.Module, world: World, is_mixed: bool) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    read_into_memory(module.to(world.device))
    # Unlike DDP, FSDP takes each rank's initial weights as they are.
    broadcast(x for x in module.state_dict().values() if not is_sharded(x))
    dtypes: Any = (torch.bfloat16, torch.float32) if is_mixed else (None, None)
    policy = MixedPrecisionPolicy(dtypes[0], dtypes[1], cast_forward_inputs=False)
    fully_shard(
        module, mesh=_mesh(world.device.type, torch.distributed.group.WORLD), mp_policy=policy
    )


@cache
def _mesh(device_type: str, group: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, device_type)
