"""How low a loss do a few minutes on one thread buy? Ours against a plain GPT that is tuned here.

Each point is a whole run of `python -m revformer.train` with `trainer.max_minutes`, so its rate has
decayed, and its time includes the training of its tokenizer. It is scored on all of the validation
split. Runs go side by side, one to a core. Started again, this skips the runs that it has.

The GPT is tuned on the first seed, on the very split that it is scored on. In the shortest time,
each of its settings in turn moves for as long as the loss falls. In the next, its length, size and
dropout may grow in that way, and in the longest it is also tried one step longer and larger.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from revformer.cli.console import table
from revformer.training.reporting.metrics import read_metrics

QUICK, GPT, BYTES = "+experiment=quick", "tuned GPT", "Reformer on bytes"
OURS = {QUICK: [QUICK], BYTES: ["model.ngrams=[]"]}
COLOURS = {QUICK: "#0b6fb8", GPT: "#d95f02", BYTES: "#999999"}

CHOICES: dict[str, list[Any]] = {
    "lr": [0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04],
    "vocabulary": [256, 512, 1024, 2048, 4096, 8192],
    "length": [32, 64, 128, 256, 512, 1024],
    "tokens": [1024, 2048, 4096, 8192, 16384],  # in a step
    "size": [(64, 2), (96, 2), (128, 2), (128, 4), (192, 4), (256, 4)],  # width and depth
    "optimizer": ["adamw", "muon"],
    "dropout": [0.0, 0.1, 0.2],
}
FIRST = {
    "lr": 2,
    "vocabulary": 3,
    "length": 2,
    "tokens": 1,
    "size": 2,
    "optimizer": 1,
    "dropout": 0,
}

Choice = dict[str, int]  # places in CHOICES


@dataclass(frozen=True)
class Runs:
    """On one corpus."""

    data: list[str]
    output: Path

    def score(self, overrides: list[str], minutes: float, seed: int) -> dict[str, float]:
        overrides = [*self.data, *overrides, f"trainer.max_minutes={minutes}", f"seed={seed}"]
        file = self.output / f"{hashlib.sha256(repr(overrides).encode()).hexdigest()[:16]}.json"
        if not file.exists():
            file.write_text(json.dumps(train(overrides) | {"overrides": overrides}))
            print(file.read_text(), flush=True)
        return json.loads(file.read_text())


def train(overrides: list[str]) -> dict[str, float]:
    """In a fresh folder, so that no run finds its data prepared."""
    fixed = "threads=1 device=cpu eval_every=0 save_every=0 eval_tokens=null".split()  # noqa: SIM905
    command = [sys.executable, "-m", "revformer.train", *(f"trainer.{x}" for x in fixed)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command += [*overrides, "hydra.run.dir=run"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if "diverged" in done.stderr:
            return {"bpb": math.inf, "minutes": 0, "steps": 0}
        if done.returncode:
            sys.exit(done.stderr)
        last = read_metrics(Path(folder, "run"))[-1]
    return {"bpb": last["val/bpb"], "minutes": last["train/seconds"] / 60, "steps": last["step"]}


def gpt(choice: Choice) -> list[str]:
    chosen = {key: CHOICES[key][place] for key, place in choice.items()}
    (dim, depth), rows = chosen["size"], chosen["tokens"] // chosen["length"]
    bpe = ["data.tokenizer=bpe", f"data.vocab_size={chosen['vocabulary']}"]
    return [
        *(bpe if chosen["vocabulary"] > 256 else []),
        *(f"model.dim={dim}", f"model.depth={depth}", f"model.dropout={chosen['dropout']}"),
        *(f"trainer.batch_size={rows}", f"trainer.micro_batch_size={rows}"),
        *(f"optim={chosen['optimizer']}", f"optim.lr={chosen['lr']}"),
        *(f"data.seq_len={chosen['length']}", "task.name=gpt", "imports=[gpt]"),
    ]


def tune(runs: Runs, times: list[float], seed: int, is_small: bool) -> dict[float, Choice]:
    """The GPT's best settings for each time. Dropout is tried only on a corpus that `is_small`."""
    best, found = FIRST, {}

    def improves(move: Choice, minutes: float) -> bool:
        nonlocal best
        moved = {key: place + move.get(key, 0) for key, place in best.items()}
        if any(place not in range(len(CHOICES[key])) for key, place in moved.items()):
            return False
        if moved["dropout"] and not is_small:
            return False
        before, after = (runs.score(gpt(x), minutes, seed)["bpb"] for x in (best, moved))
        best = moved if after < before else best
        return after < before

    for key in CHOICES:
        for direction in 1, -1:
            while improves({key: direction}, times[0]):
                pass
    found[times[0]] = best
    for key in "length", "size", "dropout":
        while improves({key: 1}, times[1]):
            pass
    found[times[1]] = best
    for minutes in times[2:]:
        improves({"length": 1, "size": 1}, minutes)
        found[minutes] = best
    return found


