"""What the layers of bitsandbytes need in order to train right, and in little memory."""

from typing import Any

from torch import nn

from revformer.errors import ConfigError
from revformer.reversible.forwards import Forward
from revformer.torch_private import never_compiled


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
        return out
