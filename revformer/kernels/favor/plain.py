"""FAVOR+ in plain PyTorch, for any device and dtype, and differentiable any number of times."""

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan
from revformer.kernels.layout import zero_padding
from revformer.torch_private import is_traced

_SEGMENT = 1024  # tokens in flight, in chunks that are handled all at once


def attend_to_all(
    q: Tensor, k: Tensor, v: Tensor, features: Tensor, feature_map: str, mask: Tensor | None
) -> Tensor:
    dtype = v.dtype
    q, k, v = _prepare(q, k, v, mask)
    phi_k, log_scale = key_features(k, features, feature_map, mask)
    weights = (log_scale - log_scale.amax(2, keepdim=True)).exp()
    # In fp32: sums over a whole sequence differ little between features, and the gradient of
    # a query is made of those differences.
    sums = phi_k.to(weights.dtype).mT @ (v * weights[..., None])
    return _ratio(_query_features(q, features, feature_map).to(sums.dtype) @ sums).to(dtype)


def scan(inputs: Scan) -> tuple[Tensor, RunningSums]:
    if is_traced():  # which must not depend on the length
        out, state = _scan_segment(inputs)
        return out.to(inputs.v.dtype), state
    outputs, state = [], inputs.state
    for number, (q, k, v) in enumerate(
        zip(*(x.split(_SEGMENT, 2) for x in inputs[:3]), strict=True)
    ):
        tokens = slice(number * _SEGMENT, (number + 1) * _SEGMENT)
        mask = None if inputs.mask is None else inputs.mask[:, tokens]
        out, state = _scan_segment(inputs._replace(q=q, k=k, v=v, mask=mask, state=state))
        outputs.append(out.to(v.dtype).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2), state


def _scan_segment(inputs: Scan) -> tuple[Tensor, RunningSums]:
    q, k, v, features, feature_map, mask, state = inputs
    length = q.shape[2]
    # A chunk's own weights cost time in proportion to its size, the sums between chunks inversely.
    chunk = 128 if features.numel() >= 128 * 128 else 64
    if is_traced():  # a trace takes a size of 0 or 1 for a constant
        tail = (length // chunk + 2) * chunk - length
    else:
        chunk = 1 if length == 1 else chunk
        tail = -length % chunk
    if is_traced() or tail:
        real = q.new_ones(q.shape[0], length, dtype=torch.bool) if mask is None else mask
        mask, (q, k, v) = F.pad(real, (0, tail)), (F.pad(x, (0, 0, 0, tail)) for x in (q, k, v))
    # In 16 bits, a mean that the values share would drown the gradients of queries and keys.
    q, k, v = _prepare(q, k, v.to(torch.promote_types(v.dtype, torch.float32)), mask)
    phi_q = _query_features(q, features, feature_map)
    phi_k, log_scale = key_features(k, features, feature_map, mask)
    phi_q, phi_k, v, log_scale = (  # [batch, heads, chunks, chunk, ...]
        x.unflatten(2, ((length + tail) // chunk, chunk)) for x in (phi_q, phi_k, v, log_scale)
    )
    borders = _running_maximum(torch.cat([state.log_scale[..., None], log_scale.amax(3)], 2))
    peak = _running_maximum(log_scale).maximum(borders[..., :-1, None])

    own = (phi_q @ phi_k.mT * _decay(log_scale, peak)) @ v

    chunk_sums = phi_k.mT @ (v * (log_scale - peak[..., -1:]).exp()[..., None])
    addends = torch.cat([state.sums[:, :, None], chunk_sums], 2)
    decay = _decay(borders, borders)
    before = (decay[:, :, :-1] @ addends.flatten(3)).unflatten(3, addends.shape[3:])
    after = (decay[:, :, -1:] @ addends.flatten(3)).view_as(state.sums)
    earlier = phi_q @ before.to(v.dtype) * (borders[..., :-1, None] - peak).exp()[..., None]

    return _ratio(own + earlier).flatten(2, 3)[:, :, :length], RunningSums(after, borders[..., -1])


def _prepare(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Give the values a column of ones, whose sum is the denominator. fp16 lacks the range."""
    dtype = torch.float32 if v.dtype == torch.float16 else v.dtype
    q, k, v = (zero_padding(x.to(dtype), mask, 2) for x in (q, k, F.pad(v, (0, 1), value=1.0)))
    return q, k, v


def _project(x: Tensor, features: Tensor) -> Tensor:
    return x.contiguous() @ (features * x.shape[-1] ** -0.25).to(x.dtype).T


def _query_features(q: Tensor, features: Tensor, feature_map: str) -> Tensor:
    """Up to a factor for each query, which cancels."""
    projected = _project(q, features)
    if feature_map == "relu":
        return projected.relu_() + RELU_FLOOR
    return projected.softmax(-1)


def key_features(
    k: Tensor, features: Tensor, feature_map: str, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return phi(k) / exp(log_scale), and the log-scale: a constant to autograd."""
    wide = torch.promote_types(k.dtype, torch.float32)
    projected = _project(k, features)
    if feature_map == "relu":
        phi, log_scale = projected.relu_() + RELU_FLOOR, k.new_zeros(k.shape[:3], dtype=wide)
    else:
        half_norm = k.to(wide).square().sum(-1, keepdim=True) * (0.5 * k.shape[-1] ** -0.5)
        largest = projected.detach().amax(-1, keepdim=True)
        log_scale = (largest - half_norm.detach())[..., 0]
        # `largest` in value; the gradient of the norm comes in through it.
        shift = largest + (half_norm - half_norm.detach()).to(k.dtype)
        phi = (projected + -shift).exp_()
    return phi, log_scale if mask is None else log_scale.masked_fill(~mask[:, None], NO_KEY)


def _running_maximum(x: Tensor) -> Tensor:
    if not is_traced():
        return x.cummax(-1).values
    places = torch.arange(x.shape[-1], device=x.device)  # ONNX has no `cummax`
    return torch.where(places <= places[:, None], x[..., None, :], NO_KEY).amax(-1)


def _decay(source: Tensor, target: Tensor) -> Tensor:
    """[..., i, j] = exp(source_j - target_i) for j <= i, and 0 for later j."""
    return (source[..., None, :] - target[..., :, None]).clamp(-80, 0).exp_().tril()


def _ratio(sums: Tensor) -> Tensor:
    wide = sums.to(torch.promote_types(sums.dtype, torch.float32))
    numerator, denominator = wide.split([sums.shape[-1] - 1, 1], -1)
    return numerator / (denominator + (denominator < 1e-30))
