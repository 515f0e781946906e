"""Which layer decides a setting, and that what is shown is what runs."""

import pytest
import transformers as tf
import yaml

import revformer
from revformer import CheckpointError, ConfigError
from revformer.runs import resolve
from revformer.runs.config import RULES, RunConfig
from revformer.runs.layers import Layer, Rank
from revformer.runs.opening import open_task
from revformer.runs.train import run
from revformer.training.checkpoints.format import find_checkpoint
from tests.data.files import as_jsonl, save
from tests.hf.test_finetune import write_chats
from tests.hf.tiny import save_base
from tests.runs.test_own_parts import IMPORT
from tests.support import slow
from tests.tiny_runs import ROOT, column, command, configure, tiny, train


def layer(rank, **values):
    return Layer(rank, rank.name, {key.replace("__", "."): x for key, x in values.items()})


def test_the_higher_rank_wins_whichever_layer_came_first():
    layers = [layer(rank, seed=rank.value) for rank in Rank]
    for count in range(1, len(layers)):
        for config in RunConfig.of(layers[:count]), RunConfig.of([]).given(*layers[:count][::-1]):
            assert (config.seed, config.origins()["seed"]) == (count, Rank(count).name)


def test_null_asks_for_the_derived_value_and_options_are_merged_one_by_one():
    inherited = layer(Rank.INHERITED, model__max_len=9, model__options={"a": {"b": 1, "c": 2}})
    stated = layer(Rank.COMMAND, model__max_len=None, model__options={"a": {"c": 3}})
    model = RunConfig.of([inherited, stated]).given(layer(Rank.DATA, model__max_len=5)).model
    assert (model.max_len, model.options) == (5, {"a": {"b": 1, "c": 3}})


