"""Conversations, scored on the assistant's turns."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.records import ChatReading
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.token_model import IGNORED
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.pretrained import pretrained_model
from revformer.runs.tasks.base import padded
from revformer.runs.tasks.records import RecordTask

logger = logging.getLogger(__name__)


@register("task", "chat")
class Chat(RecordTask):
    """A row is one conversation, cut to `data.seq_len` tokens."""

    extras = ("pretrained",)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        if not config.model.pretrained:
            raise ConfigError("task.name=chat needs a chat template; give a model.pretrained.")
        super().__init__(config, tokenizer, scoring, ChatReading.of(config.data.text_field))
        self.targets_per_example = max(1, len(self.val.tokens) // len(self.val.records) // 2)
        indices = range(self.val_size())
        if not any(
            (self.val_batch(indices[i : i + 1])["targets"] != IGNORED).any() for i in indices
        ):
            raise DataError(
                f"In {self.corpus.label}, no answer to validate on begins within "
                f"data.seq_len={config.data.seq_len} tokens; use up to {self.longest}."
            )
        if self.longest > config.data.seq_len + 1:
            logger.warning(
                "Conversations have up to about %d tokens; the first data.seq_len=%d are used.",
                *(self.longest, config.data.seq_len),
            )

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return pretrained_model(config.model)

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        return self.batch_of([self._read(split, record) for record in records], self.tokenizer)

    @staticmethod
    def batch_of(
        rows: list[tuple[np.ndarray, np.ndarray]], tokenizer: Tokenizer
    ) -> dict[str, Tensor]:
        """Without a mask: in a causal model, padding on the right changes no real token."""
        return {
            "tokens": padded([tokens[:-1] for tokens, _ in rows], tokenizer.separator)[0],
            "targets": padded([targets[1:] for _, targets in rows], IGNORED)[0],
        }

    def sample(self, model: Any) -> str | None:
        tokens, targets = self._read(self.val, 0)
        if not (question := tokens[: (targets != IGNORED).argmax()]).size:
            return None
        return self.tokenizer.decode(model.generate(torch.from_numpy(question), 100, 0.7)[0])

    def _read(self, split: Split, record: int) -> tuple[np.ndarray, np.ndarray]:
        return unmarked(split.document(record), self.tokenizer, self.config.data.seq_len)


def unmarked(
    marked: np.ndarray, tokenizer: Tokenizer, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """A conversation's tokens, and the same with all but the assistant's ignored."""
    is_mark = marked == tokenizer.base_size
    targets = np.where(is_mark.cumsum() % 2, marked, IGNORED)
    return marked[~is_mark][: length + 1], targets[~is_mark][: length + 1]
