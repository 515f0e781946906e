"""The Triton kernels against their twins: on a GPU, or in Triton's interpreter."""

import os
import random
import sys
import warnings

import pytest
import torch

from revformer import ReformerLM
from revformer.attention import favor, lsh
from revformer.errors import UnsupportedError
from revformer.kernels.band import backends
from revformer.kernels.delta import library
from revformer.kernels.delta.spec import Rule
from revformer.kernels.gates import gates
from revformer.kernels.hashing import hash_buckets
from revformer.kernels.hashing.spec import naive_hash_buckets
from revformer.kernels.head import TILE
from revformer.kernels.previous import add_previous_query
from revformer.models.convolution import ShortConvolution
from tests.attention.test_delta import assert_matches_the_twin, random_inputs
from tests.attention.test_packed import assert_packed_as_alone
from tests.attention.test_twins import output_and_gradients, twins
from tests.kernels.test_head import assert_like_whole_logits, capped
from tests.kernels.test_operators import (
    CASES,
    assert_operators_pass_opcheck,
    defined_operators,
    derivatives,
)
from tests.kernels.test_stream import assert_step_matches_its_twin
from tests.models.test_documents import assert_as_alone
from tests.models.test_language_model import small
from tests.support import assert_equal, assert_modes_agree, grads, relative_error

INTERPRETED = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="needs Triton")


