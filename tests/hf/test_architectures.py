"""Every architecture that transformers maps to a causal, masked or multimodal language model."""

import gc
import re

import pytest
from huggingface_hub import constants

from revformer.hf import streaming
from tests.hf import architectures
from tests.hf.architectures import NOT_BUILDABLE, REFUSED, RIGHT, TYPES, outcome
from tests.tiny_runs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LISTED = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/pretrained.md").read_text()))
ends = {}
# Those that treat their weights in unusual ways. `python -m tests.hf.architectures --disk` has all.
ODD_ON_DISK = [
    *(("causal", name) for name in "gpt2 gpt_oss llama4_text mamba rwkv qwen3_next dbrx".split()),
    *(("masked", name) for name in ("albert", "deberta-v2")),
    ("multimodal", "qwen3_vl"),
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    architectures.prepare(folder := tmp_path_factory.mktemp("shared"))
    return folder


@pytest.mark.parametrize(("family", "name"), [(f, name) for f in TYPES for name in TYPES[f]])
def test_it_trains_and_exports_right_or_is_refused_as_the_manual_says(family, name, shared, caplog):
    gc.freeze()  # or each collection would walk through all architectures so far
    ends[family, name], reason = outcome(family, name, shared)
    if ends[family, name] == NOT_BUILDABLE:
        pytest.skip(f"no tiny model of it runs in plain transformers ({reason})")
    assert ends[family, name] != REFUSED or name in LISTED, reason
    assert "because otherwise" not in caplog.text


@pytest.mark.parametrize(("family", "name"), ODD_ON_DISK)
def test_it_is_right_with_its_weights_on_disk(family, name, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "SMALLEST", architectures.SMALLEST)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path)
    assert outcome(family, name, shared, architectures.ON_DISK) == (RIGHT, "")


def test_most_causal_ones_can_be_built_and_nine_in_ten_of_those_are_right():
    causal = [ends.get(("causal", name)) for name in TYPES["causal"]]
    if None in causal:
        pytest.skip("the test above has not run on all of them")
    built = len(causal) - causal.count(NOT_BUILDABLE)
    assert built >= 0.85 * len(causal)
    assert causal.count(RIGHT) >= 0.9 * built
