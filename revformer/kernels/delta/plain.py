"""The gated delta rule in plain PyTorch, as matrix products on chunks of tokens.

In a chunk that starts from the state S, let g be the running product of the decays, and D[i, j] the
decay from token j to token i. Each token adds k u' to the state, where

    U = (I + A)^-1 diag(b) (V - diag(g) K S),   A = the strictly lower part of diag(b) (K K' * D)
    O = diag(g) Q S + (Q K' * D) U
    S <- g[last] S + (diag(D[last]) K)' U

The last line is a map S -> factor S + addend. Such maps compose, so no loop runs over the chunks.
Under autocast, only that composition and the inverse stay in fp32.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from revformer.kernels.delta.spec import Rule, unit
from revformer.torch_private import is_traced

_CHUNK = 32
_TRACED_DOUBLINGS = 16  # a traced model takes up to _CHUNK << 16 tokens


def delta_rule(inputs: Rule) -> tuple[Tensor, Tensor]:
    dtype, length = inputs.v.dtype, inputs.v.shape[2]
    if is_traced():  # a trace takes a size of 0 or 1 for a constant
        chunk, tail = _CHUNK, (length // _CHUNK + 2) * _CHUNK - length
    else:
        chunk = 1 if length == 1 else _CHUNK
        tail = -length % chunk

    def chunks(x: Tensor) -> Tensor:  # [batch, heads, chunks, chunk, ...]
        wide = x.to(torch.promote_types(dtype, torch.float32))
        return F.pad(wide, (0, 0, 0, tail)).unflatten(2, ((length + tail) // chunk, chunk))

    q, k, v = unit(chunks(inputs.q)), unit(chunks(inputs.k)), chunks(inputs.v)
    log_decay, rate = chunks(inputs.log_decay[..., None]), chunks(inputs.rate[..., None])
    state = (
        k.new_zeros(*k.shape[:2], k.shape[4], v.shape[4]) if inputs.state is None else inputs.state
    )

    places = torch.arange(chunk, device=v.device)
    is_earlier = places < places[:, None]
    # Summed from each j on: a difference of running sums would lose small decays.
    decay = torch.where(is_earlier, log_decay, 0).cumsum(-2).exp() * (places <= places[:, None])
    g = log_decay.cumsum(-2).exp()
    in_full = partial(torch.autocast, v.device.type, enabled=False)
    overlaps = rate * (k @ k.mT) * decay
    with in_full():
        solve = _inverse(overlaps, places) * rate.mT
    fresh, reading = solve @ v, solve @ (g * k)
    writing, kept = (k * decay[..., -1:, :].mT).mT, g[..., -1:, :]

    before = state.to(v.dtype)[:, :, None]
    if is_traced() or length > chunk:
        factor = kept * torch.eye(k.shape[4], dtype=k.dtype, device=k.device) - writing @ reading
        addend = (writing @ fresh).to(v.dtype)
        with in_full():
            before = (_by_doubling if is_traced() else _by_pairs)(before, factor, addend)
    written = fresh - reading @ before
    out = (g * q) @ before + (q @ k.mT * decay) @ written
    state = kept[:, :, -1] * before[:, :, -1] + writing[:, :, -1] @ written[:, :, -1]
    return out.flatten(2, 3)[:, :, :length].to(dtype), state


def _inverse(a: Tensor, places: Tensor) -> Tensor:
    """(I + the strictly lower part of a)^-1."""
    inverse = (places == places[:, None]).to(a.dtype).expand_as(a)
    if not is_traced():
        return torch.linalg.solve_triangular(a, inverse, upper=False, unitriangular=True)
    # ONNX has no solver, so diagonal blocks of doubling size are joined.
    for level in range((int(places.shape[0]) - 1).bit_length()):
        block = places // 2**level
        corner = torch.where((block[:, None] == block + 1) & (block % 2 == 0), a, 0)
        inverse = inverse - (inverse @ corner @ inverse if level else corner)
    return inverse


def _by_pairs(state: Tensor, factor: Tensor, addend: Tensor) -> Tensor:
    """The state before each chunk. Pairs of chunks are joined, and their states found first."""
    if (count := factor.shape[2]) % 2:
        factor, addend = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (factor, addend))
    (f, next_f), (a, next_a) = (x.unflatten(2, (-1, 2)).unbind(3) for x in (factor, addend))
    even = _by_pairs(state, next_f @ f, next_f @ a + next_a) if count > 2 else state
    return torch.stack([even, f @ even + a], 3).flatten(2, 3)[:, :, :count]


def _by_doubling(state: Tensor, factor: Tensor, addend: Tensor) -> Tensor:
    """The same with more work, but in steps that do not depend on the length."""
    numbers = torch.arange(factor.shape[2], device=state.device)
    for level in range(_TRACED_DOUBLINGS):
        earlier, exists = (numbers - 2**level).clamp(min=0), (numbers >= 2**level)[:, None, None]
        addend = torch.where(exists, factor @ addend.index_select(2, earlier) + addend, addend)
        factor = torch.where(exists, factor @ factor.index_select(2, earlier), factor)
    before = (factor @ state + addend).index_select(2, (numbers - 1).clamp(min=0))
    return torch.where((numbers == 0)[:, None, None], state, before)
