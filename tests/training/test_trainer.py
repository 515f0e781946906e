"""The trainer from Python, on a task of a user's own, against loops written by hand."""

import copy

import pytest
import torch
from torch import nn

import revformer
from revformer import OptimConfig
from revformer.errors import CheckpointError, ConfigError, DivergedError
from revformer.training.checkpoints.format import list_checkpoints
from revformer.training.distributed.launch import RankError
from revformer.training.optim.muon import Muon
from tests.support import assert_equal, write_tokenizer
from tests.tiny_runs import column, train, weights
from tests.training.regression import Regression, fit, make_model


def by_hand(model, task=None):
    task, losses, norms = task or Regression(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), weight_decay=0)
    for step in range(4):
        total, count = task.loss(model, task.train_batch(range(6 * step, 6 * step + 6)))
        (total / count).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append((total / count).item())
    total, count = task.loss(model, task.val_batch(range(7)))
    return losses, norms, (total / count).item()


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 1},
        {"micro_batch_size": 4},
        {"micro_batch_size": 99},
        {"nproc": 2},
        {"nproc": 2, "strategy": "fsdp"},
    ],
    ids=str,
)
def test_any_cutting_of_the_batch_follows_one_whole_batch_by_hand(options, tmp_path):
    model = make_model()
    losses, norms, val_loss = by_hand(oracle := copy.deepcopy(model))
    assert fit(model, tmp_path, **options)["loss"] == pytest.approx(val_loss, rel=1e-4)
    assert column(tmp_path) == pytest.approx(losses, rel=1e-4)
    assert column(tmp_path, "train/grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=1e-4, rtol=0)
    assert_equal(revformer.load(tmp_path, model=make_model()).state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="model=model"):
        revformer.load(tmp_path)


def test_fp16_clips_unscaled_gradients_and_reports_skipped_steps(tmp_path, capsys):
    model = make_model()
    _, norms, _ = by_hand(copy.deepcopy(model))
    fit(model, tmp_path, Regression(gain=16), precision="fp16", steps=12, log_every=100)
    assert column(tmp_path, "train/skipped")[0] == 1
    assert column(tmp_path, "train/skipped")[-1] == 0
    assert column(tmp_path, "train/loss_scale")[:2] == [65536, 32768]
    assert "step 1: skipped" in capsys.readouterr().out
    torch.manual_seed(0)
    fit(make_model(), tmp_path / "same", Regression(gain=1e-2), precision="fp16")
    assert column(tmp_path / "same", "train/grad_norm")[0] == pytest.approx(
        norms[0] / 100, rel=0.01
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_nan_run_stops_and_keeps_its_last_good_checkpoint(precision, tmp_path):
    with pytest.raises(DivergedError, match="at step 3"):
        fit(make_model(), tmp_path, Regression(spoilt_from=12), save_every=1, precision=precision)
    assert list_checkpoints(tmp_path)[-1].name == "step-00000002"
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_compiled_weights_load_into_a_plain_model(tmp_path):
    model = make_model()
    fit(torch.compile(model, backend="eager"), tmp_path)
    assert_equal(revformer.load(tmp_path, model=make_model()).state_dict(), model.state_dict())


def test_unused_parameters_are_named_before_ddp_trips_over_them(tmp_path):
    model = make_model()
    model[0].spare = nn.Linear(1, 1)
    with pytest.raises(ConfigError, match=r"blocks\.0\.spare\.weight.*find_unused_parameters=true"):
        fit(model, tmp_path, nproc=2)


class Failing(Regression):
    def loss(self, model, batch):
        if torch.distributed.get_rank() == 1:
            raise ZeroDivisionError("on rank one alone")
        return super().loss(model, batch)


def test_the_error_of_the_rank_that_failed_is_the_one_shown(tmp_path):
    with pytest.raises(RankError, match=r"(?s)Rank 1 failed.*on rank one alone"):
        fit(make_model(), tmp_path, Failing(), nproc=2)


@pytest.mark.parametrize(
    ("shape", "middle"), [("linear", 0.775), ("cosine", 0.868198), ("constant", 1)]
)
def test_the_learning_rate_warms_up_decays_and_stays(shape, middle):
    config = OptimConfig(
        lr=1, warmup_steps=10, decay_steps=110, decay_shape=shape, final_lr_ratio=0.1
    )
    end = 1 if shape == "constant" else 0.1
    rates = [config.share_of_peak(step, 1000) for step in (0, 9, 35, 110, 999)]
    assert rates == pytest.approx([0.1, 1, middle, end, end])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_precision_follows_the_loop_by_hand(precision, device, tmp_path):
    model = make_model()
    task = Regression(gain=2**-6)  # small enough for fp16 to skip no step
    losses, norms, val_loss = by_hand(copy.deepcopy(model), task)
    metrics = fit(model, tmp_path, task, device=device, precision=precision, deterministic=True)
    tolerance = 1e-4 if precision == "fp32" else 0.02
    assert [*column(tmp_path), metrics["loss"]] == pytest.approx([*losses, val_loss], rel=tolerance)
    assert column(tmp_path, "train/grad_norm") == pytest.approx(norms, rel=tolerance)


@pytest.mark.slow
def test_compiled_sublayers_follow_the_eager_run_in_pieces_of_any_size(tmp_path):
    same = "model.dropout=0 model.attn_dropout=0 model=performer model.ff_chunks=3 model.depth=4"
    same = [*same.split(), "trainer.batch_size=5", "trainer.eval_every=2"]
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        compiled = train(tmp_path / "compiled", *same, "trainer.compile=true")
    assert 3 <= counters["stats"]["unique_graphs"] <= 8
    assert not counters["graph_break"]
    assert column(compiled) == pytest.approx(column(train(tmp_path / "eager", *same)), rel=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.02), (torch.bfloat16, 1e-6)])
