"""One module applied again and again, with memory saved across the iterations."""

import torch
import torch.distributed as dist
from ranks import STEPS, main, report, seed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from revformer import ReversibleBlock, ReversibleSequence, rewind, unused_parameters


class Cell(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        layers = nn.LayerNorm(dim), nn.Linear(dim, dim), nn.Tanh(), nn.Dropout(0.1)
        self.layers = nn.Sequential(*layers)

    def forward(self, state: Tensor, control: Tensor | float = 0.0) -> Tensor:
        return self.layers(state + control) / 4


class Lstm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dropout, self.cell = nn.Dropout(0.1), nn.LSTMCell(dim, dim)

    def forward(self, control: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self.cell(self.dropout(control), state)


class Rollout(nn.Module):
    """A stack that holds one block many times is a loop with two streams as its state.

    A cell without an inverse, such as an LSTM's, is rewound from a few snapshots instead.
    """

    def __init__(self, loop: str, iterations: int = 12, dim: int = 16) -> None:
        super().__init__()
        self.loop = loop
        if loop == "reversible":
            self.stack = ReversibleSequence([ReversibleBlock(Cell(dim), Cell(dim))] * iterations)
        else:
            self.cell = Lstm(dim)
        if loop == "rewind":
            rewind(self.cell, snapshots=3)
        self.value_head = nn.Linear(dim, 1)  # of no use to this loss

    def forward(self, start: Tensor, controls: Tensor) -> Tensor:
        if self.loop == "reversible":
            return self.stack(start, [{"control": control} for control in controls])
        state = start, start
        for control in controls:
            if self.loop == "rewind":
                state = self.cell(control, state)
            else:  # keeps the state of every iteration
                state = checkpoint(self.cell, control, state, use_reentrant=False)
        return state[0]


def make_model(loop: str = "reversible") -> nn.Module:
    torch.manual_seed(0)
    return Rollout(loop)


def loss_of(model: nn.Module, step: int, rank: int) -> Tensor:
    seed(step, rank)
    start, controls = torch.randn(8, 16), torch.randn(12, 8, 16)
    return nn.functional.mse_loss(model(start, controls), controls[-1])


def train(loop: str, wrapper: str) -> nn.Module:
    model = wrapped = make_model(loop)
    report(f"unused: {unused_parameters(model, loss_of(model, 0, 0))}")
    backward = Tensor.backward
    if wrapper == "fabric":
        from lightning import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_find_unused_parameters_true")
        fabric.launch()
        wrapped, backward = fabric.setup(model), fabric.backward
    elif wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    else:
        options = {"static_graph" if wrapper == "static_graph" else "find_unused_parameters": True}
        wrapped = DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        backward(loss := loss_of(wrapped, step, dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main(
        train,
        loop=["reversible", "rewind", "checkpoint"],
        wrapper=["ddp", "static_graph", "fabric", "fsdp"],
    )
