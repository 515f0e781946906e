"""Masked language modelling (Devlin et al. 2019)."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.corpus import Split
from revformer.data.examples import whole
from revformer.data.records import Record
from revformer.data.sampling import mix
from revformer.data.tokenizer import LevelTokenizer, Tokenizer
from revformer.errors import ConfigError
from revformer.models.head import IGNORED
from revformer.registry import register
from revformer.runs.config import RunConfig
from revformer.runs.tasks.base import ConfiguredTask, padded, token_accuracy
from revformer.runs.tasks.objectives.next_token import NextToken
from revformer.runs.tasks.rows import Item, Results, short, to_device_of

_MASK = r"(?:\[MASK\]|<mask>)"
_CHOICES = 5  # that are shown for each mask


@register("task", "mlm")
class MaskedTokens(NextToken):
    """Of the chosen tokens, 80% become the mask token and 10% a random one; 10% stay."""

    objective, extras = "loss", ("start_len", "isolate_documents")
    n_special = 2  # the separator and the mask
    predicts_beside_embeddings = False  # since a score takes a pass for each token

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

    @classmethod
    def item_of(cls, record: Record, config: RunConfig, tokenizer: Tokenizer) -> Item:
        """A mask in a text is spelt out. In an array it is NaN or, among ids, -1."""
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

    @classmethod
    def predict(cls, model: Any, config: RunConfig, items: list[Item]) -> Results:
        mask = model.tokenizer.base_size + 1
        return [
            (_filled if mask in item.tokens else _scored)(
                model, config, cls.rows_of(item.tokens, config, model.tokenizer)
            )
            for item in items
        ]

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


def _log_chances(model: Any, rows: Tensor) -> Tensor:
    """At each mask of the rows, in their order."""
    rows, base = to_device_of(model, rows), model.tokenizer.base_size
    return model.head(model.hidden_states(rows)[rows == base + 1]).double().log_softmax(1).cpu()


def _filled(model: Any, config: RunConfig, windows: list[np.ndarray]) -> dict[str, Any]:
    """Each mask is filled for itself, with all others still masked."""
    tokenizer, tokens, masks = model.tokenizer, [], []
    for row in map(torch.from_numpy, windows):
        if (is_mask := row == tokenizer.base_size + 1).any():
            chances = _log_chances(model, row[None])[:, : tokenizer.base_size].exp()
            best = chances.topk(min(_CHOICES, tokenizer.base_size))
            row[is_mask] = best.indices[:, 0]
            for values, ids in zip(best.values, best.indices.tolist(), strict=True):
                pairs = zip(ids, short(values), strict=True)
                masks.append([{"token": tokenizer.decode([i]), "probability": p} for i, p in pairs])
        tokens += row.tolist()
    return {"filled": tokenizer.decode(tokens), "masks": masks}


def _scored(model: Any, config: RunConfig, windows: list[np.ndarray]) -> dict[str, Any]:
    """The sum of each token's log-probability when it alone is masked (Salazar et al. 2020)."""
    total, count = 0.0, sum(map(len, windows))
    for row in map(torch.from_numpy, windows):
        for places in torch.arange(len(row)).split(config.trainer.micro_batch_size):
            copies = row.repeat(len(places), 1)
            copies[range(len(places)), places] = model.tokenizer.base_size + 1
            total += float(_log_chances(model, copies).gather(1, row[places, None]).sum())
    return {
        "pseudo_log_likelihood": total,
        "loss": -total / count if count else None,
        "tokens": count,
    }
