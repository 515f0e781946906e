"""Masked language modelling (Devlin et al. 2019)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.sampling import mix
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.registry import register
from revformer.runs.tasks.base import ConfiguredTask, padded, token_accuracy
from revformer.runs.tasks.language import NextToken


@register("task", "mlm")
class MaskedTokens(NextToken):
    """Of the chosen tokens, 80% become the mask token and 10% a random one; 10% stay."""

    objective, extras = "loss", ("start_len", "isolate_documents")
    n_special = 2  # the separator and the mask

    def complete_vocabulary(self) -> None:
        if self.scoring.stride:
            raise ConfigError("A masked model has no use for a sliding window; leave out --stride.")
        self.complete_model(self.n_special, required=self.n_special, causal=False)
        self.targets_per_example = max(1, round(self.length * self.config.task.mask_rate))

    def train_batch(self, indices: range) -> dict[str, Any]:
        rows = self.training_rows(indices)[:, 1:]
        batch = self._masked(
            rows, (mix(self.config.seed, index) for index in indices), self.corpus.splits["train"]
        )
        return {key: x.view(-1, self.training_length(indices)) for key, x in batch.items()}

    def val_batch(self, indices: range) -> dict[str, Any]:
        windows = (self.windows[index][0] for index in indices)
        return self._masked(
            [self.read(window.start, window.stop) for window in windows], indices, self.val
        )

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor | float]:
        return token_accuracy(
            model(batch["tokens"], batch["mask"], documents=batch.get("documents")),
            batch["targets"],
        )

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        return ConfiguredTask.metrics(self, totals)

    def sample(self, model: Any) -> None:
        return None

    def _masked(self, rows: Iterable[Tensor], seeds: Iterable[int], split: Split) -> dict[str, Any]:
        inputs, targets, base = [], [], self.tokenizer.base_size
        for row, seed in zip(rows, seeds, strict=True):
            rng, original = np.random.default_rng(seed), row.numpy()
            chosen = rng.permutation(len(row)) < max(
                1, round(len(row) * self.config.task.mask_rate)
            )
            fate, others = rng.random(len(row)), self._replacements(rng, len(row), split)
            changed = np.select([fate < 0.8, fate < 0.9], [base + 1, others], original)
            inputs.append(np.where(chosen, changed, original))
            targets.append(np.where(chosen, original, IGNORED))
        tokens, mask = padded(inputs)
        wanted = padded(targets, IGNORED)[0]
        batch = {"tokens": tokens, "mask": mask, "targets": wanted}
        return batch | self.documents_of(tokens.where(wanted == IGNORED, wanted))

    def _replacements(self, rng: np.random.Generator, count: int, split: Split) -> np.ndarray:
        """From another place in the data: a token that never occurs would give itself away."""
        if self.config.task.replace_with == "vocabulary":
            return rng.integers(self.tokenizer.base_size, size=count)
        elsewhere = split.tokens[rng.integers(max(1, len(split.tokens) - count)) :][:count]
        pool = split.store.read(elsewhere.start, elsewhere.stop, self.tokenizer.separator)
        return rng.choice(pool, count)
