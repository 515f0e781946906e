"""Regression on float time series: a task with its own model and its own data.

python -m revformer.train -m imports=[examples/time_series.py] task.name=series data.seq_len=128 \\
    trainer.steps=100 +task.options.horizon=1,8 hydra.sweep.dir=series
python -m revformer.evaluate series --import examples/time_series.py --split test

`data.path` names a .npy file of shape [time, channels]. Without one, the series is made up.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import revformer


class Forecaster(nn.Module):
    """[batch, time, channels] -> the values that it expects `horizon` steps later."""

    def __init__(self, channels: int, settings) -> None:
        super().__init__()
        self.embedding = nn.Linear(channels, settings.dim)
        self.stack = revformer.Reformer(**vars(settings))
        self.head = nn.Linear(settings.dim, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.head(self.stack(self.embedding(x)))


class Windows(Dataset):
    """Pairs of `length` values and the values `horizon` steps later, every `stride` steps."""

    def __init__(self, series: Tensor, length: int, horizon: int, stride: int) -> None:
        if len(series) < length + horizon:
            raise revformer.DataError(
                f"A split has only {len(series)} steps; lower data.seq_len={length}."
            )
        self.series, self.length, self.horizon = series, length, horizon
        self.starts = range(0, len(series) - length - horizon + 1, stride)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.series[self.starts[index] :][: self.length + self.horizon]
        return window[: self.length], window[self.horizon :]


def squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
    errors = model(batch[0]).float() - batch[1]
    return errors.square().sum(), errors.numel()


def made_up_series() -> Tensor:
    """Three noisy waves. Torch's generator has been seeded from the run's seed."""
    time = torch.arange(50_000)[:, None] / torch.tensor([5.0, 13.0, 31.0])
    return time.sin() + 0.5 * (time / 7).cos() + 0.05 * torch.randn(time.shape)


@revformer.register("task", "series")
class Series(revformer.DatasetTask):
    def __init__(self, config, scoring) -> None:
        path, options, length = config.data.path, config.task.options, config.data.seq_len
        series = torch.from_numpy(np.load(path)).float() if path else made_up_series()
        series = series.reshape(len(series), -1)
        train, val, test = series.tensor_split([len(series) * 8 // 10, len(series) * 9 // 10])
        scored = {"train": train, "val": val, "test": test, "all": series}[scoring.split]
        mean, spread = train.mean(0), train.std(0).clamp(min=1e-6)
        horizon = options.get("horizon", 1)
        super().__init__(
            Windows((train - mean) / spread, length, horizon, stride=1),
            Windows((scored - mean) / spread, length, horizon, stride=length),
            squared_error,
            workers=options.get("workers", 0),
            # The same for every split, so that `evaluate` knows the data again.
            fingerprint=f"{tuple(series.shape)} {series.double().abs().mean():.5g}",
        )
        # The config is saved with the run, so `build_model` finds these without the data.
        options["channels"] = series.shape[1]
        config.model.max_len = config.model.max_len or length

    @staticmethod
    def build_model(config) -> nn.Module:
        return Forecaster(config.task.options.get("channels", 3), config.model)

    @staticmethod
    def random_loss(model: Forecaster, config, batch_size: int, length: int) -> Tensor:
        """Makes `dry_run=true` work."""
        x = model.head.weight.new_empty(batch_size, length, model.head.out_features).normal_()
        return squared_error(model, (x, x))[0]
