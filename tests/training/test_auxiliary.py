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
        self.router = nn.Linear(8, 1)

    def forward(self, x):
        revformer.add_auxiliary_loss(3 * self.router(x).square().mean())
        return super().forward(x)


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
        with revformer.auxiliary_losses() as extra:
            batch = task.train_batch(range(6 * step, 6 * step + 6))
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


def test_a_loss_of_several_numbers_is_refused(tmp_path):
    model = nn.Linear(8, 8)
    model.register_forward_hook(lambda _, __, out: revformer.add_auxiliary_loss(out))
    with pytest.raises(revformer.RevformerError, match="pass a tensor of one number"):
        fit(model, tmp_path)
