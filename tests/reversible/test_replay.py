"""Whatever happens around or between the two runs, the second repeats the first."""

import copy
import gc
import io
import pickle
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import revformer
from revformer import ReversibleBlock, ReversibleSequence
from revformer.reversible.sources.streams import Streams
from tests.support import (
    Mlp,
    assert_equal,
    assert_modes_agree,
    grads,
    make_stack,
    plain_forward,
    relative_error,
    run_in_mode,
    set_memory,
)


@pytest.fixture
def x():
    return torch.randn(2, 5, 8)


@pytest.mark.parametrize("in_forward", [True, False])
def test_the_second_run_has_the_autocast_state_of_the_first(in_forward, device):
    x = torch.randn(2, 5, 8)

    def scenario(stack):
        with torch.autocast(device, torch.bfloat16, enabled=in_forward):
            loss = stack(x).square().sum()
        with torch.autocast(device, torch.bfloat16, enabled=not in_forward):
            loss.backward()

    assert_modes_agree(make_stack(), scenario)


def test_a_pass_without_gradients_leaves_no_cached_weights_behind(x):
    def scenario(stack):
        with torch.autocast("cpu"):
            with torch.no_grad():
                stack(x)
            stack(x).sum().backward()

    _, gradients, *_ = assert_modes_agree(make_stack(), scenario)
    assert all(gradient is not None for gradient in gradients.values())


def test_blocks_get_gradients_when_only_an_adapter_is_trainable(x):
    stack = make_stack(4).requires_grad_(False)
    stack[1].g.up.requires_grad_(True)
    ours = assert_modes_agree(stack, lambda s: s(x).sum().backward())
    plain = run_in_mode(stack, "store", lambda s: plain_forward(s, x).sum().backward())
    assert relative_error(ours[1], plain[1]) < 1e-4


def test_the_choice_of_attention_kernel_is_replayed(x):
    def scenario(model):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(x).sin().sum()
        loss.backward()

    assert_modes_agree(revformer.Reformer(8, 2, 2, pattern=["full"]), scenario)


