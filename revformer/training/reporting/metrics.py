"""Where a run's figures go: metrics.jsonl, the terminal and wandb."""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from revformer.training.checkpoints.directory import write_atomically, writing
from revformer.training.reporting.wandb import WandbLogger

_SECONDS_BETWEEN_LINES = 10


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without one that a kill has cut short."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    rows = []
    for line in lines:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def printable(text: str) -> str:
    """Model output without the control characters that a terminal would obey."""
    encoding = sys.stdout.encoding or "utf-8"
    shown = "".join(c if c.isprintable() or c in "\n\t" or c > "\x9f" else "\ufffd" for c in text)
    return shown.encode(encoding, "replace").decode(encoding)


class Reporter:
    """Used by rank 0 alone. Rows after `start`, which are about to be repeated, are dropped."""

    def __init__(self, run: Path, start: int, steps: int, wandb: WandbLogger) -> None:
        self._path, self._wandb = run / "metrics.jsonl", wandb
        rows = [row for row in read_metrics(run) if row["step"] <= start]
        write_atomically(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        for row in rows:
            wandb.log(row)
        self._file = self._path.open("ab", buffering=0)
        self._bar = tqdm(total=steps, initial=start, unit="step", dynamic_ncols=True, disable=None)
        self._start, self._steps = start, steps
        self._began, self._last_line = time.monotonic(), -math.inf

    def progress(self, row: dict[str, Any]) -> None:
        """Advance the bar or, in a log file, write a line now and then."""
        step, now = row["step"], time.monotonic()
        status = (
            f"loss {row['train/loss']:.4f}, {row['train/tokens_per_second']:,.0f} tokens/s, "
            f"{row['train/peak_memory_mib']:,.0f} MiB"
        )
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._steps:
            left = (now - self._began) / (step - self._start) * (self._steps - step)
            self.say(f"step {step}/{self._steps}: {status}, {tqdm.format_interval(left)} left")
            self._last_line = now

    def log(self, row: dict[str, Any], sample: str | None = None) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        line = json.dumps(finite).encode() + b"\n"
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]
        self._wandb.log(finite, sample)
        if shown := [f"{key} {value:.6g}" for key, value in row.items() if key.startswith("val/")]:
            self.say(f"step {row['step']}: {', '.join(shown)}")

    def say(self, message: str) -> None:
        try:
            tqdm.write(printable(message))
            sys.stdout.flush()
        except OSError:  # Ctrl-C has also ended the `tee` that we write to; the save must go on
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def sync(self) -> None:
        """Call before a checkpoint, which must never be ahead of the rows on disk."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self, failed: bool) -> None:
        self._bar.close()
        self._file.close()
        self._wandb.finish(failed)
