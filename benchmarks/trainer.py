"""What the trainer costs around the model: data and logging, and a corpus of gigabytes."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import hydra
from measuring import status_mib

from revformer.cli.composition import to_run_config
from revformer.cli.console import table
from revformer.cli.train import CONF, register
from revformer.data.built_in import standard_library
from revformer.runs.tasks.built_in import LanguageModelling
from revformer.runs.train import run
from revformer.training.distributed.world import World
from revformer.training.reporting.metrics import Reporter
from revformer.training.step import Stepper


def overhead(folder: Path) -> None:
    """Time 50 steps of the default run, and within them every call for data or logging."""
    spent: dict[str, float] = defaultdict(float)

    def clock(owner: type, method: str, account: str) -> None:
        original = getattr(owner, method)

        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = original(*args)
            spent[account] += time.perf_counter() - began
            return result

        setattr(owner, method, timed)

    clock(Stepper, "take", "step")
    clock(LanguageModelling, "train_batch", "data")
    clock(World, "move", "data")
    for owner, method in (
        (Reporter, "progress"),
        (Reporter, "log"),
        (Reporter, "publish"),
        (World, "peak_memory"),
    ):
        clock(owner, method, "logging")
    overrides = ["trainer.steps=50", "trainer.eval_tokens=1", f"data.dir={folder}"]
    register([])
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        run(to_run_config(hydra.compose("config", overrides), overrides), folder / "default")
    shares = {name: spent[name] / spent["step"] for name in ("data", "logging")}
    print(f"\nOf a step, data takes {shares['data']:.2%} and logging {shares['logging']:.2%}.\n")


def start(corpus: Path, name: str) -> list[Any]:
    """Train a few steps. Returns seconds to the first step, seconds of validation, and memory."""
    arguments = [f"data.path={corpus}", f"hydra.run.dir={name}", "trainer.steps=5"]
    log, peak, seen = corpus.parent / f"{name}.log", 0.0, {}
    with log.open("w") as file:
        began = time.monotonic()
        command = [sys.executable, "-m", "revformer.train", *arguments]
        process = subprocess.Popen(command, cwd=corpus.parent, stdout=file, stderr=file)
        while process.poll() is None:
            peak = max(peak, status_mib("RssAnon", process.pid))
            for event in re.findall(
                r"parameters|step 5/5|val/bpb", log.read_text(errors="replace")
            ):
                seen.setdefault(event, time.monotonic() - began)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(log.read_text())
    validation = seen["val/bpb"] - seen["step 5/5"]
    return [name, f"{seen['parameters']:.1f}", f"{validation:.1f}", round(peak)]


def large_corpus(folder: Path, megabytes: int) -> None:
    text = (
        b"".join(file.read_bytes() for file in standard_library())
        .decode()
        .encode("ascii", "ignore")
    )
    rows = []
    for size in 1, megabytes:
        with (corpus := folder / f"{size}.txt").open("wb") as file:
            for _ in range(size):
                file.write(text[:1_000_000])
        rows += [start(corpus, f"{size}MB-{which}") for which in ("first", "second")]
    print(
        table(
            ["corpus and start", "seconds to start", "to validate and sample", "anonymous MiB"],
            rows,
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000, help="needs twice that of disk")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch))
        large_corpus(Path(scratch), flags.megabytes)
