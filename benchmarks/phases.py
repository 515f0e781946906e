"""Run a job in a process of its own, and note the seconds and the peak memory of its phases.

Memory is resident memory, so this needs Linux.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(
    job: Callable[..., None], python: str = sys.executable, **arguments: Any
) -> dict[str, float]:
    """The figures that `job` notes, in a fresh process and folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, inspect.getfile(job), job.__name__, json.dumps(arguments)]
        _run(command, folder)
        return json.loads(Path(folder, "figures.json").read_text())


def _run(command: list[str], folder: str) -> str:
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


class Phases:
    """The peak MiB of each phase, and the seconds of its last turn."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = {}
        self._began = time.perf_counter()

    def end(self, name: str) -> None:
        figures, now = self._figures, time.perf_counter()
        figures[name] = max(figures.get(name, 0), status_mib("VmHWM"))
        figures[f"{name} seconds"], figures[f"after {name}"] = (
            now - self._began,
            status_mib("VmRSS"),
        )
        Path("figures.json").write_text(json.dumps(figures))
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._began = time.perf_counter()

    def end_after(self, owner: Any, method: str, name: str) -> None:
        inner = getattr(owner, method)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            result = inner(*args, **kwargs)
            self.end(name)
            return result

        setattr(owner, method, wrapped)

    def callback(self, transformers: Any) -> Any:
        """Ends a phase before and after each step of a transformers trainer."""
        callback = transformers.TrainerCallback()
        callback.on_step_begin = lambda *_, **__: self.end("loading")
        callback.on_step_end = lambda *_, **__: self.end("step")
        return callback


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
