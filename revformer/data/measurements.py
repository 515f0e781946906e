"""What the numbers of an array are: ids of symbols, the columns of a table, or a signal."""

import math

import numpy as np

_SHORTEST_SEQUENCE = 16
_SMALL_ALPHABET = 32
_LONGEST_TABLE_ROW = 64  # up to which even a smooth row is read as a table
_SAMPLE = 1 << 22  # numbers from which statistics are taken


def are_symbols(rows: np.ndarray) -> bool:
    """Whether these whole numbers are token ids, whose size says nothing.

    Measurements show themselves by columns that differ, by neighbours that are alike, or by a
    smooth histogram. The commonest value is left out, since it may be padding.
    """
    values, counts = np.unique(rows, return_counts=True)
    if rows.shape[1] < _SHORTEST_SEQUENCE or len(values) < 3:
        return False
    x = np.ma.masked_equal(rows, values[counts.argmax()])
    x = (x - x.mean()) / x.std()
    by_column = (x.mean(0) ** 2 * x.count(0) - 1).sum() / x.count()  # beyond what chance gives
    if by_column > 0.1 or np.ma.filled((x[:, 1:] * x[:, :-1]).mean(), 0) > 0.25:
        return False
    counts = np.delete(counts, counts.argmax())
    roughness = (np.diff(counts) ** 2 / (counts[1:] + counts[:-1])).mean()  # 1 if it is smooth
    return len(values) <= _SMALL_ALPHABET or roughness > 2


def count_channels(shape: list[int], rows: np.ndarray) -> int:
    """The numbers of one step in time. A table's row is a single step.

    A flat row is a signal of one channel if it is long, its columns are of one scale, and they go
    up and down with their neighbours.
    """
    if len(shape) > 1:
        return math.prod(shape[1:])
    x = _sample(rows)
    spread = x.std(0)
    low, high = np.quantile(spread, [0.1, 0.9])
    if shape[0] <= _LONGEST_TABLE_ROW or not 0 < high < 30 * low:
        return shape[0]
    x = (x - x.mean(0)) / np.where(spread > 0, spread, 1)
    likeness = max((x[:, lag:] * x[:, :-lag]).mean() for lag in range(1, 9))
    return 1 if likeness > 0.5 else shape[0]


def scaling_of(rows: np.ndarray, channels: int) -> list[list[float]]:
    """The mean of each channel, and its standard deviation, or 1 if it is constant."""
    x = _sample(rows).reshape(-1, channels)
    return [x.mean(0).tolist(), np.where(np.ptp(x, axis=0) > 0, x.std(0), 1).tolist()]


def _sample(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows[:: max(1, min(rows.size // _SAMPLE, len(rows) // 1000))], np.float64)
