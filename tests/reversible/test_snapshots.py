from collections import Counter
from functools import cache
from math import comb

import pytest

from revformer.reversible.snapshots import Snapshots


@pytest.mark.parametrize("capacity", [0, 1, 3, 16])
@pytest.mark.parametrize("n_states", [1, 2, 17, 18, 153, 154])
def test_snapshots_reverse_a_chain_within_the_binomial_bound(n_states, capacity):
    snapshots, taken = Snapshots(0, capacity), Counter()

    def step(index, state):
        assert index == state
        assert len(snapshots._held) <= 1 + capacity
        taken[index] += 1
        return state + 1

    for index in reversed(range(n_states)):
        assert snapshots.seek(index, step) == index
    most = max(taken.values(), default=0)
    assert most == 0 or comb(capacity + most, most - 1) < n_states


def steps_after_a_first_pass(n_states, capacity, expected):
    snapshots, taken = Snapshots(0, capacity), []
    for state in range(1, n_states):
        snapshots.append(state, expected)
        assert len(snapshots._held) <= 2 + capacity
    for index in reversed(range(n_states)):
        assert snapshots.seek(index, lambda i, state: taken.append(i) or state + 1) == index
    return len(taken)


@cache
def fewest_steps(n_states, snapshots):
    """By trying every place for the next snapshot."""
    if snapshots == 1 or n_states == 1:
        return comb(n_states, 2)
    return min(
        gap + fewest_steps(n_states - gap, snapshots - 1) + fewest_steps(gap, snapshots)
        for gap in range(1, n_states)
    )


@pytest.mark.parametrize("capacity", [0, 1, 3, 7])
@pytest.mark.parametrize("n_states", [1, 2, 9, 30, 120])
def test_a_known_length_takes_the_fewest_steps_and_an_unknown_one_few_more(n_states, capacity):
    least = fewest_steps(n_states, capacity + 1) - (n_states - 1)
    assert steps_after_a_first_pass(n_states, capacity, n_states) == least
    assert steps_after_a_first_pass(n_states, capacity, 1) <= 1.1 * least
