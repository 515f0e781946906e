"""TRL's trainers take hidden states, and compute their own losses in tiles of the logits.

Their tiles are 4,096 positions by 32,768 tokens, and on the CPU eight exist at once. That outweighs
all that a rewound model holds. TRL has no setting for it, only a constant that it reads at each
call. So the width changes for the whole process, and with it for a reference model too.
"""

import sys
from collections.abc import Sequence

from torch import Tensor

from revformer.torch_private import never_compiled

_MODULE, _WIDTH = "trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE"
_ON_CPU, _ON_OTHERS = 256, 8192  # tokens
_original: dict[str, int] = {}


@never_compiled
def narrow_tiles(inputs: Sequence[Tensor]) -> None:
    """For the device of `inputs`. This changes nothing but rounding."""
    if hasattr(module := sys.modules.get(_MODULE), _WIDTH):
        _original.setdefault(_WIDTH, getattr(module, _WIDTH))
        setattr(module, _WIDTH, _ON_CPU if all(x.is_cpu for x in inputs) else _ON_OTHERS)


def restore_tiles() -> None:
    if _original:
        setattr(sys.modules[_MODULE], _WIDTH, _original.pop(_WIDTH))
