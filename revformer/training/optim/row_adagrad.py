"""The optimizer of n-gram tables, whose cost follows the rows that a step has read."""

from typing import Any

import torch
from torch import Tensor, nn

from revformer.models.ngrams import NgramEmbedding

_TINY = 1e-30  # keeps a row without any gradient from 0 / 0


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one sum of squares for each row.

    A row whose gradient is zero does not change, so sparse and dense gradients give the same step.
    """

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr, "scheduled": False})  # each row slows down by itself

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[table]):
                    state["sum"] = torch.zeros_like(table[:, :1], dtype=_wide(table))
                if table.grad.is_sparse:
                    grad = table.grad.coalesce()
                    rows, sums = grad.indices()[0], state["sum"]
                    update = _direction(grad.values(), own := sums[rows])
                    sums[rows] = own
                    table.index_add_(0, rows, update, alpha=-group["lr"])
                else:
                    table.add_(_direction(table.grad, state["sum"]), alpha=-group["lr"])


def _direction(grad: Tensor, sums: Tensor) -> Tensor:
    """Adds to `sums`."""
    sums += torch.linalg.vector_norm(grad, dim=1, keepdim=True, dtype=sums.dtype) ** 2
    return (grad * (sums / grad.shape[1] + _TINY).rsqrt()).to(grad.dtype)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def ngram_tables(model: nn.Module) -> list[Any]:
    """The embeddings that are trained."""
    tables = [t for m in model.modules() if isinstance(m, NgramEmbedding) for t in m.tables]
    return [t for t in tables if type(t) is nn.Embedding and t.weight.requires_grad]
