"""A plain GPT in nanoGPT's style, as the task `gpt`.

It has learned positions, pre-norm blocks of fused attention and GELU, no biases, and tied
embeddings. As a task it gets our trainer, with its tokenizers, Muon, precision and allocator.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from revformer import register
from revformer.kernels.linear import linear
from revformer.runs.config import RunConfig
from revformer.runs.tasks.built_in import LanguageModelling


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(dim, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(dim, 3 * dim, False), nn.Linear(dim, dim, False)
        self.up, self.down = nn.Linear(dim, 4 * dim, False), nn.Linear(4 * dim, dim, False)

    def forward(self, x: Tensor) -> Tensor:
        heads = linear(self.qkv, self.norms[0](x)).unflatten(2, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.dropout(linear(self.out, attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(linear(self.down, F.gelu(linear(self.up, self.norms[1](x)))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, length: int, dim: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, dim), nn.Embedding(length, dim)
        self.blocks = nn.Sequential(*(Block(dim, dim // 32, dropout) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(dim, bias=False), nn.Linear(dim, vocab_size, False)
        self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                is_residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * depth) ** (0.5 * is_residual))

    def forward(self, tokens: Tensor, targets: Tensor, reduction: str) -> Tensor:
        x = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        logits = linear(self.head, self.norm(self.blocks(x))).flatten(0, 1)
        return F.cross_entropy(logits.float(), targets.flatten(), reduction=reduction)


@register("task", "gpt")
class GPTTask(LanguageModelling):
    @classmethod
    def build_model(cls, config: RunConfig) -> nn.Module:
        model: Any = config.model
        return GPT(model.vocab_size, config.data.seq_len, model.dim, model.depth, model.dropout)

    def sample(self, model: Any) -> None:
        return None