def test_nothing_changes_a_config_once_it_is_decided(tmp_path):
    opened = open_task(configure(*tiny(tmp_path, "model=delta")))
    with pytest.raises(ConfigError, match=r"model\.dim cannot change"):
        opened.config.model.dim = 8
    before, model = opened.config.as_keys(), revformer.runs.train.build_model(opened)
    model.memory = "store"
    assert opened.config.as_keys() == before


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/[to][ap]*/*.yaml")), ids=lambda p: p.stem)
def test_a_group_and_its_name_are_the_same_run(path):
    group, name = path.parent.name, path.stem
    assert configure(f"{group}={name}") == configure(f"{group}.name={name}")


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("seed=0", 0.02),
        ("optim.name=adamw", 0.006),
        ("optim.name=adamw8bit", 0.006),
        ("optim.name=adamw +experiment=enwik8", 0.001),
    ],
)
def test_the_rate_suits_the_optimizer_unless_it_is_stated(keys, rate):
    assert configure(*keys.split()).optim.lr == rate


def test_a_users_task_states_its_own_defaults_and_completes_its_config(tmp_path):
    config = open_task(configure(IMPORT, "task.name=alphabet")).config
    assert (config.trainer.batch_size, config.task.options) == (6, {"size": 128})
    assert config.origins()["task.options"] == "the task's own code"
    assert configure(IMPORT, "task.name=alphabet", "trainer.batch_size=2").trainer.batch_size == 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


def shown(*keys, cwd):
    return command("revformer.train", *keys, "--cfg", "job", cwd=cwd).stdout


@pytest.mark.parametrize("case", ["regression", *slow("quick", "chat", "init_from")])
def test_cfg_job_prints_what_the_run_then_saves(case, base, tmp_path):
    rows = save(tmp_path, {"a.jsonl": as_jsonl([{"text": "a" * n, "label": n} for n in range(60)])})
    keys = {
        "regression": lambda: ["task.name=regression", f"data.path={rows}", "optim.name=adamw"],
        "quick": lambda: ["+experiment=quick", f"data.path={rows}", "data.seq_len=32"],
        "chat": lambda: [f"model.pretrained={base}", f"data.path={write_chats(tmp_path)}"],
        "init_from": lambda: [f"init_from={train(tmp_path / 'first')}", f"data.path={rows}"],
    }[case]()
    keys += ["trainer.steps=1", "hydra.run.dir=run"]
    before = sorted(tmp_path.iterdir())
    printed = yaml.safe_load(shown(*keys, cwd=tmp_path))
    assert sorted(tmp_path.iterdir()) == before
    command("revformer.train", *keys, cwd=tmp_path)
    assert printed == find_checkpoint(tmp_path / "run").config


@pytest.mark.slow
def test_cfg_job_says_where_a_value_is_from_and_when_it_could_not_read_the_data(tmp_path):
    tf.LlamaConfig(hidden_size=16, num_attention_heads=2).save_pretrained(tmp_path / "base")
    lines = shown("model.pretrained=./base", "+sweep=lr", "-p", "optim", cwd=tmp_path).splitlines()
    assert lines[0].startswith("# Without what follows from the data: ")
    assert lines[1:3] == [
        "name: adamw  # from model.pretrained",
        "lr: 2.0e-05  # from model.pretrained",
    ]
    assert "enwik8 has not been downloaded" in shown("data=enwik8", cwd=tmp_path)


def test_a_run_starts_by_showing_what_was_derived_and_saves_each_origin(tmp_path, capsys):
    keys = [key for key in tiny(tmp_path, "optim.name=adamw") if not key.startswith("optim.lr")]
    run(configure(*keys), tmp_path / "run")
    lines = capsys.readouterr().out.splitlines()
    assert {"From the tokenizer: model.vocab_size=256", "From optim.name=adamw: optim.lr=0.006"} < {
        *lines
    }
    origins = find_checkpoint(tmp_path / "run").origins
    assert origins.keys() == RULES.keys()
    assert (origins["model.dim"], origins["model.ff_dim"]) == ("the command line", "the default")


def test_references_give_the_values_that_the_run_uses(tmp_path):
    keys = [key for key in tiny(tmp_path, "optim=adamw") if not key.startswith("optim.lr")]
    references = "optim.weight_decay=${optim.lr}", "hydra.run.dir=at-${optim.lr}-${seed}"
    command("revformer.train", *keys, *references, cwd=tmp_path)
    assert find_checkpoint(tmp_path / "at-0.006-0").config["optim"]["weight_decay"] == 0.006


def test_the_same_command_goes_on_though_a_default_has_changed(tmp_path, monkeypatch):
    folder, keys = tmp_path / "run", tiny(tmp_path, "model.ff_dim=24")
    run(configure(*keys), folder)
    monkeypatch.setitem(resolve.DEFAULTS.values, "model.n_hashes", 3)
    run(configure(*keys, "trainer.steps=8", directory=folder), folder)
    assert column(folder, "step")[-1] == 8
    with pytest.raises(CheckpointError, match=r"model\.ff_dim=24 \(not None"):
        run(configure(*keys[:-1], directory=folder), folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model=delta", "model.pattern has no effect on a pretrained model"),
        ("model=reformer", "model.pattern has no effect on a pretrained model"),
        ("+experiment=quick", "has no effect on a pretrained model"),
        ("optim.embedding_lr_ratio=2", "has no effect on a pretrained model"),
        ("model.memory=checkpoint model.snapshots=2", "without model.memory=reversible"),
        ("model.memory=store model.memory_budget=1GB", "without model.memory=auto"),
        ("model.trained_tokens=[1]", "without model.lora_rank"),
        ("model.pretrained=null task.name=chat", "give a model.pretrained"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(keys, message, base):
    with pytest.raises(ConfigError, match=message):
        configure(f"model.pretrained={base}", *keys.split())


def test_fine_tuning_without_a_model_is_refused():
    with pytest.raises(ConfigError, match=r"model\.pretrained: this experiment needs a value"):
        configure("+experiment=finetune")


def test_an_experiments_rate_is_for_training_from_scratch_unless_the_user_wrote_it(base, tmp_path):
    assert configure("+experiment=classification", f"model.pretrained={base}").optim.lr == 2e-5
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\noptim:\n  lr: 0.5")
    keys = f"hydra.searchpath=[file://{tmp_path}]", "+experiment=mine", f"model.pretrained={base}"
    assert configure(*keys).optim.lr == 0.5


def test_what_a_users_task_writes_is_saved_and_written_again_at_the_next_start(tmp_path):
    def start(*keys):
        keys = IMPORT, "task.name=scaled", "trainer.steps=2", *keys
        run(configure(*keys, directory=tmp_path), tmp_path)
        return find_checkpoint(tmp_path)

    saved = start("+task.options.name=b")
    assert (saved.step, saved.config["task"]["options"]["first"]) == (2, "b")
    assert start("+task.options.name=b").config["trainer"]["batch_size"] == 12
    with pytest.raises(CheckpointError, match=r"belongs to a run with task\.options"):
        start()


def test_a_command_that_states_less_is_another_run(tmp_path):
    train(tmp_path / "run", "task=mlm", "trainer.steps=1")
    with pytest.raises(CheckpointError, match=r"task\.name=mlm \(not lm\)"):
        run(configure(*tiny(tmp_path), directory=tmp_path / "run"), tmp_path / "run")


def test_a_group_that_a_resuming_command_names_replaces_the_saved_values(tmp_path):
    save(tmp_path, {"conf/optim/slow.yaml": b"lr: 1e-4"})
    first, path = train(tmp_path / "run", "trainer.steps=1"), f"hydra.searchpath=[{tmp_path}/conf]"
    config = configure(path, f"resume={first}", "optim=slow", "trainer={steps:9}")
    assert (config.optim.lr, config.optim.warmup_steps, config.trainer.steps) == (1e-4, 2, 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "status", "said"),
    [
        ("model.pretrained=BASE model.lora_rank=2 trainer.device=cuda", 0, "dim: 128  # not used"),
        ("-cn config seed=3", 0, "seed: 3"),
        ("-p nope", 1, "nope is not a setting"),
        ("task=mlm model.causal=true", 1, "needs model.causal=false"),
    ],
)
def test_cfg_job_needs_no_gpu_and_refuses_what_a_run_would(keys, status, said, base, tmp_path):
    keys = [*keys.replace("BASE", str(base)).split(), "data.path=absent", "--cfg", "job"]
    done = command("revformer.train", *keys, cwd=tmp_path, status=status)
    assert said in done.stdout + done.stderr
