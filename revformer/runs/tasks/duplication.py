"""The duplication task, which only attention across half the sequence can solve."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.built_in import DUPLICATION_SYMBOLS, duplication
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.models.language_model import LanguageModel
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import ConfiguredTask, accuracy_at_targets

_DEFAULT_TOKENS = 131_072


@register("task", "duplication")
class Duplication(ConfiguredTask):
    """Sequences `0w0w` of `data.seq_len` symbols. Only the second w is scored."""

    fingerprint = "duplication"

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        self.length = length = config.data.seq_len
        if length < 4 or length % 2 or not config.model.causal or config.data.path:
            raise ConfigError(
                "task=duplication makes its own data; it needs an even data.seq_len of at least 4, "
                "model.causal=true and no data.path."
            )
        max_len = config.model.max_len or length
        model = replace(config.model, vocab_size=DUPLICATION_SYMBOLS + 1, max_len=max_len)
        super().__init__(replace(config, model=model), tokenizer, scoring)
        self.targets_per_example = length // 2 - 1

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return LanguageModel(config.model)

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        return self._batch(indices, self.config.seed)

    def val_size(self) -> int:
        return max(1, (self.scoring.limit or _DEFAULT_TOKENS) // self.targets_per_example)

    def val_batch(self, indices: range) -> dict[str, Tensor]:
        return self._batch(indices, -2 if self.scoring.split == "test" else -1)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int]:
        return model(**batch, reduction="sum"), len(batch["tokens"]) * self.targets_per_example

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor | float]:
        return accuracy_at_targets(model, **batch)

    def _batch(self, indices: range, seed: int) -> dict[str, Tensor]:
        rows = torch.from_numpy(np.stack([duplication(self.length, seed, i) for i in indices]))
        targets = rows[:, 1:].clone()
        targets[:, : self.length // 2] = IGNORED
        return {"tokens": rows[:, :-1], "targets": targets}
