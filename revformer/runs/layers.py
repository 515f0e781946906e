"""Layers of settings, and the one rule by which they become a run's values."""

from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import Any, NamedTuple

from revformer.settings import Rules

# The reasons of values that somebody has stated. All others are derived.
COMMAND_LINE, CONFIG_FILE, SWEEP = STATED = "the command line", "a config file", "the sweep"
BY_THE_TASK = "the task's own code"
LIMITS = "trainer.steps", "trainer.max_minutes", "trainer.max_epochs"


class Rank(IntEnum):
    """A later one overrules an earlier one."""

    DEFAULT = auto()
    OPTIMIZER = auto()
    TASK = auto()
    BACKBONE = auto()
    DATA = auto()
    INHERITED = auto()  # from the run that `init_from` names
    TUNING = auto()  # what differs for a run that starts from another's weights
    SAVED = auto()  # by an earlier start of this same run
    FILE = auto()
    COMMAND = auto()
    FACT = auto()  # what nobody can choose, such as the commit that a model's branch stands at
    EDIT = auto()  # what a user's task has written into its config, taken exactly as it is


class Layer(NamedTuple):
    rank: Rank
    reason: str  # completes "this value comes from ..."
    values: Mapping[str, Any]  # by dotted keys


class Setting(NamedTuple):
    value: Any
    origin: Layer


def merge(layers: Iterable[Layer], rules: Mapping[str, Rules]) -> dict[str, Setting]:
    """For each key, the value of the highest layer that has one. Options are merged one by one."""
    schema = Layer(Rank.DEFAULT, "the default", {})
    settings = derived = {key: Setting(own.default, schema) for key, own in rules.items()}
    for layer in sorted(layers, key=lambda layer: layer.rank):
        if layer.rank == Rank.EDIT:
            settings = settings | {key: Setting(x, layer) for key, x in layer.values.items()}
            continue
        settings = settings | _ended_by(layer, settings)
        for key, value in layer.values.items():
            asks = rules[key].is_derived and value in (None, "auto")
            own = Setting(_merged(settings[key].value, value), layer)
            settings[key] = derived[key] if asks else own
        derived = settings if layer.rank <= Rank.DATA else derived
    return settings


def _ended_by(layer: Layer, settings: dict[str, Setting]) -> dict[str, Setting]:
    """A limit on the run's length replaces the steps of lower layers, and all derived limits."""
    if not any(map(layer.values.get, LIMITS)):
        return {}
    lower = (key for key in (*LIMITS, "trainer.patience") if settings[key].origin.rank < layer.rank)
    weak = (k for k in lower if k == "trainer.steps" or settings[k].origin.reason not in STATED)
    return {key: Setting(None, layer) for key in weak if settings[key].value}


def _merged(lower: Any, higher: Any) -> Any:
    if not (isinstance(lower, dict) and isinstance(higher, dict)):
        return higher
    return lower | {name: _merged(lower.get(name), value) for name, value in higher.items()}
