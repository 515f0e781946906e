"""Every kind of attention against its naive twin, on random shapes and masks."""

import random
import sys
from functools import partial

import pytest
import torch

from revformer.attention import favor, full, local, lsh
from revformer.kernels.band import band_attention
from revformer.kernels.band.spec import Band, naive_band_attention
from revformer.kernels.favor.spec import naive_favor_attention

KINDS = ["full", "local", "lsh", "softmax", "relu"]


def twins(kind, shape, rng, **options):
    """The fast and the naive function of (q, k, v)."""
    if kind == "full":
        pair = full.full_attention, full.naive_full_attention
    elif kind == "local":
        options["window"] = rng.choice([1, 2, 7, 40, 500])
        pair = local.local_attention, local.naive_local_attention
    elif kind == "lsh":
        n_buckets = rng.choice([1, 2, 6, 32])
        buckets = torch.randint(n_buckets, (*shape[:2], rng.randint(1, 3), shape[2])).int()
        options.update(buckets=buckets, n_buckets=n_buckets, bucket_size=rng.choice([1, 4, 21]))
        pair = lsh.lsh_attention, lsh.naive_lsh_attention
        return [lambda q, k, v, f=f: f(q + k, v, **options) for f in pair]
    else:
        features = favor.draw_features(rng.choice([5, 32]), shape[3])
        features = features.bfloat16().float()  # or rounding moves the kink of ReLU
        options.update(features=features.to(torch.get_default_device()), feature_map=kind)
        pair = favor.favor_attention, naive_favor_attention
    return [partial(f, **options) for f in pair]


def random_mask(batch, length, rng):
    if rng.random() < 0.3:
        return None
    mask = torch.rand(batch, length) < rng.choice([0.2, 0.9])
    mask[0] &= rng.random() < 0.7  # at times a row of nothing but padding
    return mask


def output_and_gradients(function, inputs, weights):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [x.double() for x in (out, *torch.autograd.grad(out, inputs, weights.to(out)))]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_match_the_naive_twin(kind, causal, kernels, device):
    rng = random.Random(kind)
    for length in 1, 2, 31, 32, 33, 64, 129, 200, 1100:
        shape = (rng.randint(1, 2), rng.randint(1, 3), length, rng.choice([3, 16, 40]))
        fast, naive = twins(
            kind, shape, rng, causal=causal, mask=random_mask(shape[0], length, rng)
        )
        *inputs, weights = torch.randn(4, *shape)
        torch.testing.assert_close(
            output_and_gradients(fast, inputs, weights),
            output_and_gradients(naive, [x.double() for x in inputs], weights),
            atol=5e-5,
            rtol=1e-4,
        )


@pytest.mark.parametrize("causal", [True, False])
def test_lsh_dropout_matches_the_naive_twin(causal, kernels):
    shape = (2, 2, 90, 8)
    *inputs, weights = torch.randn(4, *shape)
    results = []
    for function in twins("lsh", shape, random.Random(1), causal=causal, dropout=0.3):
        torch.manual_seed(1)
        results.append(output_and_gradients(function, inputs, weights))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_dropout_is_random_and_unbiased(kind, kernels):
    shape = (1, 1, 12, 4)
    q, k, v = torch.randn(3, *shape)
    dropping, plain = [], []
    for results, dropout in (dropping, 0.25), (plain, 0.0):
        torch.manual_seed(2)
        function, _ = twins(kind, shape, random.Random(5), dropout=dropout)
        results.extend(function(q, k, v) for _ in range(800 if dropout else 1))
    assert torch.stack(dropping).std(0).mean() > 0.05
    torch.testing.assert_close(torch.stack(dropping).mean(0), plain[0], atol=0.15, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_stays_near_the_naive_twin(kind, causal, dtype, kernels, device):
    shape, rng = (2, 2, 70, 16), random.Random(3)
    fast, naive = twins(kind, shape, rng, causal=causal, mask=torch.rand(2, 70) < 0.8)
    *inputs, weights = torch.randn(4, *shape).to(dtype)
    assert fast(*inputs).dtype == dtype
    got = output_and_gradients(fast, inputs, weights)
    expected = output_and_gradients(naive, [x.double() for x in inputs], weights)
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() < 0.04 * b.norm()


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("window", "dim"), [(131, 7), (300, 40), (517, 128)])
def test_a_band_of_hundreds_of_keys_matches_the_naive_one(window, dim, dtype, error, device):
    *inputs, weights = torch.randn(4, 1, 2, 517, dim).to(dtype)
    given = (torch.rand(1, 2, 2, 517) < 0.8).int(), Band(2, window, 3, True, 0, dim**-0.5)
    got = output_and_gradients(lambda *x: band_attention(*x, *given), inputs, weights)
    exact = [x.double() for x in inputs]
    expected = output_and_gradients(lambda *x: naive_band_attention(*x, *given), exact, weights)
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() < error * b.norm()


