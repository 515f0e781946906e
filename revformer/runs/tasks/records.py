"""Tasks whose examples are records with several fields."""

import logging
import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Corpus, Split
from revformer.data.formats.base import Reading
from revformer.data.records import plain_label
from revformer.data.sampling import shuffled
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.classifier import SequenceClassifier
from revformer.models.encoder_decoder import EncoderDecoder
from revformer.models.head import IGNORED
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import CorpusTask, padded, random_tokens, token_accuracy

logger = logging.getLogger(__name__)


class RecordTask(CorpusTask):
    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, reading: Reading
    ) -> None:
        super().__init__(config, tokenizer, scoring)
        if scoring.stride:
            raise ConfigError("This task scores whole records; leave out --stride.")
        self.val = self.open_corpus(reading)
        self.longest = max(split.record_store.longest for split in self.corpus.splits.values())

    @abstractmethod
    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]: ...

    def train_batch(self, indices: range) -> dict[str, Tensor]:
        split = self.corpus.splits["train"]
        return self.batch(
            split, [shuffled(i, len(split.records), self.config.seed) for i in indices]
        )

    def train_size(self) -> int:
        return len(self.corpus.splits["train"].records)

    def val_size(self) -> int:
        share = min(1, (self.scoring.limit or len(self.val.tokens)) / len(self.val.tokens))
        count = len(self.val.records)
        return min(count, max(int(count * share), self.config.task.eval_examples))

    def val_batch(self, indices: range) -> dict[str, Tensor]:
        return self.batch(self.val, [i * len(self.val.records) // self.val_size() for i in indices])

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        return model(**batch, reduction="sum"), (batch["targets"] != IGNORED).sum()


@register("task", "classification")
class Classification(RecordTask):
    """A text and its label. Texts are cut to `data.seq_len` tokens."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        reading = Reading(fields=(config.data.text_field,), label_field=config.task.label_field)
        super().__init__(config, tokenizer, scoring, reading)
        stores = [split.record_store for split in self.corpus.splits.values()]
        found = {name for store in stores for name in store.label_names}
        labels = config.task.labels or sorted(found)
        if config.task.labels is None:
            _check_classes(self.corpus, labels)
        self._classes = {plain_label(name): index for index, name in enumerate(labels)}
        self._classes |= {name: index for index, name in enumerate(labels)}
        if unknown := sorted(found - self._classes.keys()):
            raise DataError(
                f"{self.corpus.label} has the label {unknown[0]!r}, which is not among "
                f"task.labels={labels}; mend those records."
            )
        if len(labels) < 2:
            raise DataError(f"{self.corpus.label} has only the label {labels[0]!r}; add another.")
        self.config = replace(self.config, task=replace(config.task, labels=labels))
        self.complete_model(n_special=1, causal=None)

    def check_trainable(self) -> None:
        super().check_trainable()
        trained, label = self.corpus.splits["train"].labels(), self.corpus.label
        held_out = self.val.labels() + self.corpus.splits["test"].labels()
        if unseen := sorted(held_out.keys() - trained.keys()):
            logger.warning(
                "In %s, the classes %s are held out and never trained on.", label, unseen[:10]
            )

    def describe(self) -> str:
        length = self.config.data.seq_len
        splits = (self.corpus.splits[name] for name in ("train", "val", "test"))
        n_cut = sum(int((split.lengths() > length).sum()) for split in splits)
        cut = (
            f"\n{n_cut:,} texts are cut to data.seq_len={length}; the longest has {self.longest:,}."
        )
        return super().describe() + (cut if n_cut else "")

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        # Without labels, as in a dry run, there are two classes.
        return SequenceClassifier(config.task.labels or ["0", "1"], **vars(config.model))

    @staticmethod
    def random_loss(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
        tokens = random_tokens(model, config, batch_size, length)
        return model(tokens, targets=tokens[:, 0] * 0)

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        records, store = list(records), split.record_store
        tokens, mask = padded([split.document(i)[: self.config.data.seq_len] for i in records])
        names = [store.label_names[store.labels[split.records[i]]] for i in records]
        return {
            "tokens": tokens,
            "mask": mask,
            "targets": torch.tensor([self._classes[n] for n in names]),
        }

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor | float]:
        return token_accuracy(model(batch["tokens"], batch["mask"]), batch["targets"])

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(totals)
        metrics["examples"] = metrics.pop("tokens")
        return metrics


def _check_classes(corpus: Corpus, labels: list[str]) -> None:
    """Refuse labels that are no classes, unless the user has listed them as such."""
    advice = "If these are classes after all, list them in task.labels."
    n_records = sum(len(corpus.splits[name].records) for name in ("train", "val", "test"))
    numbers = [name for name in labels if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", name)]
    has_fractions = not all(name.lstrip("-+").isdigit() for name in numbers)
    is_scattered = len(labels) > max(20, n_records / 2)
    if len(numbers) == len(labels) and (has_fractions or is_scattered):
        raise DataError(
            f"{corpus.label} has labels such as {labels[len(labels) // 2]}, which are numbers and "
            f"no classes. Predicting a number is regression: see examples/time_series.py. {advice}"
        )
    if is_scattered:
        raise DataError(
            f"{corpus.label} has {len(labels):,} labels for {n_records:,} records, too many to "
            f"learn; check task.label_field. {advice}"
        )
    spellings: dict[str, str] = {}
    for name in labels:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{corpus.label} has the labels {other!r} and {name!r}; spell them alike. {advice}"
            )


@register("task", "seq2seq")
class SequenceToSequence(RecordTask):
    """A source and its target. A separator ends the source, and starts and ends the target."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        reading = Reading(fields=(config.task.source_field, config.task.target_field))
        super().__init__(config, tokenizer, scoring, reading)
        if self.longest >= config.data.seq_len:
            raise DataError(
                f"{self.corpus.label} has a source or target of {self.longest} tokens, beyond "
                f"data.seq_len={config.data.seq_len}; use data.seq_len={self.longest + 1}."
            )
        self.targets_per_example = max(1, len(self.val.tokens) // len(self.val.records) // 2)
        self.complete_model(n_special=1, required=1, causal=None)

    @staticmethod
    def build_model(config: RunConfig) -> nn.Module:
        return EncoderDecoder(**vars(config.model))

    @staticmethod
    def random_loss(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
        tokens = random_tokens(model, config, batch_size, length)
        return model(tokens, tokens, targets=tokens)

    def batch(self, split: Split, records: Iterable[int]) -> dict[str, Tensor]:
        end = [self.tokenizer.separator]
        pairs = [(split.document(i, 0), split.document(i, 1)) for i in records]
        source, source_mask = padded([np.concatenate([source, end]) for source, _ in pairs])
        return {
            "source": source,
            "source_mask": source_mask,
            "tokens": padded([np.concatenate([end, target]) for _, target in pairs])[0],
            "targets": padded([np.concatenate([target, end]) for _, target in pairs], IGNORED)[0],
        }

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor | float]:
        logits, targets = (
            model(batch["source"], batch["tokens"], batch["source_mask"]),
            batch["targets"],
        )
        # Greedy decoding gives the target exactly if, fed the target, every argmax is right.
        exact = ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(1)
        return token_accuracy(logits, targets) | {"exact": exact.sum(), "examples": len(exact)}

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        exact = {"exact_match": totals["exact"] / totals["examples"]}
        return super().metrics(totals) | exact | {"examples": int(totals["examples"])}

    def sample(self, model: Any) -> str:
        end, decode = self.tokenizer.separator, self.tokenizer.decode
        sources = [
            [*self.val.document(i, 0).tolist(), end] for i in range(min(3, len(self.val.records)))
        ]
        outputs = model.generate(sources, end, min(256, self.longest + 1), stop_token=end)
        pairs = zip(sources, outputs, strict=True)
        return "\n".join(
            f"{decode(source[:-1])} -> {decode(out[out != end])}" for source, out in pairs
        )
