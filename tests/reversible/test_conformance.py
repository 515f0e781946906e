"""Every face of the engine, in every situation, against plain autograd."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import revformer
from revformer import RevformerError
from revformer.reversible.replay.saved import effective_memory, is_nested
from revformer.training.distributed.launch import launch
from tests.reversible.faces import DIM, FACES, Layer, build, inputs
from tests.support import assert_equal, grads, relative_error

every_face = pytest.mark.parametrize("face", FACES)
EVERYTHING = "dropout tied buffers auxiliary"


def loss_of(model, x, call=None):
    with revformer.auxiliary_losses() as extra:
        loss = (call or model)(x)
    return loss + sum(extra)


def backward(model):
    model.backward(loss_of(model, x := inputs().requires_grad_()))
    return {"input": x.grad}


def autocast(model):
    with torch.autocast("cpu"):
        loss = loss_of(model, inputs())
    model.backward(loss)


def outside_tensors(model):
    leaf = torch.full((DIM,), 0.1, requires_grad=True)
    derived = leaf.exp()
    for number, layer in enumerate(m for m in model.modules() if isinstance(m, Layer)):
        layer.outside = derived if number % 2 else leaf
    return backward(model) | {"leaf": leaf.grad}


def accumulation(model):
    """Also two forward passes before either's backward, and a change of mode in between."""
    first, second = (loss_of(model, inputs(seed)) for seed in (1, 2))
    model.eval()
    model.backward(first)
    model.backward(second)
    model.train()
    return backward(model)


def autograd_grad(model):
    x, weights = inputs().requires_grad_(), dict([*model.named_parameters()][-3:])
    found = torch.autograd.grad(loss_of(model, x), [x, *weights.values()])
    assert all(grad is None for grad in grads(model).values())
    return dict(zip(["input", *weights], found, strict=True))


def second_derivative(model):
    x = inputs().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (slope,) = torch.autograd.grad(loss_of(model, x), x, create_graph=True)
        slope.square().sum().backward()
    return {"input": x.grad}


def outcome(face, features, scenario, way):
    model = build(face, features, way)
    gradients = (scenario(model) or {}) | grads(model)
    return gradients, dict(model.named_buffers()), torch.rand(3)


def assert_conforms(face, features, scenario, tolerance=1e-4):
    ours, plain = (outcome(face, features, scenario, way) for way in ("ours", "plain"))
    assert [name for name, grad in ours[0].items() if grad is None] == [
        n for n, g in plain[0].items() if g is None
    ]
    assert relative_error(ours[0], plain[0]) < tolerance
    assert_equal(ours[1:], plain[1:])
    if FACES[face].is_exact:
        assert_equal(ours, outcome(face, features, scenario, "stored"))


@every_face
@pytest.mark.parametrize("features", [*EVERYTHING.split(), EVERYTHING])
def test_a_layer_may_have(features, face):
    assert_conforms(face, features, backward)


@every_face
@pytest.mark.parametrize("scenario", [outside_tensors, accumulation])
def test_training_may_use(scenario, face):
    assert_conforms(face, EVERYTHING, scenario)


@every_face
def test_autocast_is_replayed(face):
    """Integer streams round otherwise than floats, and bf16 magnifies that."""
    assert_conforms(face, EVERYTHING, autocast, tolerance=2e-2)


@every_face
@pytest.mark.parametrize("scenario", [autograd_grad, second_derivative])
def test_gradients_may_be_taken_by(scenario, face):
    if face != "Cached":
        assert_conforms(face, EVERYTHING, scenario)
        return
    # It keeps no graph, so autograd cannot know what its outputs depend on.
    model = build(face, EVERYTHING, "ours")
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        scenario(model)
    with pytest.raises(RevformerError, match=r"only cached_backward\(loss\) reaches"):
        loss_of(model, inputs()).backward()


@every_face
def test_an_auxiliary_loss_that_nothing_collects_is_an_error(face):
    model = build(face, "auxiliary", "ours")
    with pytest.raises(RevformerError, match=r"revformer\.auxiliary_losses\(\)"):
        model(inputs())
    with torch.no_grad():
        assert model(inputs()).isfinite()


def shard(model):
    for unit in model.units():
        fully_shard(unit)
    return model.wrapped(fully_shard)


def two_steps(face, wrapper, ranks):
    """Each of `ranks` takes two micro-batches a step. Returns the last gradients."""
    model = build(face, "dropout auxiliary", "plain" if wrapper is None else "ours")
    call = {"DDP": lambda: model.wrapped(DistributedDataParallel), "FSDP2": lambda: shard(model)}
    call = call[wrapper]() if wrapper else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        for rank, part in itertools.product(ranks, range(2)):
            torch.manual_seed(seed := 4 * step + 2 * rank + part)
            model.backward(loss_of(model, inputs(seed), call) / len(ranks))
        optimizer.step()
    return {n: g.full_tensor() if wrapper == "FSDP2" else g for n, g in grads(model).items()}


def on_each_rank():
    cells = itertools.product(FACES, ["DDP", "FSDP2"])
    return {cell: two_steps(*cell, [dist.get_rank()]) for cell in cells}


@pytest.fixture(scope="module")
def on_two_ranks():
    return launch(on_each_rank, 2)


@every_face
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_two_ranks_get_the_gradients_of_one_plain_process(wrapper, face, on_two_ranks):
    assert relative_error(on_two_ranks[face, wrapper], two_steps(face, None, [0, 1])) < 1e-4


def interrupted(work, calls):
    """Whether a KeyboardInterrupt has ended `work` within the engine, after so many calls there."""
    left = itertools.count(calls, -1)

    def strike(frame, event, _):
        is_ours = "revformer/reversible" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(left) == 0:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.slow
@every_face
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_no_trace(face):
    model, x = build(face, "dropout tied", "ours"), inputs()

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        model.backward(model(x))
        return grads(model)

    expected = step()
    for calls in itertools.accumulate(itertools.count(1, 2)):
        if not interrupted(step, calls):
            break
        assert (torch.is_grad_enabled(), torch.is_autocast_cache_enabled()) == (True, True)
        assert (revformer.is_replaying(), is_nested()) == (False, False)
        assert effective_memory("reversible") == "reversible"
    assert calls > 1000
    assert_equal(step(), expected)
