"""N-gram tables in training: their optimizer, their sparse gradients, and their clearing."""

import copy

import pytest
import torch
from torch import nn

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer import OptimConfig, Task, TrainerConfig
from revformer.data.sampling import TrainingWindows
from revformer.registry import find_part
from revformer.runs.opening import open_task
from revformer.training.callbacks import Session
from revformer.training.callbacks.ngram_tables import NgramTables
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.distributed.launch import launch
from revformer.training.distributed.parallel import ParallelModel
from revformer.training.distributed.signals import StopSignals
from revformer.training.distributed.world import World
from revformer.training.limits import Limits, Progress
from revformer.training.optim.row_adagrad import RowAdagrad
from revformer.training.step import Stepper
from tests.support import assert_equal
from tests.tiny_runs import column, configure, tiny, train, weights
from tests.training.regression import fit


class Tokens(Task):
    def train_batch(self, indices):
        return torch.randint(256, (len(indices), 64))

    def loss(self, model, x):
        return model(x, targets=x.roll(-1, 1), reduction="sum"), x.numel()


def small(rows=101, **options):
    torch.manual_seed(0)
    return revformer.DeltaLM(dim=16, depth=1, heads=2, ngrams=[2, 3], ngram_rows=rows, **options)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_it_follows_the_formula_and_leaves_unread_rows_alone(is_sparse):
    table = nn.Embedding(20, 4, sparse=is_sparse)
    optimizer, expected = RowAdagrad([table.weight], 0.1), table.weight.detach().double()
    start, sums = expected.clone(), [0.0] * 20
    for _ in range(4):
        rows, grads = torch.randint(15, (12,)), torch.randn(12, 4) * 1e-6
        table(rows).backward(grads)
        optimizer.step()
        optimizer.zero_grad()
        for row in set(rows.tolist()):
            grad = grads[rows == row].double().sum(0)
            sums[row] += grad.square().mean()
            expected[row] -= 0.1 * grad / sums[row] ** 0.5
    torch.testing.assert_close(table.weight.detach(), expected.float())
    assert torch.equal(table.weight[15:].double(), start[15:])


def tables_of(model, config, **optim):
    muon = find_part("optimizer", "muon", "")
    return NgramTables(Session(model, World.join("cpu"), config, OptimConfig(**optim), muon))


def memory_of_a_step(rows, **options):
    model, config = small(rows), TrainerConfig(precision="fp32", **options)
    _, world, _, optim, muon = (tables := tables_of(model, config)).session
    progress = Progress(Limits(config, Tokens()))
    with tables.training(), StopSignals() as signals:
        stepper = Stepper(model, Tokens(), world, config, optim, lambda m: muon(m, optim), 0)
        stepper.take(progress, signals)
        return peak_tensor_bytes(lambda: stepper.take(progress, signals))


def test_a_step_makes_no_tensor_that_grows_with_the_tables_or_with_the_batch():
    assert memory_of_a_step(2**18) == pytest.approx(memory_of_a_step(2**12), rel=0.02)
    few, many = (memory_of_a_step(64, batch_size=size) for size in (4, 64))
    assert many - few < 0.4 * (64 - 4) * 64 * 2 * 16 * 4  # of what uncoalesced gradients would add


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_our_optimizers_get_sparse_gradients_and_the_model_is_left_as_it_was(name, tmp_path):
    model, seen = small(), set()
    model.ngrams.tables[0].weight.register_hook(lambda grad: seen.add(grad.is_sparse))
    fit(model, tmp_path / "ours", Tokens(), OptimConfig(name))
    assert seen == {True}
    assert model.ngrams.tables[0].weight.any()
    fit(model, tmp_path / "own", Tokens(), optimizers=lambda m: torch.optim.AdamW(m.parameters()))
    assert seen == {True, False}


