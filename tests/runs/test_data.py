"""What a run makes of people's files, and what it says of them."""

import gzip
import json
import resource

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import revformer
from revformer.errors import ConfigError, DataError
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.train import open_task
from revformer.training.checkpoints.format import _manifest_text, list_checkpoints
from revformer.training.reporting.metrics import printable
from tests.data.files import as_csv, as_jsonl, as_parquet, save
from tests.support import sample_text, write_tokenizer
from tests.tiny_runs import assert_same_run, background, column, command, configure, tiny, train

ROWS = [{"text": sample_text(60, seed=n), "label": f"class{n // 10}"} for n in range(100)]


def task_of(folder, *overrides):
    return open_task(configure(*tiny(folder, *overrides))).task


def test_a_run_begins_with_what_it_has_read_and_warns_of_sorted_labels(tmp_path, capsys, caplog):
    path = save(tmp_path, {"a.csv": as_csv([*ROWS, {"text": "x", "label": "Class0"}])})
    train(tmp_path / "run", "task=classification", f"data.path={path}")
    line = capsys.readouterr().out.partition("\n")[0]
    assert line.startswith(f'Read data.path={path}: csv, fields "text", "label", 101 documents (')
    assert f"{sum(len(row['text'].encode()) + 1 for row in ROWS) + 2:,} tokens" in line
    assert "11 classes: 'Class0' 1, 'class0' 10, 'class1' 10" in line
    assert "'class9'] are held out and never trained on" in caplog.text
    assert "['Class0', 'class0'] are different classes" in caplog.text
    caplog.clear()
    path = save(tmp_path, {"b.csv": as_csv(ROWS)})
    task_of(tmp_path, "task=classification", f"data.path={path}", "data.split_seed=0")
    assert "never trained on" not in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "option"),
    [
        ("a.txt", sample_text(999).encode(), "data.text_field=body"),
        ("a.txt", sample_text(999).encode(), "data.token_dtype=uint32"),
        ("a.txt", sample_text(999).encode(), "data.separator=<eos>"),
        ("a.parquet", as_parquet(ROWS), "data.encoding=cp1252"),
    ],
    ids=range(4),
)
def test_an_option_that_does_not_apply_is_an_error(name, data, option, tmp_path):
    key, _, value = option.partition("=")
    with pytest.raises(DataError, match=key):
        task_of(tmp_path, f"data.path={save(tmp_path, {name: data})}", f"{key}='{value}'")


def as_released(run):
    """Take from the checkpoints what the first reader's release did not know."""
    for path in list_checkpoints(run):
        manifest = json.loads((path / "checkpoint.json").read_text())
        del manifest["config"]["data"]["reader_version"], manifest["sha256"], manifest["format"]
        (path / "checkpoint.json").write_text(_manifest_text(manifest))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_run_that_read_a_table_as_text_goes_on_reading_it_so(by_name, tmp_path, caplog):
    files = {"a.csv": as_csv(ROWS[:50]), "b.jsonl": as_jsonl(ROWS[50:]), "README": b"About"}
    old = f"data.path={save(tmp_path / 'set', files)}", "optim.decay_steps=6"
    whole = train(tmp_path / "whole", *old, "data.reader_version=1")
    store = task_of(tmp_path, *old, "data.reader_version=1").corpus.store
    assert store.tokens[1:17].tobytes() == b"About\xfftext,label"
    as_released(run := train(tmp_path / "run", *old, "data.reader_version=1", "trainer.steps=3"))
    assert evaluate(run, EvaluationOptions())["bpb"] == column(run, "val/bpb")[-1]
    evaluate(run, EvaluationOptions(data=str(tmp_path / "set/a.csv")))
    assert "pass --format text" in caplog.text
    train(run, *((f"resume={run}", "trainer.steps=6") if by_name else old))
    assert_same_run(run, whole)
    assert column(train(tmp_path / "new", *old)) != column(whole)


def test_ids_train_as_the_text_that_they_stand_for(tmp_path):
    tokenizer = f"data.tokenizer={write_tokenizer(tmp_path)}"
    (tmp_path / "val.txt").write_text(sample_text(500, seed=3))
    task = task_of(tmp_path, tokenizer, f"data.val_path={tmp_path / 'val.txt'}")
    for name in "train", "val":
        task.corpus.splits[name].store.tokens[1:].astype("<u2").tofile(tmp_path / f"{name}.bin")
    text = train(tmp_path / "text", tokenizer, f"data.val_path={tmp_path / 'val.txt'}")
    paths = f"data.path={tmp_path / 'train.bin'}", f"data.val_path={tmp_path / 'val.bin'}"
    assert_same_run(ids := train(tmp_path / "ids", tokenizer, *paths), text)
    assert column(ids, "val/bpb") == column(text, "val/bpb")


