"""Try out what a module does, without leaving a trace."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from revformer.reversible.replay.recording import Recording


@contextmanager
def on_trial(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, gradients are off, and no trained weight is all zeros.

    A weight that starts at zero would hide whatever the module will come to do with it.
    """
    trained = [p for p in module.parameters() if p.requires_grad and type(p) is nn.Parameter]
    zeros = [(parameter, parameter.data) for parameter in trained if not parameter.any()]
    try:
        for parameter, data in zeros:
            parameter.data = noise_like(data) / 4
        with Recording(module, [device]).second_run(), torch.no_grad():
            yield
    finally:
        for parameter, data in zeros:
            parameter.data = data


def noise_like(x: Tensor, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(x.shape, generator=generator, device="cpu").to(x)
