"""Run a function on several local ranks, and see to it that none outlives the others."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from tqdm import tqdm

from revformer.errors import ConfigError, RevformerError
from revformer.training.config import TrainerConfig
from revformer.training.distributed.signals import Interrupted, StopSignals
from revformer.training.distributed.world import (
    TIMEOUT,
    RankError,
    check_divides,
    is_first_rank,
    is_launched,
    pick_device,
    start_group,
)

T = TypeVar("T")

START_METHOD = "spawn"


@dataclass(frozen=True)
class _Outcome:
    value: Any = None
    error: BaseException | None = None
    time: float = 0.0


def on_ranks(function: Callable[[], T], config: TrainerConfig, isolated: bool = False) -> T:
    """Call `function` on the ranks that `config` asks for, unless this process already is one.

    `isolated` takes a fresh process even for one rank.
    """
    if is_launched() or not (config.nproc > 1 or isolated):
        return function()
    check_divides(config.sequence_ranks, config.nproc)
    return launch(function, config.nproc, config.device, config.timeout)


def launch(
    function: Callable[[], T], nproc: int, device: str = "cpu", timeout: float = TIMEOUT
) -> T:
    """Call `function` in `nproc` fresh processes that share a group; return rank 0's result.

    If a rank fails, the others are killed and its error is raised here. A signal to stop is
    passed on, and the ranks get all the time that they need to save.
    """
    pick_device(device, nproc - 1)
    if multiprocessing.get_start_method() not in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("spawn", force=True)  # children would not know joblib's
    context: Any = multiprocessing.get_context(START_METHOD)
    threads = threads_of_a_rank(nproc)
    ranks: dict[Any, Any] = {}

    def ask_to_stop() -> None:
        # On Windows this would kill them, and Ctrl-C reaches them by itself.
        for process in ranks.values() if sys.platform != "win32" else ():
            process.terminate()

    with tempfile.TemporaryDirectory() as scratch, StopSignals(ask_to_stop) as signals:
        Path(scratch, "job").write_bytes(_pickled(function))
        try:
            for rank in range(nproc):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (Path(scratch), rank, nproc, device, timeout, threads, sender)
                process = context.Process(target=_run_rank, args=arguments)
                process.start()
                ranks[receiver] = process
                sender.close()
            if signals.received:
                ask_to_stop()
            outcomes = _collect(ranks, Path(scratch))
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
    if failures := [outcome for outcome in outcomes.values() if outcome.error]:
        first = min(failures, key=lambda outcome: outcome.time).error
        # A rank that is signalled while it starts dies of that, which is no failure.
        if first and not (signals.received and isinstance(first, Interrupted | RankError)):
            raise first
    if signals.received:
        raise Interrupted(128 + signals.received)
    return outcomes[0].value


def threads_of_a_rank(nproc: int) -> int:
    """The cores are shared out, unless OMP_NUM_THREADS says how many each rank gets."""
    return max(1, torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else nproc))


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's clean-up, in which gloo's threads sometimes hang."""
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def show_warnings() -> None:
    """Log warnings on all ranks, and on the first rank also notes on what a command has chosen."""
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    is_first = is_first_rank() and os.environ.get("LOCAL_RANK", "0") == "0"
    logging.getLogger("revformer").setLevel(logging.INFO if is_first else logging.WARNING)


def _pickled(function: Callable[[], Any]) -> bytes:
    """Not with multiprocessing's own pickler, which would let the ranks share their tensors."""
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        return pickle.dumps(function)
    try:
        return cloudpickle.dumps(function)  # also takes lambdas, by copying their code
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"The model and the task are sent to other processes, which failed ({error}); open "
            "files and connections on first use, or start the ranks with torchrun."
        ) from None


def _collect(ranks: dict[Any, Any], scratch: Path) -> dict[int, _Outcome]:
    """Wait for all ranks or, after a crash, a second more: its cause may be the last to arrive."""
    pending = {receiver: rank for rank, receiver in enumerate(ranks)}
    outcomes: dict[int, _Outcome] = {}
    deadline = float("inf")
    while pending and time.monotonic() < deadline:
        ready = wait(list(pending), timeout=0.5)
        for receiver in list(pending):
            process = ranks[receiver]
            # A dead rank's own children may keep its end of the pipe open.
            if receiver not in ready and process.is_alive():
                continue
            rank = pending.pop(receiver)
            outcomes[rank] = outcome = _receive(receiver, process, rank, scratch)
            if outcome.error and not isinstance(outcome.error, Interrupted):
                deadline = min(deadline, time.monotonic() + 1)
    return outcomes


def _receive(receiver: Any, process: Any, rank: int, scratch: Path) -> _Outcome:
    with suppress(EOFError):
        if receiver.poll():
            return pickle.loads(receiver.recv_bytes())
    process.join(5)
    status = process.exitcode or 0
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    hints = {
        "SIGKILL": " It may have run out of memory.",
        "SIGABRT": " On GPUs, that is how a rank ends that has waited for trainer.timeout.",
    }
    hint = hints.get(signal.Signals(-status).name, "") if status < 0 else ""
    stacks = ""
    with suppress(FileNotFoundError):
        stacks = _crash_file(scratch, rank).read_text().partition("Extension modules:")[0]
    return _Outcome(error=RankError(f"Rank {rank} {how}.{hint}\n{stacks}".rstrip()))


def _crash_file(scratch: Path, rank: int) -> Path:
    """A rank that dies in compiled code leaves the Python stacks of its threads there."""
    return scratch / f"crash-{rank}"


def _run_rank(
    scratch: Path, rank: int, nproc: int, device: str, timeout: float, threads: int, sender: Any
) -> None:
    faulthandler.enable(_crash_file(scratch, rank).open("w"))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(nproc))
    for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    torch.set_num_threads(threads)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as anywhere else
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a kill would leak
    show_warnings()
    try:
        function = pickle.loads((scratch / "job").read_bytes())
        if nproc > 1:  # meeting through a file, so that jobs side by side need no port
            store = dist.FileStore(str(scratch / "store"), nproc)
            start_group(
                pick_device(device, rank), timeout, store=store, rank=rank, world_size=nproc
            )
        value = function()
        outcome = _Outcome(value if rank == 0 else None)
    except (RevformerError, Interrupted) as error:
        outcome = _Outcome(error=error, time=time.time())
    except BaseException:
        failure = RankError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        outcome = _Outcome(error=failure, time=time.time())
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError):
            stream.flush()
    sender.send_bytes(pickle.dumps(outcome))
    if not isinstance(outcome.error, Interrupted | None):
        exit_now(1)
    _exit_with_parent()  # or when it kills us: until then, slower ranks may need our sockets


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
