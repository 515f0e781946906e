"""Layers on rows that hold several documents, against the same layers on each document alone."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from revformer.models.documents import Packed
from tests.models.test_language_model import small
from tests.support import relative_error


def assert_packed_as_alone(kind, lengths, order=1, **options):
    layer = small(kind, **options).stack.layers[0].f.layer.eval()
    ids = torch.stack(
        [torch.arange(len(n)).repeat_interleave(torch.tensor(n)) % 2 for n in lengths]
    )
    x, weights = torch.randn(2, *ids.shape, layer.output.out_features)
    x[:, 0] *= 30  # so that a scale which a document inherited from this one would drown it

    def packed(x):
        return layer(x, cache=Packed.of(ids))

    def alone(x):
        rows = (row[None].split(n, 1) for row, n in zip(x, lengths, strict=True))
        return torch.cat([torch.cat([*map(layer, documents)], 1) for documents in rows])

    @sdpa_kernel(SDPBackend.MATH)  # the only one with second derivatives
    def results(function, dtype):
        inputs = x.to(dtype).requires_grad_(), *layer.to(dtype).parameters()
        loss = (
            (out := function(inputs[0])[:, lengths[0][0] :]) * weights[:, lengths[0][0] :]
        ).sum()
        grads = torch.autograd.grad(loss, inputs, create_graph=order > 1)
        if order > 1:
            grads = torch.autograd.grad(grads[0].square().sum(), inputs)
        return [value.detach() for value in (out, *grads)]

    pairs = zip(results(packed, torch.float32), results(alone, torch.float64), strict=True)
    assert max(relative_error({0: got}, {0: exact}) for got, exact in pairs) < 1e-4


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("kind", ["lsh", "favor", "favor-relu", "local", "delta"])
def test_each_document_gets_what_it_would_alone(kind, order, device):
    assert_packed_as_alone(kind, [[1, 30, 33, 2, 70], [64, 72]], order)


@pytest.mark.parametrize("kind", ["lsh", "local"])
def test_so_it_does_where_layers_look_both_ways(kind, device):
    assert_packed_as_alone(kind, [[1, 30, 5, 40]], causal=False)


def test_a_document_may_span_segments_of_the_plain_scan():
    assert_packed_as_alone("favor", [[900, 1148, 10, 1100]])


def test_a_subclass_that_attends_otherwise_is_given_each_document_apart():
    base = type(small("local").stack.layers[0].f.layer)
    changed = type("Changed", (base,), {"attend": lambda *_: None})
    assert (base.can_pack, type("Same", (base,), {}).can_pack, changed.can_pack) == (
        True,
        True,
        False,
    )
    assert not small("favor", causal=False).stack.layers[0].f.layer.can_pack
    assert not small("lsh", grow_buckets=True).stack.layers[0].f.layer.can_pack
