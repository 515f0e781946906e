"""One label for a whole sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import ConfigError, require_at_least, require_choice
from revformer.models.config import ModelConfig
from revformer.models.head import cross_entropy
from revformer.models.stack import REFORMER
from revformer.models.token_model import REDUCTIONS, TokenModel


class SequenceClassifier(TokenModel):
    """Classifies the mean of a stack's outputs. The options are the fields of `ModelConfig`.

    Args:
        labels: The names of the classes, or their number.
    """

    def __init__(self, labels: int | Sequence[str], vocab_size: int = 256, **options: Any) -> None:
        options = REFORMER | {"causal": False} | options
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **options))
        if self.config.slice_len:
            raise ConfigError("Only language models train in slices; set model.slice_len to null.")
        if self.config.tie_embeddings:
            raise ConfigError("A classifier predicts no tokens; set model.tie_embeddings to false.")
        self.labels = [*map(str, range(labels) if isinstance(labels, int) else labels)]
        require_at_least(2, labels=len(self.labels))
        self.head = nn.Linear(self.config.dim, len(self.labels))

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return logits [batch, classes] or, given `targets` [batch], the loss in nats."""
        mask = as_mask(mask, tokens.shape)
        hidden = self.hidden_states(tokens, mask)
        count = tokens.shape[1] if mask is None else mask.sum(1, keepdim=True).clamp(min=1)
        wide = torch.promote_types(hidden.dtype, torch.float32)
        logits = self.head((hidden.sum(1, dtype=wide) / count).to(hidden.dtype))
        require_choice(REDUCTIONS, reduction=reduction)
        return logits if targets is None else cross_entropy(logits, targets.long(), reduction)
