import gc
import os
import sys

import pytest
import torch

from revformer.training.distributed import launch

# wandb would otherwise report errors and probe cloud metadata addresses.
os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", HF_HUB_OFFLINE="1")
# Test workers and their ranks run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_sessionstart(session):
    """Importing torch takes seconds, so ranks and commands are forked from a process that has.

    Those in `background` begin from nothing as users' do. So do the ranks that a command starts,
    unless it is given `fork_ranks`.
    """
    only_hands_out_tests = session.config.pluginmanager.has_plugin("dsession")
    if not only_hands_out_tests and sys.platform == "linux":
        from multiprocessing import forkserver

        launch.START_METHOD = "forkserver"
        modules = ["torch._dynamo", "revformer.cli.train", "pytest"]
        if session.config.getoption("markexpr") == "slow":  # where many load a pretrained model
            modules.append("peft")
        forkserver.set_forkserver_preload(modules)
        forkserver.ensure_running()


def pytest_collection_finish(session):
    gc.freeze()  # or each full collection would walk through all that the imports have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":  # the default, which `with` would only make slower
        yield "cpu"
        return
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    with torch.device("cuda"):
        yield "cuda"
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["compiled", "pytorch"])
def kernels(request, monkeypatch):
    """Run once on the compiled CPU kernel and once on the plain PyTorch path."""
    monkeypatch.setenv("REVFORMER_KERNELS", "1" if request.param == "compiled" else "0")
    return request.param
