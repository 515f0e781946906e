"""What the trainer needs to know of a problem."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from revformer.errors import InputTypeError, UnsupportedError


class Task(ABC):
    """What the `Trainer` needs to know of a problem: its batches and its loss.

    A batch is a tensor, or tuples, lists and dicts of them.

    Attributes:
        objective: The metric, lower being better, that picks the best checkpoint and ranks sweeps.
        fingerprint: Identifies the data. A run refuses to resume when it has changed.
        targets_per_example: A rough count, which keeps fp16 gradients in range from the start.
        progress_unit: What the loss counts, as the progress line calls it.

    Examples:
        >>> class Sums(revformer.Task):
        ...     def train_batch(self, indices):
        ...         return torch.randn(len(indices), 8)
        ...
        ...     def loss(self, model, x):
        ...         return (model(x)[:, 0] - x.sum(1)).square().sum(), len(x)
    """

    objective = "loss"
    fingerprint = ""
    targets_per_example = 1
    progress_unit = "tokens"

    @abstractmethod
    def train_batch(self, indices: range) -> Any:
        """The examples at these places in an endless sequence of training examples.

        Keep no state between calls. Torch's generator has been seeded for this batch.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | int]:
        """Call `model`, and return the summed loss and the number of terms in that sum."""

    def train_size(self) -> int:
        """The number of examples in an epoch, or 0 if they never repeat."""
        return 0

    def val_size(self) -> int:
        """The number of validation examples."""
        return 0

    def val_batch(self, indices: range) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has a val_size, so it needs a val_batch.")

    def lengths(self, indices: range, is_training: bool) -> Sequence[int] | None:
        """The tokens of each of these examples, for `trainer.micro_batch_tokens`."""
        return None

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Totals for one validation batch. Over all batches and ranks, numbers are added up, and
        lists are joined in the order of the examples."""
        loss, count = loss_and_count(self, model, batch)
        return {"loss": loss, "count": count}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        """A run logs those that are numbers. `evaluate` shows the others too."""
        return {"loss": totals["loss"] / max(totals["count"], 1)}

    def sample(self, model: nn.Module) -> Any:
        """Something for people to look at: a text, or a PIL image."""
        return None

    def _planned(self, seed: int, upcoming: Iterator[range]) -> AbstractContextManager[Any]:
        """Lasts for all training on a rank. `upcoming` is what `train_batch` will be asked for."""
        return nullcontext()


def loss_and_count(task: Task, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | int]:
    result: Any = task.loss(model, batch)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and torch.as_tensor(result[0]).numel() == 1):
        raise InputTypeError(
            f"The loss of {type(task).__name__} must be a pair: the sum over the batch as one "
            "number, and the count of its terms, as in `errors.sum(), errors.numel()`."
        )
    return result[0], result[1]
