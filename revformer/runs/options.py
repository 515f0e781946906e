"""The flags that `evaluate` and `predict` share, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from revformer.data.config import DataConfig
from revformer.data.corpus import check_options
from revformer.errors import require_at_least
from revformer.training.config import TrainerConfig


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """How to apply a checkpoint to data. None means: as in training."""

    best: bool = True
    format: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    token_dtype: str | None = None
    seq_len: int | None = None
    batch_size: int | None = None
    precision: str | None = None
    device: str = "auto"
    nproc: int = 1
    imports: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size, nproc=self.nproc)
        TrainerConfig(nproc=self.nproc)  # checks its limit

    @property
    def ranks(self) -> TrainerConfig:
        return TrainerConfig(nproc=self.nproc, device=self.device)

    def as_settings(self) -> dict[str, Any]:
        """What these flags say of the run and its own data."""
        names = "seq_len", "text_field", "encoding", "format"
        given = {
            f"data.{name}": value for name in names if (value := getattr(self, name)) is not None
        }
        if self.text_field and "," in self.text_field and self.text_field.startswith("["):
            given["data.text_field"] = self.text_field.strip("[]").split(",")
        if self.batch_size:
            given |= {
                "trainer.micro_batch_size": self.batch_size,
                "trainer.micro_batch_tokens": None,
            }
        return given | {"data.start_len": None, "data.growth_steps": None}

    def for_other_data(self, path: str, data: DataConfig) -> dict[str, Any]:
        """The same for data at `path`, without what was only about the files of training."""
        inherited = None if path.lower().endswith(".npy") else data.token_dtype
        return self.as_settings() | {
            "data.path": path,
            "data.format": self.format
            or (data.format if data.format in ("bytes", "text") else "auto"),
            "data.encoding": self.encoding,
            "data.token_dtype": self.token_dtype or inherited,
            "data.val_path": None,
            "data.test_path": None,
        }

    def check_other_data(self, path: str, formats: set[str]) -> None:
        """`formats` are those that were found at `path`."""
        names = (name for name in ("text_field", "encoding", "token_dtype") if getattr(self, name))
        check_options(formats, path, {name: f"--{name.replace('_', '-')}" for name in names})
