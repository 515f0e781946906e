"""Do the models learn as well as an ordinary Transformer, and as their peers?

Trains each at about 1M parameters on the same 3M tokens, with 1,024 tokens of context, the same
optimizer, a learning rate picked by short runs, and three seeds. Started again, it resumes.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

import peers
import torch
from matplotlib.figure import Figure

from revformer import DeltaLM, OptimConfig, PerformerLM, ReformerLM, Trainer, TrainerConfig
from revformer.cli.console import run_command, table
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DivergedError, StreamOverflowError
from revformer.runs.config import RunConfig, Scoring
from revformer.runs.tasks.built_in import LanguageModelling
from revformer.training.reporting.metrics import read_metrics

LENGTH, BATCH, RATES = 1024, 4, (5e-3, 1e-2, 2e-2, 4e-2)
# The best rate falls with about this power of a run's length (Bjorck et al. 2024).
RATE_EXPONENT = -0.32
SIZE = {"dim": 128, "depth": 4, "heads": 4}
OURS = SIZE | {"max_len": LENGTH, "n_hashes": 2, "bucket_size": 32, "n_features": 64, "window": 64}
OURS["memory"] = "auto"  # the same bits as in any other mode, sooner
# The peers get the same hashes and features, and as much local attention as our presets have.
MODELS = {
    "ordinary": partial(peers.ordinary_transformer, ff_dim=480, **OURS),
    "transformer": partial(ReformerLM, pattern=["full"], ff_dim=480, **OURS),
    "reformer": partial(ReformerLM, ff_dim=496, **OURS),
    "performer": partial(PerformerLM, ff_dim=480, **OURS),
    "delta": partial(DeltaLM, ff_dim=478, **OURS),
    "reformer-pytorch": partial(
        peers.reformer_pytorch, length=LENGTH, n_hashes=2, bucket_size=32, ff_mult=6,
        n_local_attn_heads=2, **SIZE,
    ),
    "performer-pytorch": partial(
        peers.performer_pytorch, length=LENGTH, nb_features=64, ff_mult=6, local_attn_heads=2,
        local_window_size=64, shift_tokens=True, **SIZE,
    ),
}  # fmt: skip
PEER_OF = {"reformer": "reformer-pytorch", "performer": "performer-pytorch"}


class Timed(LanguageModelling):
    """Reports the processor time spent on training since the last validation."""

    began: float | None = None
    spent = 0.0

    def train_batch(self, indices: range) -> dict[str, Any]:
        self.began = self.began or time.process_time()
        return super().train_batch(indices)

    def val_size(self) -> int:
        if self.began:
            self.spent, self.began = time.process_time() - self.began, None
        return super().val_size()

    def metrics(self, totals: dict[str, float]) -> dict[str, float]:
        return super().metrics(totals) | {"seconds": self.spent}

    def sample(self, model: Any) -> None:
        return None


def train(
    flags: argparse.Namespace, name: str, lr: float, seed: int, steps: int, trial: bool
) -> dict:
    """Return the run's validation curve, which is empty if it diverged."""
    run = flags.output / f"{name}-lr{lr:g}-seed{seed}-{steps}steps"
    run.mkdir(parents=True, exist_ok=True)
    data = {
        "path": str(flags.corpus),
        "format": "bytes",
        "seq_len": LENGTH,
        "dir": str(flags.output),
    }
    settings = RunConfig.from_keys({"seed": seed} | {f"data.{key}": x for key, x in data.items()})
    task = Timed(settings, Tokenizer(), Scoring(limit=10_000 if trial else 50_000))
    task.input.check_trainable()
    every = 0 if trial else 50
    # Under autocast the peers' gradients are wrong, so they stay in fp32.
    precision = "fp32" if name in PEER_OF.values() else flags.precision
    config = TrainerConfig(
        steps,
        BATCH,
        BATCH,
        every,
        save_every=every,
        keep_last=1,
        device=flags.device,
        precision=precision,
        threads=1,
    )
    torch.manual_seed(seed)
    with (run / "log.txt").open("a") as log, redirect_stdout(log):
        model = MODELS[name]()
        try:
            Trainer(model, task, run, config, OptimConfig(lr=lr, weight_decay=0.3), seed=seed).fit()
            rows = [row for row in read_metrics(run) if "val/bpb" in row]
        except (DivergedError, StreamOverflowError):
            rows = []
    print(f"{run.name}: {rows[-1]['val/bpb'] if rows else 'diverged'}", flush=True)
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "lr": lr,
        "steps": [row["step"] for row in rows],
        "bpb": [row["val/bpb"] for row in rows],
        "seconds": list(accumulate(row["val/seconds"] for row in rows)),
    }


