"""Recall of keys and values across filler, which shows how far back a model can reach."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.sampling import mix
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.models.language_model import LanguageModel
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import ConfiguredTask, accuracy_at_targets

_FILLERS, _FEWEST_KEYS = 64, 96  # symbols; there are as many values as keys
_MOST_EXAMPLES, _DEFAULT_TOKENS = 256, 2**22  # of validation


@register("task", "recall")
class Recall(ConfiguredTask):
    """Pairs of a key and a value stand early in a sequence of filler. Late in it each key comes
    once more, and there its value is the target. Nothing else is scored."""

    fingerprint, extras = "recall", ("start_len",)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        if not config.model.causal or config.data.path:
            raise ConfigError(
                "task=recall makes its own data; it needs model.causal=true and no data.path."
            )
        self.targets_per_example, self._keys = (
            config.task.pairs,
            max(_FEWEST_KEYS, config.task.pairs),
        )
        max_len = config.model.max_len or config.data.seq_len
        model = replace(config.model, vocab_size=_FILLERS + 2 * self._keys, max_len=max_len)
        super().__init__(replace(config, model=model), tokenizer, scoring)
        for length in config.data.start_len or config.data.seq_len, config.data.seq_len:
            if sum(self._spans(length)) > length:
                raise ConfigError(
                    f"{length} tokens have no room for task.pairs={config.task.pairs} and their "
                    "queries; use a greater length, or lower task.pair_span or task.query_span."
                )

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return LanguageModel(config.model)

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        length = self.training_length(indices)
        return self._batch(indices, self.config.seed, length)

    def val_size(self) -> int:
        if self.scoring.limit:
            return min(max(1, self.scoring.limit // self.targets_per_example), _MOST_EXAMPLES)
        return min(max(8, _DEFAULT_TOKENS // self.config.data.seq_len), _MOST_EXAMPLES)

    def val_batch(self, indices: range) -> dict[str, Tensor]:
        seed = -2 if self.scoring.split == "test" else -1
        return self._batch(indices, seed, self.config.data.seq_len)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, int]:
        return model(**batch, reduction="sum"), len(batch["tokens"]) * self.targets_per_example

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor | float]:
        return accuracy_at_targets(model, **batch)

    def _spans(self, length: int) -> tuple[int, int]:
        """How many of the first tokens may hold pairs, and how many of the last queries."""
        task = self.config.task
        early, late = int(length * task.pair_span), int(length * task.query_span)
        return max(2 * task.pairs, early), max(task.pairs, late)

    def _batch(self, indices: range, seed: int, length: int) -> dict[str, Tensor]:
        pairs, (early, late) = self.config.task.pairs, self._spans(length)
        tokens = np.empty((len(indices), self.config.data.seq_len // length, length), np.int64)
        targets = np.full_like(tokens, IGNORED)
        for index, rows, answers in zip(indices, tokens, targets, strict=True):
            rng = np.random.default_rng(mix(seed, index))
            rows[:] = rng.integers(_FILLERS, size=rows.shape)
            for row, answer in zip(rows, answers, strict=True):
                keys = _FILLERS + rng.choice(self._keys, pairs, replace=False)
                values = _FILLERS + self._keys + rng.choice(self._keys, pairs, replace=False)
                places = np.sort(rng.choice(early - pairs, pairs, replace=False)) + np.arange(pairs)
                queries = length - 1 - rng.choice(late, pairs, replace=False)
                row[places], row[places + 1], row[queries], answer[queries] = (
                    keys,
                    values,
                    keys,
                    values,
                )
        return {
            "tokens": torch.from_numpy(tokens).flatten(0, 1),
            "targets": torch.from_numpy(targets).flatten(0, 1),
        }
