"""Load users' parts, and build a task and its model from whichever class a config names."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module, invalidate_caches
from inspect import getattr_static, signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from revformer.data.sampling import mix
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, InputTypeError
from revformer.registry import find_part, register_folder
from revformer.runs.backbones import Backbone, backbone_of
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.base import JoinedTask
from revformer.training.task import Task

register_folder("revformer.runs.tasks")


class OpenTask(NamedTuple):
    task: Task
    config: RunConfig  # with the values that follow from the data
    tokenizer: Tokenizer
    seconds: float = 0.0  # that it took to open, and to prepare the data


def import_modules(names: Iterable[str]) -> None:
    """Each is the name of a module, as seen from the working directory, or a .py file."""
    for name in names:
        file = Path(name).expanduser().absolute() if name.endswith(".py") else None
        folder, module = (file.parent, file.stem) if file else (Path.cwd(), name)
        if not all(part and "/" not in part for part in module.split(".")) or (
            file and "." in module
        ):
            raise ConfigError(f"{name!r} cannot be imported; give a module's name or a .py file.")
        if str(folder) not in sys.path:  # ranks inherit this, and find the module by its name
            sys.path.append(str(folder))
        invalidate_caches()
        try:
            found = getattr(import_module(module), "__file__", None)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # something that the module itself imports
            raise ConfigError(
                f"{name} cannot be imported: there is no such module or file in {folder}."
            ) from None
        if file and not (found and file.exists() and file.samefile(found)):
            raise ConfigError(f"{name} is absent, or has the name of another module; rename it.")


def task_class(config: RunConfig) -> Any:
    kind = find_part("task", name := config.task.name, "task.name")
    builds = isinstance(getattr_static(kind, "build_model", None), staticmethod | classmethod)
    if not (isinstance(kind, type) and issubclass(kind, Task) and builds):
        raise InputTypeError(
            f"The task {name} must be a subclass of revformer.Task with a static method "
            "build_model(config), so that its model can be loaded without its data."
        )
    return kind


def backbone_for(config: RunConfig) -> Backbone:
    return backbone_of(config, getattr(task_class(config), "takes_pretrained_as", "language model"))


def takes_scoring(config: RunConfig) -> bool:
    """Whether the task can score other examples than those of its validation."""
    return "scoring" in signature(task_class(config)).parameters


def call_with(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """With those of the `offered` arguments that it names."""
    wanted = signature(function).parameters
    return function(*args[: len(wanted)], **{k: v for k, v in offered.items() if k in wanted})


def construct_task(config: RunConfig, tokenizer: Tokenizer, scoring: Scoring) -> OpenTask:
    """A user's task gets a draft of the config, and what it changes there becomes a layer."""
    torch.manual_seed(mix(config.seed, 0))  # so that data that it draws is the same at each start
    if issubclass(kind := task_class(config), JoinedTask):
        return OpenTask(ours := kind(config, tokenizer, scoring), ours.config, ours.tokenizer)
    task = call_with(kind, draft := config.draft(), tokenizer=tokenizer, scoring=scoring)
    own = getattr(task, "tokenizer", None)
    return OpenTask(
        task, config.with_edits(draft), own if isinstance(own, Tokenizer) else tokenizer
    )


def construct_model(config: RunConfig, draft: RunConfig | None = None) -> Any:
    """A user's `build_model` may write into the `draft` of the config."""
    model = task_class(config).build_model(draft or config.draft())
    if not isinstance(model, nn.Module):
        raise InputTypeError(
            f"build_model of the task {config.task.name} gave a {type(model).__name__}; return an "
            "nn.Module."
        )
    return model
