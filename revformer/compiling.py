"""Keep `torch.compile` out of code that it cannot trace."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its second of imports at decoration."""
    return cast(_Function, torch._disable_dynamo(function))
