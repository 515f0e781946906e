"""From Hydra's composed YAML to a checked `RunConfig`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revformer.cli.overrides import CONF, GROUPS, key_of, setting_of, unknown_key
from revformer.data import arrays
from revformer.data.files import find_files
from revformer.data.formats.base import Reading
from revformer.data.images import is_image
from revformer.errors import ConfigError, DataError
from revformer.migrate import EARLIER_DEFAULTS
from revformer.registry import find_part
from revformer.runs.backbones.pretrained import longest_input_of
from revformer.runs.config import RULES, RunConfig, saved_keys
from revformer.runs.registry import import_modules
from revformer.runs.tasks.base import CorpusTask
from revformer.settings import flatten
from revformer.training.checkpoints.format import find_checkpoint, newest_manifest

TUNING_SHARE = 0.3  # of the rate at which the weights of `init_from` were trained from scratch
_WITHOUT_NGRAMS = {"model.ngrams": [], "optim.clear_ngrams": False}


def to_run_config(
    composed: DictConfig, overrides: list[str], directory: Path | None = None
) -> RunConfig:
    """Where the command is silent, the defaults follow what the run starts from.

    That is the checkpoint of `resume` or `init_from`, a pretrained model, or an earlier start of
    this run in `directory`. A checkpoint never says what to import.
    """
    values = _checked(composed)
    import_modules(values["imports"])
    if values["resume"] and values["init_from"]:
        raise ConfigError("resume continues a run and init_from starts a new one; give only one.")
    choices = [override for override in overrides if not setting_of(key_of(override))]
    given = {key_of(override) for override in overrides}
    if values["task.name"] != "lm":  # `task.name=mine` leaves the group at lm
        _inherit(values, _WITHOUT_NGRAMS, _WITHOUT_NGRAMS, given | _written_by(choices).keys())
    if values["resume"]:
        _inherit(values, _saved_at(values["resume"]), _resumed_keys(choices), given)
    else:
        if values["init_from"] or values["model.pretrained"]:
            _default_to_tuning(values, choices, given)
        if (last := directory and newest_manifest(directory)) and last.is_from_config:
            saved = saved_keys(last)
            kept = [key for key, old in EARLIER_DEFAULTS.items() if saved[key] == old]
            _inherit(values, saved, kept, given | _written_by(choices).keys())
    is_fresh = not (values["resume"] or values["init_from"] or values["model.pretrained"])
    if (
        is_fresh
        and _has_fixed_places(values)
        and "model.positions" not in given | _written_by(choices).keys()
    ):
        values["model.positions"] = "learned"
    if values["trainer.max_minutes"] or values["trainer.max_epochs"]:
        _drop_default_steps(values, choices, given)
    if values["model.pretrained"]:
        _refuse_unused_by_pretrained(overrides)
    return RunConfig.from_keys(values)


def _has_fixed_places(values: dict[str, Any]) -> bool:
    """In an image or a short row of an array, a number means something else at each place. Rotary
    positions know only distances."""
    kind = find_part("task", values["task.name"], "task.name")
    if not (values["data.path"] and isinstance(kind, type) and issubclass(kind, CorpusTask)):
        return False
    reading = Reading(values["data.format"], fields=(values["data.text_field"],))
    with suppress(DataError):  # which the task reports
        for file in arrays.without_labels(find_files(values["data.path"])):
            if arrays.has_rows(file, reading):
                shape = values["data.row_shape"] or arrays.row_shape(file, reading)
                return math.prod(shape) <= min(
                    values["data.seq_len"], math.inf if is_image(shape) else 256
                )
    return False


def _drop_default_steps(values: dict[str, Any], choices: list[str], given: set[str]) -> None:
    """Minutes or epochs take the place of steps, unless those are named as well, or later."""
    for named in given, _written_by(choices):
        if "trainer.steps" in named:
            return
        if any(
            key in named and values[key] for key in ("trainer.max_minutes", "trainer.max_epochs")
        ):
            values["trainer.steps"] = None
            return


def _default_to_tuning(values: dict[str, Any], choices: list[str], given: set[str]) -> None:
    """The rates in our own groups and experiments are for training from scratch, so not used."""
    by_user = given | _written_by(c for c in choices if _is_users(c)).keys()
    named = given | _written_by(choices).keys()
    if values["init_from"]:
        saved = _saved_at(values["init_from"])
        _inherit(values, saved, _tuned_keys(values, saved, named), named)
        if "optim.clear_ngrams" not in by_user:  # the tables hold what the source has learnt
            values["optim.clear_ngrams"] = False
        is_from_scratch = not (saved["init_from"] or saved["model.pretrained"])
        rate = saved["optim.lr"] * (TUNING_SHARE if is_from_scratch else 1)
    else:
        defaults = _written_by(["+experiment=finetune"])
        _inherit(values, defaults, defaults.keys() - {"model.pretrained", "optim.lr"}, named)
        if "data.seq_len" not in by_user:
            most = longest_input_of(values["model.pretrained"], values["model.revision"])
            values["data.seq_len"] = min(values["data.seq_len"], most or math.inf)
        rate = 3e-4 if values["model.lora_rank"] else 2e-5
    if "optim.lr" not in by_user:
        values["optim.lr"] = rate


def _saved_at(path: str) -> dict[str, Any]:
    return saved_keys(find_checkpoint(Path(path).expanduser(), needs="settings"))


def _inherit(
    values: dict[str, Any], source: dict[str, Any], keys: Iterable[str], given: set[str]
) -> None:
    for key in set(keys) - given:
        values[key] = _with_given(key, source[key], values[key], given)


def _resumed_keys(choices: list[str]) -> set[str]:
    """A section whose group is chosen again comes from there, and must fit the checkpoint."""
    chosen = set(map(key_of, choices))
    if "experiment" in chosen:
        chosen |= {"model", "data", "task"}
    keys = {key for key in RULES if "." in key and key.partition(".")[0] not in chosen}
    paths = {key for key in RULES if RULES[key].is_path}
    derived = {
        "model.vocab_size",
        "model.ngram_rows",
        "model.revision",
        *EARLIER_DEFAULTS,
    } - _written_by(choices).keys()
    return keys | paths | derived | {"seed", "init_from"}


def _tuned_keys(values: dict[str, Any], saved: dict[str, Any], named: set[str]) -> set[str]:
    """What `init_from` inherits: the model and its optimizer, and the task and the data unless the
    command names others."""

    def section(name: str) -> set[str]:
        return {key for key in RULES if key.startswith(f"{name}.")}

    keys = section("model") | {"data.seq_len", "trainer.batch_size", "trainer.micro_batch_size"}
    keys |= set() if "optim.name" in named else section("optim") - {"optim.decay_steps"}
    if saved["model.positions"] == "rotary":  # no weight depends on it, so it follows the data
        keys -= {"model.max_len"}
    keys -= {"model.grow_buckets"}  # which follows data.start_len
    task = values["task.name"] if "task.name" in named else saved["task.name"]
    is_new_data = bool(named & {"data.path", "data.name"})
    if not is_new_data:
        keys |= section("data") - {"data.start_len", "data.growth_steps"}
        keys -= {"data.tokenizer", "data.vocab_size"}  # the checkpoint has the tokenizer itself
    if task != saved["task.name"]:
        return {key for key in keys if not RULES[key].of_task}
    if is_new_data and task == "chat":  # the new data decides between text and conversations
        return keys
    return keys | section("task") - ({"task.labels", "task.scaling"} if is_new_data else set())


def _is_users(choice: str) -> bool:
    """Whether this override chooses a file of the user's, or says where to find those."""
    return not (CONF / key_of(choice) / f"{choice.partition('=')[2]}.yaml").exists()