def test_a_second_backward_pass_fails_as_it_does_for_any_module(x):
    loss = make_stack()(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("order", [(0, 1), (1, 0), None])
def test_two_forward_passes_keep_their_own_state(order, x):
    def scenario(stack):
        losses = [stack(x).square().sum(), stack(x[:1, :3] * 2).square().sum()]
        for loss in [losses[i] for i in order] if order else [sum(losses)]:
            loss.backward()

    assert_modes_agree(make_stack(), scenario)


def test_a_context_shared_by_all_blocks_gets_its_whole_gradient(x):
    def scenario(model, forward=ReversibleSequence.__call__):
        context = forward(model[0], x.flip(1))
        forward(model[1], x, {"context": context}).square().sum().backward()

    model = nn.ModuleList([make_stack(), make_stack()])
    ours = assert_modes_agree(model, scenario)
    plain = run_in_mode(model, "store", lambda m: scenario(m, plain_forward))
    assert relative_error(ours[1], plain[1]) < 1e-4


class Penalised(Mlp):
    def forward(self, x):
        out = super().forward(x)
        self.penalty = out.square().mean()
        revformer.add_auxiliary_loss(self.penalty)
        return out


@pytest.mark.parametrize("main_weight", [1, None])
def test_a_loss_taken_inside_a_block_gets_its_whole_gradient(main_weight, x):
    def scenario(stack, forward=ReversibleSequence.__call__):
        with revformer.auxiliary_losses() as extra:
            main = forward(stack, x).sum()
            (extra[1] + extra[3] + (main if main_weight else 0)).backward()
        assert len(extra) == 6
        assert stack[0].g.penalty == extra[1]

    stack = make_stack(3, Penalised)
    ours = assert_modes_agree(stack, scenario)
    plain = run_in_mode(stack, "store", lambda s: scenario(s, plain_forward))
    assert relative_error(ours[1], plain[1]) < 1e-4


def test_passes_over_separate_parts_of_a_graph_may_come_in_any_order(x):
    def scenario(stack):
        with revformer.auxiliary_losses() as extra:
            stack(x)
        return [torch.autograd.grad(extra[2 * i], stack[i].f.up.weight) for i in (0, 2, 1)]

    assert_modes_agree(make_stack(3, Penalised), scenario)


def test_is_replaying_tells_the_runs_apart(x):
    stack, answers = make_stack(1), []
    stack[0].f.register_forward_hook(lambda *_: answers.append(revformer.is_replaying()))
    stack(x).sum().backward()
    assert (answers, revformer.is_replaying()) == ([False, True], False)


def test_an_operation_that_saves_its_noise_before_it_draws_it_is_replayed(x):
    stack = make_stack(2, lambda: nn.Sequential(nn.Linear(8, 8), nn.RReLU()))
    assert_modes_agree(stack, lambda model: model(x).sum().backward())


class Counting(nn.Module):
    """Its output depends on state that each call changes: in place, by rebinding and in Python."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(5), 0
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.register_buffer("large", torch.zeros(100_000))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.large += 1
        self.mean = 0.9 * self.mean + x.detach().mean()
        return self.linear(self.norm(x)) / self.calls + self.large[:8] / 10 + self.mean / 10


def test_buffers_and_counters_advance_once(x):
    def scenario(stack):
        (stack(x).square().sum() + stack(x * 2).sum()).backward()
        return stack[0].f.calls

    calls, _, buffers, _ = assert_modes_agree(make_stack(2, Counting), scenario)
    assert calls == buffers["blocks.0.f.norm.num_batches_tracked"] == 2


class Projecting(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(8, 8))
        self.gate = torch.rand(8)

    def forward(self, x, mask):
        return super().forward(x @ (self.projection / 3), mask=mask) * self.gate


CHANGES = {
    "eval": lambda stack, kwargs: stack.eval(),
    "freeze": lambda stack, kwargs: stack[0].f.up.requires_grad_(False),
    "unfreeze": lambda stack, kwargs: stack.requires_grad_(True),
    "dropout rate": lambda stack, kwargs: setattr(stack[0].f.dropout, "p", 0.9),
    "new mask": lambda stack, kwargs: kwargs.update(mask=~kwargs["mask"]),
    "mask refilled": lambda stack, kwargs: kwargs["mask"].fill_(False),
    "new attribute": lambda stack, kwargs: setattr(stack[1].g, "gate", torch.rand(8)),
    "new buffer": lambda stack, kwargs: setattr(stack[1].f, "projection", torch.randn(8, 8)),
    "buffer refilled": lambda stack, kwargs: stack[1].f.projection.normal_(),
    "memory mode": lambda stack, kwargs: setattr(stack, "memory", "store"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_forward_and_backward_do_not_reach_the_second_run(change, x):
    def scenario(stack):
        stack[1].f.down.requires_grad_(False)
        kwargs = {"mask": torch.rand(2, 5) < 0.7}
        loss = stack(x, kwargs, kwargs).square().sum()
        CHANGES[change](stack, kwargs)
        loss.backward()
        return [m.training for m in stack.modules()], [p.requires_grad for p in stack.parameters()]

    assert_modes_agree(make_stack(2, Projecting), scenario)


class Switched(Mlp):
    """Keeps what decides its output in containers, as peft does with its active adapters."""

    def __init__(self):
        super().__init__()
        self.active, self.off, self.shift, self.act = ["tanh"], set(), (1, 2), torch.sin
        self.scaling = {"tanh": [0.5], "cos": [2.0]}
        self.options, self.seen = SimpleNamespace(gain=torch.ones(8)), deque(maxlen=3)
        self.mine = self.theirs = {}

    def forward(self, x):
        self.seen.append(x.detach().mean())
        self.mine["x"] = super().forward(x) + sum(self.seen) / 10 + self.shift[0]
        names = [name for name in self.active if name not in self.off]
        out = sum(getattr(self.theirs["x"], name)() * self.scaling[name][0] for name in names)
        return self.act(out * self.options.gain)


SWITCHES = {
    "new list": lambda module: setattr(module, "active", ["cos"]),
    "longer list": lambda module: module.active.append("cos"),
    "set": lambda module: module.off.add("tanh"),
    "list in a dict": lambda module: module.scaling["tanh"].insert(0, 3.0),
    "tuple": lambda module: setattr(module, "shift", (5, 6)),
    "namespace": lambda module: setattr(module.options, "gain", torch.rand(8)),
    "function": lambda module: setattr(module, "act", torch.cos),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_second_run_sees_containers_as_the_first_did_and_leaves_them_alone(switch, x):
    def scenario(stack):
        loss = stack(stack(x)).square().sum()
        SWITCHES[switch](module := stack[0].f)
        before = repr(vars(module))
        loss.backward()
        assert repr(vars(module)) == before
        return list(module.seen)

    assert_modes_agree(make_stack(2, Switched), scenario)


@pytest.fixture
def tapes(monkeypatch):
    """The tapes that are alive, with the collector of cycles switched off."""
    alive, original = weakref.WeakSet(), Streams.start
    monkeypatch.setattr(
        Streams, "start", lambda self, *args: alive.add(self) or original(self, *args)
    )
    make_stack()(torch.randn(1, 8))  # first use imports, and import errors hold frames
    gc.collect()
    gc.disable()
    yield alive
    gc.enable()


def test_a_tape_lives_exactly_as_long_as_its_graph_needs_it(tapes, x):
    stack = make_stack()
    y = stack(x, {"context": x.clone().requires_grad_() * 2})
    assert len(tapes) == 1
    del y
    assert not tapes
    loss = stack(x).sum()
    loss.backward()
    assert not tapes


def test_results_kept_on_a_module_do_not_chain_up_old_graphs(tapes, x):
    stack = ReversibleSequence([ReversibleBlock(Penalised(), Penalised())] * 2)
    for _ in range(5):
        with revformer.auxiliary_losses():
            stack(x)
    assert len(tapes) == 1


@pytest.mark.parametrize(
    "keep",
    [
        lambda module, out: module.shared.update(out=out),
        lambda module, out: module.shared.update(out=(out, 1)),
        lambda module, out: module.shared.update(out=torch.distributions.Normal(out, 1)),
        lambda module, out: setattr(module, "last", [{"out": out}]),
        lambda module, out: setattr(module, "last", (out,)),
    ],
)
def test_results_kept_in_containers_do_not_either(keep, tapes, x):
    stack = make_stack(2)
    for block in stack:
        block.f.shared = {}
        block.f.register_forward_hook(lambda module, _, out: keep(module, out))
    for _ in range(5):
        stack(x)
    assert len(tapes) == 1


def test_a_result_that_sublayers_share_through_a_dict_ties_no_cycle(tapes, x):
    stack = make_stack(2)
    stack[0].f.shared = stack[1].g.shared = shared = {}
    stack[0].f.register_forward_hook(lambda _, __, out: shared.update(a=out, b=(out, out)))
    stack(x)
    shared.clear()
    assert not tapes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_no_tape_is_kept(mode, tapes, x):
    stack = make_stack().eval()
    with mode():
        y = stack(x)
    assert not tapes
    assert torch.equal(y, stack(x))


def test_dropped_layers_are_dropped_in_both_runs_and_get_zero_gradients(x):
    stack = make_stack(8, layer_dropout=0.5)
    _, gradients, *_ = assert_modes_agree(stack, lambda s: s(x).square().sum().backward())
    used = [bool(gradients[f"blocks.{i}.f.up.weight"].any()) for i in range(8)]
    assert 0 < sum(used) < 8
    torch.testing.assert_close(stack.eval()(x), plain_forward(stack, x), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["sublayers", "model", "step"])
def test_compiled_code_repeats_its_dropout_and_compiles_once(what, x):
    from torch._dynamo.testing import CompileCounterWithBackend

    def scenario(model):
        torch.compiler.reset()
        backend, counts = CompileCounterWithBackend("aot_eager"), []

        def step():
            model(x).square().sum().backward()

        if what == "step":
            step = torch.compile(step, backend=backend)
        for module in {"sublayers": [model[1][0].f, model[1][1].g], "model": [model]}.get(what, []):
            module.compile(backend=backend)
        for _ in range(3):
            step()
            counts.append(backend.frame_count)
        assert 0 < counts[0] == counts[2]

    assert_modes_agree(nn.Sequential(Mlp(), make_stack(2), Mlp()), scenario, ["reversible"])


def test_a_model_can_be_copied_and_saved_while_its_graph_is_alive(x):
    stack = make_stack().eval()
    y = stack(x)
    file = io.BytesIO()
    torch.save(stack.state_dict(), file)
    loaded = make_stack().eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in copy.deepcopy(stack), pickle.loads(pickle.dumps(stack)), loaded:
        assert torch.equal(other(x), y)
    y.sum().backward()


def test_functional_call_differentiates_the_weights_that_it_was_given(x):
    def scenario(stack):
        weights = {name: p * 1.5 for name, p in stack.named_parameters()}
        torch.func.functional_call(stack, weights, (x,)).square().sum().backward()

    assert_modes_agree(make_stack(), scenario)


def test_threads_replay_their_own_random_numbers(x):
    """As under DataParallel. The oracle applies the masks that each thread's first run drew."""

    def work(stack):
        masks = []

        def note(module, args, out):
            masks.extend([] if revformer.is_replaying() else [out.detach() != 0])

        oracle = copy.deepcopy(stack).eval()
        for ours, theirs in zip(stack.modules(), oracle.modules(), strict=True):
            if isinstance(ours, nn.Dropout):
                ours.register_forward_hook(note)
                theirs.register_forward_hook(lambda m, args, out: out * masks.pop(0) / 0.8)
        for _ in range(10):
            stack(x).square().sum().backward()
            plain_forward(oracle, x).square().sum().backward()
        return relative_error(grads(stack), grads(oracle))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, [make_stack(4) for _ in range(4)])) < 1e-4


@pytest.mark.cuda
def test_data_parallel_gives_the_gradients_of_store_mode(x):
    devices = list(range(torch.cuda.device_count())) * 2
    stack, results = make_stack(3, lambda: Mlp(dropout=0)).cuda(), []
    for memory in "reversible", "store":
        model = nn.DataParallel(set_memory(copy.deepcopy(stack), memory), devices[:2])
        model(x.cuda()).square().sum().backward()
        results.append(grads(model))
    assert_equal(*results)
