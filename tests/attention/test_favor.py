import pytest
import torch

from revformer.attention import favor
from revformer.attention.full import naive_full_attention
from revformer.kernels.favor import backends
from revformer.kernels.favor import plain as favor_plain
from revformer.kernels.favor.spec import naive_favor_attention


def estimates(x, y, features):
    """The estimate of exp(x.y) from each [m, d] set of features, through the real feature map."""
    pair = torch.stack([x, y]).double()[None, None] * len(x) ** 0.25
    phi, log_scale = favor_plain.key_features(
        pair, features.flatten(0, 1).double(), "softmax", None
    )
    phi = (phi * log_scale.exp()[..., None])[0, 0]
    return (phi[0] * phi[1]).view(features.shape[:2]).mean(1)


@pytest.mark.parametrize("m", [8, 32])
def test_the_estimate_is_unbiased_and_its_error_is_the_published_one(m):
    dim, trials = 8, 20_000
    x, y = torch.randn(2, dim) * 0.2
    kernel, spread = (x @ y).exp().item(), (x + y).square().sum()
    closed_form = (spread.exp() * kernel**2 * (1 - (-spread).exp()) / m).item()

    independent = estimates(x, y, torch.randn(trials, m, dim))
    orthogonal = estimates(x, y, favor.draw_features(trials * m, dim).view(trials, m, dim))
    assert (independent - kernel).square().mean() == pytest.approx(closed_form, rel=0.05)
    assert (orthogonal - kernel).square().mean() < closed_form
    assert abs(orthogonal.mean() - kernel) < 4 * (closed_form / trials) ** 0.5


def test_the_error_against_softmax_attention_falls_as_features_are_added():
    q, k, v = torch.randn(3, 1, 2, 100, 8) * 0.3  # larger inputs have tails too heavy for ten draws
    exact = naive_full_attention(q, k, v)

    def error(m):
        draws = [favor.favor_attention(q, k, v, favor.draw_features(m, 8)) for _ in range(10)]
        return (torch.stack(draws) - exact).square().mean()

    assert error(16) > 4 * error(256) > 16 * error(4096)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_large_queries_and_keys_neither_overflow_nor_underflow(causal, dtype):
    q, k = (torch.randn(2, 1, 2, 150, 16) * 9).to(dtype)
    v, features = torch.randn(1, 2, 150, 16).to(dtype), favor.draw_features(64, 16)
    out = favor.favor_attention(q, k, v, features, causal=causal)
    expected = naive_favor_attention(*(x.double() for x in (q, k, v)), features, causal=causal)
    torch.testing.assert_close(out.double(), expected, atol=5e-3, rtol=0)


def test_a_scan_continues_from_its_state():
    q, k, v = torch.randn(3, 2, 2, 100, 8)
    features = favor.draw_features(16, 8)
    _, state = favor.favor_scan(q[:, :, :37], k[:, :, :37], v[:, :, :37], features)
    rest, _ = favor.favor_scan(q[:, :, 37:], k[:, :, 37:], v[:, :, 37:], features, state=state)
    torch.testing.assert_close(rest, naive_favor_attention(q, k, v, features)[:, :, 37:])


@pytest.mark.parametrize("feature_map", ["softmax", "relu"])
def test_the_kernel_gives_the_same_bits_on_any_number_of_threads(feature_map):
    inputs, features = (
        torch.randn(3, 1, 5, 100, 24, requires_grad=True),
        favor.draw_features(30, 24),
    )
    assert backends.take_heads(*inputs)
    results = []
    for threads in 3, 1:
        torch.set_num_threads(threads)
        out = favor.favor_attention(*inputs, features, feature_map=feature_map)
        results.append(torch.cat([out[None], *torch.autograd.grad(out, inputs, out)]))
    assert torch.equal(*results)


def test_the_kernel_refuses_shapes_that_it_would_index_out_of_bounds():
    q, features = torch.randn(2, 1, 8, 4), favor.draw_features(6, 4)
    _, state = favor.favor_scan(q[:1], q[:1], q[:1], features)
    for wrong in {"features": features[:, :3]}, {"state": state}, {"mask": torch.ones(1, 8) > 0}:
        with pytest.raises(ValueError, match=r"must be|pass booleans"):
            favor.favor_scan(q, q, q, **{"features": features} | wrong)


def assert_a_shared_mean_does_not_drown_the_gradients(causal, length):
    q, k, v, weights = torch.randn(4, 2, 2, length, 16).bfloat16()
    features, mask = favor.draw_features(32, 16).to(q.device), torch.rand(2, length) < 0.9

    def attend(q, k, v):
        if not causal:
            return favor.favor_attention(q, k, v, features, causal=False, mask=mask)
        parts = [x.tensor_split([length // 3], 2) for x in (q, k, v, mask[:, None])]
        first, second = (
            (q, k, v, features, "softmax", m[:, 0]) for q, k, v, m in zip(*parts, strict=True)
        )
        out, state = favor.favor_scan(*first)
        return torch.cat([out, favor.favor_scan(*second, state)[0]], 2)

    results = []
    for dtype in torch.bfloat16, torch.float64:
        inputs = [x.to(dtype).requires_grad_() for x in (q / 2, k / 2, v + 20)]
        results.append(torch.autograd.grad(attend(*inputs), inputs, weights.to(dtype)))
    for got, exact in zip(*results, strict=True):
        assert (got - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("causal", [True, False])
def test_in_bf16_a_mean_that_the_values_share_does_not_drown_the_gradients(causal, kernels, device):
    assert_a_shared_mean_does_not_drown_the_gradients(causal, 500)
