import json
import math
import os
import signal
import threading
from functools import partial

import pytest

from revformer.cli.sweeps import gpus_for_a_job
from revformer.runs.sweep import list_jobs, run_job
from revformer.training.distributed.slots import claim_slot
from tests.runs.test_own_parts import IMPORT, LAYERS
from tests.tiny_runs import (
    assert_same_run,
    background,
    column,
    command,
    compose,
    configure,
    fork_ranks,
    group_members,
    tiny,
    train,
    wait_for,
)
from tests.training.test_wandb import wandb_runs


@pytest.mark.slow
def test_a_sweep_marks_bad_jobs_goes_on_and_ranks_the_rest(tmp_path):
    swept = ["optim.lr=1e-4,1e30,3e-2", "model.heads=2,3", "wandb.mode=offline"]
    arguments = [a for a in tiny(tmp_path) if not a.startswith(("optim.lr", "model.heads"))]
    done = command("revformer.train", "-m", *arguments, *swept, cwd=tmp_path, preexec_fn=fork_ranks)
    (sweep,) = tmp_path.glob("multirun/*")
    states = [(job.directory.name, job.state) for job in list_jobs(sweep)]
    assert states == [
        ("4", "finished"),
        ("0", "finished"),
        ("1", "failed"),
        ("2", "diverged"),
        ("3", "failed"),
        ("5", "failed"),
    ]
    header, first, *_ = done.stdout.splitlines()[-7:]
    assert header.split()[:2] == ["rank", "val/bpb"]
    assert first.split()[:2] == ["1", f"{column(sweep / '4', 'val/bpb')[-1]:.4f}"]
    assert first.endswith("optim.lr=0.03 model.heads=2")

    runs = [wandb_runs(sweep / number)[0] for number in "024"]
    assert len({run["id"] for run in runs}) == 3
    assert {run["group"] for run in runs} == {sweep.name}

    table = command("revformer.evaluate", sweep, cwd=tmp_path).stdout.splitlines()
    assert len(table) == 3
    assert "optim.lr=0.03" in table[1]
    command("revformer.plot", sweep, sweep / "0", "-o", "curves.svg", cwd=tmp_path)
    assert "optim.lr=0.03" in (tmp_path / "curves.svg").read_text()
    command("revformer.plot", sweep, "--against=time", "-o", "time.svg", cwd=tmp_path)
    assert all(text in (tmp_path / "time.svg").read_text() for text in ("seconds", "optim.lr=0.03"))


@pytest.mark.slow
def test_an_interrupted_two_rank_sweep_skips_finished_jobs_and_resumes_the_others(tmp_path):
    longer = ["trainer.steps=40", "trainer.batch_size=4"]
    arguments = ["-m", *tiny(tmp_path, *longer, "trainer.nproc=2", "seed=1,2")]
    with background("revformer.train", *arguments, cwd=tmp_path) as process:
        wait_for(lambda: any(map(column, tmp_path.glob("multirun/*/1"))))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    (sweep,) = tmp_path.glob("multirun/*")
    assert [job.state for job in list_jobs(sweep)] == ["finished", "interrupted"]
    output = command("revformer.train", *arguments, cwd=tmp_path, preexec_fn=fork_ranks).stdout
    assert "0: finished before" in output
    assert "continuing from step" in output
    for job, seed in ("0", 1), ("1", 2):
        assert_same_run(sweep / job, train(tmp_path / job, *longer, f"seed={seed}"))


def test_a_finished_job_is_not_taken_for_one_on_changed_data(tmp_path):
    job = train(tmp_path / "job")
    again = partial(run_job, partial(configure, *tiny(tmp_path)), tmp_path, job, [])
    assert again() == column(job, "val/bpb")[-1]
    (tmp_path / "corpus.txt").write_text("other text " * 500)
    assert again() == math.inf


@pytest.mark.slow
def test_jobs_run_side_by_side_from_a_shipped_sweep_each_with_its_own_peak_memory(tmp_path):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"]
    command("revformer.train", *tiny(tmp_path, "+sweep=attention", *launcher), cwd=tmp_path)
    jobs = list_jobs(tmp_path / "sweep")
    assert {job.state for job in jobs} == {"finished"}
    assert len({job.score for job in jobs}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "slurm_local"])
