"""Add a model's adapters to its weights, one module at a time."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from revformer.hf.lora import import_peft
from revformer.hf.probes import find_reach, holds_floats
from revformer.streaming.tensor import read_into_memory


def merge_in_place(model: Any) -> Any:
    """Returns the transformers model of a peft model, in fp32 and with nothing quantized."""
    plain = model.get_base_model()
    for name, module in [*_outermost(plain)]:
        if _needs_merging(module):
            plain.set_submodule(name, _merged(module))
    if quantizer := getattr(plain, "hf_quantizer", None):
        quantizer.remove_quantization_config(plain)
    read_into_memory(plain)
    return plain.float()


def merged_tensors(model: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """The state dict that the plain model would have after a merge, and whether each tensor may
    differ from the base model's. `model` stays as it is, and only one module is copied at a time.
    """
    if not hasattr(model, "peft_config"):
        yield from ((name, x, True) for name, x in model.state_dict().items())
        return
    plain = model.get_base_model()
    # Quantizing has changed these too, but where no text reaches them the base's own are better.
    quantized = {name: module for name, module in _outermost(plain) if is_quantized(module)}
    idle = quantized.keys() - find_reach(plain, quantized).layers if quantized else set()
    for prefix, module in _outermost(plain):
        if _needs_merging(module):
            for name, x in _merged(module).state_dict(prefix=f"{prefix}.").items():
                yield name, x, prefix not in idle
                del x  # before the next module is copied
        else:
            own = *module.named_parameters(prefix, False), *module.named_buffers(prefix, False)
            yield from ((name, x.detach(), x.requires_grad) for name, x in own)


def _outermost(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, without the parts of those that need merging."""
    yield name, module
    for key, child in () if _needs_merging(module) else module.named_children():
        yield from _outermost(child, f"{name}.{key}".lstrip("."))


def _needs_merging(module: nn.Module) -> bool:
    peft = import_peft()
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper
    return isinstance(module, kinds) or is_quantized(module)


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and not holds_floats(layer.weight)


@torch.no_grad()
def _merged(module: Any) -> nn.Module:
    """A plain copy in fp32."""
    if is_quantized(getattr(module, "base_layer", module)):
        return dequantized(deepcopy(module))
    module = deepcopy(module).float()
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(True, False, None)
    module.merge()
    return module.get_base_layer()


def dequantized(module: Any) -> nn.Module:
    """peft would quantize the sum again, and so round most of what was learned away."""
    peft, base = import_peft(), getattr(module, "base_layer", module)
    weight = peft.utils.integrations.dequantize_module_weight(base).float()
    plain: Any = nn.Linear(weight.shape[1], len(weight), device="meta")
    plain.weight, plain.bias = nn.Parameter(weight), base.bias
    if base is not module:
        module.base_layer = plain
        peft.tuners.lora.Linear.merge(module.float())
    if getattr(base, "source_cls", None) is not Conv1D:
        return plain.float()
    with torch.device("meta"):
        transposed = Conv1D(*weight.shape)
    transposed.weight, transposed.bias = nn.Parameter(plain.weight.T.contiguous()), plain.bias
    return transposed.float()
