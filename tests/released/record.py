"""Store what a release makes and offers, for the tests in this folder.

With that release installed, run `python -m tests.released.record tests/released/COMMIT`.
What has been recorded is never made again or edited.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import revformer
from tests.data.files import as_csv, as_jsonl
from tests.hf.tiny import save_base
from tests.released import interface
from tests.support import sample_text, write_tokenizer
from tests.tiny_runs import configure

SHARED = """
    model.dim=8 model.depth=2 model.heads=2 model.bucket_size=4 model.n_features=8 model.window=8
    data.seq_len=32 trainer.steps=3 trainer.batch_size=4 trainer.log_every=1 trainer.precision=fp32
    trainer.device=cpu trainer.eval_tokens=200 optim.warmup_steps=2 optim.decay_steps=6
""".split()
RUNS = {
    "reformer": "data.path=text.txt model.dropout=0.1 model.attn_dropout=0.1 model.ff_chunks=2",
    "performer": "data.path=text.txt model=performer optim=adamw model.redraw_every=2",
    "sliced": "data.path=text.txt model=favor model.local_heads=1 model.slice_len=12 "
    "model.positions=axial model.feature_map=relu model.activation=relu2",
    "tied": "data.path=records.jsonl model=transformer model.tie_layers=true "
    "data.tokenizer=tokenizer.json model.activation=gelu",
    "mlm": "data.path=text.txt task=mlm model.pattern=[lsh,favor]",
    "classification": "data.path=records.jsonl task=classification optim=adamw",
    "seq2seq": "data.path=records.jsonl task=seq2seq model.positions=learned model.depth=1",
    "duplication": "task=duplication model=lsh model.conv_taps=0",
    "delta": "data.path=records.jsonl model=delta data.isolate_documents=true data.start_len=8 "
    "model.tie_embeddings=true",
    "growing": "data.path=text.txt data.start_len=8",
    "table": "data.path=western.csv task=classification data.split_seed=1 data.encoding=cp1252",
    "ids": "data.path=ids.npy",
    "sharded": "data.path=text.txt trainer.nproc=2 trainer.strategy=fsdp",
    "chat": "data.path=chats.jsonl +experiment=finetune model.pretrained=base model.lora_rank=2",
    "tuned": "data.path=records.jsonl +experiment=finetune model.pretrained=base",
    "quick": "data.path=text.txt +experiment=quick data.vocab_size=270 trainer.max_minutes=null "
    "model.ff_dim=8",
    "cleared": "data.path=text.txt data.split=[10,45,45]",  # an epoch is under three steps
    "regression": "data.path=records.jsonl task=regression",
    "tagging": "data.path=tags.jsonl task=tagging",
    "levels": "data.path=table.npz task=classification",
    "images": "data.path=table.npz",
    "listops": "task=listops task.eval_examples=8",
    "recall": "task=recall task.pairs=2",
    "head": "data.path=records.jsonl task=classification model.pretrained=base model.lora_rank=2",
    "tuned_mlm": "data.path=records.jsonl init_from=runs/mlm",
    "folder": "data.path=folder task=classification",
}
_SMALL_TABLES = "reformer performer sliced tied delta growing ids sharded quick images".split()
TOKENS = torch.tensor([list(b"a bucket of tokens")])
SWEEP = ["-m", *SHARED, "data.path=text.txt", "seed=1,2", "hydra.sweep.dir=sweep"]


def overrides(name):
    """A pretrained model has sizes of its own."""
    own = RUNS[name].split()
    own += ["model.ngram_rows=61"] * (name in _SMALL_TABLES)
    return [key for key in SHARED if not ("model.pretrained=base" in own and "model." in key)] + own


class Waves(revformer.Task):
    """The task of the run that is started from Python."""

    def train_batch(self, indices):
        return torch.stack([torch.arange(80.0).mul(n + 1).sin().view(10, 8) for n in indices])

    def loss(self, model, batch):
        return (model(batch) - batch.flip(-1)).square().sum(), batch.numel()


def own_model():
    return revformer.Reformer(8, 2, 2, max_len=16, bucket_size=2, window=4)


def fit_own_model(directory, steps):
    config = revformer.TrainerConfig(steps, log_every=1, precision="fp32", device="cpu")
    optim = revformer.OptimConfig(warmup_steps=2, decay_steps=6)
    revformer.Trainer(own_model(), Waves(), directory, config, optim).fit()


def logits(run):
    if run.name == "python":
        return revformer.load(run, model=own_model())(Waves().train_batch(range(1))).detach()
    tokens = TOKENS[:, :6] % 16 if run.name in ("levels", "images", "listops") else TOKENS
    return revformer.load(run)(*[tokens] * (2 if run.name == "seq2seq" else 1)).detach()


def losses(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train/loss"] for line in lines]


def _command(name, *arguments):
    command = [sys.executable, "-m", f"revformer.{name}", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def _write_data():
    Path("text.txt").write_text(sample_text(3000))
    rng = random.Random(0)
    texts = [sample_text(rng.randint(5, 25), seed) for seed in range(60)]
    records = [{"text": t, "label": len(t) % 3, "source": t, "target": t[::-1]} for t in texts]
    Path("records.jsonl").write_bytes(as_jsonl(records))
    western = [record | {"text": f"Un café: {record['text']}"} for record in records]
    Path("western.csv").write_bytes(as_csv(western, "cp1252"))
    turns = (
        ({"role": "user", "content": t[:9]}, {"role": "assistant", "content": t}) for t in texts
    )
    Path("chats.jsonl").write_bytes(as_jsonl({"messages": messages} for messages in turns))
    np.save("ids.npy", np.frombuffer(sample_text(3000).encode(), np.uint8).reshape(60, 50))
    tagged = ({"tokens": t.split(), "tags": ["OX"[len(w) % 2] for w in t.split()]} for t in texts)
    Path("tags.jsonl").write_bytes(as_jsonl(tagged))
    np.savez("table.npz", x=np.random.default_rng(0).normal(size=(60, 2, 3)), y=np.arange(60) % 2)
    Path("folder").mkdir()
    for name, part in ("train", records[:40]), ("test", records[40:]):
        Path("folder", f"{name}.jsonl").write_bytes(as_jsonl(part))
    write_tokenizer(Path())
    save_base(Path("base"), num_hidden_layers=2, hidden_size=8, intermediate_size=8)


def record(target):
    _write_data()
    expected, outputs = {}, {}
    for name in [*RUNS, "python"]:
        run, later = Path("runs", name), Path("later", name)
        if name == "python":
            torch.manual_seed(0)
            fit_own_model(run, 3)
            fit_own_model(shutil.copytree(run, later), 6)
        else:
            _command("train", *overrides(name), f"hydra.run.dir={run}")
            _command("train", f"resume={shutil.copytree(run, later)}", "trainer.steps=6")
        expected[name], outputs[name] = {"losses": losses(later)}, logits(run)
        if name != "python":
            scores = json.loads(_command("evaluate", run, "--json", "--tokens=200"))
            expected[name]["scores"] = {k: v for k, v in scores.items() if k != "checkpoint"}
    _command("train", *SWEEP)
    _command("export", "runs/delta", "--format=transformers", "--output=export")
    save_file(outputs, "logits.safetensors")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    offered = {
        "names": interface.names(),
        "keys": interface.keys(_command("train", "--cfg", "job")),
        "choices": interface.choices(),
        "flags": interface.flags(),
    }
    sections = (f' "{name}": {_one_per_line(values)}' for name, values in offered.items())
    Path("interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
    Path("experiments.json").write_text(_one_per_line(_experiments()) + "\n")
    Path("data/.prepared").rename("stores")
    unwanted = shutil.ignore_patterns("later", "data", "*.lock", "multirun.yaml")
    shutil.copytree(".", target, ignore=unwanted)


def _experiments():
    """The settings of each experiment, as far as they do not follow from its data."""
    names = [choice[11:] for choice in interface.choices() if choice.startswith("experiment/")]
    base = {"finetune": ["model.pretrained=base"]}
    configs = {name: configure(f"+experiment={name}", *base.get(name, [])) for name in names}
    return {name: config.as_keys() for name, config in configs.items()}


def _one_per_line(values):
    if isinstance(values, list):
        return json.dumps(values, indent=2)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return "{\n" + ",\n".join(lines) + "\n }"


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(target)
