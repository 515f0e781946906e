"""Records with labels. No row reaches beyond one record."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from revformer.data.corpus import Split
from revformer.data.sampling import drawn
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import Opened, Sample
from revformer.runs.tasks.inputs.files import Files
from revformer.runs.tasks.rows import room_in_row


class Records(Files):
    """An example is a whole record. A subclass may make several of one, each with its own place."""

    follows = ("isolate_documents",)  # each row is one document anyway

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        if scoring.stride:
            raise ConfigError("This task scores whole records; leave out --stride.")
        self.length = len(self.scored.tokens) // len(self.scored.records)
        self._val = self.scored_places()

    @classmethod
    def count_examples(cls, config: RunConfig, data: Opened) -> int:
        assert data.corpus is not None
        return len(data.corpus.splits["train"].records)

    def places(self, split: Split, records: Any) -> Sequence[Any]:
        """Of the examples in these records."""
        return records

    def sample(self, split: Split, place: Any) -> Sample:
        return Sample(split.document(place), split.label(place))

    def scored_places(self) -> Any:
        count = len(self.scored.records)
        size = min(count, max(int(count * self.scored_share()), self.config.task.eval_examples))
        return self.places(self.scored, np.arange(size) * count // size)

    @cached_property
    def _train(self) -> Any:
        split = self.corpus.split("train")
        return self.places(split, range(len(split.records)))

    def longest_row(self) -> int:
        return min(self.config.data.seq_len, self.corpus.longest)

    def train_size(self) -> int:
        return len(self._train)

    def train(self, indices: range) -> list[Sample]:
        order = len(self._train), self.config.seed, self.config.data.reshuffle
        split = self.corpus.splits["train"]
        return [self.sample(split, self._train[drawn(index, *order)]) for index in indices]

    def val_size(self) -> int:
        return len(self._val)

    def val(self, indices: range) -> list[Sample]:
        return [self.sample(self.scored, self._val[index]) for index in indices]


class WindowTags(NamedTuple):
    names: list[str]
    tags: np.ndarray  # for each token, a place in `names`, or -1
    is_first: bool  # of its record's windows


class TaggedWindows(Records):
    """An example is a window of a record, so no part of a long one is lost."""

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        self._room = room_in_row(config, data.tokenizer)
        super().__init__(config, data, scoring)
        self.length = min(self.length, self._room)

    def places(self, split: Split, records: Any) -> Any:
        """For each window: its record, and the token at which it starts."""
        counts = np.maximum(1, -(-split.lengths()[records] // self._room))
        starts = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.c_[np.repeat(records, counts), starts * self._room]

    def sample(self, split: Split, place: Any) -> Sample:
        (record, start), store = place, split.record_store
        tags = split.tags(record)[start : start + self._room]
        first = store.document_start(split.records[record]) + start
        tokens = store.tokens[first : first + len(tags)]
        return Sample(tokens, WindowTags(store.label_names, tags, bool(start == 0)))
