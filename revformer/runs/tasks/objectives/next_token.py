"""Next-token prediction."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.images import image_grid, is_image
from revformer.data.sampling import (
    ContextWindows,
    RowWindows,
    ScoringWindows,
    repeated_window,
    shuffled,
    training_window,
    windows_in_epoch,
)
from revformer.data.tokenizer import IdTokenizer, Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.head import IGNORED
from revformer.models.language_model import LanguageModel
from revformer.registry import register
from revformer.runs.backbones.pretrained import pretrained_model
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import CorpusTask, marked_sample
from revformer.runs.tasks.rows import Item, ReadsTokens, Results, summed_losses

_CONTEXT_WINDOWS = 128
_LARGEST_SAMPLE = 4096  # tokens of an image that a run still draws by itself


@register("task", "lm")
class NextToken(ReadsTokens, CorpusTask):
    objective = "bpb"
    extras: tuple[str, ...] = ("start_len", "isolate_documents", "pretrained")

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        super().__init__(config, tokenizer, scoring)
        self.val = self.open_corpus()
        self._row_length = self.corpus.splits["all"].row_length
        self.length = min(config.data.seq_len, self._row_length or config.data.seq_len)
        self.targets_per_example = self.length
        # `Clearing` needs the same order in each epoch.
        self._keeps_order = bool(config.model.ngrams and config.optim.clear_ngrams)
        if isinstance(self.tokenizer, IdTokenizer):  # nobody knows how many bytes its ids stand for
            self.objective = "loss"
        self.windows = self._scoring_windows()
        self.complete_vocabulary()
        has_ends = self.corpus.has_documents or (
            "tokens" in self.corpus.formats and config.data.separator
        )
        may_be_single = scoring.split == "all" or config.model.pretrained
        if config.data.isolate_documents and not (has_ends or may_be_single):
            raise ConfigError(
                f"{self.corpus.label} is a single text, so data.isolate_documents has nothing to "
                "keep apart; unset it, give records or a folder, or for token ids set "
                "data.separator."
            )

    def _scoring_windows(self) -> ScoringWindows | RowWindows | ContextWindows:
        scoring = self.scoring
        if (stride := scoring.stride or self.length) > self.length:
            raise ConfigError(f"A stride of {stride} would skip tokens; use {self.length} or less.")
        if not (row_length := self.val.row_length):
            if scoring.contexts:
                return self._context_windows()
            return ScoringWindows(self.val.tokens, self.length, stride, scoring.limit)
        if scoring.stride or scoring.contexts or self.config.data.start_len:
            raise ConfigError(
                f"Each row of {self.corpus.label} is an example, so --stride, --context and "
                "data.start_len do not apply. To read it as one text, set data.format=tokens."
            )
        return RowWindows(self.val.tokens, min(self.length, row_length), row_length, scoring.limit)

    def _context_windows(self) -> ContextWindows:
        tokens, scoring, longest = self.val.tokens, self.scoring, max(self.scoring.contexts)
        if len(tokens) < longest:
            raise DataError(
                f"The {scoring.split} split has {len(tokens)} tokens, fewer than a context of "
                f"{longest}; give a shorter one, or more text with --data."
            )
        block = min(scoring.stride or max(1, min(scoring.contexts) // 4), scoring.limit or longest)
        count = scoring.limit // block if scoring.limit else _CONTEXT_WINDOWS
        return ContextWindows(tokens, self.length, longest, block, count)

    def complete_vocabulary(self) -> None:
        if not self.config.model.pretrained:
            is_needed = self.corpus.has_documents and self.tokenizer.own_separator is None
            self.complete_model(n_special=int(is_needed))

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return pretrained_model(config) if config.model.pretrained else LanguageModel(config.model)

    def check_trainable(self) -> None:
        super().check_trainable()
        if (size := len(self.corpus.splits["train"].tokens)) < self.length:
            raise DataError(
                f"{self.corpus.label} is too short: it has {size} tokens to train on, fewer than "
                f"data.seq_len={self.length}. Use more text, or a smaller data.seq_len."
            )
        self.corpus.check_shares(self.config.data.split)

    def train_batch(self, indices: range) -> dict[str, Any]:
        rows, length = self.training_rows(indices), self.training_length(indices)
        tokens, targets = rows[:, :-1].reshape(-1, length), rows[:, 1:].reshape(-1, length)
        return started(self.tokenizer, tokens, targets) | self.documents_of(tokens)

    def documents_of(self, tokens: Tensor) -> dict[str, Tensor]:
        """A document's first input is the start token or, without one, the separator before it."""
        if not self.config.data.isolate_documents:
            return {}
        start = self.tokenizer.start
        return {
            "documents": (tokens == (self.tokenizer.separator if start is None else start)).cumsum(
                1
            )
        }

    def training_length(self, indices: range) -> int:
        return min(super().training_length(indices), self.length)

    def training_rows(self, indices: range) -> Tensor:
        """[batch, 1 + length]: each window after the token that precedes it."""
        split, separator = self.corpus.splits["train"], self.tokenizer.separator
        seed = self.config.seed
        if self._row_length:
            all_rows = RowWindows(split.tokens, self.length, self._row_length)
            places = (i % len(all_rows) if self._keeps_order else i for i in indices)
            windows = [all_rows[shuffled(i, len(all_rows), seed)][0] for i in places]
        else:
            window_at = repeated_window if self._keeps_order else training_window
            windows = [window_at(split.tokens, self.length, i, seed) for i in indices]
        rows = [split.store.read(window.start - 1, window.stop, separator) for window in windows]
        return torch.from_numpy(np.stack(rows))

    def train_size(self) -> int:
        tokens = self.corpus.splits["train"].tokens
        if self._row_length:
            return len(RowWindows(tokens, self.length, self._row_length))
        if self._keeps_order:
            return -(-len(tokens) // self.length)
        return windows_in_epoch(tokens, self.length)

    def val_size(self) -> int:
        return len(self.windows)

    def val_batch(self, indices: range) -> dict[str, Any]:
        windows = [self.windows[index] for index in indices]
        rows = [(self.read(w.start - 1, w.stop), len(scored)) for w, scored in windows]
        tokens, targets = scoring_rows(rows)
        n_bytes = sum(self.val.store.bytes_between(s.start, s.stop) for _, s in windows)
        return (
            started(self.tokenizer, tokens, targets)
            | {"bytes": n_bytes}
            | self.documents_of(tokens)
        )

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return _losses(model, batch, "sum"), (batch["targets"] != IGNORED).sum()

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor | float]:
        if not self.scoring.by_position:
            return super().measure(model, batch) | {"bytes": batch["bytes"]}
        losses, scored = _losses(model, batch, "none").double(), batch["targets"] != IGNORED
        totals = {"loss": losses.sum(), "count": scored.sum(), "bytes": batch["bytes"]}
        for start, end in self._position_bins():
            totals[f"loss {end}"] = losses[:, start:end].sum()
            totals[f"count {end}"] = scored[:, start:end].sum()
        return totals

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        metrics: dict[str, Any] = super().metrics(totals)
        if self.objective == "bpb":
            metrics["bpb"] = totals["loss"] / math.log(2) / max(totals["bytes"], 1)
        if self.scoring.by_position:
            metrics["by_position"] = [
                {"first": start + 1, "last": end, "loss": totals[f"loss {end}"] / count}
                for start, end in self._position_bins()
                if (count := totals[f"count {end}"])
            ]
        return metrics

    def _position_bins(self) -> list[tuple[int, int]]:
        """Of a window's positions, two for each doubling."""
        ends = (round(2 ** (n / 2)) for n in range(2 * self.length.bit_length() + 1))
        return [*pairwise(sorted({0, *(min(end, self.length) for end in ends)}))]

    def sample(self, model: Any) -> Any:
        shape = self.config.data.row_shape
        if shape and is_image(shape) and math.prod(shape) == self.length <= _LARGEST_SAMPLE:
            return sample_images(model, shape, 16, temperature=1.0)
        room = self.length if self.config.model.pretrained or model.stack.positions else math.inf
        shown = self.val.tokens[: max(1, min(64, self.length // 4))]
        count = int(min(256, self.length, room - len(shown)))
        return marked_sample(model, self.tokenizer, self.read(shown.start, shown.stop), count)

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        """A record is scored as `evaluate` scores a file that holds it alone."""
        tokenizer = model.tokenizer

        def scored_rows(item: Item) -> Iterator[tuple[Tensor, int]]:
            before = tokenizer.separator if tokenizer.definition else ord("\n")
            for window in cls.rows_of(item.tokens, config, tokenizer):
                yield torch.from_numpy(np.append(before, window)), len(window)
                before = int(window[-1])

        totals = summed_losses(
            model,
            config,
            [*map(scored_rows, items)],
            lambda rows: started(tokenizer, *scoring_rows(rows)),
        )
        sizes = (int(item.widths.sum()) for item in items)
        return [
            {
                "loss": loss / count if count else None,
                "bpb": loss / math.log(2) / size if count and size else None,
                "tokens": count,
                "bytes": size or None,
            }
            for size, (loss, count) in zip(sizes, totals, strict=True)
        ]

    def read(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(self.val.store.read(start, stop, self.tokenizer.separator))


def sample_images(model: Any, shape: list[int], count: int, **sampling: Any) -> Any:
    """A grid of them, from a model that was trained on the rows of an array."""
    start = torch.full((count, 1), model.tokenizer.separator)
    rows = model.generate(start, math.prod(shape), **sampling)[:, 1:]
    return image_grid(rows.cpu().numpy(), shape, model.tokenizer)


def scoring_rows(rows: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    """Inputs and targets, from windows after their preceding tokens and how many of each count."""
    tokens = torch.zeros(len(rows), max(len(row) - 1 for row, _ in rows), dtype=torch.long)
    targets = torch.full_like(tokens, IGNORED)
    for index, (row, count) in enumerate(rows):
        tokens[index, : len(row) - 1] = row[:-1]
        targets[index, len(row) - 1 - count : len(row) - 1] = row[-count:]
    return tokens, targets


def started(tokenizer: Tokenizer, tokens: Tensor, targets: Tensor) -> dict[str, Any]:
    """A model that knows a start token needs it at the start of each row, and never says it."""
    if (start := tokenizer.start) is not None:
        tokens = tokens.index_fill(1, torch.tensor([0]), start)
        if start != tokenizer.separator:
            targets = targets.masked_fill(targets == start, IGNORED)
    return {"tokens": tokens, "targets": targets}


def _losses(model: nn.Module, batch: dict[str, Any], reduction: str) -> Tensor:
    inputs = {key: batch[key] for key in ("mask", "targets", "documents") if key in batch}
    return model(batch["tokens"], **inputs, reduction=reduction)
