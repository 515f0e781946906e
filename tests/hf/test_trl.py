"""The examples of TRL's trainers. The oracle is the same trainer on a model that is not rewound."""

import runpy
from collections import Counter

import pytest
import torch
import transformers as tf

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer.reversible import chunking
from tests.hf.tiny import save_base
from tests.support import grads, relative_error
from tests.tiny_runs import ROOT

pytestmark = pytest.mark.slow
SMALL = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "save_strategy": "no"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_base(tmp_path_factory.mktemp("base"), vocab_size=20_000, attention_dropout=0.0)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, pad_token="<s>")
    tokenizer.save_pretrained(folder)
    generation = tf.GenerationConfig(suppress_tokens=[*range(len(tokenizer), 20_000)])
    generation.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1)


def trainer_of(kind, base, is_rewound, **settings):
    tf.set_seed(0)
    make = runpy.run_path(f"{ROOT}/examples/trl_{kind}.py")["make_trainer"]
    trainer = make(base, **SMALL | settings)
    if not is_rewound:
        revformer.undo_rewind(trainer.model)
    return trainer


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_the_gradients_are_the_plain_trainers_and_its_checkpointing_adds_no_run(kind, base):
    class Noting(tf.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found.append(grads(model))

    def count(*_):
        runs[len(found)] += torch.is_grad_enabled()

    found, runs = [], Counter()
    for is_rewound, settings in (
        (False, {}),
        (True, {}),
        (True, {"activation_checkpointing": False}),
    ):
        trainer = trainer_of(kind, base, is_rewound, bf16=False, **settings)
        trainer.add_callback(Noting())
        for layer in trainer.model.get_base_model().model.layers:
            layer.self_attn.register_forward_pre_hook(count)
        trainer.train()
        revformer.undo_rewind(trainer.model)
    for step in 0, 1:
        assert sum(grad.norm() for grad in found[step].values() if grad is not None) > 0
        assert relative_error(found[2 + step], found[step]) < 1e-4
    assert runs[0] < runs[2] == runs[4]


def peak_of(kind, base, is_rewound):
    trainer = trainer_of(kind, base, is_rewound, max_steps=1)
    size = peak_tensor_bytes(trainer.train)
    revformer.undo_rewind(trainer.model)
    return size


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_with_a_large_vocabulary_the_narrow_tile_halves_a_steps_memory(kind, base):
    assert peak_of(kind, base, True) < peak_of(kind, base, False) / 2


def test_in_a_deep_model_rewinding_saves_memory_beyond_the_narrow_tile(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 256)
    sizes = {"hidden_size": 64, "num_hidden_layers": 48, "attention_dropout": 0.0}
    deep = str(save_base(tmp_path / "deep", **sizes))
    assert peak_of("sft", deep, True) < 0.7 * peak_of("sft", deep, False)


def test_speed_up_trains_a_trainers_model_with_its_gradients(base):
    def update(is_fast):
        trainer = trainer_of("sft", base, False, bf16=False)
        if is_fast:
            revformer.speed_up(trainer.model)
        trainer.train()
        revformer.undo_rewind(trainer.model)
        return {name: p for name, p in trainer.model.named_parameters() if "lora_B" in name}

    assert 0 < relative_error(update(True), update(False)) < 1e-4


def test_transformers_trainer_evaluates_without_logits_unless_a_metric_needs_them(base, tmp_path):
    def evaluate(model, **options):
        settings = tf.TrainingArguments(tmp_path, use_cpu=True, bf16=True)
        return tf.Trainer(model, settings, eval_dataset=rows, **options).evaluate()

    def mean_logit(outputs):
        return {"logit": float(outputs.predictions.mean())}

    rows = [{"input_ids": x, "labels": x} for x in torch.randint(3, 290, (8, 64))]
    plain, rewound = (tf.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    revformer.rewind(rewound)
    assert peak_tensor_bytes(lambda: evaluate(rewound)) < 8 * 64 * 20_000 * 2 / 2
    ours, theirs = (evaluate(model, compute_metrics=mean_logit) for model in (rewound, plain))
    assert ours["eval_logit"] == theirs["eval_logit"]
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)
