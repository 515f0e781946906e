"""TRL's trainers take hidden states, and compute their own losses in tiles of the logits.

Their tiles are 4,096 positions by 32,768 tokens, and on the CPU eight exist at once. That outweighs
all that a rewound model holds. TRL has no setting for it, only a constant that it reads at each
call. So the width changes for the whole process, and with it for a reference model too.
"""

import sys
from collections.abc import Sequence

from torch import Tensor

from revformer.kernels.head import TILE
from revformer.torch_private import never_compiled

_MODULE, _WIDTH = "trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE"
_POSITIONS = 4096
_original: dict[str, int] = {}


@never_compiled
def narrow_tiles(inputs: Sequence[Tensor]) -> None:
    """To the size of our own on the device of `inputs`, which changes nothing but rounding."""
    if hasattr(module := sys.modules.get(_MODULE), _WIDTH):
        _original.setdefault(_WIDTH, getattr(module, _WIDTH))
        size = TILE["cpu" if all(x.is_cpu for x in inputs) else "other"]
        setattr(module, _WIDTH, max(1, size // _POSITIONS))


def restore_tiles() -> None:
    if _original:
        setattr(sys.modules[_MODULE], _WIDTH, _original.pop(_WIDTH))
