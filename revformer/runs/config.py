"""All the settings of a run: what conf/ composes, and what a checkpoint stores."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from revformer.data.config import BPE, BYTES, DataConfig
from revformer.errors import CheckpointError, ConfigError, require_at_least
from revformer.models.config import ModelConfig
from revformer.runs.layers import BY_THE_TASK, COMMAND_LINE, Layer, Rank, Setting, merge
from revformer.settings import HUB_NAME, Options, Rules, Section, flatten, rules_of, setting
from revformer.training.checkpoints.format import Checkpoint, as_json
from revformer.training.config import TrainerConfig
from revformer.training.optim.config import OptimConfig
from revformer.training.reporting.wandb import WandbConfig


@dataclass
class TaskConfig(Section):
    """The `task.*` keys: what a run learns from its data."""

    _prefix = "task."

    name: str = "lm"
    """The task: one of the `task` group, or one that you have registered."""
    mask_rate: float = 0.15
    """For `mlm`, the share of tokens that are masked."""
    replace_with: str = setting("data", Rules(choices=("data", "vocabulary")))
    """For `mlm`, where the random replacements come from."""
    eval_examples: int = setting(1000, Rules(least=1, resume="free"))
    """The fewest labelled or generated examples to validate on."""
    source_field: str = setting("source", Rules(is_text=True))
    """For `seq2seq`, the field of the input."""
    target_field: str = setting("target", Rules(is_text=True))
    """For `seq2seq`, the field of the output."""
    label_field: str = setting("label", Rules(is_text=True))
    """The field that holds a record's label or tags."""
    labels: list[str] | None = setting(None, Rules(is_derived=True))
    """The names of the classes, tags or outputs. They follow from the data."""
    options: dict[str, Any] = setting({})
    """Settings for your own task."""
    pairs: int = setting(16, Rules(least=1, most=2**16))
    """For `recall`, the number of keys and values."""
    pair_span: float = setting(0.0, Rules(least=0, most=1))
    """For `recall`, the first share of a sequence, in which the pairs lie."""
    query_span: float = setting(0.5, Rules(least=0, most=1))
    """For `recall`, the last share of a sequence, in which the queries lie."""
    label_fields: list[str] | None = None
    """A field for each of several numbers or labels."""
    scaling: list[list[float]] | None = setting(None, Rules(is_derived=True))
    """The means and the standard deviations of the numbers to predict, from the training split."""
    multi_label: bool = False
    """Whether each label is yes or no by itself. It follows from the data."""
    threshold: float = setting(0.3, Rules(least=0, most=1, resume="free"))
    """The probability above which one of several labels is predicted."""
    means: list[float] | None = setting(None, Rules(is_derived=True, resume="free"))
    """For the baseline: how common each label is in training, or the mean of each number."""
    smoothing: float = setting(0.0, Rules(is_probability=True))
    """Label smoothing: the share of a target that is spread over all classes."""
    objective: str = setting("loss", Rules(choices=("loss", "error"), resume="by request"))
    """What the best checkpoint has least of. `error` is one minus the accuracy or the F1, and is
    chosen for classes and tags.
    """
    tagged_tokens: str = setting("last", Rules(choices=("last", "ends", "all")))
    """The tokens of a word that learn its tag."""
    tags_words: bool = setting(False, Rules(resume="free"))
    """Whether `predict` splits a text into words, rather than characters."""
    overlap: float = setting(0.0, Rules(least=0, most=0.9))
    """The share that a tagger's windows have in common. A tagger takes 0.25."""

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
    """`of` makes a frozen one from layers, and only another layer gives it other values."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    """Decides the initial weights, the order of the data and the dropout masks."""
    resume: str | None = setting(None, Rules(is_text=True, resume="free"))
    """A run or a checkpoint to continue."""
    init_from: str | None = setting(None, Rules(is_text=True, resume="by request"))
    """A run or a checkpoint whose weights start a new run."""
    dry_run: bool = False
    """Only estimate the memory and the time."""
    imports: list[str] = setting([], Rules(resume="free"))
    """Modules or `.py` files that register your own parts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._layers: list[Layer] = []
        if self.data.isolate_documents and self.trainer.sequence_ranks > 1:
            raise ConfigError(
                "trainer.sequence_ranks does not go with data.isolate_documents; unset one."
            )

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> "RunConfig":
        return cls._built([*layers], None)

    @classmethod
    def from_keys(cls, values: dict[str, Any]) -> "RunConfig":
        """From dotted keys. Those that are absent take the defaults of the config classes."""
        return cls.of([Layer(Rank.COMMAND, COMMAND_LINE, values)])

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunConfig":
        """To use the model: without the optimizer, whose part may not be loaded."""
        return cls.of(saved_layers(checkpoint, RULES.keys() - {"optim.name", "imports"}))

    def given(self, *layers: Layer) -> "RunConfig":
        """The config that these further layers make. Each wins only where its rank does."""
        return self._built([*self._layers, *layers], self)

    def with_flags(self, values: dict[str, Any]) -> "RunConfig":
        return self.given(Layer(Rank.COMMAND, COMMAND_LINE, values))

    def draft(self) -> "RunConfig":
        """A copy that may change, for users' code and for models, which keep their settings."""
        return self._built(self._layers, self, is_frozen=False)

    def with_edits(self, draft: "RunConfig") -> "RunConfig":
        """With all that a user's code has changed in this `draft`."""
        before, now = as_json(self.as_keys()), draft.as_keys()
        edits = {key: value for key, value in now.items() if as_json(value) != before[key]}
        return self.given(Layer(Rank.EDIT, BY_THE_TASK, edits))

    def layers_beyond(self, earlier: "RunConfig") -> list[Layer]:
        """Those that were `given` to `earlier` to make this config."""
        return self._layers[len(earlier._layers) :]

    def settings(self) -> dict[str, Setting]:
        """Each key's value, and the layer that it has come from."""
        values, merged = self.as_keys(), merge(self._layers, RULES)
        return {key: Setting(value, merged[key].origin) for key, value in values.items()}

    def is_stated_against_default(self, key: str) -> bool:
        """Whether this command or its files give `key` another value than it would have had."""
        unstated = [layer for layer in self._layers if layer.rank < Rank.FILE]
        return values_of(unstated)[key] != values_of(self._layers)[key]

    def is_derived(self, key: str) -> bool:
        """Whether nobody has stated it, and no earlier start of this run has fixed it."""
        return merge(self._layers, RULES)[key].origin.rank < Rank.SAVED

    def origins(self) -> dict[str, str]:
        return {key: setting.origin.reason for key, setting in self.settings().items()}

    def as_keys(self) -> dict[str, Any]:
        return flatten(asdict(self), RULES)

    @classmethod
    def _built(
        cls, layers: list[Layer], earlier: "RunConfig | None", is_frozen: bool = True
    ) -> "RunConfig":
        """Options that are read from it count as read from the `earlier` config too."""
        values: dict[str, dict[str, Any]] = {}
        for key, value in deepcopy(values_of(layers)).items():
            section, _, name = key.rpartition(".")
            values.setdefault(section, {})[name] = value
        kinds: dict[str, Any] = {f.name: f.type for f in fields(cls) if is_dataclass(f.type)}
        config = cls(**{name: kind(**values[name]) for name, kind in kinds.items()}, **values[""])
        config._layers = layers
        for name in kinds if earlier else ():
            if isinstance(options := getattr(getattr(config, name), "options", None), Options):
                options.count_reads_with(getattr(earlier, name).options)
        if is_frozen:
            config.freeze()
        return config


