"""The one place that decides a run's settings, from what was stated and what follows from it.

`layers.Rank` has the order. The layers that follow from the data come when a task opens it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from revformer.errors import ConfigError
from revformer.registry import find_part
from revformer.runs.backbones import backbone_class
from revformer.runs.config import (
    RULES,
    RunConfig,
    saved_keys,
    saved_layers,
    saved_reasons,
    values_of,
)
from revformer.runs.layers import BY_THE_TASK, COMMAND_LINE, CONFIG_FILE, STATED, Layer, Rank
from revformer.runs.registry import backbone_for, import_modules, task_class
from revformer.runs.tasks.base import JoinedTask
from revformer.training.checkpoints.format import Checkpoint, find_checkpoint, newest_manifest
from revformer.training.checkpoints.identity import changed_settings

TUNING_SHARE = 0.3  # `init_from` takes this fraction of its source's learning rate

# Without any setting, a small Reformer trains for two to five minutes on two cores.
DEFAULTS = Layer(
    Rank.DEFAULT,
    "the default",
    {
        "model.pattern": ["lsh", "local"],
        "model.dim": 128,
        "model.depth": 4,
        "model.heads": 4,
        "model.n_hashes": 2,
        "model.bucket_size": 32,
        "model.n_features": 64,
        "model.window": 64,
        "trainer.steps": 700,
        "optim.lr": 0.02,
    },
)
_BATCHES = {"trainer.batch_size", "trainer.micro_batch_size", "trainer.micro_batch_tokens"}
_OF_THE_RUN = RULES.keys() - {"resume", "dry_run", "imports"}  # keys that outlast a command


class Request(NamedTuple):
    """The values that the command line and the config files give, by dotted keys."""

    command: dict[str, Any]
    files: dict[str, Any]
    from_scratch: dict[str, Any]  # what files state only for weights that start at random
    chosen: frozenset[str] = frozenset()  # all keys that the command names, groups too
    directory: Path | None = None  # which may hold an earlier start of this run


def resolve(request: Request) -> RunConfig:
    config = RunConfig.of(layers_for(request))
    settings = config.settings().items()
    stated = {key: x.value for key, x in settings if Rank.FILE <= x.origin.rank <= Rank.COMMAND}
    backbone_for(config).check(stated)
    if issubclass(kind := task_class(config), JoinedTask):
        kind.check(config)
    return config


def layers_for(request: Request) -> list[Layer]:
    """Each step sees the values of the layers before it."""
    layers = [DEFAULTS, *_stated(request)]
    import_modules(values_of(layers)["imports"])  # never those of a checkpoint
    layers += _from_other_runs(request, values_of(layers))
    values = values_of(layers)
    backbone = backbone_class(values)
    if not (backbone.has_weights or values["init_from"] or values["resume"]):
        layers.append(Layer(Rank.FILE, CONFIG_FILE, request.from_scratch))
    layers += backbone.layers(values)
    for rank, kind, key in (
        (Rank.TASK, "task", "task.name"),
        (Rank.OPTIMIZER, "optimizer", "optim.name"),
    ):
        name = values_of(layers)[key]
        defaults = getattr(find_part(kind, name, key), "default_settings", {})  # type: ignore[arg-type]
        for unknown in defaults.keys() - RULES.keys():
            raise ConfigError(
                f"The {kind} {name} has a default for {unknown}, which is no setting."
            )
        layers.append(Layer(rank, f"{key}={name}", defaults))
    return layers


def _stated(request: Request) -> list[Layer]:
    files = request.files
    if (files | request.command).get("resume"):
        files = {key: value for key, value in files.items() if _counts_on_resume(key, request)}
    return [
        Layer(Rank.FILE, CONFIG_FILE, files),
        Layer(Rank.COMMAND, COMMAND_LINE, request.command),
    ]


def _counts_on_resume(key: str, request: Request) -> bool:
    """Whether a file's value replaces the saved one. A group that the command names replaces its
    section. An experiment leaves the run's length and optimizer as they were."""
    sections = request.chosen | (
        {"model", "data", "task"} if "experiment" in request.chosen else set()
    )
    is_chosen = key.partition(".")[0] in sections and not RULES[key].is_path
    return is_chosen or key not in _OF_THE_RUN


