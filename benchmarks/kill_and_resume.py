"""Kill a two-rank run with SIGKILL at random moments, resume it each time, and compare the end
with an unbroken run's: the weights and every logged loss must be equal, bit for bit."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from revformer.training.checkpoints.format import (
    find_checkpoint,
    list_checkpoints,
    step_of,
)
from revformer.training.reporting.metrics import read_metrics

SETTINGS = (
    "model.pattern=[lsh,favor] model.dim=32 model.depth=2 model.dropout=0.1 model.redraw_every=3 "
    "data.seq_len=64 trainer.nproc=2 trainer.batch_size=6 trainer.log_every=1 trainer.save_every=2 "
    "trainer.eval_every=5 trainer.eval_tokens=256 trainer.keep_last=2"
)
MOMENTS = ("saving", "training", "saving", "training", "starting")


def start(run: Path, steps: int, strategy: str) -> subprocess.Popen:
    arguments = [*SETTINGS.split(), f"trainer.steps={steps}", f"hydra.run.dir={run.name}"]
    arguments.append(f"trainer.strategy={strategy}")
    return subprocess.Popen(
        [sys.executable, "-m", "revformer.train", *arguments],
        cwd=run.parent,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def wait_until(condition: Callable[[], object], process: subprocess.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended with status {process.returncode} before it could be killed.")
        time.sleep(0.0005)


def kill_once(run: Path, steps: int, strategy: str, moment: str, rng: random.Random) -> bool:
    """Return whether the kill left a checkpoint half written or half deleted."""

    def saved() -> int:
        return max(map(step_of, list_checkpoints(run)), default=0)

    def half_done() -> bool:
        return any(run.glob("checkpoints/.partial-*"))

    before, process = saved(), start(run, steps, strategy)
    try:
        if moment == "starting":
            time.sleep(rng.uniform(0, 3))
        else:
            wait_until(lambda: saved() > before, process)
            time.sleep(rng.uniform(0, 0.05))
        if moment == "saving":
            wait_until(half_done, process)
            time.sleep(rng.uniform(0, 0.003))
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return moment != "starting" and half_done()


def outcome(run: Path) -> tuple:
    files, keys = find_checkpoint(run).files, ("step", "train/loss", "val/loss")
    return files, [[row.get(k) for k in keys] for row in read_metrics(run)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, steps = random.Random(flags.seed), 10 * flags.kills + 40
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Path(folder, "whole"), Path(folder, "killed")
        moments = [MOMENTS[number % len(MOMENTS)] for number in range(flags.kills)]
        in_saves = sum(kill_once(killed, steps, flags.strategy, moment, rng) for moment in moments)
        if any(start(run, steps, flags.strategy).wait() for run in (killed, whole)):
            sys.exit("A run failed.")
        if outcome(killed) != outcome(whole):
            sys.exit("The killed run differs from the unbroken one.")
    print(
        f"After {flags.kills} kills, {in_saves} of them during a save, the weights, the optimizer "
        f"and all {steps} logged losses equal the unbroken run's."
    )


if __name__ == "__main__":
    main()
