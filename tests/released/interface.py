"""Describe the installed revformer's names, arguments, config keys and flags as plain JSON."""

import argparse
import inspect
from importlib import import_module
from pathlib import Path
from unittest import mock

import yaml

import revformer

MODULES = "revformer", "revformer.attention", "revformer.errors"
COMMANDS = "evaluate", "export", "generate", "plot", "predict"
CONF = Path(revformer.__file__).parents[1] / "conf"


def names():
    """Each public function, class and method, with its arguments."""
    found = {}
    for module in map(import_module, MODULES):
        errors = [name for name in vars(module) if name.endswith("Error")]
        for name in getattr(module, "__all__", errors):
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _describe(name, value):
    if not inspect.isclass(value):
        return {name: _arguments(value)}
    if issubclass(value, dict):  # a TypedDict
        return {name: [f"*{key}=" for key in value.__annotations__]}
    if issubclass(value, Exception):
        return {f"{name} is a {base.__name__}": [] for base in value.__mro__[1:]}
    own = [base for base in value.__mro__ if base.__module__.startswith("revformer")]
    members = {key for base in own for key in vars(base) if key == "__call__" or key[0] != "_"}
    methods = {f"{name}.{key}": _arguments(getattr(value, key)) for key in sorted(members)}
    return {name: _arguments(value)} | methods


def _arguments(value):
    """As in `depth=6`, with `*` before those that are passed by keyword alone."""
    parameters = inspect.signature(value).parameters.values() if callable(value) else ()
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
        for p in parameters
        if p.name[0] != "_"
    ]


def keys(printed_config):
    """Each key with its default, from the output of `--cfg job`."""
    flat = {}
    for name, value in yaml.safe_load(printed_config).items():
        section = value if isinstance(value, dict) else {None: value}
        flat |= {f"{name}.{key}" if key else name: x for key, x in section.items()}
    return flat


def choices():
    """Of every config group, as in `model/performer`."""
    return sorted(p.relative_to(CONF).with_suffix("").as_posix() for p in CONF.glob("*/**/*.yaml"))


def flags():
    """Each command's flags with their defaults, and each choice of a flag."""

    def stop(parser):
        raise LookupError(parser)

    found = {}
    for command in COMMANDS:
        try:
            with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
                import_module(f"revformer.{command}").main()
        except LookupError as stopped:
            for action in stopped.args[0]._actions:
                for flag in action.option_strings or [action.metavar]:
                    found[f"{command} {flag}"] = str(action.default)
                    found |= {f"{command} {flag} {choice}": "" for choice in action.choices or ()}
    return found
