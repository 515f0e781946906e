"""Next-token prediction."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import open_corpus
from revformer.data.sampling import ScoringWindows, training_window
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.language_model import LanguageModel
from revformer.models.token_model import IGNORED
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import ConfiguredTask


@register("task", "lm")
class NextToken(ConfiguredTask):
    objective = "bpb"

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        super().__init__(config, tokenizer, scoring)
        self.length = self.targets_per_example = config.data.seq_len
        if (stride := scoring.stride or self.length) > self.length:
            raise ConfigError(f"A stride of {stride} would skip tokens; use {self.length} or less.")
        self.corpus = open_corpus(config.data, tokenizer)
        self.fingerprint = self.corpus.fingerprint
        self.val = self.corpus.split(scoring.split)
        self.windows = ScoringWindows(self.val.tokens, self.length, stride, scoring.limit)
        self.complete_vocabulary()

    def complete_vocabulary(self) -> None:
        self.complete_model(n_special=int(self.corpus.has_documents))

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return LanguageModel(config.model)

    def check_trainable(self) -> None:
        if (size := len(self.corpus.splits["train"].tokens)) < self.length:
            raise DataError(
                f"{self.corpus.label} is too short: it has {size} tokens to train on, fewer than "
                f"data.seq_len={self.length}. Use more text, or a smaller data.seq_len."
            )
        self.corpus.check_shares(self.config.data.split)

    def train_batch(self, indices: range) -> dict[str, Any]:
        rows = self.training_rows(indices)
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    def training_rows(self, indices: range) -> Tensor:
        """[batch, 1 + length]: each window after the token that precedes it."""
        split, separator = self.corpus.splits["train"], self.tokenizer.separator
        windows = (training_window(split.tokens, self.length, i, self.config.seed) for i in indices)
        rows = [split.store.read(window.start - 1, window.stop, separator) for window in windows]
        return torch.from_numpy(np.stack(rows))

    def val_size(self) -> int:
        return len(self.windows)

    def val_batch(self, indices: range) -> dict[str, Any]:
        windows = [self.windows[index] for index in indices]
        tokens = torch.zeros(len(windows), max(len(w) for w, _ in windows), dtype=torch.long)
        targets = torch.full_like(tokens, IGNORED)
        for index, (window, scored) in enumerate(windows):
            row = self.read(window.start - 1, window.stop)
            tokens[index, : len(window)] = row[:-1]
            targets[index, len(window) - len(scored) : len(window)] = row[-len(scored) :]
        n_bytes = sum(self.val.store.bytes_between(s.start, s.stop) for _, s in windows)
        return {"tokens": tokens, "targets": targets, "bytes": n_bytes}

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        loss = model(batch["tokens"], batch.get("mask"), targets=batch["targets"], reduction="sum")
        return loss, (batch["targets"] != IGNORED).sum()

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor | float]:
        return super().measure(model, batch) | {"bytes": batch["bytes"]}

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        bpb = totals["loss"] / math.log(2) / max(totals["bytes"], 1)
        return super().metrics(totals) | {"bpb": bpb}

    def sample(self, model: Any) -> str | None:
        room = self.length if model.stack.positions else math.inf
        shown = self.val.tokens[: max(1, min(64, self.length // 4))]
        prompt, count = (
            self.read(shown.start, shown.stop),
            int(min(256, self.length, room - len(shown))),
        )
        return self.tokenizer.decode(model.generate(prompt, count, temperature=0.7)[0])

    def read(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.val.store.read(start, stop, self.tokenizer.separator))
