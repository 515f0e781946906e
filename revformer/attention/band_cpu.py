"""Band attention through the compiled kernel in band.cpp."""

from typing import Any

import torch
from torch import Tensor

from revformer.attention.band_spec import Band
from revformer.attention.cpu_kernel import CpuKernel
from revformer.attention.kernel_support import token_major
from revformer.compiling import never_compiled

_kernel = CpuKernel(
    "band.cpp",
    integers="rounds n_buckets before after include_self dropout_threshold",
    floats="dropout_scale scale",
    arrays="buckets dropout_keys logsumexp",
    rows="q k v out grad grad_q grad_k grad_v",
)


@never_compiled
def supports(*heads: Tensor) -> bool:
    return _kernel.supports(*heads)


def forward(
    q: Tensor, k: Tensor | None, v: Tensor, buckets: Tensor, keys: Tensor | None, band: Band
) -> tuple[Tensor, Tensor]:
    out, logsumexp = token_major(v).zero_(), v.new_empty(*v.shape[:3], 1, dtype=torch.float32)
    _kernel(q=q, k=k, v=v, out=out, logsumexp=logsumexp, **_settings(buckets, keys, band))
    return out, logsumexp


def backward(
    q: Tensor,
    k: Tensor | None,
    v: Tensor,
    buckets: Tensor,
    keys: Tensor | None,
    band: Band,
    out: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    grads = {f"grad_{name}": token_major(q).zero_() for name in ("qv" if k is None else "qkv")}
    settings = _settings(buckets, keys, band)
    _kernel(q=q, k=k, v=v, out=out, logsumexp=logsumexp, grad=grad, **grads, **settings)
    return list(grads.values())


def _settings(buckets: Tensor, keys: Tensor | None, band: Band) -> dict[str, Any]:
    names = "n_buckets before after include_self dropout_threshold scale"
    return {name: getattr(band, name) for name in names.split()} | {
        "rounds": buckets.shape[2],
        "buckets": buckets.int(),
        "dropout_keys": keys,
        "dropout_scale": 1 / (1 - band.dropout),
    }
