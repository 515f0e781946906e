"""What speed.py measures: the contestants, and the suites that they meet in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import peers
from torch import nn

from revformer import ReformerLM


class Model(NamedTuple):
    build: Callable[..., nn.Module]
    kind: str
    forward_runs: int = 2


def ours(kind: str, dim: int, depth: int, heads: int, length: int, **options: Any) -> ReformerLM:
    sizes = {"dim": dim, "depth": depth, "heads": heads, "max_len": length}
    return ReformerLM(pattern=[kind], activation="gelu", **sizes, **options)


# Each peer enters with its fastest settings and with its leanest.
MODELS = {
    "LSH": Model(partial(ours, "lsh"), "lsh"),
    "LSH, checkpoint": Model(partial(ours, "lsh", memory="checkpoint"), "lsh"),
    "LSH, store": Model(partial(ours, "lsh", memory="store"), "lsh", 1),
    "FAVOR+": Model(partial(ours, "favor"), "favor"),
    "FAVOR+, sliced": Model(partial(ours, "favor", slice_len=8192), "favor", 4),
    "delta": Model(partial(ours, "delta"), "delta"),
    "reformer-pytorch": Model(peers.reformer_pytorch, "lsh"),
    "reformer-pytorch, chunked": Model(
        partial(peers.reformer_pytorch, ff_chunks=8, attn_chunks=8), "lsh"
    ),
    "reformer-pytorch, stored": Model(
        partial(peers.reformer_pytorch, reverse_thres=2**31), "lsh", 1
    ),
    "transformers": Model(peers.transformers_reformer, "lsh"),
    "performer-pytorch": Model(peers.performer_pytorch, "favor"),
    "performer-pytorch, stored": Model(
        partial(peers.performer_pytorch, reversible=False), "favor", 1
    ),
    "flash-linear-attention": Model(peers.flash_linear_attention, "delta", 1),
    "fused attention": Model(partial(peers.fused_attention, checkpointed=False), "full", 1),
    "fused attention, checkpointed": Model(
        partial(peers.fused_attention, checkpointed=True), "full"
    ),
}
CHECKPOINTED = "fused attention, checkpointed"


@dataclass(frozen=True)
class Case:
    """On a GPU, where it costs little, every case is both timed and weighed."""

    model: str
    precision: str = "fp32"
    depth: int = 2
    length: int = 4096
    dim: int = 512
    is_timed: bool = True
    is_weighed: bool = True

    def flops(self) -> int:
        """Of the matrix products that the method needs, with a backward pass as two forward."""
        _, kind, forward_runs = MODELS[self.model]
        linear = (11 if kind == "lsh" else 12) * self.dim
        attention = {"lsh": 2 * 4 * 64, "favor": 4 * 256, "delta": 3 * 64, "full": self.length}[
            kind
        ]
        layers = (forward_runs + 2) * self.depth * (linear + attention)
        return 2 * self.length * self.dim * (layers + 3 * 256)


def suites(precisions: list[str], device: str = "cpu") -> dict[str, list[tuple[Case, Case]]]:
    """Each row of a suite is a case, and the one that its ratios refer to."""
    usual = precisions[-1] if device == "cuda" else precisions[0]
    lsh = Case("LSH", usual)
    both = lsh, Case("FAVOR+", usual)
    rivals = [name for name in MODELS if name.startswith(("reformer", "transformers", "fused"))]
    performers = [name for name in MODELS if name.startswith("performer")]
    # A GPU is busy only from tens of thousands of tokens on.
    base, lengths = (4096, [16_384]) if device == "cpu" else (32_768, [4096, 131_072])
    depths = [replace(lsh, depth=n, length=base, is_timed=n == 24) for n in (2, 24)]
    short = [replace(case, length=base) for case in both]
    shallow = [replace(case, depth=6, length=16_384, is_timed=False) for case in both]
    long = replace(lsh, length=32_768, is_weighed=False)
    million = replace(lsh, depth=6, length=2**20, dim=256, is_timed=False)
    return {
        "peers": [
            *((Case(name, p), Case("LSH", p)) for p in precisions for name in ["LSH", *rivals]),
            *(
                (Case(name, p), Case("FAVOR+", p))
                for p in precisions
                for name in ("FAVOR+", "delta")
            ),
            # performer-pytorch is slower in bf16.
            *((Case(name), Case("FAVOR+", precisions[0])) for name in performers),
        ],
        "modes": [
            (replace(case, model=name), case)
            for case in depths
            for name in ("LSH", "LSH, checkpoint", "LSH, store")
        ],
        "length": [
            *((replace(case, length=n * base), case) for case in short for n in (1, 10)),
            *(
                (case := Case(name, usual, length=n, is_weighed=False), replace(case, model="LSH"))
                for n in lengths
                for name in ("LSH", "FAVOR+", CHECKPOINTED)
            ),
        ],
        "long": [(replace(long, model=name), long) for name in ("LSH", "FAVOR+", CHECKPOINTED)],
        "depth": [(replace(case, depth=depth), case) for case in shallow for depth in (6, 96)],
        "million": [(case := replace(million, model=m), case) for m in ("LSH", "FAVOR+, sliced")],
    }
