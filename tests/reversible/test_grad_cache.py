import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measuring import peak_tensor_bytes
from revformer import (
    GradCache,
    ReplayError,
    add_auxiliary_loss,
    auxiliary_losses,
    cached_backward,
    cached_forward,
    gather_ranks,
)
from revformer.training.distributed.launch import launch
from tests.support import (
    Lambda,
    Mlp,
    assert_equal,
    assert_modes_agree,
    grads,
    make_stack,
    relative_error,
    run_in_mode,
)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, dim=8):
        super().__init__()
        self.stack = make_stack(2, lambda: Mlp(dim, dropout))

    def forward(self, x, weights=None):
        return (self.stack(x) * (1 if weights is None else weights[..., None]))[:, 0]


def contrastive(q, p, temperature=0.5):
    logits = F.normalize(q.float(), dim=-1) @ F.normalize(p.float(), dim=-1).T / temperature
    return F.cross_entropy(logits, torch.arange(len(q)))


def towers(tied, dropout=0.0):
    first = Encoder(dropout)
    return nn.ModuleList([first, first if tied else Encoder(dropout)])


@pytest.mark.parametrize("tied", [True, False])
def test_gradients_are_those_of_the_full_batch_at_32_times_the_chunk_size(tied):
    q, p = torch.randn(64, 3, 8), {"x": torch.randn(67, 3, 8), "weights": torch.rand(67, 3)}

    def full(model):
        loss = contrastive(model[0](q), model[1](**p), 0.2)
        loss.backward()
        return loss.detach()

    model = towers(tied)
    expected = run_in_mode(model, "store", full)
    got = run_in_mode(
        model, "reversible", lambda m: GradCache(m, 2, contrastive)(q, p, temperature=0.2)
    )
    torch.testing.assert_close(got[0], expected[0])
    assert relative_error(got[1], expected[1]) < 1e-5


@pytest.mark.parametrize("form", ["class", "functional"])
@pytest.mark.parametrize("autocast", [False, True])
def test_with_dropout_gradients_are_those_of_the_same_chunks_with_their_graphs(form, autocast):
    batches, scaler = torch.randn(2, 22, 3, 8), torch.amp.GradScaler("cpu", enabled=autocast)

    def scenario(model, encode, backward):
        with torch.autocast("cpu", enabled=autocast):
            if encode is None:
                GradCache(model, [4, 4], contrastive, scaler=scaler)(*batches)
                return
            pairs = zip(model, batches, strict=True)
            loss = contrastive(*(torch.cat([encode(e, c) for c in b.split(4)]) for e, b in pairs))
        backward(loss)

    model = nn.ModuleList(nn.Sequential(nn.BatchNorm1d(3), e) for e in towers(False, 0.3))
    kept = partial(
        scenario, encode=lambda e, c: e(c), backward=lambda x: scaler.scale(x).backward()
    )
    encode = cached_forward if form == "functional" else None
    cached = partial(scenario, encode=encode, backward=lambda x: cached_backward(x, scaler))
    got, expected = run_in_mode(model, "reversible", cached), run_in_mode(model, "store", kept)
    assert relative_error(got[1], expected[1]) < 1e-5
    assert_equal(got[2:], expected[2:])


def test_gradients_reach_what_made_the_inputs_and_what_the_loss_learns():
    x = torch.randn(10, 3, 8)

    def scenario(model, cached):
        shared = model["embed"](x)
        loss_fn = partial(contrastive, temperature=model["log_temperature"].weight.exp().sum())
        if cached:
            GradCache(model["encoder"], 3, loss_fn)(shared, (shared.flip(1),))
        else:
            loss_fn(model["encoder"](shared), model["encoder"](shared.flip(1))).backward()

    model = nn.ModuleDict(
        {"embed": nn.Linear(8, 8), "encoder": Encoder(), "log_temperature": nn.Linear(1, 1, False)}
    )
    got, expected = (
        run_in_mode(model, "store", partial(scenario, cached=c)) for c in (True, False)
    )
    torch.testing.assert_close(got[1], expected[1])


@pytest.mark.slow
def test_memory_is_about_that_of_one_chunk():
    encoder, (q, p) = Encoder(0.1, dim=32), torch.randn(2, 128, 256, 32)
    one_chunk = peak_tensor_bytes(lambda: encoder(q[:4]).sum().backward())
    assert peak_tensor_bytes(lambda: GradCache(encoder, 4, contrastive)(q, p)) < 1.3 * one_chunk


def test_an_encoder_that_does_not_repeat_itself_is_named():
    random.seed(0)
    encoder = nn.Sequential(nn.Linear(8, 8), Lambda(lambda x: x + random.random()))
    with pytest.raises(ReplayError, match="Sequential did not repeat itself"):
        GradCache(encoder, 2, contrastive)(*torch.randn(2, 6, 8))


