"""What the built-in tasks, which all work on tokens, add to `Task`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from revformer.data.config import DataConfig
from revformer.data.corpus import Corpus, Split, check_options, open_corpus
from revformer.data.formats.base import Reading
from revformer.data.sampling import length_at
from revformer.data.tokenizer import IdTokenizer, LevelTokenizer, Tokenizer
from revformer.errors import ConfigError, DataError
from revformer.models.head import IGNORED, cross_entropy
from revformer.models.slices import Slices
from revformer.runs.backbones.pretrained import check_length
from revformer.runs.config import RunConfig, Scoring
from revformer.torch_private import is_sharded
from revformer.training.task import Task


class ConfiguredTask(Task):
    """Opens the data and completes `config` with the values that follow from it."""

    extras: tuple[str, ...] = ()  # the optional settings below that it follows, by their last names

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> None:
        data = config.data
        for key, value in (
            ("data.start_len", data.start_len),
            ("data.isolate_documents", data.isolate_documents),
            ("model.pretrained", config.model.pretrained),
        ):
            if value and key.partition(".")[2] not in self.extras:
                raise ConfigError(f"task={config.task.name} has no use for {key}; unset it.")
        if config.model.pretrained:
            check_length(config)
        if data.start_len and not data.growth_steps:  # saved, so that more steps make no jump
            if config.trainer.max_minutes or not config.trainer.steps:
                raise ConfigError(
                    "The length grows by steps, and this run ends by time or by epochs; set "
                    "data.growth_steps to the step at which data.start_len has grown in full."
                )
            data = replace(data, growth_steps=max(1, config.trainer.steps * 3 // 4))
        model = config.model
        if model.grow_buckets is None:
            model = replace(model, grow_buckets=bool(data.start_len))
        self.config = replace(config, data=data, model=model)
        self.tokenizer, self.scoring = tokenizer, scoring

    @classmethod
    @abstractmethod
    def build_model(cls, config: RunConfig) -> nn.Module: ...

    @staticmethod
    def random_loss(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
        """For a dry run."""
        tokens = random_tokens(model, config, batch_size, length)
        return model(tokens, targets=tokens)

    def training_length(self, indices: range) -> int:
        """Of the rows into which these examples are cut, while the length grows."""
        data, step = self.config.data, indices[0] // self.config.trainer.batch_size
        return length_at(step, data.start_len or data.seq_len, data.seq_len, data.growth_steps or 1)

    def longest_row(self) -> int:
        """The tokens that some row is sure to have."""
        return self.config.data.seq_len

    def check_trainable(self) -> None:
        """Raise if the data, or the options for it, will not do for training."""

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        metrics = super().metrics(totals)
        if "correct" in totals:
            metrics["accuracy"] = totals["correct"] / totals["count"]
        return metrics | {"tokens": int(totals["count"])}

    def complete_model(self, n_special: int, required: int = 0, causal: bool | None = True) -> None:
        """Unless `model.vocab_size` is set, add `n_special` ids; `required` of them must exist."""
        model, base = self.config.model, self.tokenizer.base_size
        vocab_size = model.vocab_size or base + max(n_special, self.tokenizer.n_special)
        if vocab_size < (least := base + max(required, self.tokenizer.n_special)):
            raise ConfigError(
                f"model.vocab_size={vocab_size} is less than the {least} tokens of this task; "
                "use null to derive it."
            )
        if causal not in (None, model.causal):
            raise ConfigError(
                f"task={self.config.task.name} needs model.causal={str(causal).lower()}."
            )
        self.tokenizer.n_special = vocab_size - base
        model = replace(
            model, vocab_size=vocab_size, max_len=model.max_len or self.config.data.seq_len
        )
        self.config = replace(self.config, model=model)
        if model.positions in ("axial", "learned") and self.config.data.seq_len > (
            model.max_len or 0
        ):
            raise ConfigError(
                f"A length of {self.config.data.seq_len} is beyond the model.max_len="
                f"{model.max_len} of these {model.positions} positions; use a shorter one."
            )


class CorpusTask(ConfiguredTask):
    """A task that reads files."""

    corpus: Corpus
    n_special = 0  # the ids that it needs beyond those in a corpus of ids

    def open_corpus(self, reading: Reading | None = None) -> Split:
        """Returns the split to validate on."""
        config, data = self.config, self.config.data
        is_settled = self.tokenizer.definition or config.resume or config.init_from
        for_ids = None if is_settled else self._tokenizer_for_ids
        self.corpus = open_corpus(data, self.tokenizer, reading, for_ids, self.scoring.trained_on)
        self.tokenizer, self.fingerprint = self.corpus.tokenizer, self.corpus.fingerprint
        if self.tokenizer.own_separator is None:
            self.tokenizer.use_separator(data.separator)
        if found := self.corpus.row_shape:
            check_row(self.config, math.prod(found), self.corpus.label, not self.scoring.trained_on)
            self.config = replace(
                self.config, data=replace(data, row_shape=data.row_shape or found)
            )
        if (model := self.config.model).ngrams:
            rows = model.count_ngram_rows(len(self.corpus.splits["train"].tokens))
            self.config = replace(self.config, model=replace(model, ngram_rows=rows))
        return self.corpus.split(self.scoring.split)

    def check_trainable(self) -> None:
        data = self.config.data
        names = "text_field", "encoding", "token_dtype"
        given = {n: f"data.{n}" for n in names if getattr(data, n) != getattr(DataConfig, n)}
        if self.fingerprint != self.scoring.trained_on:
            check_options(self.corpus.formats, self.corpus.label, given)

    def describe(self) -> str:
        """What has been read, for the start of a run."""
        return self.corpus.describe()

    def _tokenizer_for_ids(self, fitting: IdTokenizer) -> Tokenizer:
        size = None if isinstance(fitting, LevelTokenizer) else self.config.model.vocab_size
        return IdTokenizer(max(1, size - self.n_special)) if size else fitting


def check_row(config: RunConfig, count: int, place: str, is_new_run: bool = False) -> None:
    """A trained model with rotary positions takes rows of any length."""
    shape = config.data.row_shape
    if shape and math.prod(shape) != count and (is_new_run or config.model.positions != "rotary"):
        raise DataError(
            f"{place}: a row has {count:,} numbers, and this run has data.row_shape={shape}; make "
            "them alike."
        )


def random_tokens(model: nn.Module, config: RunConfig, batch_size: int, length: int) -> Tensor:
    device = next(model.parameters()).device
    return torch.randint(config.model.vocab_size or 1, (batch_size, length), device=device)


def marked_sample(model: Any, tokenizer: Tokenizer, prompt: Tensor, count: int) -> str:
    """The prompt, and in ⟦brackets⟧ what the model adds."""
    whole = tokenizer.decode(model.generate(prompt, count, temperature=0.7)[0])
    given = commonprefix([tokenizer.decode(prompt), whole])  # noqa: RUF071 (these are no paths)
    return f"{given}⟦{whole[len(given) :]}⟧"


def token_accuracy(logits: Tensor, targets: Tensor) -> dict[str, Tensor | float]:
    return {
        "loss": cross_entropy(logits.flatten(0, -2), targets.flatten(), "sum"),
        "count": (targets != IGNORED).sum(),
        "correct": (logits.argmax(-1) == targets).sum(),
    }


def accuracy_at_targets(model: Any, tokens: Tensor, targets: Tensor) -> dict[str, Tensor | float]:
    """Of a language model. If it goes in slices, the other positions never get logits."""
    size = model.config.slice_len or math.inf
    if tokens.shape[1] <= size or any(map(is_sharded, model.parameters())):
        return token_accuracy(model(tokens), targets)
    pairs = zip(Slices(model).read(tokens), targets.split(size, 1), strict=True)
    parts = [(hidden[part != IGNORED], part[part != IGNORED]) for hidden, part in pairs]
    hidden, targets = map(torch.cat, zip(*parts, strict=True))
    return token_accuracy(model.head(hidden), targets)


def padded(rows: Sequence[np.ndarray], fill: int = 0) -> tuple[Tensor, Tensor]:
    """The rows, padded on the right, and the mask of their real tokens."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(max(1, lengths.max())) < lengths[:, None]
    tokens = np.full(mask.shape, fill, np.int64)
    tokens[mask] = np.concatenate(rows)
    return torch.from_numpy(tokens), torch.from_numpy(mask)
