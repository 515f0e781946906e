"""Visit the states of a chain in reverse, while holding only a fixed number of them.

This is binomial checkpointing (Griewank 1992): with s snapshots, and no step taken more than r
times, a chain of C(s + r, s) states can be reversed.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from math import comb
from typing import Generic, TypeVar

State = TypeVar("State")


class Snapshots(Generic[State]):
    """Holds the first state and at most `capacity` later ones."""

    def __init__(self, first: State, capacity: int) -> None:
        self._held, self.capacity = [(0, first)], capacity

    @property
    def newest(self) -> tuple[int, State]:
        return self._held[-1]

    def append(self, state: State, expected: int) -> None:
        """Record a state during the caller's forward pass. The newest state does not count as a
        snapshot.

        Up to `expected` states, the snapshots are the optimal ones for a chain of that length.
        Beyond that, the snapshot is dropped whose loss would cost the least recomputation.
        """
        newest = self._held[-1][0]
        if 0 < newest < expected - 1 and newest not in _plan(expected, self.capacity):
            self._held.pop()
        self._held.append((newest + 1, state))
        while len(self._held) > self.capacity + 2:
            del self._held[_least_needed([position for position, _ in self._held])]

    def widen_for_one_repeat(self) -> None:
        """Raise the capacity until no step has to be taken more than once again."""
        gaps = pairwise(position for position, _ in self._held)
        needs = (number + end - start - 2 for number, (start, end) in enumerate(gaps))
        self.capacity = max(self.capacity, max(needs, default=0))

    def forget(self, is_stale: Callable[[State], bool]) -> None:
        self._held[1:] = [pair for pair in self._held[1:] if not is_stale(pair[1])]

    def forget_after(self, index: int) -> int:
        """Returns the position of the latest state that is left."""
        while self._held[-1][0] > index:
            self._held.pop()
        return self._held[-1][0]

    def seek(self, index: int, step: Callable[[int, State], State]) -> State:
        """State `index`, where `step(i, state i)` is state i + 1. Forgets all later states."""
        self.forget_after(index)
        position, state = self._held[-1]
        while position < index:
            free = self.capacity + 1 - len(self._held)
            stop = position + _steps_to_next_snapshot(index + 1 - position, free)
            for number in range(position, stop):
                state = step(number, state)
            position = stop
            if free:
                self._held.append((position, state))
        return state


def fewest_for_one_repeat(n_states: int) -> int:
    """The fewest snapshots, counting the first state, with which no step is recomputed twice."""
    snapshots = 1
    while comb(snapshots + 2, 2) < n_states:
        snapshots += 1
    return snapshots


def extra_passes(n_states: int, snapshots: int) -> float:
    """How often a step is recomputed, on average, to reach all states in reverse."""
    return max(0, _steps_to_reverse(n_states, snapshots) + 1 - n_states) / n_states


def _repeats(n_states: int, snapshots: int) -> int:
    repeats = 1
    while comb(snapshots + repeats, repeats) < n_states:
        repeats += 1
    return repeats


def _steps_to_next_snapshot(n_states: int, free: int) -> int:
    if not free:
        return n_states - 1
    snapshots = free + 1  # with the one that we start from
    repeats = _repeats(n_states, snapshots)
    # States after the next snapshot have one snapshot fewer. Those before it were computed once.
    beyond = comb(free + repeats, repeats)
    return max(1, n_states - beyond, comb(snapshots + repeats - 2, snapshots))


@lru_cache(maxsize=64)
def _plan(n_states: int, capacity: int) -> frozenset[int]:
    """The positions at which the forward pass should keep snapshots."""
    positions = [0]
    while positions[-1] < n_states - 1:
        free = capacity + 1 - len(positions)
        positions.append(positions[-1] + _steps_to_next_snapshot(n_states - positions[-1], free))
    return frozenset(positions)


@lru_cache(maxsize=4096)
def _steps_to_reverse(n_states: int, snapshots: int) -> int:
    repeats = _repeats(n_states, snapshots)
    return max(0, repeats * n_states - comb(snapshots + repeats, snapshots + 1))


def _least_needed(positions: list[int]) -> int:
    """The number of the snapshot to give up, which is neither the first nor the last."""
    gaps = [end - start for start, end in pairwise(positions)]
    room = len(gaps) - 1  # for the first gap; each later one has a snapshot fewer
    # Dropping a snapshot frees one for each gap after it.
    gains = (
        _steps_to_reverse(gap, room - j) - _steps_to_reverse(gap, room - j + 1)
        for j, gap in enumerate(gaps[:-1])
    )
    unwon = [*accumulate(gains, initial=0)]

    def cost(k: int) -> int:
        merged = _steps_to_reverse(gaps[k - 1] + gaps[k], room - k + 1)
        apart = _steps_to_reverse(gaps[k - 1], room - k + 2) + _steps_to_reverse(
            gaps[k], room - k + 1
        )
        return unwon[k - 1] + merged - apart

    return min(range(1, len(gaps)), key=cost)
