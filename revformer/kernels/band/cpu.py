"""Band attention through the compiled kernel in cpu.cpp."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from revformer.kernels.band.spec import BandInputs
from revformer.kernels.cpu_attention import Array, CpuKernel, Rows
from revformer.kernels.layout import token_major
from revformer.torch_private import never_compiled


class _Problem(NamedTuple):
    rounds: int
    n_buckets: int
    before: int
    after: int
    include_self: int
    dropout_threshold: int
    dropout_scale: float
    scale: float
    buckets: Array
    dropout_keys: Array
    logsumexp: Array
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    grad: Rows = None
    grad_q: Rows = None
    grad_k: Rows = None
    grad_v: Rows = None


_kernel = CpuKernel(Path(__file__).with_name("cpu.cpp"), _Problem)


@never_compiled
def supports(*heads: Tensor) -> bool:
    return _kernel.supports(*heads)


def forward(inputs: BandInputs) -> tuple[Tensor, Tensor]:
    out = token_major(inputs.v).zero_()
    logsumexp = out.new_empty(*out.shape[:3], 1)
    _kernel(_problem(inputs, out, logsumexp))
    return out, logsumexp


def backward(inputs: BandInputs, out: Tensor, logsumexp: Tensor, grad: Tensor) -> list[Tensor]:
    q, k, v = (None if x is None else token_major(out).zero_() for x in inputs[:3])
    _kernel(_problem(inputs, out, logsumexp)._replace(grad=grad, grad_q=q, grad_k=k, grad_v=v))
    return [x for x in (q, k, v) if x is not None]


def _problem(inputs: BandInputs, out: Tensor, logsumexp: Tensor) -> _Problem:
    q, k, v, buckets, keys, band = inputs
    return _Problem(
        rounds=buckets.shape[2],
        n_buckets=band.n_buckets,
        before=band.before,
        after=band.after,
        include_self=band.include_self,
        dropout_threshold=band.dropout_threshold,
        dropout_scale=1 / (1 - band.dropout),
        scale=band.scale,
        buckets=buckets.int(),
        dropout_keys=keys,
        logsumexp=logsumexp,
        q=q,
        k=k,
        v=v,
        out=out,
    )
