"""Masked language modelling (Devlin et al. 2019)."""

import re
from typing import Any

import numpy as np
from torch import nn

from revformer.data.corpus import Split
from revformer.data.examples import whole
from revformer.data.records import Record
from revformer.data.tokenizer import LevelTokenizer, Tokenizer
from revformer.errors import ConfigError
from revformer.models.filling import fill_masks, pseudo_likelihood
from revformer.models.head import IGNORED, token_accuracy
from revformer.runs.backbones.base import SpecialTokens
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import Objective
from revformer.runs.tasks.inputs.windows import Window
from revformer.runs.tasks.objectives.next_token import documents_of
from revformer.runs.tasks.rows import Item, Results, padded

_MASK = r"(?:\[MASK\]|<mask>)"


class MaskedTokens(Objective):
    """Of the chosen tokens, 80% become the mask token and 10% a random one; 10% stay."""

    causal, special_tokens = False, SpecialTokens(2, 2)  # the separator and the mask

    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring | None = None
    ) -> None:
        super().__init__(config, tokenizer, scoring)
        if self.scoring.stride:
            raise ConfigError("A masked model has no use for a sliding window; leave out --stride.")

    def targets_in(self, length: int) -> int:
        return max(1, round(length * self.config.task.mask_rate))

    def batch(self, samples: list[Window]) -> dict[str, Any]:
        inputs, wanted = zip(*map(self._masked, samples), strict=True)
        (tokens, mask), targets = padded(inputs), padded(wanted, IGNORED)[0]
        batch = {"tokens": tokens, "mask": mask, "targets": targets}
        batch |= documents_of(tokens.where(targets == IGNORED, targets), self)
        length = samples[0].row_length or tokens.shape[1]
        return {key: x.view(-1, length) for key, x in batch.items()}

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits = model(batch["tokens"], batch["mask"], documents=batch.get("documents"))
        return token_accuracy(logits, batch["targets"])

    def item_of(self, record: Record) -> Item:
        """A mask in a text is spelt out. In an array it is NaN or, among ids, -1."""
        tokenizer = self.tokenizer
        place, given, mask = record.row.place, whole(record), tokenizer.base_size + 1
        if isinstance(given, np.ndarray):
            is_mask = (given != given) | ((given == -1) & (type(tokenizer) is not LevelTokenizer))
            tokens, widths = tokenizer.encode_whole([np.where(is_mask, 0, given)], place)
            return Item(record, np.where(is_mask, mask, tokens), widths)
        # A trained vocabulary's words begin with their space, so the mask stands for that too.
        gap = " ?" if tokenizer.definition else ""
        texts = re.split(gap + _MASK, given) if isinstance(given, str) else [given]
        parts = [np.append(mask, tokenizer.encode_whole([text], place)[0]) for text in texts]
        return Item(record, tokens := np.concatenate(parts)[1:], np.zeros_like(tokens))

    def predict(self, model: Any, items: list[Item]) -> Results:
        mask, size = self.tokenizer.base_size + 1, self.config.trainer.micro_batch_size
        windows = ((item.tokens, self.rows_of(item.tokens)) for item in items)
        return [
            fill_masks(model, w) if mask in tokens else pseudo_likelihood(model, w, size)
            for tokens, w in windows
        ]

    def _masked(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The model's input, and its targets."""
        rng, row = np.random.default_rng(window.seed), window.tokens[1:]
        chosen = rng.permutation(len(row)) < self.targets_in(len(row))
        fate, others = rng.random(len(row)), self._replacements(rng, len(row), window.split)
        changed = np.select([fate < 0.8, fate < 0.9], [self.tokenizer.base_size + 1, others], row)
        return np.where(chosen, changed, row), np.where(chosen, row, IGNORED)

    def _replacements(self, rng: np.random.Generator, count: int, split: Split) -> np.ndarray:
        """Random tokens from elsewhere in the data. A token that never occurs would be easy to
        spot.
        """
        if self.config.task.replace_with == "vocabulary":
            return rng.integers(self.tokenizer.base_size, size=count)
        elsewhere = split.tokens[rng.integers(max(1, len(split.tokens) - count)) :][:count]
        pool = split.store.read(elsewhere.start, elsewhere.stop, self.tokenizer.separator)
        return rng.choice(pool, count)
