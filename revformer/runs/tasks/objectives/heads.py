"""What the objectives share whose model is a body with a head."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Corpus, reading_of
from revformer.data.files import find_files
from revformer.data.formats.base import warn_once
from revformer.data.input_fields import columns_among, first_labelled, pair_among
from revformer.data.output import short
from revformer.data.records import Record
from revformer.errors import DataError
from revformer.runs.backbones.base import SpecialTokens
from revformer.runs.config import RunConfig
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Objective, Opened
from revformer.runs.tasks.rows import (
    Item,
    Results,
    framed,
    framed_pair,
    in_passes,
    padded,
    room_in_row,
    to_device_of,
)

_UNUSUAL = 10  # standard deviations from the mean of training


class WithHead(Objective):
    takes_measurements = True

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.config.task.objective

    @classmethod
    def special_tokens_for(cls, data: Opened) -> SpecialTokens:
        """A separator stands between the texts of a pair."""
        is_pair = data.corpus and len(data.corpus.reading.fields) > 1
        return SpecialTokens(wanted=1, required=1 if is_pair else 0)

    @staticmethod
    def random_loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens).float().square().mean()

    def error_if_wanted(self, error: float) -> dict[str, float]:
        """One minus the main metric, since an objective must fall."""
        return {"error": error} if self.metric == "error" else {}

    def in_steps(self, numbers: np.ndarray) -> np.ndarray:
        """Measurements as [time, channels]. Tokens stay as they are."""
        channels = self.config.model.channels
        return numbers.reshape(-1, channels) if channels else numbers

    def each_row(self, call: Callable[..., Tensor], model: Any, rows: list[Any]) -> list[Tensor]:
        """What `call` gives for each row, on the CPU."""
        found: dict[int, Tensor] = {}
        for numbers in in_passes(rows, self.config):
            outputs = call(*to_device_of(model, padded([rows[n] for n in numbers])))
            found |= zip(numbers, outputs.double().cpu(), strict=True)
        return [found[number] for number in range(len(rows))]


class WholeRecord(WithHead):
    """One answer for a record, from its first `data.seq_len` tokens."""

    progress_unit, takes_pairs = "examples", True
    _n_unusual = 0  # records that a warning has named

    @abstractmethod
    def targets(self, labels: list[Any]) -> Tensor: ...

    @abstractmethod
    def answer(self, outputs: Tensor) -> dict[str, Any]:
        """From the model's outputs for one record."""

    @staticmethod
    def inputs_of(config: RunConfig) -> dict[str, Any]:
        """The arguments of a `Reading`."""
        return {"fields": config.data.text_fields, "columns": tuple(config.data.columns)}

    @classmethod
    def layers_before_reading(cls, config: RunConfig) -> Iterator[Layer]:
        data = config.data
        if not (data.path and config.is_derived("data.text_field")):
            return
        reading = replace(reading_of(data, cls.reading(config)), split_field=data.split_field)
        if not data.columns and (row := first_labelled(find_files(data.path), reading)):
            if pair := pair_among(row.values):
                yield Layer(Rank.DATA, "the fields", {"data.text_field": pair})
            elif columns := columns_among(row, reading):
                yield Layer(Rank.DATA, "the fields", {"data.columns": columns})

    def targets_in(self, length: int) -> int:
        return 1

    def rows_of(self, tokens: Any) -> list[np.ndarray]:
        if isinstance(tokens, tuple):
            return [framed_pair(tokens, self.config.data.seq_len, self.tokenizer)]
        return [framed(self.in_steps(tokens)[: self._room], self.tokenizer)]

    def batch(self, samples: list[Any]) -> dict[str, Tensor]:
        if self.config.model.template and any(self._is_cut(x.tokens) for x in samples):
            warn_once(
                "Some records differ from those of training in places that the model does not "
                "read. To read all places, train with model.template=[]."
            )
        tokens, mask = padded([self.rows_of(sample.tokens)[0] for sample in samples])
        return {"tokens": tokens, "mask": mask, "targets": self.targets([x.label for x in samples])}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return model(**batch, reduction="sum"), len(batch["targets"])

    def describe(self, corpus: Corpus) -> str:
        splits = (corpus.splits[name] for name in ("train", "val", "test"))
        lengths = np.concatenate([x.lengths() for x in splits]) // (self.config.model.channels or 1)
        lines, template = [""], self.config.model.template
        if count := (lengths > self._room).sum():
            lines.append(
                f"{count:,} texts are cut to data.seq_len={self.config.data.seq_len}; the longest "
                f"has {lengths.max():,}."
            )
        if template:
            lines.append(
                f"The training records differ in only {template.count(-1):,} of their "
                f"{len(template):,} places, and the model reads those. model.template=[] reads all."
            )
        return "\n".join(lines)

    def item_of(self, record: Record) -> Item:
        place = record.row.place
        texts, widths = zip(*(self.tokenizer.encode_whole(x, place) for x in record.documents))  # noqa: B905
        item = Item(record, texts if len(texts) > 1 else texts[0], widths[0])
        if (template := self.config.model.template) and len(item.tokens) != len(template):
            raise DataError(
                f"{place}: this record has {len(item.tokens):,} tokens, and the model has learnt "
                f"aligned ones of {len(template):,}; align it, or train with model.template=[]."
            )
        if (scaling := self.config.model.scaling) and not len(item.tokens) % len(scaling[0]):
            distances = abs(self.in_steps(item.tokens) - scaling[0]) / scaling[1]
            self._warn_if_unusual(distances.max(), place)
        return item

    def predict(self, model: Any, items: list[Item]) -> Results:
        outputs = self.each_row(model, model, self._rows(items))
        return [
            self.answer(row) | {"truncated": self._is_cut(item.tokens)}
            for item, row in zip(items, outputs, strict=True)
        ]

    def embed(self, model: Any, items: list[Item]) -> Results:
        means = self.each_row(model.mean_hidden_state, model, rows := self._rows(items))
        pairs = zip(rows, means, strict=True)
        return [{"embedding": short(mean.numpy()) if len(row) else None} for row, mean in pairs]

    def _rows(self, items: Iterable[Item]) -> list[np.ndarray]:
        return [self.rows_of(item.tokens)[0] for item in items]

    def _is_cut(self, tokens: Any) -> bool:
        """Whether the model has left out a part of this record that could matter."""
        if isinstance(tokens, tuple):
            return sum(map(len, tokens)) > self._room
        if template := self.config.model.template:
            return len(tokens) != len(template) or bool(
                ((tokens != template) & (np.array(template) >= 0)).any()
            )
        return len(self.in_steps(tokens)) > self._room

    @cached_property
    def _room(self) -> int:
        if len(self.config.data.text_fields) == 1:
            return room_in_row(self.config, self.tokenizer)
        return self.config.data.seq_len - sum(map(len, self.tokenizer.pair_frame))

    def _warn_if_unusual(self, distance: float, place: str) -> None:
        if distance > _UNUSUAL and self._n_unusual < 5:
            self._n_unusual += 1
            warn_once(
                f"{place} has a number {distance:,.0f} standard deviations from the mean of "
                "training, so its prediction may be far off."
            )
