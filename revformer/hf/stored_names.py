"""How a model's tensors stand in its files, where they may be renamed, split or joined."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class StoredNames:
    """Follows transformers' own rules for loading the tensors of these `keys` into `skeleton`.

    Without any keys, the names are those that `save_pretrained` would give.

    Attributes:
        loaded_as: For each key, the name that it gets on loading. The model may have no such name.
    """

    def __init__(self, skeleton: Any, keys: Collection[str]) -> None:
        self._skeleton, self._keys, state = skeleton, keys, skeleton.state_dict()
        rules = get_model_conversion_mapping(skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.loaded_as: dict[str, str] = {}
        self._renamed: dict[str, str] = {}  # the key of each tensor that is stored as it is
        for key in sorted(keys, key=dot_natural_key):  # some rules depend on this order
            prefix = skeleton.base_model_prefix
            name, conversion = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, conversion = key, None
            self.loaded_as[key] = name
            if conversion is None:
                self._renamed[name] = key
        if keys:
            skeleton._weight_conversions = [rule for rule in rules if rule.was_used()]

    def is_converted(self, name: str) -> bool:
        return name not in self._renamed

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By their keys. Tensors that are stored joined must be given together."""
        converted = {name: x for name, x in tensors.items() if self.is_converted(name)}
        reverted = revert_weight_conversion(self._skeleton, converted)
        renamed = {self._renamed[name]: x for name, x in tensors.items() if name not in converted}
        return {self._with_own_prefix(key): x for key, x in reverted.items()} | renamed

    def _with_own_prefix(self, key: str) -> str:
        """A file may be that of the model's body, or of a model around it."""
        prefix = f"{self._skeleton.base_model_prefix}."
        return next(
            (k for k in (key, key.removeprefix(prefix), prefix + key) if k in self._keys), key
        )
