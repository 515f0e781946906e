"""What a layer costs the host, which is what it costs on a GPU until the tensors are large.

On tiny tensors the arithmetic is free. Each figure is the slope from 2 to 18 layers of dim 16 with
2 heads, on 16 tokens and one thread, for a forward and a backward pass. The models take turns, and
the fastest turn counts. The plain layer is pre-norm fused attention and a GELU feed-forward.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import torch
from measuring import seconds
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from revformer import ReformerLM
from revformer.cli.console import table

DEPTHS = 2, 18
BASE = "plain, checkpointed"


def ours(kind: str, depth: int) -> nn.Module:
    return ReformerLM(dim=16, depth=depth, heads=2, pattern=[kind], n_features=16)


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "plain, stored": lambda depth: peers.fused_attention(16, depth, 2, 16, checkpointed=False),
    BASE: lambda depth: peers.fused_attention(16, depth, 2, 16, checkpointed=True),
    "plain, in ReversibleSequence": lambda depth: peers.reversible_fused_attention(16, depth, 2),
    "LSH": partial(ours, "lsh"),
    "local": partial(ours, "local"),
    "FAVOR+": partial(ours, "favor"),
}


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def count_operators(work: Callable[[], None]) -> int:
    """Views are left out, since they launch nothing. One of our kernels counts as one."""
    with _Operators() as operators:
        work()
    return operators.count


def count_python_calls(work: Callable[[], None]) -> int:
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


def one_pass(model: nn.Module, device: str, precision: str) -> Callable[[], None]:
    model, tokens = model.to(device), torch.randint(256, (1, 16), device=device)

    def work() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = model(tokens, targets=tokens)
        loss.backward()

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--turns", type=int, default=60)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    passes = {
        (name, depth): one_pass(build(depth), flags.device, flags.precision)
        for name, build in MODELS.items()
        for depth in DEPTHS
    }
    turns = [
        {key: seconds(work, flags.device) for key, work in passes.items()}
        for _ in range(flags.turns)
    ]

    def slope(name: str, measure: Callable[[tuple[str, int]], float]) -> float:
        shallow, deep = (measure((name, depth)) for depth in DEPTHS)
        return (deep - shallow) / (DEPTHS[1] - DEPTHS[0])

    times = {name: slope(name, lambda key: min(turn[key] for turn in turns)) for name in MODELS}
    rows = [
        [
            name,
            f"{1000 * times[name]:.2f}",
            f"{times[name] / times[BASE]:.2f}",
            round(slope(name, lambda key: count_operators(passes[key]))),
            round(slope(name, lambda key: count_python_calls(passes[key]))),
        ]
        for name in MODELS
    ]
    print(table(["layer", "ms", "ratio", "operators", "Python calls"], rows))


if __name__ == "__main__":
    main()
