"""The gated delta rule on a GPU, through the kernels of flash-linear-attention."""

import importlib.util
import logging
from functools import cache

import torch
from torch import Tensor

from revformer.kernels.build import kernels_are_on
from revformer.kernels.delta.spec import Rule
from revformer.torch_private import has_values, is_traced, never_compiled

logger = logging.getLogger(__name__)


def takes(inputs: Rule) -> bool:
    q, k, v = inputs[:3]
    is_half = q.dtype == k.dtype == v.dtype and v.dtype in (torch.bfloat16, torch.float16)
    fits = v.is_cuda and is_half and q.shape[3] <= 256 and not is_traced()
    return fits and has_values(v) and kernels_are_on() and _is_installed()


@never_compiled
def delta_rule(inputs: Rule) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, state = chunk_gated_delta_rule(
        *(x.transpose(1, 2) for x in inputs[:5]),
        scale=1.0,
        initial_state=inputs.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out.transpose(1, 2), state


@cache
def _is_installed() -> bool:
    if not (found := importlib.util.find_spec("fla")):
        logger.warning("The delta rule is slow on a GPU without: pip install 'revformer[delta]'")
    return found is not None
