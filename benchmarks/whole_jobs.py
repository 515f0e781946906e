"""Whole jobs on SmolLM2-135M with LoRA of rank 8 on all linear layers, for `rewind.py`.

Each is a process of its own.
"""

import json
import sys
from contextlib import nullcontext
from inspect import getsource
from pathlib import Path

import torch
from phases import NAME, Phases


def under_trl(
    kind: str,
    length: int,
    steps: int = 1,
    is_rewound: bool = False,
    is_pooled: bool = False,
    is_nf4: bool = False,
) -> None:
    """At TRL's defaults: bf16, checkpointing, its loss in tiles. A step is one row or pair."""
    import datasets
    import peft
    import transformers as tf
    import trl

    import revformer

    trainer_class, config_class = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")
    (phases := Phases()).end("imports")
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
    options = (
        {"quantization_config": tf.BitsAndBytesConfig(**nf4)} if is_nf4 else {"dtype": "float32"}
    )
    model = tf.AutoModelForCausalLM.from_pretrained(NAME, **options)
    if is_rewound:
        revformer.rewind(model)
    text = _text()[: 8 * length]
    pair = {"prompt": text[:200], "chosen": text[200:], "rejected": text[300:]}
    rows = datasets.Dataset.from_list([{"text": text} if kind == "SFT" else pair] * steps)
    sizes = {"max_length": length, "max_steps": steps, "per_device_train_batch_size": 1}
    trainer = trainer_class(
        model,
        args=config_class("out", use_cpu=True, **sizes),
        train_dataset=rows,
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape[1] == length

    trainer.add_callback(phases.callback(tf))
    phases.end("weights")
    with revformer.cpu_pool() if is_pooled else nullcontext():
        trainer.train()
    phases.end("rest")


def under_our_trainer(keys: list[str]) -> None:
    from revformer.cli.train import main
    from revformer.hf import fast, pretrained  # noqa: F401
    from revformer.hf.lora import import_peft
    from revformer.training.step import Stepper
    from revformer.training.trainer import Trainer

    if any(key.startswith("model.lora_rank") for key in keys):
        import_peft()
    (phases := Phases()).end("imports")
    phases.end_after(Trainer, "_set_up", "loading")
    phases.end_after(Stepper, "take", "step")
    phases.end_after(Trainer, "_save", "saving")
    Path("text.txt").write_text(_text())
    sys.argv[1:] = [*keys, "data.path=text.txt", "hydra.run.dir=run"]
    main()
    phases.end("rest")  # validation and the sample


def _text() -> str:
    return getsource(torch.nn.functional)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
