"""The parts of `make gpu-check` that its run at toy sizes does not reach."""

import importlib

import pytest
import torch

from tests.gpu.offline.fake_gpu import fake_gpu
from tests.tiny_runs import ROOT


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


def test_flas_own_layer_takes_a_step(check):
    with fake_gpu() as gpu:
        with torch.device("cuda", 0):
            model = check.MODELS["flash-linear-attention"].build(512, 2, 8, 4096)
            x = torch.randint(256, (1, 4096))
        with torch.autocast("cuda", torch.bfloat16):
            model(x, targets=x).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert any("gated_delta_rule_bwd" in launch.name for launch in gpu.launches)


def test_a_part_that_fails_or_hangs_is_reported_with_the_figures_that_it_gave(check):
    figure = """print('figure [4096, "eager", 12.34]')"""
    outcomes = {
        "hangs": check.run_part(["-c", f"{figure}; import time; time.sleep(99)"], 2),
        "fails": check.run_part(["-c", "1 / 0"], 60),
        "is late": check.run_part([], 0),
    }
    lines = [" ".join(line.split()) for line in check.report("A GPU", outcomes).splitlines()]
    assert {
        "hangs 12.3 not finished after 2 seconds",
        "fails exit status 1",
        "is late no time was left for it",
        "ZeroDivisionError: division by zero",
    } <= set(lines)
