from dataclasses import dataclass

from revformer.errors import require_at_least, require_choice

TASK_NAMES = ("lm",)


@dataclass
class TaskConfig:
    """docs/configuration.md explains each field."""

    name: str = "lm"

    def __post_init__(self) -> None:
        require_choice(TASK_NAMES, **{"task.name": self.name})


@dataclass(frozen=True)
class Scoring:
    """What a task validates on."""

    split: str = "val"
    limit: int | None = None  # of tokens
    stride: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, tokens=self.limit, stride=self.stride)
