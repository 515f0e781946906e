"""`rewind` on transformers models. The oracle is the same model without it."""

import copy
import inspect
from collections import Counter
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer import rewind, undo_rewind
from revformer.hf import rows
from revformer.hf.logits import Logits, defer_logits
from revformer.kernels.head import TILE
from revformer.reversible import chunking
from revformer.reversible.replay.undo import undoing
from tests.hf.tiny import (
    ARCHITECTURES,
    VOCABULARY,
    batch_for,
    build,
    download,
    quantized,
    save_base,
)
from tests.support import assert_equal, grads, relative_error


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1)
    monkeypatch.setitem(TILE, "cpu", 1 << 13)
    monkeypatch.setattr(rows, "_reported", set())


def run(model, batch, **options):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    return output, grads(model), torch.rand(3)


def assert_like_plain(model, batch, counts=(1, 2, None, 99), **options):
    """Returns the outputs of the plain and of the rewound model."""
    plain, expected, after = run(model, batch, **options)
    results = [run(rewind(model, snapshots=count), batch, **options) for count in counts]
    output, gradients, random = results[0]
    assert_equal(random, after)
    torch.testing.assert_close(output.loss, plain.loss, rtol=1e-6, atol=0)
    assert relative_error(gradients, expected) < 1e-5
    for other in results[1:]:
        assert_equal([other[0].loss, other[1]], [output.loss, gradients])
    return plain, output


