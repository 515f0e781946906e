import pytest
import torch
import torch.nn.functional as F

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer import PerformerLM, ReformerLM
from revformer.errors import ConfigError
from revformer.models import layers
from revformer.models.positions import rotate
from tests.support import (
    NGRAMS,
    assert_equal,
    assert_modes_agree,
    grads,
    relative_error,
    run_in_mode,
    with_filled_tables,
)

KINDS = {
    "lsh": {"pattern": ["lsh"]},
    "favor": {"pattern": ["favor"]},
    "favor-relu": {"pattern": ["favor"], "feature_map": "relu", "positions": "learned"},
    "local": {"pattern": ["local"], "conv_taps": 4} | NGRAMS,
    "full": {"pattern": ["full"], "conv_taps": 0} | NGRAMS,
    "delta": {"pattern": ["delta"]} | NGRAMS,
    "local heads": {"pattern": ["favor", "lsh"], "local_heads": 1} | NGRAMS,
    "mixed": {"pattern": ["local", "lsh"], "depth": 4, "tie_layers": True, "positions": "axial"},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def small(kind, **options):
    sizes = {"dim": 16, "depth": 2, "heads": 2, "max_len": 200, "n_hashes": 2, "bucket_size": 4}
    sizes |= {"n_buckets": 6, "n_features": 16, "window": 9, "local_heads": 0}
    return with_filled_tables(ReformerLM(50, **sizes | KINDS[kind] | options))


def tokens(*shape):
    return torch.randint(50, shape)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["lsh", "favor", "delta"])
def test_reversible_gradients_equal_stored_ones_at_depth_48(kind, autocast, kernels, device):
    model, x = small(kind, depth=48, dropout=0.1, attn_dropout=0.1, ff_chunks=2), tokens(2, 70)

    def scenario(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x, targets=x.roll(1, 1))
        loss.backward()
        assert loss.isfinite()

    assert_modes_agree(model, scenario, ["reversible"])


@pytest.mark.parametrize("kind", ["lsh", "favor"])
def test_stored_gradients_are_those_of_plain_floats_given_the_same_buckets(kind, monkeypatch):
    model, x = small(kind, depth=48, dropout=0.1), tokens(2, 70)
    buckets, hash_buckets = [], revformer.models.attention.lsh.hash_buckets

    def remember(*args):
        buckets.append(hash_buckets(*args))
        return buckets[-1]

    def plain(model):
        x1 = x2 = model.embedding(x)
        for block in model.stack.layers:
            x1 = x1 + block.f(x2)
            x2 = x2 + block.g(x1)
        F.cross_entropy(model.head(model.stack.norm((x1 + x2) / 2)).mT, x).backward()

    monkeypatch.setattr("revformer.models.attention.lsh.hash_buckets", remember)
    stored = run_in_mode(model, "store", lambda m: m(x, targets=x).backward())
    monkeypatch.setattr("revformer.models.attention.lsh.hash_buckets", lambda *_: buckets.pop(0))
    assert relative_error(stored[1], run_in_mode(model, "store", plain)[1]) < 1e-4


@every_kind
@pytest.mark.parametrize("causal", [True, False])
def test_every_kind_is_exact_with_padding_and_dropout(kind, causal, kernels):
    x, mask = tokens(3, 40), torch.rand(3, 40) < 0.8
    model = small(kind, causal=causal, dropout=0.1, attn_dropout=0.1, loss_chunks=3)
    assert_modes_agree(model, lambda m: m(x, mask, targets=x).backward())


