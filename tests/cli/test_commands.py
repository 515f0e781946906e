"""Training, evaluating and generating as users type them."""

import json
import math
import re
import resource
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import revformer
from revformer.cli.overrides import prepare_arguments
from revformer.cli.train import CONF
from revformer.errors import ConfigError, DataError, RevformerError
from revformer.runs.config import RULES
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.train import build_model
from tests.support import sample_text, slow, write_tokenizer
from tests.tiny_runs import ROOT, TINY, column, command, configure, tiny, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained") / "run", "trainer.steps=60", "optim.lr=0.03")


@pytest.mark.slow
def test_a_run_from_odd_paths_is_evaluated_and_resumed_from_its_checkpoint_alone(tmp_path):
    corpus, name = tmp_path / "données (v=2), final.txt", "runs/lr=3 é [a]"
    corpus.write_text(sample_text(5000))
    done = command(
        "revformer.train", *TINY, f"data.path={corpus.name}", f"hydra.run.dir={name}", cwd=tmp_path
    )
    assert all(
        word in done.stdout for word in ("loss", "tokens/s", "MiB", "left", "val/bpb", "sample")
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    command("revformer.train", f"resume=../{name}", "trainer.steps=8", cwd=elsewhere)
    script = [
        sys.executable,
        ROOT / "scripts" / "evaluate_checkpoint.py",
        tmp_path / name,
        "--json",
    ]
    result = json.loads(subprocess.check_output(script, cwd=elsewhere))
    assert (result["step"], result["bpb"]) == (8, column(tmp_path / name, "val/bpb")[-1])
    assert not list(elsewhere.iterdir())


def test_the_model_learns(run):
    assert column(run, "val/bpb")[-1] < 1.5


@pytest.mark.slow
@pytest.mark.parametrize(("length", "stride"), [(32, 32), (32, 5), (100, 100), (1000, 1000)])
def test_evaluation_scores_each_token_once_with_its_context(length, stride, run):
    model, text = revformer.load(run), torch.tensor(list(sample_text(6010).encode()))
    val, total = text[5408:5710], 0.0  # from the token before the split
    for i in range(1, len(val)):
        start = max(0, -(-(i - length) // stride)) * stride
        total += F.cross_entropy(model(val[None, start:i])[0, -1], val[i]).item()
    result = evaluate(run, EvaluationOptions(seq_len=length, stride=stride))
    assert result["tokens"] == 301
    assert result["bpb"] == pytest.approx(total / 301 / math.log(2), rel=1e-4)


def test_evaluation_takes_other_data_other_splits_and_more_hashes(run, tmp_path):
    def score(**options):
        return evaluate(run, EvaluationOptions(**options))

    (tmp_path / "other.jsonl").write_text('{"text": "the block"}\n{"text": "adds"}')
    (tmp_path / "moved.txt").write_text(sample_text(6010))
    assert score(data=str(tmp_path / "other.jsonl"))["tokens"] == 15
    assert score(data=str(tmp_path / "moved.txt")) == score()
    assert (score(split="test")["tokens"], score(tokens=40)["tokens"]) == (300, 40)
    assert score(n_hashes=8)["bpb"] != score()["bpb"]


def test_bits_per_byte_count_bytes_under_a_tokenizer_too(tmp_path):
    run = train(tmp_path / "run", f"data.tokenizer={write_tokenizer(tmp_path)}")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "other.txt").write_text(text := "the stream undoes é")
    result = evaluate(run, EvaluationOptions(data=str(tmp_path / "other.txt")))
    assert result["tokens"] == len(revformer.load(run).tokenizer.encode(text)) < 15
    assert result["bpb"] == pytest.approx(result["loss"] * result["tokens"] / math.log(2) / 20)
    (tmp_path / "corpus.txt").write_text(sample_text(5000))
    with pytest.raises(DataError, match="has changed"):
        evaluate(run, EvaluationOptions())


def test_generate_prints_what_the_loaded_model_generates(run, tmp_path):
    flags = [
        "--prompt",
        "the é",
        "--max-new-tokens=60",
        "--seed=3",
        "--top-k=5",
        "--temperature=0.9",
    ]
    model = revformer.load(run)
    out = model.generate([model.tokenizer.encode("the é")], 60, 0.9, top_k=5, seed=3)
    assert (
        command("revformer.generate", run, *flags, cwd=tmp_path).stdout
        == model.tokenizer.decode(out[0]) + "\n"
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dimm=3", "model.dimm is not a setting; did you mean model.dim?"),
        ("+typo=3", "typo is not a setting"),
        ("model.dim=abc", "'abc'"),
        ("+experiment=enwik9", "enwik8_small"),
        ("model.dim=15", "model.dim=15 is not a multiple of model.heads=2; use dim=14 or dim=16."),
        ("data.path=absent.txt", "absent.txt matches no file"),
    ],
)
def test_a_mistake_gives_a_short_error_and_no_run_directory(override, message, tmp_path):
    done = command(
        "revformer.train", *tiny(tmp_path, "trainer.nproc=2", override), cwd=tmp_path, status=1
    )
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr) < 500
    assert not list(tmp_path.glob("outputs/*/*"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seq_len=6000", "too short: it has 5409 tokens"),
        ("trainer.steps=0", "trainer.steps=0 is too small"),
        ("trainer.precision=half", "use one of auto, fp32"),
        ("trainer.device=cuda:99", "needs GPU number 99"),
        ("model.vocab_size=100", "less than the 256 tokens"),
        ("model.causal=false", "needs model.causal=true"),
        ("data.split=[1,0,0]", "data.split"),
        ("model.dim=100000000000000000000", "model.dim=1.* is too large; the limit is 1,048,576"),
        ("model.max_len=1000000000000", "model.max_len=1.* is too large"),
        ("model.depth=100000", "the limit is 10,000"),
        ("model.n_hashes=10000", "the limit is 256"),
        ("trainer.batch_size=1000000000", "the limit is 16,777,216"),
        ("optim.lr=-1", "optim.lr=-1"),
        ("init_from=absent", "absent does not exist"),
    ],
)
def test_impossible_settings_are_refused_before_training(override, message, tmp_path):
    with pytest.raises(RevformerError, match=message):
        train(tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_running_out_of_memory_names_the_settings_that_could_be_the_cause(tmp_path):
    def refusal(*overrides):
        cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (2**31, 2**31))
        arguments = tiny(tmp_path, *overrides)
        return command("revformer.train", *arguments, cwd=tmp_path, status=1, preexec_fn=cap).stderr

    model = refusal("model.vocab_size=1000000000")
    assert re.match(r"error: The model does not fit.*model.vocab_size=1000000000", model)
    batch = refusal("trainer.batch_size=200000", "trainer.micro_batch_size=200000", "model.dim=128")
    assert re.match(r"error: Training ran out of memory.*micro_batch_size=200000", batch)


