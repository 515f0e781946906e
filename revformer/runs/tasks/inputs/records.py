"""Tasks whose examples are records with several fields."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.formats.base import Reading
from revformer.data.sampling import shuffled
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.head import IGNORED
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import CorpusTask


class ReadsRecords(CorpusTask):
    """No row reaches beyond one record."""

    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, reading: Reading
    ) -> None:
        super().__init__(config, tokenizer, scoring)
        if scoring.stride:
            raise ConfigError("This task scores whole records; leave out --stride.")
        self.val = self.open_corpus(reading)

    def longest_row(self) -> int:
        return min(self.config.data.seq_len, self.val.record_store.longest)


class RecordTask(ReadsRecords):
    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring, reading: Reading
    ) -> None:
        super().__init__(config, tokenizer, scoring, reading)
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

    def found_labels(self) -> set[str]:
        stores = (split.record_store for split in self.corpus.splits.values())
        return {name for store in stores for name in store.label_names}

    def require_known(self, known: Iterable[str], labels: list[str], noun: str) -> None:
        """`known` are all the spellings that stand for one of `labels`."""
        if unknown := sorted(self.found_labels().difference(known)):
            raise DataError(
                f"{self.corpus.label} has the {noun} {unknown[0]!r}, which is not among "
                f"task.labels={labels}; mend those records."
            )

    def describe_cuts(self, room: int) -> str:
        splits = (self.corpus.splits[name] for name in ("train", "val", "test"))
        if not (count := sum(int((split.lengths() > room).sum()) for split in splits)):
            return ""
        length = self.config.data.seq_len
        return (
            f"\n{count:,} texts are cut to data.seq_len={length}; the longest has {self.longest:,}."
        )

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        return model(**batch, reduction="sum"), (batch["targets"] != IGNORED).sum()
