"""The kind `full`."""

from torch import Tensor

from revformer.attention.full import full_attention
from revformer.models.attention.base import SoftmaxAttention, shared_options
from revformer.models.config import ModelConfig
from revformer.models.layers import trusted
from revformer.registry import register


@trusted
class FullAttention(SoftmaxAttention):
    """Softmax attention to every token. Its time is quadratic in the length, and its memory linear.

    It maps `[batch, length, dim]` to the same shape, and takes a `mask` that is true at real
    tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.FullAttention(64, heads=2)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    can_cache = can_split = True

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        return full_attention(*heads, causal=self.causal, mask=mask, dropout=dropout)


@register("attention", "full")
def _build(config: ModelConfig, index: int) -> FullAttention:
    return FullAttention(**shared_options(config))