RULES = rules_of(RunConfig)


def values_of(layers: Iterable[Layer]) -> dict[str, Any]:
    """Not yet checked. Paths are absolute, so that a checkpoint finds its data from anywhere."""
    values = {key: setting.value for key, setting in merge(layers, RULES).items()}
    for key, value in values.items():
        is_name = RULES[key].may_be_a_name and value and (value in (BPE, BYTES) or is_on_hub(value))
        if RULES[key].is_path and value and not is_name:
            values[key] = str(Path(value).expanduser().absolute())
    return values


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


def saved_reasons(checkpoint: Checkpoint) -> dict[str, str]:
    """The origin of each of its settings. A key that is newer than the run has its default."""
    stored = flatten(checkpoint.config, RULES)
    return {key: COMMAND_LINE if key in stored else "the default" for key in RULES} | dict(
        checkpoint.origins
    )


def saved_layers(checkpoint: Checkpoint, keys: Iterable[str]) -> list[Layer]:
    """These of its settings, each with the reason that it had when the run began."""
    saved, reasons = saved_keys(checkpoint), saved_reasons(checkpoint)
    by_reason: dict[str, dict[str, Any]] = {}
    for key in keys:
        by_reason.setdefault(reasons[key], {})[key] = saved[key]
    return [Layer(Rank.SAVED, reason, values) for reason, values in by_reason.items()]
