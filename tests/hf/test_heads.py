"""A new head on a pretrained body. The oracle is plain transformers."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf

import revformer
from revformer.models.onnx import export_onnx
from revformer.reversible.layers import rewound_layers
from revformer.runs import dry_run
from revformer.runs.evaluate import evaluate
from revformer.runs.opening import open_task
from revformer.runs.registry import backbone_for
from revformer.runs.tasks.base import Sample
from revformer.runs.train import build_model, run
from tests.data.files import as_jsonl, save
from tests.hf.tiny import save_base
from tests.runs.test_heads import ALL, sentences, words
from tests.runs.test_predict import lines
from tests.support import assert_equal, slow
from tests.tiny_runs import configure, weights

RECORDS = {
    "classification": [{"text": " ".join(w), "label": "c" in w} for w in words()],
    "regression": [{"text": " ".join(w), "label": 100 * w.count("a") / len(w)} for w in words()],
    "tagging": sentences(),
}


def base_of(folder, name):
    """With BERT's tokenizer, which has tokens around a text and none for its end."""
    save_base(folder, name, **{} if name == "t5" else {"num_hidden_layers": 2})
    pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] a b c the see ##s An ##n Bö".split()
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tf.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def settings(folder, name, task, *more):
    data, base = save(folder, {"a.jsonl": as_jsonl(RECORDS[task])}), base_of(folder / "base", name)
    places = f"model.pretrained={base}", f"data.path={data}", f"data.dir={folder / 'data'}"
    sizes = "data.seq_len=16 trainer.micro_batch_size=8 trainer.precision=fp32 trainer.steps=40"
    return f"task={task}", *places, *sizes.split(), "optim.lr=0.01", *more


@pytest.mark.parametrize("name", ["bert", "llama", *slow("gpt2", "t5")])
def test_the_body_is_rewound_and_reads_a_padded_batch_as_transformers_reads_each_text(
    name, tmp_path
):
    opened = open_task(config := configure(*settings(tmp_path, name, "classification")))
    model, texts = build_model(opened).eval(), ["a b the sees", "c"]
    backbone_for(config).prepare_for_training(model, torch.device("cpu"))
    assert rewound_layers(model)
    ids = [Sample(np.array(opened.tokenizer.encode(text)), "True") for text in texts]
    batch = opened.task.goal.batch(ids)
    hidden = model.hidden_states(batch["tokens"], batch["mask"])
    plain = tf.AutoModel.from_pretrained(tmp_path / "base")
    plain = plain.encoder if name == "t5" else plain
    for row, text in zip(hidden, texts, strict=True):
        expected = plain(torch.tensor([opened.tokenizer.original.encode(text)]))[0][0]
        torch.testing.assert_close(row[: len(expected)], expected)
    assert dry_run.estimate(config).seconds > 0


@pytest.mark.parametrize(
    "case",
    [
        "bert tagging",
        *slow("llama regression model.lora_rank=8 trainer.nproc=2 trainer.batch_size=16"),
        *slow("bert classification trainer.nproc=2 trainer.batch_size=16 optim.lr=0.02"),
    ],
)
def test_a_pretrained_body_learns_each_task_resumes_and_predicts(case, tmp_path):
    name, task, *more = case.split()
    run(
        configure(*settings(tmp_path, name, task, *more, "trainer.save_every=35")), tmp_path / "run"
    )
    run(configure(f"resume={tmp_path}/run/checkpoints/step-00000035"), tmp_path / "again")
    assert_equal(weights(tmp_path / "again"), weights(tmp_path / "run"))
    scores, rows = evaluate(tmp_path / "run", ALL), lines(tmp_path / "run", tmp_path / "a.jsonl")
    if task == "regression":
        errors = [abs(row["label"] - row["input_label"]) for row in rows]
        assert scores["r2"] > 0.5
        assert scores["mae"] == pytest.approx(sum(errors) / len(errors), 1e-4)
        assert all("lora_" in key or "score" in key for key in weights(tmp_path / "run"))
    else:
        pairs = [
            ([r["label"]], [str(r["input_label"])]) if "label" in r else (r["tags"], r["ner_tags"])
            for r in rows
        ]
        hits = [a == b for pair in pairs for a, b in zip(*pair, strict=True)]
        assert 0.75 < scores["accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert revformer.load(tmp_path / "run").labels


@pytest.mark.parametrize("name", ["bert", *slow("llama")])
def test_a_pair_gets_the_logits_of_transformers_own_classifier(name, tmp_path):
    keys = settings(tmp_path, name, "classification")
    pairs = [
        r | {"text_pair": "the sees"[: 3 + 5 * (n % 2)]}
        for n, r in enumerate(RECORDS["classification"])
    ]
    save(tmp_path, {"a.jsonl": as_jsonl(pairs)})
    opened = open_task(configure(*keys))
    model, (first, second) = build_model(opened).eval(), (["a b", "c"], ["the sees", "a"])
    encode = opened.tokenizer.encode
    samples = [Sample((encode(a), encode(b)), "True") for a, b in zip(first, second, strict=True)]
    batch = opened.task.goal.batch(samples)
    for row, *pair in zip(model(batch["tokens"], batch["mask"]), first, second, strict=True):
        inputs = opened.tokenizer.original(
            *pair, return_tensors="pt", return_token_type_ids=name == "bert"
        )
        torch.testing.assert_close(row, model.base(**inputs).logits[0])


def test_the_default_length_is_one_that_the_model_has_positions_for(tmp_path):
    keys = "task=tagging", f"model.pretrained={base_of(tmp_path, 'bert')}"
    assert configure(*keys).data.seq_len == 512


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "bert tagging",
        "llama regression model.lora_rank=4 model.base_dtype=bf16",
        "bert classification model.lora_rank=4 model.base_dtype=nf4",
    ],
)
def test_a_pretrained_body_goes_to_onnx_with_its_head(case, tmp_path):
    name, task, *more = case.split()
    run(configure(*settings(tmp_path, name, task, *more)), tmp_path / "run")
    export_onnx(revformer.load(tmp_path / "run"), tmp_path / "a.onnx", with_mask=True)
    inputs = {
        "tokens": torch.randint(5, 14, (5, 9)),
        "mask": torch.arange(9) < torch.arange(5, 10)[:, None],
    }
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (got,) = session.run(None, {key: x.numpy() for key, x in inputs.items()})
    model = revformer.load(tmp_path / "run")
    model.base.float()
    expected = model(**inputs).detach()
    torch.testing.assert_close(torch.from_numpy(got), expected, rtol=1e-4, atol=1e-4)
