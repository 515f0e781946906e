"""Which tokens make up example number n: a function of the seed and n, with no state."""

import hashlib
import struct
from dataclasses import dataclass

import numpy as np

_STEPS_IN_GROUP = 32


def mix(*numbers: int) -> int:
    """63 random bits from some integers, alike on every machine and in every release."""
    data = struct.pack(f"<{len(numbers)}Q", *(number % 2**64 for number in numbers))
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


def shuffled(index: int, size: int, seed: int) -> int:
    """Item `index` of an endless sequence of permutations of `range(size)`.

    Each is a Feistel network on the next power of four, applied until it lands in range.
    """
    epoch, item = divmod(index, size)
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(item, 1 << half)
        for turn in range(4):
            left, right = right, left ^ mix(seed, epoch, turn, right) % (1 << half)
        if (item := left << half | right) < size:
            return item


def drawn(index: int, size: int, seed: int, reshuffles: bool) -> int:
    """As `shuffled`, but unless it `reshuffles`, each epoch has the order of the first."""
    return shuffled(index if reshuffles else index % size, size, seed)


class GroupedOrder:
    """As `drawn`, but the examples of each step are of like length, so little is padding.

    The examples of 32 steps, or of at most half an epoch, are sorted by their `lengths`. They are
    cut into steps again, and those are shuffled.
    """

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int, reshuffles: bool) -> None:
        self._lengths, self._order = lengths, (len(lengths), seed, reshuffles)
        self._shape = max(1, min(_STEPS_IN_GROUP, len(lengths) // batch_size // 2)), batch_size
        self._latest = -1, np.empty(0, int)

    def __getitem__(self, index: int) -> int:
        size = self._shape[0] * self._shape[1]
        if (number := index // size) != self._latest[0]:
            own = np.array([drawn(number * size + n, *self._order) for n in range(size)])
            steps = own[np.argsort(self._lengths[own], kind="stable")].reshape(self._shape)
            keys = [mix(self._order[1], number, step) for step in range(len(steps))]
            self._latest = number, steps[np.argsort(keys)].ravel()
        return int(self._latest[1][index % size])


def overlapping_windows(lengths: np.ndarray, size: int, overlap: float) -> np.ndarray:
    """Windows of at most `size` tokens over records of these lengths, sharing `overlap` of them.

    A row has the record's number, the window's start and end, and the start and end of the part
    that it scores. Those parts cover each token once, and meet in the middle of what is shared.
    """
    shared = int(size * overlap)
    counts = np.maximum(1, -(-(lengths - shared) // (size - shared)))
    records = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(counts.sum()) - (counts.cumsum() - counts)[records]) * (size - shared)
    ends = np.minimum(starts + size, lengths[records])
    first = np.where(starts > 0, starts + shared // 2, 0)
    last = np.where(ends < lengths[records], ends - shared + shared // 2, ends)
    return np.c_[records, starts, ends, first, last]


@dataclass(frozen=True)
class TrainingWindows:
    """An endless sequence of windows of `length` tokens, whose `len` is an epoch.

    If it `reshuffles`, each epoch cuts the tokens at a new offset, and takes the windows in a new
    order. Otherwise all epochs are alike, and the last window ends with the tokens.
    """

    tokens: range
    length: int
    seed: int
    reshuffles: bool

    def __len__(self) -> int:
        size = len(self.tokens)
        return max(1, size // self.length - 1) if self.reshuffles else -(-size // self.length)

    def __getitem__(self, index: int) -> range:
        end = (drawn(index, len(self), self.seed, self.reshuffles) + 1) * self.length
        if self.reshuffles:
            spare = len(self.tokens) - len(self) * self.length
            end += mix(self.seed, index // len(self)) % (spare + 1)
        return self.tokens[:end][-self.length :]


def length_at(step: int, start: int, end: int, growth_steps: int) -> int:
    """The length doubles from `start` for as long as it divides `end`, in stages of equal numbers
    of steps. From `growth_steps` on it is `end`."""
    stages = [start << n for n in range(end.bit_length()) if end % (start << n) == 0]
    stages = [length for length in stages if length < end]
    return stages[step * len(stages) // growth_steps] if stages and step < growth_steps else end


@dataclass(frozen=True)
class ScoringWindows:
    """Windows of at most `length` tokens that score each token exactly once.

    With a `stride` below `length` they overlap, and the overlap is context only. With a `limit`,
    only that many tokens are scored, in windows spread evenly.
    """

    tokens: range
    length: int
    stride: int
    limit: int | None = None

    def __len__(self) -> int:
        return self._count(min(len(self.tokens), self.limit or len(self.tokens)))

    def __getitem__(self, index: int) -> tuple[range, range]:
        """The tokens in a window, and the ones among them to score."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = index * self._count(len(self.tokens)) // len(self) * self.stride
        length = min(self.length, (self.limit or len(self.tokens)) - index * self.stride)
        window = self.tokens[start : start + length]
        return window, window[self.length - self.stride if index else 0 :]

    def _count(self, n_tokens: int) -> int:
        return 1 + max(0, -(-(n_tokens - self.length) // self.stride))


@dataclass(frozen=True)
class RowWindows:
    """Windows of `length` tokens within rows of `row_length`, each of which a separator follows.

    A row's last window ends with the row, and scores only what no other has. With a `limit`, the
    rows are spread evenly, and hold about that many tokens.
    """

    tokens: range
    length: int
    row_length: int
    limit: int | None = None

    def __len__(self) -> int:
        wanted = max(1, (self.limit or len(self.tokens)) // self.row_length)
        return min(wanted, self._n_rows) * self._per_row

    def __getitem__(self, index: int) -> tuple[range, range]:
        number, part = divmod(range(len(self))[index], self._per_row)
        number = number * self._n_rows // (len(self) // self._per_row)
        row = self.tokens[number * (self.row_length + 1) :][: self.row_length]
        end = (part + 1) * self.length
        return row[:end][-self.length :], row[end - self.length : end]

    @property
    def _n_rows(self) -> int:
        return len(self.tokens) // (self.row_length + 1)

    @property
    def _per_row(self) -> int:
        return -(-self.row_length // self.length)


@dataclass(frozen=True)
class ContextWindows:
    """`count` windows of `length` tokens, spread evenly, of which the last `block` are scored.

    The scored tokens are the same for every `length` up to `longest`.
    """

    tokens: range
    length: int
    longest: int
    block: int
    count: int

    def __len__(self) -> int:
        return min(self.count, len(self._ends()))

    def __getitem__(self, index: int) -> tuple[range, range]:
        end = self._ends()[range(len(self))[index] * len(self._ends()) // len(self)]
        return self.tokens[end - self.length : end], self.tokens[end - self.block : end]

    def _ends(self) -> range:
        return range(self.longest, len(self.tokens) + 1, self.block)
