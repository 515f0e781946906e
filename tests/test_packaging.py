"""The installed package, used from an empty folder outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.tiny_runs import ROOT, TINY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def call(*arguments, cwd):
    done = subprocess.run([*map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", venv, cwd=venv)
    return venv / "bin" / "python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_sweeps_evaluates_and_generates(source, python, tmp_path):
    if source == "wheel":
        call(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("needs a git checkout")
    pin = f"torch=={torch.__version__.partition('+')[0]}"
    call(python, "-m", "pip", "uninstall", "--yes", "revformer", cwd=tmp_path)
    call(python, "-m", "pip", "install", pin, package, cwd=tmp_path)
    (empty := tmp_path / "empty").mkdir()

    def run(module, *arguments):
        return call(python, "-m", f"revformer.{module}", *arguments, cwd=empty)

    probe = (
        "import torch, revformer.kernels.band.cpu as kernel\n"
        "print(kernel.__file__, kernel.supports(*torch.ones(3, 1)))"
    )
    assert call(python, "-c", probe, cwd=empty).endswith(
        "site-packages/revformer/kernels/band/cpu.py True\n"
    )
    small = [*TINY, "trainer.eval_tokens=300"]
    run("train", *small, "trainer.nproc=2", "hydra.run.dir=run")
    assert run("train", "-m", *small, "seed=1,2").count("finished") == 2
    assert json.loads(run("evaluate", "run", "--tokens=300", "--json"))["tokens"] == 300
    assert run("generate", "run", "--prompt=def ", "--max-new-tokens=5").startswith("def ")
