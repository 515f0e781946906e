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

    def before_step(self, progress: Progress, optimizers: Iterable[Optimizer]) -> None:
        """`progress` is the same on all ranks."""
