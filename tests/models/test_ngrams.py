"""N-gram embeddings. Their crossings with other features are in those features' tests."""

import pytest
import torch

import revformer
from revformer.errors import ConfigError
from revformer.models.ngrams import NgramEmbedding
from tests.support import NGRAMS, with_filled_tables


def row_of(ngram, rows):
    """The stored format: the latest token first, and -1 before a document's start."""
    hashed = 0
    for token in reversed(ngram):
        hashed = ((hashed + token + 1) * 1_583_458_089) ** 2 % (2**31 - 1)
    return hashed % rows


def test_a_token_gets_the_rows_of_the_real_tokens_before_it_in_its_document():
    embedding = NgramEmbedding([5, 2], 1009, 4)
    for table in embedding.parameters():
        torch.nn.init.normal_(table)
    tokens, mask = torch.randint(2**30, (3, 40)), torch.rand(3, 40) < 0.7
    documents = (torch.rand(3, 40) < 0.15).cumsum(1)
    found = embedding(tokens, mask, documents)
    for row, place in mask.nonzero().tolist():
        is_seen = mask[row] & (documents[row] == documents[row, place])
        text = [-1] * 4 + tokens[row, : place + 1][is_seen[: place + 1]].tolist()
        pairs = zip(embedding.tables, (5, 2), strict=True)
        expected = sum(table.weight[row_of(text[-order:], 1009)] for table, order in pairs)
        assert torch.equal(found[row, place], expected)


def test_pairs_of_tokens_spread_over_the_rows_as_at_random():
    rows = {row_of([a, b], 2**16) for a in range(256) for b in range(256)}
    assert len(rows) > 0.6 * 2**16  # 1 - 1/e of them


def test_a_new_model_computes_what_it_would_without_them():
    tokens, logits = torch.randint(256, (2, 9)), []
    for ngrams in [], [2, 3]:
        torch.manual_seed(0)
        logits.append(revformer.ReformerLM(dim=8, depth=1, heads=2, ngrams=ngrams).eval()(tokens))
    assert torch.equal(*logits)


def test_an_encoder_decoder_generates_with_its_cache_what_it_would_without():
    model = revformer.EncoderDecoder(50, dim=16, depth=1, heads=2, **NGRAMS)
    model, source = with_filled_tables(model).eval(), torch.randint(50, (2, 9))
    out = model.generate(source, 0, 12)
    inputs = torch.nn.functional.pad(out[:, :-1], (1, 0))
    assert torch.equal(model(source, inputs).argmax(-1), out)


@pytest.mark.parametrize("orders", [2, "2", [1], [2, 2], [33], [2.5]])
def test_other_orders_are_refused(orders):
    with pytest.raises(ConfigError, match="distinct orders from 2 to 32"):
        revformer.ReformerLM(ngrams=orders)
