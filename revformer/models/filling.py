"""What a masked model says of a text. Its mask is the second id after its tokenizer's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from revformer.data.output import short

_CHOICES = 5  # that are shown for each mask


def _log_chances(model: Any, rows: Tensor) -> Tensor:
    """At each mask of the rows, in their order."""
    rows, base = rows.to(next(model.parameters()).device), model.tokenizer.base_size
    return model.head(model.hidden_states(rows)[rows == base + 1]).double().log_softmax(1).cpu()


def fill_masks(model: Any, windows: list[np.ndarray]) -> dict[str, Any]:
    """Each mask is filled for itself, with all others still masked."""
    tokenizer, tokens, masks = model.tokenizer, [], []
    for row in map(torch.from_numpy, windows):
        if (is_mask := row == tokenizer.base_size + 1).any():
            chances = _log_chances(model, row[None])[:, : tokenizer.base_size].exp()
            best = chances.topk(min(_CHOICES, tokenizer.base_size))
            row[is_mask] = best.indices[:, 0]
            for values, ids in zip(best.values, best.indices.tolist(), strict=True):
                pairs = zip(ids, short(values.numpy()), strict=True)
                masks.append([{"token": tokenizer.decode([i]), "probability": p} for i, p in pairs])
        tokens += row.tolist()
    return {"filled": tokenizer.decode(tokens), "masks": masks}


def pseudo_likelihood(model: Any, windows: list[np.ndarray], batch_size: int) -> dict[str, Any]:
    """The sum of each token's log-probability when it alone is masked (Salazar et al. 2020)."""
    total, count = 0.0, sum(map(len, windows))
    for row in map(torch.from_numpy, windows):
        for places in torch.arange(len(row)).split(batch_size):
            copies = row.repeat(len(places), 1)
            copies[range(len(places)), places] = model.tokenizer.base_size + 1
            total += float(_log_chances(model, copies).gather(1, row[places, None]).sum())
    return {
        "pseudo_log_likelihood": total,
        "loss": -total / count if count else None,
        "tokens": count,
    }
