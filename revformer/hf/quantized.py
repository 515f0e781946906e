"""What the layers of bitsandbytes need in order to train right, and in little memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from revformer.errors import ConfigError
from revformer.hf.merging import dequantized, is_quantized
from revformer.hf.probes import outputs_of, probe_tokens, set_mode
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.recording import RngState
from revformer.reversible.replay.undo import defer, undoing
from revformer.torch_private import never_compiled, tensors_in

_METADATA = {getattr(Tensor, name).__get__ for name in ("dtype", "device")}


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, evaluation makes bitsandbytes repack 4-bit weights for a kernel that only
    runs forward. Gradients would be wrong from then on."""
    module: Any
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise ConfigError(
                    "bitsandbytes has repacked this model's weights for evaluation, so it can no "
                    "longer be trained; load it again, and call rewind before you evaluate."
                )


def drop_unused_inputs(model: nn.Module) -> None:
    """An 8-bit layer keeps its input on its node of the graph, where no hook can drop it, so memory
    would grow with depth. Only a gradient of the weight would need it."""
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            _WithoutInput(module)


def restore_layers_read_directly(model: Any) -> None:
    """Make floats of the quantized layers whose weights the model's code reads past the layer."""
    while name := _first_read_directly(model):
        ending = name.rpartition(".")[2]
        for other, layer in [*model.named_modules()]:
            if other.rpartition(".")[2] == ending and is_quantized(layer):
                model.set_submodule(other, dequantized(layer).to(model.dtype))


@undoing
def _first_read_directly(model: Any) -> str | None:
    layers = {name: layer for name, layer in model.named_modules() if is_quantized(layer)}
    if not layers:
        return None
    reads = _Reads({id(layer.weight): name for name, layer in layers.items()})
    for layer in layers.values():
        defer(layer.register_forward_pre_hook(lambda *_: setattr(reads, "is_inside", True)).remove)
        defer(layer.register_forward_hook(lambda *_: setattr(reads, "is_inside", False)).remove)
    set_mode(model, is_training=True)
    defer(RngState([model.device]).restore)
    with torch.no_grad(), reads:
        try:
            outputs_of(model, probe_tokens(model)[:1])
        except _ReadError as error:
            return str(error)
    return None


class _ReadError(Exception):
    pass


class _Reads(TorchFunctionMode):
    """Raises the layer's name at the first use of a weight's numbers outside its layer."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self.is_inside = names, False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if not (self.is_inside or func in _METADATA):
            for x in tensors_in((args, kwargs)):
                if id(x) in self._names:
                    raise _ReadError(self._names[id(x)])
        return func(*args, **kwargs or {})


class _WithoutInput(Forward):
    @never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        out = self.inner(*args, **kwargs)
        node: Any = out.grad_fn
        if node is None or not out.numel() or self.module.weight.requires_grad:
            return out
        if not hasattr(node, "state"):  # a view comes after the product
            node = node.next_functions[0][0]
        if hasattr(node, "A"):
            node.A = None
        elif hasattr(node, "tensors"):
            node.tensors = *node.tensors[:2], None
        return out.clone()  # autograd would refuse a change in place to the view that it is
