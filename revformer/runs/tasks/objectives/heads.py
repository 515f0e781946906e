"""What the tasks share whose model is a body with a head: ours, or a pretrained one."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.tokenizer import Tokenizer
from revformer.models.classifier import ModelWithHead
from revformer.models.readouts import Readout
from revformer.runs.backbones.pretrained import pretrained_with_head
from revformer.runs.config import RunConfig
from revformer.runs.tasks.base import ConfiguredTask, padded, random_tokens
from revformer.runs.tasks.rows import Item, ReadsTokens, framed, room_in_row, to_device_of


class HeadTask(ReadsTokens, ConfiguredTask):
    extras: tuple[str, ...] = "pretrained", "isolate_documents"  # each row is one document anyway

    @staticmethod
    @abstractmethod
    def readout(config: RunConfig) -> Readout:
        """Also without the values that come from the data, as in a dry run."""

    @classmethod
    def build_model(cls, config: RunConfig) -> nn.Module:
        if config.model.pretrained:
            return pretrained_with_head(config, cls.readout(config))
        return cls.own_model(config)

    @classmethod
    @abstractmethod
    def own_model(cls, config: RunConfig) -> ModelWithHead: ...

    @staticmethod
    def random_loss(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
        return model(random_tokens(model, config, batch_size, length)).float().square().mean()

    def complete_body(self) -> None:
        if not self.config.model.pretrained:
            self.complete_model(n_special=1, causal=None)


class WholeRecordTask(HeadTask):
    """One answer for a record, from its first `data.seq_len` tokens."""

    progress_unit = "examples"

    @staticmethod
    def rows_of(tokens: np.ndarray, config: RunConfig, tokenizer: Tokenizer) -> list[np.ndarray]:
        return [framed(tokens[: room_in_row(config, tokenizer)], tokenizer)]

    @classmethod
    def inputs_of(
        cls, records: Iterable[np.ndarray], config: RunConfig, tokenizer: Tokenizer
    ) -> dict[str, Tensor]:
        tokens, mask = padded([cls.rows_of(record, config, tokenizer)[0] for record in records])
        return {"tokens": tokens, "mask": mask}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return model(**batch, reduction="sum"), len(batch["targets"])

    @staticmethod
    @abstractmethod
    def answer(outputs: Tensor, config: RunConfig) -> dict[str, Any]:
        """From the model's outputs for one record."""

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[Item]) -> list[dict[str, Any]]:
        inputs = cls.inputs_of((item.tokens for item in items), config, model.tokenizer)
        outputs = model(**to_device_of(model, inputs)).double().cpu()
        room = room_in_row(config, model.tokenizer)
        return [
            cls.answer(row, config) | {"truncated": len(item.tokens) > room}
            for item, row in zip(items, outputs, strict=True)
        ]
