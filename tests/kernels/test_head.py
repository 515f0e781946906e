"""The head in tiles. The oracle is the cross-entropy of whole logits, in double precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import peak_tensor_bytes
from revformer.kernels.head import TILE
from revformer.models.head import tiled_losses
from tests.support import assert_equal, relative_error


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setitem(TILE, "cpu", 400)


def capped(logits):
    return torch.tanh(logits / 2) * 2


def assert_like_whole_logits(is_trained, is_summed, change, dtype, error):
    head, hidden = nn.Linear(8, 77).requires_grad_(is_trained), torch.randn(45, 8) * 3
    targets, weights = torch.randint(77, (45,)), torch.tensor(3.0) if is_summed else torch.rand(45)
    targets[:2], targets[5:12] = torch.tensor([0, 76]), -100

    def results(losses, *inputs):
        inputs = [x for x in inputs if x.requires_grad]
        grads = torch.autograd.grad((losses * weights).sum(), inputs)
        return [losses.detach(), *grads]

    with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
        options = {"may_sync": is_trained, "change": change}
        losses = tiled_losses(head, hidden.requires_grad_(), targets, is_summed, **options)
    got = results(losses, hidden, *head.parameters())
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) for x in (hidden, *head.parameters())
    ]
    logits = (change or torch.clone)(F.linear(*exact))
    losses = F.cross_entropy(logits, targets, reduction="sum" if is_summed else "none")
    for ours, expected in zip(got, results(losses, *exact), strict=True):
        assert relative_error({0: ours}, {0: expected}) < error


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
@pytest.mark.parametrize("change", [None, capped])
@pytest.mark.parametrize("is_summed", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_losses_and_gradients_are_those_of_whole_logits(
    is_trained, is_summed, change, dtype, error, kernels
):
    assert_like_whole_logits(is_trained, is_summed, change, dtype, error)


@pytest.mark.parametrize(
    ("is_trained", "is_summed", "products"),
    [(False, False, 2), (False, True, 2), (True, True, 3), (True, False, 4)],
)
def test_only_scored_rows_are_multiplied_and_as_often_as_by_a_plain_head(
    is_trained, is_summed, products
):
    head, targets = nn.Linear(4, 50).requires_grad_(is_trained), torch.arange(30)
    hidden, targets[12:] = torch.randn(30, 4, requires_grad=True), -100
    with FlopCounterMode(display=False) as counter:
        tiled_losses(head, hidden, targets, is_summed, may_sync=False).sum().backward()
    assert counter.get_total_flops() == products * 2 * 12 * 4 * 50
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tiled_losses(head, hidden, targets, is_summed, may_sync=False)
    assert counter.get_total_flops() == 2 * 12 * 4 * 50


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_sure_prediction_keeps_its_small_gradient_in_bf16(is_trained):
    head, targets = nn.Linear(50, 50, bias=False).requires_grad_(is_trained), torch.arange(50)
    head.weight.data, hidden = torch.eye(50), (14 * torch.eye(50)).requires_grad_()
    with torch.autocast("cpu"):
        loss = tiled_losses(head, hidden, targets, True, may_sync=False)
    exact = hidden.double().softmax(1) - torch.eye(50)
    assert relative_error({0: torch.autograd.grad(loss, hidden)[0]}, {0: exact}) < 1e-2


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("case", ["many rare tokens", "few common ones"])
def test_in_fp16_the_loss_scale_protects_the_gradients_as_with_whole_logits(
    case, is_trained, monkeypatch
):
    monkeypatch.setitem(TILE, "cpu", 1 << 18)
    rows, size = (64, 4000) if case == "many rare tokens" else (40_000, 4)
    head, hidden = nn.Linear(8, size).requires_grad_(is_trained), torch.randn(rows, 8) + 4
    head.weight.data *= 0.1
    head.bias.data = -2.5 * torch.arange(1.0, size + 1).log()
    targets = torch.full((rows,), 0 if size > 4 else 3)
    inputs = [hidden.requires_grad_(), *[head.weight] * is_trained]

    def gradients(losses, dtype):
        with torch.autocast("cpu", dtype, enabled=dtype == torch.float16):
            loss = losses()
        return torch.autograd.grad(loss * 2**12 / rows, inputs)

    def whole():
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    exact, plain = gradients(whole, torch.bfloat16), gradients(whole, torch.float16)
    tiled = gradients(
        lambda: tiled_losses(head, hidden, targets, True, may_sync=False), torch.float16
    )
    for ours, theirs, true in zip(tiled, plain, exact, strict=True):
        errors = [((x - true).norm(dim=1) / true.norm(dim=1)).mean() for x in (ours, theirs)]
        assert errors[0] < 1.5 * errors[1] + 1e-3


@pytest.mark.parametrize("rival", [0.0, 20.0, 30.0])
def test_a_small_loss_and_many_small_terms_are_not_lost_to_rounding(rival, monkeypatch):
    """The target's logit is 30. Each of the many is too small to add to a rival of 30."""
    monkeypatch.setitem(TILE, "cpu", 1 << 40)
    head, target = nn.Linear(1, 50_000, bias=False), torch.tensor([0])
    head.weight.data[:, 0] = torch.tensor([30.0, rival] + [13.0] * 49_998)
    loss = tiled_losses(head, torch.ones(1, 1), target, True, may_sync=False)
    exact = F.cross_entropy(head.weight.double().T, target)
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)


def test_a_frozen_head_needs_no_memory_for_its_vocabulary():
    def peak(size):
        head, hidden = nn.Linear(4, size).requires_grad_(False), torch.randn(40, 4).requires_grad_()
        targets = torch.arange(40)
        return peak_tensor_bytes(
            lambda: tiled_losses(head, hidden, targets, True, may_sync=False).backward()
        )

    assert peak(2000) == peak(100)


def test_nothing_to_score_gives_zeros_and_a_token_out_of_range_an_error():
    head, hidden = nn.Linear(4, 50), torch.randn(3, 4, requires_grad=True)
    loss = tiled_losses(head, hidden, torch.full((3,), -100), True, may_sync=False)
    assert_equal([loss, *torch.autograd.grad(loss, hidden)], [torch.zeros(()), torch.zeros(3, 4)])
    for token in -1, 50:
        with pytest.raises(IndexError):
            tiled_losses(head, hidden, torch.tensor([1, token, 2]), True, may_sync=False)


def test_tokens_that_are_ruled_out_and_nan_come_through(kernels):
    head, hidden, targets = nn.Linear(4, 77), torch.randn(30, 4), torch.arange(30)
    head.bias.data[35:], hidden[3] = -torch.inf, torch.nan
    expected = F.cross_entropy(head(hidden), targets, reduction="none")
    losses = tiled_losses(head, hidden, targets, False, may_sync=False)
    torch.testing.assert_close(losses, expected, equal_nan=True)
