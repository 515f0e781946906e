"""The gates in plain PyTorch, which is also what the kernel must match."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The gates are lowered by these amounts, and cut off at zero. So a head can learn to neither forget
# nor write at all, and then keeps what it holds over any number of tokens.
LEAST_FORGETTING, LEAST_RATE = 1e-3, 0.03


def gates(
    logits: Tensor, bias: Tensor, noise: Tensor | None, spread: float
) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) + bias
    forget, write = (logits if noise is None else logits + spread * noise).chunk(2, 2)
    return -(F.softplus(forget) - LEAST_FORGETTING).relu(), (write.sigmoid() - LEAST_RATE).relu()


def gradient(decay: Tensor, rate: Tensor, grad_decay: Tensor, grad_rate: Tensor) -> Tensor:
    """That of the logits, from the gates' own values."""
    sigmoid = rate + LEAST_RATE
    forget = grad_decay * (decay - LEAST_FORGETTING).expm1() * (decay != 0)
    return torch.cat([forget, grad_rate * sigmoid * (1 - sigmoid) * (rate != 0)], 2)