def _from_other_runs(request: Request, values: dict[str, Any]) -> Iterator[Layer]:
    if values["resume"] and values["init_from"]:
        raise ConfigError("resume continues a run and init_from starts a new one; give only one.")
    stated = {key: values[key] for key in request.files | request.command}
    if values["resume"]:
        yield from saved_layers(_checkpoint_at(values["resume"]), _OF_THE_RUN)
        return
    if values["init_from"]:
        yield from _tuning(values["init_from"], stated)
    earlier = newest_manifest(request.directory) if request.directory else None
    if earlier and earlier.is_from_config and _agrees(earlier, stated):
        yield from saved_layers(earlier, _derived_earlier(earlier))


def _agrees(earlier: Checkpoint, stated: dict[str, Any]) -> bool:
    """Whether this command gives the same values as the earlier one, for all keys that identify a
    run.
    """
    keys = (key for key, reason in earlier.origins.items() if reason in STATED)
    if any(key not in stated and RULES[key].resume != "free" for key in keys):
        return False
    return not any(changed_settings(earlier.config, stated, RULES, is_named=False))


def _derived_earlier(earlier: Checkpoint) -> Iterator[str]:
    """The derived keys that a restart takes from the checkpoint, even if today's rules would derive
    other values. Those that a user's task wrote are left out, since it will write them again.
    """
    left_out = *STATED, BY_THE_TASK
    for key, reason in saved_reasons(earlier).items():
        if reason not in left_out and key in _OF_THE_RUN - {"task.name"} and not RULES[key].is_path:
            yield key


def _tuning(path: str, stated: dict[str, Any]) -> Iterator[Layer]:
    """The source's model and optimizer, and its task and data unless others are stated."""
    saved, reason = saved_keys(_checkpoint_at(path)), f"init_from={path}"

    def section(name: str, *but: str) -> set[str]:
        return {key for key in RULES if key.startswith(f"{name}.")} - {f"{name}.{n}" for n in but}

    keys = section("model", "grow_buckets")  # which follows data.start_len
    keys |= {"data.seq_len", "data.columns", *_BATCHES}
    if saved["model.positions"] == "rotary":  # no weight depends on it, so it follows the data
        keys -= {"model.max_len"}
    if "optim.name" not in stated:
        keys |= section("optim", "decay_steps")
    if not (is_new_data := bool(stated.keys() & {"data.path", "data.name"})):
        # The checkpoint has the tokenizer itself.
        keys |= section("data", "start_len", "growth_steps", "reshuffle", "tokenizer", "vocab_size")
    elif saved["data.split_by"] != "position":  # so that a record of both runs keeps its split
        keys |= {"data.split", "data.split_seed"}
    if stated.get("task.name", saved["task.name"]) != saved["task.name"]:
        keys = {key for key in keys if not RULES[key].of_task} - _BATCHES - {"data.group_by_length"}
    elif not is_new_data:
        keys |= section("task")
    elif saved["task.name"] != "chat":  # or the new data decides between text and conversations
        keys |= section("task", "labels", "means", "multi_label", "objective")
    yield Layer(Rank.INHERITED, reason, {key: saved[key] for key in keys})

    was_tuned = saved["init_from"] or backbone_class(saved).has_weights
    lr = saved["optim.lr"] * (1 if was_tuned else TUNING_SHARE)
    # The tables hold what the source has learnt.
    yield Layer(Rank.TUNING, reason, {"optim.lr": lr, "optim.clear_ngrams": False})
    if stated.get("task.name", saved["task.name"]) == saved["task.name"]:
        yield Layer(Rank.TUNING, reason, {"trainer.eval_at_start": True})
    if saved["data.separator"] and not stated.get("data.separator"):
        yield Layer(Rank.FACT, reason, {"data.separator": saved["data.separator"]})


def _checkpoint_at(path: str) -> Checkpoint:
    return find_checkpoint(Path(path).expanduser(), needs="settings")
