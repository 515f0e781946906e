"""The gated delta rule on a GPU, through the kernels of flash-linear-attention."""

import importlib.util
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from revformer.errors import UnsupportedError
from revformer.kernels.build import kernels_are_on
from revformer.kernels.delta.spec import Rule
from revformer.kernels.dispatch import is_before_ampere, runs_triton
from revformer.kernels.operators import needs_plain
from revformer.torch_private import constant_when_compiled, has_values, is_traced, never_compiled

logger = logging.getLogger(__name__)

_LARGEST_GRID = 65_535  # of batch times heads, which the library puts on one of CUDA's short axes


def takes(inputs: Rule) -> bool:
    q, k, v = inputs[:3]
    is_half = q.dtype == k.dtype == v.dtype and v.dtype in (torch.bfloat16, torch.float16)
    fits = v.is_cuda and is_half and q.shape[3] <= 256 and not is_traced()
    return fits and has_values(v) and _is_chosen(v.device)


@never_compiled
def delta_rule(inputs: Rule) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if len(inputs.q) > (most := _LARGEST_GRID // inputs.q.shape[1]):
        cuts = (slice(start, start + most) for start in range(0, len(inputs.q), most))
        parts = (Rule._make(x if x is None else x[cut] for x in inputs) for cut in cuts)
        outs, states = zip(*map(delta_rule, parts), strict=True)
        return torch.cat(outs), torch.cat(states)
    out, state = chunk_gated_delta_rule(
        *(x.transpose(1, 2) for x in inputs[:5]),
        scale=1.0,
        initial_state=inputs.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    if out.grad_fn:
        out.grad_fn.register_prehook(_refuse_second_order)
    return out.transpose(1, 2), state


def _refuse_second_order(grads: Any) -> None:
    """The library would leave its own part out of a second derivative, and say nothing."""
    if any(needs_plain(grad) for grad in grads if grad is not None):
        raise UnsupportedError(
            "In 16 bits on a GPU, the delta rule has no second or batched derivatives; run it in "
            "fp32, or set REVFORMER_KERNELS=0."
        )


@constant_when_compiled
def _is_chosen(device: torch.device) -> bool:
    is_fast = kernels_are_on() and runs_triton(device) and not is_before_ampere(device)
    return is_fast and _is_right_on(device)


@cache
def _is_right_on(device: torch.device) -> bool:
    import triton

    is_recent = torch.cuda.get_device_capability(device)[0] >= 9  # Hopper and Blackwell
    if not importlib.util.find_spec("fla"):
        fix = "pip install fla-core"
    elif is_recent and TorchVersion(triton.__version__) < "3.7.1":
        fix = "a torch that comes with Triton 3.7.1 or later. Older ones give wrong gradients here"
    else:
        return True
    logger.warning(
        "The delta rule runs in plain PyTorch, which is slower. Its kernels need: %s.", fix
    )
    return False
