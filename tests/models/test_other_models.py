import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import revformer
from revformer import EncoderDecoder, MaskedLM, SequenceClassifier
from tests.support import assert_modes_agree, grads

SIZES = {"dim": 16, "depth": 2, "heads": 2, "bucket_size": 4, "n_buckets": 2, "n_features": 8}
patterns = pytest.mark.parametrize("pattern", ["lsh", "favor", "full"])


@pytest.fixture
def batch():
    return torch.randint(256, (3, 12)), torch.arange(12) < torch.tensor([[12], [5], [0]])


@patterns
def test_an_encoder_decoder_is_exact_and_trains_its_encoder(pattern, batch):
    source, mask = batch
    model = EncoderDecoder(pattern=pattern, dropout=0.1, attn_dropout=0.1, **SIZES)
    tokens = torch.randint(256, (3, 9))
    stored = assert_modes_agree(model, lambda m: m(source, tokens, mask, targets=tokens).backward())
    assert all(gradient.any() and gradient.isfinite().all() for gradient in stored[1].values())


@patterns
def test_a_decoder_sees_the_real_source_and_its_own_past(pattern, batch):
    (source, mask), tokens = batch, torch.randint(256, (3, 9))
    model = EncoderDecoder(pattern=pattern, **SIZES).eval()
    logits = model(source, tokens, mask)
    alone = model(source[1:2, :5], tokens[1:2, :4])
    torch.testing.assert_close(logits[1:2, :4], alone, atol=1e-4, rtol=0)
    assert not torch.allclose(model(source[1:2, :4], tokens[1:2, :4]), alone, atol=1e-3)


@patterns
def test_cached_translation_takes_the_likeliest_tokens_of_the_full_pass(pattern, batch):
    source, mask = (part[:2] for part in batch)
    model = EncoderDecoder(pattern=pattern, positions="learned", **SIZES).eval()
    out = model.generate([source[0], source[1, :5]], start_token=1, max_new_tokens=10)
    fed = torch.cat([torch.ones(2, 1, dtype=torch.long), out[:, :-1]], 1)
    assert torch.equal(model(source, fed, mask).argmax(-1), out)


def test_a_classifier_ignores_padding_and_is_exact(batch):
    tokens, mask = batch
    model = SequenceClassifier(["a", "b", "c"], dropout=0.1, **SIZES)
    assert_modes_agree(model, lambda m: m(tokens, mask, targets=torch.tensor([0, 2, 1])).backward())
    logits = model.eval()(tokens, mask)
    assert logits.isfinite().all()
    torch.testing.assert_close(logits[1], model(tokens[1:2, :5])[0], atol=1e-4, rtol=0)


def test_a_masked_model_looks_ahead():
    model = MaskedLM(**SIZES).eval()
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]))
    assert not torch.allclose(first[0], second[0])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "name", ["FullAttention", "LocalAttention", "LSHAttention", "FavorAttention"]
)
def test_attention_layers_work_alone_on_any_embeddings(name, causal):
    layer = getattr(revformer, name)(24, 3, causal=causal, conv_taps=3).eval()
    x, mask = torch.randn(2, 30, 24), torch.rand(2, 30) < 0.7
    out = layer(x.masked_fill(~mask[..., None], torch.nan), mask)
    out.square().sum().backward()
    torch.testing.assert_close(out[0, mask[0]], layer(x[:1, mask[0]])[0])
    assert not out[~mask].any()
    assert all(gradient.isfinite().all() for gradient in grads(layer).values())


def test_dropping_every_decoder_block_leaves_no_parameter_unused(batch):
    model, tokens = EncoderDecoder(layer_dropout=0.99, **SIZES), batch[0]
    assert revformer.unused_parameters(model, model(tokens, tokens, targets=tokens)) == []


@patterns
def test_a_gradient_penalty_is_exact_on_every_kind_of_attention(pattern, kernels):
    x = torch.randn(1, 20, 16)

    def scenario(model):
        with sdpa_kernel(SDPBackend.MATH):
            score = model(given := x.clone().requires_grad_()).sin().sum()
        torch.autograd.grad(score, given, create_graph=True)[0].square().sum().backward()

    assert_modes_agree(revformer.Reformer(pattern=[pattern, "local"], **SIZES), scenario)


def test_features_are_drawn_after_a_start_on_the_meta_device_and_stay_when_told_to():
    with torch.device("meta"):
        layer = revformer.FavorAttention(16, 2, redraw_every=1000)
    revformer.redraw_features(layer.to_empty(device="cpu"), 0)
    assert torch.equal(layer.features, revformer.FavorAttention(16, 2).features)
    revformer.redraw_features(layer, 5000)
    fixed = revformer.FavorAttention(16, 2, redraw_every=0)
    fixed.load_state_dict(layer.state_dict())
    revformer.redraw_features(fixed, 1)
    assert torch.equal(fixed.features, layer.features)


@pytest.mark.parametrize("order", [list, reversed])
def test_a_model_from_the_meta_device_is_initialised_as_a_plain_one_is(order):
    options = {
        "dim": 128,
        "depth": 2,
        "heads": 4,
        "pattern": ["delta", "favor"],
        "positions": "axial",
    }
    options |= {"embedding_std": 0.02, "tie_embeddings": True, "max_len": 1024}
    with torch.device("meta"):
        model = revformer.ReformerLM(**options)
    for module in order([*model.to_empty(device="cpu").modules()]):
        getattr(module, "reset_parameters", lambda: None)()
    assert model.head.weight is model.embedding.weight
    for name, expected in revformer.ReformerLM(**options).state_dict().items():
        got = model.state_dict()[name]
        assert got.norm().item() == pytest.approx(expected.norm().item(), rel=0.15), name