def test_launched_jobs_find_own_parts_and_inherit_through_init_from(launcher, tmp_path):
    first = train(tmp_path / "first", *LAYERS)
    job = IMPORT, f"init_from={first}", "optim.lr=0", "hydra.sweep.dir=sweep"
    command(
        "revformer.train", "-m", *tiny(tmp_path, *job, f"hydra/launcher={launcher}"), cwd=tmp_path
    )
    assert [job.score for job in list_jobs(tmp_path / "sweep")] == column(first, "val/bpb")


@pytest.mark.slow
def test_a_job_does_not_report_the_peak_memory_of_the_one_before(tmp_path):
    arguments = [a for a in tiny(tmp_path, "trainer.steps=1") if not a.startswith("model.dim")]
    swept = ["model.dim=1024,16", "optim=adamw", "hydra.sweep.dir=s", "trainer.eval_tokens=8"]
    command("revformer.train", "-m", *arguments, *swept, cwd=tmp_path)
    large, small = (column(tmp_path / "s" / job, "train/peak_memory_mib")[0] for job in "01")
    assert small < large - 200


def test_a_slot_has_one_holder_at_a_time(tmp_path):
    taken = []

    def third():
        with claim_slot(tmp_path, "gpu", 2) as slot:
            taken.append(slot)

    with claim_slot(tmp_path, "gpu", 2) as first:
        with claim_slot(tmp_path, "gpu", 2) as second:
            (waiting := threading.Thread(target=third)).start()
            waiting.join(0.3)
            assert (first, second, taken) == (0, 1, [])
        waiting.join(30)
    assert taken == [1]


@pytest.mark.slow
def test_a_preempted_slurm_job_saves_is_requeued_and_continues(tmp_path):
    launcher = ["hydra/launcher=slurm_local", "hydra.sweep.dir=s"]
    job = tmp_path / "s" / "0"
    arguments = tiny(tmp_path, "trainer.steps=100", *launcher)
    with background("revformer.train", "-m", *arguments, cwd=tmp_path) as process:
        wait_for(lambda: column(job))
        (task,) = (pid for pid, line in group_members(process).items() if "core._submit" in line)
        os.kill(task, signal.SIGUSR2)
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert "continuing from step" in "".join(
        p.read_text() for p in tmp_path.glob("s/.submitit/*/*.out")
    )
    assert_same_run(job, train(tmp_path / "whole", "trainer.steps=100"))
    assert json.loads((job / "job.json").read_text())["state"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("hashes", "model.n_hashes"), ("lr", "optim.lr")])
def test_a_sweep_in_which_every_job_fails_says_so(name, key, tmp_path):
    done = command("revformer.train", f"+sweep={name}", "data.path=absent", cwd=tmp_path, status=1)
    assert "No job in" in done.stderr
    assert done.stdout.count(f"{key}=") == 4


def test_the_slurm_config_asks_for_a_gpu_for_each_rank():
    config = compose("hydra/launcher=slurm", "trainer.nproc=4", with_hydra=True)
    launcher = config.hydra.launcher
    assert gpus_for_a_job(["-m", "trainer.nproc=1,8,2"], _root_=config) == 8
    assert gpus_for_a_job(["trainer.device=cpu"], _root_=config) == 0
    assert launcher._target_.endswith("SlurmLauncher")
    assert (launcher.gpus_per_node, launcher.timeout_min) == (4, 240)


@pytest.mark.slow
def test_jobs_of_the_local_launcher_see_the_gpus_that_the_sweep_sees(tmp_path):
    (tmp_path / "look.py").write_text(
        "import os\nopen('seen', 'a').write(os.environ['CUDA_VISIBLE_DEVICES'] + ' ')"
    )
    arguments = tiny(tmp_path, "hydra/launcher=slurm_local", "imports=[look.py]")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}
    command("revformer.train", "-m", *arguments, cwd=tmp_path, env=env)
    assert (tmp_path / "seen").read_text() == "2,3 2,3 "  # the job, and its rank


@pytest.mark.slow
def test_an_optuna_sweep_that_is_started_again_adds_its_trials(tmp_path):
    arguments = [a for a in tiny(tmp_path) if not a.startswith("optim.lr")]
    arguments += ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=s"]
    arguments += ["optim.lr=interval(1e-3,1e-2)"]
    for _ in range(2):
        command("revformer.train", "-m", *arguments, cwd=tmp_path, preexec_fn=fork_ranks)
    assert [job.state for job in list_jobs(tmp_path / "s")] == ["finished"] * 4
    results = [file.read_text() for file in tmp_path.glob("s/optimization_results.yaml*")]
    assert len(set(results)) == 2
    assert not any("inf" in text for text in results)
