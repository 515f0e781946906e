"""Weights that stay on disk. The oracle is the same model, loaded into memory by transformers."""

import io
import os
import shutil
import signal
import subprocess
import sys
import time
from copy import deepcopy
from functools import partial
from pathlib import Path

import peft
import psutil
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.nn.parallel import DistributedDataParallel

import revformer
from revformer.errors import UnsupportedError
from revformer.streaming import read_ahead, tensor
from revformer.streaming.files import Stored, WeightsFile
from revformer.streaming.tensor import StreamedTensor, streamed_bytes
from revformer.training.distributed.launch import launch
from tests.hf.tiny import ARCHITECTURES, CAUSAL, batch_for, build

# Wide enough for its matrices to stay on disk.
WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": 300}
T5 = {"d_model": 256, "d_kv": 128, "d_ff": 384, "num_layers": 2, "vocab_size": 300}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", folder := tmp_path / "assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    return folder


def saved(folder, name="llama", dtype=torch.float32, **changes):
    sizes = T5 if name == "t5" else WIDE
    build(name, **sizes | changes).to(dtype).save_pretrained(folder / "base")
    return folder / "base"


def adapted(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def step(model, name="llama", length=24, device="cpu"):
    torch.manual_seed(0)
    model.zero_grad()
    batch = {key: x.to(device) for key, x in batch_for(name, length).items()}
    (loss := model(**batch).loss).backward()
    grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    assert grads
    return grads | {"loss": loss.detach()}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def pair(base, auto=CAUSAL, **options):
    streamed = revformer.stream(base, **options)
    assert streamed_bytes(streamed)
    return streamed, auto.from_pretrained(base, **options)


def bnb(kind):
    bits = {"load_in_8bit": kind == "int8", "load_in_4bit": kind == "nf4"}
    return {"quantization_config": tf.BitsAndBytesConfig(**bits, bnb_4bit_quant_type="nf4")}


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "mixtral", "gpt2"])
@pytest.mark.parametrize(
    "prepare", [lambda model: model, revformer.speed_up], ids=["plain", "fast"]
)
def test_losses_and_gradients_are_those_of_the_model_in_memory(name, prepare, tmp_path):
    models = pair(saved(tmp_path, name), ARCHITECTURES[name][0])
    assert_same(*(step(prepare(adapted(model)), name) for model in models))


@pytest.mark.parametrize(
    ("stored", "dtype", "is_mixed"),
    [
        (torch.bfloat16, torch.float32, False),
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.bfloat16, False),
        (torch.float16, torch.float32, True),
    ],
)
def test_another_dtype_needs_no_copy(stored, dtype, is_mixed, tmp_path, cache):
    models = pair(saved(tmp_path, dtype=stored), dtype=dtype)
    with torch.autocast("cpu", enabled=is_mixed):
        assert_same(*(step(revformer.rewind(adapted(model)), length=6) for model in models))
    assert not cache.exists()


def test_a_cast_of_a_rounded_weight_stays_rounded(tmp_path):
    streamed, plain = (m.float() for m in pair(saved(tmp_path), dtype=torch.bfloat16))
    assert_same(streamed.state_dict(), plain.state_dict())


@pytest.mark.parametrize("padding", range(0, 16, 4))
def test_a_single_token_gets_the_same_bits_wherever_the_file_has_its_weights(padding, tmp_path):
    file = (base := saved(tmp_path)) / "model.safetensors"
    tensors = load_file(file, backend="pread") | {"a": torch.zeros(padding // 4)}
    save_file(tensors, file, {"format": "pt"})
    streamed, plain = pair(base)
    for parameter in plain.parameters():
        parameter.data = parameter.data.clone()  # transformers may leave it mapped, too
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same(*(model(torch.tensor([[5]])).logits for model in (streamed, plain)))


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("is_saved_so", [False, True])
def test_a_quantized_base_is_converted_once(kind, is_saved_so, tmp_path, cache):
    base, options = saved(tmp_path), bnb(kind)
    if is_saved_so:
        CAUSAL.from_pretrained(base, **options).save_pretrained(base := tmp_path / kind)
        options = {}
    streamed, plain = pair(base, **options)
    files = {file: file.stat().st_mtime_ns for file in cache.rglob("*.safetensors")}
    expected = step(revformer.rewind(adapted(plain, use_dora=kind == "nf4")))
    for model in streamed, revformer.stream(base, **options):
        assert_same(step(revformer.rewind(adapted(model, use_dora=kind == "nf4"))), expected)
    assert len(files) == 3 * 7
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*.safetensors")} == files


def test_a_damaged_or_stale_copy_is_made_again(tmp_path, cache):
    pair(base := saved(tmp_path, "mixtral"))
    os.truncate(next(cache.rglob("*.safetensors")), 1000)
    assert_same(*(model.state_dict() for model in pair(base)))
    saved(tmp_path, "mixtral", initializer_range=0.5)
    assert_same(*(model.state_dict() for model in pair(base)))


def test_too_little_space_is_found_in_the_first_layer(tmp_path, cache, monkeypatch):
    base, usage = saved(tmp_path, "mixtral"), shutil.disk_usage(tmp_path)
    one_layer = 4 * 3 * 256 * 384 * 4
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * one_layer))
    with pytest.raises(revformer.ConfigError, match=r"need at least .* HF_ASSETS_CACHE"):
        revformer.stream(base)
    assert len([*cache.rglob("*.safetensors")]) < 2


