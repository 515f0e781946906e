"""Whether a checkpoint belongs to the run that is about to continue from it."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from inspect import isroutine
from typing import Any

from torch import nn

from revformer.errors import CheckpointError
from revformer.settings import Rules, flatten
from revformer.torch_private import uncompiled_name
from revformer.training.checkpoints.format import Checkpoint

logger = logging.getLogger(__name__)

# Attributes of modules that say how they are computed, not what.
_FREE = {"training", "f_chunks", "g_chunks", "fraction_bits", "exact"}


def identify(model: nn.Module, task: object) -> dict[str, str]:
    """Describe a run from Python, which has no config, by its classes and their plain attributes.

    Numbered submodules share one key, which keeps the description short.
    """
    found: dict[str, list[str]] = defaultdict(list)

    def note(key: str, owner: object, attributes: Mapping[str, Any]) -> None:
        found[key].append(type(owner).__name__.removeprefix("FSDP"))
        for name, value in attributes.items():
            if (text := _plain_text(value)) is not None:
                found[f"{key}.{name}"].append(text)

    modules = {
        uncompiled_name(f"model.{name}.").rstrip("."): m for name, m in model.named_modules()
    }
    for name, module in modules.items():
        public = {k: v for k, v in vars(module).items() if k[0] != "_" and k not in _FREE}
        note(re.sub(r"\.\d+\b", ".*", name), module, public)
    note("task", task, {k: v for k, v in vars(task).items() if k[0] != "_" or callable(v)})
    return {
        key: ", ".join(texts if len(set(texts)) > 1 else texts[:1]) for key, texts in found.items()
    }


def identify_optimizers(groups: list[dict[str, Any]]) -> dict[str, str]:
    """The plain settings of each parameter group, such as its learning rate."""
    return {
        f"optimizers.{number}.{name}": text
        for number, group in enumerate(groups)
        for name, value in group.items()
        if (text := _plain_text(value)) is not None
    }


def require_same_settings(
    checkpoint: Checkpoint, settings: dict[str, Any], rules: Mapping[str, Rules], is_named: bool
) -> None:
    """`is_named` if the user asked for this checkpoint, rather than it lying in the directory."""
    if changes := list(changed_settings(checkpoint.config, settings, rules, is_named)):
        raise _another_run(checkpoint, changes, is_named)


def require_same_parts(checkpoint: Checkpoint, identity: dict[str, str], is_named: bool) -> None:
    """A changed attribute may not matter, so an explicit `resume` gets only a warning."""
    saved = checkpoint.identity
    changes = [f"{k}={saved[k]} (not {v})" for k, v in identity.items() if saved.get(k, v) != v]
    if changes and not is_named:
        raise _another_run(checkpoint, changes, is_named)
    if changes:
        logger.warning("%s was trained with %s.", checkpoint.path, _listed(changes))


def require_same_data(checkpoint: Checkpoint, fingerprint: str) -> None:
    if checkpoint.fingerprint != fingerprint:
        raise CheckpointError(
            f"The data has changed since {checkpoint.path} was saved, or is read differently now "
            "(see CHANGELOG.md). Restore it, read it as then with data.format or data.encoding, or "
            "use init_from in another directory to start a new run from these weights."
        )


def changed_settings(
    saved: dict[str, Any], settings: dict[str, Any], rules: Mapping[str, Rules], is_named: bool
) -> Iterator[str]:
    """The changes that make it another run. A key that the checkpoint lacks had its default."""
    before = {key: rule.default for key, rule in rules.items()} | flatten(saved, rules)
    now = flatten(settings, rules)
    for key, value in before.items():
        if key == "optim.decay_steps" and {value, now.get(key, value)} == {
            None,
            before["trainer.steps"],
        }:
            continue  # two ways to say the same
        may_change = rules.get(key, Rules()).resume
        is_free = may_change == "free" or (may_change == "by request" and is_named)
        if now.get(key, value) != value and not is_free:
            yield f"{key}={value} (not {now[key]})"


def _another_run(checkpoint: Checkpoint, changes: list[str], is_named: bool) -> CheckpointError:
    advice = (
        "use init_from to start a new run from its weights"
        if is_named
        else f"choose another directory, or continue it with resume={checkpoint.path.parents[1]}"
    )
    return CheckpointError(f"{checkpoint.path} belongs to a run with {_listed(changes)}; {advice}.")


def _listed(changes: list[str]) -> str:
    shown = [change if len(change) <= 200 else f"{change[:200]}..." for change in changes[:8]]
    return ", ".join(shown) + (" and more" if len(changes) > 8 else "")


def _plain_text(value: Any) -> str | None:
    """None for what is not plain, and for paths, since files may move."""
    if isroutine(value):
        return value.__name__
    if isinstance(value, partial):
        named = [f"{name}={_plain_text(x)}" for name, x in sorted(value.keywords.items())]
        parts = [str(_plain_text(x)) for x in (value.func, *value.args)]
        return f"partial({', '.join(parts + named)})"
    items = value if isinstance(value, tuple | list) and 0 < len(value) <= 16 else [value]
    if not all(type(item) in (bool, int, float, str, type(None)) for item in items):
        return None
    text = repr(value)
    return None if os.sep in text or len(text) > 200 else text
