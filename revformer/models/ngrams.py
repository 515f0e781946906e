"""Embeddings of the latest few tokens, which a hash finds in a table. They take no matrix product.

The hash is part of the checkpoint format.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revformer.attention.padding import Packing
from revformer.models.caches import Carry, LayerCache
from revformer.models.documents import Packed
from revformer.models.layers import initialise
from revformer.models.sequence_shard import SequenceShard

# Small enough for no product to overflow int64, in PyTorch or in ONNX.
_PRIME, _FACTOR = 2**31 - 1, 1_583_458_089
_NOTHING = -1  # stands for the tokens before a document's first


class NgramEmbedding(nn.Module):
    """For each order n, a table with a row for each hash of a token and the n - 1 before it.

    The tables start at zero. In training, each row that is read is left out with the
    probability `dropout`.
    """

    def __init__(self, orders: Sequence[int], rows: int, dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.orders, self.rows, self.dropout = list(orders), rows, dropout
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.empty(rows, dim), freeze=False) for _ in orders
        )
        for table in self.tables:
            initialise(table, weight=partial(nn.init.constant_, val=0))

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        documents: Tensor | None = None,
        cache: LayerCache | Carry | None = None,
        shard: SequenceShard | None = None,
    ) -> Tensor:
        """[batch, length] -> [batch, length, dim], or the `shard` of that.

        Padding counts as absent. `cache` has the tokens before these, and gets the latest ones.
        """
        rows = self._find_rows(tokens, mask, documents, cache)
        rows = [*map(shard.cut, rows)] if shard else rows
        first, *others = map(self._read, self.tables, rows)
        return sum(others, first)

    def _read(self, table: nn.Module, rows: Tensor) -> Tensor:
        found = table(rows)
        if not (self.training and self.dropout):
            return found
        return found * F.dropout(found.new_ones(*rows.shape, 1), self.dropout)

    def _find_rows(
        self,
        tokens: Tensor,
        mask: Tensor | None,
        documents: Tensor | None,
        cache: LayerCache | Carry | None,
    ) -> list[Tensor]:
        if packing := None if mask is None else Packing(mask):
            tokens, mask = packing.pack(tokens), packing.mask
            documents = None if documents is None else packing.pack(documents)
        reach, length = max(self.orders) - 1, tokens.shape[1]
        window = _after_earlier(tokens, mask, reach, cache)
        positions = None if documents is None else Packed.of(documents, mask).positions
        hashes = [_mixed(tokens)]
        for distance in range(1, reach + 1):
            earlier = window.narrow(1, reach - distance, length)
            if positions is not None:
                earlier = earlier.masked_fill(positions < distance, _NOTHING)
            hashes.append(_mixed(hashes[-1] + earlier))
        rows = [hashes[order - 1] % self.rows for order in self.orders]
        return [*map(packing.unpack, rows)] if packing else rows


def _mixed(x: Tensor) -> Tensor:
    """Squared, since a linear hash would put the pairs of small ids on a coarse lattice."""
    x = (x + 1) * _FACTOR % _PRIME
    return x * x % _PRIME


def _after_earlier(
    tokens: Tensor, mask: Tensor | None, reach: int, cache: LayerCache | Carry | None
) -> Tensor:
    """[batch, reach + length]. `mask` has its padding at the end."""
    earlier = (
        cache.before.get("tokens") if isinstance(cache, Carry) else getattr(cache, "tokens", None)
    )
    if earlier is None:
        window = F.pad(tokens, (reach, 0), value=_NOTHING)
    else:
        window = torch.cat([earlier, tokens], 1)
    if cache is not None:
        lengths = tokens.shape[1] if mask is None else mask.sum(1, keepdim=True)
        places = lengths + torch.arange(reach, device=tokens.device)
        latest = window.gather(1, places.expand(len(tokens), -1))
        if isinstance(cache, Carry):
            cache.after["tokens"] = latest
        else:
            cache.tokens = latest
    return window
