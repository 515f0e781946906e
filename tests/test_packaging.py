"""The installed package, used from an empty folder outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import revformer
from revformer.training.checkpoints.format import list_checkpoints
from tests.support import assert_equal
from tests.tiny_runs import ROOT, TINY, column, weights

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def call(*arguments, cwd):
    done = subprocess.run([*map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def python(request, venv):
    """The venv's interpreter, with the package installed from "wheel" or "git"."""
    python = venv / "bin" / "python"
    if request.param == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=venv)
        (package,) = venv.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("needs a git checkout")
    pin = f"torch=={torch.__version__.partition('+')[0]}"
    call(python, "-m", "pip", "uninstall", "--yes", "revformer", cwd=venv)
    call(python, "-m", "pip", "install", pin, package, cwd=venv)
    return python


@pytest.mark.parametrize("python", ["wheel"], indirect=True)
def test_an_install_trains_sweeps_evaluates_and_generates(python, tmp_path):
    (empty := tmp_path / "empty").mkdir()

    def run(module, *arguments):
        return call(python, "-m", f"revformer.{module}", *arguments, cwd=empty)

    probe = (
        "import torch, revformer.kernels.band.cpu as kernel\n"
        "print(kernel.__file__, kernel.is_available())"
    )
    assert call(python, "-c", probe, cwd=empty).endswith(
        "site-packages/revformer/kernels/band/cpu.py True\n"
    )
    small = [*TINY, "trainer.eval_tokens=300"]
    run("train", *small, "trainer.nproc=2", "hydra.run.dir=run")
    assert run("train", "-m", *small, "seed=1,2").count("finished") == 2
    assert json.loads(run("evaluate", "run", "--tokens=300", "--json"))["tokens"] == 300
    assert run("generate", "run", "--prompt=def ", "--max-new-tokens=5").startswith("def ")


@pytest.mark.parametrize(
    ("example", "choice", "swept"),
    [
        ("mixture_of_experts", "model.feed_forward=moe", "+model.options.experts=2,4"),
        ("time_series", "task.name=series", "+task.options.horizon=1,8"),
    ],
)
@pytest.mark.parametrize("python", ["wheel"], indirect=True)
def test_the_examples_of_own_parts_work_from_the_wheel(example, choice, swept, python, tmp_path):
    source = Path(shutil.copy(ROOT / "examples" / f"{example}.py", tmp_path)).read_text()
    assert re.findall(r"(?:from|import) (revformer\S*)", source) == ["revformer"]
    assert set(re.findall(r"(?<!-m )revformer\.(\w+)", source)) <= set(revformer.__all__)

    def run(module, *arguments):
        return call(python, "-m", f"revformer.{module}", *arguments, cwd=tmp_path)

    module = f"imports=[{example}]"
    small = *TINY, "trainer.eval_tokens=300", "trainer.save_every=3", "trainer.nproc=2"
    run("train", "-m", module, choice, swept, *small, "hydra.sweep.dir=sweep")
    whole = tmp_path / "sweep" / "1"
    run("train", module, f"resume={list_checkpoints(whole)[0]}", "hydra.run.dir=branch")
    assert column(tmp_path / "branch") == column(whole)[3:]
    assert_equal(weights(tmp_path / "branch"), weights(whole))
    scored = run("evaluate", "sweep", "--import", example, "--tokens=300", "--json")
    expected = sorted(column(tmp_path / "sweep" / job, "val/loss")[-1] for job in "01")
    assert [row["loss"] for row in json.loads(scored)["runs"]] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("python", ["git"], indirect=True)
def test_an_install_from_git_trains(python, tmp_path):
    small = *TINY, "trainer.eval_tokens=300", "hydra.run.dir=run"
    call(python, "-m", "revformer.train", *small, cwd=tmp_path)
    assert len(column(tmp_path / "run")) == 6
