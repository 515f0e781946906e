"""Losses from inside sublayers, against a loop written by hand."""

import copy

import pytest
import torch
from torch import nn

import revformer
from revformer import OptimConfig, ReversibleBlock, ReversibleSequence
from tests.support import Mlp, plain_forward
from tests.tiny_runs import column
from tests.training.regression import Regression, fit


class Routed(Mlp):
    """Its router reaches the loss only through the auxiliary one."""

    def __init__(self):
        super().__init__(dropout=0)
        self.router, self.report = nn.Linear(8, 1), revformer.add_auxiliary_loss

    def forward(self, x):
        self.report(3 * self.router(x).square().mean())
        return super().forward(x)


def by_hand(model):
    """A list that gets the losses of `model` directly, without the collector under test."""
    losses = []
    for module in model.modules():
        if isinstance(module, Routed):
            module.report = losses.append
    return losses


class AllReal(Regression):
    def train_batch(self, indices):
        x, real = super().train_batch(indices)
        return x, torch.ones_like(real)


@pytest.mark.parametrize(
    ("chunks", "options"),
    [
        (1, {"micro_batch_size": 6}),
        (1, {"micro_batch_size": 4}),
        (3, {"micro_batch_size": 1}),
        (1, {"nproc": 2}),
        (1, {"nproc": 2, "find_unused_parameters": True}),
        (1, {"nproc": 2, "strategy": "fsdp"}),
    ],
    ids=str,
)
def test_any_cutting_of_the_batch_weighs_them_as_one_whole_batch(chunks, options, tmp_path):
    blocks = [ReversibleBlock(Routed(), Routed(), g_chunks=chunks) for _ in range(2)]
    model, task, expected = ReversibleSequence(blocks), AllReal(), []
    optimizer = torch.optim.SGD((oracle := copy.deepcopy(model)).parameters(), 0.01)
    for step in range(4):
        extra, batch = by_hand(oracle), task.train_batch(range(6 * step, 6 * step + 6))
        total, count = task.loss(lambda x: plain_forward(oracle, x), batch)
        (total / count + sum(extra)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append([(total / count).item(), sum(extra).item()])

    constant = OptimConfig(clip=None, warmup_steps=0, decay_shape="constant")
    fit(model, tmp_path, task, constant, lambda m: torch.optim.SGD(m.parameters(), 0.01), **options)
    logged = [column(tmp_path), column(tmp_path, "train/auxiliary_loss")]
    torch.testing.assert_close(torch.tensor(logged).T, torch.tensor(expected), atol=0, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=1e-5, rtol=0)


@revformer.register("feed_forward", "routed")
class RoutedLayer(Routed):
    def __init__(self, config, index):
        super().__init__()
        self.position_wise = config.options["position_wise"]


@pytest.mark.parametrize(
    "cut",
    [
        {"ff_chunks": 3},
        {"slice_len": 7},
        {"slice_len": 7, "ff_chunks": 2},
        {"position_wise": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [[24], [3, 9, 12]], ids=["whole", "documents"])
def test_their_sum_is_the_mean_over_all_tokens_however_the_work_is_cut(cut, lengths):
    def alone(part):
        losses = by_hand(whole)
        whole(part)
        assert len(losses) == 2
        return sum(losses) * part.shape[1] / 24

    sizes, cut = {"dim": 8, "depth": 2, "heads": 2, "feed_forward": "routed"}, dict(cut)
    options = {"position_wise": cut.pop("position_wise", True)}
    model = revformer.PerformerLM(**sizes, **cut, options=options)
    (whole := revformer.PerformerLM(**sizes, memory="store", options=options)).load_state_dict(
        model.state_dict()
    )
    tokens = torch.randint(256, (2, 24))
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).expand(2, -1)
    with revformer.auxiliary_losses() as extra:
        model(tokens, documents=documents)
    torch.testing.assert_close(sum(extra), sum(map(alone, tokens.split(lengths, 1))))


def test_a_loss_of_several_numbers_is_refused(tmp_path):
    model = nn.Linear(8, 8)
    model.register_forward_hook(lambda _, __, out: revformer.add_auxiliary_loss(out))
    with pytest.raises(revformer.RevformerError, match="pass a tensor of one number"):
        fit(model, tmp_path)