def with_lora(model, **options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_keeps_its_loss_and_gradients_with_dropout_and_padding(name):
    model, batch = build(name), batch_for(name)
    _, output = assert_like_plain(model, batch)
    assert (output.logits is None) == (name != "vit")
    assert revformer.verify(model, lambda model: model(**batch).loss)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_layers_of_each_architecture_form_a_chain(name):
    model = rewind(build(name), snapshots=1)
    first = next(m for m in model.modules() if isinstance(m, tf.GradientCheckpointingLayer))
    runs = []
    for part in first.modules():
        part.register_forward_pre_hook(lambda part, _: runs.append(part))
    run(model, batch_for(name))
    assert max(Counter(runs).values()) >= 3


def note_pieces(mlp):
    """Returns a list that gets the rows of each call. A hook would keep the MLP whole."""

    class Noting(nn.SiLU):
        def forward(self, x):
            sizes.append(x.shape[:-1].numel())
            return super().forward(x)

    mlp.act_fn, sizes = Noting(), []
    return sizes


@pytest.mark.parametrize(("name", "runs_of_a_piece"), [("llama", 2), ("gemma2", 3)])
def test_an_mlp_runs_in_pieces_and_no_third_time_if_it_comes_last(name, runs_of_a_piece):
    model = build(name)
    sizes = note_pieces(model.model.layers[2].mlp)
    run(rewind(model, snapshots=99), batch_for(name))
    sizes.clear()
    run(model, batch_for(name))
    assert sizes == [3 * 24 // 6] * 6 * runs_of_a_piece


@pytest.mark.parametrize(("is_narrow", "piece"), [(False, 512), (True, 1024)])
def test_a_wide_mlp_keeps_enough_rows_in_a_piece(is_narrow, piece, monkeypatch):
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1 << 20)
    model = build("llama", intermediate_size=2048, num_hidden_layers=1)
    sizes = note_pieces(model.model.layers[0].mlp)
    with torch.autocast("cpu", enabled=is_narrow):
        rewind(model, snapshots=1)(torch.zeros(64, 32, dtype=torch.long))
    assert sizes[-2048 // piece :] == [piece] * (2048 // piece)


@pytest.mark.slow
def test_memory_is_far_below_checkpointing_and_does_not_grow_with_depth():
    def peak(depth, prepare):
        model = with_lora(
            build("llama", num_hidden_layers=depth, vocab_size=2000, attention_dropout=0.0)
        )
        prepare(model)
        tokens = batch_for("llama", 1024)["input_ids"]
        model(input_ids=tokens, labels=tokens).loss.backward()
        return peak_tensor_bytes(lambda: model(input_ids=tokens, labels=tokens).loss.backward())

    shallow, deep = (peak(depth, lambda model: rewind(model, snapshots=3)) for depth in (5, 12))
    assert deep < 1.1 * shallow
    assert deep < peak(5, lambda model: model.activation_checkpointing_enable()) / 10


def test_hidden_states_routers_losses_and_the_count_of_items_keep_working():
    options = {"output_hidden_states": True, "num_items_in_batch": torch.tensor(500)}
    plain, output = assert_like_plain(build("mixtral"), batch_for("mixtral"), [2], **options)
    for name in "hidden_states", "router_logits", "aux_loss":
        assert_equal(output[name], plain[name])
    assert output.loss < 1


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("is_rewound_first", [False, True])
def test_lora_may_be_added_before_or_after(is_rewound_first, dropout):
    def prepare(model):
        torch.manual_seed(2)
        return with_lora(model, lora_dropout=dropout)

    batch = batch_for("llama")
    _, expected, _ = run(prepare(build("llama")), batch)
    model = prepare(rewind(build("llama"))) if is_rewound_first else rewind(prepare(build("llama")))
    output, gradients, _ = run(model, batch)
    assert output.logits is None
    assert relative_error(gradients, expected) < 1e-5


@pytest.mark.parametrize("is_frozen", [False, True])
def test_checkpointing_autocast_and_retained_graphs_may_come_on_top(is_frozen):
    model, batch = rewind(build("gemma2"), snapshots=2), batch_for("gemma2")
    model.lm_head.requires_grad_(not is_frozen)

    def loss(model):
        with torch.autocast("cpu"):
            return model(**batch).loss

    assert revformer.verify(model, loss)
    _, expected, _ = run(model, batch)
    torch.manual_seed(1)
    kept = model(**batch).loss
    for _ in range(2):
        model.zero_grad()
        kept.backward(retain_graph=True)
        assert_equal(grads(model), expected)
    torch.manual_seed(1)
    model.zero_grad()
    checkpoint(lambda: model(**batch).loss, use_reentrant=False).backward()
    assert_equal(grads(model), expected)
    model.activation_checkpointing_enable()
    assert relative_error(run(model, batch)[1], expected) < 1e-6


def test_evaluation_generation_saving_and_the_signature_stay_as_they_were(tmp_path):
    model, batch = build("llama"), batch_for("llama")
    plain = copy.deepcopy(model).eval()
    rewind(model).eval()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert_equal(model(**batch).logits, plain(**batch).logits)
    assert model(batch["input_ids"]).cache.get_seq_length() == 24
    assert model(**batch).cache is None  # with labels and gradients, it is being trained
    with torch.no_grad():
        assert model(**batch).cache.get_seq_length() == 24
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 5, "do_sample": False}
    assert_equal(model.generate(**prompt), plain.generate(**prompt))
    model.save_pretrained(tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(loaded.state_dict(), plain.state_dict())
    assert run(undo_rewind(model).train(), batch)[0].logits is not None


@pytest.mark.slow
def test_a_compiled_model_may_be_called_without_labels():
    model, tokens = build("llama", num_hidden_layers=1).eval(), batch_for("llama")["input_ids"]
    expected = model(tokens).logits
    assert_equal(torch.compile(rewind(model), backend="eager")(tokens).logits, expected)


def test_logits_in_a_plain_dict_are_tensors_too():
    class Own(tf.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return dict(super().forward(input_ids, labels=labels))

    model, tokens = rewind(Own(build("llama").config)).eval(), batch_for("llama")["input_ids"]
    with torch.no_grad():
        assert isinstance(model(tokens, tokens)["logits"], torch.Tensor)


def test_without_labels_the_logits_are_returned_and_tuples_work():
    model, batch = rewind(build("llama")), batch_for("llama")
    assert model(batch["input_ids"]).logits.shape == (3, 24, VOCABULARY)
    loss, logits = model(**batch, return_dict=False)
    assert loss.requires_grad
    assert logits is None


def test_a_prefix_in_the_cache_is_stored_and_right():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(build("llama"), config).train()
    assert_like_plain(model, batch_for("llama"), [2])


class Mixing(nn.SiLU):
    def forward(self, x):
        return super().forward(x).cumsum(-2)


def first_position_only(module, args, output):
    return torch.cat([2 * output[:, :1], output[:, 1:]], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", Mixing()), "mixes positions"),
        (
            lambda m: m.model.layers[1].mlp.up_proj.register_forward_hook(first_position_only),
            "hooks",
        ),
        (lambda m: m.lm_head.register_forward_hook(first_position_only), "Linear stays whole"),
    ],
)
def test_what_is_not_position_wise_stays_whole_and_says_so(change, message, caplog):
    change(model := build("llama"))
    assert_like_plain(model, batch_for("llama"), [2])
    assert message in caplog.text


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("llama", "5 x LlamaDecoderLayer from 2 snapshots; in chunks: LlamaMLP, the loss."),
        ("gpt2", "in chunks: the loss; left whole: GPT2MLP (its dropout would draw other masks)."),
        ("mixtral", "left whole: MixtralSparseMoeBlock (it routes tokens)."),
    ],
)
def test_one_line_says_what_was_done(name, line, caplog):
    run(rewind(build(name)), batch_for(name))
    (said,) = [r.message for r in caplog.records if r.name.startswith("revformer")]
    assert f"{line[:-1]}; in training, no cache" in said


