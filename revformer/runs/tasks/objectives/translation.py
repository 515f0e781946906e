"""From a source text to a target text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Corpus
from revformer.data.formats.base import Reading
from revformer.data.records import Record
from revformer.errors import DataError
from revformer.models.encoder_decoder import EncoderDecoder
from revformer.models.head import IGNORED, token_accuracy
from revformer.runs.backbones import Backbone
from revformer.runs.backbones.base import SpecialTokens
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.layers import Layer
from revformer.runs.tasks.base import Objective, Sample
from revformer.runs.tasks.inputs.records import Records
from revformer.runs.tasks.rows import Item, Results, padded, to_device_of


class Translations(Objective):
    """A separator ends the source, and starts and ends the target."""

    special_tokens = SpecialTokens(1, 1)

    @classmethod
    def reading(cls, config: RunConfig, has_labels: bool = True) -> Reading:
        return Reading(
            fields=(config.task.source_field, config.task.target_field)[: 1 + has_labels]
        )

    @classmethod
    def layers(cls, config: RunConfig, corpus: Corpus, scoring: Scoring) -> Iterable[Layer]:
        if corpus.longest >= config.data.seq_len:
            raise DataError(
                f"{corpus.label} has a source or target of {corpus.longest} tokens, beyond "
                f"data.seq_len={config.data.seq_len}; use data.seq_len={corpus.longest + 1}."
            )
        return ()

    @staticmethod
    def build_model(backbone: Backbone) -> nn.Module:
        return EncoderDecoder(**vars(backbone.config.model))

    @staticmethod
    def random_loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, tokens, targets=tokens)

    def rows_of(self, tokens: np.ndarray) -> list[np.ndarray]:
        return [np.append(tokens.astype(np.int64), self.tokenizer.separator)]

    def batch(self, samples: list[Sample]) -> dict[str, Tensor]:
        source, source_mask = padded([self.rows_of(x.tokens)[0] for x in samples])
        return {
            "source": source,
            "source_mask": source_mask,
            "tokens": padded([np.append(self.tokenizer.separator, x.label) for x in samples])[0],
            "targets": padded([self.rows_of(x.label)[0] for x in samples], IGNORED)[0],
        }

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        targets = batch.pop("targets")
        logits = model(**batch)
        # Greedy decoding gives the target exactly if, fed the target, every argmax is right.
        exact = ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(1)
        return token_accuracy(logits, targets) | {"exact": exact.sum(), "examples": len(exact)}

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        exact = {"exact_match": totals["exact"] / totals["examples"]}
        return super().metrics(totals) | exact | {"examples": int(totals["examples"])}

    def sample(self, model: Any, examples: Records) -> str:
        sources = [x.tokens for x in examples.val(range(min(3, examples.val_size())))]
        answers = self._decode(model, sources, min(256, examples.corpus.longest + 1))
        pairs = zip(map(self.tokenizer.decode, sources), answers, strict=True)
        return "\n".join(f"{source} -> {answer['target']}" for source, answer in pairs)

    def item_of(self, record: Record) -> Item:
        if len((item := super().item_of(record)).tokens) >= (length := self.config.data.seq_len):
            raise DataError(
                f"{item.place}: this source has {len(item.tokens)} tokens, and the model takes "
                f"{length - 1}; shorten it, or raise --seq-len."
            )
        return item

    def predict(self, model: Any, items: list[Item]) -> Results:
        return self._decode(model, [item.tokens for item in items], self.config.data.seq_len)

    def _decode(self, model: Any, sources: list[np.ndarray], length: int) -> Results:
        """Greedily, up to `length` tokens."""
        source, mask = to_device_of(model, padded([self.rows_of(x)[0] for x in sources]))
        end, decode = self.tokenizer.separator, self.tokenizer.decode
        rows = model.generate(source, end, length, source_mask=mask, stop_token=end)
        return [{"target": decode(x[x != end]), "truncated": bool((x != end).all())} for x in rows]
