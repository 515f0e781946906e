"""Start tiny runs, in this process or through the real command line, and read what they leave."""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import hydra
import torch
from safetensors.torch import load_file

from revformer.cli.composition import to_run_config
from revformer.cli.train import CONF, register
from revformer.runs.train import run
from revformer.training.checkpoints.format import list_checkpoints
from revformer.training.distributed import launch
from revformer.training.reporting.metrics import read_metrics
from tests.support import assert_equal, sample_text

ROOT = Path(__file__).parents[1]
TINY = """
    model.dim=16 model.depth=2 model.heads=2 model.bucket_size=4 model.n_features=8 model.window=8
    model.dropout=0.1 model.attn_dropout=0.1 data.seq_len=32 trainer.steps=6 trainer.batch_size=6
    trainer.micro_batch_size=2 trainer.log_every=1 trainer.precision=fp32 trainer.device=cpu
    trainer.eval_tokens=null optim.warmup_steps=2 optim.lr=3e-3 model.ngram_rows=61
""".split()


def tiny(folder, *overrides):
    """Overrides for a run of a second on a corpus in `folder`."""
    corpus = folder / "corpus.txt"
    if not corpus.exists():
        corpus.write_text(sample_text(6010))
    return [*TINY, f"data.path={corpus}", f"data.dir={folder / 'data'}", *overrides]


def compose(*overrides, with_hydra=False):
    with _hydra():
        return hydra.compose("config", list(overrides), return_hydra_config=with_hydra)


def configure(*overrides, directory=None):
    with _hydra():
        return to_run_config(hydra.compose("config", list(overrides)), list(overrides), directory)


def _hydra():
    register([])
    return hydra.initialize_config_dir(str(CONF), version_base="1.3")


def train(directory, *overrides):
    """A tiny run in `directory`, or with `resume=`, its continuation."""
    resuming = any(override.startswith("resume=") for override in overrides)
    run(configure(*(overrides if resuming else tiny(directory.parent, *overrides))), directory)
    return directory


def command(module, *arguments, cwd, status=0, env=None, preexec_fn=None):
    """As `python -m`, in a process of its own, but without the seconds of importing torch.

    `preexec_fn=fork_ranks` spares its ranks and jobs those too, where their start is no subject.
    """
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, name) for name in ("out", "err")]
        how = [*map(str, arguments)], cwd, dict(env or os.environ), files, preexec_fn
        process = multiprocessing.get_context("forkserver").Process(
            target=_as_main, args=(module, *how)
        )
        process.start()
        try:
            process.join(240)
        finally:
            process.kill()
        done = subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, files))
    assert done.returncode == status, done.stdout + done.stderr
    return done


def fork_ranks():
    if sys.platform == "linux":
        launch.START_METHOD = "fork"


def _as_main(module, arguments, cwd, env, files, preexec_fn):
    for number, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.path[0] = [module, *arguments], str(cwd)
    if preexec_fn:
        preexec_fn()
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:  # as an interpreter does first: joblib ends its workers there, which are joined next
        threading._shutdown()


@contextmanager
def background(module, *arguments, cwd, **options):
    """The process leads a group of its own, as under a shell, and none of it outlives the test."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def group_members(process):
    """The live processes in the group that `process` leads, with their command lines."""
    members = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == process.pid and state != "Z":
                members[int(folder.name)] = (folder / "cmdline").read_text()
    return members


def column(directory, key="train/loss"):
    return [row[key] for row in read_metrics(directory) if key in row]


def weights(directory):
    first, *others = map(load_file, sorted(list_checkpoints(directory)[-1].glob("model*")))
    rows = {name: [shard[name] for shard in others if name in shard] for name in first}
    return {name: torch.cat([x, *rows[name]]) if rows[name] else x for name, x in first.items()}


def assert_same_run(got, expected):
    assert column(got, "step") == column(expected, "step")
    assert column(got) == column(expected)
    assert_equal(weights(got), weights(expected))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])
