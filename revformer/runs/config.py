"""All the settings of a run: what conf/ composes, and what a checkpoint stores."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from revformer.data.config import BPE, DataConfig
from revformer.errors import CheckpointError, ConfigError, require_at_least
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.settings import HUB_NAME, Rules, Section, flatten, rules_of, setting
from revformer.training.checkpoints.format import Checkpoint
from revformer.training.config import TrainerConfig
from revformer.training.optim.config import OptimConfig
from revformer.training.reporting.wandb import WandbConfig


@dataclass
class TaskConfig(Section):
    """docs/configuration.md explains each field."""

    _prefix = "task."

    name: str = "lm"
    mask_rate: float = 0.15
    replace_with: str = setting("data", Rules(choices=("data", "vocabulary")))
    eval_examples: int = setting(1000, Rules(least=1, resume="free"))
    source_field: str = setting("source", Rules(is_text=True))
    target_field: str = setting("target", Rules(is_text=True))
    label_field: str = setting("label", Rules(is_text=True))
    labels: list[str] | None = None
    options: dict[str, Any] = setting({})
    pairs: int = setting(16, Rules(least=1, most=2**16))
    pair_span: float = setting(0.0, Rules(least=0, most=1))
    query_span: float = setting(0.5, Rules(least=0, most=1))
    label_fields: list[str] | None = None
    scaling: list[list[float]] | None = None  # the means of a regression, and the deviations

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mask_rate <= 1:
            raise ConfigError(f"task.mask_rate={self.mask_rate} is out of range; use 0.15, say.")


@dataclass(frozen=True)
class Scoring:
    """What a task validates on."""

    split: str = "val"
    limit: int | None = None  # of tokens
    stride: int | None = None
    contexts: tuple[int, ...] = ()  # lengths that score the same tokens; data.seq_len is one
    by_position: bool = False
    trained_on: str = ""  # the fingerprint of the data, in a run that goes on or is evaluated

    def __post_init__(self) -> None:
        require_at_least(1, tokens=self.limit, stride=self.stride)


@dataclass
class RunConfig(Section):
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    resume: str | None = setting(None, Rules(is_text=True, resume="free"))
    init_from: str | None = setting(None, Rules(is_text=True, resume="by request"))
    dry_run: bool = False
    imports: list[str] = setting([], Rules(resume="free"))

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value in (
            ("model.pretrained", self.model.pretrained),
            ("data.isolate_documents", self.data.isolate_documents),
        ):
            if value and self.trainer.sequence_ranks > 1:
                raise ConfigError(f"trainer.sequence_ranks does not go with {key}; unset one.")
        if self.model.base_dtype in QUANTIZED and self.trainer.strategy == "fsdp":
            raise ConfigError(
                f"FSDP cannot shard model.base_dtype={self.model.base_dtype}; use bf16, or "
                "trainer.strategy=ddp."
            )

    @classmethod
    def from_keys(cls, values: dict[str, Any]) -> "RunConfig":
        """From dotted keys. Those that are absent take their defaults."""

        def within(section: str) -> dict[str, Any]:
            parts = ((key.rpartition("."), value) for key, value in values.items())
            return {name: value for (prefix, _, name), value in parts if prefix == section}

        sections: dict[str, Any] = {f.name: f.type for f in fields(cls) if is_dataclass(f.type)}
        return cls(**{name: kind(**within(name)) for name, kind in sections.items()}, **within(""))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunConfig":
        """To use the model: without the optimizer, whose part may not be loaded."""
        unneeded = "optim.name", "imports"
        return cls.from_keys({k: v for k, v in saved_keys(checkpoint).items() if k not in unneeded})

    def as_keys(self) -> dict[str, Any]:
        return flatten(asdict(self), RULES)

    def with_absolute_paths(self) -> "RunConfig":
        """So that a checkpoint finds its data from any working directory."""
        paths = {
            key: str(Path(value).expanduser().absolute())
            for key, value in self.as_keys().items()
            if RULES[key].is_path and value
            if not (RULES[key].may_be_a_name and (value == BPE or is_on_hub(value)))
        }
        return RunConfig.from_keys(self.as_keys() | paths)


RULES = rules_of(RunConfig)


def is_on_hub(name: str) -> bool:
    """Whether this looks like a name on the Hugging Face hub, and nothing here has that name."""
    is_name = HUB_NAME.fullmatch(name) and not name.lower().endswith(".json")
    return bool(is_name) and not Path(name).exists()


def saved_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of a run that was built from a config, with defaults for newer keys."""
    if not checkpoint.is_from_config:
        raise CheckpointError(
            f"{checkpoint.path} holds a model that was built in Python; build it again, and "
            "call revformer.load(path, model=model)."
        )
    values = flatten(checkpoint.config, RULES)
    for key in sorted(values.keys() - RULES.keys()):
        raise CheckpointError(
            f"{checkpoint.path} has the setting {key}, which this revformer does not know; "
            "upgrade it."
        )
    return {key: deepcopy(rules.default) for key, rules in RULES.items()} | values
