"""What the objectives share whose model is a body with a head."""

from abc import abstractmethod
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.runs.tasks.base import Objective
from revformer.runs.tasks.rows import Item, Results, framed, padded, room_in_row, to_device_of


def outputs_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    """For a dry run, whatever the head gives."""
    return model(tokens).float().square().mean()


class WholeRecord(Objective):
    """One answer for a record, from its first `data.seq_len` tokens."""

    progress_unit, random_loss = "examples", staticmethod(outputs_loss)

    @abstractmethod
    def targets(self, labels: list[Any]) -> Tensor: ...

    @abstractmethod
    def answer(self, outputs: Tensor) -> dict[str, Any]:
        """From the model's outputs for one record."""

    def targets_in(self, length: int) -> int:
        return 1

    def rows_of(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [framed(tokens[: room_in_row(self.config, self.tokenizer)], self.tokenizer)]

    def inputs(self, samples: list[Any]) -> dict[str, Tensor]:
        tokens, mask = padded([self.rows_of(sample.tokens)[0] for sample in samples])
        return {"tokens": tokens, "mask": mask}

    def batch(self, samples: list[Any]) -> dict[str, Tensor]:
        return self.inputs(samples) | {"targets": self.targets([x.label for x in samples])}

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        return model(**batch, reduction="sum"), len(batch["targets"])

    def describe(self, corpus: Corpus) -> str:
        room, length = room_in_row(self.config, self.tokenizer), self.config.data.seq_len
        splits = (corpus.splits[name] for name in ("train", "val", "test"))
        count = sum(int((split.lengths() > room).sum()) for split in splits)
        cuts = (
            f"{count:,} texts are cut to data.seq_len={length}; the longest has {corpus.longest:,}."
        )
        return f"\n{cuts}" if count else ""

    def predict(self, model: Any, items: list[Item]) -> Results:
        outputs = model(**to_device_of(model, self.inputs(items))).double().cpu()
        room = room_in_row(self.config, self.tokenizer)
        return [
            self.answer(row) | {"truncated": len(item.tokens) > room}
            for item, row in zip(items, outputs, strict=True)
        ]
