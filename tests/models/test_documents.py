"""Packed documents, hidden states and the loss of each token, whole and in slices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer.errors import InputError
from revformer.models.documents import find_documents
from tests.models.test_language_model import every_kind, small, tokens
from tests.support import assert_modes_agree, grads, relative_error

LENGTHS = [[1, 30, 25, 2, 22], [80], [40, 1, 1, 38]]
# An id may come again, and is then another document.
IDS = torch.stack([(torch.arange(len(n)) % 2).repeat_interleave(torch.tensor(n)) for n in LENGTHS])


def alone(model, x, mask):
    """The logits of the real tokens, with each document run by itself."""
    parts = []
    for row, ids, real in zip(x, IDS.to(x.device), mask, strict=True):
        lengths = ids[real].unique_consecutive(return_counts=True)[1].tolist()
        parts += [model(document[None])[0] for document in row[real].split(lengths) if real.any()]
    return torch.cat(parts)


def assert_as_alone(model, is_padded):
    x, mask = tokens(3, 80), torch.rand(3, 80) < (0.8 if is_padded else 1)
    mask[1] &= not is_padded
    options = {"mask": mask if is_padded else None, "documents": IDS.to(x.device)}
    slice_len, model.slice_len = model.slice_len, None
    expected = alone(model.eval(), x, mask)
    F.cross_entropy(expected, x[mask]).backward()
    expected_grads, model.slice_len = grads(model), slice_len
    torch.testing.assert_close(model(x, **options)[mask], expected, atol=1e-4, rtol=0)
    model.zero_grad()
    model(x.masked_fill(~mask, -100), targets=x, **options).backward()
    assert relative_error(grads(model), expected_grads) < 1e-4


@every_kind
@pytest.mark.parametrize(("causal", "is_padded"), [(True, False), (True, True), (False, True)])
def test_a_packed_document_gets_the_logits_and_gradients_that_it_would_alone(
    kind, causal, is_padded, device
):
    assert_as_alone(small(kind, causal=causal), is_padded)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("kind", ["delta", "favor-relu", "local"])
def test_in_slices_too(kind, is_padded):
    assert_as_alone(small(kind, slice_len=16), is_padded)


def test_users_layers_are_kept_apart_too():
    class Running(nn.Module):
        def forward(self, x, mask=None):
            return x.cumsum(1) / 9

    for part in "attention", "feed_forward":
        revformer.register(part, "running")(lambda config, index: Running())
    assert_as_alone(small("full", pattern=["running"], feed_forward="running"), is_padded=True)


@pytest.mark.parametrize("kind", ["lsh", "delta"])
def test_with_documents_and_dropout_the_modes_agree(kind):
    model, x = small(kind, dropout=0.1, attn_dropout=0.1), tokens(3, 80)
    assert_modes_agree(model, lambda m: m(x, targets=x, documents=IDS).backward())


def test_learned_positions_limit_a_document_and_not_its_row():
    model = small("full", positions="learned", max_len=40)
    assert model(tokens(1, 80), documents=IDS[2:]).isfinite().all()
    with pytest.raises(revformer.ConfigError, match="80 tokens"):
        model(tokens(3, 80), documents=IDS)
    with pytest.raises(InputError, match="documents is"):
        model(tokens(3, 79), documents=IDS)


def test_less_than_a_third_of_the_batches_of_documents_is_padding():
    ids = (torch.rand(4, 5000) < torch.tensor([[0.5], [0.05], [0.005], [0]])).cumsum(1)
    assert all(mask.float().mean() > 2 / 3 for mask in find_documents(ids, None).masks)


@pytest.mark.parametrize("options", [{}, {"loss_chunks": 3}, {"slice_len": 7}])
def test_each_tokens_loss_and_its_gradient_are_those_of_the_logits(options):
    model, (x, targets) = small("delta").eval(), tokens(2, 2, 30)
    mask, weights, targets[0, :9] = torch.rand(2, 30) < 0.8, torch.randn(2, 30), -100
    expected = F.cross_entropy(model(x, mask).mT, targets.where(mask, -100), reduction="none")
    (expected * weights).sum().backward()
    expected_grads = grads(model)
    model.zero_grad()
    for name, value in options.items():
        setattr(model, name, value)
    (losses := model(x, mask, targets, "none")).mul(weights).sum().backward()
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=0)
    assert relative_error(grads(model), expected_grads) < 1e-4


@pytest.mark.parametrize("kind", ["delta", "favor-relu", "local"])
def test_hidden_states_and_prompts_in_slices_are_the_whole_ones(kind):
    model, x, mask = small(kind).eval(), tokens(2, 50), torch.rand(2, 50) < 0.7
    prompts, results = [tokens(n) for n in (1, 30, 12)], []
    for model.slice_len in None, 7:
        model.zero_grad()
        hidden = model.hidden_states(x, mask)
        model.head(hidden).sin().sum().backward()
        sampled = [model.generate(prompt, 12, temperature=0) for prompt in (x, prompts)]
        results.append((hidden, sampled, grads(model)))
        torch.testing.assert_close(model.head(hidden), model(x, mask))
        assert not hidden[~mask].any()
    torch.testing.assert_close(results[1][:2], results[0][:2], atol=1e-4, rtol=0)
    assert relative_error(results[1][2], results[0][2]) < 1e-4


def test_a_prompt_in_slices_takes_memory_that_does_not_grow_with_it():
    model = small("delta", dim=64, slice_len=256)
    short, long = (
        peak_tensor_bytes(lambda n=n: model.generate(tokens(1, n), 2)) for n in (512, 4096)
    )
    assert long < 1.25 * short


@pytest.mark.parametrize("model", [revformer.DeltaLM, revformer.EncoderDecoder])
def test_tied_embeddings_are_one_matrix_and_start_near_a_uniform_guess(model):
    model, x = model(dim=128, depth=1, heads=2, tie_embeddings=True), torch.randint(256, (2, 2, 64))
    assert model.head.weight is model.embedding.weight
    inputs = [x[0]] * (1 + isinstance(model, revformer.EncoderDecoder))
    assert model(*inputs, targets=x[1]).item() == pytest.approx(
        torch.tensor(256).log().item(), abs=0.4
    )
