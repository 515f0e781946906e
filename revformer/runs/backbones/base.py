"""What a run may ask of its model, whichever kind that is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import nn

from revformer.data.corpus import Corpus
from revformer.data.tokenizer import Tokenizer
from revformer.models.readouts import Readout
from revformer.runs.config import RunConfig
from revformer.runs.layers import Layer
from revformer.training.checkpoints.format import Checkpoint

# What a task takes a pretrained model for. None if it can take none.
Role = Literal["language model", "chat model", "classifier", "tagger"] | None
Build = Callable[[RunConfig], Any]  # a task's `build_model`


class SpecialTokens(NamedTuple):
    """The ids that a task wants beyond its tokenizer's, and those that it cannot do without."""

    wanted: int = 0
    required: int = 0


class Depth(NamedTuple):
    """How to extrapolate the cost of a shallow copy (a stand-in) to the whole model."""

    layers: int
    period: int  # the fewest first layers that hold one of each kind
    held: int  # the layers that keep what those of a stand-in keep for the backward pass
    extra_runs: float = 0.0  # forward passes that a step takes beyond those of a stand-in


class Labelled(NamedTuple):
    """The training split of a task with labels. Measurements count by their steps in time."""

    records: int
    tokens: int
    longest: int
    usual: int  # the length that nine in ten records keep to
    channels: int | None  # of measurements
    vocabulary: int
    is_tagged: bool
    has_classes: bool  # of which one is right for each record or word
    is_aligned: bool  # whether all records have one length
    template: list[int]  # as `model.template`, if they are variants of one sequence


class Plan(NamedTuple):
    """How a backbone is trained on such data."""

    settings: dict[str, Any]
    tokens: float  # that a run sees, within the limits below
    epochs: tuple[float, float]  # the fewest and the most
    fewest_steps: int  # which overrules those
    warmup: float  # the most steps of it


class Backbone(ABC):
    has_weights: ClassVar[bool]  # that are loaded, and not drawn at random
    unused_keys: ClassVar[frozenset[str]] = frozenset()  # settings that have no effect on it

    def __init__(self, config: RunConfig, role: Role) -> None:
        self.config, self.role = config, role

    @staticmethod
    def layers(values: Mapping[str, Any]) -> Iterable[Layer]:
        """The defaults and fixed values that this backbone adds to a run with these values."""
        return ()

    @abstractmethod
    def check(self, stated: Mapping[str, Any]) -> None:
        """Refuse settings that it cannot follow, and `stated` ones that would have no effect."""

    @abstractmethod
    def tokenizer(self, start: Checkpoint | None) -> Tokenizer:
        """For a run that goes on from `start`, or for a new one."""

    @abstractmethod
    def layers_for_data(
        self, tokenizer: Tokenizer | None, special: SpecialTokens | None, corpus: Corpus | None
    ) -> Iterable[Layer]:
        """The sizes that follow from the data, or from guesses if there is no `tokenizer`.

        Without `special`, the task has set the size of the vocabulary.
        """

    @abstractmethod
    def plan_for(self, data: Labelled) -> Plan: ...

    @abstractmethod
    def language_model(self) -> nn.Module: ...

    @abstractmethod
    def with_head(self, readout: Readout) -> nn.Module: ...

    def prepare_for_training(self, model: Any, device: torch.device) -> Iterable[Layer]:
        """Changes `model` in place, and returns the settings that only its weights could tell."""
        return ()

    def prepare_for_scoring(self, model: Any, device: torch.device) -> None:
        return None

    @abstractmethod
    def smaller_model(self) -> str:
        """Advice for a model that does not fit in memory."""

    def leaner_weights(self) -> Iterable[dict[str, Any]]:
        """Settings under which the same model takes less memory, the most exact first."""
        return ()

    def on_disk(self) -> dict[str, Any]:
        """The settings under which its weights stay in their files, if they may."""
        return {}

    @abstractmethod
    def skeleton(self, build: Build, depth: int | None = None) -> nn.Module:
        """The parameters of the model, or of its first `depth` layers, on the meta device."""

    def weight_bytes(self, skeleton: nn.Module) -> float:
        return sum(x.nbytes for x in (*skeleton.parameters(), *skeleton.buffers()))

    def bytes_read(self, skeleton: nn.Module) -> float:
        """From its files, for a forward and a backward pass."""
        return 0

    @abstractmethod
    def depth(self, skeleton: nn.Module) -> Depth: ...

    @abstractmethod
    def stand_in(self, build: Build, device: torch.device, depth: int | None) -> nn.Module:
        """Ready to train, with random weights and only its first `depth` layers, or all."""

    def spent(self, share: float, layers: int) -> float:
        """The part of `share` that a run can really spend between two stages of the budget."""
        return share

    @abstractmethod
    def stages_of_budget(self) -> tuple[dict[str, Any], ...]:
        """The settings that `model.memory=auto` equals as its budget grows, from none to any."""
