"""One module applied again and again, with memory saved across the iterations."""

import torch
import torch.distributed as dist
from ranks import STEPS, main, report, seed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from revformer import ReversibleBlock, ReversibleSequence, unused_parameters


class Cell(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        layers = nn.LayerNorm(dim), nn.Linear(dim, dim), nn.Tanh(), nn.Dropout(0.1)
        self.layers = nn.Sequential(*layers)

    def forward(self, state: Tensor, control: Tensor | float = 0.0) -> Tensor:
        return self.layers(state + control) / 4


class Rollout(nn.Module):
    """A stack that holds one block many times is a loop with two streams as its state."""

    def __init__(self, loop: str, iterations: int = 12, dim: int = 16) -> None:
        super().__init__()
        self.loop, self.block = loop, ReversibleBlock(Cell(dim), Cell(dim))
        self.stack = ReversibleSequence([self.block] * iterations)
        self.value_head = nn.Linear(dim, 1)  # of no use to this loss

    def forward(self, start: Tensor, controls: Tensor) -> Tensor:
        if self.loop == "reversible":
            return self.stack(start, [{"control": control} for control in controls])
        state = start, start
        for control in controls:  # keeps the state of every iteration
            state = checkpoint(self.block, *state, {"control": control}, use_reentrant=False)
        return (state[0] + state[1]) / 2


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
        train, loop=["reversible", "checkpoint"], wrapper=["ddp", "static_graph", "fabric", "fsdp"]
    )
