"""The route of linear layers through oneDNN."""

import pytest
import torch
from torch import nn

from revformer.kernels.linear import linear


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr("revformer.kernels.linear.mkl_is_slow", lambda: True)


def test_it_matches_the_matrix_product():
    layer, x = nn.Linear(96, 200), torch.randn(3, 200, 96, requires_grad=True)
    results = [
        (y, torch.autograd.grad(y.sin().mean(), [x, *layer.parameters()]))
        for y in (linear(layer, x), layer(x))
    ]
    assert "Convolution" in results[0][0].grad_fn.name()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_layers_hooks_still_run(kind):
    layer, calls = nn.Linear(96, 200), []
    getattr(layer, f"register_{kind}_hook")(lambda *_: calls.append(kind))
    linear(layer, torch.randn(600, 96, requires_grad=True)).sum().backward()
    assert calls == [kind]


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubled(96, 200), torch.randn(600, 96)
    assert torch.equal(linear(layer, x), layer(x))
