"""The logits of an evaluation, which exist only once somebody looks at them.

transformers' `Trainer` does not tell a model whether it wants more than the loss.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from revformer.errors import ReplayError
from revformer.kernels.head import Change
from revformer.kernels.layout import result_dtype
from revformer.torch_private import run_without_overrides, tensor_without_storage, tree_map

_METADATA = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
_METADATA |= {Tensor.size, Tensor.dim}


def lazy_logits(head: nn.Linear, hidden: Tensor, change: Change, row: Tensor) -> Tensor:
    """`change(head(hidden))`, with rows like `row`. An optimizer's step computes them first."""
    dtype, hidden = result_dtype(hidden), hidden.clone()
    weights = [x.detach() for x in head.parameters()]

    def fingerprint() -> Tensor:
        return linear(hidden.flatten(0, -2)[:1], weights[0].dtype)

    def linear(rows: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return F.linear(*(x.to(dtype) for x in (rows, *weights)))

    witness = fingerprint()

    @cache
    def make() -> Tensor:
        if not torch.allclose(fingerprint(), witness, 0, 0, equal_nan=True):
            raise ReplayError(
                "These logits are computed when they are first used, and the model's weights have "
                "changed since its call; take logits.clone() before they do."
            )
        return change(linear(hidden, dtype))

    if any(parameter.requires_grad for parameter in head.parameters()):
        reference = weakref.ref(make)

        def before_step(*_: Any) -> None:
            with suppress(ReplayError):  # which only a use of the logits should raise
                if make := reference():
                    make()

        weakref.finalize(make, register_optimizer_step_pre_hook(before_step).remove)
    return _Lazy(make, (*hidden.shape[:-1], row.shape[-1]), row.dtype, row.device)


class _Lazy(Tensor):
    """Any function but those that read its shape gets `make()` in its place."""

    _make: Callable[[], Tensor]

    def __new__(cls, make: Callable[[], Tensor], *layout: Any) -> "_Lazy":
        lazy = tensor_without_storage(cls, *layout)
        lazy._make = make
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return run_without_overrides(func, *args, **kwargs or {})
        if func is Tensor.float and not kwargs:  # as accelerate does to every output
            make, x = args[0]._make, args[0]
            return _Lazy(cache(lambda: make().float()), x.shape, torch.float32, x.device)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(lambda x: x._make() if isinstance(x, _Lazy) else x, (args, kwargs))
        return func(*args, **kwargs or {})
