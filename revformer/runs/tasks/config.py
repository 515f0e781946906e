from dataclasses import dataclass

from revformer.errors import ConfigError, require_at_least, require_choice

TASK_NAMES = ("lm", "mlm", "classification", "seq2seq", "duplication")


@dataclass
class TaskConfig:
    """docs/configuration.md explains each field."""

    name: str = "lm"
    mask_rate: float = 0.15
    source_field: str = "source"
    target_field: str = "target"
    label_field: str = "label"
    labels: list[str] | None = None

    def __post_init__(self) -> None:
        require_choice(TASK_NAMES, **{"task.name": self.name})
        if not 0 < self.mask_rate <= 1:
            raise ConfigError(f"task.mask_rate={self.mask_rate} is out of range; use 0.15, say.")


@dataclass(frozen=True)
class Scoring:
    """What a task validates on."""

    split: str = "val"
    limit: int | None = None  # of tokens
    stride: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, tokens=self.limit, stride=self.stride)