@pytest.mark.slow
def test_processes_share_a_conversion_and_survive_the_kill_of_one(tmp_path, cache):
    base = saved(tmp_path, "mixtral", num_hidden_layers=24)
    command = [sys.executable, "-c", "import sys, revformer; revformer.stream(sys.argv[1])", base]
    with subprocess.Popen(command) as killed:
        while killed.poll() is None and not any(cache.glob("*/*/*.partial")):
            time.sleep(0.001)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert [p.wait() for p in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert not any(cache.glob("*/*/*.partial"))
    assert_same(*(model.state_dict() for model in pair(base)))


def test_a_file_of_torch_save_stays_on_disk_too(tmp_path):
    file = (base := saved(tmp_path)) / "model.safetensors"
    tensors = load_file(file, backend="pread")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    torch.save(tensors, base / "pytorch_model.bin")
    file.unlink()
    assert_same(*(step(adapted(model)) for model in pair(base)))


def test_a_large_head_goes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "LARGE_HEAD", 1000)
    monkeypatch.setattr(tensor, "_PART", 4 * 20_000)
    sizes, numbers = [], StreamedTensor._numbers
    streamed, plain = pair(saved(tmp_path, "bert"), tf.AutoModelForMaskedLM)
    head = streamed.get_output_embeddings().weight.stored

    def noting(x, may_map):
        sizes.extend([x.numel()] * (x.stored is head))
        return numbers(x, may_map)

    monkeypatch.setattr(StreamedTensor, "_numbers", noting)
    torch.testing.assert_close(step(adapted(streamed), "bert"), step(adapted(plain), "bert"))
    assert 0 < max(sizes) <= 20_000


@linux_only
def test_no_page_of_the_file_stays_mapped_between_operations(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_ask_for", lambda layer: None)  # which has a thread of its own
    model, seen = adapted(revformer.stream(base := saved(tmp_path))), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: seen.append(Path("/proc/self/maps").read_text()))
    step(model)
    assert not any(str(base) in maps for maps in seen)


def test_each_layer_is_asked_for_before_it_is_used(tmp_path, monkeypatch):
    """The reader runs at once here, so that the order is that of the requests."""
    events, numbers = [], StreamedTensor._numbers
    model = revformer.stream(saved(tmp_path, num_hidden_layers=8))
    layer_of = {
        p.stored: int(name.split(".")[2])
        for name, p in model.named_parameters()
        if "layers" in name and isinstance(p, StreamedTensor)
    }

    def submit(_, ask, layer):
        events.append(("asked", layer_of.get(layer[0])))
        (done := read_ahead.Future()).set_result(ask(layer))
        return done

    def noting(x, may_map):
        events.append(("used", layer_of.get(x.stored)))
        return numbers(x, may_map)

    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", submit)
    monkeypatch.setattr(StreamedTensor, "_numbers", noting)
    step(revformer.rewind(adapted(model), snapshots=8))
    turn = events.index(("used", None))
    for part, layers in (events[:turn], range(1, 8)), (events[turn:], range(5)):
        assert all(part.index(("asked", n)) < part.index(("used", n)) for n in layers)


@linux_only
def test_what_is_asked_for_comes_into_the_file_cache(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(40 << 20))
    stored = Stored(WeightsFile(path), 1000, torch.bfloat16, 15 << 20)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def bytes_from_disk(work):
        before = psutil.Process().io_counters().read_bytes
        work()
        return psutil.Process().io_counters().read_bytes - before

    if not bytes_from_disk(lambda: read_ahead._ask_for([stored])):
        pytest.skip("this file system has no disk")
    assert bytes_from_disk(lambda: stored.mapped(0, stored.count).sum()) < 4 << 20


def cut(file):
    os.truncate(file, 1000)


