"""Turn a request to stop into a flag, so that work can end at a safe point."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Slurm announces the end of a job's time with one of the user signals.
STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
    if hasattr(signal, name)
]


class Interrupted(SystemExit):
    """Training stopped on a signal. The exit status is 128 plus the signal's number."""


class StopSignals:
    """While active, `received` holds the first signal. A second Ctrl-C stops at once."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self._received = 0
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._on_signal = on_signal
        self._seen: set[int] = set()
        self._previous: dict[int, Any] = {}

    @property
    def received(self) -> int:
        """torchrun dies of the signals that it does not pass on, so its end counts as SIGTERM."""
        is_orphan = self._torchrun not in (None, os.getppid())
        return self._received or (signal.SIGTERM if is_orphan else 0)

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            wanted = (number for number in STOP_SIGNALS if not _is_under_nohup(number))
            self._previous = {number: signal.signal(number, self._handle) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        # The work is saved. Now let a scheduler's own handler, such as submitit's, requeue the job.
        for number in self._seen - {signal.SIGINT, signal.SIGTERM}:
            if callable(self._previous[number]):
                self._previous[number](number, None)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._seen:
            raise KeyboardInterrupt
        self._seen.add(number)
        self._received = self._received or number
        self._on_signal()


def _is_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
