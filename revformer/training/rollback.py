"""Undo what training passes have done to a model."""

from collections.abc import Callable

import torch
from torch import nn


def mark(model: nn.Module) -> Callable[[], None]:
    """Return a function that drops all gradients, and restores the buffers as they are now."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def start_over() -> None:
        model.zero_grad()
        for name, buffer in model.named_buffers():
            if name in before and buffer.shape == before[name].shape:
                buffer.copy_(before[name])

    return start_over
