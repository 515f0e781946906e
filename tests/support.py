"""Small models and oracles that the tests share."""

import copy
import random

import pytest
import torch
from torch import nn

from revformer import ReversibleBlock, ReversibleSequence

needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="torch 2.16 has removed it"
)


def slow(*values):
    """Parameters that run under `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


class Mlp(nn.Module):
    """A sublayer with dropout, which can attend to a context."""

    def __init__(self, dim=8, dropout=0.2):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(dim), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x, context=None, mask=None):
        x = self.norm(x)
        if context is not None:
            x = x + (x @ context.mT).softmax(-1) @ context
        x = self.down(self.dropout(self.up(x).tanh()))
        return x if mask is None else x * mask[..., None].to(x.dtype)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def make_stack(depth=3, sublayer=Mlp, **options):
    return ReversibleSequence(
        [ReversibleBlock(sublayer(), sublayer()) for _ in range(depth)], **options
    )


NGRAMS = {"ngrams": [2, 4], "ngram_rows": 97}


def with_filled_tables(model):
    """N-gram tables start at zero, where a wrong row would not show."""
    for table in model.ngrams.parameters() if model.ngrams else ():
        nn.init.normal_(table)
    return model


def plain_forward(stack, x, f_kwargs=None):
    """The same equations in ordinary floats and ordinary autograd."""
    x1 = x2 = x
    for index, block in enumerate(stack.blocks):
        kwargs = f_kwargs[index] if isinstance(f_kwargs, list) else f_kwargs or {}
        x1 = x1 + block.f(x2, **kwargs)
        x2 = x2 + block.g(x1)
    return (x1 + x2) / 2


def set_memory(model, memory):
    for module in model.modules():
        if hasattr(module, "_memory"):
            module.memory = memory
    return model


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


def run_in_mode(model, memory, scenario):
    """Run `scenario(model)` on a copy. Return its result, the gradients, buffers and the RNG."""
    model = set_memory(copy.deepcopy(model), memory)
    torch.manual_seed(1)
    result = scenario(model)
    return [result, grads(model), dict(model.named_buffers()), torch.rand(3)]


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_modes_agree(model, scenario, modes=("reversible", "checkpoint")):
    stored = run_in_mode(model, "store", scenario)
    assert stored[0] is not None or any(g is not None and g.any() for g in stored[1].values())
    for memory in modes:
        assert_equal(run_in_mode(model, memory, scenario), stored)
    return stored


def relative_error(got, expected):
    got, expected = (
        torch.cat([x.double().flatten() for x in side.values() if x is not None])
        for side in (got, expected)
    )
    return float(((got - expected).norm() / expected.norm()).detach())


def sample_text(size, seed=0):
    """Sentences of a few words, which a tiny model learns in a few steps."""
    words = ["the", "stream", "block", "adds", "and", "undoes", "a", "bucket", "of", "tokens.\n"]
    return " ".join(random.Random(seed).choices(words, k=size))[:size]


def write_tokenizer(folder):
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [sample_text(5000)], 290, special_tokens=["<eos>"], show_progress=False
    )
    tokenizer.enable_truncation(16)  # as in many published files
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")
