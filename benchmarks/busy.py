"""The default run on a machine where another process takes one core, and on a quiet one.

The seconds are those of a step, and the settings take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

CASES = "busy, one thread", "busy, our default", "quiet, unwatched", "quiet, our default"
TRAIN = """
import contextlib, os
from revformer.cli.train import main
from revformer.training.distributed import world
if "unwatched" in os.environ["CASE"]:  # as OpenMP is by itself
    world.yielding_when_busy = contextlib.nullcontext
main()
"""


def seconds_of(name: str, data: str) -> float:
    keys = "trainer.steps=24 trainer.log_every=1 trainer.sample=false trainer.eval_tokens=1024"
    command = [sys.executable, "-c", TRAIN, *keys.split(), f"data.dir={data}"]
    load = [sys.executable, "-c", "while True: pass" if name.startswith("busy") else ""]
    with tempfile.TemporaryDirectory() as run, subprocess.Popen(load) as other:
        try:
            env = os.environ | {"CASE": name} | ({"OMP_NUM_THREADS": "1"} if "one" in name else {})
            subprocess.run(
                [*command, f"hydra.run.dir={run}"], env=env, capture_output=True, check=True
            )
        finally:
            other.kill()
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    clock = [row["train/seconds"] for row in rows if "train/loss" in row]
    return (clock[-1] - clock[3]) / 20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as data:
        rounds = [[seconds_of(name, data) for name in CASES] for _ in range(repeats)]
    for name, times in zip(CASES, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {median(times):.3f} s ({min(times):.3f}-{max(times):.3f})")
