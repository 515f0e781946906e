"""Recipes save memory, and change nothing else."""

import pytest
import torch

from benchmarks.measuring import peak_tensor_bytes
from revformer import ReformerLM
from revformer.reversible.replay import recipes
from tests.models.test_language_model import every_kind, small, tokens
from tests.support import assert_modes_agree


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(recipes, "SMALLEST", {"cpu": 1, "other": 1})


@every_kind
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.usefixtures("_at_any_size")
def test_rebuilt_activations_give_the_stored_bits(kind, autocast, device):
    model, x = small(kind, dropout=0.1, ff_chunks=2, memory_budget="170kB"), tokens(2, 40)

    def scenario(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x, targets=x)
        loss.backward(retain_graph=True)
        loss.backward()

    assert_modes_agree(model, scenario, ["reversible", "checkpoint", "auto"])


@pytest.mark.parametrize("kind", ["lsh", "favor"])
@pytest.mark.usefixtures("_at_any_size")
def test_rebuilt_activations_give_the_stored_second_derivatives(kind):
    model, x = small(kind), tokens(2, 20)

    def scenario(model):
        (first,) = torch.autograd.grad(
            model(x, targets=x), model.embedding.weight, create_graph=True
        )
        first.square().sum().backward()

    assert_modes_agree(model, scenario)


@pytest.mark.parametrize(("kind", "streams"), [("lsh", 10.6), ("favor", 12.3)])
@pytest.mark.usefixtures("_at_any_size")
def test_a_pass_takes_no_more_than_a_dozen_tensors_of_a_streams_size(kind, streams):
    options = {"pattern": [kind], "ff_chunks": 16, "loss_chunks": 16, "n_features": 16}
    model, x = ReformerLM(50, dim=64, depth=2, heads=1, n_hashes=1, **options), tokens(8, 512)
    model(x, targets=x).backward()
    assert peak_tensor_bytes(lambda: model(x, targets=x).backward()) < streams * x.numel() * 64 * 4
