"""The parts that a config can name. Ours are registered exactly as users' are."""

import pkgutil
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, TypeVar, get_args

from revformer.errors import ConfigError, InputTypeError, require_choice

Kind = Literal["attention", "feed_forward", "optimizer", "task"]
Factory = TypeVar("Factory", bound=Callable[..., Any])

_parts: dict[str, dict[str, Any]] = {kind: {} for kind in get_args(Kind)}


def register(kind: Kind, name: str) -> Callable[[Factory], Factory]:
    """A decorator that makes a class or a function available to configs under a name.

    - "attention", for `model.pattern`: `(config, index)` gives a module of `(x, mask=None)`.
    - "feed_forward", for `model.feed_forward`: `(config, index)` gives a module of `(x)`.
    - "optimizer", for `optim.name`: `(model, config)` gives one optimizer or a list.
    - "task", for `task.name`: `(config)` gives a `Task`, and `build_model(config)` its model.

    Args:
        kind: One of those four.
        name: The value by which a config chooses the part.

    Examples:
        >>> @revformer.register("feed_forward", "one_layer")
        ... def build(config, index):
        ...     return nn.Linear(config.dim, config.dim)
        >>> model = revformer.ReformerLM(dim=64, depth=2, heads=2, feed_forward="one_layer")
    """
    require_choice(get_args(Kind), kind=kind)
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name, re.ASCII)):
        raise ConfigError(f"{name!r} cannot name a part; use letters, digits, _ and -.")

    def add(factory: Factory) -> Factory:
        if not callable(factory):
            raise InputTypeError(f"The {kind} {name} must be a class or a function.")
        # A notebook's cell that runs again, or a reloaded module, may replace its own part.
        if _origin(taken := _parts[kind].get(name, factory)) != _origin(factory):
            raise ConfigError(
                f"The {kind} {name} is already {_origin(taken)}; choose another name."
            )
        _parts[kind][name] = factory
        return factory

    return add


def declares(**attributes: Any) -> Callable[[Factory], Factory]:
    """Gives a part that is a function what a class would state as its class attributes."""

    def add(factory: Factory) -> Factory:
        vars(factory).update(attributes)
        return factory

    return add


def find_part(kind: Kind, name: str, key: str) -> Any:
    """`key` is the setting that gave the name."""
    if name not in _parts[kind]:
        raise ConfigError(
            f"{key}={name} is unknown; use one of {', '.join(sorted(_parts[kind]))}. If it is a "
            "part of your own, load its module: imports=[MODULE] for train, --import MODULE for "
            "the other commands, or a plain import in Python."
        )
    return _parts[kind][name]


def register_folder(package: str) -> None:
    """Import every module of one of our packages, so that a new part there is one file."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


def _origin(factory: Any) -> str:
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}.{named.__qualname__}".replace("__mp_main__", "__main__")