def run_all(flags: argparse.Namespace) -> dict[str, list[dict]]:
    os.environ["OMP_NUM_THREADS"] = "1"
    full, finals = flags.tokens // (LENGTH * BATCH), {}
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        trials = {}
        for name in flags.models:
            # Short trials favour the highest rate on offer, but the peers are too slow for more.
            short = max(1, full // (30 if name in PEER_OF.values() else 4))
            trials[name, short] = [
                pool.submit(train, flags, name, r, 0, short, True) for r in RATES
            ]
        for (name, short), runs in trials.items():
            is_peer = name in PEER_OF.values()
            best = min((run.result() for run in runs), key=lambda curve: curve["bpb"] or [99])
            # A peer that is cut off gets a whole schedule of the steps that fit, not half of one.
            fitting = int(flags.peer_seconds * short / best["seconds"][-1]) if is_peer else full
            steps = max(1, min(full, fitting))
            lr = float(f"{best['lr'] * (steps / short) ** RATE_EXPONENT:.2g}")
            finals[name] = [
                pool.submit(train, flags, name, lr, s, steps, False) for s in flags.seeds
            ]
        return {name: [run.result() for run in runs] for name, runs in finals.items()}


def report(results: dict[str, list[dict]], output: Path) -> None:
    figure, rows = Figure(figsize=(11, 4), layout="constrained"), []
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    curves = {
        name: {
            key: [*map(mean, zip(*(run[key] for run in runs), strict=True))]
            for key in ("steps", "bpb", "seconds")
        }
        for name, runs in results.items()
    }
    for name, curve in curves.items():
        by_steps.plot(curve["steps"], curve["bpb"], label=name)
        by_time.plot(curve["seconds"], curve["bpb"])
        final, catch_up = curve["bpb"][-1], None
        if peer := curves.get(PEER_OF.get(name, "")):
            pairs = zip(curve["seconds"], curve["bpb"], strict=True)
            reached = next((seconds for seconds, bpb in pairs if bpb <= peer["bpb"][-1]), None)
            catch_up = f"{reached / peer['seconds'][-1]:.2f} of its time" if reached else "never"
        gap = f"{final / curves['ordinary']['bpb'][-1] - 1:+.1%}" if "ordinary" in curves else None
        seeds = " ".join(f"{run['bpb'][-1]:.3f}" for run in results[name])
        first = results[name][0]
        rows.append(
            [
                name,
                first["parameters"],
                first["lr"],
                first["steps"][-1],
                round(curve["seconds"][-1]),
                seeds,
                final,
                gap,
                catch_up,
            ]
        )
    header = "model,parameters,lr,steps,seconds,seeds,bpb,to ordinary,reaches its peer in"
    print(table(header.split(","), rows))
    by_steps.set(xlabel="steps of 4,096 tokens", ylabel="validation bits per byte")
    by_time.set(xlabel="seconds of training on one core")
    by_steps.legend()
    figure.savefig(output / "learning.svg", metadata={"Date": None})
    (output / "learning.json").write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text file, such as the first 1 MB of enwik8")
    parser.add_argument("--output", type=Path, default=Path("outputs/learning"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=3_000_000)
    parser.add_argument("--peer-seconds", type=float, default=200, help="the peers' time limit")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs side by side")
    flags = parser.parse_args()
    peers.require(*(name.replace("-", "_") for name in flags.models if name in PEER_OF.values()))
    run_command(lambda: report(run_all(flags), flags.output))


if __name__ == "__main__":
    main()
