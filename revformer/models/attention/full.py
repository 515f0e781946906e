"""The kind `full`."""

from torch import Tensor

from revformer.attention.full import full_attention
from revformer.models.attention.base import SoftmaxAttention, shared_options
from revformer.models.config import ModelConfig
from revformer.models.layers import trusted
from revformer.registry import register


@trusted
class FullAttention(SoftmaxAttention):
    """Softmax attention to every token."""

    can_cache = can_split = True

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return full_attention(*heads, causal=self.causal, mask=mask, dropout=dropout)


@register("attention", "full")
def _build(config: ModelConfig, index: int) -> FullAttention:
    return FullAttention(**shared_options(config))
