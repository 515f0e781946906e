"""How long a run is, and in which order it reads, where that follows from the size of its data."""

from collections.abc import Iterator

from revformer.runs.backbones import backbone_class
from revformer.runs.config import RunConfig
from revformer.runs.layers import Layer, Rank

_TUNING_EPOCHS = 3


def tuning_layers(config: RunConfig, n_examples: int) -> Iterator[Layer]:
    trainer, has_tables = config.trainer, bool(config.model.ngrams)
    if has_tables and config.optim.clear_ngrams:  # no stretch of an epoch may hold a text twice
        yield Layer(Rank.DATA, "optim.clear_ngrams", {"data.reshuffle": False})
    is_tuning = config.init_from or backbone_class(config.as_keys()).has_weights
    # Trained weights soon learn small data by heart, and tables that are not cleared at once.
    epochs = 1 if has_tables else _TUNING_EPOCHS
    steps = max(1, epochs * n_examples // trainer.batch_size)
    if (
        is_tuning
        and n_examples
        and config.is_derived("trainer.steps")
        and steps < (trainer.steps or 0)
    ):
        values = {
            "trainer.steps": steps,
            "trainer.eval_every": min(trainer.eval_every, -(-steps // (2 * epochs))),
            "optim.warmup_steps": min(config.optim.warmup_steps, steps // 5),
        }
        yield Layer(Rank.TUNING, f"the data, for {epochs} epoch{'s' * (epochs > 1)}", values)
