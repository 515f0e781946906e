"""`rewind` on plain PyTorch modules. The oracle is the same model without it."""

import copy
import gc
import pickle
import random
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.func import functional_call

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer import ConfigError, ReplayError, RevformerError, rewind, undo_rewind
from revformer.reversible.layers import rewound_layers
from revformer.reversible.replay import module_state
from tests.support import Lambda, Mlp, assert_equal, grads, make_stack


class Layer(Mlp):
    def forward(self, x, context=None, mask=None):
        return x + super().forward(x, context, mask)


class Model(nn.Module):
    def __init__(self, depth=7, dim=8):
        super().__init__()
        self.embedding = nn.Linear(dim, dim)
        self.layers = nn.ModuleList(Layer(dim) for _ in range(depth))

    def forward(self, x, **kwargs):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x, **kwargs)
        return x


class Cell(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.lstm, self.dropout = nn.LSTMCell(dim, dim), nn.Dropout(0.2)

    def forward(self, x, state):
        return self.lstm(self.dropout(x), state)


def data(*shape):
    return torch.randn(shape or (2, 5, 8), generator=torch.Generator().manual_seed(0))


def outcome(model, scenario):
    torch.manual_seed(1)
    result = scenario(model)
    return [result, grads(model), dict(model.named_buffers()), torch.rand(3)]


def assert_unchanged(model, scenario, counts=(None, 1, 2, 100), **options):
    expected = outcome(copy.deepcopy(model), scenario)
    assert expected[0] is not None or any(g is not None and g.any() for g in expected[1].values())
    for snapshots in counts:
        rewound = rewind(copy.deepcopy(model), snapshots=snapshots, **options)
        assert_equal(outcome(rewound, scenario), expected)


def step(model):
    model(data()).square().mean().backward()


def count_runs(layers):
    runs = Counter()
    for index, layer in enumerate(layers):
        layer.register_forward_hook(lambda *_, index=index: runs.update([index]))
    return runs


def under_autocast(model):
    with torch.autocast("cpu"):
        with torch.no_grad():
            model(data())
        if torch.__version__ < "2.13":  # whose plain model would reuse casts that have no graph
            torch.clear_autocast_cache()
        loss = model(data()).float().square().mean()
    loss.backward()


def with_frozen_bottom(model):
    for module in model.embedding, *model.layers[:2]:
        module.requires_grad_(False)
    step(model)


def for_some_weights_and_then_others(model):
    loss = model(data()).square().mean()
    late = torch.autograd.grad(loss, model.layers[5].up.weight, retain_graph=True)
    loss.backward(inputs=[model.layers[1].up.weight], retain_graph=True)
    loss.backward()
    return late


def with_a_gradient_penalty(model):
    x = data().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()


def two_forward_passes(model):
    first, second = model(data()).square().mean(), model(2 * data()).square().mean()
    first.backward()
    second.backward()


def on_its_own_output(model):
    x = data()
    for layer in [*model.layers] * 3:
        x = layer(x)
    x.square().mean().backward()


def with_a_context(model):
    context = model.embedding(data(2, 3, 8))
    model(data(), context=context).square().mean().backward()


def with_losses_on_the_way(model):
    x, loss = data(), 0
    for layer in model.layers:
        x = layer(x)
        loss = loss + x.square().mean()
    loss.backward()


def changed_before_backward(model):
    mask, x = torch.ones(2, 5), data()
    loss = model(x, mask=mask.clone()).square().mean()
    model.eval()
    loss.backward()


def skipping_layers(model):
    x = data()
    for layer in model.layers:
        x = x if torch.rand(()) < 0.4 else layer(x)
    x.square().mean().backward()


def changing_the_stream_between_layers(model):
    x = data()
    for index, layer in enumerate(model.layers):
        x = layer(x)
        x = x.mul_(0.5) if index % 3 == 0 else x.flip(0) if index % 3 == 1 else x
    x.square().mean().backward()


def with_other_weights(model):
    weights = {n: (2 * p).detach().requires_grad_() for n, p in model.named_parameters()}
    loss = functional_call(model, weights, (data(),)).square().mean()
    return torch.autograd.grad(loss, list(weights.values()))


def under_torch_func(model):
    weights = dict(model.eval().named_parameters())
    return torch.func.grad(lambda w: functional_call(model, w, (data(),)).square().mean())(weights)


def in_truncated_passes(model):
    x, optimizer = data(), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        x = x.detach()
        for layer in model.layers:
            x = layer(x)
        x.square().mean().backward(retain_graph=True)
        optimizer.step()


SCENARIOS = [
    step, under_autocast, with_frozen_bottom, for_some_weights_and_then_others,
    with_a_gradient_penalty, two_forward_passes, on_its_own_output, with_a_context,
    with_losses_on_the_way, changed_before_backward, skipping_layers,
    changing_the_stream_between_layers, with_other_weights, under_torch_func, in_truncated_passes,
]  # fmt: skip


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_any_number_of_snapshots_gives_the_bits_of_the_plain_model(scenario):
    assert_unchanged(Model(), scenario)


def test_a_mask_that_is_refilled_before_backward_changes_nothing():
    def scenario(model, refill=False):
        mask = torch.ones(2, 5, dtype=torch.bool)
        loss = model(data(), mask=mask).square().mean()
        mask.fill_(not refill)
        loss.backward()

    model = Model()
    expected = outcome(copy.deepcopy(model), scenario)
    assert_equal(outcome(rewind(model), lambda model: scenario(model, True)), expected)


def test_layers_may_work_in_place_and_statistics_advance_once():
    def unit():
        return nn.Linear(8, 8), nn.BatchNorm1d(5), nn.ReLU(True), nn.Identity(), nn.Dropout(0.1)

    def scenario(model):
        model(data().requires_grad_() * 2).square().mean().backward()

    assert_unchanged(nn.Sequential(nn.Dropout(0.1, True), *unit(), *unit(), *unit()), scenario)


def test_torchs_own_encoder_is_found_and_unchanged(caplog):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert_unchanged(nn.TransformerEncoder(layer, 5), step)
    assert "TransformerEncoder: rewinding 5 x TransformerEncoderLayer from 2 snap" in caplog.text


def roll_out(cell, length, batch=2):
    x = data(batch, 8)
    state = torch.zeros(batch, 8), torch.zeros(batch, 8)
    for _ in range(length):
        state = cell(x, state)
    state[0].square().mean().backward()


@pytest.mark.parametrize("length", [1, 2, 40])
def test_a_cell_in_a_loop_is_unchanged(length):
    assert_unchanged(Cell(), lambda cell: roll_out(cell, length))


@pytest.mark.parametrize("depth", [2, 10, 11, 30])
def test_by_default_no_layer_runs_more_than_three_times_and_one_snapshot_fewer_would(depth, caplog):
    def most_runs(snapshots):
        model = rewind(Model(depth), snapshots=snapshots)
        runs = count_runs(layer.up for layer in model.layers)
        step(model)
        return max(runs.values())

    assert most_runs(None) <= 3
    default = int(caplog.messages[0].split("from ")[1].split()[0])
    assert default == 1 or most_runs(default - 1) > 3
    assert most_runs(depth) == 2


def test_by_default_no_iteration_of_a_loop_runs_more_than_three_times():
    class Counting(nn.Linear):
        def forward(self, x, number):
            runs[number] += 1
            return super().forward(x).tanh()

    cell, x, runs = rewind(Counting(8, 8)), data(), Counter()
    for number in range(150):
        x = cell(x, number)
    x.sum().backward()
    assert max(runs.values()) == 3


def test_hooks_on_a_layer_run_once():
    model = rewind(Model())
    runs = count_runs(model.layers)
    step(model)
    assert set(runs.values()) == {1}


def peak_of(model, work):
    work(model)  # allocates the gradients
    return peak_tensor_bytes(lambda: work(model))


def large_step(model):
    model(data(64, 64, 8)).square().mean().backward()


def test_memory_does_not_grow_with_depth_or_with_the_length_of_a_loop():
    def with_mask(model):
        model(data(64, 64, 8), mask=torch.ones(64, 64)).square().mean().backward()

    shallow, deep = (peak_of(rewind(Model(n), snapshots=3), with_mask) for n in (6, 24))
    assert deep < 1.1 * shallow < peak_of(Model(6), with_mask) / 2
    cell = rewind(Cell(), snapshots=4)
    short, long = (peak_of(cell, lambda cell, n=n: roll_out(cell, n, 8192)) for n in (8, 32))
    assert long < 1.1 * short


def test_a_budget_is_kept_and_used():
    state = data(64, 64, 8).nbytes
    budgets = 22 * state, 34 * state
    small, large = (peak_of(rewind(Model(40), memory_budget=b), large_step) for b in budgets)
    assert small <= budgets[0] < large <= budgets[1]
    with pytest.warns(UserWarning, match="too small"):
        large_step(rewind(Model(), memory_budget="2kB"))


def test_a_large_budget_lets_the_last_layers_run_once_and_changes_no_bit():
    expected, once = outcome(model := Model(20), large_step), []
    for states in 60, 130, 900:
        budget = states * data(64, 64, 8).nbytes
        rewound = rewind(copy.deepcopy(model), memory_budget=budget)
        rewound.zero_grad()
        runs = count_runs(next(layer.children()) for layer in rewound.layers)
        assert_equal(outcome(rewound, large_step), expected)
        once.append(sum(count == 1 for count in runs.values()))
        assert [runs[n] for n in range(20)] == [2] * (20 - once[-1]) + [1] * once[-1]
        assert peak_of(rewound, large_step) <= budget
    assert once[0] < once[1] < once[2] == 20


def test_a_forward_pass_without_backward_holds_nothing():
    model, inputs = rewind(Model(), snapshots=100), []
    for layer in model.layers[1:]:
        layer.register_forward_pre_hook(
            lambda _, x: inputs.append(weakref.ref(x[0].untyped_storage()))
        )
    gc.disable()
    try:
        y = model(data())
        assert all(reference() is not None for reference in inputs)
        del y
        with torch.no_grad():
            model(data())
        assert all(reference() is None for reference in inputs)
    finally:
        gc.enable()


def test_copies_and_pickles_are_rewound_models_of_their_own():
    model = rewind(Model(), snapshots=1)
    loss = model(data()).sum()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    loss.backward()
    model.zero_grad()
    expected = outcome(undo_rewind(model), step)
    for twin in copies:
        runs = count_runs([twin.layers[0].up])
        assert_equal(outcome(twin, step), expected)
        assert runs[0] > 3


def test_a_replica_of_data_parallel_runs_its_own_weights():
    layer = rewind(nn.Linear(8, 8, bias=False))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * layer.weight, None
    assert_equal(replica(data()), 2 * layer(data()))


def test_the_model_keeps_its_class_and_state_and_undoing_leaves_no_trace():
    model = Model()
    before = [set(vars(module)) for module in model.modules()], list(model.state_dict())
    assert rewind(rewind(model)) is model
    assert (type(model.layers[0]), list(model.state_dict())) == (Layer, before[1])
    loss = model(data()).sum()
    assert [set(vars(module)) for module in undo_rewind(model).modules()] == before[0]
    loss.backward()
    runs = count_runs([model.layers[0].up])
    step(model)
    assert runs[0] == 1


def test_verify_compares_with_stored_activations():
    model = rewind(Model())
    runs = count_runs([model.layers[-1].up])
    assert revformer.verify(model, lambda model: model(data()).square().mean())
    assert runs[0] == 2 + 1


def test_compiled_parts_repeat_their_dropout_and_compile_once():
    compiled = []

    def backend(graph, _):
        compiled.append(graph)
        return graph

    torch.compiler.reset()
    model = Model()
    expected = outcome(copy.deepcopy(model), step)
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward, backend=backend)
    whole = torch.compile(rewind(model), backend="eager")
    assert_equal(outcome(model, lambda _: step(whole)), expected)
    count = len(compiled)
    step(whole)
    assert 0 < count == len(compiled)


