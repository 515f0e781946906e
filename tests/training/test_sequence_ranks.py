"""One sequence across ranks, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import revformer
from revformer import EncoderDecoder, ReformerLM, SequenceClassifier
from revformer.errors import ConfigError
from revformer.training.distributed.launch import launch
from revformer.training.distributed.sequence import check_sequence_ranks, sharing_sequences
from revformer.training.distributed.world import World
from tests.support import NGRAMS, assert_equal, slow, with_filled_tables
from tests.tiny_runs import assert_same_run, column, train

SIZES = {"dim": 24, "depth": 2, "heads": 6, "max_len": 64}
SIZES |= {"bucket_size": 4, "window": 5, "n_features": 8, "n_hashes": 2} | NGRAMS
KINDS = "lsh favor local full".split()
CASES = {
    **{kind: (ReformerLM, {"pattern": [kind], "gate_noise": 0}) for kind in [*KINDS, "delta"]},
    **{f"{kind}, both ways": (ReformerLM, {"pattern": [kind], "causal": False}) for kind in KINDS},
    "local heads, axial": (ReformerLM, {"local_heads": 3, "positions": "axial", "conv_taps": 1}),
    "wide convolution": (ReformerLM, {"conv_taps": 12, "causal": False, "positions": "learned"}),
    "slices": (ReformerLM, {"pattern": ["delta", "local"], "gate_noise": 0, "slice_len": 10}),
    "short slices": (
        ReformerLM,
        {"pattern": ["favor"], "conv_taps": 6, "positions": "axial", "slice_len": 4},
    ),
    "classifier": (partial(SequenceClassifier, 50), {}),
    "encoder-decoder": (EncoderDecoder, {}),
}


def loss_and_gradients(case, length, is_padded, world=None, **more):
    kind, options = CASES[case]
    torch.manual_seed(0)
    model = with_filled_tables(kind(50, **SIZES | options | more))
    tokens = torch.randint(50, (2, length))
    mask = (torch.rand(2, length) < 0.7) | (torch.arange(length) == 0) if is_padded else None
    inputs = (tokens[:, 1:], tokens, None, mask) if kind is EncoderDecoder else (tokens, mask)
    with sharing_sequences(model, world or World(0, 1, torch.device("cpu"))):
        loss = model(*inputs, targets=tokens[:, 0] if case == "classifier" else tokens.roll(1))
    loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    if world:
        dist.all_reduce(gradients)
    return loss.detach(), gradients / (world.size if world else 1)


INPUTS = [(24, False), (23, True), (2, False)]
DROPOUT = {"dropout": 0.2, "attn_dropout": 0.2, "layer_dropout": 0.3, "depth": 4}


def on_ranks():
    world = World.join("cpu").with_sequence_ranks(3)
    results = {(c, *x): loss_and_gradients(c, *x, world) for c in CASES for x in INPUTS}
    for case in CASES:
        for memory in "reversible", "store":
            results[case, memory] = loss_and_gradients(
                case, 23, True, world, memory=memory, **DROPOUT
            )
    model, dropped = ReformerLM(50, **SIZES, dropout=0.5), []
    model.stack.layers[0].f.register_forward_hook(
        lambda _, __, y: dropped.append((y == 0).tolist())
    )
    with sharing_sequences(model, world):
        model(torch.zeros(1, 24, dtype=torch.long))
    return results | {"masks": world.gather(dropped[0])}


@pytest.fixture(scope="module")
def results():
    return launch(on_ranks, 3)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_three_ranks_give_the_loss_and_gradients_of_one(case, results):
    for inputs in INPUTS:
        (loss, gradients), expected = (
            results[(case, *inputs)],
            loss_and_gradients(case, *inputs, slice_len=None),
        )
        assert abs(loss - expected[0]) < 1e-5
        assert (gradients - expected[1]).norm() < 1e-4 * expected[1].norm()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_with_dropout_reversible_equals_stored(case, results):
    assert_equal(results[case, "reversible"], results[case, "store"])


@pytest.mark.slow
def test_each_shard_has_its_own_dropout_masks(results):
    assert len(set(map(str, results["masks"]))) == 3


PLAIN = (
    "model.dropout=0 model.attn_dropout=0 model.heads=4 data.seq_len=31 trainer.steps=20".split()
)
PLAIN += ["optim.decay_steps=20"]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "run", *PLAIN)


@pytest.mark.parametrize(
    "how",
    [
        "nproc=2 sequence_ranks=2",
        *slow(
            "nproc=4 sequence_ranks=4",
            "nproc=4 sequence_ranks=2",
            "nproc=4 sequence_ranks=2 strategy=fsdp",
        ),
    ],
)
def test_a_run_has_the_losses_of_one_process(how, one_rank, tmp_path):
    run = train(
        tmp_path / "run", *PLAIN, "model.memory=auto", *(f"trainer.{k}" for k in how.split())
    )
    for key in "train/loss", "train/grad_norm", "val/bpb", "val/tokens":
        assert column(run, key) == pytest.approx(column(one_rank, key), abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_with_other_sequence_ranks(one_rank, tmp_path):
    ranks = "trainer.nproc=2", "trainer.sequence_ranks=2"
    run = train(tmp_path / "run", *PLAIN, "trainer.steps=7", *ranks)
    train(run, f"resume={run}", "trainer.steps=14", "trainer.sequence_ranks=1")
    train(run, f"resume={run}", "trainer.steps=20", "trainer.nproc=4", "trainer.sequence_ranks=4")
    assert column(run) == pytest.approx(column(one_rank), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_run_with_dropout_has_the_same_bits_stored_or_not(strategy, tmp_path):
    keys = "trainer.nproc=2", "trainer.sequence_ranks=2", f"trainer.strategy={strategy}", "task=mlm"
    stored = train(tmp_path / "stored", *keys, "model.memory=store", "trainer.precision=bf16")
    assert_same_run(train(tmp_path / "run", *keys, "trainer.precision=bf16"), stored)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.nproc=3", "does not divide the number of ranks, 3"),
        ("trainer.nproc=2 model.heads=1", r"heads that it divides, and layers have \[1\]"),
        ("trainer.nproc=2 data.isolate_documents=true", "data.isolate_documents"),
        ("trainer.nproc=2 trainer.compile=true", "trainer.compile"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path / "run", "trainer.sequence_ranks=2", *overrides.split())
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_attention_that_may_tell_its_heads_apart_is_refused():
    class Sloped(revformer.LocalAttention):
        def attend(self, heads, mask, dropout):
            return super().attend(heads, mask, dropout) * torch.arange(6)[:, None, None]

    model = ReformerLM(50, **SIZES)
    check_sequence_ranks(model, 2)
    model.stack.layers[0].f.layer = Sloped(24, 6)
    with pytest.raises(ConfigError, match="declares can_split"):
        check_sequence_ranks(model, 2)
