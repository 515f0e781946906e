"""Visit the states of a chain in reverse, while holding only a fixed number of them.

This is binomial checkpointing (Griewank 1992): with s snapshots, and no step taken more than r
times, a chain of C(s + r, s) states can be reversed.
"""

from collections.abc import Callable
from math import comb
from typing import Generic, TypeVar

State = TypeVar("State")


class Snapshots(Generic[State]):
    """Holds the first state and at most `capacity` later ones."""

    def __init__(self, first: State, capacity: int) -> None:
        self._held, self._capacity = [(0, first)], capacity

    def seek(self, index: int, step: Callable[[int, State], State]) -> State:
        """State `index`, where `step(i, state i)` is state i + 1. Forgets all later states."""
        while self._held[-1][0] > index:
            self._held.pop()
        position, state = self._held[-1]
        while position < index:
            free = self._capacity + 1 - len(self._held)
            stop = position + _steps_to_next_snapshot(index + 1 - position, free)
            for number in range(position, stop):
                state = step(number, state)
            position = stop
            if free:
                self._held.append((position, state))
        return state


def _steps_to_next_snapshot(n_states: int, free: int) -> int:
    if not free:
        return n_states - 1
    snapshots, repeats = free + 1, 1  # with the one that we start from
    while comb(snapshots + repeats, repeats) < n_states:
        repeats += 1
    # What lies beyond the next must do with one fewer; what lies before has been stepped once.
    beyond = comb(free + repeats, repeats)
    return max(1, n_states - beyond, comb(snapshots + repeats - 2, snapshots))
