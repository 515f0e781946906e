"""ListOps of Long Range Arena: the value of a long, nested expression."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from revformer.data.listops import expression, tokenizer_definition
from revformer.data.sampling import mix, shuffled
from revformer.data.tokenizer import FileTokenizer, Tokenizer
from revformer.errors import ConfigError
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.objectives.classes import ClassTask

_SIZES = {"train": 96_000, "val": 2_000, "test": 2_000}  # as published


@register("task", "listops")
class ListOps(ClassTask):
    """Each expression is made when it is needed. The splits are the same for every seed."""

    extras = ("start_len",)

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        data = config.data
        fits = (data.start_len or data.seq_len) >= 8 and data.seq_len <= 8000
        if data.path or data.tokenizer or not fits or scoring.split == "all":
            raise ConfigError(
                "task=listops makes its own data, in the splits train, val and test. It needs "
                "lengths from 8 to 8000, and no data.path or data.tokenizer."
            )
        config = replace(config, task=replace(config.task, labels=[*"0123456789"]))
        super().__init__(config, FileTokenizer(tokenizer_definition()), scoring)
        self.fingerprint = "listops"
        self.complete_body()

    def train_size(self) -> int:
        return _SIZES["train"]

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        """While the length grows, several shorter expressions stand for each example."""
        config, size = self.config, self.config.trainer.batch_size
        step, first = divmod(indices[0], size)
        length = self.training_length(indices)
        count = config.data.seq_len // length
        examples = _of_step(range(step * size, (step + 1) * size), config.seed, length, count)
        return self._batch(examples[first * count : (first + len(indices)) * count])

    def val_size(self) -> int:
        size = _SIZES[self.scoring.split]
        return min(size, self.config.task.eval_examples) if self.scoring.limit else size

    def val_batch(self, indices: range) -> dict[str, Tensor]:
        split, length = [*_SIZES].index(self.scoring.split), self.config.data.seq_len
        return self._batch([expression(mix(split, index), length) for index in indices])

    def _batch(self, examples: list[tuple[list[int], int]]) -> dict[str, Tensor]:
        rows, values = zip(*examples, strict=True)
        inputs = self.inputs_of(map(np.array, rows), self.config, self.tokenizer)
        return inputs | {"targets": torch.tensor(values)}


@lru_cache(maxsize=1)
def _of_step(indices: range, seed: int, length: int, count: int) -> list[tuple[list[int], int]]:
    """Sorted by length, so that a micro-batch is not half padding."""
    numbers = (shuffled(index, _SIZES["train"], seed) for index in indices)
    seeds = (mix(0, number + n * _SIZES["train"]) for number in numbers for n in range(count))
    return sorted((expression(seed, length) for seed in seeds), key=lambda pair: len(pair[0]))
