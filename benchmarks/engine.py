"""Time and peak memory of each way to use the engine, at a small size and a large one.

With --against, another commit runs the same work, taking turns with this one.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from measuring import allocate_gradients, in_fresh_process, peak_mib, seconds
from torch import nn
from torch.utils.checkpoint import checkpoint

import revformer
from revformer.cli.console import table

Work = tuple[nn.Module, Callable[[], object]]


def chain(kind: str, depth: int, memory: str) -> Work:
    def convolutions(out: int) -> nn.Module:
        last = nn.Conv3d(8, out, 1)
        last.weight.data *= 0.1
        return nn.Sequential(nn.Conv3d(8, 8, 3, padding=1), nn.ReLU(True), nn.Dropout(0.1), last)

    def coupling() -> nn.Module:
        if kind == "additive":
            return revformer.AdditiveCoupling(convolutions(8))
        return revformer.AffineCoupling(convolutions(16))

    model = nn.Sequential(*(revformer.Invertible(coupling(), memory) for _ in range(depth)))
    x = torch.randn(1, 16, 32, 32, 32)
    return model, lambda: model(x).square().mean().backward()


def contrastive(batch: int, chunk: int) -> Work:
    stack = revformer.Performer(128, 2, 4, n_features=64, dropout=0.1, memory="store")
    model = nn.Sequential(
        nn.Embedding(256, 128), stack, nn.AdaptiveAvgPool2d((1, None)), nn.Flatten()
    )
    queries, passages = torch.randint(256, (2, batch, 256))

    def loss_fn(q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(q @ p.T, torch.arange(len(q)))

    return model, lambda: revformer.GradCache(model, chunk, loss_fn)(queries, passages)


def loop(iterations: int, how: str) -> Work:
    def cell() -> nn.Module:
        return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.Tanh())

    block, x = revformer.ReversibleBlock(cell(), cell()), torch.randn(4096, 128)

    def checkpointed() -> None:
        def iteration(x1: torch.Tensor, x2: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            x1 = x1 + block.f(x2)
            return x1, x2 + block.g(x1)

        state = x, x
        for _ in range(iterations):
            state = checkpoint(iteration, *state, use_reentrant=False)
        sum(state).mean().backward()

    stack = revformer.ReversibleSequence([block] * iterations)
    return block, checkpointed if how == "checkpoint" else lambda: stack(x).mean().backward()


def rewound(depth: int) -> Work:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(depth))
    model, x = revformer.rewind(nn.Sequential(*layers), snapshots=4), torch.randn(16, 128, 128)
    return model, lambda: model(x).square().mean().backward()


def sliced(count: int) -> Work:
    model = revformer.PerformerLM(dim=128, depth=4, heads=4, n_features=64, slice_len=4096)
    tokens = torch.randint(256, (1, 4096 * count))
    return model, lambda: model(tokens, targets=tokens).backward()


def measure(weighing: bool, make: Callable[..., Work], *arguments: object) -> float:
    """MiB, or the seconds of the fastest of three passes."""
    logging.disable()
    torch.manual_seed(0)
    model, work = make(*arguments)
    _, warm_up = make(*(min(a, 4) if isinstance(a, int) else a for a in arguments))
    warm_up()
    allocate_gradients(model)
    return peak_mib(work) if weighing else min(seconds(work) for _ in range(3))


CASES = {
    **{f"blocks in a loop of {n}": (loop, n, "reversible") for n in (8, 64)},
    **{f"that loop of {n}, checkpointed": (loop, n, "checkpoint") for n in (8, 64)},
    **{f"{n} additive couplings": (chain, "additive", n, "reversible") for n in (4, 32)},
    **{f"{n} affine couplings": (chain, "affine", n, "reversible") for n in (4, 32)},
    **{f"{n} rewound layers": (rewound, n) for n in (6, 24)},
    **{f"{n} slices": (sliced, n) for n in (4, 24)},
    **{f"GradCache on {n} pairs": (contrastive, n, 4) for n in (8, 128)},
}


def figures(case: tuple, trees: list[str], repeats: int) -> list[tuple[float, float]]:
    """The least seconds and MiB for the package in each tree."""

    def run(tree: str, weighing: bool) -> float:
        with patch.object(sys, "path", [tree, *sys.path]):  # which a fresh process inherits
            return in_fresh_process(measure, weighing, *case, weighing=weighing)

    turns = [[run(tree, False) for tree in trees] for _ in range(repeats)]
    times = map(min, zip(*turns, strict=True))
    return [(time, run(tree, True)) for time, tree in zip(times, trees, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", default="", help="a word in the names of the cases to run")
    flags, root, rows = parser.parse_args(), str(Path(__file__).parents[1]), []
    with tempfile.TemporaryDirectory() as other:
        if flags.against:
            archive = subprocess.check_output(["git", "archive", flags.against], cwd=root)
            subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for name in (name for name in CASES if flags.only in name):
            ours, *theirs = figures(
                CASES[name], [root, other][: 1 + bool(flags.against)], flags.repeats
            )
            ratios = [f"{a / b:.2f}" for pair in theirs for a, b in zip(ours, pair, strict=True)]
            rows.append([name, f"{ours[0]:.3g}", f"{ours[1]:.0f}", *ratios])
    compared = [f"{what} / {flags.against}" for what in ("seconds", "MiB") if flags.against]
    print(table(["", "seconds", "MiB", *compared], rows))


if __name__ == "__main__":
    main()