@every_kind
@pytest.mark.parametrize("training", [False, True])
def test_later_tokens_change_no_bit_of_an_earlier_logit(kind, training, kernels, device):
    model, x = small(kind, dropout=0.1, attn_dropout=0.1).train(training), tokens(2, 150)

    def logits(x):
        torch.manual_seed(1)
        return model(x)

    for cut in 1, 37, 64, 149:
        changed = torch.cat([x[:, :cut], (x[:, cut:] + 1 + tokens(2, 150 - cut) // 2) % 50], 1)
        before, after = logits(x), logits(changed)
        assert torch.equal(before[:, :cut], after[:, :cut])
        assert not torch.equal(before[:, cut], after[:, cut])


@every_kind
def test_without_causality_later_tokens_do_count(kind):
    model, x = small(kind, causal=False, conv_taps=0, n_buckets=1).eval(), tokens(1, 8)
    assert not torch.allclose(model(x)[:, 4], model(torch.cat([x[:, :5], tokens(1, 3)], 1))[:, 4])


@every_kind
@pytest.mark.parametrize("causal", [True, False])
def test_padding_and_other_rows_do_not_change_a_row(kind, causal, kernels):
    model, x = small(kind, causal=causal).eval(), tokens(5, 60)
    places = torch.arange(60)
    mask = torch.stack([places < 41, places > 20, torch.rand(60) < 0.5, places == 7, places < 0])
    logits = model(x.masked_fill(~mask, -100), mask)
    assert logits.isfinite().all()
    for row, real, got in zip(x[:4], mask, logits, strict=False):
        torch.testing.assert_close(got[real], model(row[real][None])[0], atol=1e-4, rtol=0)
    model(x, mask, targets=x).backward()
    assert all(gradient.isfinite().all() for gradient in grads(model).values())


@every_kind
def test_any_length_is_accepted_and_evaluation_repeats_itself(kind):
    model, x = small(kind).eval(), tokens(1, 131)
    whole = model(x)
    assert torch.equal(model(x), whole)
    for length in 1, 2, 65:
        torch.testing.assert_close(model(x[:, :length]), whole[:, :length], atol=1e-4, rtol=0)


@every_kind
@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_fp16_stays_finite_and_close(kind, how):
    model, x = small(kind, n_buckets=1).eval(), tokens(1, 24)
    expected = model(x)
    with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
        logits = (model if how == "autocast" else model.half())(x)
    logits.float().square().mean().backward()
    torch.testing.assert_close(logits.float(), expected, atol=0.02, rtol=0)
    assert all(gradient.isfinite().all() for gradient in grads(model).values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lsh", "favor", "local"])
def test_compiled_sublayers_are_exact_and_compile_once(kind):
    from torch._dynamo.testing import CompileCounterWithBackend

    model, x = small(kind, depth=1, dropout=0.1, attn_dropout=0.1).eval(), tokens(2, 40)
    eager, backend = model(x), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    for sublayer in model.stack.layers[0].children():
        sublayer.compile(backend=backend)
    assert revformer.verify(model.train(), lambda m: m(x, targets=x))
    count = backend.frame_count
    revformer.redraw_features(model, 5000)
    model(x, targets=x).backward()
    assert backend.frame_count == count > 0
    revformer.redraw_features(model, 0)
    torch.testing.assert_close(model.eval()(x), eager, atol=1e-4, rtol=0)


def test_rotary_scores_depend_on_distance_alone_even_at_ten_million():
    q, k = torch.randn(2, 1, 1, 1, 16)

    def score(position):
        at = torch.tensor([[position]])
        return (rotate(q, at + 3) * rotate(k, at)).sum()

    torch.testing.assert_close(score(10_000_000), score(0))
    assert not torch.allclose(score(0), (q * k).sum())


@pytest.mark.parametrize("chunks", [1, 4])
def test_the_loss_is_the_cross_entropy_of_the_logits(chunks):
    model, x, targets = small("lsh", loss_chunks=chunks).eval(), tokens(2, 21), tokens(2, 21)
    targets[0, :9] = -100
    for reduction in "mean", "sum":
        expected = F.cross_entropy(model(x).mT, targets, reduction=reduction)
        loss = model(x, targets=targets, reduction=reduction)
        weight = model.embedding.weight
        torch.testing.assert_close(
            (loss, torch.autograd.grad(loss, weight)),
            (expected, torch.autograd.grad(expected, weight)),
        )
    assert model(x, targets=torch.full_like(x, -100)) == 0


def test_the_loss_does_not_hold_all_logits_at_once():
    model, x = ReformerLM(20_000, dim=8, depth=1, heads=2), tokens(1, 1024)
    assert peak_tensor_bytes(lambda: model(x, targets=x).backward()) < 1024 * 20_000 * 4 / 2


def test_tied_layers_share_one_block_for_each_place_in_the_pattern():
    blocks = small("mixed", depth=5).stack.layers
    assert [blocks[i] is blocks[0] for i in range(5)] == [True, False, True, False, True]


def test_features_follow_the_step_and_nothing_else():
    def features(model):
        return [b.clone() for name, b in model.named_buffers() if name.endswith("features")]

    first, second = (small("favor", redraw_every=10) for _ in range(2))
    start, state = features(first), torch.get_rng_state()
    revformer.redraw_features(first, 9)
    first(torch.zeros(1, 5, dtype=torch.long))
    assert_equal(features(first), start)
    for step in 10, 25:
        revformer.redraw_features(first, step)
    revformer.redraw_features(second, 20)
    assert_equal(features(first), features(second))
    assert not any(map(torch.equal, features(first), start))
    assert not torch.equal(*features(first))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_redraw_between_forward_and_backward_changes_no_gradient():
    x = tokens(1, 30)

    def scenario(model):
        loss = model(x, targets=x)
        revformer.redraw_features(model, 5000)
        loss.backward()

    assert_modes_agree(small("favor", n_features=4096), scenario)


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = layers.Dropout(0.3)(torch.ones(1001, 999))
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.003)
    assert out.mean() == pytest.approx(1, abs=0.005)


def test_a_mask_of_zeros_and_ones_is_one_of_booleans():
    model, x, mask = small("lsh").eval(), tokens(2, 9), torch.rand(2, 9) < 0.6
    assert_equal(model(x, mask.long()), model(x, mask))


def test_hooks_on_blocks_see_the_real_tokens_at_the_front_of_each_row():
    model, x, seen = small("local").eval(), tokens(1, 9), []
    model.stack.layers[0].register_forward_hook(lambda _, __, streams: seen.append(streams[0]))
    model(x, torch.arange(9)[None] >= 4)
    model(x[:, 4:])
    torch.testing.assert_close(seen[0][:, :5], seen[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: ReformerLM(dim=100),
            "model.dim=100 is not a multiple of model.heads=8; use dim=96 or dim=104",
        ),
        (lambda: PerformerLM(n_feature=3), "did you mean n_features"),
        (lambda: small("lsh", pattern=["lhs"]), "use one of .*delta, favor, full"),
        (lambda: small("lsh", dropout=1.5), "model.dropout=1.5"),
        (lambda: small("mixed", axial_shape=[4, 4]), "does not cover model.max_len=200"),
        (lambda: small("favor-relu")(tokens(1, 201)), "201 tokens are more than the 200 positions"),
        (lambda: small("lsh")(tokens(1, 5) + 50), "vocab_size=50 allows 0 to 49"),
        (lambda: small("lsh")(tokens(5)), r"\[batch, length\]"),
        (lambda: small("lsh")(tokens(1, 5), torch.ones(1, 4).bool()), r"shape \(1, 5\)"),
        (lambda: small("lsh")(tokens(1, 2), torch.tensor([[0, -10000]])), "the value -10000"),
        (lambda: small("lsh")(tokens(1, 3), torch.tensor([[1, 1, 2]])), "the value 2"),
        (lambda: small("lsh")(tokens(1, 5), targets=tokens(1, 4)), "one target for each"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ConfigError, TypeError, ValueError, IndexError), match=message) as caught:
        mistake()
    assert isinstance(caught.value, revformer.RevformerError)


def test_growing_buckets_follow_the_length_in_training_only():
    growing = small("lsh", max_len=64, n_buckets=16, grow_buckets=True)
    for length, training, n_buckets in (16, True, 4), (3, True, 1), (99, True, 16), (16, False, 16):
        fixed, x, logits = small("lsh", n_buckets=n_buckets), tokens(1, length), []
        fixed.load_state_dict(growing.state_dict())
        for model in growing, fixed:
            torch.manual_seed(1)
            logits.append(model.train(training)(x))
        assert_equal(*logits)
