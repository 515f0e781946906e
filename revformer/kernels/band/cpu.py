"""Band attention through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import Any

from torch import Tensor

from revformer.kernels.band.spec import BandInputs
from revformer.kernels.cpu_attention import CpuKernel
from revformer.kernels.layout import token_major
from revformer.torch_private import never_compiled

_kernel = CpuKernel(
    Path(__file__).with_name("cpu.cpp"),
    integers="rounds n_buckets before after include_self dropout_threshold",
    floats="dropout_scale scale",
    arrays="buckets dropout_keys logsumexp",
    rows="q k v out grad grad_q grad_k grad_v",
)


@never_compiled
def supports(*heads: Tensor) -> bool:
    return _kernel.supports(*heads)


def forward(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    out = token_major(inputs.v).zero_()
    logsumexp = out.new_empty(*out.shape[:3], 1)
    _kernel(out=out, logsumexp=logsumexp, **_fields(inputs))
    return out, logsumexp


def backward(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    names = "qv" if inputs.k is None else "qkv"
    grads = {f"grad_{name}": token_major(out).zero_() for name in names}
    _kernel(out=out, logsumexp=logsumexp, grad=grad, **grads, **_fields(inputs))
    return list(grads.values())


def _fields(inputs: BandInputs) -> dict[str, Any]:
    q, k, v, buckets, keys, band = inputs
    names = "n_buckets before after include_self dropout_threshold scale"
    return {name: getattr(band, name) for name in names.split()} | {
        "q": q,
        "k": k,
        "v": v,
        "rounds": buckets.shape[2],
        "buckets": buckets.int(),
        "dropout_keys": keys,
        "dropout_scale": 1 / (1 - band.dropout),
    }
