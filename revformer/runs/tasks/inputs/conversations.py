"""Conversations, scored on the assistant's turns."""

import textwrap
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.chats import ChatReading, decode_rows
from revformer.data.corpus import Split
from revformer.data.sampling import shuffled
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.head import IGNORED
from revformer.registry import register
from revformer.runs.backbones.pretrained import pretrained_model
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import marked_sample, padded
from revformer.runs.tasks.inputs.records import ReadsRecords
from revformer.runs.tasks.rows import Item, ReadsTokens, Results, summed_losses

Row = tuple[np.ndarray, np.ndarray]  # tokens, and which of them are scored


class _Rows(NamedTuple):
    """The rows of a split that have something to score within the length."""

    split: Split
    places: np.ndarray  # of each: the number of its record, and its number within that
    n_cut: int  # records that lose a part of their answers
    n_skipped: int  # records that have no row


@register("task", "chat")
class Chat(ReadsTokens, ReadsRecords):
    """An example is one row of a conversation, cut to `data.seq_len` tokens."""

    extras = "pretrained", "isolate_documents"  # each row is one document anyway

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        if not config.model.pretrained:
            raise ConfigError("task.name=chat needs a chat template; give a model.pretrained.")
        super().__init__(config, tokenizer, scoring, ChatReading.of(config.data.text_field))
        self._val = self._usable(self.val, "validate on")
        self.targets_per_example = max(1, len(self.val.tokens) // len(self.val.records) // 2)

    def check_trainable(self) -> None:
        super().check_trainable()
        self._train = self._usable(self.corpus.split("train"), "train on")

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return pretrained_model(config)

    def describe(self) -> str:
        """Also shows what is scored in one example."""
        parts = self._train, self._val
        count, length = sum(len(rows.split.records) for rows in parts), self.config.data.seq_len
        pairs = zip(*self._row(self._train, 0), strict=True)
        shown = ""
        for is_scored, run in groupby(pairs, lambda pair: pair[1]):
            text = self.tokenizer.original.decode([token for token, _ in run])  # type: ignore[attr-defined]
            text = text if len(text) <= 400 else f"{text[:200]} [...] {text[-200:]}"
            shown += f"⟦{text}⟧" if is_scored else text
        return (
            f"{super().describe()}\nOf {count:,} conversations to train and validate on, "
            f"{sum(rows.n_cut for rows in parts):,} are cut to data.seq_len={length}, and "
            f"{sum(rows.n_skipped for rows in parts):,} skipped for having no answer to learn "
            "within it. The ⟦marked⟧ tokens are scored:\n"
            f"{textwrap.indent(shown.rstrip(), '  | ', bool)}"
        )

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        numbers = (shuffled(i, len(self._train.places), self.config.seed) for i in indices)
        return batch_of([self._row(self._train, n) for n in numbers], self.tokenizer)

    def val_size(self) -> int:
        share = min(1, (self.scoring.limit or len(self.val.tokens)) / len(self.val.tokens))
        return max(1, int(len(self._val.places) * share))

    def val_batch(self, indices: range) -> dict[str, Tensor]:
        numbers = (i * len(self._val.places) // self.val_size() for i in indices)
        return batch_of([self._row(self._val, n) for n in numbers], self.tokenizer)

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        return model(**batch, reduction="sum"), (batch["targets"] != IGNORED).sum()

    def sample(self, model: Any) -> str:
        tokens, is_scored = self._row(self._val, 0)
        question = torch.from_numpy(tokens[: is_scored.argmax()])
        return marked_sample(model, self.tokenizer, question, 100)

    @staticmethod
    def input_reading(config: RunConfig) -> ChatReading:
        return ChatReading.of(config.data.text_field)

    @staticmethod
    def rows_of(tokens: np.ndarray, config: RunConfig, tokenizer: Tokenizer) -> list[np.ndarray]:
        rows = decode_rows(tokens.astype(np.int64), tokenizer.base_size)
        return [tokens[: config.data.seq_len] for tokens, _ in rows[-1:]]

    @staticmethod
    def predict(model: Any, config: RunConfig, items: list[Item]) -> Results:
        """The loss on the assistant's turns."""
        tokenizer, end = model.tokenizer, config.data.seq_len + 1
        chats = [decode_rows(item.tokens.astype(np.int64), tokenizer.base_size) for item in items]
        cut: Any = [[(tokens[:end], scored[:end]) for tokens, scored in rows] for rows in chats]
        totals = summed_losses(model, config, cut, partial(batch_of, tokenizer=tokenizer))
        return [
            {
                "loss": loss / count if count else None,
                "tokens": count,
                "truncated": any(scored[end:].any() for _, scored in rows),
            }
            for rows, (loss, count) in zip(chats, totals, strict=True)
        ]

    def _usable(self, split: Split, purpose: str) -> _Rows:
        places, n_cut, n_skipped, end = [], 0, 0, self.config.data.seq_len + 1
        for record in range(len(split.records)):
            rows = decode_rows(split.document(record), self.tokenizer.base_size)
            found = [(record, n) for n, (_, scored) in enumerate(rows) if scored[1:end].any()]
            n_cut += bool(found) and any(scored[end:].any() for _, scored in rows)
            n_skipped += not found
            places += found
        if not places:
            longest = split.record_store.longest
            raise DataError(
                f"In {self.corpus.label}, there is no answer to {purpose} that begins within "
                f"data.seq_len={end - 1} tokens; "
                + (
                    f"use up to {longest}."
                    if longest > end
                    else "all have weight 0 or label false."
                )
            )
        return _Rows(split, np.array(places), n_cut, n_skipped)

    def _row(self, rows: _Rows, number: int) -> Row:
        (record, index), end = rows.places[number], self.config.data.seq_len + 1
        tokens, is_scored = decode_rows(rows.split.document(record), self.tokenizer.base_size)[
            index
        ]
        return tokens[:end], is_scored[:end]


def batch_of(rows: list[Row], tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Without a mask: in a causal model, padding on the right changes no real token."""
    targets = [np.where(is_scored, tokens, IGNORED)[1:] for tokens, is_scored in rows]
    return {
        "tokens": padded([tokens[:-1] for tokens, _ in rows], tokenizer.separator)[0],
        "targets": padded(targets, IGNORED)[0],
    }
