"""The examples on two real ranks, against one process that stores its activations."""

import os
import subprocess
import sys
from functools import cache, partial
from importlib import import_module

import pytest
import torch

from revformer import undo_rewind
from revformer.training.distributed.launch import launch
from tests.support import set_memory
from tests.tiny_runs import ROOT, command, free_port
from tests.wrappers.matrix import as_under_torchrun, snapshot

NATIVE = (
    *(
        ("autoregressive_loop", loop, wrapper)
        for loop in ("reversible", "rewind")
        for wrapper in ("ddp", "static_graph", "fsdp")
    ),
    *(
        ("tied_reformer", wrapper, precision)
        for wrapper in ("ddp", "data_parallel")
        for precision in ("fp32", "autocast", "half")
    ),
    ("cycle_gan_3d",),
    ("dual_encoder", "tied"),
    ("dual_encoder", "separate"),
)
THIRD_PARTY = (
    ("lightning_performer", "no"),
    ("lightning_performer", "yes"),
    ("autoregressive_loop", "reversible", "fabric"),
    ("autoregressive_loop", "rewind", "fabric"),
    *(("autoregressive_loop", "checkpoint", w) for w in ("ddp", "static_graph", "fsdp", "fabric")),
    *(("tied_reformer", "deepspeed", precision) for precision in ("fp32", "autocast", "half")),
)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def example(name):
    if str(ROOT / "examples") not in sys.path:
        sys.path.append(str(ROOT / "examples"))
    return import_module(name)


def train_all(variants):
    with as_under_torchrun():
        return {v: snapshot(example(v[0]).train(*v[1:])) for v in variants}


@cache
def results(variants):
    return launch(partial(train_all, variants), 2)


def losses(module, model, step, options):
    if module.__name__ == "tied_reformer":
        return [module.loss_of(model, step, r, m, options[1]) for r in range(2) for m in range(2)]
    if module.__name__ != "dual_encoder":
        return [module.loss_of(model, step, rank) for rank in range(2)]
    sides = [[], []]
    for rank in range(2):
        for side, encoder, batch in zip(sides, model, module.batch_of(step, rank), strict=True):
            side.extend(map(encoder, *(x.split(module.CHUNK) for x in batch.values())))
    return [module.contrastive_loss(*map(torch.cat, sides))]


@pytest.mark.parametrize("variant", [*NATIVE, *THIRD_PARTY], ids="-".join)
def test_an_example_follows_one_process_with_stored_activations(variant):
    got = results(NATIVE if variant in NATIVE else THIRD_PARTY)[variant]
    name, *options = variant
    module = example(name)
    own = {
        "tied_reformer": options[1:],
        "dual_encoder": options,
        "autoregressive_loop": options[:1],
    }
    model = undo_rewind(set_memory(module.make_model(*own.get(name, [])), "store"))
    start = snapshot(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5 if name == "tied_reformer" else 0.1)
    for step in range(module.STEPS):
        torch.stack(losses(module, model, step, options)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    # In bf16, one rounding can move a token to another bucket in the steps that follow.
    rounding = 0.1 if {"autocast", "half"} & {*options} else 1e-4
    assert (got - snapshot(model)).norm() < rounding * (snapshot(model) - start).norm()


@pytest.mark.parametrize("name", sorted({variant[0] for variant in NATIVE + THIRD_PARTY}))
def test_an_example_runs_under_torchrun(name, tmp_path):
    port = free_port()
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = command(
        "torch.distributed.run", *flags, ROOT / "examples" / f"{name}.py", cwd=tmp_path, env=env
    )
    assert "step 3: loss" in done.stdout


def test_a_task_of_ones_own_trains_on_two_ranks_from_a_script(tmp_path):
    script = [sys.executable, ROOT / "examples" / "own_task.py"]
    last_line = subprocess.check_output(script, cwd=tmp_path, text=True).splitlines()[-1]
    assert float(last_line.removeprefix("{'loss': ")[:-1]) < 0.02
