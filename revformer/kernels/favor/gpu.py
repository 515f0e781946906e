"""The causal FAVOR+ scan in fused GPU kernels; cpu.cpp gives the equations.

All chunks run side by side. One kernel finds what each chunk adds to the running sums, a second
turns those into the sums before each chunk, and a third reads them. Features are made again
wherever they are needed, a block at a time, and never reach memory. There are no atomics.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan
from revformer.kernels.gpu_attention import (
    block_for,
    dense,
    head_and_block,
    kernel,
    locate,
    product,
    row_dots,
    shape_of,
)
from revformer.kernels.layout import token_major

_FLOOR, _NO_KEY = tl.constexpr(RELU_FLOOR), tl.constexpr(NO_KEY)
_MOST_SUMS = 1 << 26  # floats of work space, beyond which the heads take turns


def forward(inputs: Scan) -> tuple[Tensor, Tensor, RunningSums]:
    with torch.cuda.device_of(inputs.q):
        scan = _Chunks(inputs)
        out, sums = token_major(scan.v, scan.v.dtype), scan.by_columns(inputs.state.sums)
        denominators = torch.empty_like(scan.peak)
        for heads, before in scan.sums_before(sums):
            scan.read(_outputs, heads, before, out, denominators)
    log_scale = scan.borders[:, -1].view(out.shape[:2]).clone(memory_format=torch.contiguous_format)
    denominators = denominators[:, : out.shape[2]].contiguous().view(out.shape[:3])
    return out, denominators, RunningSums(sums.mT.contiguous(), log_scale)


def backward(
    inputs: Scan, out: Tensor, denominators: Tensor, grad: Tensor, grad_sums: Tensor
) -> list[Tensor]:
    with torch.cuda.device_of(inputs.q):
        scan = _Chunks(inputs)
        grad = dense(grad).to(scan.v.dtype)
        inverse = scan.padded(denominators.flatten(0, 1), 1).reciprocal()
        grad_denominators = -scan.padded(row_dots(grad, dense(out)), 0) * inverse
        given = grad, inverse, grad_denominators
        grad_q, grad_k, grad_v = (token_major(scan.v, grad.dtype) for _ in range(3))
        for heads, before in scan.sums_before(scan.by_columns(inputs.state.sums)):
            scan.read(_query_gradients, heads, before, *given, grad_q)
        del before
        grad_sums, weights = scan.by_columns(grad_sums), scan.query_weights()
        addends = scan.q, scan.shift_q, grad, weights * inverse, weights * grad_denominators
        for heads, after in scan.accumulate(grad_sums, *addends, backwards=True):
            scan.read(_key_gradients, heads, after, *given, grad_k, grad_v)
    return [grad_q, grad_k, grad_v, grad_sums.mT.contiguous()]


class _Chunks:
    """One call's tokens, with the numbers for each of them as [batch * heads, whole chunks]."""

    def __init__(self, inputs: Scan) -> None:
        q, k, v, features, feature_map, mask, state = inputs
        batch, heads, length, dim = q.shape
        dtype = torch.float32 if v.dtype == torch.float16 else v.dtype  # fp16 lacks the range
        self.q, self.k, self.v = (dense(x).to(dtype) for x in (q, k, v))
        self.directions = (features * dim**-0.25).to(dtype).contiguous()
        self.size = 64 if block_for(dim) * dtype.itemsize <= 128 else 32  # by shared memory
        self.count = triton.cdiv(length, self.size)
        self.settings = shape_of(q) | {
            "FEATURES": len(features),
            "BLOCK": min(block_for(len(features)), 128 // dtype.itemsize),
            "CHUNK": self.size,
            "RELU": feature_map == "relu",
            "num_stages": 1,
        }
        shape = (3, batch * heads, self.count * self.size)
        self.shift_q, self.shift_k, self.log_scale = q.new_empty(shape, dtype=torch.float32)
        _scales[(batch * heads * self.count,)](
            self.q, self.k, self.directions, self.shift_q, self.shift_k, self.log_scale,
            **self.settings,
        )  # fmt: skip
        if mask is not None:
            hidden = ~self.padded(mask, False)[:, None]
            self.log_scale.view(batch, heads, -1).masked_fill_(hidden, NO_KEY)
        peak = self.log_scale.unflatten(1, (-1, self.size)).cummax(2).values
        first = state.log_scale.float().reshape(-1, 1)
        self.borders = torch.cat([first, peak[..., -1]], 1).cummax(1).values
        self.peak = peak.maximum(self.borders[:, :-1, None]).flatten(1)

    def padded(self, x: Tensor, value: float) -> Tensor:
        return F.pad(x, (0, self.count * self.size - x.shape[1]), value=value)

    def by_columns(self, sums: Tensor) -> Tensor:
        """A copy as [batch, heads, dim + 1, features], whose rows are aligned."""
        return sums.mT.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def query_weights(self) -> Tensor:
        return (
            (self.borders[:, :-1, None] - self.peak.unflatten(1, (-1, self.size))).exp_().flatten(1)
        )

    def sums_before(self, sums: Tensor) -> Iterator[tuple[range, Tensor]]:
        by_chunk = self.log_scale.unflatten(1, (-1, self.size))
        weights = (by_chunk - self.borders[:, 1:, None]).exp_() * (by_chunk > NO_KEY)
        return self.accumulate(sums, self.k, self.shift_k, self.v, weights, weights)

    def accumulate(
        self, sums: Tensor, *addends: Tensor, backwards: bool = False
    ) -> Iterator[tuple[range, Tensor]]:
        """Yield some heads at a time, with their sums before each chunk. Advances `sums`."""
        size, n_heads = sums[0, 0].numel(), len(self.peak)
        step = min(n_heads, max(1, _MOST_SUMS // (size * self.count)))
        chunks = sums.new_empty(step, self.count, size)
        for first in range(0, n_heads, step):
            heads = range(first, min(first + step, n_heads))
            _chunk_sums[(len(heads) * self.count,)](
                self.directions, *addends, chunks, first, **self.settings
            )
            _prefix_sums[(len(heads) * triton.cdiv(size, 64),)](
                chunks, sums, self.borders, first, self.count, size, backwards, 32, 64, num_warps=2
            )
            yield heads, chunks

    def read(self, launch: Any, heads: range, chunks: Tensor, *tensors: Tensor) -> None:
        launch[(len(heads) * self.count,)](
            self.q, self.k, self.v, self.directions, self.shift_q, self.shift_k, self.log_scale,
            self.peak, self.borders, chunks, *tensors, heads.start, **self.settings,
        )  # fmt: skip


@kernel
def _scales(
    Q, K, W, ShiftQ, ShiftK, LogScale, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    at, inside, slots, _ = _chunk(0, length, n_heads, DIM, WIDTH, CHUNK)
    shift_q, shift_k = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    log_scale = tl.zeros((CHUNK,), tl.float32)
    if not RELU:
        q, k = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0)
        shift_q, shift_k = shift_q - float("inf"), shift_k - float("inf")
        for first in range(0, FEATURES, BLOCK):
            w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
            hidden = tl.where(real, 0.0, -float("inf"))
            shift_q = tl.maximum(shift_q, tl.max(product(q, tl.trans(w)) + hidden, 1))
            shift_k = tl.maximum(shift_k, tl.max(product(k, tl.trans(w)) + hidden, 1))
        wide = k.to(tl.float32)
        log_scale = shift_k - tl.sum(wide * wide, 1) * (0.5 * DIM**-0.5)
    tl.store(ShiftQ + slots, shift_q)
    tl.store(ShiftK + slots, shift_k)
    tl.store(LogScale + slots, tl.where(tl.max(inside.to(tl.int32), 1) > 0, log_scale, _NO_KEY))


@kernel
def _chunk_sums(
    W, X, Shift, Y, Weight, Last, Chunks, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """The sum over a chunk of `phi(x) [weight * y, last]`."""
    at, inside, slots, _ = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    x, shift, last = tl.load(X + at, inside, 0), tl.load(Shift + slots), tl.load(Last + slots)
    y = (tl.load(Y + at, inside, 0) * tl.load(Weight + slots)[:, None]).to(x.dtype)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        phi = _features(x, w, real, shift, RELU).to(x.dtype)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        tl.store(Sums, product(tl.trans(y), phi), present)
        tl.store(Totals, tl.sum(phi * last[:, None], 0)[None, :], real)


@kernel
def _prefix_sums(
    Chunks, State, Borders, first_head, count, size,
    BACKWARDS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """In place, and as a product with a triangle of decays, GROUP chunks at a time."""
    head, block = head_and_block(tl.cdiv(size, BLOCK))
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    State += (first_head + head) * size
    Borders += (first_head + head) * (count + 1)
    state, steps = tl.load(State + at, at < size, 0), tl.arange(0, GROUP)
    for first in range(0, count, GROUP):
        numbers = first + steps
        Chunk = (
            Chunks
            + (head * count + (count - 1 - numbers if BACKWARDS else numbers))[:, None] * size
        )
        inside = (numbers < count)[:, None] & (at < size)
        addends = tl.load(Chunk + at, inside, 0)
        begin, end = (
            _level(Borders, first, count, BACKWARDS),
            _level(Borders, first + GROUP, count, BACKWARDS),
        )
        before = _level(Borders, numbers, count, BACKWARDS)[:, None]
        after = _level(Borders, numbers + 1, count, BACKWARDS)
        decay = tl.exp(
            tl.where(steps[None, :] < steps[:, None], after[None, :] - before, -float("inf"))
        )
        tl.store(Chunk + at, product(decay, addends) + state * tl.exp(begin - before), inside)
        state = (
            state * tl.exp(begin - end) + tl.sum(addends * tl.exp(after - end)[:, None], 0)[None, :]
        )
    tl.store(State + at, state, at < size)


@triton.jit
def _level(Borders, steps, count, BACKWARDS: tl.constexpr):
    """The log-scale of the sums after so many steps of the scan. It rises in both directions."""
    steps = tl.minimum(steps, count)
    return -tl.load(Borders + count - steps) if BACKWARDS else tl.load(Borders + steps)


@kernel
def _outputs(
    Q, K, V, W, ShiftQ, ShiftK, LogScale, Peak, Borders, Chunks, Out, Denominators,
    first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    at, inside, slots, border = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0)
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
    out, total = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        phi_q = _features(q, w, real, shift_q, RELU).to(q.dtype)
        pairs += product(phi_q, tl.trans(_features(k, w, real, shift_k, RELU).to(q.dtype)))
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        out += product(phi_q, tl.trans(tl.load(Sums, present, 0).to(q.dtype)))
        total += tl.sum(phi_q * tl.load(Totals, real, 0), 1)
    peak = tl.load(Peak + slots)
    pairs = (pairs * _decay(tl.load(LogScale + slots), peak, CHUNK)).to(q.dtype)
    weight = tl.exp(tl.load(Borders + border) - peak)
    total = total * weight + tl.sum(pairs.to(tl.float32), 1)
    total += tl.where(total < 1e-30, 1.0, 0.0)
    out = out * weight[:, None] + product(pairs, tl.load(V + at, inside, 0))
    tl.store(Out + at, out / total[:, None], inside)
    tl.store(Denominators + slots, total)


@kernel
def _query_gradients(
    Q, K, V, W, ShiftQ, ShiftK, LogScale, Peak, Borders, Chunks, Grad, Inverse, GradTotal, GradQ,
    first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    at, inside, slots, border = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k, grad = (
        tl.load(Q + at, inside, 0),
        tl.load(K + at, inside, 0),
        tl.load(Grad + at, inside, 0),
    )
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    inverse, grad_total = tl.load(Inverse + slots)[:, None], tl.load(GradTotal + slots)[:, None]
    peak = tl.load(Peak + slots)
    weight = tl.exp(tl.load(Borders + border) - peak)[:, None]
    grad_pairs = product(grad, tl.trans(tl.load(V + at, inside, 0))) * inverse + grad_total
    grad_pairs = (grad_pairs * _decay(tl.load(LogScale + slots), peak, CHUNK)).to(q.dtype)
    grad_q = tl.zeros((CHUNK, WIDTH), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        grad_phi = product(grad, tl.load(Sums, present, 0).to(q.dtype)) * inverse
        grad_phi = (grad_phi + grad_total * tl.load(Totals, real, 0)) * weight
        grad_phi += product(grad_pairs, _features(k, w, real, shift_k, RELU).to(q.dtype))
        grad_q += product(_pull_back(grad_phi, _features(q, w, real, shift_q, RELU), RELU), w)
    tl.store(GradQ + at, grad_q, inside)


@kernel
def _key_gradients(
    Q, K, V, W, ShiftQ, ShiftK, LogScale, Peak, Borders, Chunks, Grad, Inverse, GradTotal, GradK,
    GradV, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """`Chunks` holds the gradients of the sums after each chunk. Pairs are [key, query] here."""
    at, inside, slots, border = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0)
    v, grad = tl.load(V + at, inside, 0), tl.load(Grad + at, inside, 0)
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    inverse, log_scale = tl.load(Inverse + slots)[None, :], tl.load(LogScale + slots)
    decay = tl.trans(_decay(log_scale, tl.load(Peak + slots), CHUNK))
    weight = tl.exp(log_scale - tl.load(Borders + border + 1))
    weight = tl.where(log_scale > _NO_KEY, weight, 0.0)[:, None]
    grad_pairs = product(v, tl.trans(grad)) * inverse + tl.load(GradTotal + slots)[None, :]
    grad_pairs = (grad_pairs * decay).to(q.dtype)
    pairs, through_norm = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK,), tl.float32)
    grad_k, grad_v = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK, WIDTH), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        phi_q = _features(q, w, real, shift_q, RELU).to(q.dtype)
        phi_k = _features(k, w, real, shift_k, RELU)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        grad_sums = tl.load(Sums, present, 0).to(q.dtype)
        pairs += product(phi_k, tl.trans(phi_q))
        grad_v += product(phi_k, tl.trans(grad_sums))
        grad_phi = (product(v, grad_sums) + tl.load(Totals, real, 0)) * weight
        pulled = _pull_back(grad_phi + product(grad_pairs, phi_q), phi_k, RELU)
        grad_k += product(pulled, w)
        through_norm += tl.sum(pulled, 1)
    if not RELU:
        grad_k -= k * (through_norm * DIM**-0.5)[:, None]
    tl.store(GradK + at, grad_k, inside)
    tl.store(GradV + at, grad_v * weight + product(pairs * decay * inverse, grad), inside)


@triton.jit
def _chunk(
    first_head, length, n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """Where this program's chunk is: among the rows, the tokens' numbers and the borders."""
    count = tl.cdiv(length, CHUNK)
    head, chunk = head_and_block(count)
    head += first_head
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    at, inside = locate(head, tokens, tokens < length, length, n_heads, DIM, WIDTH)
    return at, inside, head * count * CHUNK + tokens, head * (count + 1) + chunk


@triton.jit
def _directions(
    W, first, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, BLOCK: tl.constexpr
):
    """A block of the random directions, and a row that says which of them exist."""
    numbers, columns = first + tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    present = (numbers[:, None] < FEATURES) & (columns < DIM)
    return tl.load(W + numbers[:, None] * DIM + columns, present, 0), numbers[None, :] < FEATURES


@triton.jit
def _sums(
    Chunks, first, real, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A block of this chunk's sums: [WIDTH, BLOCK] of numerators, their mask, and denominators."""
    Row = Chunks + tl.program_id(0).to(tl.int64) * (DIM + 1) * FEATURES
    Row = Row + first + tl.arange(0, BLOCK)[None, :]
    rows = tl.arange(0, WIDTH)[:, None]
    return Row + rows * FEATURES, real & (rows < DIM), Row + DIM * FEATURES


@triton.jit
def _features(x, w, real, shift, RELU: tl.constexpr):
    projected = product(x, tl.trans(w))
    if RELU:
        phi = tl.where(projected < 0, 0.0, projected) + _FLOOR  # tl.maximum would swallow NaN
    else:
        phi = tl.exp(projected - shift[:, None])
    return tl.where(real, phi, 0.0)


@triton.jit
def _pull_back(grad_phi, phi, RELU: tl.constexpr):
    return tl.where(phi > _FLOOR, grad_phi, 0.0) if RELU else grad_phi * phi


@triton.jit
def _decay(log_scale, peak, CHUNK: tl.constexpr):
    """[query, key], and zero for later keys and for padding."""
    places = tl.arange(0, CHUNK)
    seen = (places[None, :] <= places[:, None]) & (log_scale[None, :] > _NO_KEY)
    return tl.exp(tl.where(seen, log_scale[None, :] - peak[:, None], -float("inf")))
