"""Weights that stay on disk, on a fake GPU."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor

import revformer
from revformer.streaming import gpu as lanes
from revformer.streaming.files import Stored
from revformer.streaming.tensor import StreamedTensor, streamed_bytes
from tests.gpu.offline.fake_gpu import fake_gpu
from tests.hf.test_streaming import adapted, saved


def test_each_weight_is_copied_on_a_side_stream_and_only_one_is_held(tmp_path, monkeypatch):
    base = saved(tmp_path, dtype=torch.bfloat16)
    model = revformer.rewind(adapted(revformer.stream(base, dtype=torch.float32)), snapshots=3)
    events, copies, numbers = [], [], StreamedTensor._numbers

    @contextmanager
    def side_stream(_):
        before = len(gpu.waits)
        yield
        events.append("copy")
        assert gpu.waits[before:] == ["aten._to_copy"]
        del gpu.waits[before:]

    def noting(x, may_map):
        assert not any(copy() for copy in copies)
        weight = numbers(x, may_map)
        copies.append(weakref.ref(weight.untyped_storage()))
        assert (weight.device, weight.dtype) == (torch.device("cuda", 0), torch.float32)
        return weight

    main = SimpleNamespace(
        record_event=lambda: SimpleNamespace(synchronize=lambda: events.append("host waits")),
        wait_stream=lambda _: events.append("main waits"),
    )
    monkeypatch.setattr(lanes, "_lane_of", lanes.cache(lanes._Lane))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: "side")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: main)
    monkeypatch.setattr(torch.cuda, "stream", side_stream)
    monkeypatch.setattr(FakeTensor, "record_stream", lambda *_: events.append("kept"))
    monkeypatch.setattr(StreamedTensor, "_numbers", noting)
    monkeypatch.setattr(Stored, "mapped", lambda x, _, count: torch.empty(count, dtype=x.dtype))
    with fake_gpu() as gpu:
        size = streamed_bytes(model)
        assert streamed_bytes(model.to("cuda:0")) == size
        x = torch.zeros(1, 16, 256, device="cuda:0", requires_grad=True)
        mask = torch.zeros(1, 1, 16, 16, device="cuda:0")
        for _ in range(2):  # the first pass tries the MLPs' chunks out
            gpu.clear()
            events.clear()
            copies.clear()
            model(inputs_embeds=x, attention_mask=mask).logits.sum().backward()
        assert len(gpu.waits) == 1  # for the engine's check, at the end
    assert len(copies) == 3 * 3 * 3 + 2  # three runs of three MLPs, and two of the head
    assert events == ["host waits", "copy", "main waits", "kept"] * len(copies)