def overwrite(file):
    """In place, with the same size and time, as `rsync --inplace` leaves it."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-4, os.SEEK_END)
        opened.write(b"abcd")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    shutil.copy2(file, file.with_name("new")).replace(file)


@pytest.mark.parametrize(
    ("harm", "word"),
    [(cut, "cut short"), (overwrite, "changed"), (replace, "changed"), (Path.unlink, "removed")],
)
def test_no_gradient_comes_from_a_file_that_has_changed(harm, word, tmp_path):
    model = revformer.rewind(adapted(revformer.stream(base := saved(tmp_path))))
    loss = model(**batch_for("llama")).loss
    harm(base / "model.safetensors")
    with pytest.raises(revformer.CheckpointError, match=f"model.safetensors has been {word}"):
        loss.backward()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.skipif(not shutil.which("c++"), reason="the guard is compiled")
def test_a_file_that_is_cut_in_the_middle_of_a_product_is_an_error_and_no_crash(tmp_path):
    @torch.library.custom_op("test_streaming::cut_and_sum", mutates_args=())
    def cut_and_sum(weight: torch.Tensor) -> torch.Tensor:
        os.truncate(weight_file, 0)
        return weight.sum()

    weight_file = (base := saved(tmp_path)) / "model.safetensors"
    for padding in 0, 2:  # one of which aligns the weight, so that it is mapped and not copied
        saved(tmp_path)
        tensors = load_file(weight_file, backend="pread") | {"a": torch.zeros(padding)}
        save_file(tensors, weight_file, {"format": "pt"})
        with pytest.raises(revformer.CheckpointError, match="cut short"):
            cut_and_sum(revformer.stream(base).lm_head.weight)


def test_a_file_that_is_cut_short_is_refused_on_loading(tmp_path):
    file = (base := saved(tmp_path)) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(revformer.CheckpointError, match=r"cut short .* download it again"):
        revformer.stream(base)


def test_weights_that_train_or_merge_come_into_memory_and_the_file_stays_as_it_is(tmp_path):
    before = ((base := saved(tmp_path)) / "model.safetensors").read_bytes()
    models = [adapted(model, modules_to_save=["lm_head"]) for model in pair(base)]
    assert_same(*map(step, models))
    for model in models:
        torch.optim.SGD(model.parameters(), 0.1).step()
        with model.disable_adapter():
            model(**batch_for("llama"))
    assert_same(*(model.merge_and_unload().state_dict() for model in models))
    assert (base / "model.safetensors").read_bytes() == before


def test_a_copy_stays_on_disk_and_what_is_saved_is_whole(tmp_path):
    streamed, plain = pair(base := saved(tmp_path))
    twin = deepcopy(streamed)
    assert streamed_bytes(twin) == streamed_bytes(streamed)
    twin.load_state_dict(plain.state_dict())
    torch.save(twin.state_dict(), buffer := io.BytesIO())
    with torch.no_grad(), pytest.raises(UnsupportedError, match="cannot be changed in place"):
        streamed.lm_head.weight[0].mul_(2)
    with pytest.raises((UnsupportedError, RuntimeError)):
        streamed.save_pretrained(tmp_path / "again")
    shutil.rmtree(base)
    assert_same(torch.load(io.BytesIO(buffer.getvalue())), plain.state_dict())


def _steps_under_ddp(base):
    models = [DistributedDataParallel(revformer.rewind(adapted(m))) for m in pair(base)]
    assert_same(*(step(model, length=9 + torch.distributed.get_rank()) for model in models))
    return streamed_bytes(models[0])


@pytest.mark.slow
def test_a_users_own_ddp_leaves_the_weights_on_disk(tmp_path):
    assert launch(partial(_steps_under_ddp, saved(tmp_path)), 2)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [None, "nf4"])
def test_a_gpu_gets_the_same_bits(kind, tmp_path):
    options = {"device_map": {"": 0}, "dtype": torch.bfloat16} | (bnb(kind) if kind else {})
    models = pair(saved(tmp_path, attention_dropout=0.0), attn_implementation="eager", **options)
    assert_same(*(step(revformer.rewind(adapted(model)), device="cuda") for model in models))


def test_an_adapters_folder_streams_its_base(tmp_path):
    model = adapted(revformer.stream(saved(tmp_path))).eval()
    model.save_pretrained(tmp_path / "adapter")
    again, tokens = (
        revformer.stream(tmp_path / "adapter", auto_class=CAUSAL),
        torch.tensor([[5, 6]]),
    )
    assert streamed_bytes(again)
    assert_same(again(tokens).logits, model(tokens).logits)


def test_only_a_new_head_needs_gradients(tmp_path):
    auto = tf.AutoModelForSequenceClassification
    model = revformer.stream(saved(tmp_path), auto_class=auto, num_labels=3)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["score.weight"]
