"""The few moments of a run at which something other than the trainer may act."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from revformer.training.config import TrainerConfig
from revformer.training.distributed.world import World
from revformer.training.limits import Progress
from revformer.training.optim.config import OptimConfig


class Session(NamedTuple):
    """What is being trained on this rank, and how."""

    model: nn.Module
    world: World
    config: TrainerConfig
    optim: OptimConfig
    make_optimizers: Any


class Event(NamedTuple):
    """Something that a callback has done before a step."""

    key: str  # which is 1 in that step's row of the metrics
    message: str


class Callback:
    """Every rank has one, and calls it at the same moments.

    Attributes:
        state: JSON values that a checkpoint holds, and a resumed run gets back.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.state: dict[str, Any] = {}

    def training(self) -> AbstractContextManager[Any]:
        """Lasts for all training. It is entered before DDP or FSDP wraps the model."""
        return nullcontext()

    def counted_apart(self) -> dict[str, int]:
        """The parameters that a model's size should not include, by what they are in."""
        return {}

    def before_step(self, progress: Progress, optimizers: Iterable[Optimizer]) -> Event | None:
        """`progress` is the same on all ranks."""
        return None

    def needs_validation(self, progress: Progress) -> bool:
        """Asked after each step: whether the model may be about to get worse for a while."""
        return False
