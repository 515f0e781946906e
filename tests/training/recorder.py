"""A stand-in for CUDA's graphs, so that our handling of a graph is also tested without a GPU.

A capture notes every operator with its very tensors. A replay runs those operators again and no
Python, writes to the same tensors, and draws random numbers at the same offsets from the
generator's present state. As on a GPU, a capture fails if the host reads or uploads a value.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_wait(operator, arguments):
    if operator is torch.ops.aten.index.Tensor:  # whose shape depends on values only with a mask
        return any(x is not None and x.dtype == torch.bool for x in arguments[1])
    is_upload = operator is torch.ops.aten.lift_fresh.default and arguments[0].dim() > 0
    return is_upload or bool(WAITING & set(operator.tags))


class _Waits(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if is_wait(operator, args):
            self.note(str(operator))
        return operator(*args, **(kwargs or {}))


@contextmanager
def noting_waits(note):
    """Call `note` wherever a GPU's host would have to wait for it."""
    tolist = torch.Tensor.tolist
    with patch.object(torch.Tensor, "tolist", lambda x: note("tolist") or tolist(x)), _Waits(note):
        yield


def _offset():
    return torch.get_rng_state().numpy().tobytes()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.start, self.calls = _offset(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        before = is_random and _offset()
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((operator, *call, before, is_random and _offset()))
        return result

    def replay(self):
        states = {self.start: torch.get_rng_state()}
        for operator, args, kwargs, recorded, before, after in self.calls:
            if before:
                torch.set_rng_state(states[before])
            result = operator(*args, **kwargs)
            if before:
                states[after] = torch.get_rng_state()
            for own, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(own, torch.Tensor) and own.data_ptr() != new.data_ptr():
                    own.copy_(new)


def _refuse(name):
    raise RuntimeError(f"{name} is not permitted in a capture")


def capture(work):
    with noting_waits(_refuse), _Recorder() as recorder:
        outputs = work()
    return recorder.replay, outputs
