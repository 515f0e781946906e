"""Whether someone else's module may run on a few positions at a time."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from revformer.reversible.replay.recording import RngState
from revformer.reversible.replay.undo import undoing
from revformer.reversible.trials import begin_trial, noise_like
from revformer.torch_private import has_hooks, submodules

logger = logging.getLogger(__name__)

_verdicts: "weakref.WeakKeyDictionary[nn.Module, dict[tuple, str | None]]" = (
    weakref.WeakKeyDictionary()
)
_reported: set[tuple[str, str]] = set()

DROPOUT = "its dropout would draw other masks"


def on_rows(forward: Callable[[Tensor], Tensor], rows: Tensor, dims: int) -> Tensor:
    """`forward` gets the rows as one sequence, with the number of dimensions that it is used to."""
    return forward(rows[(None,) * (dims - 2)]).flatten(0, -2)


def has_dropout(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Dropout) and m.p > 0 for m in module.modules())


def may_split(module: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> bool:
    """Tried once for each make-up of the module. Says why not, unless `rewind` already has."""
    parts = submodules(module)
    # A hook may look at positions. FSDP's and ZeRO's would also need as many chunks on all ranks.
    if any(has_hooks(part, with_forward=False) for part in parts):
        reason: str | None = "it has hooks"
    else:
        key = x.dim(), *((type(m), m.training, isinstance(m, nn.Dropout) and m.p) for m in parts)
        known = _verdicts.setdefault(module, {})
        if key not in known:
            known[key] = _try_chunks(module, forward, x)
        reason = known[key]
    name = type(module).__name__
    if (
        reason
        and not (reason == DROPOUT and has_dropout(module))
        and (name, reason) not in _reported
    ):
        _reported.add((name, reason))
        logger.warning("%s stays whole, because %s.", name, reason)
    return reason is None


@undoing
def _try_chunks(module: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> str | None:
    """What speaks against chunks, on a small input. It leaves no trace."""
    shape = (*[2] * (x.dim() - 2), 5, x.shape[-1])
    begin_trial(module, x.device)
    trial, random = noise_like(x.new_empty(shape)), RngState([x.device])
    try:
        whole = forward(trial.clone())
        if not (isinstance(whole, Tensor) and whole.shape[:-1] == shape[:-1]):
            return "it does not return one vector for each position"
        chunks = [on_rows(forward, rows, x.dim()) for rows in trial.flatten(0, -2).split(3)]
    except (RuntimeError, ValueError, IndexError):
        return "it does not take inputs of other sizes"
    if not random.is_current():
        return DROPOUT
    is_coarse = whole.element_size() < 4 or torch.is_autocast_enabled(x.device.type)
    is_coarse |= x.is_cuda and torch.get_float32_matmul_precision() != "highest"
    error = (torch.cat(chunks).float() - whole.flatten(0, -2)).norm()
    is_same = error <= (2e-2 if is_coarse else 1e-5) * whole.float().norm()
    return None if is_same else "it mixes positions"
