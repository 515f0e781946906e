from collections import Counter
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
