"""Band attention through the compiled kernel in band.cpp."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from revformer.attention.band_spec import Band
from revformer.native import load_library
from revformer.compiling import never_compiled

_SOURCE = Path(__file__).with_name("band.cpp")
_SIZES = "batch heads length dim rounds n_buckets before after include_self threads"


class _Input(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch_stride", "head_stride", "token_stride")),
        ("is_bf16", ctypes.c_int64),
    ]


class _Problem(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in (*_SIZES.split(), "dropout_threshold")),
        ("dropout_scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("buckets", "dropout_keys")),
        *((name, _Input) for name in ("q", "k", "v", "out", "grad")),
        *((name, ctypes.c_void_p) for name in ("merged", "logsumexp")),
        *((name, ctypes.c_void_p) for name in ("grad_q", "grad_k", "grad_v")),
    ]


@never_compiled
def supports(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in (q, k, v))
        and q.dtype != torch.float64
        and q.shape == k.shape == v.shape
        and load_library(_SOURCE) is not None
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, buckets: Tensor, keys: Tensor | None, band: Band
) -> tuple[Tensor, Tensor]:
    merged = v.new_zeros(v.shape, dtype=torch.float32)
    logsumexp = merged.new_empty(*v.shape[:3], 1)
    _call({"q": q, "k": k, "v": v}, {"merged": merged, "logsumexp": logsumexp}, buckets, keys, band)
    return merged, logsumexp


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    buckets: Tensor,
    keys: Tensor | None,
    band: Band,
    out: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    grads = {f"grad_{name}": q.new_zeros(q.shape, dtype=torch.float32) for name in "qkv"}
    inputs = {"q": q, "k": k, "v": v, "out": out, "grad": grad}
    _call(inputs, {"logsumexp": logsumexp.contiguous(), **grads}, buckets, keys, band)
    return list(grads.values())


def _call(
    inputs: dict[str, Tensor],
    outputs: dict[str, Tensor],
    buckets: Tensor,
    keys: Tensor | None,
    band: Band,
) -> None:
    batch, heads, length, dim = inputs["q"].shape
    # The kernel indexes with these and checks nothing.
    fits = buckets.is_cpu and (*buckets.shape[:2], *buckets.shape[3:]) == (batch, heads, length)
    if not fits or (buckets.numel() and buckets.max() >= band.n_buckets):
        raise ValueError(
            f"buckets must be [{batch}, {heads}, rounds, {length}] on the CPU, "
            f"with values below n_buckets={band.n_buckets}."
        )
    inputs = {name: _readable(x) for name, x in inputs.items()}
    buckets = buckets.int().contiguous()
    keys = None if keys is None else keys.contiguous()
    problem = _Problem(
        batch=batch,
        heads=heads,
        length=length,
        dim=dim,
        rounds=buckets.shape[2],
        n_buckets=band.n_buckets,
        before=band.before,
        after=band.after,
        include_self=band.include_self,
        threads=torch.get_num_threads(),
        dropout_threshold=band.dropout_threshold,
        dropout_scale=1 / (1 - band.dropout),
        buckets=buckets.data_ptr(),
        dropout_keys=None if keys is None else keys.data_ptr(),
        **{
            name: _Input(x.data_ptr(), *x.stride()[:3], x.dtype == torch.bfloat16)
            for name, x in inputs.items()
        },
        **{name: x.data_ptr() for name, x in outputs.items()},
    )
    library = load_library(_SOURCE)
    assert library is not None
    if library.band_attention(ctypes.byref(problem), int("grad" in inputs)):
        raise MemoryError(f"Attention over {length} tokens ran out of memory.")


def _readable(x: Tensor) -> Tensor:
    x = x if x.dtype == torch.bfloat16 else x.float()
    return x if x.stride(-1) == 1 else x.contiguous()
