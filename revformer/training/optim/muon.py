"""The optimizer `muon`: Muon for the weights of hidden linear layers, and AdamW for the rest."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from revformer.kernels.layout import result_dtype
from revformer.registry import declares, register
from revformer.reversible.blocks import ReversibleBlock
from revformer.torch_private import foreach
from revformer.training.checkpoints.shards import gathered, shard_like
from revformer.training.optim.adamw import adamw
from revformer.training.optim.config import OptimConfig

# The numbers in one stack of matrices. On the CPU, larger stacks would fall out of the cache.
_MOST_STACKED = {"cpu": 1 << 18, "other": 1 << 24}


@register("optimizer", "muon")
@declares(takes_sparse_gradients=True)
def _build(model: nn.Module, config: OptimConfig) -> list[torch.optim.Optimizer]:
    trainable, hidden = [p for p in model.parameters() if p.requires_grad], _hidden_matrices(model)
    matrices = [parameter for parameter in trainable if id(parameter) in hidden]
    rest = [parameter for parameter in trainable if id(parameter) not in hidden]
    optimizers = adamw(model, rest, config)
    if matrices:
        dtype = result_dtype(matrices[0].new_empty(0, dtype=torch.float32))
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
            for weights in _stacks([p for p in group["params"] if p.grad is not None]):
                for weight in (weight for weight in weights if not self.state[weight]):
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                grads: Any = [weight.grad for weight in weights]
                momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
                foreach.lerp_(momenta, grads, 1 - group["momentum"])
                directions = foreach.lerp(grads, momenta, group["momentum"])
                whole = torch.stack([*map(gathered, directions)])
                updates = _orthogonalise(whole, group, self._dtype)
                size = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5
                foreach.mul_(weights, 1 - group["lr"] * group["weight_decay"])
                foreach.add_(weights, [*map(shard_like, weights, updates)], alpha=-size)


def _stacks(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group matrices of one shape, dtype and device, so that they share kernel launches."""
    alike: dict[Any, list[Tensor]] = {}
    for weight in weights:
        alike.setdefault((weight.shape, weight.dtype, weight.device), []).append(weight)
    for same in alike.values():
        count = max(1, _MOST_STACKED["cpu" if same[0].is_cpu else "other"] // same[0].numel())
        yield from (same[first : first + count] for first in range(0, len(same), count))


def _orthogonalise(matrices: Tensor, group: dict[str, Any], dtype: torch.dtype) -> Tensor:
    is_tall = matrices.shape[1] > matrices.shape[2]
    # Small gradients would vanish in fp16, so there the cast comes after the scaling.
    x = matrices if dtype == torch.float16 else matrices.to(dtype)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])).to(dtype)
    x, (a, b, c) = x.mT if is_tall else x, group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return matrices.copy_(x.mT if is_tall else x)
