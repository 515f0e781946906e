"""Our language models in transformers. The oracle is the model that `revformer.load` gives."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers as tf

import revformer
from revformer import CheckpointError, ConfigError, RevformerError
from revformer.hf.export import export_transformers
from tests.support import assert_equal, sample_text, write_tokenizer
from tests.tiny_runs import train

KINDS = {
    "reformer": [],
    "tied": [
        "model=performer",
        "model.depth=4",
        "model.tie_layers=true",
        "model.tie_embeddings=true",
    ],
    "delta": ["model=delta", "model.positions=axial"],
}
TEXTS = ["the stream adds", "é <|separator|> <eos> Ā\n\t"]


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Our model, and the folder of its export."""
    folder, overrides = tmp_path_factory.mktemp(request.param), KINDS[request.param]
    if request.param == "tied":
        overrides = [*overrides, f"data.tokenizer={write_tokenizer(folder)}"]
    run = train(folder / "run", *overrides)
    export_transformers(revformer.load(run), folder / "out")
    return revformer.load(run), folder / "out"


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches_get_our_tokens_logits_and_loss(side, pair):
    ours, (model, tokenizer) = pair[0], load(pair[1])
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    real = batch.attention_mask.bool()
    output, total = model(**batch, labels=batch.input_ids.masked_fill(~real, -100)), 0
    for row, text in enumerate(TEXTS):
        tokens = torch.tensor([ours.tokenizer.encode(text)])
        assert_equal(batch.input_ids[row][real[row]], tokens[0])
        assert tokenizer.decode(tokens[0]) == text
        torch.testing.assert_close(output.logits[row][real[row]], ours(tokens)[0])
        total += ours(tokens[:, :-1], targets=tokens[:, 1:], reduction="sum")
    torch.testing.assert_close(output.loss, total / (real.sum() - len(TEXTS)))


def test_generate_gives_our_tokens_with_a_cache_and_without(pair):
    ours, (model, tokenizer) = pair[0], load(pair[1])
    batch = tokenizer(["the stream adds", "a"], padding=True, return_tensors="pt")
    expected = ours.generate(batch.input_ids, 8, 0, mask=batch.attention_mask.bool())
    lengths = []
    model.model.embedding.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    assert_equal(model.generate(**batch, max_new_tokens=8), expected)
    assert lengths[1:] == [1] * 7
    assert_equal(model.generate(**batch, max_new_tokens=8, use_cache=False), expected)
    beams = {"num_beams": 3, "max_new_tokens": 4}
    assert_equal(
        model.generate(**batch, **beams), model.generate(**batch, **beams, use_cache=False)
    )


def fit(model, tokenizer, folder, steps, resume=None):
    texts = [sample_text(15 + n % 9, n) for n in range(24)]
    arguments = tf.TrainingArguments(
        folder, max_steps=steps, learning_rate=0.01, per_device_train_batch_size=2, save_steps=2,
        gradient_accumulation_steps=2, lr_scheduler_type="constant", use_cpu=True, report_to=[],
        disable_tqdm=True,
    )  # fmt: skip
    collator = tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = tf.Trainer(model, arguments, collator, [tokenizer(text) for text in texts])
    trainer.train(resume_from_checkpoint=resume)
    return model.eval()


@pytest.mark.slow
def test_transformers_trainer_trains_saves_and_resumes(pair, tmp_path):
    ours, (model, tokenizer) = pair[0], load(pair[1])
    tokens = tokenizer(sample_text(30), return_tensors="pt").input_ids
    logits = fit(model, tokenizer, tmp_path, 4)(tokens).logits
    assert not torch.allclose(logits, ours(tokens))
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_equal(saved(tokens).logits, logits)
    assert len([*saved.parameters()]) == len([*ours.parameters()])
    resumed = fit(*load(pair[1]), tmp_path / "again", 4, tmp_path / "checkpoint-2")
    assert_equal(resumed(tokens).logits, logits)