@pytest.mark.parametrize(("task", "size"), [("lm", 700), ("mlm", 702)])
def test_bare_ids_give_the_vocabulary_and_resume(task, size, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(5000, dtype=np.uint16) % 700)
    keys = f"data.path={tmp_path / 'ids.npy'}", f"task={task}", "optim.decay_steps=6"
    whole, run = train(tmp_path / "whole", *keys), train(tmp_path / "run", *keys, "trainer.steps=3")
    assert_same_run(train(run, f"resume={run}", "trainer.steps=6"), whole)
    model = revformer.load(run)
    assert (model.vocab_size, model.tokenizer.encode("5 699")) == (size, [5, 699])
    assert "bpb" not in evaluate(run, EvaluationOptions())
    with pytest.raises(DataError, match=r"ids\.npy, index \d+: the id"):
        task_of(tmp_path, *keys, "model.vocab_size=600")


def test_the_separator_can_be_a_token_of_the_tokenizer(tmp_path):
    path = save(tmp_path, {"a.jsonl": as_jsonl(ROWS)})
    keys = f"data.path={path}", f"data.tokenizer={write_tokenizer(tmp_path)}"
    task = task_of(tmp_path, *keys, "data.separator='<eos>'")
    end, first = (
        task.tokenizer._backend.token_to_id("<eos>"),
        task.tokenizer.encode(ROWS[0]["text"]),
    )
    assert task.corpus.store.read(0, len(first) + 2, task.tokenizer.separator).tolist() == [
        end,
        *first,
        end,
    ]
    model = revformer.load(train(tmp_path / "run", *keys, "data.separator='<eos>'"))
    assert (model.tokenizer.separator, model.vocab_size) == (end, model.tokenizer.base_size)
    with pytest.raises(DataError, match=r"special ones are \['<eos>'\]"):
        task_of(tmp_path, *keys, "data.separator=eos")


def test_a_tokenizer_that_is_nowhere_is_a_quick_error(tmp_path):
    with pytest.raises(ConfigError, match=r"data\.tokenizer=no/such is no tokenizer"):
        task_of(tmp_path, "data.tokenizer=no/such")


@pytest.mark.slow
def test_a_tokenizer_comes_from_the_hub_by_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    keys = "data.tokenizer=gpt2", "data.separator=<|endoftext|>", "hydra.run.dir=run"
    with background("revformer.train", *tiny(tmp_path, *keys), cwd=tmp_path) as process:
        assert process.wait() == 0, process.stdout.read()
    tokenizer = revformer.load(tmp_path / "run").tokenizer
    assert (tokenizer.encode("Hello world"), tokenizer.separator) == ([15496, 995], 50256)


def cap_memory():
    pages = int(open("/proc/self/statm").read().split()[0])  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (400 << 20),) * 2)


def test_a_huge_line_is_refused_under_a_cap_on_memory(tmp_path):
    with (tmp_path / "a.jsonl.gz").open("wb") as file:
        file.write(gzip.compress(b'{"text": "') + gzip.compress(b"word " * 10**6) * 100)
    arguments = tiny(tmp_path, "data.path=a.jsonl.gz")
    done = command("revformer.train", *arguments, cwd=tmp_path, status=1, preexec_fn=cap_memory)
    assert "a.jsonl.gz:1: this record has more than the limit of 67,108,864" in done.stderr


def test_nothing_turns_the_terminal_around():
    assert printable("a\u202eb\u2067c\x1b[2J\u200d\n") == "a\ufffdb\ufffdc\ufffd[2J\u200d\n"


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    run = train(tmp_path / "run", "trainer.tensorboard=true", "trainer.save_every=3")
    train(run, f"resume={list_checkpoints(run)[0]}", "trainer.steps=8")
    events = [e for file in run.glob("tensorboard/*") for e in EventFileLoader(str(file)).Load()]
    losses = [
        (event.step, value.tensor.float_val[0])
        for event in events
        for value in event.summary.value
        if value.tag == "train/loss"
    ]
    assert losses == [(n, pytest.approx(loss)) for n, loss in enumerate(column(run), 1)]
    assert len(losses) == 8
