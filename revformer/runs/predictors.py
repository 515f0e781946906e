"""What each kind of model says about a batch of records."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from revformer.data.chats import ChatReading, decode_rows
from revformer.data.formats.base import Reading
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.head import IGNORED
from revformer.runs.config import RunConfig
from revformer.runs.registry import task_class
from revformer.runs.tasks.base import padded
from revformer.runs.tasks.chat import Chat, batch_of
from revformer.runs.tasks.classification import Classification
from revformer.runs.tasks.language import NextToken, scoring_rows, started
from revformer.runs.tasks.masked import MaskedTokens
from revformer.runs.tasks.seq2seq import SequenceToSequence
from revformer.training.distributed.world import World

T = TypeVar("T")
Results = list[dict[str, Any]]


class Item(NamedTuple):
    """A record as tokens."""

    place: str
    tokens: np.ndarray
    n_bytes: int


class Predictor(ABC):
    """`batch_size` is the number of rows in a forward pass."""

    def __init__(self, model: Any, config: RunConfig, world: World, batch_size: int) -> None:
        self.model, self.length = model, config.data.seq_len
        self.tokenizer: Tokenizer = model.tokenizer
        self.world, self.batch_size = world, batch_size

    @staticmethod
    def reading(config: RunConfig) -> Reading:
        return Reading(fields=(config.data.text_field,))

    @staticmethod  # noqa: B027
    def check(item: Item, config: RunConfig) -> None:
        """Raise if the model cannot take this record."""

    @abstractmethod
    def predict(self, items: list[Item]) -> Results: ...

    def windows(self, tokens: np.ndarray) -> list[np.ndarray]:
        """The rows in which the model reads a record."""
        return [tokens[start : start + self.length] for start in range(0, len(tokens), self.length)]

    def embed(self, items: list[Item]) -> Results:
        """The mean of the last hidden states over a record's tokens."""
        sums: list[Any] = [0.0] * len(items)
        counts = [0] * len(items)
        rows = ((n, row) for n, item in enumerate(items) for row in self.windows(item.tokens))
        for batch in batches((pair for pair in rows if len(pair[1])), self.batch_size):
            tokens, mask = self.world.move(padded([row for _, row in batch]))
            totals = (self.model.hidden_states(tokens, mask).float() * mask[..., None]).sum(1)
            for (number, row), total in zip(batch, totals.double().cpu(), strict=True):
                sums[number], counts[number] = sums[number] + total, counts[number] + len(row)
        means = zip(sums, counts, strict=True)
        return [{"embedding": _short(total / count) if count else None} for total, count in means]


class Labels(Predictor):
    def windows(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [tokens[: self.length]]

    def predict(self, items: list[Item]) -> Results:
        tokens, mask = self.world.move(padded([item.tokens[: self.length] for item in items]))
        rows, names = self.model(tokens, mask).double().softmax(-1).cpu(), self.model.labels
        return [
            {
                "label": names[row.argmax()] if row.isfinite().all() else None,
                "probabilities": dict(zip(names, _short(row), strict=True)),
                "truncated": len(item.tokens) > self.length,
            }
            for item, row in zip(items, rows, strict=True)
        ]


class Targets(Predictor):
    """By greedy decoding, up to the length of training."""

    @staticmethod
    def reading(config: RunConfig) -> Reading:
        return Reading(fields=(config.task.source_field,))

    @staticmethod
    def check(item: Item, config: RunConfig) -> None:
        if len(item.tokens) >= config.data.seq_len:
            raise DataError(
                f"{item.place}: this source has {len(item.tokens)} tokens, and the model takes "
                f"{config.data.seq_len - 1}; shorten it, or raise --seq-len."
            )

    def windows(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [np.append(tokens.astype(np.int64), self.tokenizer.separator)]

    def predict(self, items: list[Item]) -> Results:
        end = self.tokenizer.separator
        source, mask = self.world.move(padded([self.windows(item.tokens)[0] for item in items]))
        rows = self.model.generate(source, end, self.length, source_mask=mask, stop_token=end)
        return [
            {
                "target": self.tokenizer.decode(row[row != end]),
                "truncated": bool((row != end).all()),
            }
            for row in rows
        ]


class Losses(Predictor):
    """A record is scored as `evaluate` scores a file that holds it alone."""

    def predict(self, items: list[Item]) -> Results:
        totals = np.zeros((len(items), 2))
        rows = ((number, row) for number, item in enumerate(items) for row in self.rows(item))
        for batch in batches(rows, self.batch_size):
            inputs = self.world.move(self.batch([row for _, row in batch]))
            losses = self.model(**inputs, reduction="none").double().sum(1)
            counts = (inputs["targets"] != IGNORED).sum(1)
            np.add.at(totals, [n for n, _ in batch], torch.stack([losses, counts], 1).cpu().numpy())
        return [
            {
                "loss": loss / count if count else None,
                "bpb": loss / math.log(2) / item.n_bytes if count and item.n_bytes else None,
                "tokens": int(count),
                "bytes": item.n_bytes or None,
            }
            for item, (loss, count) in zip(items, totals.tolist(), strict=True)
        ]

    def rows(self, item: Item) -> Iterator[Any]:
        before = self.tokenizer.separator if self.tokenizer.definition else ord("\n")
        for window in self.windows(item.tokens):
            yield torch.from_numpy(np.append(before, window.astype(np.int64))), len(window)
            before = int(window[-1])

    def batch(self, rows: list[Any]) -> dict[str, Tensor]:
        return started(self.tokenizer, *scoring_rows(rows))


class Answers(Losses):
    """The loss on the assistant's turns."""

    @staticmethod
    def reading(config: RunConfig) -> Reading:
        return ChatReading.of(config.data.text_field)

    def windows(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [tokens[: self.length] for tokens, _ in self._whole_rows(tokens)[-1:]]

    def predict(self, items: list[Item]) -> Results:
        ends = (
            [scored[self.length + 1 :] for _, scored in self._whole_rows(i.tokens)] for i in items
        )
        return [
            {
                "loss": result["loss"],
                "tokens": result["tokens"],
                "truncated": any(map(np.any, lost)),
            }
            for result, lost in zip(super().predict(items), ends, strict=True)
        ]

    def rows(self, item: Item) -> Iterator[Any]:
        end = self.length + 1
        return ((tokens[:end], scored[:end]) for tokens, scored in self._whole_rows(item.tokens))

    def batch(self, rows: list[Any]) -> dict[str, Tensor]:
        return batch_of(rows, self.tokenizer)

    def _whole_rows(self, tokens: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return decode_rows(tokens.astype(np.int64), self.tokenizer.base_size)


class OnlyEmbeddings(Predictor):
    def predict(self, items: list[Item]) -> Results:
        return [{} for _ in items]


def predictor_class(config: RunConfig, embeddings: bool) -> type[Predictor]:
    kinds: dict[type, type[Predictor]] = {
        Classification: Labels,
        SequenceToSequence: Targets,
        Chat: Answers,
        MaskedTokens: OnlyEmbeddings,
        NextToken: Losses,
    }
    found = next((kinds[task] for task in task_class(config).__mro__ if task in kinds), None)
    if found is None:
        raise ConfigError(
            f"The task {config.task.name} does not read records of text, so there is nothing to "
            "predict from; call the model that revformer.load returns."
        )
    if found is OnlyEmbeddings and not embeddings:
        raise ConfigError("A masked language model gives only embeddings; add --embeddings.")
    return found


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def _short(values: Tensor) -> list[float]:
    """With no more digits than single precision has."""
    return [float(str(value)) for value in values.float().numpy()]
