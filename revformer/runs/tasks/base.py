"""Each of our tasks joins an input, which gives examples, to an objective that learns them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading
from revformer.data.records import Record
from revformer.data.sampling import length_at
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.runs.backbones import Backbone, Role, backbone_of
from revformer.runs.backbones.base import SpecialTokens
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.rows import (
    Item,
    Results,
    mean_hidden_states,
    random_tokens,
    read_items,
    windows_of,
)
from revformer.runs.tasks.schedules import tuning_layers
from revformer.runs.tasks.supervised import with_defaults_for
from revformer.training.task import Task


class Sample(NamedTuple):
    tokens: Any  # an array, or two for a pair of texts
    label: Any


class Opened(NamedTuple):
    """An input's data. `layers` has the settings that follow from it."""

    tokenizer: Tokenizer
    fingerprint: str
    corpus: Corpus | None = None
    layers: Iterable[Layer] = ()


class Input(ABC):
    """Made once the settings are decided, around the data that `open` has given.

    Attributes:
        length: The tokens that may be scored in a typical example.
    """

    follows: ClassVar[tuple[str, ...]] = ()  # of start_len, isolate_documents and group_by_length
    length = 1

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        self.config, self.tokenizer, self.scoring = config, data.tokenizer, scoring

    @classmethod
    @abstractmethod
    def open(
        cls, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, goal: type["Objective"]
    ) -> Opened: ...

    @classmethod
    def count_examples(cls, config: RunConfig, data: Opened) -> int:
        """Roughly how many examples an epoch has, or 0 if they never repeat."""
        return 0

    @abstractmethod
    def train(self, indices: range) -> list[Any]: ...

    @abstractmethod
    def val(self, indices: range) -> list[Any]: ...

    @abstractmethod
    def val_size(self) -> int: ...

    def train_size(self) -> int:
        return 0

    def lengths(self, indices: range, is_training: bool) -> list[int] | None:
        """The tokens of each of these examples, if they differ."""
        return None

    def longest_row(self) -> int:
        """The tokens that some row is sure to have."""
        return self.config.data.seq_len

    def check_trainable(self) -> None:
        """Raise if the data, or the options for it, will not do for training."""
        self.train_size()

    def describe(self) -> str:
        """What has been read, for the start of a run."""
        return ""

    def training_length(self, indices: range) -> int:
        """The length of the rows into which these examples are cut, while the length grows."""
        data, step = self.config.data, indices[0] // self.config.trainer.batch_size
        return length_at(step, data.start_len or data.seq_len, data.seq_len, data.growth_steps or 1)


