"""Real processes: the number of ranks changes nothing, and none is ever left behind."""

import json
import os
import re
import resource
import signal
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

import revformer
from revformer.training.checkpoints.format import checkpoint_path, list_checkpoints
from revformer.training.distributed.launch import launch
from revformer.training.distributed.world import RankError
from tests.support import slow
from tests.tiny_runs import (
    assert_same_run,
    background,
    column,
    command,
    fork_ranks,
    free_port,
    group_members,
    tiny,
    train,
    wait_for,
    weights,
)
from tests.training.regression import fit

TWENTY = ["trainer.steps=20", "trainer.batch_size=10"]  # five micro-batches


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "run", *TWENTY)


@pytest.mark.parametrize("how", ["nproc=2", *slow("nproc=3", "nproc=4", "nproc=2 strategy=fsdp")])
def test_any_number_of_ranks_has_the_losses_of_one(how, one_rank, tmp_path):
    run = train(tmp_path / "run", *TWENTY, *(f"trainer.{key}" for key in how.split()))
    assert column(run) == pytest.approx(column(one_rank), abs=1e-4)
    assert column(run, "val/bpb") == pytest.approx(column(one_rank, "val/bpb"), abs=1e-4)
    assert column(run, "val/tokens") == [301]


@pytest.mark.slow
@pytest.mark.parametrize("find_unused", ["true", "false"])
def test_tied_layers_under_ddp_match_one_process(find_unused, tmp_path):
    tied = ["model.tie_layers=true", "model.depth=4", "model.ff_chunks=3", "optim=adamw"]
    ranks = ["trainer.nproc=2", f"trainer.find_unused_parameters={find_unused}"]
    one, two = train(tmp_path / "one", *tied), train(tmp_path / "two", *tied, *ranks)
    assert column(two) == pytest.approx(column(one), abs=1e-5)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)


class Noting(revformer.Task):
    """Each rank writes down its examples and its dropout masks."""

    def __init__(self, folder):
        self.folder = folder

    def train_batch(self, indices):
        return [*indices]

    def loss(self, model, batch):
        out = model(torch.ones(64))
        with (self.folder / f"rank-{torch.distributed.get_rank()}").open("a") as file:
            print(json.dumps([batch, (out == 0).tolist()]), file=file)
        return out.sum(), 1


def test_ranks_draw_different_data_and_masks(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(0.5))
    fit(model, tmp_path / "run", Noting(tmp_path), nproc=2, batch_size=4)
    notes = [(tmp_path / f"rank-{rank}").read_text().splitlines() for rank in range(2)]
    assert [*map(len, notes)] == [4, 4]
    examples, masks = zip(*map(json.loads, notes[0] + notes[1]), strict=True)
    assert sorted(n for batch in examples for n in batch) == [*range(16)]
    assert len(set(map(tuple, masks))) == 8


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_ranks_and_between_ddp_and_fsdp(one_rank, tmp_path):
    """Each goes on from a checkpoint of the last, since a run's end decides when tables clear."""
    run = train(tmp_path / "run", *TWENTY, "trainer.save_every=5", "trainer.keep_last=9")
    for step, ranks, strategy in (5, 3, "fsdp"), (10, 2, "ddp"):
        start = f"resume={checkpoint_path(run, step)}"
        run = train(
            tmp_path / strategy, start, f"trainer.nproc={ranks}", f"trainer.strategy={strategy}"
        )
        assert column(run) == pytest.approx(column(one_rank)[step:], abs=1e-4)


@pytest.mark.parametrize("how", ["nproc=3", "nproc=2 strategy=fsdp precision=fp16"])
@pytest.mark.slow
def test_several_ranks_resume_bit_for_bit(how, tmp_path):
    options = [f"trainer.{key}" for key in (*how.split(), "save_every=3")]
    whole = train(tmp_path / "whole", *options)
    branch = train(tmp_path / "branch", f"resume={list_checkpoints(whole)[0]}")
    assert column(branch) == column(whole)[3:]
    torch.testing.assert_close(weights(branch), weights(whole), rtol=0, atol=0)


