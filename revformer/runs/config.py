"""All the settings of a run: what conf/ composes, and what a checkpoint stores."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from revformer.data.config import DataConfig
from revformer.errors import CheckpointError, ConfigError
from revformer.models.config import ModelConfig
from revformer.runs.tasks.config import TaskConfig
from revformer.training.checkpoints.format import Checkpoint
from revformer.training.config import TrainerConfig
from revformer.training.optim import OptimConfig
from revformer.training.reporting.wandb import WandbConfig


@dataclass
class RunConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    resume: str | None = None
    init_from: str | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.model.slice_len and self.trainer.strategy == "fsdp":
            raise ConfigError(
                "model.slice_len needs whole weights on each rank; use trainer.strategy=ddp."
            )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "RunConfig":
        sections: dict[str, Any] = {f.name: f.type for f in fields(cls) if is_dataclass(f.type)}
        return cls(**{k: sections[k](**v) if k in sections else v for k, v in values.items()})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunConfig":
        if "model" not in checkpoint.config:
            raise CheckpointError(
                f"{checkpoint.path} holds a model that was built in Python; build it again, and "
                "call revformer.load(path, model=model)."
            )
        try:
            return cls.from_dict(checkpoint.config)
        except TypeError as error:
            raise CheckpointError(
                f"{checkpoint.path} has a setting that this revformer does not know ({error}); "
                "upgrade it."
            ) from None

    def with_absolute_paths(self) -> "RunConfig":
        """So that a checkpoint finds its data from any working directory."""
        names = "path", "val_path", "tokenizer", "dir"
        given = {name: path for name in names if (path := getattr(self.data, name))}
        paths: dict[str, Any] = {n: str(Path(p).expanduser().absolute()) for n, p in given.items()}
        return replace(self, data=replace(self.data, **paths))
