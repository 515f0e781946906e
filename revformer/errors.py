"""The errors that revformer raises on purpose. Each names its cause and the way out."""


class RevformerError(Exception):
    """The base class of every error that revformer raises on purpose.

    Its message names the cause and the fix. The commands print it without a traceback.

    Examples:
        >>> try:
        ...     revformer.ReformerLM(dim=100, heads=8)
        ... except revformer.RevformerError as error:
        ...     print(error)
        model.dim=100 is not a multiple of model.heads=8; use dim=96 or dim=104.
    """


class ConfigError(RevformerError, ValueError):
    """A setting is misspelt, out of range or at odds with another.

    A run that would not fit in memory is refused with this error too.

    Examples:
        >>> revformer.TrainerConfig(batch_size=0)
        Traceback (most recent call last):
        revformer.errors.ConfigError: ...
    """


class DataError(RevformerError, ValueError):
    """The data is missing, unreadable or too short.

    The message names the file and, if it can, the line.

    Examples:
        >>> list(revformer.read_examples("absent.csv"))
        Traceback (most recent call last):
        revformer.errors.DataError: ...
    """


class CheckpointError(RevformerError, ValueError):
    """A checkpoint is missing or damaged, cannot be written, or belongs to another run.

    It is also raised if a file changes while a model streams its weights from it.

    Examples:
        >>> revformer.load("absent")
        Traceback (most recent call last):
        revformer.errors.CheckpointError: ...
    """


class DivergedError(RevformerError, RuntimeError):
    """The loss or the gradients are no longer finite.

    The step is not taken, and earlier checkpoints are intact. Lower the learning rate.

    Examples:
        >>> task = revformer.DatasetTask([1.0], None, lambda model, _: (model.bias.sum() / 0, 1))
        >>> revformer.Trainer(nn.Linear(1, 1), task, "diverged").fit()
        Traceback (most recent call last):
        revformer.errors.DivergedError: ...
    """


class StreamOverflowError(RevformerError, RuntimeError):
    """A value has left the range of the fixed-point streams.

    Lower `fraction_bits`, or normalise the input of each sublayer. Our `Trainer` widens the range
    by itself.

    Examples:
        >>> block = revformer.ReversibleBlock(nn.Identity(), nn.Identity())
        >>> revformer.ReversibleSequence([block] * 20)(torch.ones(1, 8))
        Traceback (most recent call last):
        revformer.errors.StreamOverflowError: ...
    """


class ReplayError(RevformerError, RuntimeError):
    """A module did not repeat its forward pass, so its gradients would be wrong.

    Usual causes are random numbers from outside torch, and a weight that changes between the
    forward and the backward pass.

    Examples:
        >>> block = revformer.ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8))
        >>> loss = revformer.ReversibleSequence([block])(torch.ones(1, 8)).sum()
        >>> _ = nn.init.zeros_(block.f.weight)
        >>> loss.backward()
        Traceback (most recent call last):
        revformer.errors.ReplayError: ...
    """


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
