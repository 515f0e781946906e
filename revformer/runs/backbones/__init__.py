"""The two kinds of model that a run trains. No other code in `runs` or `cli` tells them apart."""

from collections.abc import Mapping
from typing import Any

from revformer.runs.backbones.base import Backbone, Role
from revformer.runs.backbones.own import OwnBackbone
from revformer.runs.backbones.pretrained import PretrainedBackbone
from revformer.runs.config import RunConfig

__all__ = ["Backbone", "Role", "backbone_class", "backbone_of"]


def backbone_class(values: Mapping[str, Any]) -> type[Backbone]:
    """For a run's values by dotted keys."""
    return PretrainedBackbone if values.get("model.pretrained") else OwnBackbone


def backbone_of(config: RunConfig, role: Role) -> Backbone:
    return backbone_class(config.as_keys())(config, role)
