"""Users' own optimizers, against loops written by hand."""

import copy
from functools import partial

import pytest
import torch

from revformer import CheckpointError, OptimConfig, RevformerError
from tests.support import assert_equal
from tests.tiny_runs import assert_same_run, column
from tests.training.regression import Regression, fit, make_model

SCHEDULE = OptimConfig(clip=None, warmup_steps=2, decay_steps=6, final_lr_ratio=0)


def two_optimizers(model):
    first, second = model
    groups = [{"params": first.f.parameters(), "lr": 0.1}, {"params": first.g.parameters()}]
    return [torch.optim.SGD(groups, 0.01, 0.9), torch.optim.RMSprop(second.parameters(), 1e-3)]


class Bookkeeping(torch.optim.Optimizer):
    """Keeps numbers, lists and nested tensors, both for its parameters and in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["norms"] = [*state.get("norms", []), float(p.grad.norm()) + 0.1]
                state["count"] = state.get("count", torch.tensor(2**40)) + 1
                state["name"] = state.get("name", "") + "x"
                earlier = state.get("nest", {7: (0,)})[7][0] * (state["count"] % 3)
                earlier = earlier / len(state["name"])
                state["nest"] = {7: (p.grad.clone(),)}
                p -= group["lr"] * (p.grad + earlier) * group["calls"] / sum(state["norms"])


@pytest.mark.parametrize("options", [{}, {"nproc": 2}, {"nproc": 2, "strategy": "fsdp"}], ids=str)
def test_each_group_follows_the_schedule_from_its_own_rate(options, tmp_path):
    model, task = make_model(), Regression()
    optimizers = two_optimizers(oracle := copy.deepcopy(model))
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for step, share in enumerate([0.5, 1, 1, 0.75]):
        total, count = task.loss(oracle, task.train_batch(range(6 * step, 6 * step + 6)))
        (total / count).backward()
        for group, peak in zip(groups, [0.1, 0.01, 1e-3], strict=True):
            group["lr"] = share * peak
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    fit(model, tmp_path, optim=SCHEDULE, optimizers=lambda m: two_optimizers(m), **options)
    assert column(tmp_path, "train/lr") == pytest.approx([0.05, 0.1, 0.1, 0.075])
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        two_optimizers,
        lambda model: Bookkeeping(model.parameters()),
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: torch.optim.NAdam(model.parameters()),
    ],
    ids=["two", "own", "Adafactor", "NAdam"],
)
def test_any_state_resumes_bit_for_bit(make, tmp_path):
    model = make_model()
    for name, steps in ("whole", 5), ("run", 2), ("run", 5):
        fit(copy.deepcopy(model), tmp_path / name, optim=SCHEDULE, optimizers=make, steps=steps)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_parameters_that_no_optimizer_holds_stay_as_they_are(tmp_path):
    before = copy.deepcopy(model := make_model())
    fit(model, tmp_path, optimizers=lambda model: torch.optim.SGD(model[0].parameters(), 0.1))
    assert_equal(model[1].state_dict(), before[1].state_dict())
    assert not torch.equal(model[0].f.up.weight, before[0].f.up.weight)


@pytest.mark.parametrize(
    "other",
    [
        partial(torch.optim.SGD, lr=0.2),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        partial(torch.optim.RMSprop, lr=0.1),
    ],
)
def test_another_setting_or_optimizer_is_another_run(other, tmp_path):
    fit(make_model(), tmp_path, optimizers=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(CheckpointError, match="belongs to a run with"):
        fit(make_model(), tmp_path, optimizers=lambda model: other(model.parameters()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.SGD([torch.zeros(1)]), "must be a function of the model"),
        (lambda model: model.parameters(), "got a generator"),
        (lambda model: torch.optim.SGD(make_model().parameters()), "no parameter of the model"),
        (lambda model: [torch.optim.SGD(model.parameters())] * 2, "in two optimizers"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "LBFGS needs a closure"),
    ],
)
def test_mistakes_are_explained(make, message, tmp_path):
    with pytest.raises(RevformerError, match=message):
        fit(make_model(), tmp_path, optimizers=make)
