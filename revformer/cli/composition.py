"""From Hydra's composed YAML to a checked `RunConfig`."""

from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revformer.cli.overrides import GROUPS, key_of, setting_of, unknown_key
from revformer.errors import ConfigError
from revformer.runs.config import RULES, RunConfig, saved_keys
from revformer.runs.registry import import_modules
from revformer.settings import flatten
from revformer.training.checkpoints.format import find_checkpoint


def to_run_config(composed: DictConfig, overrides: list[str]) -> RunConfig:
    """`resume` takes all settings from its checkpoint, and `init_from` those of the model.

    Keys on the command line then apply on top. A checkpoint never says what to import.
    """
    values = _checked(composed)
    import_modules(values["imports"])
    if source := values["resume"] or values["init_from"]:
        saved = saved_keys(find_checkpoint(Path(source).expanduser(), needs="settings"))
        choices = [override for override in overrides if not setting_of(key_of(override))]
        given = {key_of(override) for override in overrides}
        if values["resume"]:
            inherited = _resumed_keys(choices)
        else:
            given |= _keys_set_by(choices)
            inherited = _model_keys(values, saved)
        for key in inherited - given:
            values[key] = _with_given(key, saved[key], values[key], given)
    if values["model.pretrained"]:
        _refuse_unused_by_pretrained(overrides)
    return RunConfig.from_keys(values)


def _resumed_keys(choices: list[str]) -> set[str]:
    """A section whose group is chosen again comes from there, and must fit the checkpoint."""
    chosen = set(map(key_of, choices))
    if "experiment" in chosen:
        chosen |= {"model", "data", "task"}
    keys = {key for key in RULES if "." in key and key.partition(".")[0] not in chosen}
    return (
        keys
        | {key for key in RULES if RULES[key].is_path}
        | {"seed", "model.vocab_size", "model.revision", "data.reader_version"}
    )


def _model_keys(values: dict[str, Any], saved: dict[str, Any]) -> set[str]:
    keys = {key for key in RULES if key.startswith("model.")}
    if saved["model.positions"] == "rotary":  # no weight depends on it, so it follows the data
        keys -= {"model.max_len"}
    if saved["task.name"] != values["task.name"]:
        keys -= {key for key in keys if RULES[key].of_task}
    return keys


def _keys_set_by(choices: list[str]) -> set[str]:
    """Those that the chosen groups and experiment spell out, found by composing them alone."""
    bare = {"defaults": [*({group: None} for group in GROUPS), "_self_"]}
    ConfigStore.instance().store("bare", bare)
    own = [c for c in choices if not key_of(c).startswith("hydra") or "searchpath" in key_of(c)]
    written: Any = OmegaConf.to_container(hydra.compose("bare", own), resolve=False)
    return set(flatten(written, ()))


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
