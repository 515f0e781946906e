"""Test accuracy on ListOps for each kind of attention, with `+experiment=listops` on one thread.

Each model has one layer of its kind and one local layer. The settings were chosen with the delta
rule, on the validation split.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from revformer.cli.console import table

KINDS = "delta", "lsh", "favor", "full", "local"


def command(module: str, *arguments: str) -> str:
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output([sys.executable, "-m", module, *arguments], env=env, text=True)


def measure(kind: str, steps: int) -> list[str]:
    with tempfile.TemporaryDirectory() as run:
        keys = f"model.pattern=[{kind},local]", f"trainer.steps={steps}", "task.eval_examples=8"
        began = time.perf_counter()
        command("revformer.train", "+experiment=listops", *keys, f"hydra.run.dir={run}")
        minutes = (time.perf_counter() - began) / 60
        scores = json.loads(command("revformer.evaluate", run, "--split=test", "--json"))
    majority = max(sum(row.values()) for row in scores["confusion"].values()) / scores["examples"]
    return [kind, str(steps), f"{minutes:.1f}", f"{scores['accuracy']:.1%}", f"{majority:.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--steps", type=int, default=300)
    flags = parser.parse_args()
    rows = [measure(kind, flags.steps) for kind in flags.kinds]
    print(table(["attention", "steps", "minutes", "accuracy", "majority class"], rows))
