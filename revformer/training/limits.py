"""When a run ends: after so many steps, epochs or minutes, or when it has stopped improving."""

import math
import time

from revformer.errors import ConfigError
from revformer.training.config import TrainerConfig
from revformer.training.task import Task

_STEPS_FOR_A_STEADY_PACE = 12


class Limits:
    """A run's `seconds` are those of all its starts together.

    Attributes:
        epoch: In steps, or 0 if the examples never repeat.
    """

    def __init__(self, config: TrainerConfig, task: Task) -> None:
        self.epoch = task.train_size() / config.batch_size
        ends = {"trainer.steps": config.steps} if config.steps else {}
        if config.max_epochs and not self.epoch:
            raise ConfigError(
                f"{type(task).__name__} has no train_size(), and so no epochs; set "
                "trainer.max_epochs to null."
            )
        if config.max_epochs:
            count = int(config.max_epochs * task.train_size() / config.batch_size)
            ends["trainer.max_epochs"] = max(1, count)
        self._ends, self.steps = ends, min(ends.values(), default=None)
        self.seconds = config.max_minutes and 60 * config.max_minutes
        self.patience = config.patience

    def reached(self, step: int, seconds: float) -> str:
        """The keys that end a run after `step` steps which took `seconds`, or nothing."""
        keys = [key for key, end in self._ends.items() if step >= end]
        is_late = self.seconds is not None and seconds >= self.seconds
        return " and ".join(keys + ["trainer.max_minutes"] * is_late)


class Progress:
    """How far a run is. It follows rank 0's clock, so all ranks agree on the learning rate and on
    the last step.

    Args:
        step, seconds: What earlier starts of the run have done and taken.
        began: When this start began, by `time.time`, which all processes of a machine share.

    Attributes:
        pace: The mean seconds from one step to the next, or 0 while that is unknown.
        best_step, validated_step: Those of the best validation and of the latest.
    """

    def __init__(
        self, limits: Limits, step: int = 0, seconds: float = 0.0, began: float | None = None
    ) -> None:
        self.limits, self.step, self.seconds, self.pace = limits, step, seconds, 0.0
        waited = max(0, time.time() - began) if began else 0
        self._zero = time.monotonic() - waited - seconds
        self._first_step, self._second_began = step, 0.0
        self.best_step: int | None = None
        self.validated_step = 0

    def read_clock(self) -> float:
        return time.monotonic() - self._zero

    def count_step(self, began: float) -> None:
        """Count a step that began when rank 0's clock read `began`.

        `seconds` is then when it should end, or the limit if no other step would fit.
        """
        timed = self.step - self._first_step - 1  # not the first step, which may compile
        if timed == 0:
            self._second_began = began
        self.pace = (began - self._second_began) / timed if timed > 0 else 0.0
        self.step, self.seconds = self.step + 1, began + self.pace
        if self.limits.seconds and self.seconds + self.pace >= self.limits.seconds:
            self.seconds = self.limits.seconds

    @property
    def reached(self) -> str:
        """The keys that end the run now, or nothing."""
        waited = 0 if self.best_step is None else self.validated_step - self.best_step
        has_stalled = waited >= (self.limits.patience or math.inf)
        ends = self.limits.reached(self.step, self.seconds)
        return "trainer.patience" if has_stalled and not ends else ends

    @property
    def has_steady_pace(self) -> bool:
        return self.pace > 0 and self.step - self._first_step >= _STEPS_FOR_A_STEADY_PACE

    @property
    def steps_left(self) -> float:
        """A limit of time counts only once the pace is steady."""
        by_steps = self.limits.steps - self.step if self.limits.steps else math.inf
        return min(by_steps, self._time_left / self.pace) if self.has_steady_pace else by_steps

    @property
    def seconds_left(self) -> float:
        if not self.limits.steps:
            return self._time_left
        return min(self._time_left, self.pace * (self.limits.steps - self.step))

    @property
    def share_of_time_left(self) -> float:
        return self._time_left / self.limits.seconds if self.limits.seconds else 1.0

    @property
    def _time_left(self) -> float:
        return max(0, (self.limits.seconds or math.inf) - self.seconds)