class Objective(ABC):
    """The model, its loss, its metrics and its predictions. A checkpoint is enough to make one."""

    metric, progress_unit = "loss", "tokens"
    takes_pairs = takes_measurements = False
    causal: ClassVar[bool | None] = None  # what model.causal must be
    special_tokens: ClassVar[SpecialTokens | None] = SpecialTokens(wanted=1)

    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring | None = None
    ) -> None:
        self.config, self.tokenizer, self.scoring = config, tokenizer, scoring or Scoring()

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> Reading:
        """The fields of a record."""
        return Reading(fields=config.data.text_fields)

    @classmethod
    def layers_before_reading(cls, config: RunConfig) -> Iterable[Layer]:
        """The settings that follow from the fields of the first record."""
        return ()

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterable[Layer]:
        """The settings that follow from the labels. Raises if those will not do."""
        return ()

    @classmethod
    def special_tokens_for(cls, data: Opened) -> SpecialTokens | None:
        return cls.special_tokens

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return backbone.language_model()

    @staticmethod
    def random_loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, targets=tokens)

    @abstractmethod
    def batch(self, samples: list[Any]) -> dict[str, Any]: ...

    def targets_in(self, length: int) -> int:
        """How many terms the loss has, roughly, for an example of this length."""
        return max(1, length // 2)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return model(**batch, reduction="sum"), (batch["targets"] != IGNORED).sum()

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        return dict(zip(["loss", "count"], self.loss(model, batch), strict=True))

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        count = max(totals["count"], 1)
        accuracy = {"accuracy": totals["correct"] / count} if "correct" in totals else {}
        return {"loss": totals["loss"] / count, **accuracy, "tokens": int(totals["count"])}

    def describe(self, corpus: Corpus) -> str:
        """What it adds to the input's description. It may also warn of trouble in training."""
        return ""

    def sample(self, model: Any, examples: Any) -> Any:
        """`examples` is the task's input."""
        return None

    def item_of(self, record: Record) -> Item:
        """For a prediction. Raises if the model cannot take this record."""
        return Item(record, *self.tokenizer.encode_whole(record.documents[0], record.row.place))

    def rows_of(self, tokens: np.ndarray) -> list[np.ndarray]:
        """The rows in which the model reads a record."""
        return windows_of(tokens, self.config, self.tokenizer)

    def embed(self, model: Any, items: list[Item]) -> Results:
        return mean_hidden_states(model, self.config, [self.rows_of(x.tokens) for x in items])

    def predict(self, model: Any, items: list[Any]) -> Results:
        """For each item, the fields of its line in the output."""
        return [{} for _ in items]


class JoinedTask(Task):
    """A built-in task. A subclass names its input, its objective and its default settings."""

    reads: ClassVar[type[Input]]
    learns: ClassVar[type[Objective]]
    default_settings: ClassVar[dict[str, Any]] = {}
    takes_pretrained_as: ClassVar[Role] = None

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        config = config.given(*self.learns.layers_before_reading(config))
        data = self.reads.open(config, tokenizer, scoring, self.learns)
        self.tokenizer, self.corpus = data.tokenizer, data.corpus
        self.fingerprint = data.fingerprint
        self.config = self.completed(config, data, scoring)
        self.input = self.reads(self.config, data, scoring)
        self.goal = self.learns(self.config, self.tokenizer, scoring)
        self.objective, self.progress_unit = self.goal.metric, self.goal.progress_unit
        self.targets_per_example = self.goal.targets_in(self.input.length)

    @classmethod
    def completed(cls, config: RunConfig, data: Opened | None, scoring: Scoring) -> RunConfig:
        """The config, with all that follows from the data. Without data, sizes are guessed."""

        def backbone() -> Backbone:
            return backbone_of(config, cls.takes_pretrained_as)

        config = config.given(Layer(Rank.DATA, "data.start_len", _growth(config)))
        if data is None:
            return config.given(*backbone().layers_for_data(None, SpecialTokens(), None))
        config = config.given(*data.layers)
        if data.corpus:
            config = config.given(*cls.learns.layers(config, data.corpus, scoring))
        if data.corpus and data.corpus.reading.label_field:
            config = with_defaults_for(config, data.corpus, backbone())
        special = cls.learns.special_tokens_for(data)
        config = config.given(*backbone().layers_for_data(data.tokenizer, special, data.corpus))
        return config.given(*tuning_layers(config, cls.reads.count_examples(config, data)))

    @classmethod
    def check(cls, config: RunConfig) -> None:
        """Refuse settings that it cannot follow, whatever the data."""
        name, causal = config.task.name, cls.learns.causal
        for key in {"start_len", "isolate_documents", "group_by_length"} - {*cls.reads.follows}:
            if getattr(config.data, key):
                raise ConfigError(f"task={name} has no use for data.{key}; unset it.")
        is_pair = len(config.data.text_fields) > 1
        if is_pair and not cls.learns.takes_pairs:
            raise ConfigError(f"task={name} reads no pairs; name one field in data.text_field.")
        wants_numbers = config.data.columns or config.data.numbers == "measurements"
        if wants_numbers and not cls.learns.takes_measurements:
            raise ConfigError(
                f"task={name} reads only tokens; unset data.columns and data.numbers."
            )
        if causal not in (None, config.model.causal):
            raise ConfigError(f"task={name} needs model.causal={str(causal).lower()}.")

    def describe(self) -> str:
        if not self.corpus:
            return ""
        read = self.input.describe() + self.goal.describe(self.corpus)
        return f"{read}\n{self.corpus.describe_copies()}".rstrip()

    def train_size(self) -> int:
        return self.input.train_size()

    def val_size(self) -> int:
        return self.input.val_size()

    def train_batch(self, indices: range) -> dict[str, Any]:
        return self.goal.batch(self.input.train(indices))

    def val_batch(self, indices: range) -> dict[str, Any]:
        return self.goal.batch(self.input.val(indices))

    def lengths(self, indices: range, is_training: bool) -> list[int] | None:
        return self.input.lengths(indices, is_training)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return self.goal.loss(model, batch)

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        return self.goal.measure(model, batch)

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        return self.goal.metrics(totals)

    def sample(self, model: nn.Module) -> Any:
        return self.goal.sample(model, self.input)

    @classmethod
    def build_model(cls, config: RunConfig) -> nn.Module:
        return cls.learns.build_model(backbone_of(config, cls.takes_pretrained_as))

    @classmethod
    def random_loss(cls, model: Any, config: RunConfig, batch_size: int, length: int) -> Tensor:
        return cls.learns.random_loss(model, random_tokens(model, config, batch_size, length))

    @classmethod
    def read_inputs(
        cls, config: RunConfig, tokenizer: Tokenizer, is_wanted: Callable[[int], bool]
    ) -> Iterator[Item | None]:
        reading, goal = cls.learns.reading(config, has_labels=False), cls.learns(config, tokenizer)
        return read_items(config, reading, goal.item_of, is_wanted)

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        return cls.learns(config, model.tokenizer).predict(model, items)

    @classmethod
    def embed(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        return cls.learns(config, model.tokenizer).embed(model, items)


def _growth(config: RunConfig) -> dict[str, Any]:
    """The step at which the length stops growing is saved, so that extending the run does not move
    it.
    """
    data, trainer = config.data, config.trainer
    if not data.start_len or data.growth_steps:
        return {"model.grow_buckets": bool(data.start_len)}
    if trainer.max_minutes or not trainer.steps:
        raise ConfigError(
            "The length grows by steps, and this run ends by time or by epochs; set "
            "data.growth_steps to the step at which data.start_len has grown in full."
        )
    return {"model.grow_buckets": True, "data.growth_steps": max(1, trainer.steps * 3 // 4)}
