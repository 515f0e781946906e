"""Whole jobs on SmolLM2-135M with LoRA of rank 8 on all linear layers, for `rewind.py`.

Each is a process of its own. Memory is resident memory, so this needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from inspect import getsource
from pathlib import Path
from typing import Any

import torch
from measuring import status_mib

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(job: Callable[..., None], **arguments: Any) -> dict[str, float]:
    """The figures that `job` notes, in a fresh process and folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, job.__name__, json.dumps(arguments)]
        _run(command, folder)
        return json.loads(Path(folder, "figures.json").read_text())


def _run(command: list[str], folder: str) -> str:
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


class Phases:
    """The peak MiB of each phase, and the seconds of its last turn."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = {}
        self._began = time.perf_counter()

    def end(self, name: str) -> None:
        figures, now = self._figures, time.perf_counter()
        figures[name] = max(figures.get(name, 0), status_mib("VmHWM"))
        figures[f"{name} seconds"], figures[f"after {name}"] = (
            now - self._began,
            status_mib("VmRSS"),
        )
        Path("figures.json").write_text(json.dumps(figures))
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._began = time.perf_counter()

    def end_after(self, owner: Any, method: str, name: str) -> None:
        inner = getattr(owner, method)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            result = inner(*args, **kwargs)
            self.end(name)
            return result

        setattr(owner, method, wrapped)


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

    class Noting(tf.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            phases.end("loading")

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            phases.end("step")

    trainer.add_callback(Noting())
    phases.end("weights")
    with revformer.cpu_pool() if is_pooled else nullcontext():
        trainer.train()
    phases.end("rest")


def under_our_trainer(keys: list[str]) -> None:
    from revformer.cli.train import main
    from revformer.hf import pretrained  # noqa: F401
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
