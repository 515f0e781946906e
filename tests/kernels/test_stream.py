"""The fused step of a stream against its twin in plain PyTorch."""

import math

import pytest
import torch

from revformer.kernels.stream import add_to_stream, plain
from revformer.reversible.grid import Grid
from tests.support import assert_equal

GRID = Grid.for_dtype(torch.float32, 18, exact=True)


def assert_step_matches_its_twin(dtype, shape):
    ours = torch.randint(-(2**28), 2**28, shape, dtype=torch.int32)
    twin, rows = ours.clone(), (..., slice(3, -2), slice(None))
    update = (torch.randn(ours[rows].shape) * torch.logspace(-7, 2, shape[-1])).to(dtype)
    update.view(-1)[:4] = torch.tensor([0.5, 1.5, -2.5, -0.5]) / GRID.scale  # ties
    for sign, direction in (1, 1), (-1, 1), (1, -1):
        report = add_to_stream(ours[rows], update, sign * GRID.scale, direction)
        assert_equal(
            [report, ours], [plain.add(twin[rows], update, sign * GRID.scale, direction), twin]
        )
    for value in math.nan, -math.inf, 20_000:
        update.view(-1)[-1] = value
        (peak,) = GRID.peaks([add_to_stream(ours[rows], update, GRID.scale, 1)]).tolist()
        assert not peak <= GRID.limit
        assert math.isfinite(peak) == math.isfinite(value)


@pytest.mark.parametrize("shape", [(300, 77), (2, 3, 50, 64), (9, 5000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_step_gives_the_bits_of_its_twin(dtype, shape, device):
    assert_step_matches_its_twin(dtype, shape)


def test_streams_that_the_kernel_cannot_address_take_the_plain_path():
    x = torch.randn(4, 8, 32, 32).contiguous(memory_format=torch.channels_last)
    for view in x, x.mT, x[..., ::2], x.transpose(0, 1):
        GRID.add(bits := GRID.zeros_like(view), view)
        assert_equal(bits, (view * GRID.scale).round().int())