def test_in_slices_the_tables_learn_what_they_would_without(tmp_path):
    models = small(gate_noise=0), small(gate_noise=0, slice_len=24)
    for number, model in enumerate(models):
        fit(model, tmp_path / str(number), Tokens())
    whole, sliced = (model.ngrams.state_dict() for model in models)
    torch.testing.assert_close(sliced, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_input_embeddings_have_a_rate_of_their_own_and_decay_like_the_rest(is_tied):
    model, config = small(tie_embeddings=is_tied), OptimConfig(lr=0.01, embedding_lr_ratio=10)
    groups = [g for o in find_part("optimizer", "muon", "")(model, config) for g in o.param_groups]
    (own,) = [g for g in groups if any(p is model.embedding.weight for p in g["params"])]
    assert own["lr"] == pytest.approx(0.01 if is_tied else 0.1)
    assert own["lr"] * own["weight_decay"] == pytest.approx(0.01 * config.weight_decay)


class Marked(Tokens):
    """An epoch is three steps, and step n holds the token n alone."""

    def train_size(self):
        return 18

    def train_batch(self, indices):
        return torch.full((len(indices), 8), indices[0] // 6)


@pytest.mark.parametrize("steps", [3, 4, 8])
@pytest.mark.parametrize("own", [None, lambda model: torch.optim.SGD(model.parameters(), 0.1)])
def test_cleared_tables_end_with_the_last_epochs_length_of_steps(steps, own, tmp_path):
    model = small(rows=10_007)
    fit(model, tmp_path, Marked(), OptimConfig(clear_ngrams=True), own, steps=steps)
    is_known = model.ngrams(torch.arange(steps)[:, None].expand(-1, 8)).flatten(1).any(1)
    assert is_known.tolist() == [token >= steps - 3 for token in range(steps)]


@pytest.mark.parametrize(
    ("steps", "epoch", "expected"), [(None, 50, [30, 80]), (24, 4.5, [2, 6, 11, 15, 20])]
)
def test_against_the_clock_the_pace_of_the_steps_tells_when_to_clear(steps, epoch, expected):
    config, cleared = TrainerConfig(steps, max_minutes=5), set()
    progress, tables = (
        Progress(Limits(config, Tokens())),
        tables_of(small(), config, clear_ngrams=True),
    )
    progress.limits.epoch = epoch
    for step in range(steps or 130):  # the start takes 40 seconds, and each step two
        tables.before_step(progress, [])
        cleared |= {*tables.state.values()}
        progress.count_step(40 + 2 * step)
    assert sorted(cleared) == expected


def test_a_finished_run_that_is_given_most_of_another_epoch_clears_too(tmp_path):
    keys = "trainer.batch_size=17", "trainer.micro_batch_size=17"  # an epoch is 10 steps
    run = train(tmp_path / "run", *keys, "model.ngrams=[2]", "trainer.steps=10")
    assert find_checkpoint(train(run, f"resume={run}", "trainer.steps=19")).callbacks == {
        "ngram_tables": {"cleared_at": 11}
    }


def test_in_a_fixed_order_an_epoch_covers_every_token():
    windows = [TrainingWindows(range(1, 5410), 2048, 0, False)[index] for index in range(3)]
    assert {token for window in windows for token in window} == set(range(1, 5410))
    assert {*map(len, windows)} == {2048}


def test_tables_come_only_on_request_and_a_language_model_then_clears_them(tmp_path):
    def opened(*keys):
        config = open_task(configure(*tiny(tmp_path, *keys))).config
        return config.model.ngrams, config.optim.clear_ngrams, config.data.reshuffle

    assert opened() == ([], False, True)
    assert (
        opened("model.ngrams=[2]")
        == opened("+experiment=quick", "model.ngrams=[2]")
        == ([2], True, False)
    )
    assert opened("model.ngrams=[2]", "task=mlm") == ([2], False, True)


def test_the_small_experiments_differ_only_in_their_attention():
    configs = [
        configure(f"+experiment=enwik8_small{x}").as_keys() for x in ("", "_performer", "_delta")
    ]
    assert [keys.pop("model.pattern") for keys in configs] == [
        [k, "local"] for k in ("lsh", "favor", "delta")
    ]
    assert configs[0] == configs[1] == configs[2]
    assert configs[0]["model.ngrams"] == []


@pytest.mark.slow
def test_a_run_with_cleared_tables_keeps_its_order_and_resumes_exactly(tmp_path):
    keys = "model.ngrams=[2,3] optim.clear_ngrams=true trainer.batch_size=64".split()
    task = open_task(configure(*tiny(tmp_path, *keys))).task
    assert_equal(*(task.train_batch(range(n, n + 9)) for n in (5, 5 + task.train_size())))
    whole = train(tmp_path / "whole", *keys, "trainer.save_every=1", "trainer.keep_last=9")
    for step in 3, 4:  # before a clearing and after it
        start = f"resume={whole}/checkpoints/step-0000000{step}"
        assert_equal(weights(train(tmp_path / str(step), start)), weights(whole))


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_size", [3, 1])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_learn_the_tables_that_one_does(strategy, micro_batch_size, tmp_path):
    models, options = (small(), small()), {"micro_batch_size": micro_batch_size}
    fit(models[0], tmp_path / "one", Tokens(), **options)
    fit(models[1], tmp_path / "two", Tokens(), nproc=2, strategy=strategy, **options)
    torch.testing.assert_close(*(m.ngrams.state_dict() for m in models), atol=1e-4, rtol=0)
    norms = [column(tmp_path / name, "train/grad_norm") for name in ("one", "two")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


class Bags(nn.Module):
    """A user's own sparse tables. The second gets no row from a batch of zeros."""

    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(50, 4, sparse=True)
        self.padded = nn.Embedding(50, 4, padding_idx=0, sparse=True)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return ((self.bags(x) + self.padded(x).sum(1)) * self.gain).square().sum()


def averaged_and_expected():
    torch.manual_seed(0)
    world, batches = World.join("cpu"), [torch.randint(n, (2, 3, 5)) for n in (1, 20, 50)]
    plain = copy.deepcopy(model := Bags())
    parallel = ParallelModel(model, world, TrainerConfig(), "fp32", False, lambda: None)
    with torch.profiler.profile() as profile:
        for is_last, batch in enumerate(batches[world.rank]):
            with parallel.accumulating(is_last, []):
                parallel.module(batch).backward()
    (plain(torch.cat(batches).flatten(0, 1)) / world.size).backward()
    grads = [[p.grad.to_dense() for p in each.parameters()] for each in (model, plain)]
    return *grads, {event.name for event in profile.events() if event.name.startswith("gloo:")}


def test_ranks_average_sparse_gradients_without_the_collective_that_can_crash_them():
    averaged, expected, collectives = launch(averaged_and_expected, 3)
    torch.testing.assert_close(averaged, expected, rtol=1e-5, atol=1e-4)
    assert collectives == {"gloo:all_gather", "gloo:all_reduce"}
