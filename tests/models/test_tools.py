"""Our models under PyTorch's own tools."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

from revformer import AdditiveCoupling, AffineCoupling, EncoderDecoder, MaskedLM, ReformerLM
from tests.support import (
    NGRAMS,
    assert_equal,
    assert_modes_agree,
    grads,
    make_stack,
    needs_jit_trace,
    relative_error,
    with_filled_tables,
)

KINDS = ["lsh", "local", "favor", "full", "delta"]
SIZES = {"dim": 16, "depth": 2, "heads": 2, "max_len": 64, "bucket_size": 4, "window": 8}
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def small(*kinds, model=ReformerLM, **options):
    options = {"pattern": list(kinds), "n_features": 16, "n_hashes": 2} | NGRAMS | options
    return with_filled_tables(model(**SIZES | options))


def tokens(*shape):
    return torch.randint(256, shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", [ReformerLM, EncoderDecoder])
def test_dynamic_quantization_converts_every_linear_layer_and_generates(model):
    model, x = small("favor", "local", model=model, dim=64).eval(), tokens(1, 300)
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not any(isinstance(module, nn.Linear) for module in quantized.modules())
    inputs = [x] * (1 + isinstance(model, EncoderDecoder))
    assert 0 < relative_error({0: quantized(*inputs)}, {0: model(*inputs).detach()}) < 0.05
    assert quantized.generate(x[:, :8], 3).shape[1] > 3


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_an_exported_program_has_none_of_our_operators_and_takes_other_sizes(causal):
    model = small(*KINDS[: 4 + causal], depth=4 + causal, causal=causal).eval()
    axes = {0: Dim("batch"), 1: Dim.DYNAMIC if causal else Dim("length", max=4096)}
    example = tokens(2, 20), torch.ones(2, 20, dtype=torch.bool)
    program = torch.export.export(model, example, dynamic_shapes=(axes, axes))
    assert not any("revformer" in str(node.target) for node in program.graph.nodes)
    x, mask = tokens(3, 150), torch.rand(3, 150) < 0.8
    torch.testing.assert_close(program.module()(x, mask), model(x, mask), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_strict_export_gives_the_same_logits():
    model, x = small(*KINDS, depth=5).eval(), tokens(2, 30)
    program = torch.export.export(model, (tokens(2, 30),), strict=True)
    torch.testing.assert_close(program.module()(x), model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [ReformerLM, MaskedLM])
@needs_jit_trace
@pytest.mark.slow
def test_a_saved_trace_takes_other_tokens_and_sizes(model, tmp_path):
    kinds = KINDS[: 4 + (model is ReformerLM)]
    model, x = small(*kinds, model=model, depth=len(kinds)).eval(), tokens(3, 150)
    torch.jit.trace(model, tokens(2, 20)).save(tmp_path / "model.pt")
    torch.testing.assert_close(
        torch.jit.load(tmp_path / "model.pt")(x), model(x), atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", KINDS)
def test_torch_func_gives_each_examples_gradients(kind):
    model, x = small(kind, loss_chunks=2).eval(), tokens(2, 1, 20)
    model.slice_len = 8 if kind == "delta" else None

    def loss(weights, x):
        return torch.func.functional_call(model, weights, (x, None, x))

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    model(x[1], targets=x[1]).backward()
    assert relative_error({name: g[1].detach() for name, g in found.items()}, grads(model)) < 1e-4


def test_the_inverse_of_a_stack_can_be_traced():
    stack, pair = make_stack().eval(), tuple(torch.randn(2, 3, 8))
    traced = torch.func.vmap(stack.inverse)(pair)
    torch.testing.assert_close(traced, stack.inverse(pair), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("coupling", "width"), [(AdditiveCoupling, 2), (AffineCoupling, 4)])
def test_a_coupling_is_exported_in_floats(coupling, width):
    model, x = coupling(nn.Sequential(nn.Linear(2, width), nn.Tanh()), dim=-1), torch.randn(3, 4)
    program = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(program(x), model(x), atol=1e-4, rtol=0)
    assert program(x * 1e6).abs().max() > 1e5


@pytest.mark.parametrize("kind", ["lsh", "local", "favor", "delta"])
def test_forward_mode_and_batched_gradients_give_the_jacobian(kind):
    block, (x, tangent) = small(kind).eval().stack.layers[0], torch.randn(2, 1, 5, 16)

    def function(x):
        return x + block.g(x + block.f(x))

    jacobian = torch.autograd.functional.jacobian(function, x)
    batched = torch.autograd.functional.jacobian(function, x, vectorize=True)
    torch.testing.assert_close(batched, jacobian, atol=1e-4, rtol=0)
    with torch.no_grad(), forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(pushed, (jacobian * tangent).sum((3, 4, 5)), atol=1e-4, rtol=0)


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x, targets=x).backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("kind", "per_token"),
    [
        ("local", 3 * 4 * 16 * 8),  # two products over a window of 8, forward and twice backward
        ("lsh", 3 * 4 * 16 * 2 * 7 + 2 * 16 * 2 * 4),  # 2 rounds of 7 places, and 4 directions
        ("delta", 3 * 6 * 16 * 8),
        ("favor", 3 * 2 * (8 * 16 * 8 + 2 * 32 * (16 + 8))),
    ],
)
def test_the_flop_counter_sees_the_kernels(kind, per_token):
    model, x = small(kind, depth=1, memory="store"), tokens(2, 64)
    matrices = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
    assert count_flops(model, x) == x.numel() * (3 * 2 * (matrices + 3 * 16) + per_token)


@pytest.mark.parametrize("kind", KINDS)
def test_being_observed_in_one_pass_only_changes_no_bit(kind):
    model, x = small(kind, dropout=0.1, attn_dropout=0.1), tokens(2, 40)
    results = []
    for is_observed in False, True:
        torch.manual_seed(1)
        model.zero_grad()
        loss = model(x, targets=x)
        with torch.profiler.profile() if is_observed else torch.enable_grad():
            loss.backward()
        results.append(grads(model))
    assert_equal(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_on_fake_tensors_leaves_nothing_behind_for_real_ones(kind):
    with FakeTensorMode():
        model, x = small(kind), tokens(2, 41)
        model(x, targets=x).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())
    model, x = small(kind), tokens(2, 41)
    assert model(x, targets=x).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sublayer_compiles_into_one_graph(kind, training):
    torch.compiler.reset()
    model = small(
        kind, depth=1, causal=training or kind == "delta", dropout=0.1, attn_dropout=0.1
    ).train(training)
    block, x, mask = model.stack.layers[0], tokens(2, 40), torch.rand(2, 40) < 0.8
    graphs, expected = [], model(x, mask)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for sublayer in block.f, block.g:
        sublayer.compile(backend=backend, fullgraph=True)
    logits = model(x, mask)
    logits.sum().backward()
    assert len(graphs) == 2
    assert "revformer.short_convolution" in graphs[0].code
    if not training:
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lsh", "favor", "delta"])  # one for each kernel
def test_under_inductor_the_modes_agree_at_changing_lengths(kind):
    torch.compiler.reset()

    def scenario(model):
        model.stack.layers[0].f.compile(fullgraph=True)
        for length in 24, 40, 24:
            x = tokens(2, length)
            model(x, targets=x).backward()

    model = small(kind, depth=1, dropout=0.1, attn_dropout=0.1)
    scenario(small(kind, depth=1, dropout=0.1, attn_dropout=0.1))
    assert_modes_agree(model, scenario)