def compare(corpus: Path, flags: argparse.Namespace, pool: ThreadPoolExecutor) -> dict[str, Any]:
    """For each model and time, the results of all seeds."""
    runs = Runs([f"data.path={corpus.absolute()}", *flags.set], flags.output)
    is_small = corpus.stat().st_size < 4 << 20
    # On a small corpus the GPT would only learn it by heart in the longest time.
    times = [*flags.minutes, *([] if is_small else [4 * flags.minutes[-1]])]
    tuned = pool.submit(tune, runs, times, flags.seeds[0], is_small).result()
    plans = [(GPT, minutes, gpt(choice)) for minutes, choice in tuned.items()]
    plans += [(QUICK, minutes, OURS[QUICK]) for minutes in [times[0] / 4, *flags.minutes]]
    plans += [(BYTES, flags.minutes[-1], OURS[BYTES])]
    started: dict[str, dict[float, list]] = {}
    for seed in flags.seeds:
        for name, minutes, overrides in plans:
            run = pool.submit(runs.score, overrides, minutes, seed)
            started.setdefault(name, {}).setdefault(minutes, []).append(run)
    return {
        name: {minutes: [run.result() for run in seeds] for minutes, seeds in points.items()}
        for name, points in started.items()
    } | {"settings": tuned}


def report(results: dict[str, Any], output: Path) -> None:
    figure, rows = Figure(figsize=(5.5 * len(results), 3.8), layout="constrained"), []
    plots = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (corpus, models) in zip(plots, results.items(), strict=True):
        for minutes, choice in models["settings"].items():
            print(f"{corpus}, {minutes} minutes:", {k: CHOICES[k][n] for k, n in choice.items()})
        for name, colour in COLOURS.items():
            points = {m: [run["bpb"] for run in runs] for m, runs in models[name].items()}
            times, means = [*points], [*map(mean, points.values())]
            axes.plot(times, means, marker="o", color=colour, label=name)
            axes.vlines(times, [*map(min, points.values())], [*map(max, points.values())], colour)
            for minutes, losses in points.items():
                seeds = ", ".join(f"{loss:.3f}" for loss in losses)
                rows.append([corpus, name, f"{minutes:g}", seeds, f"{mean(losses):.3f}"])
        ticks = sorted({minutes for name in COLOURS for minutes in models[name]})
        axes.set(title=corpus, xscale="log", xlabel="seconds on one thread")
        axes.set_xticks(ticks, [f"{60 * minutes:.0f}" for minutes in ticks])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    plots[0].set(ylabel="validation bits per byte")
    plots[0].legend(frameon=False)
    print(table(["corpus", "model", "minutes", "seeds", "bits per byte"], rows))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "revformer"}):
        figure.savefig(output / "quality.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpora", type=Path, nargs="+", help="text files in UTF-8")
    add("--minutes", nargs=2, type=float, default=[0.625, 2.5], help="a short and a long time")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for all runs")
    add("--jobs", type=int, default=os.cpu_count(), help="runs side by side")
    add("--output", type=Path, default=Path("outputs/quality"))
    flags = parser.parse_args()
    flags.output.mkdir(parents=True, exist_ok=True)
    folders = [str(Path(__file__).parent.absolute()), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))  # for `imports=[gpt]`
    with ThreadPoolExecutor(flags.jobs) as pool, ThreadPoolExecutor() as corpora:
        results = corpora.map(lambda corpus: compare(corpus, flags, pool), flags.corpora)
        report({c.name: r for c, r in zip(flags.corpora, results, strict=True)}, flags.output)


if __name__ == "__main__":
    main()
