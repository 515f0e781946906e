"""The rows of metrics.jsonl as TensorBoard's scalars."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from revformer.errors import ConfigError

_SUFFIX = ".revformer"


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise ConfigError("trainer.tensorboard needs it; run: pip install 'revformer[tensorboard]'")


class TensorBoardLogger:
    """Each start replaces the earlier file and is sent all rows, so no step stands twice."""

    def __init__(self, run: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (run / "tensorboard").glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        # `purge_step` tells a TensorBoard that is already running to forget what it has read.
        folder = str(run / "tensorboard")
        self._writer = SummaryWriter(folder, purge_step=0, flush_secs=10, filename_suffix=_SUFFIX)

    def log(self, row: dict[str, Any], sample: str | None = None) -> None:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float):
                self._writer.add_scalar(key, value, row["step"])

    def finish(self, failed: bool) -> None:
        self._writer.close()