def endless(tmp_path, *overrides):
    overrides = tiny(tmp_path, "trainer.steps=100000", "hydra.run.dir=run", *overrides)
    return background("revformer.train", *overrides, cwd=tmp_path)


@pytest.mark.parametrize(
    ("number", "nproc"), [(signal.SIGTERM, 2), (signal.SIGINT, 2), (signal.SIGINT, 1)]
)
@pytest.mark.slow
def test_on_a_signal_the_ranks_agree_on_a_step_save_and_exit(number, nproc, tmp_path):
    run = tmp_path / "run"
    with endless(tmp_path, f"trainer.nproc={nproc}", "trainer.batch_size=4") as process:
        wait_for(lambda: len(column(run)) > 2)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert "Traceback" not in output
    step = column(run, "step")[-1]
    assert f"Saved step {step}; continue with resume=" in output
    shorter = f"trainer.steps={step + 2}", "optim.decay_steps=100000"
    train(run, f"resume={run}", *shorter, "trainer.nproc=1")
    assert_same_run(run, train(tmp_path / "whole", *shorter, "trainer.batch_size=4"))


def abort_on_the_second_rank():
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    dist.barrier()


def test_a_rank_that_crashes_in_compiled_code_says_where_it_was():
    with pytest.raises(RankError, match=r"(?s)Rank 1 .* SIGABRT.* in abort_on_the_second_rank"):
        launch(abort_on_the_second_rank, 2)


@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.slow
def test_when_a_process_is_killed_no_other_is_left(victim, tmp_path):
    with endless(tmp_path, "trainer.nproc=2") as process:
        wait_for(lambda: column(tmp_path / "run"))
        ranks = [pid for pid, line in group_members(process).items() if "spawn_main" in line]
        os.kill(ranks[0] if victim == "rank" else process.pid, signal.SIGKILL)
        output = process.communicate(timeout=30)[0]
        wait_for(lambda: not group_members(process), 10)
    if victim == "rank":
        assert process.returncode == 1
        assert re.search("Rank [01] was killed by SIGKILL", output)  # process ids wrap around


@pytest.mark.slow
def test_two_nodes_under_torchrun_share_one_directory_and_match_one_process(one_rank, tmp_path):
    port = free_port()
    flags = (
        f"--nnodes=2 --master-addr=127.0.0.1 --master-port={port} --local-addr=127.0.0.1".split()
    )
    job = ["-m", "revformer.train", *tiny(tmp_path, *TWENTY)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                background(
                    "torch.distributed.run", *flags, f"--node-rank={n}", *job, cwd=tmp_path, env=env
                )
            )
            for n in range(2)
        ]
        outputs = [node.communicate(timeout=120)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    (run,) = tmp_path.glob("outputs/*/*")
    assert column(run) == pytest.approx(column(one_rank), abs=1e-4)


def test_evaluation_is_the_same_on_any_number_of_ranks(one_rank, tmp_path):
    done = command(
        "revformer.evaluate", one_rank, "--json", "--nproc=3", cwd=tmp_path, preexec_fn=fork_ranks
    )
    assert json.loads(done.stdout)["bpb"] == column(one_rank, "val/bpb")[-1]


@pytest.mark.slow
def test_a_run_still_saves_when_the_reader_of_its_output_has_gone(tmp_path):
    with endless(
        tmp_path, "trainer.eval_every=1", "trainer.eval_tokens=8", "optim.lr=0"
    ) as process:
        wait_for(lambda: len(column(tmp_path / "run")) > 2)
        process.stdout.close()
        process.stdout = None
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert list_checkpoints(tmp_path / "run")[-1].name.endswith(
        str(column(tmp_path / "run", "step")[-1])
    )