def test_peft_adapts_generates_and_merges(pair, tmp_path):
    ours, (model, tokenizer) = pair[0], load(pair[1])
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    adapted = fit(peft.get_peft_model(model, config), tokenizer, tmp_path, 2)
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    batch = tokenizer("the stream", return_tensors="pt")
    logits, text = adapted(**batch).logits, adapted.generate(**batch, max_new_tokens=4)
    assert not torch.allclose(logits, ours(batch.input_ids))
    again = peft.PeftModel.from_pretrained(load(pair[1])[0], tmp_path / "checkpoint-2")
    merged = again.merge_and_unload()
    torch.testing.assert_close(merged(**batch).logits, logits, atol=1e-4, rtol=0)
    assert_equal(merged.generate(**batch, max_new_tokens=4), text)


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["reformer"], indirect=True)
def test_the_evaluation_harness_scores_a_local_task(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import lm_eval

    ours, (data, question) = pair[0], (tmp_path / "task.jsonl", "the stream")
    data.write_text(json.dumps({"question": question, "answer": "adds"}))
    task = {
        "task": "local", "dataset_path": "json", "test_split": "test",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "doc_to_text": "{{question}}", "doc_to_target": " {{answer}}",
    }  # fmt: skip
    writing = {
        "task": "writing", "output_type": "generate_until",
        "generation_kwargs": {"max_gen_toks": 4, "until": ["#"], "do_sample": False},
    }  # fmt: skip
    tasks = [task | {"output_type": "loglikelihood"}, task | writing]
    samples = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(pair[1])}, tasks, device="cpu", bootstrap_iters=0
    )["samples"]
    prompt, tokens = (
        torch.tensor([ours.tokenizer.encode(question + end)]) for end in ("", " adds")
    )
    losses = ours(tokens[:, :-1], targets=tokens[:, 1:], reduction="none")[:, prompt.shape[1] - 1 :]
    assert samples["local"][0]["filtered_resps"][0][0] == pytest.approx(-losses.sum().item(), 1e-4)
    written = ours.tokenizer.decode(ours.generate(prompt, 4, 0)[0, prompt.shape[1] :])
    assert samples["writing"][0]["filtered_resps"] == [written]


def test_nothing_is_overwritten_and_other_models_and_later_formats_are_refused(tmp_path):
    run = train(tmp_path / "run")
    with pytest.raises(ConfigError, match="is taken"):
        export_transformers(revformer.load(run), run)
    with pytest.raises(RevformerError, match="no causal model of text"):
        export_transformers(revformer.load(train(tmp_path / "mlm", "task=mlm")), tmp_path / "out")
    export_transformers(revformer.load(run), tmp_path / "out")
    config = tmp_path / "out" / "config.json"
    saved = json.loads(config.read_text())
    assert saved["format"] == 1
    config.write_text(json.dumps(saved | {"format": 2}))
    with pytest.raises(CheckpointError, match="upgrade it"):
        load(tmp_path / "out")


def test_a_model_of_bare_ids_is_exported_with_their_numbers_as_its_text(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(900) % 70)
    run = train(tmp_path / "run", f"data.path={tmp_path / 'ids.npy'}")
    export_transformers(revformer.load(run), tmp_path / "out")
    model, tokenizer = load(tmp_path / "out")
    tokens = tokenizer("5 69 12", return_tensors="pt").input_ids
    assert tokens.tolist() == [[5, 69, 12]]
    torch.testing.assert_close(model(tokens).logits, revformer.load(run)(tokens))


@pytest.mark.parametrize("is_training", [False, True])
def test_positions_that_start_again_keep_documents_apart(is_training, pair):
    ours, model = pair[0], load(pair[1])[0]
    tokens, positions = torch.randint(256, (2, 24)), torch.cat([torch.arange(9), torch.arange(15)])
    model.training = is_training  # without dropout in its layers
    loss = model(tokens, position_ids=positions[None], shift_labels=tokens).loss
    alone = sum(ours(part, targets=part, reduction="sum") for part in tokens.split([9, 15], 1))
    torch.testing.assert_close(loss, alone / tokens.numel())


@pytest.mark.parametrize(
    "argument",
    [
        {"use_cache": True},
        {"past_key_values": tf.DynamicCache()},
        {"output_hidden_states": True},
        {"position_ids": torch.tensor([[0, 1, 5]])},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_an_argument_that_cannot_be_honoured_is_refused(argument, pair):
    with pytest.raises(RevformerError, match=next(iter(argument))):
        load(pair[1])[0](torch.tensor([[1, 2, 3]]), **argument)


def test_the_vocabulary_can_be_resized_and_saved(pair, tmp_path):
    ours, model = pair[0], load(pair[1])[0]
    model.resize_token_embeddings(400)
    model.save_pretrained(tmp_path)
    model, tokens = tf.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor([[1, 2, 399]])
    logits = model(tokens).logits
    assert logits.shape[-1] == 400
    torch.testing.assert_close(logits[:, :2, : ours.vocab_size], ours(tokens[:, :2]))


@pytest.mark.slow
def test_trls_trainer_takes_the_loss_that_we_do(pair, tmp_path):
    import datasets
    import trl

    ours, (model, tokenizer) = pair[0], load(pair[1])
    tokens = torch.tensor([ours.tokenizer.encode(sample_text(30))])
    arguments = trl.SFTConfig(tmp_path, max_steps=2, use_cpu=True, bf16=False, learning_rate=0.01)
    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist() * 4})
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer
    )
    before = trainer.evaluate()["eval_loss"]
    assert before == pytest.approx(ours(tokens[:, :-1], targets=tokens[:, 1:]).item(), rel=1e-5)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