def test_muon_takes_the_steps_of_torchs_own_to_bf16_rounding(dtype, error):
    start = [*torch.randn(3, 8, 24), *torch.randn(2, 24, 8)]  # those of a shape are stacked
    ours, theirs = ([nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimizers = (
        Muon(ours, 0.1, 0.1, dtype),
        torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a) * 10 ** torch.randn(())
        for optimizer in optimizers:
            optimizer.step()
    for a, b, before in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < error * (b - before).norm()


def test_a_failing_sample_does_not_cost_the_checkpoint(tmp_path, capsys):
    task = Regression()
    task.sample = lambda model: 1 / 0
    fit(make_model(), tmp_path, task)
    assert list_checkpoints(tmp_path)
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_a_failing_validation_does_not_either_and_is_made_up_for(tmp_path):
    task, model = Regression(), make_model()
    task.measure = lambda model, batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(copy.deepcopy(model), tmp_path / "run", task)
    assert fit(make_model(), tmp_path / "run") == fit(model, tmp_path / "whole")


def test_loading_into_a_given_model_attaches_the_tokenizer(tmp_path):
    run = train(tmp_path / "run", f"data.tokenizer={write_tokenizer(tmp_path)}")
    saved = revformer.load(run)
    model = revformer.load(run, model=revformer.ReformerLM(**vars(saved.config)))
    assert (
        model.tokenizer.encode("the stream")
        == saved.tokenizer.encode("the stream")
        != [*b"the stream"]
    )


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return copy.copy(self.extra)

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_is_saved_if_a_tensor_and_otherwise_refused_before_training(tmp_path):
    model = WithExtraState(8, 8)
    model.extra = torch.arange(3)
    fit(model, tmp_path / "run")
    model.extra = torch.zeros(3)
    assert revformer.load(tmp_path / "run", model=model).extra.tolist() == [0, 1, 2]
    model.extra = {"a": 1}
    with pytest.raises(revformer.RevformerError, match="_extra_state is a dict"):
        fit(model, tmp_path / "other")
    assert not (tmp_path / "other").exists()
