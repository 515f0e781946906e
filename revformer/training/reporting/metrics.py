"""Where a run's figures go: metrics.jsonl, the terminal, wandb and TensorBoard."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from revformer.data.scores import BASELINE
from revformer.training.checkpoints.directory import METRICS
from revformer.training.checkpoints.files import write_atomically, writing
from revformer.training.limits import Progress

_SECONDS_BETWEEN_LINES = 10
# Control codes but for tab and newline, and what turns the direction of writing.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl. Lines of any other form are passed over."""
    return [row for line in _lines(run / METRICS) if (row := _as_row(line))]


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def _as_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None


def _is_kept(line: bytes, start: int) -> bool:
    """Somebody else's lines stay. A row that a kill has cut short does not."""
    if row := _as_row(line):
        return row["step"] <= start
    return line.endswith(b"}") or line[:9] != b'{"step": '[: len(line)]


def printable(text: str) -> str:
    """Text without the control characters that a terminal would obey."""
    encoding = sys.stdout.encoding or "utf-8"
    return _OBEYED.sub("\ufffd", text).encode(encoding, "replace").decode(encoding)


class Sink(Protocol):
    """At each start it is sent all the rows of the run, in order."""

    def log(self, row: dict[str, Any], sample: str | None = None) -> None: ...

    def finish(self, failed: bool) -> None: ...


class Reporter:
    """Used by rank 0 alone. Rows of steps that are about to be repeated are dropped."""

    def __init__(self, run: Path, progress: Progress, sinks: Sequence[Sink]) -> None:
        self._path, self._sinks, self._progress = run / METRICS, sinks, progress
        start, limits = progress.step, progress.limits
        with writing(self._path):
            lines = [line + b"\n" for line in _lines(self._path) if _is_kept(line, start)]
            write_atomically(self._path, b"".join(lines))
            self._file = self._path.open("r+b", buffering=0)
        self._unsent = [row for line in lines if (row := _as_row(line))]
        self._last = lines[-1] if lines else b""
        self._bar = tqdm(
            total=None if limits.seconds else limits.steps,
            initial=start,
            unit="step",
            dynamic_ncols=True,
            disable=None,
        )
        self._last_line = -math.inf

    def progress(self, row: dict[str, Any], unit: str) -> None:
        """Advance the bar or, in a log file, write a line now and then."""
        step, now, progress = row["step"], time.monotonic(), self._progress
        status = (
            f"loss {row['train/loss']:.4f}, {row['train/tokens_per_second']:,.0f} {unit}/s, "
            f"{row['train/peak_memory_mib']:,.0f} MiB"
        )
        limits = progress.limits
        if progress.pace and (limits.seconds or self._bar.disable):  # the bar knows only of steps
            status += f", {tqdm.format_interval(progress.seconds_left)} left"
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or progress.reached:
            total = f"/{limits.steps}" if limits.steps and not limits.seconds else ""
            self.say(f"step {step}{total}: {status}")
            self._last_line = now

    def log(self, row: dict[str, Any]) -> None:
        """Write a row or, if its step has the last line already, add to that."""
        if shown := [*_validation_in(row)]:
            self.say(f"step {row['step']}: {', '.join(shown)}")
        if not row["step"]:  # the file's rows are those of steps
            return
        row = {key: value if math.isfinite(value) else None for key, value in row.items()}
        with writing(self._path):
            end = self._file.seek(0, os.SEEK_END)
            if (earlier := _as_row(self._last)) and earlier["step"] == row["step"]:
                row = earlier | row
                self._file.seek(max(0, end - len(self._last)))
                if self._file.read() == self._last:  # unless somebody has appended since
                    self._file.seek(end - len(self._last))
                del self._unsent[-1:]
            self._last = line = json.dumps(row).encode() + b"\n"
            while line:
                line = line[self._file.write(line) :]
            self._file.truncate()
        self._unsent.append(row)

    def publish(self, sample: str | None = None) -> None:
        """Send the sinks the new rows, which are complete by now. The sample goes with the last."""
        for row in self._unsent:
            for sink in self._sinks:
                sink.log(row, sample if row is self._unsent[-1] else None)
        self._unsent = []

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
        self.publish()
        self._bar.close()
        self._file.close()
        for sink in self._sinks:
            sink.finish(failed)


def _validation_in(row: dict[str, Any]) -> Iterator[str]:
    for key, value in row.items():
        if key.startswith("val/") and not key.startswith(f"val/{BASELINE}"):
            constant = row.get(f"val/{BASELINE}{key.removeprefix('val/')}")
            yield f"{key} {value:.6g}" + ("" if constant is None else f" (baseline {constant:.3g})")
