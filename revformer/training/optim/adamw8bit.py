"""The optimizer `adamw8bit`: AdamW whose state takes two bytes for a weight, not eight."""

import torch
from torch import nn

from revformer.errors import ConfigError
from revformer.quantizing import import_bitsandbytes
from revformer.registry import declares, register
from revformer.torch_private import is_sharded
from revformer.training.optim.adamw import ADAMW_DEFAULTS, adamw
from revformer.training.optim.config import OptimConfig


@register("optimizer", "adamw8bit")
@declares(default_settings=ADAMW_DEFAULTS, takes_sparse_gradients=True)
def _build(model: nn.Module, config: OptimConfig) -> list[torch.optim.Optimizer]:
    trainable = [p for p in model.parameters() if p.requires_grad]
    if any(map(is_sharded, trainable)):
        raise ConfigError("optim.name=adamw8bit does not go with trainer.strategy=fsdp; unset one.")
    narrow = in_eight_bits(model)
    optimizers = adamw(model, [p for p in trainable if p not in narrow], config)
    if matrices := [p for p in trainable if p in narrow]:
        kind = import_bitsandbytes("optim.name=adamw8bit").optim.AdamW8bit
        betas = config.beta1, config.beta2
        optimizers.append(kind(matrices, config.lr, betas, weight_decay=config.weight_decay))
    return optimizers


def in_eight_bits(model: nn.Module) -> set[nn.Parameter]:
    """The matrices, apart from embeddings: a rare token's moments would be rounded to nothing."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return {p for p in model.parameters() if p.dim() >= 2} - {table.weight for table in tables}
