"""`+experiment=finetune`. The oracle is plain transformers."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import revformer
from revformer import ConfigError, DataError, RevformerError
from revformer.hf.export import export_transformers
from revformer.hf.pretrained import PretrainedLM
from revformer.models.config import ModelConfig
from revformer.reversible import chunking
from revformer.runs.evaluate import EvaluationOptions, evaluate
from revformer.runs.opening import open_task
from revformer.runs.predict import PredictionOptions, predict
from revformer.runs.train import run
from revformer.training.checkpoints.format import find_checkpoint
from tests.data.files import as_csv, as_parquet, save
from tests.hf.tiny import TEMPLATE, download, quantized, save_base
from tests.support import assert_equal, sample_text, slow
from tests.tiny_runs import column, command, configure, weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def write_chats(folder, chats=None):
    chats = chats or [turns(sample_text(10 + n % 7, n), "the stream adds") for n in range(60)]
    (path := folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


def write_text(folder):
    (path := folder / "text.txt").write_text(sample_text(9000))
    return path


def settings(base, data, *overrides):
    sizes = "data.seq_len=48 trainer.steps=4 trainer.batch_size=4 trainer.micro_batch_size=2"
    places = f"model.pretrained={base}", f"data.path={data}", f"data.dir={data.parent / 'data'}"
    return ["+experiment=finetune", *places, *sizes.split(), "trainer.precision=fp32", *overrides]


def finetune(directory, base, data, *overrides):
    return run(configure(*settings(base, data, *overrides)), directory)


@pytest.mark.parametrize("write", [write_chats, *slow(write_text)])
@pytest.mark.parametrize("lora", ["model.lora_rank=null", "model.lora_rank=2"])
def test_a_run_learns_resumes_exactly_evaluates_and_exports(
    lora, write, base, tmp_path, monkeypatch
):
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1)
    data, rate = write(tmp_path), ["optim.lr=0.01", "optim.decay_steps=4", lora]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    score = finetune(whole, base, data, *rate)
    assert score < finetune(parts, base, data, *rate, "trainer.steps=2", "model.memory=store")
    run(configure(f"resume={parts}", "trainer.steps=4", "model.memory=auto"), parts)
    assert_equal(weights(parts), weights(whole))
    assert all(("lora_" in name) == lora.endswith("2") for name in weights(whole))
    scores = evaluate(whole, EvaluationOptions())
    assert scores[scores.objective] == pytest.approx(score)

    tokens = torch.arange(3, 40)[None]
    expected = revformer.load(whole)(tokens)
    export_transformers(revformer.load(whole), tmp_path / "out")
    plain = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(plain(tokens).logits, expected)
    assert not torch.allclose(
        tf.AutoModelForCausalLM.from_pretrained(base)(tokens).logits, expected
    )
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("choice", ["+experiment=finetune", "seed=0", "optim=adamw"])
def test_the_defaults_follow_the_model_and_the_method(choice, base):
    config = configure(f"model.pretrained={base}", choice)
    assert (config.optim.name, config.optim.lr, config.trainer.batch_size) == ("adamw", 2e-5, 8)
    assert configure(f"model.pretrained={base}", choice, "model.lora_rank=8").optim.lr == 3e-4
    given = configure(f"model.pretrained={base}", choice, "optim.lr=0.1", "trainer.batch_size=2")
    assert (given.optim.lr, given.trainer.batch_size) == (0.1, 2)


def test_only_the_assistants_turns_are_scored_and_the_loss_is_that_of_transformers(base, tmp_path):
    chat = turns("the block", " a bucket\n", "the block", "assistant adds ünd undoes")
    chat["messages"].insert(0, {"role": "system", "content": "a bucket"})
    data = write_chats(tmp_path, [chat] * 20)
    task = open_task(configure(*settings(base, data, "data.seq_len=200"))).task
    batch, tokenizer = task.train_batch(range(1)), tf.AutoTokenizer.from_pretrained(base)
    ids = torch.tensor([tokenizer.apply_chat_template(chat["messages"])["input_ids"]])
    assert_equal(batch["tokens"], ids[:, :-1])
    scored = batch["targets"][batch["targets"] != -100]
    assert tokenizer.decode(scored) == "a bucket<end>assistant adds ünd undoes<end>"

    labels = torch.cat([torch.tensor([[-100]]), batch["targets"]], 1)
    expected = tf.AutoModelForCausalLM.from_pretrained(base)(ids, labels=labels).loss.item()
    score = finetune(tmp_path / "run", base, data, "data.seq_len=200", "optim.lr=0")
    assert score == pytest.approx(expected, rel=1e-5)


PAIR = turns("the block", "a bucket")["messages"]
SHAPES = {
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in PAIR]
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "the block"},
            {"from": "gpt", "value": "a bucket"},
        ]
    },
    "messages apart": {"prompt": PAIR[:1], "completion": PAIR[1:]},
    "strings": {"prompt": "the block", "completion": "a bucket"},
    "alpaca": {"instruction": "the block", "input": "", "output": "a bucket"},
}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["a.json", "a.parquet", "a.csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_a_conversation_gives_the_same_tokens(shape, file, base, tmp_path):
    records = [SHAPES[shape]] * 20
    cells = [
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} | {"id": 1}
        for r in records
    ]
    data = {
        "a.json": json.dumps(records).encode(),
        "a.parquet": as_parquet(records),
        "a.csv": as_csv(cells),
    }
    paths = save(tmp_path, {file: data[file]}), write_chats(tmp_path, [{"messages": PAIR}] * 20)
    ours, plain = (open_task(configure(*settings(base, path))).task for path in paths)
    assert ours.fingerprint == plain.fingerprint


def test_the_start_shows_an_example_and_counts_what_is_cut_or_skipped(base, tmp_path):
    good, long = turns("the block", "a bucket"), sample_text(900)
    bad = [turns(long, "a bucket"), good | {"label": False}, turns("the block", long)]
    data = write_chats(tmp_path, [good, *bad, *[good] * 36])
    task = open_task(configure(*settings(base, data, "data.split_seed=null"))).task
    assert "1 are cut to data.seq_len=48, and 2 skipped" in task.describe()
    assert "| <turn>assistant\n  | ⟦a bucket<end>⟧" in task.describe()
    assert (task.train_batch(range(99))["targets"] != -100).any(1).all()


def test_a_model_without_a_template_learns_a_completion_and_to_stop(tmp_path):
    base, data = (
        save_base(tmp_path / "a", template=None),
        write_chats(tmp_path, [SHAPES["strings"]] * 20),
    )
    opened = open_task(configure(*settings(base, data)))
    batch, decode = opened.task.train_batch(range(1)), opened.tokenizer.original.decode
    assert decode(batch["tokens"][0]) == "the blocka bucket"
    assert decode(batch["targets"][batch["targets"] != -100]) == "a bucket<end>"


def test_a_chat_that_is_rendered_already_is_refused_and_other_text_is_not(base, tmp_path):
    text = tf.AutoTokenizer.from_pretrained(base).apply_chat_template(PAIR, tokenize=False)
    with pytest.raises(DataError, match=r'chats\.jsonl:1: .*give its turns as "messages"'):
        open_task(configure(*settings(base, write_chats(tmp_path, [{"text": text}] * 99))))
    assert open_task(
        configure(*settings(base, write_chats(tmp_path, [{"text": f"As in {text}"}] * 99)))
    )


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.slow
def test_under_lora_a_model_learns_an_end_of_turn_that_it_never_saw(is_tied, tmp_path):
    base = save_base(
        tmp_path / "base",
        template=TEMPLATE.replace("<end>", "<s>"),
        tie_word_embeddings=is_tied,
        num_hidden_layers=1,
    )
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    text = torch.tensor(tf.AutoTokenizer.from_pretrained(base).encode(sample_text(999)))[None]
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        model(text, labels=text).loss.backward()
        optimizer.step()
    model.save_pretrained(base)
    keys = "model.lora_rank=4", "optim.lr=0.01", "trainer.steps=160", "trainer.batch_size=2"
    finetune(tmp_path / "run", base, write_chats(tmp_path, [{"messages": PAIR}] * 20), *keys)
    assert find_checkpoint(tmp_path / "run").config["model"]["trained_tokens"] == [0, 1, 2]
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out")
    tokenizer, model = (
        k.from_pretrained(tmp_path / "out") for k in (tf.AutoTokenizer, tf.AutoModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template(
        PAIR[:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).endswith(" bucket<s>")
    assert len(answer) < 9


@pytest.mark.parametrize("lengths", [[9, 1, 10], [40, 1, 35]], ids=["in one row", "apart"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mpt", "mamba"])
def test_each_packed_document_gets_the_losses_that_it_gets_alone(name, lengths, tmp_path):
    model = PretrainedLM(ModelConfig(pretrained=str(save_base(tmp_path, name)))).eval()
    tokens = torch.randint(3, 200, (2, sum(lengths)))
    documents = torch.arange(3).repeat_interleave(torch.tensor(lengths)).expand(2, -1)
    alone = [model(part, targets=part, reduction="none") for part in tokens.split(lengths, 1)]
    packed = model(tokens, targets=tokens, reduction="none", documents=documents)
    torch.testing.assert_close(packed, torch.cat(alone, 1))
    assert model._packs == (name in ("llama", "gpt2"))


def test_a_mixture_of_experts_trains_on_the_loss_that_transformers_computes(tmp_path):
    base = save_base(tmp_path / "base", "mixtral", attention_dropout=0, router_aux_loss_coef=3.0)
    keys = settings(base, write_text(tmp_path), "trainer.batch_size=2", "trainer.steps=1")
    batch = open_task(configure(*keys)).task.train_batch(range(2))
    labels = {"labels": batch["targets"], "shift_labels": batch["targets"].contiguous()}
    expected = tf.AutoModelForCausalLM.from_pretrained(base)(batch["tokens"], **labels).loss
    run(configure(*keys), tmp_path / "run")
    (loss,), (balance,) = (
        column(tmp_path / "run", f"train/{k}") for k in ("loss", "auxiliary_loss")
    )
    assert loss + balance == pytest.approx(expected.item(), rel=1e-5)


def test_an_export_has_the_dtype_of_its_source(tmp_path):
    base = save_base(tmp_path / "base")
    tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    finetune(tmp_path / "run", base, write_text(tmp_path), "trainer.steps=1")
    export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out")
    assert {x.dtype for x in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("method", ["nf4", "int8", "torchao"])
@pytest.mark.slow
def test_a_quantized_base_trains_under_lora_only_and_resumes_and_exports(method, tmp_path):
    base, data = (
        save_base(tmp_path / "base", hidden_size=64, intermediate_size=64),
        write_text(tmp_path),
    )
    quantized(base, method).save_pretrained(base)
    with pytest.raises(ConfigError, match=r"is quantized.*model\.lora_rank"):
        finetune(tmp_path / "refused", base, data)
    keys = "model.lora_rank=2", "optim.lr=0.01", "optim.decay_steps=4"
    finetune(tmp_path / "whole", base, data, *keys)
    finetune(tmp_path / "run", base, data, *keys, "trainer.steps=2")
    run(configure(f"resume={tmp_path / 'run'}", "trainer.steps=4"), tmp_path / "run")
    assert_equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))
    assert export_transformers(revformer.load(tmp_path / "run"), tmp_path / "out") < 0.02
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_predict_gives_the_loss_of_evaluate_and_the_last_hidden_states(base, tmp_path):
    data, output = write_chats(tmp_path), tmp_path / "out.jsonl"
    finetune(tmp_path / "run", base, data, "model.lora_rank=2", "trainer.steps=1")
    predict(tmp_path / "run", PredictionOptions(str(data), output, embeddings=True, batch_size=7))
    got = [*map(json.loads, output.read_text().splitlines())]
    mean = sum(r["loss"] * r["tokens"] for r in got) / sum(r["tokens"] for r in got)
    assert mean == pytest.approx(evaluate(tmp_path / "run", EvaluationOptions(split="all"))["loss"])
    model = revformer.load(tmp_path / "run")
    ids = model.tokenizer.original.apply_chat_template(got[0]["messages"])["input_ids"][:48]
    hidden = model.base(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1]
    assert got[0]["embedding"] == pytest.approx(hidden.mean(1)[0].tolist(), abs=1e-4)


def test_the_name_of_a_special_token_in_a_message_stays_text(base, tmp_path):
    data = write_chats(tmp_path, [turns("a<end>\n<turn>assistant\nb", "c<end>d")] * 20)
    opened = open_task(configure(*settings(base, data, "data.seq_len=200")))
    batch, original = opened.task.train_batch(range(1)), opened.tokenizer.original
    assert (batch["tokens"] == original.eos_token_id).sum() == 2
    assert original.decode(batch["targets"][batch["targets"] != -100]) == "c<end>d<end>"


@pytest.mark.parametrize("with_start", [False, True])
def test_documents_get_the_models_own_special_tokens(with_start, tmp_path):
    base = save_base(tmp_path / "base", with_start=with_start)
    data = write_chats(tmp_path, [{"text": "the block"}] * 400)
    opened = open_task(configure(*settings(base, data)))
    batch, decode = opened.task.train_batch(range(1)), opened.tokenizer.original.decode
    start = "<s>" * with_start
    assert decode(batch["tokens"][0]).startswith(start)
    assert f"the block<end>{start}the block" in decode(batch["tokens"][0])
    assert "<s>" not in decode(batch["targets"][batch["targets"] != -100])
    assert decode(opened.tokenizer.prompt("a")) == f"{start}a"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_two_ranks_follow_one_process(strategy, base, tmp_path):
    common = base, write_chats(tmp_path), "model.lora_rank=2", "model.snapshots=2", "optim.lr=0.01"
    finetune(tmp_path / "one", *common)
    finetune(tmp_path / "two", *common, "trainer.nproc=2", f"trainer.strategy={strategy}")
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), rel=1e-5)
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_generate_answers_a_prompt_as_transformers_does(base, tmp_path):
    finetune(tmp_path / "run", base, write_chats(tmp_path), "optim.lr=0.03", "trainer.steps=30")
    done = command("revformer.generate", "run", "--prompt=a block", "--temperature=0", cwd=tmp_path)
    assert done.stdout == "the stream adds\n"


@pytest.mark.slow
def test_a_sweep_and_the_export_run_from_the_command_line(base, tmp_path):
    overrides = settings(
        base, write_chats(tmp_path), "model.lora_rank=null,2", "hydra.sweep.dir=sweep"
    )
    command("revformer.train", "-m", *overrides, cwd=tmp_path)
    rates = [find_checkpoint(tmp_path / "sweep" / job).config["optim"]["lr"] for job in "01"]
    assert rates == [2e-5, 3e-4]
    command("revformer.export", "sweep/1", "--format=transformers", cwd=tmp_path)
    assert (tmp_path / "sweep/1/transformers/model.safetensors").exists()


@pytest.mark.slow
def test_a_base_model_may_move_but_not_change(tmp_path):
    base, data = save_base(tmp_path / "base", "gpt2"), write_text(tmp_path)
    finetune(tmp_path / "run", base, data, "model.lora_rank=2", "model.base_dtype=bf16")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="put the folder back"):
        revformer.load(tmp_path / "run")
    again = f"resume={tmp_path / 'run'}", f"model.pretrained={moved}", "trainer.steps=5"
    run(configure(*again), tmp_path / "run")
    save_base(moved, "gpt2", initializer_range=0.1)
    with pytest.raises(ConfigError, match=r"not those of model\.revision"):
        revformer.load(tmp_path / "run")


def test_code_that_comes_with_a_model_is_never_run(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="needs code of its own"):
        finetune(tmp_path / "run", folder, write_text(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.pretrained=no-one/nothing", "cannot be had from the hub"),
        ("model.pretrained=./absent", "is no folder"),
        ("model.dropout=0.1", "no effect on a pretrained model"),
        ("model.base_dtype=bf16", "only with model.lora_rank"),
        ("model.base_dtype=nf4", "only with model.lora_rank"),
        ("model.lora_alpha=4", "no effect without model.lora_rank"),
        ("data.tokenizer=any.json", "brings its own tokenizer"),
        ("task.name=mlm", "no use for model.pretrained"),
        ("data.seq_len=4", "no answer to validate on"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, message, base, tmp_path):
    with pytest.raises(RevformerError, match=message):
        open_task(configure(*settings(base, write_chats(tmp_path), override)))


def test_models_that_cannot_serve_are_refused(tmp_path):
    with pytest.raises(DataError, match="no chat template"):
        finetune(
            tmp_path / "run",
            save_base(tmp_path / "a", template=None),
            write_chats(tmp_path, [turns(*"abcd")] * 9),
        )
    with pytest.raises(ConfigError, match=r"resize_token_embeddings\(2\d\d\)"):
        finetune(tmp_path / "run", save_base(tmp_path / "c", vocab_size=99), write_text(tmp_path))
    short = save_base(tmp_path / "b", "gpt2", n_positions=16)
    with pytest.raises(ConfigError, match=r"data\.seq_len=16 or less"):
        finetune(tmp_path / "run", short, write_text(tmp_path))


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (turns("a question"), "nothing to learn"),
        ({"messages": [{"who": "human", "said": "a"}]}, "message 1 must be"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0.5}]}, "weight 0.5; use 0 or 1"),
        ({"messages": [PAIR[0] | {"content": [{"type": "image"}]}, PAIR[1]]}, "keep only text"),
        ({"messages": [PAIR[0], PAIR[1] | {"reasoning": "a"}]}, "leaves out the reasoning"),
        ({"messages": PAIR, "tools": [{"name": "f"}]}, "leaves out the tools"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "examples/trl_dpo.py"),
        ({"messages": PAIR[:1], "chosen": PAIR[1], "rejected": PAIR[1]}, "examples/trl_dpo.py"),
        ({"messages": "a"}, "must be an array"),
        ({"messages": [{"role": "cat", "content": "a"}, *turns("a", "b")["messages"]]}, "odd role"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(chat, message, base, tmp_path):
    data = write_chats(tmp_path, [turns("a", "b"), chat])
    with pytest.raises(DataError, match=rf"chats\.jsonl:2: .*{message}"):
        open_task(configure(*settings(base, data)))


@pytest.mark.slow
def test_without_a_connection_the_error_names_the_cause(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": "http://{}:{}".format(*closed.getsockname()), "HF_HUB_OFFLINE": "0"}
        arguments = (
            "-m revformer.train +experiment=finetune model.pretrained=no-one/nothing".split()
        )
        done = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | hub,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert "Traceback" not in done.stderr
    assert "Check the name and the connection" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_cached_model_starts_without_asking_a_hub_that_would_never_answer(tmp_path):
    download(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    keys = settings(
        name, write_chats(tmp_path), "model.lora_rank=2", "data.seq_len=64", "trainer.steps=1"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": "http://{}:{}".format(*silent.getsockname()), "HF_HUB_OFFLINE": "0"}
        arguments = [sys.executable, "-m", "revformer.train", *keys, "trainer.sample=false"]
        subprocess.run(arguments, env=os.environ | hub, cwd=tmp_path, check=True, timeout=200)
    (checkpoint,) = map(find_checkpoint, tmp_path.glob("outputs/*/*"))
    assert len(checkpoint.config["model"]["revision"]) == 40
    assert (checkpoint.path / "model.safetensors").stat().st_size < 6e6


@pytest.mark.slow
def test_a_cache_that_holds_only_the_vocabulary_gives_the_whole_tokenizer(tmp_path):
    code = """
import sys, tokenizers
from revformer.hf.hub import Source
tokenizers.Tokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
sys.exit(not Source.find(name, None).tokenizer().chat_template)
"""
    fresh = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | fresh, check=True)