@undoing
def deferred(head, hidden):
    defer_logits(head, None)
    return head(hidden)


def overwritten(logits):
    logits[..., 3] = -1.0
    return logits


@pytest.mark.parametrize(
    ("change", "stays_deferred"),
    [
        (lambda x: torch.tanh(x / 3) * 3, True),
        (lambda x: (0.5 * x.float() + torch.arange(50.0)[None])[..., :-1, :].contiguous(), True),
        (lambda x: x[:, 1:].to(torch.float64), True),
        (lambda x: x[..., :40], False),
        (lambda x: x - x.mean(1, keepdim=True), False),
        (lambda x: x * torch.arange(6.0)[:, None], False),
        (lambda x: torch.cat([x, x]), False),
        (lambda x: x.transpose(0, 1), False),
        (overwritten, False),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum", "label_smoothing": 0.1, "ignore_index": 2}]
)
@pytest.mark.parametrize("is_trained", [False, True])
def test_whatever_is_done_to_deferred_logits_the_loss_is_the_same(
    change, stays_deferred, options, is_trained
):
    head = nn.Linear(4, 50).requires_grad_(is_trained)
    hidden = torch.randn(2, 6, 4, requires_grad=True)
    given = [hidden, *head.parameters()] if is_trained else [hidden]

    def loss_of(logits):
        logits = logits.reshape(-1, logits.size(-1))
        loss = F.cross_entropy(logits, torch.arange(logits.shape[0]) % 7, **options)
        first = torch.autograd.grad(3 * loss, given, retain_graph=True)
        slope, *_ = torch.autograd.grad(loss, given, create_graph=True)
        return loss, first, torch.autograd.grad(slope.square().sum(), given)

    logits = change(deferred(head, hidden))
    assert (isinstance(logits, Logits) and not logits._family.is_whole) == stays_deferred
    torch.testing.assert_close(loss_of(logits), loss_of(change(head(hidden))))


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "bert"])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.slow
def test_rewinding_adds_no_product_to_the_head(name, is_trained):
    def flops(vocab_size):
        model = build(name, vocab_size=vocab_size, tie_word_embeddings=False)
        model.get_output_embeddings().requires_grad_(is_trained)
        run(rewind(model), batch)
        with FlopCounterMode(display=False) as counter:
            run(model, batch)
        return counter.get_total_flops()

    batch = batch_for(name)
    scored = (batch["labels"][:, name != "bert" :] != -100).sum()
    assert flops(400) - flops(300) == 2 * 16 * 100 * (2 + is_trained) * scored


def test_evaluation_makes_no_logits_until_they_are_used():
    model = build("gemma2", vocab_size=20_000, num_hidden_layers=1, attention_dropout=0.0).eval()
    batch, size = batch_for("gemma2"), 3 * 24 * 20_000 * 4
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(TILE, "cpu", 1 << 16)
        plain = model(**batch)
        rewind(model)
        assert peak_tensor_bytes(lambda: model(**batch).logits.float().shape) < size / 4
        output = model(**batch)
    torch.testing.assert_close(output.loss, plain.loss)
    assert_equal(copy.deepcopy(output.logits), plain.logits)
    assert_equal(torch.from_numpy(output.logits.float().numpy()), plain.logits)
    output.logits[0] = 0
    assert not output.logits[0].any()


def test_the_logits_of_an_evaluation_never_follow_later_weights():
    model, batch = rewind(build("llama")), batch_for("llama")
    evaluated = torch.no_grad()(lambda: model.eval()(**batch).logits)
    expected, kept = evaluated().clone(), evaluated()
    run(model.train(), batch)
    torch.optim.SGD(model.parameters(), 1).step()
    assert_equal(kept.clone(), expected)
    kept = evaluated()
    model.lm_head.weight.data.mul_(2)
    with pytest.raises(revformer.ReplayError, match=r"logits\.clone"):
        kept.sum()


