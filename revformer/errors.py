"""The errors that revformer raises on purpose. Each names its cause and the way out."""


class RevformerError(Exception):
    """Base class. The command-line tools print these without a traceback."""


class ConfigError(RevformerError, ValueError):
    """A setting is misspelt, out of range or at odds with another."""


class DataError(RevformerError, ValueError):
    """A corpus is missing, unreadable or too short."""


class CheckpointError(RevformerError, ValueError):
    """A checkpoint is missing or damaged, cannot be written, or belongs to another run."""


class DivergedError(RevformerError, RuntimeError):
    """The loss or the gradients are no longer finite."""


class StreamOverflowError(RevformerError, RuntimeError):
    """A value left the range of the fixed-point streams."""


class ReplayError(RevformerError, RuntimeError):
    """A module did not repeat its forward pass, so its gradients would be wrong."""


class InputError(RevformerError, ValueError):
    """An argument has the wrong shape or value."""


class InputTypeError(RevformerError, TypeError):
    """An argument, or what a user's module returned, has the wrong type."""


class TokenRangeError(RevformerError, IndexError):
    """A token lies outside the vocabulary."""


class UnsupportedError(RevformerError, NotImplementedError):
    """A part was asked for something that it does not offer."""


class KernelMemoryError(RevformerError, MemoryError):
    """A kernel could not get its work space."""


def require_at_least(minimum: float, **values: float | None) -> None:
    """Check named settings against a lower bound. None stands for a default and passes."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise ConfigError(f"{name}={value} is too small; use {minimum} or more.")


def require_at_most(maximum: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and value > maximum:
            raise ConfigError(f"{name}={value} is too large; the limit is {maximum:,}.")


def require_probability(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < 1:
            raise ConfigError(f"{name}={value} is out of range; use at least 0 and less than 1.")


def require_choice(choices: tuple[str, ...], **values: str) -> None:
    for name, value in values.items():
        if value not in choices:
            raise ConfigError(f"{name}={value} is unknown; use one of {', '.join(choices)}.")
