"""The settings that a built model lets you change, as in `model.memory = "store"`."""

from dataclasses import replace
from typing import Any

from torch import nn

from revformer.models.config import ModelConfig


class _Setting:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type) -> Any:
        return self if model is None else model._read(self._name)

    def __set__(self, model: "Adjustable", value: Any) -> None:
        model._adjust(self._name, value)


class Adjustable(nn.Module):
    """These change how a model is computed, and none of its weights."""

    config: ModelConfig

    memory = _Setting()
    memory_budget = _Setting()
    slice_len = _Setting()
    ff_chunks = _Setting()
    loss_chunks = _Setting()
    fraction_bits = _Setting()
    exact = _Setting()

    def _read(self, name: str) -> Any:
        return getattr(self.config, name)

    def _adjust(self, name: str, value: Any) -> None:
        replace(self.config, **{name: value})  # checks it
        setattr(self.config, name, value)
