"""What our tasks share for predictions: records as tokens, in rows that a model can take."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import as_published, reading_of
from revformer.data.examples import Example, records_in
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.records import Record
from revformer.data.tokenizer import Tokenizer
from revformer.models.head import IGNORED
from revformer.runs.config import RunConfig
from revformer.runs.tasks.base import check_row, padded
from revformer.torch_private import tree_map

T = TypeVar("T")
Results = list[dict[str, Any]]


class Item(Example):
    """A record with its tokens, and the bytes of text that each stands for."""

    def __init__(self, record: Record, tokens: np.ndarray, widths: np.ndarray) -> None:
        super().__init__(record)
        self.tokens, self.widths = tokens, widths


class ReadsTokens:
    """For a task that predicts from one text or row of each record."""

    @staticmethod
    def input_reading(config: RunConfig) -> Reading:
        return Reading(fields=(config.data.text_field,))

    @classmethod
    def read_inputs(cls, config: RunConfig, tokenizer: Tokenizer) -> Iterator[Item]:
        data, files = config.data, find_files(config.data.path or "", "--data")
        reading = as_published(files, data, reading_of(data, cls.input_reading(config)))
        for record in records_in(files, reading, data.token_dtype):
            item = cls.item_of(record, config, tokenizer)
            if record.format == "rows":
                check_row(config, len(item.tokens), item.place)
            yield item

    @classmethod
    def item_of(cls, record: Record, config: RunConfig, tokenizer: Tokenizer) -> Item:
        """Raises if the model cannot take this record."""
        return Item(record, *tokenizer.encode_whole(record.documents[0], record.row.place))

    @staticmethod
    def rows_of(tokens: np.ndarray, config: RunConfig, tokenizer: Tokenizer) -> list[np.ndarray]:
        """The rows in which the model reads a record."""
        size = room_in_row(config, tokenizer)
        return [framed(tokens[at : at + size], tokenizer) for at in range(0, len(tokens), size)]

    @classmethod
    def embed(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        """The mean of the last hidden states over a record's tokens."""
        sums: list[Any] = [0.0] * len(items)
        counts = [0] * len(items)
        rows = (
            (number, row)
            for number, item in enumerate(items)
            for row in cls.rows_of(item.tokens, config, model.tokenizer)
            if len(row)
        )
        for batch in batches(rows, config.trainer.micro_batch_size):
            tokens, mask = to_device_of(model, padded([row for _, row in batch]))
            totals = (model.hidden_states(tokens, mask).float() * mask[..., None]).sum(1)
            for (number, row), total in zip(batch, totals.double().cpu(), strict=True):
                sums[number], counts[number] = sums[number] + total, counts[number] + len(row)
        means = zip(sums, counts, strict=True)
        return [{"embedding": short(total / count) if count else None} for total, count in means]


def summed_losses(
    model: Any, config: RunConfig, records: list[Iterable[T]], collate: Callable[[list[T]], Any]
) -> list[tuple[float, int]]:
    """For each record's rows: a language model's loss, and the count of its targets."""
    totals = np.zeros((len(records), 2))
    rows = ((number, row) for number, own in enumerate(records) for row in own)
    for batch in batches(rows, config.trainer.micro_batch_size):
        inputs = to_device_of(model, collate([row for _, row in batch]))
        losses = model(**inputs, reduction="none").double().sum(1)
        counts = (inputs["targets"] != IGNORED).sum(1)
        np.add.at(totals, [n for n, _ in batch], torch.stack([losses, counts], 1).cpu().numpy())
    return [(loss, int(count)) for loss, count in totals.tolist()]


def room_in_row(config: RunConfig, tokenizer: Tokenizer) -> int:
    """For a record's own tokens."""
    return max(1, config.data.seq_len - sum(map(len, tokenizer.frame)))


def framed(tokens: np.ndarray, tokenizer: Tokenizer, fill: int | None = None) -> np.ndarray:
    """Between the tokens that a pretrained model expects, or with `fill` in their places."""
    before, after = (part if fill is None else [fill] * len(part) for part in tokenizer.frame)
    return np.concatenate([np.asarray(part, np.int64) for part in (before, tokens, after)])


def to_device_of(model: nn.Module, batch: T) -> T:
    device = next(model.parameters()).device
    return tree_map(lambda x: x.to(device) if isinstance(x, Tensor) else x, batch)


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def short(values: Tensor) -> list[float]:
    """With no more digits than single precision has."""
    return [float(str(value)) for value in values.float().cpu().numpy()]
