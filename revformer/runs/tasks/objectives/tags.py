"""A tag for each word, character or token of a record."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.label_sets import tag_numbers, tags_of
from revformer.data.labels import TagReading, last_tokens
from revformer.data.records import Record
from revformer.data.scores import END, tag_scores
from revformer.models import readouts
from revformer.models.head import IGNORED, cross_entropy
from revformer.runs.backbones import Backbone
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer, Rank
from revformer.runs.tasks.base import Objective, Sample
from revformer.runs.tasks.objectives.heads import outputs_loss
from revformer.runs.tasks.rows import Item, Results, batches, framed, padded, to_device_of


class _Words(Item):
    last_tokens: np.ndarray


class Tags(Objective):
    random_loss = staticmethod(outputs_loss)

    @staticmethod
    def reading(config: RunConfig, has_labels: bool = True) -> TagReading:
        label_field = config.task.label_field if has_labels else None
        return TagReading(fields=(config.data.text_field,), label_field=label_field)

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterator[Layer]:
        is_same_data = scoring.trained_on in ("", corpus.fingerprint)
        labels = tags_of(corpus, config.task.labels, is_same_data)
        yield Layer(Rank.DATA, "the labels", {"task.labels": labels})

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return backbone.with_head(readouts.Tags(backbone.config.task.labels or 2))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return tag_numbers(self.config.task.labels or [], is_ordered=True)

    def describe(self, corpus: Corpus) -> str:
        labels = self.config.task.labels or []
        return f", {len(labels)} tags: {', '.join(labels[:50])}"

    def batch(self, samples: list[Sample]) -> dict[str, Tensor]:
        numbers = np.array([*(self._numbers[name] for name in samples[0].label.names), IGNORED])
        tokens, mask = padded([framed(x.tokens, self.tokenizer) for x in samples])
        targets = [framed(numbers[x.label.tags], self.tokenizer, IGNORED) for x in samples]
        firsts = torch.tensor([x.label.is_first for x in samples])
        return {
            "tokens": tokens,
            "mask": mask,
            "targets": padded(targets, IGNORED)[0],
            "firsts": firsts,
        }

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return super().loss(model, {key: x for key, x in batch.items() if key != "firsts"})

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, targets = model(batch["tokens"], batch["mask"]), batch["targets"]
        totals: dict[str, Any] = {"true": [], "said": []}
        for is_first, *rows in zip(
            batch["firsts"].tolist(), targets.cpu(), logits.argmax(2).cpu(), strict=True
        ):
            for tags, row in zip(totals.values(), rows, strict=True):
                tags += [END] * is_first + row[rows[0] != IGNORED].tolist()
        return totals | {"loss": cross_entropy(logits.flatten(0, 1), targets.flatten(), "sum")}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        scores = tag_scores(totals["true"], totals["said"], self.config.task.labels or [])
        return {"loss": totals["loss"] / max(scores["tags"], 1)} | scores

    def item_of(self, record: Record) -> Item:
        place, ends = record.row.place, self.reading(self.config, False).ends_of(record.row)
        item = _Words(record, *self.tokenizer.encode_whole(record.documents[0], place))
        item.last_tokens = last_tokens(item.widths, ends, place)
        return item

    def predict(self, model: Any, items: list[_Words]) -> Results:
        said = [list[int]() for _ in items]
        pairs = zip(said, items, strict=True)
        rows = ((tags, row) for tags, item in pairs for row in self.rows_of(item.tokens))
        before, after = map(len, self.tokenizer.frame)
        for batch in batches(rows, self.config.trainer.micro_batch_size):
            best = model(*to_device_of(model, padded([row for _, row in batch]))).argmax(2)
            for (tags, row), found in zip(batch, best.tolist(), strict=True):
                tags += found[before : len(row) - after]
        return [
            {"tags": [model.labels[tags[place]] for place in item.last_tokens]}
            for item, tags in zip(items, said, strict=True)
        ]
