import random

import pytest
import torch
from torch import nn

import revformer
from revformer import ReplayError, ReversibleBlock, ReversibleSequence, StreamOverflowError
from revformer.reversible.replay.repetition import _cube
from tests.support import Lambda, Mlp, assert_equal, assert_modes_agree, make_stack, plain_forward


def with_sublayer(function, **options):
    """A stack of three in which `function` follows sublayer g of block 1."""
    stack = make_stack(3, **options)
    stack[1].g = nn.Sequential(Mlp(), Lambda(function))
    return stack


@pytest.mark.parametrize("memory", ["reversible", "store"])
@pytest.mark.parametrize("value", [20_000.0, -1e30, 8192.0])
def test_leaving_the_range_names_the_block_and_the_way_out(value, memory):
    with pytest.raises(StreamOverflowError, match=r"sublayer g of block 1 .*fraction_bits=18"):
        with_sublayer(lambda x: x + value, memory=memory)(torch.randn(4, 8))


def test_a_sum_can_overflow_though_each_term_fits_and_fewer_bits_cure_it():
    blocks = [ReversibleBlock(Lambda(lambda x: x * 0 + 3000), Lambda(torch.zeros_like))] * 4
    with pytest.raises(StreamOverflowError, match="sublayer f of block 2"):
        ReversibleSequence(blocks)(torch.zeros(2))
    assert ReversibleSequence(blocks, fraction_bits=16)(torch.zeros(2)).tolist() == [6000, 6000]


@pytest.mark.parametrize("size", [1e-20, 1e-9, 1e-5, 1e-3, 1e4, 1e12])
@pytest.mark.parametrize("face", ["stack", "coupling"])
def test_the_grid_follows_the_size_of_the_input(face, size):
    f, g = (nn.Linear(8, 8, bias=False) for _ in "fg")
    x1, x2 = x = size * torch.randn(2, 4, 8)
    model = (
        ReversibleSequence([ReversibleBlock(f, g)])
        if face == "stack"
        else revformer.AdditiveCoupling(f, g, 0)
    )

    def scenario(model):
        y = torch.stack(model((x1, x2))) if face == "stack" else model(x)
        (y / size).square().sum().backward()
        return y / size

    y1 = x1 + f(x2)
    expected = torch.stack([y1, x2 + g(y1)]) / size
    torch.testing.assert_close(assert_modes_agree(model, scenario)[0], expected, atol=1e-5, rtol=0)


def test_a_norm_may_turn_a_tiny_input_into_ordinary_numbers():
    stack, x = make_stack(2, lambda: Mlp(dropout=0)), 1e-5 * torch.randn(4, 8)
    for block in stack:
        block.f.norm.eps = 1e-20
    torch.testing.assert_close(stack(x), plain_forward(stack, x))


def test_a_lazy_module_is_named_and_works_after_one_call():
    stack, x = ReversibleSequence([ReversibleBlock(nn.LazyLinear(8), Mlp())]), torch.randn(4, 8)
    with pytest.raises(ReplayError, match=r"LazyLinear has lazy parameters.*no_grad"):
        stack(x)
    with torch.no_grad():
        stack(x)
    assert_modes_agree(stack, lambda stack: stack(x).sum().backward())


def test_a_rewound_layer_that_changes_an_argument_in_place_is_named():
    class Adding(Mlp):
        def forward(self, x, total):
            total += super().forward(x)
            return x * total

    layer, x = revformer.rewind(Adding()), torch.randn(4, 8, requires_grad=True)
    with pytest.raises(ReplayError, match=r"\(Adding\) changes one of its arguments in place"):
        layer(x, x * 2)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("where", ["input", "sublayer"])
def test_values_that_are_not_finite_reach_the_loss_and_the_gradients(value, where):
    spoil = torch.zeros(4, 8).index_fill(0, torch.tensor([2]), value)
    stack = with_sublayer(lambda x: x + spoil if where == "sublayer" else x)
    loss = stack(spoil if where == "input" else torch.randn(4, 8)).sum()
    loss.backward()
    assert loss.isnan()
    assert all(p.grad.isnan().any() for p in stack[2].g.parameters())


UNREPEATABLE = {
    "python's random": lambda x: x * random.random(),
    "a tiny drift": lambda x: x + 1e-4 * random.random(),
    "a permutation": lambda x: x[random.sample(range(len(x)), len(x))],
    "other operations": lambda x: x.exp().log() if revformer.is_replaying() else x,
}


@pytest.mark.parametrize("memory", ["reversible", "checkpoint"])
@pytest.mark.parametrize("how", UNREPEATABLE)
def test_a_sublayer_that_does_not_repeat_itself_is_named(how, memory):
    random.seed(0)
    stack = with_sublayer(UNREPEATABLE[how], memory=memory)
    with pytest.raises(ReplayError, match=r'sublayer g of block 1 .*memory="store"'):
        stack(torch.randn(16, 8)).sum().backward()


class Gated(nn.Module):
    """`x + gate * inner(x)`, where `inner` may draw from a generator that is not replayed."""

    def __init__(self, gate, noise=0.0, trainable=True):
        super().__init__()
        self.inner, self.noise, self.generator = nn.Linear(8, 8), noise, torch.Generator()
        self.gate = nn.Parameter(torch.tensor(gate), requires_grad=trainable)

    def forward(self, x):
        keep = torch.rand(x.shape, generator=self.generator) >= self.noise
        return x + self.gate * (self.inner(x).tanh() * keep)


