"""From Hydra's composed YAML to a checked `RunConfig`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revformer.cli.overrides import KEYS, key_of, unknown_key
from revformer.errors import ConfigError
from revformer.runs.config import RunConfig
from revformer.training.checkpoints.directory import flatten
from revformer.training.checkpoints.format import find_checkpoint


def to_run_config(composed: DictConfig, overrides: list[str]) -> RunConfig:
    """`resume` takes all settings from its checkpoint, and `init_from` those of the model.

    Keys on the command line then apply on top. If it chooses a group, that section comes from
    there instead, and must fit the checkpoint. An experiment chooses the model, data and task.
    """
    values = _checked(composed)
    if not (source := values["resume"] or values["init_from"]):
        return RunConfig.from_dict(values)
    saved = asdict(RunConfig.from_checkpoint(find_checkpoint(Path(source).expanduser())))
    given = {key_of(override) for override in overrides}
    inherited = _inherited_keys(values, saved, given) - given
    for key, value in flatten(saved).items():
        if key in inherited:
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
    return RunConfig.from_dict(values)


def _inherited_keys(values: dict[str, Any], saved: dict[str, Any], given: set[str]) -> set[str]:
    chosen = {key for key in given if key not in KEYS and not key.startswith("hydra")}
    if "experiment" in chosen:
        chosen |= {"model", "data", "task"}

    def keys_of(*sections: str) -> set[str]:
        return {key for key in KEYS if key.partition(".")[0] in set(sections) - chosen}

    if values["resume"]:
        keys = keys_of("trainer", "optim", "wandb", "seed", "model", "data", "task")
        places = {"data.path", "data.val_path", "data.dir", "data.tokenizer"}
        return keys | places | {"model.vocab_size"}
    keys = keys_of("model") | {"model.vocab_size"}
    if saved["model"]["positions"] == "rotary":
        keys -= {"model.max_len"}
    if saved["task"]["name"] != values["task"]["name"]:
        keys -= {"model.causal", "model.vocab_size"}
    return keys


def _checked(composed: DictConfig) -> dict[str, Any]:
    """Merged onto a fresh schema, since a key that comes with "+" passes Hydra unchecked."""
    try:
        written: Any = OmegaConf.to_container(composed, resolve=False)
        for key in flatten(written).keys() - set(KEYS):
            raise unknown_key(key)
        merged = OmegaConf.merge(OmegaConf.structured(RunConfig), composed)
        values: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return values
