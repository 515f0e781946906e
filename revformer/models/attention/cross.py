"""A decoder's attention to its encoder."""

from torch import Tensor, nn

from revformer.attention.full import cross_attention
from revformer.attention.padding import as_mask
from revformer.kernels.layout import zero_padding
from revformer.kernels.linear import linear
from revformer.models.attention.base import join_heads, split_heads
from revformer.models.caches import LayerCache
from revformer.models.config import check_heads
from revformer.models.layers import trusted


@trusted
class CrossAttention(nn.Module):
    """Softmax attention from each token of `x` to all real tokens of a `context`.

    It maps `x` of shape `[batch, length, dim]` and a context `[batch, other_length, dim]` to the
    shape of `x`. `context_mask` is true at the context's real tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        head_dim: The size of a head; `dim // heads` by default.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.CrossAttention(64, heads=2)
        >>> layer(torch.randn(2, 10, 64), context=torch.randn(2, 100, 64)).shape
        torch.Size([2, 10, 64])
    """

    def __init__(
        self, dim: int, heads: int = 8, *, head_dim: int | None = None, attn_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.heads, self.attn_dropout = heads, attn_dropout
        inner = heads * check_heads(dim, heads, head_dim, rotary=False)
        self.query, self.key, self.value = (nn.Linear(dim, inner, bias=False) for _ in range(3))
        self.output = nn.Linear(inner, dim, bias=False)

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        context_mask: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        context_mask = as_mask(context_mask, context.shape[:2])
        if cache is not None and cache.context is not None:
            k, v = cache.context
        else:
            context = zero_padding(context, context_mask)
            k, v = (
                split_heads(linear(layer, context), self.heads) for layer in (self.key, self.value)
            )
            if cache is not None:
                cache.context = k, v
        dropout = self.attn_dropout if self.training else 0.0
        out = cross_attention(
            split_heads(linear(self.query, x), self.heads), k, v, context_mask, dropout
        )
        return linear(self.output, join_heads(out))
