"""The kind `full`."""

from torch import Tensor

from revformer.attention.full import full_attention
from revformer.models.attention.base import SelfAttention


class FullAttention(SelfAttention):
    """Softmax attention to every token."""

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return full_attention(*heads, causal=self.causal, mask=mask, dropout=dropout)
