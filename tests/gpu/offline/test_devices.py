"""What must hold on a GPU, or on some of them, and needs no values to show."""

import threading

import pytest
import torch
import triton
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import revformer
from revformer.hf.pretrained import PretrainedLM
from revformer.kernels.delta import library
from revformer.kernels.delta.spec import Rule
from revformer.models.config import ModelConfig
from revformer.models.head import cross_entropy, tiled_losses
from revformer.training.distributed.world import World
from tests.gpu.offline.fake_gpu import fake_gpu
from tests.gpu.offline.test_budgets import Tokens, model_of, second_step, stepper_for
from tests.hf.tiny import save_base
from tests.support import Lambda, make_stack


@pytest.mark.parametrize(("capability", "precision"), [(75, "fp16"), (86, "bf16")])
def test_the_default_precision_is_the_fast_one_and_muon_follows_it(capability, precision):
    build = model_of("model=reformer", depth=2)
    with fake_gpu(capability) as gpu:
        assert World(0, 1, torch.device("cuda", 0)).resolve_precision("auto") == precision
        passes, muon = second_step(gpu, stepper_for(build(), Tokens(), "muon"))
    products = {x.dtype for x in (*passes, *muon) if x.name in ("aten.mm", "aten.baddbmm")}
    assert products == {torch.float16 if precision == "fp16" else torch.bfloat16}


@pytest.mark.parametrize(
    ("capability", "version", "is_taken"),
    [
        (90, "3.7.1", True),
        (90, "3.10.0", True),
        (90, "3.7.0", False),
        (100, "3.7.0", False),
        (80, "3.6.0", True),
        (75, "3.7.1", False),
    ],
)
def test_fla_is_taken_only_where_it_is_right(capability, version, is_taken, monkeypatch, caplog):
    monkeypatch.setattr(triton, "__version__", version)
    with fake_gpu(capability):
        assert library.takes(_rule()) == is_taken
    assert ("Triton 3.7.1" in caplog.text) == (version == "3.7.0")


def test_fla_is_not_taken_where_triton_cannot_launch(monkeypatch):
    monkeypatch.setattr("revformer.kernels.dispatch._triton_launches", lambda device: False)
    with fake_gpu():
        assert not library.takes(_rule())


def _rule():
    x = torch.empty(1, 2, 256, 64, dtype=torch.float16, device="cuda:0")
    return Rule(x, x, x, x[..., 0].float(), x[..., 0].float(), None)


def test_a_sublayer_may_take_gradients_through_a_reversible_model():
    """Its backward pass would wait for the device's thread, and that for the sublayer's lock."""
    done = []

    def work():
        with fake_gpu(), torch.device("cuda", 0):
            x = torch.randn(2, 5, 8, requires_grad=True)
            earlier = make_stack(1)(x).sum()
            looking = Lambda(lambda y: y + torch.autograd.grad(earlier, x, retain_graph=True)[0])
            revformer.ReversibleBlock(looking, nn.Linear(8, 8))(x, x)[1].sum().backward()
            done.append(x.grad.shape)

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(60)
    assert done == [(2, 5, 8)]


def llama(folder, depth):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 8,
        "head_dim": 64,
    }
    base = save_base(
        folder, **sizes, num_key_value_heads=2, num_hidden_layers=depth, vocab_size=16_384
    )
    model = PretrainedLM(ModelConfig(pretrained=str(base), lora_rank=8))
    revformer.rewind(model.base, snapshots=depth)
    return model


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_step_of_a_rewound_llama_waits_once(is_packed, tmp_path):
    counts = []
    for depth in 1, 2:
        model = llama(tmp_path / str(depth), depth)
        with fake_gpu() as gpu:
            launches, _ = second_step(gpu, stepper_for(model, Tokens(is_packed)))
        assert gpu.waits == ["tolist"]
        counts.append(len(launches))
    assert counts[1] - counts[0] <= 400


@pytest.mark.parametrize(
    ("capability", "dtype", "key_heads"),
    [(75, torch.float16, 8), (90, torch.float32, 8), (90, torch.bfloat16, 2)],
)
def test_keys_are_repeated_where_no_fused_kernel_shares_them(
    capability, dtype, key_heads, tmp_path
):
    model, seen = llama(tmp_path, 1), []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                seen.append((args[1].shape[1], kwargs.get("enable_gqa", False)))
                assert kwargs["attn_mask"] is None  # though transformers takes this for a capture
            return func(*args, **kwargs or {})

    with fake_gpu(capability), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        x = torch.zeros(1, 64, dtype=torch.long, device="cuda:0")
        model.to(x.device)
        with Noting():
            model(x, targets=x)
    assert seen == [(key_heads, key_heads < 8)]


def test_a_budget_of_memory_is_taken_from_the_ranks_own_gpu(tmp_path, monkeypatch):
    asked, model = [], llama(tmp_path, 1)
    monkeypatch.setattr("revformer.rewinding.default_budget", lambda x: asked.append(x) or 2**30)
    with fake_gpu():
        revformer.rewind(model.to("cuda:0").base, memory_budget="auto")
    assert asked == [torch.device("cuda", 0)]


def test_a_trained_head_in_tiles_moves_about_as_much_as_whole_logits():
    def cost(is_tiled):
        with fake_gpu() as gpu, torch.device("cuda", 0):
            head, x = torch.nn.Linear(1024, 151_936, bias=False), torch.randn(8192, 1024)
            targets = torch.zeros(len(x), dtype=torch.long)
            gpu.clear()
            with torch.autocast("cuda", torch.bfloat16):
                loss = (
                    tiled_losses(head, x.requires_grad_(), targets, True, may_sync=False)
                    if is_tiled
                    else cross_entropy(head(x.requires_grad_()), targets, "sum")
                )
            loss.backward()
        return gpu.moved, len(gpu.launches)

    (tiled, launches), (whole, _) = cost(True), cost(False)
    assert tiled <= whole
    assert launches <= 300


def test_fla_gets_no_more_sequences_at_once_than_its_grids_take(monkeypatch):
    def kernel(q, k, v, *gates, initial_state, **options):
        sizes.append(len(q) * q.shape[2])
        return v + 1, initial_state + 1

    sizes, x, state = [], torch.randn(9000, 16, 1, 1), torch.randn(9000, 16, 1, 1)
    monkeypatch.setattr("fla.ops.gated_delta_rule.chunk_gated_delta_rule", kernel)
    got = library.delta_rule(Rule(x, x, x, x[..., 0], x[..., 0], state))
    assert max(sizes) <= 65_535
    torch.testing.assert_close(got, (x + 1, state + 1))


def test_weights_in_16_bits_get_no_loss_scaling_by_default():
    build = model_of("model=lsh", depth=1)
    with fake_gpu(75):
        model = build()
        model.head.bias = nn.Parameter(model.head.bias.half())
        assert not stepper_for(model, Tokens()).scaler.is_enabled()


def test_hooks_that_only_one_run_sees_do_not_change_how_projections_are_joined():
    with fake_gpu(), torch.device("cuda", 0):
        x, f = torch.randn(2, 8, 32, requires_grad=True), revformer.LocalAttention(16, 2)
        with FlopCounterMode(display=False):
            loss = revformer.ReversibleBlock(f, f)(*x.chunk(2, -1))[1].sum()
        loss.backward()
        revformer.Invertible(revformer.AdditiveCoupling(f, f, dim=-1))(x).sum().backward()
        assert all(parameter.grad is not None for parameter in f.parameters())
