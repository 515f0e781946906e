"""What a head's outputs mean, and their loss: classes, labels, numbers or tags."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import InputError, UnsupportedError, require_at_least, require_choice
from revformer.models.head import IGNORED, cross_entropy
from revformer.models.token_model import REDUCTIONS, checked_targets, reduce

_LEARNABLE_CENTRE = 5  # in standard deviations


class Readout(nn.Module, ABC):
    """It has no weights, and any body can carry it. `labels` names the outputs, or counts them.

    Attributes:
        smoothing: In training, this share of a class's target is spread over all classes.
        bias: With which a new head starts, or None.
    """

    is_per_token = False
    smoothing = 0.0
    bias: list[float] | None = None

    def __init__(self, labels: int | Sequence[str], least: int = 2) -> None:
        super().__init__()
        self.labels = [*map(str, range(labels) if isinstance(labels, int) else labels)]
        self.arguments: dict[str, Any] = {}  # those of a subclass's constructor, beside `labels`
        require_at_least(least, labels=len(self.labels))

    def on(
        self,
        model: Any,
        tokens: Tensor,
        mask: Tensor | None,
        targets: Tensor | None,
        reduction: str,
    ) -> Tensor:
        """The outputs of a model with `head_outputs` or, given `targets`, the loss."""
        require_choice(REDUCTIONS, reduction=reduction)
        mask = as_mask(mask, tokens.shape[:2])
        outputs = self.in_units(model.head_outputs(tokens, mask))
        return outputs if targets is None else self.loss(outputs, targets, mask, reduction)

    def apply_head(self, head: nn.Module, hidden: Tensor) -> Tensor:
        return head(hidden)

    @torch.no_grad()
    def start(self, head: nn.Linear) -> None:
        if self.bias is not None and head.bias is not None:
            head.bias.copy_(torch.tensor(self.bias))

    def in_units(self, outputs: Tensor) -> Tensor:
        return outputs

    def fold_into(self, head: nn.Linear) -> None:
        """Make `head` give by itself what `in_units` makes of its outputs."""

    @abstractmethod
    def loss(
        self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str
    ) -> Tensor: ...

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not (self.training and self.smoothing):
            return cross_entropy(logits, targets, "none")
        how: dict[str, Any] = {"ignore_index": IGNORED, "label_smoothing": self.smoothing}
        return F.cross_entropy(logits.float(), targets, reduction="none", **how)


class Classes(Readout):
    """Logits as [batch, classes]."""

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        losses = self._cross_entropy(outputs, targets := targets.long())
        return losses if reduction == "none" else reduce(losses.sum(), targets, reduction)


class Labels(Readout):
    """Logits as [batch, labels], of which each is yes or no. A record's loss is their sum."""

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        _require_alike(outputs, targets)
        each = F.binary_cross_entropy_with_logits(
            outputs.float(), targets.float(), reduction="none"
        )
        return _reduced(each.sum(1), reduction)


class Numbers(Readout):
    """[batch, numbers] in double precision.

    The head works in units of `spread` around `centre`, and so does the squared error.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, labels: int | Sequence[str], centre: Any = 0.0, spread: Any = 1.0) -> None:
        super().__init__(labels, least=1)
        self.arguments = {"centre": centre, "spread": spread}
        for name, values in self.arguments.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def apply_head(self, head: nn.Module, hidden: Tensor) -> Tensor:
        weight = next(head.parameters(), hidden)
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 has three digits
            return head(hidden.to(weight.dtype))

    def start(self, head: nn.Linear) -> None:
        """A head without a bias learns a small centre itself, so that `fold_into` is possible."""
        if head.bias is None and (self.centre.abs() <= _LEARNABLE_CENTRE * self.spread).all():
            self.centre.zero_()

    def in_units(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.spread + self.centre

    @torch.no_grad()
    def fold_into(self, head: nn.Linear) -> None:
        head.float()
        if head.bias is not None:
            head.bias.copy_(self.in_units(head.bias))
        elif self.centre.any():
            raise UnsupportedError(
                "This head has no bias to hold the mean of the targets, which is far from 0. Use "
                "--format onnx, or subtract the mean from the labels and train again."
            )
        head.weight.mul_(self.spread.reshape(-1, 1))

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        _require_alike(outputs, targets)
        errors = (outputs - targets.view_as(outputs)) / self.spread
        return _reduced(errors.square().mean(1).float(), reduction)


class Tags(Readout):
    """Logits as [batch, length, tags]. Targets of -100 and at padding are ignored."""

    is_per_token = True

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        targets = checked_targets(targets, outputs.shape[:2], mask, reduction)
        losses = self._cross_entropy(outputs.flatten(0, 1), targets.flatten()).view_as(targets)
        return losses if reduction == "none" else reduce(losses.sum(), targets, reduction)


def mean_of(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """Over the real tokens of each row. `hidden` is zero at padding."""
    count = hidden.shape[1] if mask is None else mask.sum(1, keepdim=True).clamp(min=1)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (hidden.sum(1, dtype=wide) / count).to(hidden.dtype)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


def _require_alike(outputs: Tensor, targets: Tensor) -> None:
    if targets.numel() != outputs.numel() or len(targets) != len(outputs):
        raise InputError(f"targets has shape {tuple(targets.shape)}; pass {(*outputs.shape,)}.")
