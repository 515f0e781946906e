"""Other systems, compilers and schedulers. Where one is not at hand, only what differs is faked."""

import fcntl
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import torch

from revformer import drafts, free_memory
from revformer.data import prepared
from revformer.kernels import build
from revformer.training.checkpoints.format import list_checkpoints
from revformer.training.distributed import launch, world
from revformer.training.distributed.signals import StopSignals
from revformer.training.distributed.slurm import slurm_ranks
from tests.tiny_runs import (
    ROOT,
    background,
    column,
    command,
    configure,
    free_port,
    tiny,
    train,
    wait_for,
)
from tests.training.regression import Regression, fit, make_model

CPU = torch.device("cpu")


def test_without_cgroups_a_budget_comes_from_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory, "_MEMBERSHIP", tmp_path / "absent")
    assert free_memory.free_memory(CPU) == pytest.approx(psutil.virtual_memory().available, rel=0.2)
    run = train(tmp_path / "run", "model.memory=auto")
    assert (
        column(run, "train/peak_memory_mib")[-1] * 2**20 > 0.9 * psutil.Process().memory_info().rss
    )


@pytest.mark.parametrize(
    ("line", "controller"), [("0::/slurm/job/step", ""), ("4:memory:/slurm/job/step", "memory")]
)
def test_the_tightest_of_nested_cgroups_is_shared_among_the_ranks(
    line, controller, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    limit, use, cache = free_memory._NAMES[controller]
    for group, most in ("slurm", 10**9), ("slurm/job", 9000), ("slurm/job/step", "max"):
        (folder := tmp_path / controller / group).mkdir(parents=True)
        for name, text in {limit: most, use: 2000, "memory.stat": f"anon 1\n{cache} 1000"}.items():
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(free_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert free_memory.free_memory(CPU) == (9000 - 2000 + 1000) // 4


def test_our_ranks_know_how_many_share_their_machine():
    assert launch.launch(partial(os.getenv, "LOCAL_WORLD_SIZE"), 2) == "2"


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["c++", "clang++"])
def test_the_kernels_build_and_are_right_without_openmp(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    script = f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {compiler} "$@"\n'
    (tmp_path / "cxx").write_text(script)
    (tmp_path / "cxx").chmod(0o755)
    code = """
import os, torch, revformer
def gradients():
    torch.manual_seed(0)
    model = revformer.ReformerLM(dim=32, heads=2, depth=4, pattern="lsh favor delta local".split())
    model(x := torch.arange(200)[None], targets=x).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])
compiled = gradients()
os.environ["REVFORMER_KERNELS"] = "0"
print(float((compiled - gradients()).norm() / compiled.norm()))
"""
    env = os.environ | {"CXX": str(tmp_path / "cxx"), "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "could not be built" not in done.stderr
    assert 0 < float(done.stdout) < 1e-4


def test_a_failed_build_shows_what_the_compiler_said(tmp_path, caplog):
    (tmp_path / "bad.cpp").write_text("#error out of order\n")
    assert build.load_library(tmp_path / "bad.cpp") is None
    assert "out of order" in caplog.text


def test_a_run_keeps_to_what_windows_allows(tmp_path, monkeypatch):
    sync, open_file = os.fsync, os.open

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")
        sync(descriptor)

    def no_folders(path, flags, *args, **kwargs):
        if os.path.isdir(path) and "checkpoints" in str(path):
            raise PermissionError(13, "Permission denied")
        return open_file(path, flags, *args, **kwargs)

    monkeypatch.setattr(drafts, "sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "open", no_folders)
    assert len(list_checkpoints(train(tmp_path / "run"))) == 1
    monkeypatch.undo()
    monkeypatch.delattr(signal, "SIGKILL")
    dead = type("Process", (), {"join": lambda self, _: None, "exitcode": 3})()
    silent = type("Pipe", (), {"poll": lambda self: False})()
    assert str(launch._receive(silent, dead, 1, tmp_path).error) == "Rank 1 exited with 3."


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_gpu_that_torch_cannot_use_is_mentioned(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    world._warn_of_unusable_gpu.cache_clear()
    assert world.pick_device("auto") == CPU
    assert "finds no GPU" in caplog.text


def test_nccl_is_told_the_gpu_of_its_rank(monkeypatch):
    given = {}
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda b, **k: given.update(k, b=b)
    )
    world.start_group(torch.device("cuda", 2), 60)
    assert (given["b"], given["device_id"]) == ("nccl", torch.device("cuda", 2))


def test_no_command_in_the_manual_leaves_a_rank_idle():
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = re.findall(r"^.*-m revformer\.train .*", pages.replace("\\\n", ""), re.MULTILINE)
    checked = 0
    for line in (
        line for line in commands if re.search("nproc|ntasks", line) and "resume=" not in line
    ):
        keys = shlex.split(line.partition("revformer.train")[2], comments=True)
        trainer = configure(
            *(k for k in keys if k.startswith(("trainer", "+experiment", "model")))
        ).trainer
        sizes = re.search(r"--n?nodes (\d+) --n\w+-per-node (\d+)", line)
        ranks = int(sizes[1]) * int(sizes[2]) if sizes else trainer.nproc
        assert (
            trainer.batch_size // trainer.micro_batch_size % (ranks // trainer.sequence_ranks) == 0
        ), line
        checked += 1
    assert checked >= 3  # one for each way to start ranks


SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "gpu[07-09],big3",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


def test_the_tasks_of_srun_are_ranks_unless_something_else_says_so(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SRUN))
    assert [*slurm_ranks().values()][:5] == ["5", "7", "1", "2", "gpu07"]
    for env in SRUN | {"WORLD_SIZE": "1"}, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}:
        monkeypatch.setattr(os, "environ", env)
        assert not slurm_ranks()


@pytest.mark.slow
def test_two_tasks_of_srun_train_one_run_and_are_told_what_has_no_effect(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    place = {
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    job = tiny(tmp_path, "trainer.micro_batch_size=6", "trainer.nproc=3")
    with ExitStack() as stack:
        envs = [
            os.environ | SRUN | step | place | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in "01"
        ]
        tasks = [
            stack.enter_context(background("revformer.train", *job, cwd=tmp_path, env=e))
            for e in envs
        ]
        output = "".join(task.communicate(timeout=120)[0] for task in tasks)
    for said in (
        "2 x cpu",
        "trainer.nproc=3 has no effect",
        "1 of 2 ranks are idle",
        "Read data.path",
    ):
        assert output.count(said) == 1, output
    (run,) = tmp_path.glob("outputs/*/*")
    alone = train(tmp_path / "alone", "trainer.micro_batch_size=6")
    assert column(run) == pytest.approx(column(alone), abs=1e-4)


@pytest.mark.slow
def test_ranks_save_and_go_when_torchrun_dies_of_a_signal(tmp_path):
    flags = f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}".split()
    keys = (
        "trainer.steps=1000000",
        "trainer.save_every=0",
        "trainer.eval_every=0",
        "hydra.run.dir=run",
    )
    job, env = (
        ["-m", "revformer.train", *tiny(tmp_path, *keys)],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    with background("torch.distributed.run", *flags, *job, cwd=tmp_path, env=env) as process:
        wait_for(lambda: column(tmp_path / "run"))
        ranks = psutil.Process(process.pid).children()
        try:
            process.send_signal(signal.SIGUSR1)
            assert "Saved step" in process.communicate(timeout=60)[0]  # which waits for the ranks
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
    assert list_checkpoints(tmp_path / "run")


@pytest.mark.parametrize(
    ("before", "received"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)]
)
def test_a_hang_up_asks_for_a_save_except_under_nohup(before, received):
    original = signal.signal(signal.SIGHUP, before)
    try:
        with StopSignals() as signals:
            signal.raise_signal(signal.SIGHUP)
            assert signals.received == received
    finally:
        signal.signal(signal.SIGHUP, original)


class Hanging(Regression):
    def train_batch(self, indices):
        if torch.distributed.get_rank() == 1 and indices[0] > 6:
            time.sleep(1000)
        return super().train_batch(indices)


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_job(tmp_path):
    with pytest.raises(world.RankError, match=r"^Rank 0 has waited trainer\.timeout=8 seconds"):
        fit(make_model(), tmp_path, Hanging(), nproc=2, timeout=8, save_every=1)
    assert len(list_checkpoints(tmp_path)) == 1


def test_two_machines_whose_locks_do_not_meet_prepare_the_same_data(tmp_path, monkeypatch):
    def prepare(host, meanwhile=lambda: None):
        def write(folder):
            (folder / "first").write_text("a")
            meanwhile()
            (folder / "second").write_text("b")

        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return prepared.prepared(tmp_path / "store", write, read)

    def read(folder):
        return (folder / "first").read_text() + (folder / "second").read_text()

    monkeypatch.setattr(prepared, "FileLock", lambda path: ExitStack())
    assert prepare("one", lambda: prepare("other")) == "ab"
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_shell_completion_installs(tmp_path):
    assert "complete " in command("revformer.train", "-sc", "install=bash", cwd=tmp_path).stdout
