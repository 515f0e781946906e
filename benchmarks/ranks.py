"""Memory and time of one sequence across ranks, and the peaks of a sharded run. Needs Linux."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import measuring
import torch

import revformer
from revformer.cli.console import table
from revformer.runs import train
from revformer.runs.config import RunConfig
from revformer.training.distributed.launch import launch
from revformer.training.distributed.sequence import sharing_sequences
from revformer.training.distributed.world import World
from revformer.training.step import Stepper


def one_pass(preset: str, length: int, weighing: bool) -> float:
    """The largest among the ranks: MiB above weights and gradients, or seconds on one thread."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    world = World.join("cpu")
    world = world.with_sequence_ranks(world.size)
    model = getattr(revformer, preset)(dim=256, depth=2, heads=4, max_len=length)
    tokens = torch.randint(256, (1, length))

    def work(count: int = length) -> None:
        with sharing_sequences(model, world):
            model(tokens[:, :count], targets=tokens[:, :count]).backward()

    work(1024)
    if weighing:
        measuring.return_memory_at_once()
        return max(world.gather(measuring.peak_mib(work)))
    with revformer.cpu_pool():
        return max(world.gather(measuring.seconds(work)))


def sequence(length: int) -> None:
    rows = []
    for preset in "ReformerLM", "PerformerLM", "DeltaLM":
        (mib, mib_each), (seconds, shared) = (
            [launch(partial(one_pass, preset, length, weighing), ranks) for ranks in (1, 2)]
            for weighing in (True, False)
        )
        figures = mib, mib_each, mib_each / mib, seconds, shared, seconds / shared
        rows.append([preset, *(f"{figure:.2f}" for figure in figures)])
    print(table(["", "MiB", "on each of 2", "ratio", "seconds", "on 2", "speed-up"], rows))


def peaks_by_phase(config: RunConfig, directory: Path) -> list[dict[str, float]]:
    """Each rank's peak of resident memory up to its first step, in a step, and in a save."""
    peaks: dict[str, float] = {}

    def ending(before: str | None, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*args: Any, **kwargs: Any) -> Any:
            if before:
                peaks.setdefault(before, measuring.status_mib("VmHWM"))
            Path("/proc/self/clear_refs").write_text("5")
            result = method(*args, **kwargs)
            peaks[phase] = max(peaks.get(phase, 0), measuring.status_mib("VmHWM"))
            return result

        return measured

    Stepper.take = ending("start", "step", Stepper.take)
    revformer.Trainer._save = ending(None, "save", revformer.Trainer._save)
    train.run(config, directory)
    return World.join("cpu").gather(peaks)


def sharded() -> None:
    keys = {"model.dim": 1024, "model.depth": 17, "model.heads": 16, "model.pattern": ["local"]}
    keys |= {"data.seq_len": 64, "trainer.eval_tokens": 64, "trainer.micro_batch_size": 1}
    keys |= {"trainer.strategy": "fsdp", "trainer.precision": "fp32", "optim.name": "adamw"}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, steps in ("fresh", 2), ("resumed", 4):
            config = RunConfig.from_keys(keys | {"trainer.steps": steps, "data.dir": scratch})
            for rank, peaks in enumerate(launch(partial(peaks_by_phase, config, Path(scratch)), 4)):
                ratios = (f"{peaks[phase] / peaks['step']:.2f}" for phase in ("start", "save"))
                rows.append([name, rank, round(peaks["step"]), *ratios])
    print(table(["run", "rank", "MiB in a step", "start / step", "save / step"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=["sequence", "sharded"])
    parser.add_argument("--length", type=int, default=131_072)
    flags = parser.parse_args()
    for suite in flags.suites or ["sequence", "sharded"]:
        sequence(flags.length) if suite == "sequence" else sharded()


if __name__ == "__main__":
    main()
