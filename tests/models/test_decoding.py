import pytest
import torch

from revformer import FavorAttention, FullAttention, LocalAttention
from revformer.errors import ConfigError
from revformer.models.decoding import Sampling
from tests.models.test_language_model import every_kind, small, tokens


@every_kind
def test_cached_logits_match_the_full_forward_pass(kind, kernels, device):
    model, x = small(kind).eval(), tokens(3, 120)
    prompt = torch.arange(70) >= torch.tensor([[0], [50], [69]])  # 70, 20 and 1 tokens
    expected = model(x, torch.cat([prompt, torch.ones(3, 50, dtype=torch.bool)], 1))
    caches = model.stack.new_caches(120)
    with torch.no_grad():
        model.stack(model.embed(x[:, :70], prompt, caches=caches), prompt, caches)
        inputs = (model.embed(token, caches=caches) for token in x[:, 70:].split(1, 1))
        steps = [model.stack(embedded, None, caches) for embedded in inputs]
    torch.testing.assert_close(model.head(torch.cat(steps, 1)), expected[:, 70:], atol=1e-4, rtol=0)


@every_kind
def test_a_batch_of_unequal_prompts_generates_what_each_would_without_a_cache(kind):
    model, prompts = small(kind, dropout=0.5), [tokens(n) for n in (1, 30, 12)]
    out = model.generate(prompts, 15, temperature=0)
    assert model.training
    model.eval()
    for prompt, row in zip(prompts, out, strict=True):
        for _ in range(15):
            prompt = torch.cat([prompt, model(prompt[None])[0, -1:].argmax(-1)])
        assert row[-len(prompt) :].tolist() == prompt.tolist()


def test_the_state_of_favor_and_local_layers_does_not_grow():
    model = small("favor", pattern=["favor", "local"]).eval()

    def size(length):
        favor, local = caches = model.stack.new_caches(length + 1)
        model.stack(model.embed(tokens(1, length)), None, caches)
        return favor.memory["sums"].numel() + local.memory.k.numel()

    assert size(20) == size(2000)


def test_a_seed_repeats_the_sample_and_leaves_the_default_generator_alone():
    model, prompt = small("lsh"), tokens(2, 5)
    state = torch.get_rng_state()
    first, again, other = (model.generate(prompt, 20, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [0.029, 0.725, 0.065, 0.181]),
        (Sampling(top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_p=0.8), [0, 5 / 9, 1 / 6, 5 / 18]),
        (Sampling(top_p=1e-9, top_k=100), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(sampling, expected):
    drawn = sampling.draw(torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4), None)
    assert (drawn.bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, abs=0.012)


def test_rows_end_at_the_stop_token():
    new = small("local").generate(tokens(4, 3), 5000, stop_token=7, seed=0)[:, 3:]
    has_stopped = (new == 7).cummax(1).values
    assert (new[has_stopped] == 7).all()
    assert has_stopped[:, -1].all()
    assert not has_stopped[:, -2].all()


def test_generation_passes_the_trained_length_or_says_why_not():
    assert small("lsh", max_len=16).generate(tokens(1, 10), 30).shape == (1, 40)
    with pytest.raises(ConfigError, match="positions=rotary"):
        small("lsh", max_len=16, positions="learned").generate(tokens(1, 10), 30)
    with pytest.raises(ValueError, match="prompt is empty"):
        small("lsh").generate([[1], []])
    with pytest.raises(ValueError, match="causal=False"):
        small("lsh", causal=False).generate([1])


@pytest.mark.parametrize("parent", [FullAttention, LocalAttention, FavorAttention])
def test_a_subclass_that_attends_in_its_own_way_does_not_decode_with_its_parents_cache(parent):
    class Values(parent):
        def attend(self, heads, mask, dropout):
            return 5 * heads[-1].cumsum(2)

    model, prompt = small("full").eval(), tokens(1, 5)
    for block in model.stack.layers:
        block.f.layer = Values(16, 2)
    out = model.generate(prompt, 12, temperature=0)
    assert out[0, 5:].tolist() == model(out)[0, 4:-1].argmax(-1).tolist()
    with pytest.raises(ConfigError, match="declares can_slice"):
        model.slice_len = 4
