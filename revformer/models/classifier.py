"""Models that say something of a sequence: its class, some numbers, or a tag for each token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revformer.attention.padding import as_mask
from revformer.errors import ConfigError, InputError
from revformer.models.config import ModelConfig
from revformer.models.readouts import Classes, Labels, Numbers, Readout, Tags, mean_of
from revformer.models.signals import SignalEmbedding
from revformer.models.stack import REFORMER
from revformer.models.token_model import TokenModel, token_embedding


class ModelWithHead(TokenModel):
    """A stack, a linear head and a `Readout`. The options are the fields of `ModelConfig`."""

    def __init__(self, readout: Readout, vocab_size: int, options: dict[str, Any]) -> None:
        options = REFORMER | {"causal": False} | options
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **options))
        if self.config.slice_len:
            raise ConfigError("Only language models train in slices; set model.slice_len to null.")
        if self.config.tie_embeddings:
            raise ConfigError("This model predicts no tokens; set model.tie_embeddings to false.")
        if readout.is_per_token and (self.config.template or self.config.input_stride > 1):
            raise ConfigError("A tagger reads every place; unset model.template and input_stride.")
        self.readout, self.labels = readout, readout.labels
        self.head = nn.Linear(self.config.dim, len(self.labels))
        self._places = [n for n, token in enumerate(self.config.template) if token < 0]

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return the outputs or, given `targets`, the loss.

        With `channels`, `tokens` holds measurements as [batch, time, channels].
        """
        return self.readout.on(self, tokens, mask, targets, reduction)

    def head_outputs(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        read = self.hidden_states if self.readout.is_per_token else self.mean_hidden_state
        return self.readout.apply_head(self.head, read(tokens, mask))

    def hidden_states(
        self, tokens: Tensor, mask: Tensor | None = None, *, documents: Tensor | None = None
    ) -> Tensor:
        """[batch, places, dim], for the places that the model reads."""
        mask = as_mask(mask, tokens.shape[:2])
        if self.config.channels:
            return self.stack(self.embedding(tokens, mask), self._as_read(mask))
        if (template := self.config.template) and tokens.shape[1] != len(template):
            raise InputError(f"This model reads rows of {len(template)} tokens; pass such rows.")
        return super().hidden_states(
            self._as_read(tokens), self._as_read(mask), documents=documents
        )

    def mean_hidden_state(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[batch, dim]"""
        return mean_of(self.hidden_states(tokens, mask), self._as_read(mask))

    def random_input(self, batch: int, length: int) -> Tensor:
        if not (channels := self.config.channels):
            return super().random_input(batch, len(self.config.template) or length)
        centre, spread = torch.tensor(self.config.scaling or [0.0, 1.0])
        return torch.randn(batch, length, channels) * spread + centre

    @property
    def longest_input(self) -> float:
        return super().longest_input * self.config.input_stride

    def _as_read(self, x: Any) -> Any:
        if x is None or not (self._places or self.config.input_stride > 1):
            return x
        return x[:, self._places] if self._places else x[:, :: self.config.input_stride]

    def _input_layer(self) -> Any:
        return (SignalEmbedding if self.config.channels else token_embedding)(self.config)


class SequenceClassifier(ModelWithHead):
    """Gives logits [batch, classes], and takes targets [batch].

    Args:
        labels: The names of the classes, or their number.
        multi_label: Each label is yes or no by itself, and targets are [batch, labels] of 0 and 1.
    """

    def __init__(
        self,
        labels: int | Sequence[str],
        vocab_size: int = 256,
        *,
        multi_label: bool = False,
        **options: Any,
    ) -> None:
        super().__init__((Labels if multi_label else Classes)(labels), vocab_size, options)


class SequenceRegressor(ModelWithHead):
    """Gives numbers [batch, outputs], and takes targets of that shape.

    Args:
        labels: The names of the outputs, or their number.
        centre, spread: The targets' mean and standard deviation, for all or for each. The loss is
            the squared error in units of `spread`.
    """

    def __init__(
        self,
        labels: int | Sequence[str] = 1,
        vocab_size: int = 256,
        *,
        centre: float | Sequence[float] = 0.0,
        spread: float | Sequence[float] = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(Numbers(labels, centre, spread), vocab_size, options)


class TokenTagger(ModelWithHead):
    """Gives logits [batch, length, tags], and takes targets [batch, length], with -100 to ignore.

    Args:
        labels: The names of the tags, or their number.
    """

    def __init__(self, labels: int | Sequence[str], vocab_size: int = 256, **options: Any) -> None:
        super().__init__(Tags(labels), vocab_size, options)


def model_with(readout: Readout, **options: Any) -> ModelWithHead:
    """The one of the classes above that suits this readout."""
    kinds: dict[type, Any] = {
        Classes: SequenceClassifier,
        Labels: partial(SequenceClassifier, multi_label=True),
        Numbers: SequenceRegressor,
        Tags: TokenTagger,
    }
    model = kinds[type(readout)](readout.labels, **readout.arguments, **options)
    model.readout = readout
    readout.start(model.head)
    return model
