"""Run a module experimentally, and restore its state and the RNG state afterwards."""

import torch
from torch import Tensor, nn

from revformer.reversible.replay.recording import Recording, lock_rng, set_gradients
from revformer.reversible.replay.undo import defer


def begin_trial(module: nn.Module, device: torch.device) -> None:
    """Until `undoing` ends, gradients are off, and no trained weight is all zeros.

    A weight that starts at zero would hide whatever the module will come to do with it.
    """
    lock_rng()
    for parameter in module.parameters():
        if parameter.requires_grad and type(parameter) is nn.Parameter and not parameter.any():
            defer(setattr, parameter, "data", parameter.data)
            parameter.data = noise_like(parameter.data) / 4
    Recording(module, [device]).restore()
    set_gradients(False)


def noise_like(x: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(x.shape, generator=generator, device="cpu").to(x)
