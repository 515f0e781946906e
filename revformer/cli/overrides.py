"""Check and mend a command line before Hydra reads it."""

import argparse
import os
import re
from difflib import get_close_matches
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from revformer.errors import ConfigError
from revformer.runs.config import RULES
from revformer.settings import Rules
from revformer.training.checkpoints.format import find_checkpoint

_PACKAGE = Path(__file__).parent.parent
CONF = next(path for path in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if path.is_dir())
_LISTS_OF_TEXT = "imports", "data.columns"
_OVERRIDE = re.compile(r"([+~]*)([\w./@]+)=(.*)", re.DOTALL)


def prepare_arguments(arguments: list[str]) -> list[str]:
    if {"-sc", "--shell-completion"} & set(arguments):  # whose arguments are no settings
        return arguments
    is_sweep = "-m" in arguments or "--multirun" in arguments
    for flag, value in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, inline = flag.partition("=")
        if name in ("--config-dir", "-cd"):
            _check_config_dir(Path(inline if equals else value))
    if "--last" in arguments:
        arguments = [_from_newest(argument) for argument in arguments if argument != "--last"]
    return [_prepare(argument, is_sweep) for argument in arguments]


def without_cfg_job(arguments: list[str]) -> tuple[list[str], str] | None:
    """If they hold `--cfg job`: the others, for a single run, and the section that they ask for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p", default="")
    passed_on = {"--config-dir": "-cd", "--config-name": "-cn", "--config-path": "-cp"}
    for names in passed_on.items():  # which would pass for -c
        parser.add_argument(*names, dest=names[0])
    parser.add_argument("--resolve", "--multirun", "-m", action="store_true")
    flags, others = parser.parse_known_args(arguments)
    own = [f"{name}={value}" for name in passed_on if (value := vars(flags)[name])]
    return ([*own, *others, "hydra.mode=RUN"], flags.package) if flags.cfg == "job" else None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def setting_of(key: str) -> str | None:
    """The setting that `key` is or, as one of its options, belongs to."""
    inside = ".".join(key.split(".")[:2])
    is_nested = inside in RULES and isinstance(RULES[inside].default, dict)
    return inside if key in RULES or is_nested else None


def unknown_key(key: str) -> ConfigError:
    same_name = [known for known in RULES if known.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_name or get_close_matches(key, [*RULES, "+experiment"], n=1)
    hint = f"did you mean {close[0]}?" if close else "--cfg job lists them all."
    return ConfigError(f"{key} is not a setting; {hint}")


def _prepare(argument: str, is_sweep: bool) -> str:
    if argument == "--dry-run":
        return "dry_run=true"
    if not (match := _OVERRIDE.fullmatch(argument)):
        return argument
    prefix, key, value = match.groups()
    name = setting_of(key)
    is_known = name or key.startswith("hydra") or any(k.startswith(f"{key}.") for k in RULES)
    if not is_known and key not in ("experiment", "sweep") and ("." in key or not prefix):
        raise unknown_key(key)
    if name and name != key and prefix != "~":  # an option is set, whether it exists or not
        return f"++{key}={value}"
    is_pair = key == "data.text_field" and re.fullmatch(r"\[.+,.+\]", value)
    if (
        (is_pair or key in _LISTS_OF_TEXT)
        and value != "null"
        and not re.search(r"['\"]|\$\{|\],\[", value)
    ):
        names = (part.strip() for part in value.removeprefix("[").removesuffix("]").split(","))
        return f"{prefix}{key}=[{','.join(map(_quoted, filter(None, names)))}]"
    if key == "model.pattern" and re.fullmatch(r"[\w-]+(,[\w-]+)*", value):
        kinds = value.replace(",", "],[") if is_sweep else value
        return f"{prefix}{key}=[{kinds}]"
    if key.startswith("hydra"):  # shells leave a "~" after a dotted key alone
        value = os.path.expanduser(value)
    rules = RULES.get(key, Rules(is_path=key in ("hydra.run.dir", "hydra.sweep.dir")))
    if (
        not (rules.is_text or rules.is_path)
        or value in ("", "null")
        or re.search(r"^['\"]|\$\{", value)
    ):
        return argument
    # Hydra's grammar refuses "=", brackets and accents outside of quotes.
    is_list = is_sweep and not key.startswith("hydra") and not os.path.exists(value)
    parts = value.split(",") if is_list else [value]
    return f"{prefix}{key}={','.join(map(_quoted, parts))}"


def _from_newest(argument: str) -> str:
    """`init_from` takes a run's best checkpoint, unless it names one."""
    if key_of(argument) != "init_from":
        return argument
    run = Path(argument.partition("=")[2]).expanduser()
    return f"init_from={find_checkpoint(run, needs='settings').path}"


def _quoted(text: str) -> str:
    return text if text == "null" else QuotedString(text, Quote.single).with_quotes()


def _check_config_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise ConfigError(f"--config-dir {folder} is not a folder; give the one above experiment/.")
    if folder.resolve() == CONF.resolve():
        return
    for own in CONF.glob("*/*.yaml"):
        file = folder / own.relative_to(CONF)
        if file.exists() and file.read_bytes() != own.read_bytes():
            raise ConfigError(
                f"{file} has the name of a built-in file, which Hydra would use in its place; "
                "rename yours."
            )
