"""Turn a request to stop into a flag, so that work can end at a safe point."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Slurm announces the end of a job's time with one of the user signals.
STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class Interrupted(SystemExit):
    """Training stopped on a signal. The exit status is 128 plus the signal's number."""


class StopSignals:
    """While active, `received` holds the first signal. A second Ctrl-C stops at once."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        self.received = 0
        self._on_signal = on_signal
        self._seen: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._handle) for number in STOP_SIGNALS
            }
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
        self.received = self.received or number
        self._on_signal()