@pytest.mark.parametrize("directory", ["corpus.txt/run", "x" * 300], ids=["in a file", "too long"])
@pytest.mark.parametrize("flags", ["hydra.run.dir={}", "-m hydra.sweep.dir={}"])
def test_a_directory_that_cannot_be_made_gives_a_short_error(flags, directory, tmp_path):
    arguments = [*flags.format(directory).split(), *tiny(tmp_path)]
    error = command("revformer.train", *arguments, cwd=tmp_path, status=1).stderr
    assert re.fullmatch(r"error: .* cannot be written .*choose another hydra\.\w+\.dir\.\n", error)


def test_any_seed_trains_saves_and_samples(tmp_path, capsys):
    run = train(tmp_path / "run", f"seed={2**64}", "trainer.steps=1")
    assert evaluate(run, EvaluationOptions())["bpb"] == column(run, "val/bpb")[-1]
    assert "--- sample ---" in capsys.readouterr().out


def test_users_add_experiments_and_are_told_of_a_clash(tmp_path):
    (folder := tmp_path / "mine" / "experiment").mkdir(parents=True)
    (folder / "own.yaml").write_text(
        "# @package _global_\ndefaults: [enwik8_small]\nmodel:\n  ff_dim: 5\n"
    )
    arguments = tiny(tmp_path, "+experiment=own", "hydra.run.dir=run")
    command("revformer.train", "--config-dir", "mine", *arguments, cwd=tmp_path)
    assert revformer.load(tmp_path / "run").config.ff_dim == 5
    (folder / "own.yaml").rename(folder / "enwik8.yaml")
    with pytest.raises(ConfigError, match="rename yours"):
        prepare_arguments(["--config-dir", str(tmp_path / "mine")])


