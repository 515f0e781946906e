"""The dry run's memory against the peak of the real process, from its start to its exit.

Each case trains for two steps, validates, saves and samples. The models with a name of the hub are
downloaded. The others have random weights, in the shape of a real model but with fewer layers.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from inspect import getsource
from pathlib import Path

import torch
import transformers as tf

from revformer.cli.console import table

SMOL, LORA = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.lora_rank=8"
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
_SMALL = _ATTENTION | {"hidden_size": 1024, "num_hidden_layers": 12, "vocab_size": 49152}
SHAPES = {
    "gpt_oss": _SMALL | {"intermediate_size": 512, "num_local_experts": 8, "num_hidden_layers": 8},
    "mixtral": _SMALL | {"intermediate_size": 1024, "num_local_experts": 4},
    "gemma2": _SMALL | {"intermediate_size": 4096, "sliding_window": 1024},
    "phi3": _SMALL | {"intermediate_size": 2816, "pad_token_id": 0},
}
CASES = {
    "ours": "data.seq_len=16384 model.dim=256 model.depth=12",
    "ours, stored": "data.seq_len=8192 model.dim=256 model.depth=12 model.memory=store",
    "ours, in slices": "+experiment=million_sliced data.seq_len=65536",
    "SmolLM2": f"model.pretrained={SMOL} {LORA} data.seq_len=512",
    "SmolLM2, nf4": f"model.pretrained={SMOL} {LORA} model.base_dtype=nf4 data.seq_len=2048",
    "SmolLM2, all weights": f"model.pretrained={SMOL} data.seq_len=512",
    "gpt_oss": f"{LORA} data.seq_len=4096",
    # The estimator was not developed on those below.
    "GPT-2": f"model.pretrained=openai-community/gpt2 {LORA} model.memory=store",
    "RoBERTa": "model.pretrained=FacebookAI/roberta-base task=classification",
    "T5": f"model.pretrained=google-t5/t5-small {LORA} task=regression data.seq_len=2048",
    "mixtral": f"{LORA} data.seq_len=2048 model.memory=checkpoint",
    "gemma2": f"{LORA} data.seq_len=4096",
    "phi3": "data.seq_len=2048",
}
_SHORT = "trainer.steps=2 trainer.batch_size=2 trainer.micro_batch_size=1 trainer.eval_tokens=1024"
# The peak that the system has seen, which is in KiB on Linux.
_MEASURED = """import atexit, resource, runpy
atexit.register(lambda: print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
runpy.run_module("revformer.train", run_name="__main__", alter_sys=True)"""


def keys_of(name: str, folder: Path) -> list[str]:
    text, keys = 8 * getsource(torch.nn.functional), CASES[name].split()
    if name in SHAPES:
        config = tf.AutoConfig.for_model(name, **SHAPES[name])
        tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
        tf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "base")
        keys.append(f"model.pretrained={folder / 'base'}")
    if any(key.startswith("model.pretrained=") for key in keys):
        is_free = not any(key.startswith(("task=", "model.memory=")) for key in keys)
        keys += ["model.fast_kernels=false", *["model.memory=reversible"] * is_free]
    if any(key.startswith("task=") for key in keys):
        starts = random.Random(0).sample(range(len(text) // 2), 60)
        rows = ({"text": text[at : at + 20_000], "label": at % 2} for at in starts)
        (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    else:
        (path := folder / "data.txt").write_text(text)
    return [*_SHORT.split(), *keys, f"data.path={path}", "hydra.run.dir=run"]


def compare(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _MEASURED, *keys_of(name, Path(folder))]
        shown, real = (
            subprocess.run(
                command + more, cwd=folder, stdout=subprocess.PIPE, text=True, check=True
            ).stdout
            for more in (["dry_run=true"], [])
        )
    number, unit = re.findall(r"memory +([\d,.]+) (\w+)", shown)[0]
    predicted = float(number.replace(",", "")) * (1024 if unit == "GiB" else 1)
    peak = int(re.findall(r"peak (\d+)", real)[-1]) / 1024
    row = [name, f"{predicted:,.0f}", f"{peak:,.0f}", f"{predicted / peak - 1:+.0%}"]
    print(*row, file=sys.stderr)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    rows = [*map(compare, parser.parse_args().cases)]
    print(table(["", "predicted MiB", "real MiB", "error"], rows))
