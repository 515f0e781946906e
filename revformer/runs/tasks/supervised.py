"""The defaults for classes, numbers and tags. docs/tasks.md explains each rule.

They follow from the training split and the backbone, in three stages. Each sees what has been
decided before it, by these rules or by the user.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from revformer.data.corpus import Corpus, Split
from revformer.data.measurements import count_channels, scaling_of
from revformer.data.tokenizer import Measurements
from revformer.errors import DataError
from revformer.runs.backbones.base import Backbone, Labelled
from revformer.runs.config import RunConfig
from revformer.runs.layers import Layer, Rank

_VALIDATIONS = 8  # in a run. It stops early after half as many without improvement
_FEWEST_FOR_TEMPLATE = 100  # records


def with_defaults_for(config: RunConfig, corpus: Corpus, backbone: Backbone) -> RunConfig:
    if not (train := corpus.splits["train"]).records:
        return config
    config = config.given(*_input_layers(config, corpus))
    data = _measured(config, corpus)
    plan = backbone.plan_for(data)
    settings = plan.settings | {"data.group_by_length": True}
    config = config.given(Layer(Rank.DATA, "the size of the data", settings))

    steps_in_epoch = len(train.records) / config.trainer.batch_size
    epochs = min(max(plan.tokens / data.tokens, plan.epochs[0]), plan.epochs[1])
    epochs = round(2 * max(epochs, plan.fewest_steps / steps_in_epoch)) / 2
    values = {"trainer.max_epochs": epochs, "trainer.micro_batch_size": config.trainer.batch_size}
    config = config.given(Layer(Rank.DATA, "the size of the data", values))
    return config.given(Layer(Rank.DATA, "the run's length", _cadence(config, corpus, plan.warmup)))


def _input_layers(config: RunConfig, corpus: Corpus) -> Iterator[Layer]:
    train = corpus.splits["train"]
    if isinstance(corpus.tokenizer, Measurements):
        rows = train.rows()
        if train.record_store.label_kind == "tags":
            channels = rows.shape[1] // int((train.tags(0) >= 0).sum())
        else:
            channels = count_channels(config.data.row_shape or [], rows)
        given = config.model.channels or channels
        if rows.shape[1] % given or (given != channels and config.is_derived("model.channels")):
            raise DataError(
                f"{corpus.label} has {channels:,} numbers in a step, and the model "
                f"model.channels={given}; give it data like that of its training."
            )
        channels = given
        values = {"model.channels": channels, "model.scaling": scaling_of(rows, channels)}
        yield Layer(Rank.DATA, "the rows", values)
    template = np.array(config.model.template)
    if len(template) and config.is_derived("model.template"):  # that of `init_from`
        is_aligned = _is_aligned(corpus) and train.lengths()[0] == len(template)
        if not (is_aligned and (train.rows() == template)[:, template >= 0].all()):
            yield Layer(Rank.TUNING, "the new records", {"model.template": []})


def _is_aligned(corpus: Corpus) -> bool:
    splits = [corpus.splits[name] for name in ("train", "val", "test")]
    return len({n for split in splits for n in np.unique(split.lengths())}) == 1


def _measured(config: RunConfig, corpus: Corpus) -> Labelled:
    train, channels = corpus.splits["train"], config.model.channels
    lengths = train.lengths() // (channels or 1)
    is_tagged = train.record_store.label_kind == "tags"
    is_aligned, is_pair = _is_aligned(corpus), len(corpus.reading.fields) > 1
    is_cut = not config.is_derived("data.seq_len") and lengths.max() > config.data.seq_len
    has_template = is_aligned and not (channels or is_tagged or is_pair or is_cut)
    return Labelled(
        records=len(lengths),
        tokens=max(1, int(lengths.sum())),
        longest=int(lengths.max()),
        usual=int(np.quantile(lengths, 0.9)),
        channels=channels,
        vocabulary=corpus.tokenizer.base_size,
        is_tagged=is_tagged,
        has_classes=train.record_store.label_kind != "numbers" and not config.task.multi_label,
        is_aligned=is_aligned,
        template=_template_of(train) if has_template else [],
    )


def _template_of(train: Split) -> list[int]:
    """The token that all records have at each place, or -1. Nothing unless most places have one."""
    rows = train.rows()
    varies = rows.min(0) != rows.max(0)
    is_useful = len(rows) >= _FEWEST_FOR_TEMPLATE and 0 < varies.mean() <= 0.5
    return np.where(varies, -1, rows[0].astype(np.int64)).tolist() if is_useful else []


def _cadence(config: RunConfig, corpus: Corpus, most_warmup: float) -> dict[str, Any]:
    """How often the run validates, when it stops early, and what picks its best checkpoint."""
    trainer, n_records = config.trainer, len(corpus.splits["train"].records)
    by_epochs = (trainer.max_epochs or math.inf) * n_records / trainer.batch_size
    steps = min(trainer.steps or math.inf, by_epochs)
    values: dict[str, Any] = {}
    if math.isfinite(steps):
        every = math.ceil(steps / _VALIDATIONS)
        values = {"trainer.eval_every": every, "trainer.save_every": max(every, 200)}
        values["optim.warmup_steps"] = int(min(steps / 10, most_warmup))
        if config.is_derived("trainer.max_epochs"):
            values["trainer.patience"] = every * _VALIDATIONS // 2
    if corpus.splits["train"].record_store.label_kind != "numbers":
        values["task.objective"] = "error"  # the loss may rise while the accuracy still does too
    return values
