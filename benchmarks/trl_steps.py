"""Steps of TRL's SFTTrainer on SmolLM2-135M with LoRA of rank 8 on all linear layers.

One contestant, in a process of its own, for `rewind.py`. Unsloth needs older libraries than we do,
so this file imports nothing of ours until it is our turn.
"""

import json
import os
import sys
from inspect import getsource
from typing import Any

from phases import NAME, Phases


def under_sft(how: str, length: int, steps: int, dtype: str, saves_memory: bool) -> None:
    """`how` is "unsloth", "tile" for TRL with only its tile narrowed, or "speed_up"."""
    if how == "unsloth":
        os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_FORCE_CPU="1")
        import unsloth
    elif how == "speed_up":
        import revformer.hf.fast
    import datasets
    import peft
    import torch
    import transformers as tf
    import trl

    trainer_class, config_class = trl.SFTTrainer, trl.SFTConfig
    (phases := Phases()).end("imports")
    tokenizer, precision = tf.AutoTokenizer.from_pretrained(NAME), getattr(torch, dtype)
    if how == "unsloth":
        loader = unsloth.FastLanguageModel
        model, _ = loader.from_pretrained(NAME, length, dtype=precision, load_in_4bit=False)
        model = loader.get_peft_model(model, r=8, use_gradient_checkpointing=saves_memory)
    else:
        model = tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=precision)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    tokens = tokenizer(getsource(torch.nn.functional)[: 8 * length]).input_ids[:length]
    settings: dict[str, Any] = {"max_length": length, "max_steps": steps, "report_to": []}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    settings |= {"use_cpu": True, "bf16": dtype == "bfloat16", "save_strategy": "no"}
    fields = config_class.__dataclass_fields__
    settings[
        next(k for k in ("activation_checkpointing", "gradient_checkpointing") if k in fields)
    ] = saves_memory
    rows = datasets.Dataset.from_dict({"input_ids": [tokens] * steps})
    trainer = trainer_class(
        model, config_class("out", **settings), train_dataset=rows, processing_class=tokenizer
    )
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == (1, length)
    if how == "tile":
        trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = 256
    elif how == "speed_up":
        revformer.speed_up(trainer.model, snapshots=30 if saves_memory else None)
    trainer.add_callback(phases.callback(tf))
    trainer.train()


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
