"""`trainer.sequence_ranks`: which models can share a sequence among ranks, and how."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from revformer.errors import ConfigError
from revformer.free_memory import default_budget
from revformer.models.attention.base import SelfAttention
from revformer.models.stack import Stack
from revformer.training.distributed.world import World


def check_sequence_ranks(model: nn.Module, count: int) -> None:
    if count == 1:
        return
    stacks = _stacks(model)
    heads = {m.heads for s in stacks for m in s.modules() if isinstance(m, SelfAttention)}
    obstacles = {
        "a model that is built on our stacks": not stacks,
        "attention that declares can_split": any(not s._all_attention("can_split") for s in stacks),
        "a feed-forward layer that declares position_wise": any(
            not stack._is_position_wise for stack in stacks
        ),
        f"heads that it divides, and layers have {sorted(heads)}": any(n % count for n in heads),
        # What yours saves may depend on its tokens, and the ranks would choose differently.
        "another model.memory than auto, with a feed-forward layer of your own": any(
            stack.memory == "auto" and stack.config.feed_forward != "mlp" for stack in stacks
        ),
    }
    if need := next((need for need, is_unmet in obstacles.items() if is_unmet), None):
        raise ConfigError(f"trainer.sequence_ranks={count} needs {need}; change either.")


def agree_on_budget(model: nn.Module, world: World) -> None:
    """Recomputation runs collectives, so under `auto` all ranks must recompute alike."""
    for stack in _stacks(model) if world.sequence_ranks > 1 else ():
        if stack.memory == "auto" and stack.memory_budget is None:
            stack.layers.memory_budget = f"{min(world.gather(default_budget(world.device)))}B"


@contextmanager
def sharing_sequences(model: nn.Module, world: World) -> Iterator[None]:
    """Inside, all ranks of a sequence must call the model together, with the same input."""
    stacks = _stacks(model) if world.sequence_ranks > 1 else []
    for stack in stacks:
        stack._sequence_group = world.sequence_group
    try:
        yield
    finally:
        for stack in stacks:
            del stack._sequence_group


def _stacks(model: nn.Module) -> list[Stack]:
    return [module for module in model.modules() if isinstance(module, Stack)]
