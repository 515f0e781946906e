import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer.errors import ConfigError
from revformer.models import positions, slices
from revformer.training.distributed.launch import launch
from tests.support import (
    NGRAMS,
    assert_equal,
    assert_modes_agree,
    grads,
    relative_error,
    with_filled_tables,
)

VARIANTS = {
    "preset": {},
    "delta": {"pattern": ["delta", "local"], "tie_embeddings": True, "gate_noise": 0} | NGRAMS,
    "relu": {"pattern": ["favor"], "feature_map": "relu", "positions": "learned", "conv_taps": 1},
    "local": {"pattern": ["local"], "conv_taps": 5, "positions": "axial", "ngrams": [6]},
    "local heads": {"pattern": ["favor"], "local_heads": 1, "tie_layers": True, "conv_taps": 0},
}


def small(**options):
    sizes = {"dim": 16, "depth": 2, "heads": 2, "max_len": 80, "window": 9, "n_features": 12}
    return with_filled_tables(revformer.PerformerLM(50, **sizes | {"ngram_rows": 97} | options))


def loss_and_gradients(model, *inputs, **kwargs):
    model.zero_grad()
    loss = model(*inputs, **kwargs)
    loss.backward()
    return loss.item(), grads(model)


@pytest.mark.parametrize("slice_len", [3, 32])
@pytest.mark.parametrize("variant", VARIANTS)
def test_slices_give_the_whole_sequences_loss_and_gradients(variant, slice_len, kernels, device):
    model, (x, targets) = small(**VARIANTS[variant]), torch.randint(50, (2, 2, 70))
    mask = torch.rand(2, 70) < 0.8 if slice_len == 32 else None
    targets[0, 5:40] = -100
    loss, whole = loss_and_gradients(model, x, mask, targets)
    model.config.slice_len = slice_len
    sliced_loss, sliced = loss_and_gradients(model, x, mask, targets)
    assert sliced_loss == pytest.approx(loss, rel=1e-5)
    for name in whole:
        assert relative_error({0: sliced[name]}, {0: whole[name]}) < 1e-4, name


@pytest.mark.parametrize("seed", range(4))
def test_layer_dropout_skips_the_blocks_that_it_would_skip_without_slices(seed):
    model, x, found = small(depth=4, layer_dropout=0.5), torch.randint(50, (2, 30)), []
    for model.slice_len in None, 7:
        torch.manual_seed(seed)
        found.append(loss_and_gradients(model, x, targets=x)[1])
    assert relative_error(*found) < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
def test_memory_modes_agree_within_slices(autocast, device):
    model, x = (
        small(dropout=0.1, slice_len=16, **NGRAMS),
        torch.randint(50, (2, 50)),
    )
    model.embedding.requires_grad_(False)

    def scenario(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x, targets=x)
        loss.backward(retain_graph=True)
        loss.backward()

    assert_modes_agree(model, scenario, ["reversible", "checkpoint", "auto"])


def test_a_hook_on_a_parameter_fires_once():
    model, x, seen = small(slice_len=8), torch.randint(50, (1, 40)), []
    model.head.weight.register_hook(seen.append)
    model(x, targets=x).backward()
    assert_equal(seen, [model.head.weight.grad])


@pytest.mark.slow
def test_a_further_slice_adds_only_its_bookkeeping_to_memory(monkeypatch):
    monkeypatch.setattr(slices, "SNAPSHOTS", 3)
    model = small(dim=64, slice_len=256)

    def peak(length):
        x = torch.randint(50, (1, length))
        positions._turns_from.cache_clear()
        return peak_tensor_bytes(lambda: model(x, targets=x).backward()) - 2 * x.nbytes

    peak(512)
    assert (peak(4096) - peak(2048)) / 8 < 0.01 * peak(2048)


def train_two_steps(options):
    torch.manual_seed(0)
    model = small(depth=4, tie_layers=True, slice_len=options.pop("slice_len", 8))
    batches = torch.randint(50, (2, 2, 1, 30))
    if dist.is_initialized():
        wrapped, batches = DistributedDataParallel(model, **options), batches[:, dist.get_rank()]
    else:
        wrapped, batches = model, batches.flatten(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        wrapped(x, targets=x).backward()
        optimizer.step()
    assert [*map(id, model.parameters())] == [*map(id, optimizer.param_groups[0]["params"])]
    return grads(model)


def under_each_setting():
    names = "find_unused_parameters", "static_graph", "gradient_as_bucket_view"
    return [train_two_steps(options) for options in ({}, *({name: True} for name in names))]


@pytest.mark.slow
def test_slices_under_ddp_match_one_process_without_slices():
    alone = train_two_steps({"slice_len": None})
    for gradients in launch(under_each_setting, 2):
        assert relative_error(gradients, alone) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": ["lsh", "local"]}, "only delta, favor and local"),
        ({"causal": False}, "needs a causal model"),
    ],
)
def test_what_cannot_be_sliced_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        small(slice_len=8, **options)


def test_a_slice_that_does_not_repeat_itself_is_an_error():
    model, x, calls = small(slice_len=8), torch.randint(50, (1, 20)), []
    model.embedding.register_forward_hook(lambda *_: calls.append(revformer.is_replaying()))
    with model.embedding.register_forward_hook(lambda _, __, out: out + 0.05 * out.roll(1, -1)):
        loss = model(x, targets=x)
    with pytest.raises(revformer.ReplayError, match="slice from token 16 did not repeat itself"):
        loss.backward()
    assert calls == [False] * 3 + [True] * 3


@pytest.mark.parametrize("slice_len", [None, 8])
def test_functional_call_reaches_a_loss_in_chunks(slice_len):
    model, other = small(slice_len=slice_len, loss_chunks=2), small()
    x, weights = torch.randint(50, (2, 20)), dict(other.named_parameters())
    loss = torch.func.functional_call(model, weights, (x, None, x))
    got = dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))
    assert relative_error(got, loss_and_gradients(other, x, targets=x)[1]) < 1e-5


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    model, x = small(slice_len=8), torch.randint(50, (1, 20))
    loss = model(x, targets=x)
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
