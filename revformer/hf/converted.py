"""Weights that transformers must quantize or join on loading: converted once, and kept in files."""

import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants
from torch import Tensor, nn

from revformer.data.prepared import named, prepared
from revformer.errors import ConfigError
from revformer.free_memory import format_size
from revformer.hf.tensor_files import SINGLE_FILE, ShardWriter, open_tensors
from revformer.quantizing import import_bitsandbytes
from revformer.streaming.tensor import StreamedTensor

logger = logging.getLogger(__name__)

FORMAT = 1
_PART = "#"  # joins a weight's name to that of one of its scales or tables

Tensors = dict[str, Any]


class Params4bit(StreamedTensor):
    """Stands for the class of bitsandbytes, which peft knows by its name."""


class Int8Params(StreamedTensor):
    """Stands for the class of bitsandbytes, which peft knows by its name."""


class Conversions:
    """Those of one model. Each has a folder, so a load that is killed loses only the latest.

    Args:
        key: JSON values that identify the model's files, and how they are to be converted.
    """

    def __init__(self, model: nn.Module, key: Any, root: Path | None) -> None:
        root = root or Path(constants.HF_ASSETS_CACHE, "revformer")
        self._folder = named(root, [FORMAT, transformers.__version__, key])
        self._to_come, self._sizes = {*model.state_dict()}, dict[str, int]()

    def get(self, name: str, convert: Callable[[], Tensors], like: Tensor) -> Tensors:
        """The result of `convert`, which makes the tensor `name` from some that are `like` this."""

        def write(draft: Path) -> None:
            tensors = _flattened(convert())
            self._require_space(name, sum(x.nbytes for x in tensors.values()))
            writer = ShardWriter(draft, {SINGLE_FILE: tensors})
            for key, tensor in tensors.items():
                writer.write(key, tensor)

        folder = self._folder / f"{name}-{like.dtype}-{like.device.type}".replace(".", "-")
        tensors = prepared(
            folder, write, lambda f: open_tensors(f / SINGLE_FILE), "HF_ASSETS_CACHE"
        )
        self._to_come.discard(name)
        return _restored({key: x.to(like.device) for key, x in tensors.items()})

    def _require_space(self, name: str, size: int) -> None:
        """For the same tensors in all later layers too, so that the first layer shows the need."""
        if not self._sizes:
            logger.warning("Converting the weights once, into %s.", self._folder)
        self._sizes[_in_any_layer(name)] = size
        need = sum(self._sizes.get(_in_any_layer(other), 0) for other in self._to_come)
        if need > (free := shutil.disk_usage(self._folder).free):
            raise ConfigError(
                f"The converted weights need at least {format_size(need)} more in {self._folder}, "
                f"and {format_size(free)} are free; free some space, or set the environment "
                "variable HF_ASSETS_CACHE to a folder on another disk."
            )


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _flattened(tensors: Tensors) -> dict[str, Tensor]:
    flat: Tensors = {}
    for name, value in tensors.items():
        x: Any = value[0] if isinstance(value, list) else value
        parts = x.quant_state.as_dict(packed=True) if hasattr(x, "quant_state") else {}
        parts |= {"SCB": x.SCB} if hasattr(x, "SCB") else {}
        flat |= {name: x.data} | {name + _PART + key: part for key, part in parts.items()}
    return flat


def _restored(flat: Tensors) -> Tensors:
    """With the attributes that the layers of bitsandbytes and of peft read."""
    tensors = {name: x for name, x in flat.items() if _PART not in name}
    for name, x in tensors.items():
        prefix = name + _PART
        parts = {k.removeprefix(prefix): part for k, part in flat.items() if k.startswith(prefix)}
        if "SCB" in parts:
            x = Int8Params(x.stored, x.to("meta"), x.device)
            tensors[name] = weight = nn.Parameter(x, requires_grad=False)
            vars(weight).update(CB=x, SCB=parts["SCB"].read(), has_fp16_weights=False)
        elif parts:
            parts = {key: part if key == "absmax" else part.read() for key, part in parts.items()}
            bnb = import_bitsandbytes("A quantized model")
            state = bnb.functional.QuantState.from_dict(parts, x.device)
            x = Params4bit(x.stored, x.to("meta"), x.device)
            tensors[name] = weight = nn.Parameter(x, requires_grad=False)
            vars(weight).update(
                quant_state=state, quant_type=state.quant_type, compress_statistics=state.nested
            )
    return tensors
