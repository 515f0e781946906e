"""The kind `delta`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.delta import delta_attention
from revformer.errors import require_at_least
from revformer.kernels.gates import gates
from revformer.kernels.layout import along
from revformer.kernels.linear import linears
from revformer.kernels.previous import add_previous_query
from revformer.models.attention.base import SelfAttention, shared_options
from revformer.models.caches import Carry
from revformer.models.config import ModelConfig
from revformer.models.documents import Packed
from revformer.models.layers import initialise, trusted
from revformer.registry import register

# A log-decay at which nothing is left in fp32, yet whose sums over a chunk stay accurate.
_FORGET_ALL = -104.0


@trusted
class DeltaAttention(SelfAttention):
    """The gated delta rule: each head reads and corrects a memory of fixed size, in linear time.

    A token's key is the query of the token before it, plus a projection of its own that starts
    small. So from the first step, a query finds what followed a similar context earlier on. It
    needs no positions.

    With `causal=False`, a second scan reads each row backwards, with the same projections. Half of
    a head's channels get the sum of the two, and half the difference, which tells left from right.

    It maps `[batch, length, dim]` to the same shape, and takes a `mask` that is true at real
    tokens.

    Args:
        dim: The width of the input and the output.
        heads: The number of heads.
        gate_noise: The standard deviation of noise on the gates' logits, in training. A gate that
            must stay shut then learns to do so with a margin, which holds at greater lengths.
        head_dim: The size of a head; `dim // heads` by default.
        causal: Whether a token sees only earlier ones.
        rotary: Whether queries and keys get rotary positions.
        conv_taps: The width of a depthwise convolution before the projections, or 0 for none.
        attn_dropout: Dropout on the attention weights.

    Examples:
        >>> layer = revformer.DeltaAttention(64, heads=2)
        >>> layer(torch.randn(2, 100, 64)).shape
        torch.Size([2, 100, 64])
    """

    can_split = True

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        rotary: bool = False,
        gate_noise: float = 2.0,
        head_dim: int | None = None,
        causal: bool = True,
        conv_taps: int = 0,
        attn_dropout: float = 0.0,
    ) -> None:
        super().__init__(
            dim,
            heads,
            head_dim=head_dim,
            causal=causal,
            rotary=rotary,
            conv_taps=conv_taps,
            attn_dropout=attn_dropout,
        )
        self.can_pack &= self.causal
        require_at_least(0, gate_noise=gate_noise)
        self.gate_noise = gate_noise
        self.gates = nn.Linear(dim, 2 * heads, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(2 * heads))
        self.reset_parameters()
        bound = 0.3 * dim**-0.5
        initialise(self.inputs[1], weight=partial(nn.init.uniform_, a=-bound, b=bound))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The heads start with memories from several hundred tokens long down to two."""
        self.gate_bias.zero_()[: self.heads] = torch.linspace(-6, 0, self.heads)

    def attend(self, heads: list[Tensor], mask: Tensor | None, dropout: float) -> Tensor:
        if self.causal:
            return self.step(heads, Carry(0, {}, {}), None, dropout)
        # Padding stays at the end of a mirrored row, where the scan cannot see it.
        both = [torch.cat([x, _mirrored(x, mask)]) for x in heads]
        out = self.step(both, Carry(0, {}, {}), None, dropout)
        forwards, backwards = out.unflatten(0, (2, -1)).unbind()
        signs = 1 - 2 * (torch.arange(out.shape[3], device=out.device) % 2).to(out.dtype)
        return torch.addcmul(forwards, _mirrored(backwards, mask), signs) * 0.5**0.5

    def step(
        self, heads: list[Tensor], carry: Carry, mask: Tensor | None, dropout: float
    ) -> Tensor:
        q, k, v, *both_gates = heads
        earlier = carry.before.get("query")
        if mask is None:
            carry.after["query"] = q[:, :, -1:].clone()
        else:  # each row's last real one
            first = torch.zeros_like(q[:, :, :1]) if earlier is None else earlier
            last = mask.sum(1)[:, None, None, None]
            carry.after["query"] = torch.cat([first, q], 2).take_along_dim(last, 2)
        out, carry.after["state"] = delta_attention(
            *add_previous_query(q, k, v, earlier, None),
            *both_gates,
            state=carry.before.get("state"),
            mask=mask,
            dropout=dropout,
        )
        return _normalised(out)

    def attend_packed(self, heads: list[Tensor], packed: Packed, dropout: float) -> Tensor:
        q, k, v, log_decay, rate = heads
        log_decay = log_decay.mT.masked_fill(packed.positions[..., None] == 0, _FORGET_ALL).mT
        q, k, v = add_previous_query(q, k, v, None, packed.starts)
        return _normalised(delta_attention(q, k, v, log_decay, rate, dropout=dropout)[0])

    def _project(self, x: Tensor, positions: Tensor | Packed | int) -> list[Tensor]:
        """Queries, the keys' own parts and values, the logarithm of the decay, and the rate."""
        *projections, logits = linears([*self.inputs, self.gates], x)
        noise, wide = None, torch.promote_types(x.dtype, torch.float32)
        if self.training and self.gate_noise:
            noise = torch.randn(logits.shape, dtype=wide, device=x.device)
        return [
            *self._as_heads(projections, positions),
            *gates(logits, self.gate_bias, noise, self.gate_noise),
        ]


def _mirrored(x: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, heads, length, ...] with each row's real tokens, which come first, in reverse."""
    if mask is None:
        return x.flip(2)
    places = torch.arange(x.shape[2], device=x.device)
    order = torch.where(mask, mask.sum(1, keepdim=True) - 1 - places, places)
    return x.gather(2, along(order, x, 2).expand_as(x))


def _normalised(heads: Tensor) -> Tensor:
    """The kernel works in fp32 by itself. A GPU's autocast would add two copies."""
    with torch.autocast(heads.device.type, enabled=False):
        return F.layer_norm(heads.transpose(1, 2), heads.shape[3:]).transpose(1, 2)


@register("attention", "delta")
def _build(config: ModelConfig, index: int) -> DeltaAttention:
    options = shared_options(config) | {"rotary": False}
    return DeltaAttention(gate_noise=config.gate_noise, **options)
