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
from revformer.runs.opening import open_task
from revformer.runs.predict import PredictionOptions, predict
from revformer.training.checkpoints.format import list_checkpoints
from revformer.training.reporting.metrics import printable
from tests.data.files import as_csv, as_jsonl, as_parquet, save
from tests.support import sample_text, write_tokenizer
from tests.tiny_runs import assert_same_run, background, column, command, configure, tiny, train

ROWS = [{"text": sample_text(60, seed=n), "label": f"class{n // 10}"} for n in range(100)]


def task_of(folder, *overrides):
    return open_task(configure(*tiny(folder, *overrides))).task


def test_a_run_begins_with_what_it_has_read_and_what_it_cuts(tmp_path, capsys):
    path = save(tmp_path, {"a.csv": as_csv([*ROWS, {"text": "x", "label": "class0"}])})
    train(tmp_path / "run", "task=classification", f"data.path={path}")
    line, cut, *_ = capsys.readouterr().out.splitlines()
    assert line.startswith(f'Read data.path={path}: csv, fields "text", "label", 101 documents (')
    assert f"{sum(len(row['text'].encode()) + 1 for row in ROWS) + 2:,} tokens" in line
    assert "10 classes: 'class0' 11, 'class1' 10" in line
    assert cut == "100 texts are cut to data.seq_len=32; the longest has 60."


def classifier_of(folder, labels, *overrides):
    records = [{"text": sample_text(60, n), "label": label} for n, label in enumerate(labels)]
    path = save(folder, {"a.csv": as_csv(records)})
    return task_of(folder, "task=classification", f"data.path={path}", *overrides)


def test_records_that_are_sorted_by_label_have_each_class_in_each_split(tmp_path):
    splits = classifier_of(tmp_path, "a" * 300 + "b" * 100).corpus.splits
    assert [set(splits[name].labels()) for name in ("train", "val", "test")] == [{"a", "b"}] * 3


def test_a_classifier_is_validated_on_many_examples_however_long_they_are(tmp_path):
    keys = "ab" * 200, "trainer.eval_tokens=100"
    task = classifier_of(tmp_path, *keys)
    assert task.val_size() == len(task.corpus.splits["val"].records) > 15
    assert classifier_of(tmp_path, *keys, "task.eval_examples=7").val_size() == 7


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([3.7, 4, 4.5] * 20, "regression"),
        (["3,7", "4"] * 30, "regression"),
        (range(1900, 1960), "regression"),
        ([f"id{n}" for n in range(60)], "check task.label_field"),
        (["pos", "neg", "Pos"] * 20, "spell them alike"),
    ],
)
def test_labels_that_are_no_classes_are_refused_unless_they_are_listed(labels, message, tmp_path):
    with pytest.raises(DataError, match=message):
        classifier_of(tmp_path, labels)
    listed = sorted({str(label) for label in labels})
    task = classifier_of(tmp_path, [*labels, *labels], f"task.labels={listed}")
    assert task.config.task.labels == listed


@pytest.mark.parametrize("seq_len", [32, 5])
def test_each_row_of_an_array_is_an_example(seq_len, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(100, 3, 4), dtype=np.uint8)
    np.save(tmp_path / "a.npy", images)
    keys = f"data.path={tmp_path / 'a.npy'}", f"data.seq_len={seq_len}"
    task, rows = task_of(tmp_path, *keys), images.reshape(100, 12)
    starts = [0] if seq_len > 12 else [0, 5, 7]
    windows = {tuple(row[start : start + seq_len]) for row in rows.tolist() for start in starts}
    trained, held_out = (len(task.corpus.splits[name].records) for name in ("train", "val"))
    epoch = task.train_batch(range(trained * len(starts)))["targets"].tolist()
    assert len(windows & set(map(tuple, epoch))) == len(epoch)
    assert column(train(tmp_path / "run", *keys), "val/tokens") == [held_out * 12]
    predict(tmp_path / "run", PredictionOptions(str(tmp_path / "a.npy"), tmp_path / "out"))
    answers = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [(row["row"], row["tokens"]) for row in answers] == [(n, 12) for n in range(100)]


def test_a_masked_model_sees_only_replacements_that_occur_in_the_data(tmp_path):
    path = save(
        tmp_path, {"a.txt": bytes(np.random.default_rng(0).choice([*b"ACGT"], 5000).tolist())}
    )
    batch = task_of(tmp_path, "task=mlm", f"data.path={path}").train_batch(range(200))
    assert set(batch["tokens"].flatten().tolist()) == {*b"ACGT", 257}
    assert (
        (batch["tokens"] != batch["targets"]) & (batch["targets"] >= 0) & (batch["tokens"] != 257)
    ).any()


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


def test_other_data_is_read_as_text_if_the_training_data_was(tmp_path):
    path = save(tmp_path, {"a.csv": as_csv(ROWS, lineterminator="\n")})
    run = train(tmp_path / "run", f"data.path={path}", "data.format=text")
    other = save(tmp_path, {"b.csv": as_csv(ROWS[:9], lineterminator="\n")})
    assert evaluate(run, EvaluationOptions(data=str(other)))["tokens"] == other.stat().st_size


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


@pytest.mark.slow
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
    keys = (
        f"data.path={path}",
        f"data.tokenizer={write_tokenizer(tmp_path)}",
        "data.split_seed=null",
    )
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
