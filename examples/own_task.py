"""Your own model and task on revformer's trainer: python examples/own_task.py"""

import torch
from torch import Tensor, nn

from revformer import OptimConfig, Reformer, Task, Trainer, TrainerConfig


class Forecast(Task):
    """Predict the next value of a sine wave. Example n is a function of n alone."""

    def train_batch(self, indices: range) -> Tensor:
        pace = 0.1 + torch.tensor(indices).mul(0.618).frac()[:, None, None] / 2
        return (pace * torch.arange(129)[:, None]).sin()

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, int]:
        errors = model(batch[:, :-1]) - batch[:, 1:]
        return errors.square().sum(), errors.numel()

    def val_size(self) -> int:
        return 16

    def val_batch(self, indices: range) -> Tensor:
        return self.train_batch(range(indices.start + 10**5, indices.stop + 10**5))


if __name__ == "__main__":  # the guard lets further ranks import this file
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(1, 32), Reformer(32, depth=2, heads=2, max_len=128), nn.Linear(32, 1)
    )
    config = TrainerConfig(steps=100, batch_size=8, micro_batch_size=4, nproc=2, device="cpu")
    print(Trainer(model, Forecast(), "outputs/forecast", config, OptimConfig(lr=1e-2)).fit())
