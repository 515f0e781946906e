"""Records with labels. No row reaches beyond one record."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from revformer.data.corpus import Split
from revformer.data.sampling import GroupedOrder, drawn, overlapping_windows
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import Opened, Sample
from revformer.runs.tasks.inputs.files import Files
from revformer.runs.tasks.rows import room_in_row


class Records(Files):
    """An example is a whole record. A subclass may make several of one, each with its own place."""

    follows = "isolate_documents", "group_by_length"  # each row is one document anyway

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        if scoring.stride:
            raise ConfigError("This task scores whole records; leave out --stride.")
        self.channels = config.model.channels or 1
        self.length = len(self.scored.tokens) // len(self.scored.records) // self.channels
        self._val = np.asarray(self.scored_places())
        self._val_lengths = self.lengths_at(self.scored, self._val)
        if config.data.group_by_length:
            order = np.argsort(self._val_lengths, kind="stable")
            self._val, self._val_lengths = self._val[order], self._val_lengths[order]

    @classmethod
    def count_examples(cls, config: RunConfig, data: Opened) -> int:
        assert data.corpus is not None
        return len(data.corpus.splits["train"].records)

    def places(self, split: Split, records: Any) -> Sequence[Any]:
        """Where each example lies in these records."""
        return records

    def lengths_at(self, split: Split, places: Any) -> np.ndarray:
        return np.minimum(split.lengths()[places] // self.channels, self.config.data.seq_len)

    def sample(self, split: Split, place: Any) -> Sample:
        return Sample(split.input(place), split.label(place))

    def scored_places(self) -> Any:
        count = len(self.scored.records)
        size = min(count, max(int(count * self.scored_share()), self.config.task.eval_examples))
        return self.places(self.scored, np.arange(size) * count // size)

    def longest_row(self) -> int:
        return min(self.config.data.seq_len, self.corpus.longest // self.channels)

    def train_size(self) -> int:
        return len(self._train)

    def train(self, indices: range) -> list[Sample]:
        split = self.corpus.splits["train"]
        return [self.sample(split, self._train[number]) for number in self._drawn(indices)]

    def val_size(self) -> int:
        return len(self._val)

    def val(self, indices: range) -> list[Sample]:
        return [self.sample(self.scored, self._val[index]) for index in indices]

    def lengths(self, indices: range, is_training: bool) -> list[int]:
        own = (
            self._train_lengths[self._drawn(indices)] if is_training else self._val_lengths[indices]
        )
        return own.tolist()

    def _drawn(self, indices: range) -> list[int]:
        data, seed = self.config.data, self.config.seed
        if data.group_by_length:
            return [self._grouped[index] for index in indices]
        return [drawn(index, len(self._train), seed, data.reshuffle) for index in indices]

    @cached_property
    def _train(self) -> Any:
        split = self.corpus.split("train")
        return self.places(split, range(len(split.records)))

    @cached_property
    def _train_lengths(self) -> np.ndarray:
        return self.lengths_at(self.corpus.splits["train"], self._train)

    @cached_property
    def _grouped(self) -> GroupedOrder:
        config = self.config
        how = config.trainer.batch_size, config.seed, config.data.reshuffle
        return GroupedOrder(self._train_lengths, *how)


class WindowTags(NamedTuple):
    names: list[str]
    tags: np.ndarray  # for each token, a place in `names`, or -1. The last token of a word has it
    scored: slice  # the tokens for which no other window has more context
    place: tuple[int, int]  # its record, and its first token in that


class TaggedWindows(Records):
    """An example is a window of a record, so no part of a long one is lost."""

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        self._room = room_in_row(config, data.tokenizer)
        super().__init__(config, data, scoring)
        self.length = min(self.length, self._room)

    def places(self, split: Split, records: Any) -> Any:
        """For each window: its record, its start and end, and those of its scored part."""
        lengths = split.lengths()[records] // self.channels
        windows = overlapping_windows(lengths, self._room, self.config.task.overlap)
        return np.c_[np.asarray(records)[windows[:, 0]], windows[:, 1:]]

    def lengths_at(self, split: Split, places: Any) -> np.ndarray:
        return places[:, 2] - places[:, 1]

    def sample(self, split: Split, place: Any) -> Sample:
        (record, start, end, *scored), store, size = (
            place.tolist(),
            split.record_store,
            self.channels,
        )
        first = store.document_start(split.records[record])
        own = slice(first + start * size, first + end * size)
        tokens = store.tokens[own].reshape(-1, size) if store.has_floats else store.tokens[own]
        tags, scored = store.labels[own][size - 1 :: size], [at - start for at in scored]
        return Sample(tokens, WindowTags(store.label_names, tags, slice(*scored), (record, start)))
