"""`trainer.compile`: which modules are compiled, and the compiler's settings meanwhile."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from revformer.reversible.blocks import ReversibleBlock
from revformer.reversible.layers import rewound_layers
from revformer.torch_private import compiler_settings

# All sublayers share one `forward`, and the compiler counts its variants together: each kind of
# layer, each shape until it has seen two, and with or without a mask or an earlier slice.
_MOST_VARIANTS = 64


def compile_sublayers(model: nn.Module) -> None:
    """Of reversible blocks and of rewound layers, or the whole of a model that has neither."""
    blocks = [module for module in model.modules() if isinstance(module, ReversibleBlock)]
    sublayers = [sublayer for block in blocks for sublayer in (block.f, block.g)]
    sublayers += [child for layer in rewound_layers(model) for child in layer.module.children()]
    for sublayer in sublayers or [model]:
        sublayer.compile()


@contextmanager
def compiling(is_on: bool) -> Iterator[None]:
    """Around all training."""
    with compiler_settings(_MOST_VARIANTS) if is_on else nullcontext():
        yield


def uncompiled(is_on: bool) -> AbstractContextManager[Any]:
    """Around validation and sampling, which are too short to repay graphs of their own."""
    return torch.compiler.set_stance("force_eager") if is_on else nullcontext()
