"""Reversible Transformers: the gradients of stored activations, in memory constant in depth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from revformer.allocator import cpu_pool
from revformer.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    ReplayError,
    RevformerError,
    StreamOverflowError,
)
from revformer.models.attention.base import SelfAttention
from revformer.models.attention.cross import CrossAttention
from revformer.models.attention.delta import DeltaAttention
from revformer.models.attention.favor import FavorAttention, redraw_features
from revformer.models.attention.full import FullAttention
from revformer.models.attention.local import LocalAttention
from revformer.models.attention.lsh import LSHAttention
from revformer.models.classifier import SequenceClassifier, SequenceRegressor, TokenTagger
from revformer.models.config import ModelConfig
from revformer.models.encoder_decoder import EncoderDecoder
from revformer.models.language_model import DeltaLM, MaskedLM, PerformerLM, ReformerLM
from revformer.models.options import ModelOptions
from revformer.models.stack import Performer, Reformer
from revformer.registry import register
from revformer.reversible.auxiliary import add_auxiliary_loss, auxiliary_losses
from revformer.reversible.blocks import ReversibleBlock, ReversibleSequence
from revformer.reversible.couplings import AdditiveCoupling, AffineCoupling
from revformer.reversible.diagnostics import unused_parameters, verify
from revformer.reversible.gathering import gather_ranks
from revformer.reversible.grad_cache import GradCache, cached_backward, cached_forward
from revformer.reversible.invertible import Invertible, check_inverse
from revformer.reversible.replay.recording import is_replaying
from revformer.rewinding import rewind, speed_up, undo_rewind

if TYPE_CHECKING:
    from revformer.data.examples import read_examples
    from revformer.hf.streaming import stream
    from revformer.runs.load import load
    from revformer.training.config import TrainerConfig
    from revformer.training.dataset_task import DatasetTask
    from revformer.training.optim.config import OptimConfig
    from revformer.training.reporting.wandb import WandbConfig
    from revformer.training.task import Task
    from revformer.training.trainer import Trainer

__all__ = [
    "AdditiveCoupling",
    "AffineCoupling",
    "CheckpointError",
    "ConfigError",
    "CrossAttention",
    "DataError",
    "DatasetTask",
    "DeltaAttention",
    "DeltaLM",
    "DivergedError",
    "EncoderDecoder",
    "FavorAttention",
    "FullAttention",
    "GradCache",
    "Invertible",
    "LSHAttention",
    "LocalAttention",
    "MaskedLM",
    "ModelConfig",
    "ModelOptions",
    "OptimConfig",
    "Performer",
    "PerformerLM",
    "Reformer",
    "ReformerLM",
    "ReplayError",
    "ReversibleBlock",
    "ReversibleSequence",
    "RevformerError",
    "SelfAttention",
    "SequenceClassifier",
    "SequenceRegressor",
    "StreamOverflowError",
    "Task",
    "TokenTagger",
    "Trainer",
    "TrainerConfig",
    "WandbConfig",
    "add_auxiliary_loss",
    "auxiliary_losses",
    "cached_backward",
    "cached_forward",
    "check_inverse",
    "cpu_pool",
    "gather_ranks",
    "is_replaying",
    "load",
    "read_examples",
    "redraw_features",
    "register",
    "rewind",
    "speed_up",
    "stream",
    "undo_rewind",
    "unused_parameters",
    "verify",
]

# Those who use only the layers do not pay for importing the trainer or transformers.
_LAZY = {
    "DatasetTask": "training.dataset_task",
    "OptimConfig": "training.optim.config",
    "Task": "training.task",
    "Trainer": "training.trainer",
    "TrainerConfig": "training.config",
    "WandbConfig": "training.reporting.wandb",
    "load": "runs.load",
    "read_examples": "data.examples",
    "stream": "hf.streaming",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'revformer' has no attribute {name!r}")
    return getattr(import_module(f"revformer.{_LAZY[name]}"), name)
