"""When a run ends: after so many steps, epochs or minutes, whichever comes first."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from revformer.errors import ConfigError
from revformer.training.config import TrainerConfig
from revformer.training.task import Task


class Limits:
    """A run's `seconds` are those of all its starts together."""

    def __init__(self, config: TrainerConfig, task: Task) -> None:
        ends = {"trainer.steps": config.steps} if config.steps else {}
        if config.max_epochs and not task.train_size():
            raise ConfigError(
                f"{type(task).__name__} has no train_size(), and so no epochs; set "
                "trainer.max_epochs to null."
            )
        if config.max_epochs:
            count = int(config.max_epochs * task.train_size() / config.batch_size)
            ends["trainer.max_epochs"] = max(1, count)
        self._ends, self.steps = ends, min(ends.values(), default=None)
        self.seconds = config.max_minutes and 60 * config.max_minutes

    def reached(self, step: int, seconds: float) -> str:
        """The keys that end a run after `step` steps which took `seconds`, or nothing."""
        keys = [key for key, end in self._ends.items() if step >= end]
        is_late = self.seconds is not None and seconds >= self.seconds
        return " and ".join(keys + ["trainer.max_minutes"] * is_late)

    def time_left(self, seconds: float) -> float:
        """As a share of the whole."""
        return max(0, 1 - seconds / self.seconds) if self.seconds else 1.0


class Clock:
    """Each step asks rank 0's clock once, so all ranks have the same rate and the same last step.

    Args:
        limit: In seconds, if the run has one.
        earlier: The seconds that earlier starts of the run have taken.
        began: When this start began, by `time.time`, which all processes of a machine share.
    """

    def __init__(self, limit: float | None, earlier: float, began: float) -> None:
        self._limit = limit
        self._zero = time.monotonic() - max(0, time.time() - began) - earlier
        self._durations: deque[float] = deque(maxlen=3)

    @contextmanager
    def timing_step(self) -> Iterator[float]:
        """Gives the run's seconds once this step is over: the limit, if no other will fit."""
        # A first step may compile, and any one may be held up.
        step = min(self._durations) if len(self._durations) > 1 else 0
        now = time.monotonic()
        seconds = now - self._zero + step
        yield self._limit if self._limit and seconds + step >= self._limit else seconds
        self._durations.append(time.monotonic() - now)
