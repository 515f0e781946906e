"""What a model's parts need done during training, so that the trainer need not know them."""

from collections.abc import Iterable

from torch import nn

from revformer.training.callbacks.base import Callback, Session
from revformer.training.callbacks.features import FeatureRedraws
from revformer.training.callbacks.ngram_tables import NgramTables

__all__ = ["Callback", "Session", "callbacks_for", "describe_size"]


def callbacks_for(session: Session) -> dict[str, Callback]:
    """By the names under which checkpoints hold their state."""
    return {"features": FeatureRedraws(session), "ngram_tables": NgramTables(session)}


def describe_size(model: nn.Module, callbacks: Iterable[Callback]) -> str:
    apart = {name: n for callback in callbacks for name, n in callback.counted_apart().items() if n}
    count = sum(parameter.numel() for parameter in model.parameters()) - sum(apart.values())
    return " and ".join(
        [f"{count:,} parameters", *(f"{n:,} in {name}" for name, n in apart.items())]
    )
