"""Fine-tune and export a tiny model of each architecture. The oracle is plain transformers.

`python -m tests.hf.architectures [--disk] [MODEL_TYPE ...]` prints how each ends, and the counts.
"""

import json
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers as tf
from transformers.models.auto import modeling_auto as mappings

import revformer
from revformer.hf import streaming
from revformer.hf.export import export_peft, export_transformers
from revformer.runs.opening import open_task
from revformer.runs.resolve import Request, resolve
from revformer.runs.train import run_task
from tests.hf.shrinking import tiny_model
from tests.hf.tiny import save_tokenizer
from tests.support import sample_text
from tests.tiny_runs import column, weights

AUTO = {
    "causal": tf.AutoModelForCausalLM,
    "masked": tf.AutoModelForMaskedLM,
    "multimodal": tf.AutoModelForMultimodalLM,
}
TYPES = {
    "causal": mappings.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": mappings.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
TYPES["multimodal"] = {
    name: kind
    for name, kind in mappings.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items()
    if TYPES["causal"].get(name) != kind
}
RIGHT, REFUSED, NOT_BUILDABLE = "right", "refused", "not buildable"
TOKENS = torch.arange(20, 39)[None]
KEYS = {
    "model.lora_rank": 2, "data.seq_len": 16, "optim.lr": 0.05, "optim.warmup_steps": 0,
    "trainer.steps": 1, "trainer.batch_size": 2, "trainer.micro_batch_size": 2,
    "trainer.eval_tokens": 16, "trainer.sample": False, "trainer.precision": "fp32",
    "trainer.device": "cpu", "trainer.log_every": 1,
}  # fmt: skip
ON_DISK, SMALLEST = KEYS | {"model.weights": "disk"}, 128  # at which tiny matrices stay there


def prepare(folder):
    """What all architectures share."""
    save_tokenizer(folder / "tokenizer")
    (folder / "text.txt").write_text(sample_text(3000))
    records = ({"text": sample_text(30 + n % 9, n), "label": "ab"[n % 2]} for n in range(40))
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, records)))


def outcome(family, model_type, shared, keys=KEYS):
    """How it ends, and why. Any other error than one of ours is passed on."""
    with tempfile.TemporaryDirectory() as scratch:
        base = shutil.copytree(shared / "tokenizer", Path(scratch, "base"))
        try:
            plain = _built(family, model_type, base)
        except Exception as error:
            return NOT_BUILDABLE, type(error).__name__
        try:
            _train_and_export(family, plain, base, shared, keys)
        except revformer.RevformerError as error:
            return REFUSED, str(error).replace(str(base), model_type)
        return RIGHT, ""


def _built(family, model_type, folder):
    """As it loads from the folder. One that needs an image is still for us to refuse."""
    decoding = {"is_decoder": True, "causal": True} if family == "causal" else {}
    tiny_model(AUTO[family], model_type, **decoding).save_pretrained(folder)
    plain = AUTO[family].from_pretrained(folder)
    try:
        with torch.no_grad():
            plain(input_ids=TOKENS, use_cache=False)
    except (TypeError, ValueError, AttributeError):
        if family != "multimodal":
            raise
    return plain


def _train_and_export(family, plain, base, shared, keys):
    is_lm, run = family != "masked", base.with_name("run")
    data = shared / ("text.txt" if is_lm else "labels.jsonl")
    places = {"model.pretrained": base, "data.path": data, "data.dir": base.with_name("data")}
    keys = keys | {key: str(path) for key, path in places.items()}
    keys |= {} if is_lm else {"task.name": "classification"}
    run_task(opened := open_task(resolve(Request(keys, {}, {}))), run)
    assert any(x.any() for name, x in weights(run).items() if "lora_B" in name)

    with torch.no_grad():
        expected = (loaded := revformer.load(run))(TOKENS)
        if is_lm and not _is_random(plain.train()):
            batch = opened.task.train_batch(range(2))
            logits = plain(input_ids=batch["tokens"], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
            torch.testing.assert_close(column(run), [loss.item()], rtol=1e-4, atol=0)
        export_transformers(loaded, merged := base.with_name("merged"))
        export_peft(revformer.load(run), adapter := base.with_name("adapter"))
        auto = AUTO[family] if is_lm else tf.AutoModelForSequenceClassification
        for model in (
            auto.from_pretrained(merged),
            peft.PeftModel.from_pretrained(
                plain.eval() if is_lm else auto.from_pretrained(base), adapter
            ),
        ):
            logits = model(input_ids=TOKENS, use_cache=False).logits
            assert (logits - expected).norm() <= 1e-4 * expected.norm()


def _is_random(model):
    one, other = (model(input_ids=TOKENS, use_cache=False).logits for _ in range(2))
    return not torch.equal(one, other)


def main(wanted):
    counts, keys = Counter(), KEYS
    if "--disk" in wanted:
        wanted.remove("--disk")
        streaming.SMALLEST, keys = SMALLEST, ON_DISK
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        for family, name in ((f, n) for f in TYPES for n in TYPES[f] if n in (wanted or [n])):
            try:
                end, reason = outcome(family, name, Path(scratch), keys)
            except Exception:
                end, reason = "FAILED", traceback.format_exc(-3)
            counts[family, end] += 1
            print(f"{family} {name}: {end}. {reason}", file=sys.stderr, flush=True)
    for (family, end), count in sorted(counts.items()):
        print(f"{family}, {end}: {count}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