EXPERIMENTS = {path.stem for path in (CONF / "experiment").iterdir()}


@pytest.mark.parametrize(  # tests/hf starts "finetune"
    "name", ["enwik8", *slow(*sorted(EXPERIMENTS - {"enwik8", "finetune"}))]
)
def test_every_experiment_builds_at_full_size_and_trains_when_shrunk(name, tmp_path):
    (tmp_path / "enwik8").write_text(sample_text(80_000))
    overrides = [f"+experiment={name}", f"data.dir={tmp_path}"]
    with torch.device("meta"):
        build_model(open_task(configure(*overrides)))
    small = [*TINY, "optim.lr=0.02", "trainer.eval_tokens=200", "model.local_heads=0"]
    small += ["data.start_len=16", "task.pairs=2"] if name == "recall" else []
    small += ["trainer.steps=60"] if name == "classification" else []  # six targets in a step
    if name == "listops":
        small += "data.start_len=16 trainer.steps=40 task.eval_examples=200".split()
    score = revformer.runs.train.run(configure(*overrides, *small), tmp_path / "run")
    result = evaluate(tmp_path / "run", EvaluationOptions(tokens=200))
    assert result.get("bpb", result.get("error", result["loss"])) == score
    untrained = revformer.runs.train.run(
        configure(*overrides, *small, "optim.lr=0"), tmp_path / "untrained"
    )
    assert score < 0.99 * untrained


def test_a_moved_corpus_is_still_validated_on_its_held_out_file(tmp_path):
    (tmp_path / "val.txt").write_text(sample_text(77, seed=3))
    run = train(tmp_path / "run", f"data.val_path={tmp_path / 'val.txt'}")
    moved = (tmp_path / "corpus.txt").rename(tmp_path / "moved.txt")
    assert evaluate(run, EvaluationOptions(data=str(moved)))["tokens"] == 77


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("model.pattern=lsh,local", "model.pattern=[lsh,local]"),
        ("-m model.pattern=lsh,full", "-m model.pattern=[lsh],[full]"),
        ("-m data.path=é.txt,b=1.txt", "-m data.path='é.txt','b=1.txt'"),
        ("hydra.run.dir=~/a", "hydra.run.dir='/home/me/a'"),
    ],
)
def test_overrides_are_read_as_they_were_meant(typed, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert prepare_arguments(typed.split()) == meant.split()


def test_the_package_lists_its_commands_and_runs_them(tmp_path):
    listed = re.findall(r"^  (\w+) ", command("revformer", cwd=tmp_path).stdout, re.MULTILINE)
    entry_points = (CONF.parent / "revformer").glob("[a-z]*.py")
    assert {*listed} == {file.stem for file in entry_points if "__name__ ==" in file.read_text()}
    shown = command("revformer", "train", "--help", cwd=tmp_path).stdout
    assert shown.startswith("usage: python -m revformer.train")
    assert "enwik8_small" in shown
    assert set(re.findall(r"^  ([\w.]+)=", shown, re.MULTILINE)) - RULES.keys() == {"hydra.run.dir"}
