"""LoRA on a base that stays on disk, at 512 tokens. The models have random weights. Needs Linux.

`job` takes Llama 3.1 8B's shape through every command, and reports the peak resident memory of
each, mapped pages included. `time` compares steps on Llama 3.2 1B's shape.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from inspect import getsource
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from measuring import in_fresh_process, status_mib
from phases import NAME

from revformer.cli.console import table
from revformer.hf.tensor_files import SINGLE_FILE, ShardWriter
from revformer.runs.resolve import Request, resolve
from revformer.runs.train import run
from revformer.streaming import read_ahead
from revformer.training.reporting.metrics import read_metrics

LENGTH, STEPS = 512, 2
SHAPES: dict[str, dict[str, Any]] = {
    "job": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "time": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
KEYS = {"model.lora_rank": 8, "data.seq_len": LENGTH, "trainer.batch_size": 1}
IMPORTS = "import revformer.cli.train, revformer.hf.pretrained as p, peft, transformers as t; t.LlamaForCausalLM"  # noqa: E501


def write_model(folder: Path, dtype: torch.dtype, sizes: dict[str, Any]) -> int:
    """Returns its bytes. It is never in memory: each tensor repeats one block of noise."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = tf.LlamaConfig(vocab_size=128_256, dtype=dtype, **heads, **sizes)
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
    tensors = {name: p.detach() for name, p in model.named_parameters()}
    writer = ShardWriter(folder, {SINGLE_FILE: tensors})
    for name, like in tensors.items():
        noise = (0.02 * torch.randn(1_000_003) + (like.dim() == 1)).to(dtype)
        writer.write(name, noise.repeat(like.numel() // len(noise) + 1)[: like.numel()])
    os.sync()
    return sum(x.nbytes for x in tensors.values())


def measured(*command: Any, **options: Any) -> tuple[float, float]:
    """The seconds and the peak MiB of a Python process."""
    began, process = time.monotonic(), subprocess.Popen([sys.executable, *command], **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.monotonic() - began, usage.ru_maxrss / 1024


def job(scratch: Path, flags: argparse.Namespace) -> None:
    places = {"model.pretrained": "base", "data.path": "text.txt", "hydra.run.dir": "run"}
    keys = KEYS | places | {"trainer.eval_tokens": 64}
    train = ["revformer.train", *(f"{key}={value}" for key, value in keys.items()), *flags.keys]
    (scratch / "one.jsonl").write_text('{"text": "Rivers run to the sea."}\n')
    commands = {
        "dry_run": [*train, "dry_run=true"],
        "train": [*train, "trainer.steps=1"],
        "resume": [*train, "trainer.steps=2", "resume=run", "trainer.sample=false"],
        "predict": ["revformer.predict", "run", "--data", "one.jsonl", "--output", "out.jsonl"],
        "export": ["revformer.export", "run", "--format", "transformers", "--output", "merged"],
    }
    rows, imports = [], measured("-c", IMPORTS)[1]
    for name in flags.commands or commands:
        seconds, peak = measured("-m", *commands[name], cwd=scratch)
        rows.append([name, f"{seconds:.0f}", f"{peak - imports:,.0f}"])
        print(*rows[-1], flush=True)
    print(table(["", "seconds", f"MiB above {imports:.0f} of imports"], rows))


def our_step(scratch: Path, keys: dict[str, Any], is_cold: bool) -> tuple[float, float]:
    """Its seconds, and the run's peak MiB. If `is_cold`, the file cache keeps three layers."""
    reach = read_ahead._Reader.reach

    def evicting(reader: Any, index: int) -> None:
        if index != reader._current:
            for layer in (x for n, x in enumerate(reader._layers) if abs(n - index) > 1):
                for x in layer:
                    evict(x.file.path, x.start, x.count * x.dtype.itemsize)
            near = [pair for pair in reader._recent if abs(pair[0] - index) <= 1]
            reader._recent.clear()
            reader._recent.extend(near)
        reach(reader, index)

    read_ahead._Reader.reach = evicting if is_cold else reach
    places = {"model.pretrained": "base", "data.path": "text.txt", "data.dir": "data"}
    keys = KEYS | keys | {key: str(scratch / path) for key, path in places.items()}
    keys |= {"trainer.steps": STEPS, "trainer.eval_tokens": 16, "trainer.sample": False}
    with tempfile.TemporaryDirectory() as folder:
        run(resolve(Request(keys, {}, {})), Path(folder))
        speeds = [row.get("train/tokens_per_second", 0) for row in read_metrics(Path(folder))]
    return LENGTH / max(speeds), status_mib("VmHWM")


def evict(path: Path, start: int = 0, size: int = 0) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def soup_step(scratch: Path, libraries: Path) -> tuple[float, float]:
    """The seconds of its mean step, as it logs them, and its peak MiB."""
    text = (scratch / "text.txt").read_text()[: 12 * LENGTH]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
    (scratch / "soup.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * STEPS)
    training = {"epochs": 1, "batch_size": 1, "gradient_accumulation_steps": 1, "logging_steps": 1}
    training |= {"quantization": "none", "stream_layers": True, "stream_source": "disk"}
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    data = {"train": "soup.jsonl", "format": "chatml", "max_length": LENGTH, "val_split": 0}
    settings = {
        "base": str(scratch / "base"),
        "task": "sft",
        "data": data,
        "training": training | {"lora": {"r": 8, "dropout": 0, "target_modules": targets}},
        "output": "soup",
    }
    (scratch / "soup.yaml").write_text(json.dumps(settings))
    environment = os.environ | {"PYTHONPATH": str(libraries.absolute()), "HOME": str(scratch)}
    with (scratch / "soup.log").open("w") as log:
        how = {"cwd": scratch, "env": environment, "stdout": log, "stderr": log}
        _, peak = measured("-m", "soup_cli", "train", "--config", "soup.yaml", "--yes", **how)
    found = re.findall(r"'train_runtime': '([\d.]+)", (scratch / "soup.log").read_text())
    return float(found[0]) / STEPS, peak


def steps(scratch: Path, flags: argparse.Namespace) -> None:
    disk, lean = {"model.weights": "disk"}, {"model.memory": "checkpoint"}
    cases = {
        "in memory, all activations kept": ({}, False),
        "in memory, each layer run twice": (lean, False),
        "on disk, cached": (disk, False),
        "on disk, cold": (disk, True),
    }
    rows = []
    for name, (keys, is_cold) in cases.items():
        evict(scratch / "base" / SINGLE_FILE)  # all begin alike, and the probes fill the cache
        rows.append([name, *in_fresh_process(our_step, scratch, keys, is_cold)])
    if flags.soup:
        rows.append(["Soup, on disk, cached", *soup_step(scratch, flags.soup)])
    imports = measured("-c", IMPORTS)[1]
    figures = [[n, f"{s:.1f}", f"{s / rows[1][1]:.2f}", f"{m - imports:,.0f}"] for n, s, m in rows]
    print(table(["", "seconds a step", "ratio", "MiB above the imports"], figures))
    evict(file := scratch / "base" / SINGLE_FILE)
    began = time.monotonic()
    shutil.copyfile(file, os.devnull)
    print(f"To read the cold file once takes {time.monotonic() - began:.1f} seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SHAPES)
    parser.add_argument("--stored", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--depth", type=int, help="fewer layers")
    parser.add_argument("--commands", nargs="+", help="only these of the job")
    parser.add_argument("--keys", nargs="+", default=[], help="further settings of the job")
    parser.add_argument("--soup", type=Path, help="the folder that `make soup` fills")
    flags = parser.parse_args()
    sizes = SHAPES[flags.suite] | ({"num_hidden_layers": flags.depth} if flags.depth else {})
    sizes["tie_word_embeddings"] = flags.suite == "time"
    with tempfile.TemporaryDirectory() as scratch:
        dtype = getattr(torch, flags.stored)
        size = in_fresh_process(write_model, Path(scratch, "base"), dtype, sizes)
        print(f"The weights take {size / 2**30:.1f} GiB on disk.", flush=True)
        Path(scratch, "text.txt").write_text(getsource(torch.nn.functional))
        (job if flags.suite == "job" else steps)(Path(scratch), flags)


if __name__ == "__main__":
    main()