@pytest.mark.parametrize("memory", ["reversible", "checkpoint"])
@pytest.mark.parametrize(("gate", "trainable"), [(1e-9, True), (0.0, True), (1e-9, False)])
@pytest.mark.parametrize("change", ["weights", "weights' data", "generator"])
def test_a_gate_near_zero_hides_no_difference_between_the_runs(change, gate, trainable, memory):
    stack = make_stack(2, lambda: Gated(gate, 0.1 * (change == "generator"), trainable))
    stack.memory = memory
    stack[1].f.inner.weight.requires_grad_(change != "weights' data")
    loss = stack(torch.randn(4, 16, 8)).square().sum()
    with torch.no_grad():
        if change == "weights":
            stack[1].f.inner.weight[3, 3] += 1e-4
        elif change == "weights' data":
            stack[1].f.inner.weight.data += 0.1
    with pytest.raises(ReplayError, match="block 1"):
        loss.backward()


def test_weights_may_change_that_the_pass_did_not_use_or_that_it_changes_itself():
    class Renormalising(Mlp):
        def __init__(self):
            super().__init__()
            self.spare, self.table = nn.Linear(1, 1), nn.Embedding(1, 8, max_norm=100)

        def forward(self, x):
            return super().forward(x) + self.table(torch.tensor(0))

    def scenario(stack):
        loss = stack(stack(x)).sum()
        nn.init.zeros_(stack[0].f.spare.weight)
        loss.backward()

    x = torch.randn(4, 8)
    assert_modes_agree(make_stack(2, Renormalising), scenario)


def test_it_is_caught_when_the_backward_pass_stops_early():
    stack = with_sublayer(UNREPEATABLE["python's random"])
    with pytest.raises(ReplayError, match="block 1"):
        torch.autograd.grad(stack(torch.randn(4, 8)).sum(), stack[1].f.up.weight)


def test_weights_changed_before_the_backward_pass_are_caught():
    stack = make_stack()
    loss = stack(torch.randn(4, 8)).sum()
    stack[1].f.down.weight.data += 0.01
    with pytest.raises(ReplayError, match="sublayer f of block 1"):
        loss.backward()


@pytest.mark.parametrize("memory", ["reversible", "store"])
def test_changing_a_saved_tensor_in_place_is_an_error_as_in_autograd(memory):
    stack = with_sublayer(lambda x: x.sigmoid().mul_(2), memory=memory)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stack(torch.randn(4, 8)).sum().backward()


@pytest.mark.parametrize("block", [0, 2])
@pytest.mark.parametrize(
    "change",
    [
        lambda y1, y2: (y1 + 1, y2),
        lambda y1, y2: (y1.bfloat16() + 1, y2.bfloat16()),
        lambda y1, y2: (y1.bfloat16(), y2.bfloat16().mul_(2)),
        lambda y1, y2: (y1.bfloat16(), y2 + 1),
        lambda y1, y2: (y1.T, y2),
        lambda y1, y2: (y1[:1], y2),
    ],
)
def test_a_hook_that_changes_the_streams_is_refused(change, block):
    stack = make_stack()
    stack[block].register_forward_hook(lambda module, args, out: change(*out))
    with pytest.raises(ReplayError, match="A hook changed the streams"), torch.autocast("cpu"):
        stack(torch.randn(8, 8))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: with_sublayer(lambda y: (y, y))(x), "block 1 .* returned a tuple"),
        (lambda x: with_sublayer(lambda y: y[:, :3])(x), r"block 1 .* shape \(4, 3\)"),
        (lambda x: make_stack()(x.long()), "embed it first"),
        (lambda x: make_stack()(x, [{}]), "1 entries for 3 blocks"),
        (lambda x: make_stack().inverse(x), "two streams"),
        (lambda x: make_stack(memory="stored"), "reversible, checkpoint, store"),
        (lambda x: make_stack(fraction_bits=40), "0 to 30"),
        (lambda x: ReversibleSequence([Mlp()]), r"ReversibleBlock\(f, g\)"),
        (lambda x: ReversibleBlock(torch.sin, Mlp()), "nn.Module"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(torch.randn(4, 8))


def test_unused_parameters_are_named():
    model = nn.ModuleDict({"stack": make_stack(), "spare": nn.Linear(2, 2), "frozen": Mlp()})
    model["frozen"].requires_grad_(False)
    loss = model["stack"](torch.randn(4, 8)).sum()
    assert revformer.unused_parameters(model, loss) == ["spare.weight", "spare.bias"]
    assert revformer.unused_parameters(model, [loss, model["spare"].bias]) == ["spare.weight"]


def test_verify_passes_an_exact_model_and_leaves_it_as_it_was():
    model, x = nn.Sequential(nn.BatchNorm1d(8), make_stack(memory="checkpoint")), torch.randn(4, 8)
    before = torch.get_rng_state(), {k: v.clone() for k, v in model.state_dict().items()}
    result = revformer.verify(model, lambda m: m(x).square().sum())
    assert result
    assert "bit for bit" in str(result)
    assert_equal((torch.get_rng_state(), dict(model.state_dict())), before)
    assert model[1].memory == "checkpoint"
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_reports_the_error_of_float_streams():
    x = torch.randn(4, 8)
    result = revformer.verify(make_stack(12, exact=False), lambda m: m(x).square().sum())
    assert not result
    assert 0 < result.max_error < 1e-3
    assert "blocks." in str(result)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 5), (7, 9, 30), (2, 8, 100, 64), (5000,)])
def test_a_gpus_sample_is_spread_over_its_tensor_whatever_the_strides(shape):
    x = torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)
    backwards = list(range(x.dim()))[::-1]
    layouts = (
        x,
        x.permute(backwards).contiguous().permute(backwards),
        torch.stack([-x, x], -1)[..., 1],
    )
    first, *others = (_cube(y).contiguous().view(torch.float32).flatten() for y in layouts)
    assert_equal(others, [first] * 2)
    assert len(first.unique()) == min(64, x.numel())
    assert first.max() >= 0.4 * x.max()
