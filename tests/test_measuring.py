"""The measure that the tests of memory rest on."""

import torch

from benchmarks.measuring import peak_tensor_bytes


def test_the_peak_counts_what_exists_at_once():
    assert peak_tensor_bytes(lambda: [len(torch.empty(n)) for n in (100, 300, 200)]) == 4 * 300
    assert peak_tensor_bytes(lambda: [torch.empty(n) for n in (100, 300, 200)]) == 4 * 600


def test_freeing_what_an_earlier_measurement_made_does_not_lower_the_peak():
    kept = []
    peak_tensor_bytes(lambda: kept.append(torch.empty(100)))
    assert peak_tensor_bytes(lambda: (kept.clear(), torch.empty(300))) == 4 * 300
