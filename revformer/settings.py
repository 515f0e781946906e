"""The config's building blocks. All that a key allows stands on its field, as `Rules`."""

import re
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar, cast

from revformer.errors import (
    ConfigError,
    require_at_least,
    require_at_most,
    require_choice,
    require_probability,
)

T = TypeVar("T")

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # of a model on the Hugging Face hub

# What a run may change and still go on. "free" keys say how or where it runs, not which run it is.
# "by request" ones may change when the run is named with `resume`, and otherwise tell runs apart.
OnResume = Literal["fixed", "by request", "free"]


@dataclass(frozen=True, kw_only=True)
class Rules:
    default: Any = None
    least: float | None = None
    most: float | None = None
    choices: tuple[str, ...] = ()
    is_probability: bool = False
    resume: OnResume | None = None  # by default, as its section says
    is_text: bool = False  # free text, which the command line need not quote
    is_path: bool = False  # text too, and made absolute
    may_be_a_name: bool = False  # a path that may also be a word, or a name on the hub
    is_derived: bool = False  # None or "auto" asks for the value that follows from something else
    of_task: bool = False  # `init_from` inherits all of a model's keys, but these only in its task
    of_pretrained: bool = False  # one of the few `model.*` keys that apply to a pretrained model

    def check(self, key: str, value: Any) -> None:
        if self.least is not None:
            require_at_least(self.least, **{key: value})
        if self.most is not None:
            require_at_most(self.most, **{key: value})
        if self.choices:
            require_choice(self.choices, **{key: value})
        if self.is_probability:
            require_probability(**{key: value})


def setting(default: T, rules: Rules | None = None) -> T:
    """A field of a `Section`. A dict holds `Options`."""
    metadata = {"rules": replace(rules or Rules(), default=default)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Section:
    """Settings that are checked against their rules when they are made."""

    __slots__ = ("_is_frozen",)  # so that `vars` gives the settings alone

    _prefix: ClassVar[str] = ""
    _resume: ClassVar[OnResume] = "fixed"

    def __post_init__(self) -> None:
        for name, rules in _own_rules(cast(Any, type(self))).items():
            key, value = self._prefix + name, getattr(self, name)
            rules.check(key, value)
            if isinstance(rules.default, dict) and getattr(value, "_key", None) != key:
                setattr(self, name, Options(value, key))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_frozen", False):
            raise ConfigError(
                f"{self._prefix}{name} cannot change once a run's settings are decided; set it on "
                "the command line, or in the constructor of your task."
            )
        super().__setattr__(name, value)

    def freeze(self) -> None:
        """Also the sections in it. `dataclasses.replace` gives a copy that can change."""
        for value in vars(self).values():
            if isinstance(value, Section):
                value.freeze()
        self._is_frozen = True

    def origins(self) -> dict[str, str]:
        """Where the value of each key has come from, if that is known."""
        return {}


@cache
def _own_rules(section: Any) -> dict[str, Rules]:
    plain = [f for f in fields(section) if not is_dataclass(f.type)]
    found = {f.name: f.metadata.get("rules") or Rules(default=f.default) for f in plain}
    return {name: replace(r, resume=r.resume or section._resume) for name, r in found.items()}


def rules_of(section: Any) -> dict[str, Rules]:
    """Of a `Section` class and of the sections in it, by the keys of the command line."""
    found: dict[str, Rules] = {}
    for inner in fields(section):
        found |= rules_of(inner.type) if is_dataclass(inner.type) else {}
    return found | {section._prefix + name: rules for name, rules in _own_rules(section).items()}


def flatten(values: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one with dotted keys. The values of `keys` stay whole."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, dict) and f"{prefix}{name}" not in keys
        flat |= flatten(value, keys, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


class MissingOptionError(ConfigError, KeyError):
    __str__ = Exception.__str__  # KeyError would put quotes around the message


class Options(dict[str, Any]):
    """Free settings for users' parts. They note being read, so that a misspelt one shows."""

    def __init__(self, values: Any = (), key: str = "") -> None:
        super().__init__(values)
        self._key = key
        self._read: set[str] = set()

    def count_reads_with(self, other: "Options") -> None:
        """For a copy: what is read from it counts as read from `other` too."""
        self._read = other._read

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise MissingOptionError(
                f"A part needs {self._key}.{name}, which is not set; add +{self._key}.{name}=VALUE."
            )
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._read.add(str(name))
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:  # overridden, so that `**options` reads item by item
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def unread(self) -> list[str]:
        return [f"{self._key}.{name}" for name in self if name not in self._read]


def unread_options(section: Any) -> Iterator[str]:
    for value in vars(section).values():
        if isinstance(value, Options | Section):
            yield from value.unread() if isinstance(value, Options) else unread_options(value)