def test_a_weight_changed_too_little_to_show_in_the_output_is_still_an_error():
    encoder = nn.Linear(8, 8)
    loss = cached_forward(encoder, torch.randn(4, 8)).sum()
    with torch.no_grad():
        encoder.weight += 1e-4
    with pytest.raises(ReplayError, match="modified by an inplace operation"):
        cached_backward(loss)


def test_a_trainable_projection_learns_from_a_frozen_tower_too():
    x = torch.randn(6, 3, 8)
    model = nn.ModuleList([Encoder().requires_grad_(False), Encoder(), nn.Linear(8, 4)])
    got = run_in_mode(
        model, "store", lambda m: GradCache(m[:2], 2, contrastive, represent=m[2])(x, x)
    )
    expected = run_in_mode(
        model, "store", lambda m: contrastive(m[2](m[0](x)), m[2](m[1](x))).backward()
    )
    torch.testing.assert_close(got[1], expected[1])


@pytest.mark.timeout(30)
def test_an_encoder_may_run_its_stack_in_another_thread_as_data_parallel_does():
    class Threaded(Encoder):
        def forward(self, x):
            run = torch.set_grad_enabled(torch.is_grad_enabled())(super().forward)
            return ThreadPoolExecutor(1).submit(run, x).result(20)

    x = torch.randn(4, 3, 8)
    assert_modes_agree(Threaded(0.2), lambda m: GradCache(m, 2, contrastive)(x, x))


@pytest.mark.parametrize("chunk_size", [2, 5])
def test_an_auxiliary_loss_counts_as_on_the_whole_batch(chunk_size):
    def penalised(x):
        add_auxiliary_loss(x.square().mean())
        return x

    def whole(encoder):
        with auxiliary_losses() as extra:
            loss = contrastive(encoder(q), encoder(p))
        (loss + sum(extra)).backward()
        return (loss + sum(extra)).detach()

    encoder, (q, p) = nn.Sequential(nn.Linear(8, 8), Lambda(penalised)), torch.randn(2, 7, 8)
    got = run_in_mode(encoder, "store", lambda e: GradCache(e, chunk_size, contrastive)(q, p))
    torch.testing.assert_close(got[:2], run_in_mode(encoder, "store", whole)[:2])


def test_mistakes_are_explained():
    x, lstm = torch.randn(6, 3, 8), nn.LSTM(8, 8, batch_first=True)
    with pytest.raises(ValueError, match="1 entries for 2 inputs"):
        GradCache([Encoder()], 2, contrastive)(x, x)
    with pytest.raises(ValueError, match=r"\[2, 6\] rows"):
        GradCache(Encoder(), 2, contrastive)(x, (x, torch.ones(2, 3)))
    with pytest.raises(TypeError, match="`represent`"):
        GradCache(lstm, 2, contrastive)(x, x)
    assert GradCache(lstm, 2, contrastive, represent=lambda out: out[0][:, -1])(x, x) > 0


def _on_each_rank():
    rank, results = dist.get_rank(), {}
    for tied in True, False:
        for option in "default", "find_unused_parameters", "static_graph":
            torch.manual_seed(0)
            model, (q, p) = towers(tied), torch.randn(2, 12, 3, 8)
            oracle, reductions = copy.deepcopy(model), []
            options = {} if option == "default" else {option: True}
            wrapped = {e: DistributedDataParallel(e, **options) for e in dict.fromkeys(model)}

            def counting(state, bucket):
                state.append(1)
                return allreduce_hook(None, bucket)

            for ddp in wrapped.values():
                ddp.register_comm_hook(reductions, counting)
            cache = GradCache([wrapped[encoder] for encoder in model], 2, contrastive, gather=True)
            mine = slice(0, 5) if rank == 0 else slice(5, 12)  # 3 chunks against 4
            for _ in range(3):
                model.zero_grad()
                reductions.clear()
                cache(q[mine], p[mine])
            contrastive(oracle[0](q), oracle[1](p)).backward()
            results[tied, option] = relative_error(grads(model), grads(oracle)), len(reductions)

    x = torch.full((rank + 1, 2), rank + 1.0, requires_grad=True)
    (gather_ranks(x).sum() * (rank + 1)).backward()
    return results, gather_ranks(x.detach()).tolist(), x.grad.tolist()


@pytest.mark.slow
def test_two_ranks_with_gathered_negatives_match_one_process_and_reduce_once():
    results, gathered, grad = launch(_on_each_rank, 2)
    assert len(results) == 6
    for (tied, _), (error, reductions) in results.items():
        assert error < 1e-5
        assert reductions == (1 if tied else 2)
    assert (gathered, grad) == ([[1, 1], [2, 2], [2, 2]], [[3, 3]])
