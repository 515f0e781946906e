"""Windows of a stream of tokens, or of the rows of an array."""

from typing import NamedTuple

import numpy as np

from revformer.data.corpus import Split
from revformer.data.sampling import (
    ContextWindows,
    RowWindows,
    ScoringWindows,
    TrainingWindows,
    drawn,
    mix,
)
from revformer.errors import ConfigError, DataError
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import Opened
from revformer.runs.tasks.inputs.files import Files

_CONTEXT_WINDOWS = 128


class Window(NamedTuple):
    tokens: np.ndarray  # with the one before them
    scored: range  # the places of its last ones in the store
    split: Split
    seed: int  # for what is random about this example
    row_length: int | None = None  # in training: of the rows into which it is cut


class Windows(Files):
    follows = "start_len", "isolate_documents"

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        corpus, settings = self.corpus, config.data
        self._row_length = corpus.splits["all"].row_length
        self.length = min(settings.seq_len, self._row_length or settings.seq_len)
        self._scored_windows, tokens = self._scoring_windows(), corpus.splits["train"].tokens
        self._windows = (
            RowWindows(tokens, self.length, self._row_length)
            if self._row_length
            else TrainingWindows(tokens, self.length, config.seed, settings.reshuffle)
        )
        has_ends = corpus.has_documents or ("tokens" in corpus.formats and settings.separator)
        is_asked_for = config.is_stated_against_default("data.isolate_documents")
        if settings.isolate_documents and is_asked_for and not has_ends:
            raise ConfigError(
                f"{corpus.label} is a single text, so data.isolate_documents has nothing to keep "
                "apart; unset it, give records or a folder, or for token ids set data.separator."
            )

    @classmethod
    def count_examples(cls, config: RunConfig, data: Opened) -> int:
        assert data.corpus is not None
        train = data.corpus.splits["train"]
        return len(train.tokens) // min(config.data.seq_len, train.row_length or 2**62)

    def check_trainable(self) -> None:
        super().check_trainable()
        if (size := len(self.corpus.splits["train"].tokens)) < self.length:
            raise DataError(
                f"{self.corpus.label} is too short: it has {size} tokens to train on, fewer than "
                f"data.seq_len={self.length}. Use more text, or a smaller data.seq_len."
            )

    def train_size(self) -> int:
        return len(self._windows)

    def train(self, indices: range) -> list[Window]:
        split, seed, windows = self.corpus.splits["train"], self.config.seed, self._windows
        if isinstance(windows, RowWindows):
            numbers = (drawn(i, len(windows), seed, self.config.data.reshuffle) for i in indices)
            places = [windows[number][0] for number in numbers]
        else:
            places = [windows[index] for index in indices]
        length = min(self.training_length(indices), self.length)
        return [
            Window(self._read(split, own), own, split, mix(seed, index), length)
            for index, own in zip(indices, places, strict=True)
        ]

    def val_size(self) -> int:
        return len(self._scored_windows)

    def val(self, indices: range) -> list[Window]:
        pairs = ((index, *self._scored_windows[index]) for index in indices)
        return [Window(self._read(self.scored, all), own, self.scored, i) for i, all, own in pairs]

    def _read(self, split: Split, places: range) -> np.ndarray:
        return split.store.read(places.start - 1, places.stop, self.tokenizer.separator)

    def _scoring_windows(self) -> ScoringWindows | RowWindows | ContextWindows:
        scoring, tokens = self.scoring, self.scored.tokens
        if (stride := scoring.stride or self.length) > self.length:
            raise ConfigError(f"A stride of {stride} would skip tokens; use {self.length} or less.")
        if not (row_length := self.scored.row_length):
            if scoring.contexts:
                return self._context_windows()
            return ScoringWindows(tokens, self.length, stride, scoring.limit)
        if scoring.stride or scoring.contexts or self.config.data.start_len:
            raise ConfigError(
                f"Each row of {self.corpus.label} is an example, so --stride, --context and "
                "data.start_len do not apply. To read it as one text, set data.format=tokens."
            )
        return RowWindows(tokens, min(self.length, row_length), row_length, scoring.limit)

    def _context_windows(self) -> ContextWindows:
        tokens, scoring, longest = self.scored.tokens, self.scoring, max(self.scoring.contexts)
        if len(tokens) < longest:
            raise DataError(
                f"The {scoring.split} split has {len(tokens)} tokens, fewer than a context of "
                f"{longest}; give a shorter one, or more text with --data."
            )
        block = min(scoring.stride or max(1, min(scoring.contexts) // 4), scoring.limit or longest)
        count = scoring.limit // block if scoring.limit else _CONTEXT_WINDOWS
        return ContextWindows(tokens, self.length, longest, block, count)