def test_the_layers_inside_a_wrapper_are_found_and_a_model_without_any_is_told(caplog):
    wrapped = rewind(nn.Sequential(Model(), nn.Tanh(), nn.Linear(8, 2)))
    assert [f.module for f in rewound_layers(wrapped)] == [*wrapped[0].layers]
    repeated = rewind(nn.Sequential(nn.Linear(8, 8), Model(), Model()))
    assert [f.module for f in rewound_layers(repeated)] == [*repeated]
    assert "saves nothing" not in caplog.text
    rewind(nn.Sequential(Layer()))
    assert "saves nothing" in caplog.text


def private_dropout(x):
    return x * (torch.rand(len(x), 1, 1, generator=torch.Generator().manual_seed(next(SEEDS))))


SEEDS = iter(range(10**6))


@pytest.mark.parametrize("snapshots", [1, 9])
@pytest.mark.parametrize("noise", [lambda x: (x * random.random()).sin(), private_dropout])
def test_a_layer_that_does_not_repeat_itself_is_named(noise, snapshots):
    model = nn.Sequential(Layer(), nn.Sequential(Layer(), Lambda(noise)), Layer())
    with pytest.raises(ReplayError, match=r"Layer \d \(\w+\) did not repeat"):
        step(rewind(model, snapshots=snapshots))


