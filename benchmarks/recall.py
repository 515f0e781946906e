"""Train `+experiment=recall` with each kind of attention, and draw accuracy against length.

Started again, it resumes. A figure is from 64 sequences of 16 pairs, or 16 above 65,536 tokens.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

from revformer.cli.console import run_command, table
from revformer.runs.evaluate import EvaluationOptions, evaluate

LENGTHS = [256 << 2 * n for n in range(7)]
# The longest length at which each preset is evaluated.
PRESETS = {"delta": 1 << 20, "reformer": 1 << 16, "performer": 1 << 16, "transformer": 1 << 14}


def train(run: Path) -> None:
    settings = f"model={run.name}", f"hydra.run.dir={run}"
    command = [sys.executable, "-m", "revformer.train", "+experiment=recall", *settings]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def report(runs: list[Path], output: Path) -> None:
    figure, rows = Figure(figsize=(6.5, 3.8), layout="constrained"), []
    axes = figure.subplots()
    for run in runs:
        lengths = [length for length in LENGTHS if length <= PRESETS[run.name]]
        each = (EvaluationOptions(seq_len=n, tokens=256 if n > 65_536 else 1024) for n in lengths)
        percent = [100 * evaluate(run, options)["accuracy"] for options in each]
        axes.plot(lengths, percent, marker="o", label=run.name)
        cells = [f"{value:.1f}" for value in percent] + [None] * (len(LENGTHS) - len(lengths))
        rows.append([run.name, *cells])
    print(table(["accuracy in %", *map(str, LENGTHS)], rows))
    axes.set_xscale("log", base=2)
    axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    axes.set(xlabel="tokens", ylabel="values recalled, in %", ylim=(0, 103))
    axes.legend(frameon=False)
    figure.savefig(output / "recall.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/recall"))
    parser.add_argument("--models", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs side by side")
    flags = parser.parse_args()
    runs = [flags.output / name for name in flags.models]
    with ThreadPoolExecutor(flags.jobs) as pool:
        list(pool.map(train, runs))
    run_command(lambda: report(runs, flags.output))


if __name__ == "__main__":
    main()