def _written_by(choices: Iterable[str]) -> dict[str, Any]:
    """What the chosen groups and experiment spell out, found by composing them alone."""
    own = [c for c in choices if not key_of(c).startswith("hydra") or "searchpath" in key_of(c)]
    if "task=lm" in own:  # its n-grams are defaults, which whoever names the task has not chosen
        return {"task.name": "lm"} | _written_by(c for c in own if c != "task=lm")
    if not own:
        return {}
    bare = {"defaults": [*({group: None} for group in GROUPS), "_self_"]}
    ConfigStore.instance().store("bare", bare)
    written: Any = OmegaConf.to_container(hydra.compose("bare", own), resolve=False)
    return flatten(written, ())


def _with_given(key: str, saved: Any, composed: Any, given: set[str]) -> Any:
    """Options are inherited one by one."""
    if not (isinstance(saved, dict) and isinstance(composed, dict)):
        return saved
    merged = dict(saved)
    for name in composed:
        inner = f"{key}.{name}"
        if inner in given:
            merged[name] = composed[name]
        elif any(other.startswith(f"{inner}.") for other in given):
            merged[name] = _with_given(inner, saved.get(name, {}), composed[name], given)
    return merged


def _refuse_unused_by_pretrained(overrides: list[str]) -> None:
    for key in map(key_of, overrides):
        if key.startswith("model.") and key in RULES and not RULES[key].of_pretrained:
            raise ConfigError(f"{key} has no effect on a pretrained model; leave it out.")


def _checked(composed: DictConfig) -> dict[str, Any]:
    """Merged onto a fresh schema, since a key that comes with "+" passes Hydra unchecked."""
    try:
        written: Any = OmegaConf.to_container(composed, resolve=False)
        for key in flatten(written, RULES).keys() - RULES.keys():
            raise unknown_key(key)
        merged = OmegaConf.merge(OmegaConf.structured(RunConfig), composed)
        values: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return flatten(values, RULES)
