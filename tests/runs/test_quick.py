"""`+experiment=quick`: a trained BPE, n-grams and a limit of time, from a file to an export."""

import json

import pytest
import torch
import transformers as tf

import revformer
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError, UnsupportedError
from revformer.hf.export import export_transformers
from revformer.runs.opening import open_task
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.reporting.metrics import printable
from tests.support import sample_text
from tests.tiny_runs import column, command, configure, train

QUICK = "+experiment=quick", "data.vocab_size=280", "trainer.max_minutes=1e7"  # never felt
TEXT = "the é\n\n  \U0001f600 <|separator|>"  # fits one window


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("quick") / "run", *QUICK, "trainer.nproc=2")


def test_two_ranks_train_what_one_does(run, tmp_path):
    assert column(run) == pytest.approx(column(train(tmp_path / "one", *QUICK)), abs=1e-4)


def test_the_commands_take_the_tokenizer_from_the_checkpoint(run, tmp_path):
    model, file = revformer.load(run), tmp_path / "a.txt"
    tokens = torch.tensor([[model.tokenizer.separator, *model.tokenizer.encode(TEXT)]])
    assert model.tokenizer.base_size == 280
    assert len(model.tokenizer.encode(sample_text(1000))) < 600
    file.write_text(TEXT, "utf-8")
    loss = model(tokens[:, :-1], targets=tokens[:, 1:], reduction="sum").item()
    bits = pytest.approx(loss / 0.6931472 / len(TEXT.encode()), rel=1e-4)
    command("revformer.predict", run, "--data", file, "--output", "out.jsonl", cwd=tmp_path)
    assert json.loads((tmp_path / "out.jsonl").read_text())["bpb"] == bits
    flags = "--prompt", "the", "--temperature", 0, "--max-new-tokens", 9
    expected = model.tokenizer.decode(model.generate(model.tokenizer.encode("the"), 9, 0)[0])
    assert command("revformer.generate", run, *flags, cwd=tmp_path).stdout == printable(
        expected + "\n"
    )


def test_a_blank_at_the_end_of_a_prompt_changes_nothing(run, tmp_path):
    flags = "--seed=0", "--max-new-tokens=9"
    one, other = (
        command("revformer.generate", run, "--prompt", p, *flags, cwd=tmp_path)
        for p in ("the", "the ")
    )
    assert one.stdout == other.stdout
    assert Tokenizer().prompt("a ") == [*b"a "]


def test_an_export_has_the_tokenizer_and_the_ngrams(run, tmp_path):
    ours = revformer.load(run)
    export_transformers(revformer.load(run), out := tmp_path / "out")
    model, tokenizer = (
        tf.AutoModelForCausalLM.from_pretrained(out),
        tf.AutoTokenizer.from_pretrained(out),
    )
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    assert tokens[0].tolist() == ours.tokenizer.encode(TEXT)
    assert tokenizer.decode(tokens[0]) == TEXT
    expected = ours.generate(tokens, 9, 0, stop_token=ours.tokenizer.separator)
    assert model.generate(tokens, max_new_tokens=9).tolist() == expected.tolist()
    with pytest.raises(UnsupportedError, match="pass input_ids"):
        model(inputs_embeds=model.get_input_embeddings()(tokens))


def test_a_run_from_its_weights_keeps_the_tokenizer_and_the_tables(run, tmp_path):
    (other := tmp_path / "other.txt").write_text(sample_text(6000, 1).upper())
    keys = f"init_from={run}", f"data.path={other}", f"data.dir={tmp_path}"
    opened = open_task(configure(*keys))
    assert opened.tokenizer.definition == revformer.load(run).tokenizer.definition
    assert opened.config.model.ngram_rows == 61
    assert not opened.config.optim.clear_ngrams
    with pytest.raises(ConfigError, match="is not the tokenizer that"):
        open_task(configure(*keys, "data.tokenizer=bpe", "data.vocab_size=300"))


def test_a_file_named_bpe_does_not_get_in_the_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bpe").mkdir()
    run = train(tmp_path / "run", *QUICK, "trainer.steps=1")
    assert find_checkpoint(run).config["data"]["tokenizer"] == "bpe"


def test_sizes_follow_the_text(tmp_path):
    def sizes(n_bytes):
        (path := tmp_path / f"{n_bytes}.txt").write_text(sample_text(n_bytes))
        opened = open_task(configure(QUICK[0], f"data.path={path}", f"data.dir={tmp_path}"))
        n_tokens = len(opened.task.corpus.splits["train"].tokens)
        assert opened.config.model.ngram_rows == min(n_tokens, 2**18)
        return opened.tokenizer.base_size

    assert sizes(100_000) == 256 < sizes(2_000_000)


def test_a_task_without_a_corpus_has_no_bpe():
    with pytest.raises(ConfigError, match="reads no corpus"):
        open_task(configure("+experiment=recall", "data.tokenizer=bpe"))