@pytest.fixture(
    params=[pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def size(request, monkeypatch):
    """The interpreter is slow, so it gets a tenth of the tokens."""
    if request.param == "cpu":
        from triton.runtime.interpreter import ReduceOps

        def wrapping_sum(self, x):  # as on a GPU. The interpreter's own refuses to overflow
            total = x.handle.data.sum(self.axis, x.handle.data.dtype, keepdims=self.keep_dims)
            return self.to_tensor(total, x.dtype)

        monkeypatch.setattr(ReduceOps, "sum", wrapping_sum)
    with torch.device(request.param):
        assert backends.on(torch.ones(1).device).__name__.endswith(".gpu")
        yield 70 if request.param == "cpu" else 700


@pytest.mark.parametrize(
    ("kind", "causal"),
    [("lsh", True), ("lsh", False), ("local", True), ("softmax", True), ("relu", True)],
)
def test_attention_matches_its_naive_twin(kind, causal, size):
    shape, mask = (2, 1 + size // 700, size, 24), torch.rand(2, size) < 0.9
    options = {"dropout": 0.2} if kind in ("lsh", "local") else {}
    fast, naive = twins(kind, shape, random.Random(7), causal=causal, mask=mask, **options)
    *inputs, weights = torch.randn(4, *shape)
    results = []
    for function, dtype in (fast, torch.float32), (naive, torch.float64):
        torch.manual_seed(1)
        results.append(output_and_gradients(function, [x.to(dtype) for x in inputs], weights))
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


def test_a_long_scan_passes_gradients_through_its_state_while_heads_take_turns(size, monkeypatch):
    monkeypatch.setattr("revformer.kernels.favor.gpu._MOST_SUMS", 1)
    *inputs, weights = torch.randn(4, 1, 2, 2100 + size, 4)
    features = favor.draw_features(8, 4).to(weights.device)

    def in_two_parts(*inputs):
        first, second = zip(*(x.tensor_split([size], 2) for x in inputs), strict=True)
        out, state = favor.favor_scan(*first, features)
        return torch.cat([out, favor.favor_scan(*second, features, state=state)[0]], 2)

    torch.testing.assert_close(
        output_and_gradients(in_two_parts, inputs, weights),
        output_and_gradients(in_two_parts, [x.double() for x in inputs], weights),
        atol=5e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("n_buckets", [2, 6, 126, 512])
def test_hashing_matches_its_naive_twin(n_buckets, size):
    qk, rotations = torch.randn(2, 2, size, 16), lsh.draw_rotations(3, n_buckets, 16)
    got, expected = (f(qk, rotations, n_buckets) for f in (hash_buckets, naive_hash_buckets))
    assert (got != expected).sum() <= 1  # a near tie


@pytest.mark.parametrize("causal", [True, False])
def test_the_convolution_and_two_of_its_derivatives_match_pytorchs(causal, size):
    layer, x = ShortConvolution(20, 4, causal), torch.randn(2, 4 * size, 20)

    def derivatives(x):
        inputs = x.requires_grad_(), layer.to(x.dtype).weight
        first = torch.autograd.grad(layer(x).sin().mean(1).sum(), inputs)
        again = torch.autograd.grad(layer(x).sin().mean(1).sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in again), inputs)
        return [g.double() for g in (layer(x), *first, *second)]

    torch.testing.assert_close(
        derivatives(x.clone()), derivatives(x.double()), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["lsh", "local", "softmax"])
def test_attention_in_16_bits_stays_near_its_naive_twin(kind, size):
    shape = (1, 2, size, 16)
    fast, naive = twins(kind, shape, random.Random(7), mask=torch.rand(1, size) < 0.8)
    q, k, v, weights = torch.randn(4, *shape).half()
    got = output_and_gradients(fast, [q, k, v + 2], weights)
    expected = output_and_gradients(naive, [x.double() for x in (q, k, v + 2)], weights)
    assert max(relative_error({0: a}, {0: b}) for a, b in zip(got, expected, strict=True)) < 1e-2


def _gated(logits, bias):
    noise = torch.arange(logits.numel()).view(logits.shape).cos().to(logits.dtype)
    return torch.cat(gates(logits * 20, bias, noise, 2.0), 1)


def _with_previous(*heads):
    starts = torch.tensor([[0, 0, 2, 3, 3, 3, 6], [0] * 7], dtype=torch.int32)
    return torch.cat(add_previous_query(*(x.sin() for x in heads), None, starts))


FUSED = {name: case for name, case in CASES.items() if "convolution" not in name} | {
    "gates": (_gated, [(2, 150, 6), (6,)]),
    "previous query": (_with_previous, [(2, 3, 7, 5)] * 3),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_small_kernel_and_two_of_its_derivatives_match_plain_pytorch(name, size):
    function, shapes = FUSED[name]
    inputs = [torch.randn(shape) * 0.3 for shape in shapes]
    got, expected = (derivatives(function, x) for x in (inputs, [x.double() for x in inputs]))
    assert max(relative_error({0: a}, {0: b}) for a, b in zip(got, expected, strict=True)) < 1e-5


@pytest.mark.parametrize("kind", ["lsh", "favor", "favor-relu", "local", "delta"])
def test_a_packed_layer_gives_each_document_what_it_would_alone(kind, size):
    assert_packed_as_alone(kind, [[1, 30, 33, 2, 4], [64, 6]])


def test_documents_that_span_groups_of_chunks_stay_apart(size):
    assert_packed_as_alone("favor", [[70, 2100, 30]], heads=1, dim=4, n_features=4)


@pytest.mark.parametrize(("kind", "causal"), [("mixed", False), ("delta", True)])
def test_a_model_takes_packed_and_padded_rows_as_they_are(kind, causal, size, monkeypatch):
    monkeypatch.setattr("revformer.models.stack.find_documents", None)
    assert_as_alone(small(kind, causal=causal, depth=2, n_buckets=2), is_padded=True)


@pytest.fixture
def fla(size, monkeypatch):
    """Its delta rule. In the interpreter, each kernel takes its first configuration untimed, and
    the counters of its loops, which are Python's integers there, get the method that it calls."""
    import fla.ops.gated_delta_rule  # noqa: F401
    from triton.runtime import Autotuner

    class Counter(int):
        def to(self, dtype):
            return int(self)

    if torch.ones(1).is_cpu:
        monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)
        for module in [m for name, m in sys.modules.items() if name.startswith("fla.ops.")]:
            monkeypatch.setitem(vars(module), "range", lambda *ends: map(Counter, range(*ends)))
    return lambda *inputs: library.delta_rule(Rule(*inputs))


def test_our_call_of_fla_matches_the_naive_twin_with_decays_that_forget_all(fla, size):
    inputs = random_inputs(1, 2, size, 16)
    inputs[3][:, :, [9, 10, 64]] = -104
    assert_matches_the_twin([x.half() for x in inputs[:3]] + inputs[3:], 1e-2, function=fla)


def test_fla_is_not_asked_for_second_derivatives(fla):
    q, *inputs = random_inputs(1, 1, 9, 16)
    out, _ = fla(q := q.half().requires_grad_(), *(x.half() for x in inputs[:2]), *inputs[2:])
    with pytest.raises(UnsupportedError, match="second"):
        torch.autograd.grad(out.sum(), q, create_graph=True)


def test_the_step_of_a_stream_gives_the_bits_of_its_twin(size):
    assert_step_matches_its_twin(torch.float32, (2, size, 50))


def a_model(pattern, **options):
    sizes = {"dim": 256, "depth": 4, "heads": 4, "max_len": 16_384, "dropout": 0.1}
    return ReformerLM(pattern=[pattern, "local"], attn_dropout=0.1, **sizes | options).cuda()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
@pytest.mark.parametrize("pattern", ["lsh", "favor"])
def test_at_size_all_modes_give_the_same_bits_without_deterministic_mode(pattern, dtype):
    model, x = a_model(pattern, memory_budget="1GiB"), torch.randint(256, (2, 16_384)).cuda()
    model.embedding.requires_grad_(False)  # PyTorch's own gradient of it uses atomics

    def scenario(model):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = model(x, targets=x)
        loss.backward()
        return loss.detach()

    assert assert_modes_agree(model, scenario, ["reversible", "checkpoint", "auto"])[0].isfinite()


@pytest.mark.cuda
@pytest.mark.parametrize("head_dim", [32, 128])
def test_at_size_the_kernels_agree_with_plain_pytorch(head_dim, monkeypatch):
    options = {"head_dim": head_dim, "dropout": 0.0, "n_buckets": 1}  # no near ties to flip
    model = a_model("favor", **options).eval()
    model.stack.layers.blocks.extend(a_model("lsh", depth=1, **options).stack.layers)
    x = torch.randint(256, (1, 9000)).cuda()
    results = []
    for kernels in "10":
        monkeypatch.setenv("REVFORMER_KERNELS", kernels)
        with torch.backends.cudnn.flags(enabled=False):  # it would round to TF32
            model.eval().zero_grad()
            model(x, targets=x).backward()
        results.append(grads(model))
    assert relative_error(*results) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("pattern", ["lsh", "favor", "full"])
def test_a_pass_waits_for_the_gpu_three_times_at_any_depth(pattern):
    x = torch.randint(256, (1, 2048)).cuda()
    for depth in 2, 8:
        model = a_model(pattern, depth=depth)
        model(x, targets=x).backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(x, targets=x).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 3


@pytest.mark.parametrize(("is_trained", "change"), [(False, capped), (True, None)])
def test_the_tiled_head_matches_whole_logits(is_trained, change, size, monkeypatch):
    monkeypatch.setitem(TILE, "cpu", 1000)
    monkeypatch.setitem(TILE, "other", 1000)
    monkeypatch.setattr("revformer.kernels.head.gpu._COLUMNS", 16)
    assert_like_whole_logits(is_trained, True, change, torch.float32, 2e-6)


def test_buckets_out_of_range_do_not_reach_foreign_memory(size):
    qk, buckets = torch.randn(1, 1, 99, 16), torch.randint(-5, 9, (1, 1, 2, 99))
    out = lsh.attend_in_buckets(qk, qk, buckets, None, lsh.lsh_band(4, 64, causal=True))
    hidden = buckets.masked_fill((buckets < 0) | (buckets >= 4), -1)
    assert_equal(out, lsh.lsh_attention(qk, qk, hidden, n_buckets=4))


def test_every_operator_is_as_it_declares(size):
    unused = defined_operators() - assert_operators_pass_opcheck(torch.float32)
    only_on_cpus = "delta_rule", "rms_norm", "swiglu_apart"
    assert unused <= {f"revformer::{op}{end}" for op in only_on_cpus for end in ("", "_backward")}


@INTERPRETED
def test_a_triton_that_cannot_launch_is_found_out_and_named(monkeypatch, caplog):
    from revformer.kernels import dispatch, gpu_probe

    assert dispatch._triton_launches(torch.device("cpu"))

    def without_headers(*args, **kwargs):
        raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr(gpu_probe._store_one, "run", without_headers)
    assert not dispatch._triton_launches(torch.device("cpu"))
    assert "Python.h" in caplog.text
