import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measuring import peak_tensor_bytes
from revformer import AdditiveCoupling, AffineCoupling, Invertible, ReplayError, check_inverse
from revformer.reversible.engine.tape import Tape
from tests.support import (
    Mlp,
    assert_equal,
    assert_modes_agree,
    make_stack,
    relative_error,
    run_in_mode,
    set_memory,
)


def conv(out=2):
    layers = nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(True), nn.Dropout(0.2)
    last = nn.Conv3d(4, out, 1)
    last.weight.data *= 0.3
    return nn.Sequential(nn.LeakyReLU(0.1, inplace=True), *layers, last)


class TwoWay(nn.Module):
    """A user's own module: two inputs and outputs, dropout, and an optional condition."""

    def __init__(self):
        super().__init__()
        self.f, self.g = conv(), conv()

    def forward(self, a, b, shift=0):
        a += self.f(b + shift)
        return a, b + self.g(a.clone())

    def inverse(self, a, b, shift=0):
        b = b - self.g(a.clone())
        return a - self.f(b + shift), b


class Flip(nn.Module):
    def forward(self, x):
        return x.flip(1)

    inverse = forward


class Halves(TwoWay):
    def forward(self, x):
        return torch.cat(super().forward(*(half.clone() for half in x.chunk(2, 1))), 1)

    def inverse(self, y):
        return torch.cat(super().inverse(*y.chunk(2, 1)), 1)


LAYERS = {
    "additive": lambda i: AdditiveCoupling(conv(), conv()),
    "wrapped additive": lambda i: Invertible(AdditiveCoupling(conv())),
    "affine": lambda i: Invertible(AffineCoupling(conv(4), conv(4))),
    "own": lambda i: Invertible(Halves()),
    "mixed": lambda i: [AdditiveCoupling(conv()), Invertible(Flip()), AffineCoupling(conv(4))][
        i % 3
    ],
}


def chain(kind, depth=6):
    return nn.Sequential(*map(LAYERS[kind], range(depth)))


def backwards(model, y):
    for layer in reversed(model):
        y = layer.inverse(y)
    return y


def cycle(model, x):
    """Both directions in one step, with an activation in place, as in a cycle GAN."""
    fake = model(x)
    (fake.square().mean() + backwards(model, F.relu(fake, inplace=False)).relu_().mean()).backward()


def side_branch(model, x):
    middle = model[:3](x)
    model[3:](middle)  # takes over `middle`, but no gradient ever passes here
    middle.square().mean().backward()


def twice(model, x):
    middle = model[:3](x)
    end = model[3:](middle)
    end.square().mean().backward(retain_graph=True)
    middle.sin().mean().backward(retain_graph=True)
    end.sin().mean().backward()


def penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().mean().backward()


def in_place_between(model, x):
    for layer in model:
        x = F.leaky_relu_(layer(x), 0.5)
    x.square().mean().backward()


def there_and_back(model, x):
    backwards(model[2:], model(x)).sin().mean().backward()


SCENARIOS = [cycle, side_branch, twice, penalty, in_place_between, there_and_back]


@pytest.fixture
def x():
    return torch.randn(2, 4, 4, 4, 4)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("kind", ["additive", "wrapped additive"])
def test_additive_chains_are_exact(kind, scenario, x):
    assert_modes_agree(chain(kind), lambda model: scenario(model, x))


@pytest.mark.parametrize("layout", ["bf16", "autocast", "channels last", "large"])
def test_additive_chains_are_exact_where_floats_cannot_hold_the_streams(layout, x):
    model = chain("additive").to(torch.bfloat16 if layout == "bf16" else torch.float32)
    x = {
        "bf16": x.bfloat16(),
        "autocast": x.bfloat16(),
        "channels last": x.to(memory_format=torch.channels_last_3d),
        "large": x * 500,
    }[layout]

    def scenario(model):
        with torch.autocast("cpu", enabled=layout == "autocast"):
            y = model(x)
        y.square().mean().backward()
        assert (y.dtype, y.stride()) == (x.dtype, x.stride())

    assert_modes_agree(model, scenario)


def test_an_additive_coupling_follows_its_equations_on_any_dimension():
    coupling, x = AdditiveCoupling(nn.Linear(2, 3), nn.Linear(3, 2), dim=-1), torch.randn(4, 6, 5)
    y1 = x[..., :3] + coupling.f(x[..., 3:])
    expected = torch.cat([y1, x[..., 3:] + coupling.g(y1)], -1)
    torch.testing.assert_close(coupling(x), expected, atol=2e-5, rtol=0)
    assert check_inverse(coupling, x) < 1e-5


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("kind", ["affine", "own", "mixed"])
def test_float_chains_match_stored_activations_to_rounding(kind, scenario, x):
    model, x = chain(kind).double(), x.double()
    stored = assert_modes_agree(model, lambda m: scenario(m, x), ["checkpoint"])
    ours = run_in_mode(model, "reversible", lambda m: scenario(m, x))
    assert relative_error(ours[1], stored[1]) < 1e-10
    assert_equal(ours[2:], stored[2:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("size", "tolerance"), [(0.3, 1e-4), (1, 1e-3)])
def test_an_affine_chain_of_32_stays_accurate_in_fp32_however_its_inverse_drifts(
    size, tolerance, seed
):
    def half():
        layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 16))
        layers[-1].weight.data *= size
        return layers

    torch.manual_seed(seed)
    model, x = (
        nn.Sequential(*(AffineCoupling(half(), half()) for _ in range(32))),
        torch.randn(256, 16),
    )
    ours, stored = (
        run_in_mode(model, memory, lambda m: m(x).square().mean().backward())[1]
        for memory in ("reversible", "store")
    )
    assert relative_error(ours, stored) < tolerance


