"""Runs on a real Slurm of one node, which `make test-slurm` unpacks and these tests start.

The oracle is the same run in one process, without Slurm.
"""

import getpass
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from revformer.training.checkpoints.format import list_checkpoints
from tests.support import assert_equal
from tests.tiny_runs import column, free_port, tiny, train, wait_for, weights

pytestmark = pytest.mark.skipif("SLURM_ROOT" not in os.environ, reason="run `make test-slurm`")
TRAIN = [sys.executable, "-m", "revformer.train"]

# Two ranks need two processors, which the node claims whatever this machine has.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A function that runs a command where it finds the cluster, and returns its output."""
    root, folder = Path(os.environ["SLURM_ROOT"]).absolute(), tmp_path_factory.mktemp("slurm")
    (plugins,) = root.glob("usr/lib/*/slurm-wlm")
    machine = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    config = CONFIG.format(
        folder=folder, plugins=plugins, ports=[free_port(), free_port()], **machine
    )
    (folder / "slurm.conf").write_text(config)
    (folder / "key").write_bytes(os.urandom(64))
    env = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{root}/usr/bin:{root}/usr/sbin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def call(*command, cwd=folder, check=True):
        how = {"env": env, "cwd": cwd, "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run([*map(str, command)], **how)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    files = {"socket": "munge.socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    daemons = (
        ["munged", "--foreground", "--force", *(f"--{k}={folder / x}" for k, x in files.items())],
        ["slurmctld-wlm", "-D"],
        ["slurmd-wlm", "-D", "-N", "localhost", "-d", root / "usr/sbin/slurmstepd-wlm"],
    )
    with ExitStack() as stack:
        for daemon in daemons:
            stack.callback(stack.enter_context(subprocess.Popen(daemon, env=env)).terminate)
            wait_for((folder / "munge.socket").exists)
        wait_for(lambda: "idle" in call("sinfo", check=False))
        yield call
        call("scancel", "--signal=KILL", "--full", "--partition=all")


def test_the_tasks_of_srun_train_one_run(slurm, tmp_path):
    output = slurm("srun", "--ntasks=2", *TRAIN, *tiny(tmp_path), cwd=tmp_path)
    (run,) = tmp_path.glob("outputs/*/*")
    assert output.count("2 x cpu") == 1
    assert column(run) == pytest.approx(column(train(tmp_path / "alone")), abs=1e-4)


def requeue(slurm, job, interrupt):
    """Slurm would hold a requeued job back until its old credentials have expired."""
    interrupt()
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job))
    wait_for(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", job))
    time.sleep(2)  # the node refuses a start in the second in which it revoked the old ones
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_a_requeued_job_saves_and_ends_as_an_unbroken_one(slurm, tmp_path):
    keys, run = ("trainer.steps=300", "trainer.save_every=0"), tmp_path / "run"
    script = shlex.join(["srun", *TRAIN, *tiny(tmp_path, *keys, f"hydra.run.dir={run}")])
    job = slurm(
        "sbatch", "--parsable", "--requeue", "--open-mode=append", "--wrap", script, cwd=tmp_path
    ).strip()
    wait_for(lambda: len(column(run)) > 2)
    requeue(slurm, job, lambda: slurm("scontrol", "requeue", job))
    expected = weights(train(tmp_path / "unbroken", *keys))
    wait_for(lambda: not slurm("squeue", "--noheader", "--jobs", job))
    assert "continuing from step" in (tmp_path / f"slurm-{job}.out").read_text()
    assert_equal(weights(run), expected)


def test_submitit_runs_a_sweep_and_requeues_a_job_that_is_told_to_end(slurm, tmp_path):
    keys = "trainer.steps=300", "trainer.save_every=0"
    launcher = "hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.sweep.dir=sweep"
    command = [*TRAIN, "-m", *launcher, *tiny(tmp_path, *keys), "seed=0,1"]
    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(slurm, *command, cwd=tmp_path)
        wait_for(lambda: sweep.done() or len(column(tmp_path / "sweep/0")) > 2)
        assert not sweep.done(), sweep.result()
        job = next(
            x for x in slurm("squeue", "--noheader", "--format=%i").split() if x[-2:] == "_0"
        )
        requeue(slurm, job, lambda: slurm("scancel", "--signal=USR2", job))
        assert sweep.result().count("finished") == 2
    for run in tmp_path / "sweep/0", tmp_path / "sweep/1":
        assert json.loads((run / "job.json").read_text())["state"] == "finished"
    assert len(list_checkpoints(tmp_path / "sweep/0")) > len(list_checkpoints(tmp_path / "sweep/1"))
    assert_equal(weights(tmp_path / "sweep/0"), weights(train(tmp_path / "unbroken", *keys)))
