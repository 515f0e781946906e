"""The optimizer `muon`: Muon for the weights of hidden linear layers, and AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor, nn

from revformer.registry import register
from revformer.reversible.blocks import ReversibleBlock
from revformer.torch_private import is_sharded
from revformer.training.checkpoints.shards import shard_like
from revformer.training.optim.adamw import adamw
from revformer.training.optim.config import OptimConfig


@register("optimizer", "muon")
def _build(model: nn.Module, config: OptimConfig) -> list[torch.optim.Optimizer]:
    trainable, hidden = [p for p in model.parameters() if p.requires_grad], _hidden_matrices(model)
    matrices = [parameter for parameter in trainable if id(parameter) in hidden]
    rest = [parameter for parameter in trainable if id(parameter) not in hidden]
    optimizers: list[torch.optim.Optimizer] = [adamw(rest, config)] if rest else []
    if matrices:
        is_mixed = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        dtype = torch.bfloat16 if is_mixed else torch.float32
        optimizers.append(Muon(matrices, config.lr, config.weight_decay, dtype))
    return optimizers


def _hidden_matrices(model: nn.Module) -> set[int]:
    """Those inside reversible blocks or, in a model without any, all but the last layer's."""
    blocks: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, ReversibleBlock)
    ]
    layers = [m for root in blocks or [model] for m in root.modules() if isinstance(m, nn.Linear)]
    return {id(layer.weight) for layer in (layers if blocks else layers[:-1])}


class Muon(torch.optim.Muon):
    """`torch.optim.Muon` with its Newton-Schulz iteration in `dtype`, and on whole matrices.

    In bf16, a change in the last bit of a gradient changes the update by a percent, so runs on
    different numbers of ranks drift apart within a few steps. bf16 is also slow on many CPUs.
    A sharded matrix is gathered once, where torch's would communicate in every product.
    Updates are scaled to the size of AdamW's, so that one learning rate serves both.
    """

    def __init__(self, params: Any, lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, lr, weight_decay, adjust_lr_fn="match_rms_adamw")
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight.grad)
                state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
                direction = weight.grad.lerp(state["momentum_buffer"], group["momentum"])
                direction = direction.to(self._dtype)
                whole = direction.full_tensor() if is_sharded(direction) else direction
                update = shard_like(weight, _orthogonalise(whole, group))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape) ** 0.5)


def _orthogonalise(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=group["eps"])
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).contiguous()