def test_in_bf16_no_bit_of_an_output_depends_on_where_later_tokens_are_sorted():
    inputs, band = torch.randn(3, 1, 2, 300, 32).bfloat16(), Band(4, 90, 0, True)
    buckets = torch.randint(4, (1, 2, 1, 300))
    expected = band_attention(*inputs, buckets, band)[:, :, :200]
    for _ in range(4):
        buckets[..., 200:].random_(4)
        assert torch.equal(band_attention(*inputs, buckets, band)[:, :, :200], expected)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_what_padding_holds_changes_nothing(kind, causal, kernels, device):
    shape, mask = (3, 2, 50, 8), torch.rand(3, 50) < 0.6
    mask[2] = False
    fast, _ = twins(kind, shape, random.Random(0), causal=causal, mask=mask)
    *inputs, weights = torch.randn(4, *shape)
    expected = output_and_gradients(fast, inputs, weights)
    for junk in 1e30, float("nan"):
        spoilt = [x.masked_fill(~mask[:, None, :, None], junk) for x in inputs]
        torch.testing.assert_close(output_and_gradients(fast, spoilt, weights), expected)
    assert expected[0][2].abs().max() == 0


@pytest.mark.parametrize("kind", ["lsh", "softmax"])
def test_first_and_second_derivatives_match_finite_differences(kind):
    shape = (1, 1, 7, 3)
    fast, _ = twins(kind, shape, random.Random(4))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(fast, inputs)
    assert torch.autograd.gradgradcheck(fast, inputs)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_of_length_squared_is_saved(kind, causal, dropout, kernels):
    length, sizes = 1024, []
    shape, mask = (1, 1, length, 8), torch.arange(length)[None] > 3
    fast, _ = twins(kind, shape, random.Random(7), causal=causal, mask=mask, dropout=dropout)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        fast(*torch.randn(3, *shape, requires_grad=True))
    assert 0 < max(sizes) <= length * length // 8


@pytest.mark.parametrize("kind", ["lsh", "local", "softmax"])
def test_second_derivatives_through_the_kernels_match_the_naive_twin(kind, device):
    shape = (1, 2, 40, 8)
    inputs, results = torch.randn(3, *shape), []
    for function, x in zip(
        twins(kind, shape, random.Random(7)), (inputs, inputs.double()), strict=True
    ):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(*x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x)[0].double())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_shows_in_its_own_head_and_in_no_other(kind, kernels, device):
    shape = (2, 2, 100, 8)
    q, k, v = torch.randn(3, *shape)
    q[0, 0, 90, 0] = torch.nan
    out = twins(kind, shape, random.Random(7))[0](q, k, v).flatten(0, 1)
    assert out[0].isnan().any()
    assert out[1:].isfinite().all()


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_beyond_any_length_is_full_attention(causal, kernels, device):
    q, k, v = torch.randn(3, 1, 2, 70, 8)
    out = local.local_attention(q, k, v, window=sys.maxsize, causal=causal)
    expected = full.naive_full_attention(*(x.double() for x in (q, k, v)), causal=causal)
    torch.testing.assert_close(out.double(), expected, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="1 or more"):
        local.local_attention(q, k, v, window=-30)
