"""Models that say something of a sequence: its class, some numbers, or a tag for each token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from revformer.errors import ConfigError
from revformer.models.config import ModelConfig
from revformer.models.readouts import Classes, Numbers, Readout, Tags
from revformer.models.stack import REFORMER
from revformer.models.token_model import TokenModel


class ModelWithHead(TokenModel):
    """A stack, a linear head and a `Readout`. The options are the fields of `ModelConfig`."""

    def __init__(self, readout: Readout, vocab_size: int, options: dict[str, Any]) -> None:
        options = REFORMER | {"causal": False} | options
        super().__init__(ModelConfig.from_options(vocab_size=vocab_size, **options))
        if self.config.slice_len:
            raise ConfigError("Only language models train in slices; set model.slice_len to null.")
        if self.config.tie_embeddings:
            raise ConfigError("This model predicts no tokens; set model.tie_embeddings to false.")
        self.readout, self.labels = readout, readout.labels
        self.head = nn.Linear(self.config.dim, len(self.labels))

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        targets: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Return the outputs or, given `targets`, the loss."""
        return self.readout.on(self, tokens, mask, targets, reduction)


class SequenceClassifier(ModelWithHead):
    """Gives logits [batch, classes], and takes targets [batch].

    Args:
        labels: The names of the classes, or their number.
    """

    def __init__(self, labels: int | Sequence[str], vocab_size: int = 256, **options: Any) -> None:
        super().__init__(Classes(labels), vocab_size, options)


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
    """The one of the classes above that has a readout like this."""
    kinds: dict[type, Any] = {
        Classes: SequenceClassifier,
        Numbers: SequenceRegressor,
        Tags: TokenTagger,
    }
    return kinds[type(readout)](readout.labels, **readout.arguments, **options)
