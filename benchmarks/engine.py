"""Peak activation memory of invertible chains, of gradient caching and of a recurrent loop."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from measuring import allocate_gradients, in_fresh_process, peak_mib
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


def contrastive(batch: int, chunk: int | None) -> Work:
    stack = revformer.Performer(128, 2, 4, n_features=64, dropout=0.1, memory="store")
    model = nn.Sequential(
        nn.Embedding(256, 128), stack, nn.AdaptiveAvgPool2d((1, None)), nn.Flatten()
    )
    queries, passages = torch.randint(256, (2, batch, 256))

    def loss_fn(q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(q @ p.T, torch.arange(len(q)))

    if chunk is None:
        return model, lambda: model(queries).sum().backward()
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


def measure(make: Callable[..., Work], *arguments: object) -> float:
    torch.manual_seed(0)
    model, work = make(*arguments)
    _, warm_up = make(*(min(a, 4) if isinstance(a, int) else a for a in arguments))
    warm_up()
    allocate_gradients(model)
    return peak_mib(work)


COMPARISONS = {
    "additive chain: 4 and 32 blocks": [(chain, "additive", n, "reversible") for n in (4, 32)],
    "affine chain: 4 and 32 blocks": [(chain, "affine", n, "reversible") for n in (4, 32)],
    "additive chain, stored: 4 and 32 blocks": [(chain, "additive", n, "store") for n in (4, 32)],
    "GradCache: one chunk of 4, and 128 pairs": [(contrastive, 4, None), (contrastive, 128, 4)],
    "reversible loop: 8 and 64 iterations": [(loop, n, "reversible") for n in (8, 64)],
    "checkpointed loop: 8 and 64 iterations": [(loop, n, "checkpoint") for n in (8, 64)],
}

if __name__ == "__main__":
    rows = []
    for name, cases in COMPARISONS.items():
        small, large = (in_fresh_process(measure, *case, weighing=True) for case in cases)
        rows.append([name, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"])
    print(table(["", "MiB", "MiB", "ratio"], rows))
