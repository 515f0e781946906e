"""Inputs that make each example when it is needed, from a seed."""

from abc import abstractmethod
from functools import lru_cache

import numpy as np

from revformer.data import listops
from revformer.data.built_in import DUPLICATION_SYMBOLS, duplication, recall, recall_symbols
from revformer.data.sampling import mix, shuffled
from revformer.data.tokenizer import FileTokenizer, Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Input, Objective, Opened, Sample

_EXPRESSIONS = {"train": 96_000, "val": 2_000, "test": 2_000}  # as published


class _Symbols(Input):
    """Sequences of symbols that stand for no text. A sample's label has a target for each."""

    @staticmethod
    @abstractmethod
    def count_symbols(config: RunConfig) -> int: ...

    @abstractmethod
    def make(self, index: int, seed: int, length: int) -> list[Sample]: ...

    @classmethod
    def open(
        cls, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, goal: type[Objective]
    ) -> Opened:
        if config.data.path:
            raise ConfigError(f"task={config.task.name} makes its own data; unset data.path.")
        size = Layer(
            Rank.FACT, "the task's symbols", {"model.vocab_size": cls.count_symbols(config)}
        )
        return Opened(tokenizer, config.task.name, layers=[size])

    def train(self, indices: range) -> list[Sample]:
        length = self.training_length(indices)
        return [row for index in indices for row in self.make(index, self.config.seed, length)]

    def val(self, indices: range) -> list[Sample]:
        seed, length = -2 if self.scoring.split == "test" else -1, self.config.data.seq_len
        return [row for index in indices for row in self.make(index, seed, length)]


class Duplicates(_Symbols):
    """Sequences `0w0w`, whose second w is scored. That takes attention across half of one."""

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        if config.data.seq_len < 4 or config.data.seq_len % 2:
            raise ConfigError("task=duplication needs an even data.seq_len of at least 4.")
        self.length = config.data.seq_len // 2 - 1

    @staticmethod
    def count_symbols(config: RunConfig) -> int:
        return DUPLICATION_SYMBOLS + 1

    def val_size(self) -> int:
        return max(1, (self.scoring.limit or 2**17) // self.length)

    def make(self, index: int, seed: int, length: int) -> list[Sample]:
        row = duplication(length, seed, index)
        return [Sample(row[:-1], np.where(np.arange(length - 1) < length // 2, IGNORED, row[1:]))]


class KeysAndValues(_Symbols):
    """Pairs of a key and a value stand early in a sequence of filler. Late in it each key comes
    once more, and there its value is the target. That shows how far back a model can reach."""

    follows = ("start_len",)

    def __init__(self, config: RunConfig, data: Opened, scoring: Scoring) -> None:
        super().__init__(config, data, scoring)
        self.length = config.task.pairs
        for length in config.data.start_len or config.data.seq_len, config.data.seq_len:
            if sum(self._spans(length)) > length:
                raise ConfigError(
                    f"{length} tokens have no room for task.pairs={config.task.pairs} and their "
                    "queries; use a greater length, or lower task.pair_span or task.query_span."
                )

    @staticmethod
    def count_symbols(config: RunConfig) -> int:
        return recall_symbols(config.task.pairs)

    def val_size(self) -> int:
        if self.scoring.limit:
            return min(max(1, self.scoring.limit // self.length), 256)
        return min(max(8, 2**22 // self.config.data.seq_len), 256)

    def make(self, index: int, seed: int, length: int) -> list[Sample]:
        shape = self.config.data.seq_len // length, length
        rows = recall(shape, self.config.task.pairs, *self._spans(length), mix(seed, index))
        return [Sample(row, np.where(answers < 0, IGNORED, answers)) for row, answers in rows]

    def _spans(self, length: int) -> tuple[int, int]:
        """How many of the first tokens may hold pairs, and how many of the last queries."""
        task = self.config.task
        early, late = int(length * task.pair_span), int(length * task.query_span)
        return max(2 * task.pairs, early), max(task.pairs, late)


class Expressions(Input):
    """ListOps of Long Range Arena. The splits are the same for every seed."""

    follows = ("start_len",)

    @classmethod
    def open(
        cls, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, goal: type[Objective]
    ) -> Opened:
        data = config.data
        fits = (data.start_len or data.seq_len) >= 8 and data.seq_len <= 8000
        if data.path or data.tokenizer or not fits or scoring.split == "all":
            raise ConfigError(
                "task=listops makes its own data, in the splits train, val and test. It needs "
                "lengths from 8 to 8000, and no data.path or data.tokenizer."
            )
        labels = Layer(Rank.FACT, "the task's symbols", {"task.labels": [*"0123456789"]})
        return Opened(FileTokenizer(listops.tokenizer_definition()), "listops", layers=[labels])

    def train_size(self) -> int:
        return _EXPRESSIONS["train"]

    def train(self, indices: range) -> list[Sample]:
        """While the length grows, several shorter expressions stand for each example."""
        config, size = self.config, self.config.trainer.batch_size
        (step, first), length = divmod(indices[0], size), self.training_length(indices)
        count = config.data.seq_len // length
        samples = _of_step(range(step * size, (step + 1) * size), config.seed, length, count)
        return samples[first * count : (first + len(indices)) * count]

    def val_size(self) -> int:
        size = _EXPRESSIONS[self.scoring.split]
        return min(size, self.config.task.eval_examples) if self.scoring.limit else size

    def val(self, indices: range) -> list[Sample]:
        split, length = [*_EXPRESSIONS].index(self.scoring.split), self.config.data.seq_len
        return [_expression(mix(split, index), length) for index in indices]


def _expression(seed: int, length: int) -> Sample:
    tokens, value = listops.expression(seed, length)
    return Sample(np.array(tokens), str(value))


@lru_cache(maxsize=1)
def _of_step(indices: range, seed: int, length: int, count: int) -> list[Sample]:
    """Sorted by length, so that a micro-batch is not half padding."""
    numbers = (shuffled(index, _EXPRESSIONS["train"], seed) for index in indices)
    seeds = (mix(0, number + n * _EXPRESSIONS["train"]) for number in numbers for n in range(count))
    return sorted((_expression(seed, length) for seed in seeds), key=lambda x: len(x.tokens))