def test_an_accurate_inverse_runs_once_and_no_module_a_fourth_time(x):
    model, runs = chain("own", 8).double(), []
    for layer in model:
        layer.module.f.register_forward_hook(lambda module, *_: runs.append(module))
    model(x.double()).sum().backward()
    assert [runs.count(layer.module.f) for layer in model] == [2, *[3] * 6, 2]


def test_several_inputs_and_a_condition_match_the_bare_module(x):
    def scenario(layers):
        a, b, shift = (t.double().requires_grad_() for t in (x[:, :2], x[:, 2:], x[:1, :2]))
        pair = a * 1, b * 1
        for layer in layers:
            pair = layer(*pair, shift=shift)
        (pair[0].sin() * pair[1]).sum().backward()
        return {"a": a.grad, "b": b.grad, "shift": shift.grad}

    bare = nn.ModuleList(TwoWay() for _ in range(4)).double()
    expected = run_in_mode(bare, "store", scenario)
    got = run_in_mode(nn.ModuleList(map(Invertible, bare)), "reversible", scenario)
    assert max(relative_error(got[0], expected[0]), relative_error(got[1], expected[1])) < 1e-10


def test_the_log_determinant_is_that_of_the_jacobian_and_is_differentiable():
    couplings = nn.ModuleList(AffineCoupling(nn.Linear(2, 4), max_log_scale=2) for _ in range(3))
    couplings, x = couplings.double(), torch.randn(1, 4, dtype=torch.float64, requires_grad=True)

    def flow(x):
        log_det = x.new_zeros(len(x))
        for coupling in couplings:
            x, log_det = coupling(x, log_det)
        return x, log_det

    y, log_det = flow(x)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow(x)[0], x).view(4, 4)
    torch.testing.assert_close(log_det[0], jacobian.slogdet().logabsdet)
    for coupling in reversed(couplings):
        y, log_det = coupling.inverse(y, log_det)
    torch.testing.assert_close((y, log_det), (x, torch.zeros_like(log_det)))
    assert torch.autograd.gradcheck(flow, x)


@pytest.mark.slow
@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_chain_of_32_needs_the_memory_of_a_chain_of_4(kind, retain_graph):
    x = torch.randn(1, 4, 24, 24, 24)

    def peak(depth):
        model = chain(kind, depth)
        for module in model.modules():
            module.tolerance = 10  # the subject is memory
        return peak_tensor_bytes(lambda: model(x).mean().backward(retain_graph=retain_graph))

    assert peak(32) < 1.15 * peak(4)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_chain_is_freed_with_its_graph(kind, x):
    model = chain(kind)
    model(x)
    gc.collect()
    gc.disable()
    try:
        before = sum(issubclass(type(thing), Tape) for thing in gc.get_objects())
        y = model(x)
        assert sum(issubclass(type(thing), Tape) for thing in gc.get_objects()) > before
        del y
        assert sum(issubclass(type(thing), Tape) for thing in gc.get_objects()) == before
    finally:
        gc.enable()


def test_a_long_unused_branch_does_not_exhaust_the_recursion_limit():
    first, rest = AdditiveCoupling(nn.Linear(1, 1)), [Invertible(Flip()) for _ in range(1500)]
    middle = first(torch.randn(3, 2))
    nn.Sequential(*rest)(middle)
    middle.sum().backward()
    assert first.g.bias.grad.item() == 3


class Wrong(Halves):
    def inverse(self, y):
        return super().inverse(y) * 1.5


def test_a_wrong_inverse_is_caught_by_the_helper_and_spoils_no_gradient(x):
    assert check_inverse(Halves(), x) < 1e-5
    with pytest.raises(ReplayError, match=r"Wrong\.inverse does not undo forward"):
        check_inverse(Wrong(), x)
    model = nn.Sequential(*(Invertible(Wrong()) for _ in range(5)))
    assert_modes_agree(model, lambda model: model(x).sum().backward())
    with pytest.raises(TypeError, match="`inverse` method"):
        Invertible(nn.Linear(2, 2))


@pytest.mark.parametrize("memory", ["reversible", "store"])
@pytest.mark.parametrize("kind", LAYERS)
def test_nan_passes_along_a_chain_to_the_loss(kind, memory, x):
    x[0, 0, 0, 0, 0] = torch.nan
    loss = set_memory(chain(kind), memory)(x).sum()
    loss.backward()
    assert loss.isnan()


def test_a_large_second_input_does_not_hide_a_wrong_inverse(x):
    class WithTotal(Wrong):
        def forward(self, x, total):
            return super().forward(x), total + 1

        def inverse(self, y, total):
            return super().inverse(y), total - 1

    def scenario(layers):
        pair = x, torch.full((2,), -3e4, requires_grad=True)
        for layer in layers:
            pair = layer(*pair)
        pair[0].sum().backward()

    assert_modes_agree(nn.ModuleList(Invertible(WithTotal()) for _ in range(4)), scenario)


@pytest.mark.parametrize("kind", [*LAYERS, "float streams"])
def test_an_optimizer_step_before_the_backward_pass_is_an_error(kind, x):
    model = chain(kind) if kind in LAYERS else make_stack(2, lambda: Mlp(4), exact=False)
    loss = model(x).sum()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1e-4
    with pytest.raises(ReplayError):
        loss.backward()
