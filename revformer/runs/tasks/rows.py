"""Records as tokens, in rows that a model can take."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data import arrays
from revformer.data.corpus import as_published, reading_of
from revformer.data.examples import Example, records_in
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.output import short
from revformer.data.records import Record
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.token_model import TokenModel
from revformer.runs.config import RunConfig
from revformer.torch_private import tree_map
from revformer.training.micro_batches import within

T = TypeVar("T")
Results = list[dict[str, Any]]


class Item(Example):
    """A record with its tokens, and the bytes of text that each stands for."""

    def __init__(self, record: Record, tokens: Any, widths: np.ndarray) -> None:
        super().__init__(record)
        self.tokens, self.widths = tokens, widths


def read_items(
    config: RunConfig,
    reading: Reading,
    item_of: Callable[[Record], Item],
    is_wanted: Callable[[int], bool],
) -> Iterator[Item | None]:
    """The records at `data.path`. One whose number is not wanted gives None, untokenized."""
    data, files = config.data, find_files(config.data.path or "", "--data")
    reading = as_published(files, data, reading_of(data, reading))
    for file in (file for file in files if arrays.has_rows(file, reading)):
        check_channels(config, arrays.row_shape(file, reading), str(file))
    for number, record in enumerate(records_in(files, reading, data.token_dtype)):
        item = item_of(record) if is_wanted(number) else None
        deque(record.documents[0], 0)  # which must be read before the next
        if item is not None and record.format == "rows":
            check_row(config, len(item.tokens), item.place)
        yield item


def check_channels(config: RunConfig, shape: list[int], place: str) -> None:
    """A signal with its axes exchanged has the right number of numbers."""
    known = config.data.row_shape or []
    if config.model.channels and min(len(known), len(shape)) > 1 and known[1:] != shape[1:]:
        raise DataError(
            f"{place} has rows of shape {shape}, and this run has data.row_shape={known}; give "
            "them as [time, channel]."
        )


def check_row(config: RunConfig, count: int, place: str, is_new_run: bool = False) -> None:
    """A trained model with rotary positions takes rows of any length."""
    shape = config.data.row_shape
    channels = config.model.channels or 1
    is_free = config.model.positions == "rotary" and count % channels == 0 and not is_new_run
    is_free = is_free and channels < math.prod(shape or [])
    if shape and math.prod(shape) != count and not is_free:
        raise DataError(
            f"{place}: a row has {count:,} numbers, and this run has data.row_shape={shape}; make "
            "them alike."
        )


def mean_hidden_states(model: Any, config: RunConfig, records: list[list[np.ndarray]]) -> Results:
    """For each record, the mean of the hidden states over all its rows."""
    sums: list[Any] = [0.0] * len(records)
    rows = ((number, row) for number, own in enumerate(records) for row in own if len(row))
    for batch in batches(rows, config.trainer.micro_batch_size):
        tokens, mask = to_device_of(model, padded([row for _, row in batch]))
        totals = (model.hidden_states(tokens, mask).float() * mask[..., None]).sum(1)
        for (number, _), total in zip(batch, totals.double().cpu(), strict=True):
            sums[number] = sums[number] + total
    means = zip(sums, (sum(map(len, own)) for own in records), strict=True)
    return [
        {"embedding": short((total / count).numpy()) if count else None} for total, count in means
    ]


def room_in_row(config: RunConfig, tokenizer: Tokenizer) -> int:
    """How many of a record's own tokens fit in a row, beside the special tokens."""
    return max(1, config.data.seq_len - sum(map(len, tokenizer.frame)))


def windows_of(tokens: np.ndarray, config: RunConfig, tokenizer: Tokenizer) -> list[np.ndarray]:
    size = room_in_row(config, tokenizer)
    return [framed(tokens[at : at + size], tokenizer) for at in range(0, len(tokens), size)]


def framed(tokens: np.ndarray, tokenizer: Tokenizer, fill: int | None = None) -> np.ndarray:
    """Add the special tokens that a pretrained model expects around a text, or `fill` in their
    places.
    """
    if tokens.ndim > 1:
        return tokens
    before, after = (part if fill is None else [fill] * len(part) for part in tokenizer.frame)
    return np.concatenate([np.asarray(part, np.int64) for part in (before, tokens, after)])


def framed_pair(texts: Sequence[np.ndarray], length: int, tokenizer: Tokenizer) -> np.ndarray:
    """At most `length` tokens. The longer text is cut first."""
    (first, second), (before, between, after) = texts, tokenizer.pair_frame
    room = max(2, length - len(before + between + after))
    first = first[: max(room // 2, room - len(second))]
    parts = before, first, between, second[: room - len(first)], after
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def in_passes(rows: Sequence[np.ndarray], config: RunConfig) -> Iterator[list[int]]:
    """Group the indices of rows of similar length into micro-batches."""
    trainer, order = config.trainer, sorted(range(len(rows)), key=lambda n: len(rows[n]))
    limits = trainer.micro_batch_size, trainer.micro_batch_tokens or math.inf
    return (order[x.start : x.stop] for x in within([len(rows[n]) for n in order], *limits))


def padded(rows: Sequence[np.ndarray], fill: int = 0) -> tuple[Tensor, Tensor]:
    """The rows, padded on the right, and the mask of their real tokens."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    dtype = float if rows[0].ndim > 1 else np.int64  # measurements have channels
    tokens = np.full(mask.shape + rows[0].shape[1:], fill, dtype)
    tokens[mask] = np.concatenate(rows)
    return torch.from_numpy(tokens), torch.from_numpy(mask)


def random_tokens(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
    """A model whose vocabulary is not in the config has at least 16 tokens."""
    if isinstance(model, TokenModel):
        return to_device_of(model, model.random_input(batch_size, length))
    return to_device_of(model, torch.randint(config.model.vocab_size or 16, (batch_size, length)))


def to_device_of(model: nn.Module, batch: T) -> T:
    device = next(model.parameters()).device
    return tree_map(lambda x: x.to(device) if isinstance(x, Tensor) else x, batch)


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