def test_a_step_before_backward_is_refused():
    model = rewind(Model())
    loss = model(data()).sum()
    with torch.no_grad():
        model.layers[2].up.weight += 1
    with pytest.raises(ReplayError, match=r"Layer 2 .* modified by an inplace"):
        loss.backward()


def test_quantised_weights_are_never_copied(monkeypatch):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.ones(8, 8192, dtype=torch.int8))

        def forward(self, x):
            return (x @ self.weight[:, :8].float()).sin()

    monkeypatch.setattr(module_state, "copy_of", None)
    assert_unchanged(nn.Sequential(Layer(), Quantised(), Quantised()), step)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rewind("gpt2"), "takes an nn.Module"),
        (lambda: rewind(Model(), snapshots=0), "use 1 or more"),
        (lambda: rewind(Model(), snapshots=2.5), "no whole number"),
        (lambda: rewind(Model(), snapshots=2, memory_budget="1GB"), "only one"),
        (lambda: rewind(Model(), layers=[Layer()]), "no part of this Model"),
        (lambda: rewind(Model(), layers="layers"), "str cannot be rewound"),
        (lambda: rewind(Model(), layers=[]), "no layers"),
        (lambda: rewind(make_stack()), "already rebuild"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(RevformerError, match=message):
        call()


def test_a_refused_call_leaves_the_earlier_one_in_place():
    model = rewind(Model())
    with pytest.raises(ConfigError):
        rewind(model, memory_budget="much")
    assert revformer.verify(model, lambda model: model(data()).sum())
