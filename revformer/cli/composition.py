"""From Hydra's composed YAML to a checked `RunConfig`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revformer.cli.overrides import KEYS, key_of, unknown_key
from revformer.errors import ConfigError
from revformer.training.checkpoint import find_checkpoint
from revformer.training.run_config import RunConfig
from revformer.training.run_directory import flatten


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
    groups = {key for key in given if key not in KEYS and not key.startswith("hydra")}
    sections = ["model"]
    if values["resume"]:
        sections = ["trainer", "optim", "wandb", "seed", "model", "data", "task"]
    chosen = groups | ({"model", "data", "task"} if "experiment" in groups else set())
    inherited = {key for key in KEYS if key.partition(".")[0] in set(sections) - chosen}
    inherited |= {"model.vocab_size"}
    if values["resume"]:
        inherited |= {"data.path", "data.val_path", "data.dir", "data.tokenizer"}
    elif saved["model"]["positions"] == "rotary":
        inherited -= {"model.max_len"}
    if not values["resume"] and saved["task"]["name"] != values["task"]["name"]:
        inherited -= {"model.causal", "model.vocab_size"}
    for key, value in flatten(saved).items():
        if key in inherited - given:
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
    return RunConfig.from_dict(values)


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
