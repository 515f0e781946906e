"""Users' registered parts, in all that a run can do."""

import json
import shutil

import pytest
import torch

import revformer
from revformer import ConfigError
from revformer.runs.dry_run import estimate
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.registry import import_modules
from revformer.runs.sweep import list_jobs
from revformer.training.checkpoints.format import list_checkpoints
from tests.data.files import as_csv, save
from tests.hf.tiny import save_base
from tests.support import assert_equal
from tests.tiny_runs import ROOT, TINY, column, command, configure, tiny, train, weights

PARTS = ROOT / "tests" / "runs" / "own_parts.py"
IMPORT = f"imports=['{PARTS}']"
LAYERS = [
    IMPORT,
    "model.pattern=[running_mean,local]",
    "+model.options.gain=2",
    "model.feed_forward=shifted",
    "optim.name=sgd",
    "+optim.options.momentum=0.5",
]
ALPHABET = [IMPORT, "task.name=alphabet", "optim=adamw", "optim.lr=2"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("own") / "run", *LAYERS, "trainer.save_every=3")


def test_own_layers_and_optimizers_train_alike_on_ranks_and_in_any_memory_mode(run, tmp_path):
    assert column(run)[-1] < column(run)[0]
    assert column(train(tmp_path / "stored", *LAYERS, "model.memory=store")) == column(run)
    ranks = train(tmp_path / "ranks", *LAYERS, "trainer.nproc=2")
    assert column(ranks) == pytest.approx(column(run), rel=1e-5)


def test_they_resume_bit_for_bit_with_their_saved_options(run, tmp_path):
    branch = train(tmp_path / "branch", f"resume={list_checkpoints(run)[0]}")
    assert_equal(weights(branch), weights(run))
    with pytest.raises(revformer.CheckpointError, match=r"model\.options=.*'gain': 2"):
        train(tmp_path / "other", f"resume={run}", "+model.options.gain=3")


def test_they_are_evaluated_and_generate_by_recomputing(run, tmp_path):
    done = command("revformer.evaluate", run, "--json", "--import", PARTS, cwd=tmp_path)
    assert json.loads(done.stdout)["bpb"] == column(run, "val/bpb")[-1]
    model, tokens = revformer.load(run), torch.tensor([list(b"the")])
    for _ in range(8):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    assert_equal(model.generate([b"the"], 8, temperature=0), tokens)


@pytest.mark.parametrize("module", ["evaluate", "generate", "train"])
def test_a_checkpoint_never_causes_an_import(module, tmp_path):
    shutil.copy(PARTS, tmp_path / "mine.py")
    arguments = tiny(tmp_path, "imports=[mine]", *LAYERS[1:], "trainer.steps=1")
    command("revformer.train", *arguments, "hydra.run.dir=run", cwd=tmp_path)
    (tmp_path / "mine.py").write_text("open('imported', 'w')")
    path = "resume=run" if module == "train" else "run"
    error = command(f"revformer.{module}", path, cwd=tmp_path, status=1).stderr
    assert "running_mean is unknown" in error or "sgd is unknown" in error
    assert "--import" in error
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_an_own_task_sweeps_and_its_model_of_any_class_loads_and_generates(tmp_path):
    arguments = tiny(tmp_path, *ALPHABET[:-1], "optim.lr=0,2", "hydra.sweep.dir=sweep")
    command("revformer.train", "-m", *arguments, cwd=tmp_path)
    best, worst = list_jobs(tmp_path / "sweep")
    assert best.score < 0.1 < 4 < worst.score
    flags = "--import", PARTS, "--prompt=b", "--max-new-tokens=4"
    assert command("revformer.generate", best.directory, *flags, cwd=tmp_path).stdout == "bcdef\n"
    assert evaluate(best.directory, EvaluationOptions(imports=[str(PARTS)]))["loss"] == best.score
    assert type(revformer.load(best.directory)).__name__ == "Bigram"
    with pytest.raises(ConfigError, match="scores only its validation examples"):
        evaluate(best.directory, EvaluationOptions(split="test"))


def test_an_own_task_that_takes_scoring_is_evaluated_on_another_split(tmp_path):
    run = train(tmp_path / "run", IMPORT, "task.name=halves")
    assert evaluate(run, EvaluationOptions(split="test"))["count"] == 2


def test_a_dry_run_measures_own_layers_and_tells_an_own_task_what_it_lacks(tmp_path):
    expected = estimate(configure(*tiny(tmp_path, *LAYERS)))
    assert expected.parameters == "10,496 parameters"
    # Weights, gradients and one momentum, and a buffer in each layer.
    assert expected.state == 12 * 10_496 + 2 * 16 * 4
    with pytest.raises(ConfigError, match="has no dry run; give it a static method random_loss"):
        estimate(configure(*tiny(tmp_path, *ALPHABET)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.pattern=[running_mean]", r"add \+model.options.gain=VALUE"),
        ("model.pattern=[running_mean] +model.options.gain=1 model.slice_len=8", "can_slice"),
        ("model=performer model.feed_forward=shifted model.slice_len=8", "position_wise"),
        ("model.feed_forward=absent", "model.feed_forward=absent is unknown; use one of .*mlp"),
        ("optim.name=absent", "optim.name=absent is unknown; use one of adamw, adamw8bit, "),
        ("task.name=absent", "task.name=absent is unknown"),
    ],
)
def test_what_a_part_cannot_do_is_refused_before_training(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path / "run", IMPORT, *overrides.split())
    assert not (tmp_path / "run").exists()


def test_an_option_that_no_part_reads_is_pointed_out(tmp_path, caplog):
    train(tmp_path / "run", *LAYERS, "+model.options.gian=3", "trainer.steps=1")
    assert "No part has read model.options.gian so far" in caplog.text


def test_a_taken_name_and_a_missing_module_are_refused():
    with pytest.raises(ConfigError, match="The attention lsh is already revformer"):
        revformer.register("attention", "lsh")(torch.nn.Identity)
    with pytest.raises(ConfigError, match="use one of attention, feed_forward"):
        revformer.register("norm", "mine")
    with pytest.raises(ConfigError, match="absent cannot be imported"):
        import_modules(["absent"])


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_an_own_optimizer_finds_the_real_models_names_and_shapes_in_a_dry_run(
    is_pretrained, tmp_path
):
    model = [*TINY, "model.feed_forward=normed"]
    if is_pretrained:
        base = save_base(tmp_path / "base", num_hidden_layers=8)
        rows = save(
            tmp_path, {"a.csv": as_csv([{"text": "a" * n, "label": n % 2} for n in range(1, 40)])}
        )
        model = [f"model.pretrained={base}", "task=classification", f"data.path={rows}"]
        model += ["model.lora_rank=2", "model.lora_targets=[layers.7.self_attn.q_proj]"]
    config = configure(IMPORT, *model, "optim.name=by_part", f"data.dir={tmp_path}")
    assert estimate(config).activations > 0
