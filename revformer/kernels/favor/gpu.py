"""The causal FAVOR+ scan in fused GPU kernels; cpu.cpp gives the equations.

All chunks run side by side. One kernel finds what each chunk adds to the running sums, a second
turns those into the sums before each chunk, and a third reads them. Features are made again
wherever they are needed, a block at a time, and never reach memory. There are no atomics.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from revformer.kernels.favor.spec import NO_KEY, RELU_FLOOR, RunningSums, Scan, sums_shape
from revformer.kernels.gpu_attention import (
    COMPILING,
    block_for,
    dense,
    document_of,
    head_and_block,
    kernel,
    locate,
    product,
    shape_of,
)
from revformer.kernels.layout import as_dtype, token_major

_FLOOR, _NO_KEY = tl.constexpr(RELU_FLOOR), tl.constexpr(NO_KEY)
_MOST_SUMS = 1 << 26  # floats of work space, beyond which the heads take turns


def forward(inputs: Scan) -> tuple[Tensor, Tensor, RunningSums]:
    with torch.cuda.device_of(inputs.q):
        scan = _Chunks(inputs)
        out, denominators = token_major(scan.v, inputs.v.dtype), scan.floats(*scan.v.shape[:3])
        sums = scan.floats(*scan.sums_shape)
        for heads, before in scan.sums_before(sums):
            scan.read(_outputs, heads, before, None, out, denominators)
    return out, denominators, RunningSums(sums, scan.final_level)


def backward(inputs: Scan, _: Any, grad: Tensor, grad_sums: Tensor | None) -> list[Tensor]:
    """The outputs are read anew from the sums that the gradients of the queries need anyway."""
    with torch.cuda.device_of(inputs.q):
        scan = _Chunks(inputs)
        grad, to_state = as_dtype(dense(grad), scan.v.dtype), scan.floats(*scan.sums_shape)
        given = grad, *scan.floats(2, *scan.reading.shape)  # see `_outputs`
        grad_q, grad_k, grad_v = (token_major(scan.v, inputs.v.dtype) for _ in range(3))
        for heads, before in scan.sums_before(None):
            scan.read(_outputs, heads, before, *given)
            scan.read(_query_gradients, heads, before, *given, grad_q)
        del before
        addends = scan.q, scan.shift_q, scan.reading, *given
        for heads, after in scan.accumulate(grad_sums, to_state, addends, backwards=True):
            scan.read(_key_gradients, heads, after, *given, scan.writing, grad_k)
            scan.read(_value_gradients, heads, after, *given, scan.writing, grad_v)
    return [grad_q, grad_k, grad_v, to_state]


class _Chunks:
    """One call's tokens, with the numbers for each of them as [batch * heads, whole chunks]."""

    def __init__(self, inputs: Scan) -> None:
        q, k, v, features, feature_map, mask, self._state, self._starts = inputs
        batch, heads, length, dim = q.shape
        dtype = torch.float32 if v.dtype == torch.float16 else v.dtype  # fp16 lacks the range
        self.q, self.k, self.v = (as_dtype(dense(x), dtype) for x in (q, k, v))
        self.sums_shape = sums_shape(v, features)
        self._directions = torch.mul(features, dim**-0.25, out=self.q.new_empty(features.shape))
        size = min(64, 8192 // (block_for(dim) * dtype.itemsize))  # by shared memory
        self._count = triton.cdiv(length, size)
        self._settings = shape_of(q) | {
            "FEATURES": len(features),
            "BLOCK": min(block_for(len(features)), 64 // dtype.itemsize),
            "CHUNK": size,
            "RELU": feature_map == "relu",
            **COMPILING,
        }
        # A token's features are divided by exp(shift), and the sums that it reads by exp(peak).
        # `reading` and `writing` convert between that and the sums at its chunk's two borders.
        numbers = self.floats(6, batch * heads, self._count * size)
        self.shift_q, self.shift_k, self._log_scale, self._peak, self.reading, self.writing = (
            numbers
        )
        self._levels = self.floats(batch * heads, self._count + 1)  # of the sums at the borders
        self.final_level = self.floats(batch, heads)
        _scales[(batch * heads * self._count,)](
            self.q, self.k, self._directions, mask if mask is None else mask.contiguous(),
            self._starts, self.shift_q, self.shift_k, self._log_scale, self._peak, **self._settings,
        )  # fmt: skip
        _levels[(batch * heads,)](
            _contiguous(self._state and self._state.log_scale), self._starts, self._log_scale,
            self._peak, self.reading, self.writing, self._levels, self.final_level,
            length, heads, size, GROUP=32,
        )  # fmt: skip

    def floats(self, *shape: int) -> Tensor:
        return self.q.new_empty(shape, dtype=torch.float32)

    def sums_before(self, final: Tensor | None) -> Iterator[tuple[range, Tensor]]:
        addends = self.k, self.shift_k, self.writing, self.v, None, None
        return self.accumulate(self._state and self._state.sums, final, addends, backwards=False)

    def accumulate(
        self, initial: Tensor | None, final: Tensor | None, addends: tuple, backwards: bool
    ) -> Iterator[tuple[range, Tensor]]:
        """Yield some heads at a time, with their sums before each chunk."""
        (batch, heads, features, columns), length = self.sums_shape, self.q.shape[2]
        size, ends = features * columns, (_contiguous(initial), final)
        step = min(batch * heads, max(1, _MOST_SUMS // (size * self._count)))
        chunks = self.floats(step, self._count, size)
        for first in range(0, batch * heads, step):
            some = range(first, min(first + step, batch * heads))
            _chunk_sums[(len(some) * self._count,)](
                self._directions, *addends, chunks, first, **self._settings
            )
            _prefix_sums[(len(some) * triton.cdiv(size, 64),)](
                chunks, *ends, self._levels, self._starts, first, length, heads, features, columns,
                self._settings["CHUNK"], backwards, GROUP=32, BLOCK=64,
            )  # fmt: skip
            yield some, chunks

    def read(self, launch: Any, heads: range, chunks: Tensor, *tensors: Tensor | None) -> None:
        launch[(len(heads) * self._count,)](
            self.q, self.k, self.v, self._directions, self._starts, self.shift_q, self.shift_k,
            self._log_scale, self._peak, self.reading, chunks, *tensors, heads.start,
            **self._settings,
        )  # fmt: skip


def _contiguous(x: Any) -> Tensor | None:
    return x if x is None else as_dtype(x, torch.float32).contiguous()


@kernel
def _scales(
    Q, K, W, Mask, Starts, ShiftQ, ShiftK, LogScale, Peak, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """The peaks are those within each chunk, until `_levels` has run."""
    batch, tokens, at, inside, slots = _chunk(0, length, n_heads, DIM, WIDTH, CHUNK)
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
    is_key = tokens < length
    if Mask is not None:
        is_key &= tl.load(Mask + batch * length + tokens, is_key, 0) != 0
    log_scale = tl.where(is_key, log_scale, _NO_KEY)
    seen = _is_seen(Starts, batch, tokens, length)
    tl.store(ShiftQ + slots, shift_q)
    tl.store(ShiftK + slots, shift_k)
    tl.store(LogScale + slots, log_scale)
    tl.store(Peak + slots, tl.max(tl.where(seen, log_scale[None, :], _NO_KEY), 1))


@kernel
def _levels(
    Initial, Starts, LogScale, Peak, Reading, Writing, Levels, Final,
    length, n_heads, CHUNK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Carry the largest log-scale of each document from chunk to chunk, GROUP chunks at a time."""
    head, count, steps = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, GROUP)
    batch, level = head // n_heads, tl.full((), _NO_KEY, tl.float32)
    if Initial is not None:
        level = tl.load(Initial + head)
    tl.store(Levels + head * (count + 1), level)
    for first in range(0, count, GROUP):
        chunks = first + steps
        tokens = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        slots, inside = head * count * CHUNK + tokens, (chunks < count)[:, None]
        peak, log_scale = (
            tl.load(Peak + slots, inside, _NO_KEY),
            tl.load(LogScale + slots, inside, 0),
        )
        last = tl.max(tl.where(tokens % CHUNK == CHUNK - 1, peak, _NO_KEY), 1)
        # The documents of the sums at the first border here, and before and after each chunk.
        carried = document_of(Starts, batch, first * CHUNK - 1 + 0 * steps, length)
        opening = document_of(Starts, batch, chunks * CHUNK - 1, length)
        closing = document_of(Starts, batch, chunks * CHUNK + CHUNK - 1, length)
        reaches = (steps[None, :] < steps[:, None]) & (closing[None, :] == opening[:, None])
        before = tl.max(tl.where(reaches, last[None, :], _NO_KEY), 1)
        before = tl.maximum(before, tl.where(opening == carried, level, _NO_KEY))
        after = tl.maximum(last, tl.where(closing == opening, before, _NO_KEY))
        level = tl.max(tl.where(steps == GROUP - 1, after, _NO_KEY))

        documents = document_of(Starts, batch, tokens, length)
        reads = documents == opening[:, None]
        writes = (documents == closing[:, None]) & (log_scale > _NO_KEY)
        peak = tl.maximum(peak, tl.where(reads, before[:, None], _NO_KEY))
        tl.store(Peak + slots, peak, inside)
        tl.store(Reading + slots, _exp_if(reads, before[:, None] - peak), inside)
        tl.store(Writing + slots, _exp_if(writes, log_scale - after[:, None]), inside)
        tl.store(Levels + head * (count + 1) + chunks + 1, after, chunks < count)
    tl.store(Final + head, level)


@kernel
def _chunk_sums(
    W, X, Shift, Weight, Y, Factor, Last, Chunks, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """The sum over a chunk of `weight phi(x) [factor * y, last]`, by default with ones for both."""
    _, _, at, inside, slots = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    x, shift = tl.load(X + at, inside, 0), tl.load(Shift + slots)
    factor, last = tl.load(Weight + slots), tl.load(Weight + slots)
    if Factor is not None:
        factor, last = factor * tl.load(Factor + slots), last * tl.load(Last + slots)
    y = (tl.load(Y + at, inside, 0) * factor[:, None]).to(x.dtype)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        phi = _features(x, w, real, shift, RELU).to(x.dtype)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        tl.store(Sums, product(tl.trans(y), phi), present)
        tl.store(Totals, tl.sum(phi * last[:, None], 0)[None, :], real)


@kernel
def _prefix_sums(
    Chunks, Initial, Final, Levels, Starts, first_head, length, n_heads,
    FEATURES: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr, BACKWARDS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """In place, and as a product with a triangle of decays, GROUP chunks at a time."""
    count, size, steps = tl.cdiv(length, CHUNK), FEATURES * COLUMNS, tl.arange(0, GROUP)
    own, block = head_and_block(tl.cdiv(size, BLOCK))
    head, at = first_head + own, block * BLOCK + tl.arange(0, BLOCK)[None, :]
    Levels, batch = Levels + head * (count + 1), head // n_heads
    in_state = head * size + at % FEATURES * COLUMNS + at // FEATURES  # a chunk's are transposed
    state = tl.zeros((1, BLOCK), tl.float32)
    if Initial is not None:
        state = tl.load(Initial + in_state, at < size, 0)
    for first in range(0, count, GROUP):
        numbers, here = first + steps, first + tl.zeros((1, 1), tl.int32)
        chunks = count - 1 - numbers if BACKWARDS else numbers
        Chunk = Chunks + (own * count + chunks)[:, None] * size + at
        inside = (numbers < count)[:, None] & (at < size)
        addends = tl.load(Chunk, inside, 0)
        begin = _border(Levels, Starts, batch, here, length, CHUNK, BACKWARDS)
        end = _border(Levels, Starts, batch, here + GROUP, length, CHUNK, BACKWARDS)
        before = _border(Levels, Starts, batch, numbers[:, None], length, CHUNK, BACKWARDS)
        after = _border(Levels, Starts, batch, numbers[None, :] + 1, length, CHUNK, BACKWARDS)
        decay = _between(after, before, steps[None, :] < steps[:, None])
        tl.store(Chunk, product(decay, addends) + state * _between(begin, before, True), inside)
        added = tl.sum(addends * tl.trans(_between(after, end, True)), 0)[None, :]
        state = state * _between(begin, end, True) + added
    if Final is not None:
        tl.store(Final + in_state, state, at < size)


@triton.jit
def _border(Levels, Starts, batch, steps, length, CHUNK: tl.constexpr, BACKWARDS: tl.constexpr):
    """The log-scale and the document of the sums after so many steps of the scan. Within a
    document, that scale rises in both directions."""
    count = tl.cdiv(length, CHUNK)
    border = tl.maximum(count - steps, 0) if BACKWARDS else tl.minimum(steps, count)
    level = tl.load(Levels + border)
    return -level if BACKWARDS else level, document_of(Starts, batch, border * CHUNK - 1, length)


@triton.jit
def _between(source, target, is_earlier):
    """The factor that takes sums from one border to another."""
    return _exp_if((source[1] == target[1]) & is_earlier, source[0] - target[0])


@kernel
def _outputs(
    Q, K, V, W, Starts, ShiftQ, ShiftK, LogScale, Peak, Reading, Chunks, Grad, Out, Total,
    first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """The outputs and their denominators. Given the outputs' gradient, two numbers for each token
    instead: the inverse of the denominator, and the denominator's gradient."""
    batch, tokens, at, inside, slots = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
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
    pairs = (pairs * _decay(LogScale + slots, Peak + slots, Starts, batch, tokens, length)).to(
        q.dtype
    )
    reading = tl.load(Reading + slots)
    total = total * reading + tl.sum(pairs.to(tl.float32), 1)
    total += tl.where(total < 1e-30, 1.0, 0.0)
    out = (out * reading[:, None] + product(pairs, tl.load(V + at, inside, 0))) / total[:, None]
    if Grad is None:
        tl.store(Out + at, out, inside)
        head = first_head + head_and_block(tl.cdiv(length, CHUNK))[0]
        tl.store(Total + head * length + tokens, total, tokens < length)
    else:
        tl.store(Out + slots, 1 / total)
        tl.store(Total + slots, -tl.sum(out * tl.load(Grad + at, inside, 0), 1) / total)


@kernel
def _query_gradients(
    Q, K, V, W, Starts, ShiftQ, ShiftK, LogScale, Peak, Reading, Chunks, Grad, Inverse, GradTotal,
    GradQ, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    batch, tokens, at, inside, slots = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0)
    grad, reading = tl.load(Grad + at, inside, 0), tl.load(Reading + slots)[:, None]
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    inverse, grad_total = tl.load(Inverse + slots)[:, None], tl.load(GradTotal + slots)[:, None]
    grad_pairs = product(grad, tl.trans(tl.load(V + at, inside, 0))) * inverse + grad_total
    decay = _decay(LogScale + slots, Peak + slots, Starts, batch, tokens, length)
    grad_pairs, grad_q = (grad_pairs * decay).to(q.dtype), tl.zeros((CHUNK, WIDTH), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        grad_phi = product(grad, tl.load(Sums, present, 0).to(q.dtype)) * inverse
        grad_phi = (grad_phi + grad_total * tl.load(Totals, real, 0)) * reading
        grad_phi += product(grad_pairs, _features(k, w, real, shift_k, RELU).to(q.dtype))
        grad_q += product(_pull_back(grad_phi, _features(q, w, real, shift_q, RELU), RELU), w)
    tl.store(GradQ + at, grad_q, inside)


@kernel
def _key_gradients(
    Q, K, V, W, Starts, ShiftQ, ShiftK, LogScale, Peak, Reading, Chunks, Grad, Inverse, GradTotal,
    Writing, GradK, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """`Chunks` holds the gradients of the sums after each chunk. Pairs are [key, query] here."""
    batch, tokens, at, inside, slots = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k, v = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0), tl.load(V + at, inside, 0)
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    inverse, writing = tl.load(Inverse + slots)[None, :], tl.load(Writing + slots)[:, None]
    decay = tl.trans(_decay(LogScale + slots, Peak + slots, Starts, batch, tokens, length))
    grad_pairs = product(v, tl.trans(tl.load(Grad + at, inside, 0))) * inverse
    grad_pairs = ((grad_pairs + tl.load(GradTotal + slots)[None, :]) * decay).to(q.dtype)
    grad_k, through_norm = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        Sums, present, Totals = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        grad_phi = product(v, tl.load(Sums, present, 0).to(q.dtype)) + tl.load(Totals, real, 0)
        grad_phi = grad_phi * writing + product(
            grad_pairs, _features(q, w, real, shift_q, RELU).to(q.dtype)
        )
        pulled = _pull_back(grad_phi, _features(k, w, real, shift_k, RELU), RELU)
        grad_k += product(pulled, w)
        through_norm += tl.sum(pulled, 1)
    if not RELU:
        grad_k -= k * (through_norm * DIM**-0.5)[:, None]
    tl.store(GradK + at, grad_k, inside)


@kernel
def _value_gradients(
    Q, K, V, W, Starts, ShiftQ, ShiftK, LogScale, Peak, Reading, Chunks, Grad, Inverse, GradTotal,
    Writing, GradV, first_head, length,
    n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
):  # fmt: skip
    """Apart from `_key_gradients`, since together they would not fit the registers."""
    batch, tokens, at, inside, slots = _chunk(first_head, length, n_heads, DIM, WIDTH, CHUNK)
    q, k = tl.load(Q + at, inside, 0), tl.load(K + at, inside, 0)
    shift_q, shift_k = tl.load(ShiftQ + slots), tl.load(ShiftK + slots)
    pairs, grad_v = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, WIDTH), tl.float32)
    for first in range(0, FEATURES, BLOCK):
        w, real = _directions(W, first, DIM, WIDTH, FEATURES, BLOCK)
        phi_k = _features(k, w, real, shift_k, RELU).to(q.dtype)
        pairs += product(phi_k, tl.trans(_features(q, w, real, shift_q, RELU).to(q.dtype)))
        Sums, present, _ = _sums(Chunks, first, real, DIM, WIDTH, FEATURES, BLOCK)
        grad_v += product(phi_k, tl.trans(tl.load(Sums, present, 0).to(q.dtype)))
    decay = tl.trans(_decay(LogScale + slots, Peak + slots, Starts, batch, tokens, length))
    own = product(pairs * decay * tl.load(Inverse + slots)[None, :], tl.load(Grad + at, inside, 0))
    tl.store(GradV + at, grad_v * tl.load(Writing + slots)[:, None] + own, inside)


@triton.jit
def _chunk(
    first_head, length, n_heads, DIM: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """This program's sequence and tokens, their rows' offsets and mask, and their own offsets."""
    count = tl.cdiv(length, CHUNK)
    head, chunk = head_and_block(count)
    head += first_head
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    at, inside = locate(head, tokens, tokens < length, length, n_heads, DIM, WIDTH)
    return head // n_heads, tokens, at, inside, head * count * CHUNK + tokens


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
def _decay(LogScale, Peak, Starts, batch, tokens, length):
    """[query, key], and zero for the keys that a query does not see."""
    log_scale = tl.load(LogScale)[None, :]
    seen = _is_seen(Starts, batch, tokens, length) & (log_scale > _NO_KEY)
    return _exp_if(seen, log_scale - tl.load(Peak)[:, None])


@triton.jit
def _is_seen(Starts, batch, tokens, length):
    documents = document_of(Starts, batch, tokens, length)
    return (tokens[None, :] <= tokens[:, None]) & (documents[None, :] == documents[:, None])


@triton.jit
def _exp_if(condition, x):
    return tl.exp(tl.where(condition, x, -float("inf")))
