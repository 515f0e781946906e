import random

import pytest
import torch
from torch import nn

from benchmarks.measuring import peak_tensor_bytes
from revformer import Reformer, ReversibleBlock, ReversibleSequence
from tests.support import (
    Lambda,
    Mlp,
    assert_equal,
    assert_modes_agree,
    grads,
    make_stack,
    plain_forward,
    relative_error,
    run_in_mode,
)


class Router(nn.Module):
    """Hard routing, where the least change in the input picks other experts and shapes."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 2), nn.ModuleList([Mlp(), Mlp()])

    def forward(self, x):
        choice, out = (self.gate(x) + torch.randn(2)).argmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            out[choice == index] = expert(x[choice == index]).to(x.dtype)
        return out


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("sublayer", [Mlp, Router])
def test_all_modes_give_the_same_bits_at_depth_48(sublayer, dtype, device):
    x = torch.randn(2, 9, 8)

    def scenario(stack):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            y = stack(x)
        y.square().sum().backward()
        return y

    assert_modes_agree(make_stack(48, sublayer), scenario)


@pytest.mark.parametrize("exact", [True, False])
def test_gradients_are_those_of_plain_autograd(exact):
    stack, x = make_stack(12, exact=exact), torch.randn(2, 5, 8)
    ours = run_in_mode(stack, "reversible", lambda s: s(x).square().sum().backward())
    plain = run_in_mode(stack, "store", lambda s: plain_forward(s, x).square().sum().backward())
    assert relative_error(ours[1], plain[1]) < 1e-4


def test_first_and_second_derivatives_pass_gradcheck_in_float64():
    stack = make_stack(2, lambda: Mlp(4, dropout=0)).double()
    x, context = (torch.randn(1, 2, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for function in (lambda x, c: stack(x, {"context": c}), lambda x, c: stack.inverse((x, c))):
        assert torch.autograd.gradcheck(function, (x, context))
        assert torch.autograd.gradgradcheck(function, (x, context))


def test_inverse_undoes_forward_exactly():
    stack = make_stack(24).eval()
    pair = tuple((torch.randn(2, 3, 8) * 2**18).round() / 2**18 for _ in range(2))
    assert_equal(stack.inverse(stack(pair)), pair)


def test_a_block_alone_follows_its_equations():
    block, (x1, x2) = ReversibleBlock(Mlp(), Mlp()).eval(), torch.randn(2, 3, 8)
    y1 = x1 + block.f(x2)
    torch.testing.assert_close(block(x1, x2), (y1, x2 + block.g(y1)), atol=2e-5, rtol=0)


@pytest.mark.parametrize("chunks", [2, 3, 100])
def test_chunks_give_the_gradients_of_the_whole(chunks):
    stack, x = make_stack(3, lambda: Mlp(dropout=0)), torch.randn(2, 7, 8)
    whole = run_in_mode(stack, "store", lambda s: s(x).square().sum().backward())
    for block in stack:
        block.f_chunks = block.g_chunks = chunks
    chunked = assert_modes_agree(stack, lambda s: s(x).square().sum().backward())
    assert relative_error(chunked[1], whole[1]) < 1e-5


def peak(depth, chunks=1, retain_graph=False, autocast=False):
    stack, x = make_stack(depth, lambda: Mlp(32, dropout=0)), torch.randn(4, 512, 32)
    for block in stack:
        block.f_chunks = block.g_chunks = chunks

    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = stack(x).sum()
        loss.backward(retain_graph=retain_graph)

    step()
    return peak_tensor_bytes(step)


@pytest.mark.parametrize("options", [{}, {"retain_graph": True}, {"autocast": True}])
def test_memory_does_not_grow_with_depth(options):
    assert peak(24, **options) < 1.02 * peak(3, **options)


def test_chunks_save_memory():
    assert peak(3, chunks=8) < 0.7 * peak(3)


def test_each_sublayer_runs_twice_in_all():
    stack, calls = make_stack(4), []
    for block in stack:
        block.f.register_forward_hook(lambda *_: calls.append(1))
    stack(torch.randn(3, 8)).sum().backward()
    assert len(calls) == 8


@pytest.mark.parametrize("seed", range(40))
def test_random_stacks_agree_in_every_mode(seed):
    rng = random.Random(seed)
    dim, dtype = rng.choice([2, 5, 8]), rng.choice([torch.float32, torch.float64, torch.bfloat16])
    pool = [Mlp(dim, rng.choice([0, 0.3])) for _ in range(rng.randint(1, 5))]
    pool += [nn.Identity(), Lambda(torch.zeros_like), nn.Sequential(nn.ReLU(True), Mlp(dim))]
    blocks = [
        ReversibleBlock(pool[0], rng.choice(pool), g_chunks=rng.choice([1, 2])),
        *(ReversibleBlock(*rng.choices(pool, k=2)) for _ in range(rng.randint(0, 3))),
    ]
    stack = ReversibleSequence([blocks[0], *rng.choices(blocks, k=rng.randint(0, 5))]).to(dtype)
    for parameter in list(stack.parameters())[1:]:
        parameter.requires_grad_(rng.random() < 0.7)
    shapes = [(*rng.choices([1, 2, 5], k=rng.randint(1, 3)), dim) for _ in range(rng.randint(1, 3))]
    data = [(torch.randn(shape, dtype=dtype), rng.random() < 0.5) for shape in shapes]
    passes = [
        rng.sample(range(len(data)), rng.randint(1, len(data))) for _ in range(rng.randint(1, 3))
    ]
    autocast, twice = dtype == torch.float32 and rng.random() < 0.5, rng.random() < 0.5

    def scenario(stack):
        inputs = [x.clone().requires_grad_(needs_grad) for x, needs_grad in data]
        with torch.autocast("cpu", enabled=autocast):
            losses = [(stack(stack(x)) if twice else stack(x)).sin().sum() for x in inputs]
        for number, chosen in enumerate(passes, 1):
            sum(losses[i] for i in chosen).backward(retain_graph=number < len(passes))
        return losses, [x.grad for x in inputs]

    assert_modes_agree(stack, scenario)


def test_half_precision_weights_receive_their_own_dtype():
    stack, x = make_stack().half(), torch.randn(2, 3, 8).half()
    _, gradients, *_ = assert_modes_agree(stack, lambda s: s(x).sum().backward())
    assert stack(x).dtype == next(iter(gradients.values())).dtype == torch.float16


def test_a_sublayers_output_may_broadcast():
    pooling = nn.Sequential(Mlp(), Lambda(lambda x: x.mean(1, keepdim=True)))
    stack, x = ReversibleSequence([ReversibleBlock(pooling, Mlp())] * 2), torch.randn(2, 3, 8)
    stored = assert_modes_agree(stack, lambda s: s(x).square().sum().backward())
    plain = run_in_mode(stack, "store", lambda s: plain_forward(s, x).square().sum().backward())
    assert relative_error(stored[1], plain[1]) < 1e-4


def test_a_stack_may_be_a_sublayer_or_be_checkpointed():
    stack, x = make_stack(2, lambda: make_stack(2)), torch.randn(2, 3, 8, requires_grad=True)
    direct = assert_modes_agree(stack, lambda s: s(x).sum().backward())
    for reentrant in True, False:

        def scenario(s, reentrant=reentrant):
            torch.utils.checkpoint.checkpoint(s, x, use_reentrant=reentrant).sum().backward()

        assert_equal(run_in_mode(stack, "reversible", scenario), direct)


def test_hooks_on_a_block_see_its_values_and_parameter_hooks_fire_once():
    stack, seen, fired = ReversibleSequence([ReversibleBlock(Mlp(), Mlp())] * 3), [], []
    stack[0].register_forward_hook(lambda module, args, out: seen.append(out))
    stack[0].f.up.weight.register_post_accumulate_grad_hook(fired.append)
    out = stack(tuple(torch.randn(2, 3, 8)))
    sum(out).sum().backward()
    assert_equal(seen[-1], out)
    assert len(fired) == 1
    assert all(gradient is not None for gradient in grads(stack).values())


def test_hooks_on_blocks_see_the_streams_values():
    stack, seen, x = make_stack(2).eval(), [], torch.randn(2, 5, 8)
    stack[1].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:2]))
    stack(x)
    torch.testing.assert_close(tuple(seen), stack[0](x, x))


def test_the_meta_device_gives_shapes():
    with torch.device("meta"):
        assert Reformer(16, 2, 2, pattern=["full"])(torch.empty(2, 9, 16)).shape == (2, 9, 16)
