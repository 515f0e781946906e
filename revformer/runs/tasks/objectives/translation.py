"""From a source text to a target text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.formats.base import Reading
from revformer.data.records import Record
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError
from revformer.models.encoder_decoder import EncoderDecoder
from revformer.models.head import IGNORED
from revformer.registry import register
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import padded, random_tokens, token_accuracy
from revformer.runs.tasks.inputs.records import RecordTask
from revformer.runs.tasks.rows import Item, ReadsTokens, Results, to_device_of


@register("task", "seq2seq")
class SequenceToSequence(ReadsTokens, RecordTask):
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

    @staticmethod
    def input_reading(config: RunConfig) -> Reading:
        return Reading(fields=(config.task.source_field,))

    @classmethod
    def item_of(cls, record: Record, config: RunConfig, tokenizer: Tokenizer) -> Item:
        if len((item := super().item_of(record, config, tokenizer)).tokens) >= config.data.seq_len:
            raise DataError(
                f"{item.place}: this source has {len(item.tokens)} tokens, and the model takes "
                f"{config.data.seq_len - 1}; shorten it, or raise --seq-len."
            )
        return item

    @staticmethod
    def rows_of(tokens: np.ndarray, config: RunConfig, tokenizer: Tokenizer) -> list[np.ndarray]:
        return [np.append(tokens.astype(np.int64), tokenizer.separator)]

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        """By greedy decoding, up to the length of training."""
        tokenizer, end = model.tokenizer, model.tokenizer.separator
        sources = [cls.rows_of(item.tokens, config, tokenizer)[0] for item in items]
        source, mask = to_device_of(model, padded(sources))
        rows = model.generate(source, end, config.data.seq_len, source_mask=mask, stop_token=end)
        return [
            {"target": tokenizer.decode(row[row != end]), "truncated": bool((row != end).all())}
            for row in rows
        ]
