"""The optimizer `adamw`."""

import torch
from torch import nn

from revformer.models.token_model import TokenModel
from revformer.registry import declares, register
from revformer.training.optim.config import OptimConfig
from revformer.training.optim.row_adagrad import RowAdagrad, ngram_tables

ADAMW_DEFAULTS = {"optim.lr": 6e-3}


@register("optimizer", "adamw")
@declares(default_settings=ADAMW_DEFAULTS, takes_sparse_gradients=True)
def _build(model: nn.Module, config: OptimConfig) -> list[torch.optim.Optimizer]:
    return adamw(model, [p for p in model.parameters() if p.requires_grad], config)


def adamw(
    model: nn.Module, parameters: list[nn.Parameter], config: OptimConfig
) -> list[torch.optim.Optimizer]:
    """Norms and biases do not decay. Among `parameters`, n-gram tables go to their own optimizer.

    Embeddings and a new head have learning rates of their own, and decay by as much in a step as
    other matrices.
    """
    tables = {table.weight for table in ngram_tables(model)}
    ratios = [
        (ratio, own)
        for ratio, own in (
            (config.embedding_lr_ratio, _input_embeddings(model)),
            (config.head_lr_ratio, new_head(model)),
        )
        if ratio != 1
    ]
    apart = tables.union(*(own for _, own in ratios))
    rest = [p for p in parameters if p not in apart]
    groups: list[dict] = [
        {"params": [p for p in rest if p.dim() >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in rest if p.dim() < 2], "weight_decay": 0.0},
    ]
    for ratio, own in ratios:
        if chosen := [p for p in parameters if p in own]:
            decay = config.weight_decay / ratio
            groups.append({"params": chosen, "lr": config.lr * ratio, "weight_decay": decay})
    optimizers: list[torch.optim.Optimizer] = []
    if any(group["params"] for group in groups):
        betas = config.beta1, config.beta2
        optimizers.append(torch.optim.AdamW(groups, config.lr, betas, fused=True))
    if chosen := [p for p in parameters if p in tables]:
        optimizers.append(RowAdagrad(chosen, config.lr * config.ngram_lr_ratio))
    return optimizers


def new_head(model: nn.Module) -> set[torch.Tensor]:
    """The parameters that a pretrained model has been given for its task."""
    return {p for module in getattr(model, "head_modules", ()) for p in module.parameters()}


def _input_embeddings(model: nn.Module) -> set[torch.Tensor]:
    """Of our own models, unless they are the output layer too."""
    ours = (m for m in model.modules() if isinstance(m, TokenModel))
    return {p for m in ours if not m.config.tie_embeddings for p in m.embedding.parameters()}