@pytest.mark.parametrize("options", [{"use_reentrant": False}, {"use_reentrant": True}])
def test_checkpointing_that_is_switched_on_adds_no_run(options):
    def runs_and_gradients():
        calls.clear()
        return run(model, batch_for("llama"))[1], len(calls)

    model, calls = rewind(build("llama"), snapshots=2), []
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    expected, count = runs_and_gradients()
    model.activation_checkpointing_enable(options)
    gradients, count_now = runs_and_gradients()
    assert_equal(gradients, expected)
    assert count_now == count
    undo_rewind(model)
    assert runs_and_gradients()[1] == 2 * 5


def test_a_gradient_cache_takes_a_rewound_encoder():
    def gradients(encoder):
        torch.manual_seed(1)
        encoder.zero_grad()
        tokens = batch_for("bert")["input_ids"]
        revformer.GradCache(
            encoder,
            2,
            lambda a, b: F.cross_entropy(a @ b.T, torch.arange(len(a))),
            represent=lambda output: output.last_hidden_state[:, 0],
        )(tokens, tokens.flip(1))
        return grads(encoder)

    encoder = build("bert").bert
    expected = gradients(encoder)
    assert_equal(gradients(rewind(encoder, snapshots=2)), expected)


def with_exact_loss(model):
    """Over a real vocabulary, PyTorch's fp32 cross-entropy puts the gradients 1e-4 off or more."""

    def forward(labels, **inputs):
        hidden = twin.base_model(**inputs).last_hidden_state[:, :-1]
        logits = F.linear(hidden.double(), twin.lm_head.weight.double())
        return SimpleNamespace(loss=F.cross_entropy(logits.mT, labels[:, 1:]).float())

    (twin := copy.copy(model)).forward = forward
    return twin


@pytest.mark.slow
def test_a_real_model_keeps_its_loss_and_gradients(monkeypatch):
    monkeypatch.undo()  # pieces as large as users get: BLAS rounds those of a few rows otherwise
    download(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [
        "A river runs down to the sea, and the rain fills it again. " * 13,
        "Two and two are four.",
    ]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    exact, plain = run(with_exact_loss(model), batch), run(model, batch)
    (output, gradients, random), other = (run(rewind(model, snapshots=n), batch) for n in (3, None))
    assert_equal([other[0].loss, other[1], random], [output.loss, gradients, plain[2]])
    torch.testing.assert_close(output.loss, exact[0].loss, rtol=1e-6, atol=0)
    assert relative_error(gradients, exact[1]) < min(5e-5, relative_error(plain[1], exact[1]))
    assert output.loss < 4
    assert output.logits is None


def _in_place(logits):
    logits.div_(0.1)
    return logits


def _through_a_view(logits):
    logits.float()[:, :, :].clamp_(max=0)
    return logits


def _after_a_copy(logits):
    doubled = logits * 2
    logits.tanh_()
    return doubled


@pytest.mark.parametrize("change", [_in_place, _through_a_view, _after_a_copy])
def test_a_change_in_place_reaches_the_deferred_logits_that_it_would_have(change):
    head, hidden, targets = nn.Linear(4, 99), torch.randn(2, 9, 4), torch.randint(99, (18,))
    expected = F.cross_entropy(change(head(hidden)).view(-1, 99), targets)
    logits = deferred(head, hidden)
    assert isinstance(logits, Logits)
    assert_equal(F.cross_entropy(change(logits).view(-1, 99), targets), expected)


def test_an_mlp_that_mixes_positions_behind_a_gate_of_zero_stays_whole():
    class GatedMlp(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.gate = inner, nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.inner(x) + self.gate * x.cumsum(1)

    model = build("llama")
    model.model.layers[1].mlp = GatedMlp(model.model.layers[1].mlp)
    assert_like_plain(model, batch_for("llama"), [2])
    assert model.model.layers[1].mlp.gate == 0


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_a_quantized_model_gets_the_plain_gradients_also_after_an_evaluation(
    method, tmp_path, monkeypatch
):
    monkeypatch.setitem(chunking.USUAL_CHUNK, "cpu", 1)
    base, batch, found = (
        save_base(tmp_path, hidden_size=64, intermediate_size=128),
        batch_for("llama"),
        [],
    )
    for is_rewound in False, True:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(quantized(base, method), config)
        for module in model.modules():  # as on a processor on which evaluation repacks weights
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = is_rewound
        if is_rewound:
            run(rewind(model).train(), batch)
            with torch.no_grad():
                model.eval()(**batch)
        found.append(run(model.train(), batch)[1])
    assert relative_error(*found) < 1e-5
