"""The gated delta rule against its naive twin, and against properties that need no twin."""

import pytest
import torch

from revformer import DeltaAttention, DeltaLM
from revformer.attention import delta_attention
from revformer.errors import InputError
from revformer.kernels.delta import library
from revformer.kernels.delta.spec import Rule, naive_delta_rule
from tests.support import assert_equal, assert_modes_agree, relative_error


def random_inputs(batch, heads, length, dim):
    """With decays from none at all to complete, and rates of exactly 0 and 1 too."""
    q, k, v = torch.randn(3, batch, length, heads, dim).transpose(2, 3)
    log_decay = -torch.randn(batch, heads, length).mul(3).sub(4).exp()
    log_decay *= torch.rand_like(log_decay) < 0.8
    rate = torch.randn_like(log_decay).add(0.5).clamp(0, 1)
    return [q, k, v, log_decay, rate, torch.randn(batch, heads, dim, dim)]


def fast(*inputs):
    return delta_attention(*inputs[:5], state=inputs[5])


def results_of(function, inputs, order=1):
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in outputs)
    grads = torch.autograd.grad(loss, inputs, create_graph=order > 1)
    if order > 1:
        grads = torch.autograd.grad(sum(g.square().sum() for g in grads), inputs)
    return [x.detach() for x in (*outputs, *grads)]


def assert_matches_the_twin(inputs, error, order=1, function=fast):
    exact = results_of(lambda *x: naive_delta_rule(Rule(*x)), [x.double() for x in inputs], order)
    for number, pair in enumerate(zip(results_of(function, inputs, order), exact, strict=True)):
        assert relative_error(*({0: x} for x in pair)) < error, number


@pytest.mark.parametrize(
    "shape", [(2, 2, 1, 8), (1, 3, 64, 5), (2, 1, 65, 33), (1, 2, 200, 64), (1, 1, 31, 2)]
)
def test_outputs_state_and_all_gradients_match_the_twin(shape, kernels, device):
    assert_matches_the_twin(random_inputs(*shape), 2e-5)


def test_second_derivatives_match_the_twin(kernels):
    assert_matches_the_twin(random_inputs(1, 2, 40, 6), 1e-4, order=2)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_half_precision_stays_near_the_twin(dtype, error, kernels, device):
    inputs = random_inputs(2, 2, 150, 32)
    assert_matches_the_twin([x.to(dtype) for x in inputs[:3]] + inputs[3:], error)


def test_the_plain_form_takes_its_large_products_in_autocasts_dtype(monkeypatch):
    monkeypatch.setenv("REVFORMER_KERNELS", "0")
    inputs, mixed = random_inputs(1, 2, 300, 16), torch.autocast("cpu", torch.bfloat16)(fast)
    assert_matches_the_twin(inputs, 2e-2, function=mixed)
    assert relative_error(*({0: f(*inputs)[0]} for f in (mixed, fast))) > 1e-3


def test_equal_keys_at_full_rate_stay_accurate(kernels):
    q, k, v, log_decay, rate, state = random_inputs(1, 1, 100, 16)
    assert_matches_the_twin(
        [q, k[:, :, :1].expand_as(k), v, log_decay * 0, rate * 0 + 1, state], 1e-4
    )


def test_the_traced_form_matches_the_twin():
    def traced(*inputs):
        return [x[0] for x in torch.func.vmap(fast)(*(x[None] for x in inputs))]

    assert_matches_the_twin(random_inputs(1, 2, 170, 8), 2e-5, function=traced)


def test_a_key_returns_its_latest_value_after_any_number_of_tokens_that_write_nothing(kernels):
    q, k, v = torch.randn(3, 1, 1, 20_000, 8)
    k[0, 0, :3] = q[0, 0, -3:] = torch.eye(8)[[0, 1, 0]]
    rate = (torch.arange(20_000) < 3).float()[None, None]
    out, _ = delta_attention(q, k, v, 0 * rate, rate)
    torch.testing.assert_close(out[0, 0, -2:], v[0, 0, 1:3], atol=1e-4, rtol=0)


def test_padding_is_absent_whatever_it_holds(kernels):
    *inputs, _ = random_inputs(1, 2, 90, 8)
    real = torch.rand(90) < 0.7
    for x in inputs:
        x[:, :, ~real] = torch.nan
    out, state = delta_attention(*inputs, mask=real[None])
    torch.testing.assert_close(
        (out[:, :, real], state), delta_attention(*(x[:, :, real] for x in inputs))
    )
    assert not out[:, :, ~real].any()


def test_nan_in_one_head_reaches_no_other():
    inputs = random_inputs(1, 2, 70, 5)
    expected = [x[:, 1] for x in results_of(fast, inputs)]
    for x in inputs[:3]:
        x[0, 0, 3] = torch.nan
    assert_equal([x[:, 1] for x in results_of(fast, inputs)], expected)


def test_shapes_that_do_not_fit_are_refused():
    for spoilt in 1, 3, 4, 5:
        inputs = random_inputs(1, 2, 9, 4)
        inputs[spoilt] = inputs[spoilt][:, :, :3]
        with pytest.raises(InputError, match="the gates"):
            fast(*inputs)


def test_an_untrained_layer_returns_what_followed_the_same_token_before():
    layer = DeltaAttention(256, heads=1)
    layer.output = torch.nn.Identity()
    x = torch.randn(1, 8, 256)
    out = layer(torch.cat([x, x[:, [5, 2, 0]]], 1))[0, -3:]
    assert (out @ layer.inputs[2](x[0]).T).argmax(1).tolist() == [6, 3, 1]


def test_gate_noise_acts_in_training_alone_and_is_replayed():
    model, x = DeltaLM(dim=16, depth=3, heads=2, gate_noise=1.0), torch.randint(256, (2, 40))
    assert not torch.equal(model(x), model(x))
    assert_modes_agree(model, lambda m: m(x, targets=x).backward(), ["reversible"])
    quiet = DeltaLM(dim=16, depth=3, heads=2)
    quiet.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(x), quiet.eval()(x))


@pytest.mark.cuda
def test_flash_linear_attention_matches_the_twin():
    pytest.importorskip("fla")
    with torch.device("cuda"):
        inputs = random_inputs(2, 2, 300, 64)
        inputs[:3] = [x.bfloat16() for x in inputs[:3]]
        assert library.takes(Rule(*inputs))
        assert_matches_the_twin(inputs, 3e-2)


def test_both_ways_is_a_causal_scan_in_each_direction_whatever_the_padding(kernels):
    both, causal = (DeltaAttention(8, 2, causal=flag).eval() for flag in (False, True))
    causal.load_state_dict(both.state_dict())
    both.output = causal.output = torch.nn.Identity()
    x, signs = torch.randn(1, 70, 8), torch.tensor([1, -1] * 4)
    expected = (causal(x) + signs * causal(x.flip(1)).flip(1)) / 2**0.5
    torch.testing.assert_close(both(x), expected, atol=1e-5, rtol=1e-4)
    padded = torch.cat([torch.full((1, 9, 8), torch.nan), x, torch.randn(1, 60, 8)], 1)
    mask = (torch.arange(139) >= 9) & (torch.arange(139) < 79)
    torch.testing.assert_close(both(padded, mask[None])[:, 9:79], both(x), atol=1e-5, rtol=1e-4)
