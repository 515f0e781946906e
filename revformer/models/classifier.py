"""Models that say something of a sequence: its class, some numbers, or a tag for each token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from revformer.attention.padding import as_mask
from revformer.errors import ConfigError, InputError
from revformer.models.config import ModelConfig
from revformer.models.options import ModelOptions
from revformer.models.readouts import Classes, Labels, Numbers, Readout, Tags, mean_of
from revformer.models.signals import SignalEmbedding
from revformer.models.stack import REFORMER
from revformer.models.token_model import TokenModel, token_embedding


class ModelWithHead(TokenModel):
    """A stack, a linear head and a `Readout`. The options are the fields of `ModelConfig`."""

    def __init__(self, readout: Readout, vocab_size: int, options: ModelOptions) -> None:
        settings = {**REFORMER, "causal": False, **options}
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **settings))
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
    """Gives each sequence a class, or several labels.

    It maps tokens `[batch, length]` to logits `[batch, classes]`, or with targets `[batch]` to the
    loss. With the option `channels`, it takes measurements `[batch, time, channels]` in place of
    tokens.

    Args:
        labels: The names of the classes, or their number.
        vocab_size: The number of token ids.
        multi_label: Each label is yes or no by itself. Targets are then 0 or 1, as `[batch,
            labels]`.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.SequenceClassifier(["spam", "ham"], dim=64, depth=2, heads=2)
        >>> model(torch.randint(256, (3, 100)), targets=torch.tensor([0, 1, 1])).backward()
    """

    def __init__(
        self,
        labels: int | Sequence[str],
        vocab_size: int = 256,
        *,
        multi_label: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__((Labels if multi_label else Classes)(labels), vocab_size, options)


class SequenceRegressor(ModelWithHead):
    """Gives each sequence one or more numbers.

    It maps tokens `[batch, length]` to numbers `[batch, outputs]`, or with targets of that shape to
    the loss. With the option `channels`, it takes measurements `[batch, time, channels]` in place
    of tokens.

    Args:
        labels: The names of the outputs, or their number.
        vocab_size: The number of token ids.
        centre: The mean of the targets, for all outputs or for each.
        spread: Their standard deviation. The loss is the squared error in these units.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.SequenceRegressor(1, channels=3, dim=64, depth=2, heads=2)
        >>> model(torch.randn(4, 100, 3)).shape
        torch.Size([4, 1])
    """

    def __init__(
        self,
        labels: int | Sequence[str] = 1,
        vocab_size: int = 256,
        *,
        centre: float | Sequence[float] = 0.0,
        spread: float | Sequence[float] = 1.0,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(Numbers(labels, centre, spread), vocab_size, options)


class TokenTagger(ModelWithHead):
    """Gives each token a tag.

    It maps tokens `[batch, length]` to logits `[batch, length, tags]`, or with targets `[batch,
    length]` to the loss. A target of -100 is ignored. With the option `channels`, it takes
    measurements `[batch, time, channels]` in place of tokens.

    Args:
        labels: The names of the tags, or their number.
        vocab_size: The number of token ids.
        **options: The model's other settings. `ModelConfig` explains each.

    Examples:
        >>> model = revformer.TokenTagger(["O", "B-LOC", "I-LOC"], dim=64, depth=2, heads=2)
        >>> model(torch.randint(256, (2, 100))).shape
        torch.Size([2, 100, 3])
    """

    def __init__(
        self, labels: int | Sequence[str], vocab_size: int = 256, **options: Unpack[ModelOptions]
    ) -> None:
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
