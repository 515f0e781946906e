"""FSDP: no rank holds the whole model, and any number of ranks reads what they save."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import revformer
from revformer import TrainerConfig
from revformer.models import stack
from revformer.runs.opening import open_task
from revformer.runs.train import build_model
from revformer.torch_private import is_sharded
from revformer.training.checkpoints import format
from revformer.training.checkpoints.shards import gathered
from revformer.training.distributed.launch import launch
from revformer.training.distributed.parallel import ParallelModel
from revformer.training.distributed.world import World
from revformer.training.optim.muon import Muon
from tests.data.files import as_jsonl, save
from tests.support import assert_equal, sample_text
from tests.tiny_runs import assert_same_run, column, configure, tiny, train, weights
from tests.training.regression import make_model

FSDP = "trainer.strategy=fsdp", "optim.decay_steps=6"


def build_and_step(opened):
    whole_blocks, built, build = [], [], stack.build_block

    def watched(*arguments):
        whole_blocks.append(sum(not is_sharded(next(block.parameters())) for block in built))
        built.append(build(*arguments))
        return built[-1]

    stack.build_block = watched
    model = build_model(opened, World.join("cpu"))
    state = {k: x.full_tensor() if is_sharded(x) else x for k, x in model.state_dict().items()}
    matrices = [p for p in model.stack.layers.parameters() if p.dim() == 2]
    for matrix in matrices:
        matrix.grad = torch.ones_like(matrix)
    with CommDebugMode() as collectives:
        Muon(matrices, 0.1, 0.1, torch.bfloat16).step()
    return whole_blocks, state, collectives.get_total_counts() / len(matrices)


def test_blocks_are_sharded_as_they_are_built_and_muon_gathers_each_matrix_once(tmp_path):
    opened = open_task(configure(*tiny(tmp_path, *FSDP, "model=performer", "model.depth=4")))
    whole_blocks, state, collectives = launch(partial(build_and_step, opened), 2)
    assert whole_blocks == [0] * 4
    assert_equal(state, dict(build_model(opened).state_dict()))
    assert collectives == 1


def gather_uneven_rows():
    mesh, wholes = (
        init_device_mesh("cpu", (3,)),
        [torch.arange(2.0 * n).view(n, 2) for n in (1, 4, 6)],
    )
    shards = [distribute_tensor(whole, mesh, [Shard(0)]) for whole in wholes]
    with CommDebugMode() as collectives:
        results = [*map(gathered, shards)]
    return results, wholes, [*map(str, collectives.get_comm_counts())]


def test_rows_are_gathered_without_the_collective_that_can_crash_a_rank():
    results, wholes, collectives = launch(gather_uneven_rows, 3)
    assert_equal(results, wholes)
    assert collectives == ["c10d.allgather_"]


@pytest.mark.slow
def test_each_rank_saves_its_rows_and_one_process_loads_them(tmp_path):
    run = train(tmp_path / "run", *FSDP, "trainer.nproc=3", "trainer.steps=1", "model=delta")
    (path,) = format.list_checkpoints(run)
    shards = [load_file(path / f"model-0000{rank}-of-00003.safetensors") for rank in range(3)]
    assert [len(shard["embedding.weight"]) for shard in shards] == [86, 86, 84]
    assert len(shards[2]["stack.layers.blocks.0.f.layer.gate_bias"]) == 0
    whole = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
    assert_equal(
        dict(sorted(revformer.load(run).state_dict().items())), dict(sorted(whole.items()))
    )
    assert {file.suffix for file in path.iterdir()} == {".safetensors", ".json"}
    (path / "model-00001-of-00003.safetensors").unlink()
    with pytest.raises(revformer.RevformerError, match=r"00001-of-00003\.safetensors is missing"):
        revformer.load(run)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["reformer", "performer", "delta"])
def test_in_mixed_precision_a_run_follows_ddp_and_resumes_exactly(model, tmp_path):
    keys = *FSDP, "trainer.nproc=2", "trainer.precision=bf16", f"model={model}"
    whole, run = train(tmp_path / "whole", *keys), train(tmp_path / "run", *keys, "trainer.steps=3")
    assert_same_run(train(run, f"resume={run}", "trainer.steps=6"), whole)
    replicated = train(tmp_path / "ddp", *keys, "trainer.strategy=ddp")
    assert column(whole) == pytest.approx(column(replicated), abs=0.03)
    assert {x.dtype for x in weights(whole).values()} == {torch.float32}


@pytest.mark.slow
def test_a_sharded_run_starts_another_task_on_other_ranks(tmp_path):
    first = train(tmp_path / "first", *FSDP, "trainer.nproc=3")
    keys = *FSDP, f"init_from={first}", "task=mlm"
    one, two = train(tmp_path / "one", *keys), train(tmp_path / "two", *keys, "trainer.nproc=2")
    assert column(two) == pytest.approx(column(one), abs=1e-4)


def test_a_start_checks_each_file_of_its_checkpoint_once(tmp_path, monkeypatch):
    run, checked = train(tmp_path / "run"), []
    digest = format.file_digest
    monkeypatch.setattr(
        format, "file_digest", lambda path: checked.append(path.name) or digest(path)
    )
    train(run, f"resume={run}")
    assert sorted(checked) == ["model.safetensors", "optimizer.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        "trainer.strategy=fsdp",
        "trainer.strategy=ddp model.memory=auto model.memory_budget=60KiB",
        "trainer.strategy=fsdp data.isolate_documents=true",
        "trainer.strategy=fsdp trainer.sequence_ranks=2",
    ],
)
def test_slices_on_two_ranks_follow_one_process_without_slices(how, tmp_path):
    """Validation has a short last window, so the ranks' rows differ in length."""
    records = ({"text": sample_text(9 + n % 40, n)} for n in range(200))
    shared = (
        "model=performer model.dropout=0 model.attn_dropout=0 trainer.micro_batch_size=1".split()
    )
    shared += [f"data.path={save(tmp_path, {'a.jsonl': as_jsonl(records)})}", "trainer.steps=3"]
    whole = train(tmp_path / "whole", *shared, *(key for key in how.split() if "data." in key))
    sliced = train(
        tmp_path / "sliced", *shared, *how.split(), "model.slice_len=10", "trainer.nproc=2"
    )
    for key in "train/loss", "train/grad_norm", "val/bpb":
        assert column(sliced, key) == pytest.approx(column(whole, key), rel=1e-4)


def _whole_weights_at_each_move():
    model, moved = make_model(), []
    for module in model.modules():

        def to(device, module=module):
            moved.append(sum(p.numel() for p in module.parameters() if not is_sharded(p)))
            return module

        module.to = to
    config = TrainerConfig(strategy="fsdp", nproc=2)
    ParallelModel(model, World.join("cpu"), config, "fp32", False, lambda: None)
    return moved, sum(p.numel() for p in model[0].parameters())


def test_a_model_that_was_built_whole_reaches_the_device_a_block_at_a_time():
    moved, block = launch(_whole_weights_at_each_move, 2)
    assert moved == [block, block, 0]
