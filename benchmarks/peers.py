"""Other libraries' language models, and ordinary ones, behind the call of ours."""

import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from revformer import ReformerLM, ReversibleBlock, ReversibleSequence


def require(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        sys.exit(f"error: This needs {', '.join(missing)}; run `make peers`.")


class Peer(nn.Module):
    """Pads to a multiple of `block`, as the peers demand, and adds the loss."""

    def __init__(
        self, model: nn.Module, block: int = 1, logits: Callable = lambda out: out
    ) -> None:
        super().__init__()
        self.model, self.block, self.logits = model, block, logits

    def forward(
        self,
        tokens: Tensor,
        mask: None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        length = tokens.shape[1]
        logits = self.logits(self.model(F.pad(tokens, (0, -length % self.block))))[:, :length]
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction=reduction)


def reformer_pytorch(dim: int, depth: int, heads: int, length: int, **options: Any) -> Peer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from reformer_pytorch import ReformerLM as Theirs

    options = {"bucket_size": 64, "n_hashes": 4, "ff_chunks": 1} | options
    model = Theirs(256, dim, depth, length, heads, dim // heads, causal=True, **options)
    return Peer(model, 2 * options["bucket_size"])


def performer_pytorch(dim: int, depth: int, heads: int, length: int, **options: Any) -> Peer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from performer_pytorch import PerformerLM as Theirs

    sizes = {"dim": dim, "depth": depth, "heads": heads, "dim_head": dim // heads}
    options = {"nb_features": 256, "reversible": True} | options
    return Peer(Theirs(num_tokens=256, max_seq_len=length, causal=True, **sizes, **options))


def transformers_reformer(dim: int, depth: int, heads: int, length: int) -> Peer:
    from transformers import ReformerConfig, ReformerModelWithLMHead

    config = ReformerConfig(
        vocab_size=256,
        hidden_size=dim,
        num_attention_heads=heads,
        attention_head_size=dim // heads,
        feed_forward_size=4 * dim,
        attn_layers=["lsh"] * depth,
        num_hashes=4,
        num_buckets=length // 64,
        lsh_attn_chunk_length=64,
        max_position_embeddings=length,
        axial_pos_embds=False,
        hidden_dropout_prob=0.0,
        is_decoder=True,
        use_cache=False,
    )
    return Peer(ReformerModelWithLMHead(config), 64, lambda out: out.logits)


class _Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.attention = _Attention(dim, heads)
        up, down = nn.Linear(dim, 4 * dim, bias=False), nn.Linear(4 * dim, dim, bias=False)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class _Checkpointed(_Block):
    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(super().forward, x, use_reentrant=False)


def fused_attention(dim: int, depth: int, heads: int, length: int, checkpointed: bool) -> Peer:
    """What plain PyTorch offers: a pre-norm Transformer on `scaled_dot_product_attention`."""
    blocks = [(_Checkpointed if checkpointed else _Block)(dim, heads) for _ in range(depth)]
    return _language_model(dim, *blocks)


class _GatedDeltaNet(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        from fla.layers import GatedDeltaNet

        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.layer = GatedDeltaNet(dim, expand_v=1, head_dim=dim // heads, num_heads=heads)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self.norm(x))[0]


def flash_linear_attention(dim: int, depth: int, heads: int, length: int) -> Peer:
    """Its own gated delta layer in an ordinary Transformer. It needs a GPU."""
    blocks = [_Block(dim, heads) for _ in range(depth)]
    for block in blocks:
        block.attention = _GatedDeltaNet(dim, heads)
    return _language_model(dim, *blocks)


def reversible_fused_attention(dim: int, depth: int, heads: int) -> Peer:
    """The same sublayers on our engine."""
    blocks = (_Block(dim, heads) for _ in range(depth))
    stack = ReversibleSequence(ReversibleBlock(b.attention, b.feed_forward) for b in blocks)
    return _language_model(dim, stack)


def _language_model(dim: int, *body: nn.Module) -> Peer:
    ends = nn.LayerNorm(dim), nn.Linear(dim, 256)
    return Peer(nn.Sequential(nn.Embedding(256, dim), *body, *ends))


class _OneStream(nn.ModuleList):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        for sublayer in self:
            x = x + sublayer(x)
        return x


def ordinary_transformer(**options: Any) -> nn.Module:
    """Our own layers on one residual stream, so that only reversibility differs."""
    model: Any = ReformerLM(pattern=["full"], **options)
    model.stack.layers = _OneStream(s for block in model.stack.layers for s in (block.f, block.g))
    return model
