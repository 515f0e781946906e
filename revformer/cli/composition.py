"""From Hydra's composed YAML to what somebody has stated, and back to YAML for `--cfg job`.

In the schema that Hydra gets, each value is a reference such as `${revformer.derived:model.dim}`.
So a value that is anything else has been stated, by a file or on the command line.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from revformer.cli.overrides import key_of, setting_of, unknown_key
from revformer.errors import ConfigError
from revformer.runs.config import RULES, RunConfig, values_of
from revformer.runs.layers import Rank
from revformer.runs.registry import backbone_for
from revformer.runs.resolve import DEFAULTS, Request, layers_for, resolve
from revformer.settings import flatten
from revformer.training.checkpoints.format import as_json

_FROM_SCRATCH = "${revformer.from_scratch:"
_UNSTATED = {key: f"${{revformer.derived:{key}}}" for key in RULES}
# Options are merged one by one, and Hydra's own settings read the keys of the command itself.
_UNSTATED |= {
    key: rules.default
    for key, rules in RULES.items()
    if isinstance(rules.default, dict) or ("." not in key and key != "seed")
}


def register_schema() -> None:
    ConfigStore.instance().store("schema", _schema_with(_UNSTATED))
    resolvers: dict[str, Any] = {"derived": _derived, "from_scratch": float, "required": _required}
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(f"revformer.{name}", resolver, replace=True)


def to_run_config(
    composed: DictConfig, overrides: list[str], directory: Path | None = None
) -> RunConfig:
    """`directory` may hold an earlier start of this run."""
    return resolve(_request(composed, overrides)._replace(directory=directory))


def as_yaml(config: RunConfig, package: str = "") -> Iterator[str]:
    """Its lines, or those of one section. A value that is no default has its origin beside it."""
    is_whole, section, unused = package in ("", "_global_"), "", backbone_for(config).unused_keys
    if not (is_whole or any(package in (key, key.partition(".")[0]) for key in RULES)):
        raise unknown_key(package)
    for key, (value, origin) in config.settings().items():
        prefix, _, name = key.rpartition(".")
        if not (is_whole or package in (prefix, key)):
            continue
        if is_whole and prefix and prefix != section:
            yield f"{(section := prefix)}:"
        plain = as_json({name: value})
        text = yaml.safe_dump(plain, default_flow_style=True, allow_unicode=True, width=2**30)
        line = ("  " if is_whole and prefix else "") + text.strip()[1:-1]
        if key in unused:
            line += "  # not used by this model"
        elif origin.rank > Rank.DEFAULT:
            line += f"  # from {' '.join(origin.reason.split())}"
        yield line


def _request(composed: DictConfig, overrides: list[str]) -> Request:
    raw: Any = OmegaConf.to_container(composed, resolve=False)
    written = flatten({name: value for name, value in raw.items() if name != "hydra"}, RULES)
    for key in written.keys() - RULES.keys():
        raise unknown_key(key)
    stated = {key: value for key, value in written.items() if value != _UNSTATED[key]}
    keys = frozenset(map(key_of, overrides))  # a group, as in `optim=adamw`, states a name
    given = {setting_of(key) or f"{key}.name" for key in keys}
    conditional = {key for key, value in stated.items() if str(value).startswith(_FROM_SCRATCH)}

    def filled_in(others: dict[str, Any]) -> Request:
        """A stated value may refer to `others`. The schema checks keys that came with "+" too."""
        try:
            values: Any = OmegaConf.to_container(_schema_with(others | stated), resolve=True)
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2]
            raise ConfigError(f"{error.full_key}: {cause}") from None
        parts = stated.keys() & given, stated.keys() - given - conditional, conditional
        command, files, from_scratch = ({k: flatten(values, RULES)[k] for k in p} for p in parts)
        return Request(command, files, from_scratch, keys)

    request = filled_in(values_of([DEFAULTS]))
    has_references = any("${" in str(stated[key]) for key in stated.keys() - conditional)
    return filled_in(values_of(layers_for(request))) if has_references else request


def _schema_with(values: dict[str, Any]) -> DictConfig:
    schema = OmegaConf.structured(RunConfig)
    for key, value in values.items():
        OmegaConf.update(schema, key, value, merge=False)
    return schema


def _derived(key: str, *, _root_: DictConfig) -> Any:
    """For Hydra's own settings, as in `hydra.run.dir=runs/${optim.lr}`. Hydra also asks while it
    composes, before it has noted the overrides, and then throws the answer away."""
    if not (overrides := OmegaConf.select(_root_, "hydra.overrides.task")):
        return DEFAULTS.values.get(key, RULES[key].default)
    written: Any = OmegaConf.to_container(overrides, resolve=False)
    return values_of(layers_for(_request(_root_, written)))[key]


def _required(example: str) -> NoReturn:
    raise ConfigError(f"this experiment needs a value, as in {example}.")
