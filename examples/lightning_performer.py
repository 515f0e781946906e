"""A reversible Performer inside an nn.Sequential, under Lightning's DDP strategy."""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from ranks import STEPS, main, report, seed
from torch import Tensor, nn

from revformer import Performer, redraw_features


def make_model() -> nn.Module:
    torch.manual_seed(0)
    performer = Performer(dim=32, depth=4, heads=2, n_features=32, dropout=0.1, redraw_every=2)
    return nn.Sequential(nn.Linear(3, 32), performer, nn.Linear(32, 3))


def loss_of(model: nn.Module, step: int, rank: int) -> Tensor:
    redraw_features(model, step)
    seed(step, rank)
    series = torch.randn(4, 65, 3).cumsum(1) / 8
    return nn.functional.mse_loss(model(series[:, :-1]), series[:, 1:])


class Forecaster(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def training_step(self, batch: int) -> Tensor:
        loss = loss_of(self.model, self.global_step, self.global_rank)
        report(f"step {self.global_step}: loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def train(find_unused: str) -> nn.Module:
    module = Forecaster()
    strategy = DDPStrategy(find_unused_parameters=find_unused == "yes")
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=STEPS, barebones=True
    )
    trainer.fit(module, range(STEPS))
    return module.model


if __name__ == "__main__":
    main(train, find_unused=["no", "yes"])
