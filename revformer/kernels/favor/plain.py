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
    outputs, state = [], inputs.state_or_zeros()
    for number, (q, k, v) in enumerate(
        zip(*(x.split(_SEGMENT, 2) for x in inputs[:3]), strict=True)
    ):
        first = number * _SEGMENT
        mask, starts = (
            x if x is None else x[:, first : first + _SEGMENT] for x in (inputs.mask, inputs.starts)
        )
        starts = starts if starts is None else (starts - first).clamp(min=-1)
        out, state = _scan_segment(
            inputs._replace(q=q, k=k, v=v, mask=mask, state=state, starts=starts)
        )
        outputs.append(out.to(v.dtype).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2), state


def _scan_segment(inputs: Scan) -> tuple[Tensor, RunningSums]:
    """The document that goes on from the state has a start of -1."""
    q, k, v, features, feature_map, mask, _, starts = inputs
    state = inputs.state_or_zeros()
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
    # The documents of the tokens, and those of the sums at the borders between chunks.
    own_ids = border_ids = None
    if starts is not None:
        starts = torch.cat([starts, starts[:, -1:].expand(-1, tail)], 1)
        own_ids = starts[:, None].unflatten(2, (-1, chunk))
        border_ids = F.pad(own_ids[..., -1], (1, 0), value=-1)

    def if_joined(x: Tensor, borders: slice, otherwise: float) -> Tensor:
        """`x`, for the tokens that are in the document of their chunk's border."""
        if own_ids is None or border_ids is None:
            return x
        return x.where(own_ids == border_ids[..., borders, None], otherwise)

    opening, closing = slice(None, -1), slice(1, None)
    peak = _running_maximum(log_scale, own_ids)
    borders = _running_maximum(
        torch.cat([state.log_scale[..., None], peak[..., -1]], 2), border_ids
    )
    peak = peak.maximum(if_joined(borders[..., :-1, None], opening, NO_KEY))

    own = (phi_q @ phi_k.mT * _decay(log_scale, peak, own_ids)) @ v
    writing = if_joined((log_scale - peak[..., -1:]).exp(), closing, 0)
    addends = torch.cat([state.sums[:, :, None], phi_k.mT @ (v * writing[..., None])], 2)
    decay = _decay(borders, borders, border_ids)
    before = (decay[:, :, :-1] @ addends.flatten(3)).unflatten(3, addends.shape[3:])
    after = (decay[:, :, -1:] @ addends.flatten(3)).view_as(state.sums)
    reading = if_joined((borders[..., :-1, None] - peak).exp(), opening, 0)
    earlier = phi_q @ before.to(v.dtype) * reading[..., None]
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


def _running_maximum(x: Tensor, documents: Tensor | None) -> Tensor:
    if documents is None and not is_traced():  # ONNX has no `cummax`
        return x.cummax(-1).values
    places = torch.arange(x.shape[-1], device=x.device)
    seen = _within(places <= places[:, None], documents)
    return torch.where(seen, x[..., None, :], NO_KEY).amax(-1)


def _decay(source: Tensor, target: Tensor, documents: Tensor | None) -> Tensor:
    """[..., i, j] = exp(source_j - target_i) for j <= i in one document, and 0 for any other j."""
    decay = (source[..., None, :] - target[..., :, None]).clamp(-80, 0).exp_().tril()
    return _within(decay, documents)


def _within(pairs: Tensor, documents: Tensor | None) -> Tensor:
    return pairs if documents is None else pairs * (documents[..., None] == documents[..., None, :])


def _ratio(sums: Tensor) -> Tensor:
    wide = sums.to(torch.promote_types(sums.dtype, torch.float32))
    numerator, denominator = wide.split([sums.shape[-1] - 1, 1], -1)
    return numerator / (denominator + (denominator < 1e-30))
