"""What a model's parts need done during training, so that the trainer need not know them."""

from revformer.training.callbacks.base import Callback, Session
from revformer.training.callbacks.features import FeatureRedraws
from revformer.training.callbacks.ngram_tables import NgramTables

__all__ = ["Callback", "Session", "callbacks_for"]


def callbacks_for(session: Session) -> dict[str, Callback]:
    """By the names under which checkpoints hold their state."""
    return {"features": FeatureRedraws(session), "ngram_tables": NgramTables(session)}
