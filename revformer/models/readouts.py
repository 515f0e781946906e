"""From hidden states and a linear head to classes, numbers or tags. Any body can carry these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import InputError, require_at_least, require_choice
from revformer.models.head import cross_entropy
from revformer.models.token_model import REDUCTIONS, checked_targets, reduce


class Readout(nn.Module):
    """It has no weights. `labels` names the head's outputs, or counts them."""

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
        """The outputs of a model with `hidden_states` and `head` or, given `targets`, the loss."""
        require_choice(REDUCTIONS, reduction=reduction)
        mask = as_mask(mask, tokens.shape)
        hidden = model.hidden_states(tokens, mask)
        outputs = self.outputs(model.head, hidden, mask)
        return outputs if targets is None else self.loss(outputs, targets, mask, reduction)

    def outputs(self, head: nn.Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        return head(_mean(hidden, mask))

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        return cross_entropy(outputs, targets.long(), reduction)


class Classes(Readout):
    """Logits as [batch, classes], from the mean of the hidden states."""


class Numbers(Readout):
    """[batch, numbers] in double precision, from the mean of the hidden states.

    The head works in units of `spread` around `centre`, and so does the squared error.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, labels: int | Sequence[str], centre: Any = 0.0, spread: Any = 1.0) -> None:
        super().__init__(labels, least=1)
        self.arguments = {"centre": centre, "spread": spread}
        for name, values in self.arguments.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def outputs(self, head: nn.Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        weight = next(head.parameters(), hidden)
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 has three digits
            return head(_mean(hidden, mask).to(weight.dtype)).double() * self.spread + self.centre

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        if targets.numel() != outputs.numel() or len(targets) != len(outputs):
            raise InputError(f"targets has shape {tuple(targets.shape)}; pass {(*outputs.shape,)}.")
        losses = ((outputs - targets.view_as(outputs)) / self.spread).square().mean(1).float()
        return losses if reduction == "none" else getattr(losses, reduction)()


class Tags(Readout):
    """Logits as [batch, length, tags]. Targets of -100 and at padding are ignored."""

    def outputs(self, head: nn.Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        return head(hidden)

    def loss(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
        targets = checked_targets(targets, outputs.shape[:2], mask, reduction)
        losses = cross_entropy(outputs.flatten(0, 1), targets.flatten(), "none").view_as(targets)
        return losses if reduction == "none" else reduce(losses.sum(), targets, reduction)


def _mean(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """`hidden` is zero at padding."""
    count = hidden.shape[1] if mask is None else mask.sum(1, keepdim=True).clamp(min=1)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (hidden.sum(1, dtype=wide) / count).to(hidden.dtype)
