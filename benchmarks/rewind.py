"""Fine-tuning in little memory, against the best that transformers, peft and TRL do alone.

The workload is SmolLM2-135M with LoRA of rank 8 on all linear layers. The suites are:

    compare    one pass in a plain loop, in fp32, against transformers' checkpointing
    growth     memory by depth, and by a loop's length
    trainers   a step under TRL's trainers at their defaults, with and without `rewind`
    unsloth    a step and the whole process's peak, beside Unsloth, which `make unsloth` installs
    hybrid     a step of a small Qwen3.5, against transformers' own delta rule
    process    our trainer from start to exit, beside TRL
    head       the time of the head in tiles, against one that makes whole logits
    fits       the memory of larger models, as the dry run predicts it

Contestants take turns. Each memory figure is from a process of its own.
"""

import argparse
import itertools
import logging
import os
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import peft
import torch
import torch.nn.functional as F
import transformers
from measuring import allocate_gradients, in_fresh_process, peak_mib, peak_tensor_bytes, seconds
from phases import NAME, measure
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from trl_steps import under_sft
from whole_jobs import under_our_trainer, under_trl

import revformer
from revformer.cli.console import table
from revformer.kernels.linear import linear
from revformer.models.head import cross_entropy, tiled_losses
from revformer.runs.need import Need
from revformer.runs.resolve import Request, resolve

CHECKPOINTING, CHUNKED = "checkpointing", "checkpointing, loss and MLPs in chunks"
SNAPSHOTS = {"rewind, 30 snapshots": 30, "rewind, 7 snapshots": 7, "rewind, 4 snapshots": 4}
LOSS_CHUNKS, MLP_CHUNKS = 29, 6  # as many as rewind takes at 2,048 tokens

Work = tuple[nn.Module, Callable[[int], Any]]  # the function takes a number of tokens or steps


def fine_tuning(how: str, depth: int | None = None) -> Work:
    """Given a `depth`, the weights are random."""
    auto = transformers.AutoModelForCausalLM
    if depth is None:
        base = auto.from_pretrained(NAME, dtype=torch.float32)
    else:
        config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=depth)
        base = auto.from_config(config, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    if how in SNAPSHOTS:
        revformer.rewind(model, snapshots=SNAPSHOTS[how])
    else:
        base.activation_checkpointing_enable()
    for layer in base.model.layers if how == CHUNKED else ():
        layer.mlp.forward = partial(_in_checkpointed_chunks, layer.mlp.forward, MLP_CHUNKS)

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(base.lm_head(hidden[0]), targets[0], reduction="none")[None]

    def work(length: int) -> None:
        tokens = torch.randint(base.config.vocab_size, (1, length), device=base.device)
        if how != CHUNKED:
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            return
        hidden = base.model(tokens, use_cache=False).last_hidden_state
        _in_checkpointed_chunks(
            losses, LOSS_CHUNKS, hidden[:, :-1], tokens[:, 1:]
        ).mean().backward()

    return model, work


def _in_checkpointed_chunks(function: Callable, count: int, *tensors: Tensor) -> Tensor:
    chunks = zip(*(x.chunk(count, 1) for x in tensors), strict=True)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks], 1)


def loop() -> Work:
    """A GRU has no inverse. Its state takes 4 MiB."""
    cell, x = revformer.rewind(nn.GRUCell(32, 64), snapshots=16), torch.randn(16384, 32)

    def work(length: int) -> None:
        state = x.new_zeros(len(x), 64)
        for _ in range(length):
            state = cell(x, state)
        state.square().mean().backward()

    return cell, work


def weigh(make: Callable[[], Work], size: int, warm_up: int, only_tensors: bool = False) -> float:
    """Resident memory includes autograd's graph, which on a GPU stays with the host."""
    logging.disable()
    model, work = make()
    work(warm_up)
    allocate_gradients(model)
    run = partial(work, size)
    return peak_tensor_bytes(run) / 2**20 if only_tensors else peak_mib(run)


def time_all(length: int, repeats: int) -> dict[str, list[float]]:
    logging.disable()
    works = {how: fine_tuning(how)[1] for how in (CHECKPOINTING, CHUNKED, *SNAPSHOTS)}
    for work in works.values():
        work(64)
    rounds = [[seconds(partial(work, length)) for work in works.values()] for _ in range(repeats)]
    return dict(zip(works, map(list, zip(*rounds, strict=True)), strict=True))


def compare(flags: argparse.Namespace) -> None:
    times, rows = in_fresh_process(time_all, flags.tokens, flags.repeats), []
    mib = {
        how: in_fresh_process(weigh, partial(fine_tuning, how), flags.tokens, 128, weighing=True)
        for how in times
    }
    for how, own in times.items():
        ratio = median(a / b for a, b in zip(own, times[CHECKPOINTING], strict=True))
        share = mib[CHECKPOINTING] / mib[how]
        rows.append(
            [how, f"{median(own):.1f}", f"{ratio:.2f}", f"{mib[how]:.0f}", f"1/{share:.1f}"]
        )
    print(table(["", "seconds", "ratio", "MiB", "share"], rows))


def growth(flags: argparse.Namespace) -> None:
    deep = [(partial(fine_tuning, "rewind, 4 snapshots", n), flags.tokens, 128) for n in (12, 96)]
    rows = []
    for name, cases in {
        "12 and 96 layers, 4 snapshots": deep,
        "64 and 1,024 iterations, 16 snapshots": [(loop, n, 2) for n in (64, 1024)],
    }.items():
        for memory in "tensors", "resident":
            small, large = (
                in_fresh_process(weigh, *case, memory == "tensors", weighing=True) for case in cases
            )
            rows.append([name, memory, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"])
    print(table(["", "memory", "MiB", "MiB", "ratio"], rows))


def trainers(flags: argparse.Namespace) -> None:
    """Memory is the step's peak above the process that holds the model and its trainer."""
    rows = []
    for kind, is_pooled in itertools.product(["SFT", "DPO"], [False, True]):
        job = partial(measure, under_trl, kind=kind, length=flags.tokens, is_pooled=is_pooled)
        rounds = [[job(is_rewound=on) for on in (False, True)] for _ in range(flags.repeats)]
        times, mibs = (
            [median(map(figure, runs)) for runs in zip(*rounds, strict=True)]
            for figure in (lambda f: f["step seconds"], lambda f: f["step"] - f["after weights"])
        )
        row = [f"{kind}Trainer" + " in cpu_pool" * is_pooled]
        for alone, ours in times, mibs:
            row += [f"{alone:.1f}", f"{ours:.1f}", f"{ours / alone:.2f}"]
        rows.append(row)
    print(table(["", "seconds", "rewound", "ratio", "MiB", "rewound", "ratio"], rows))


def unsloth(flags: argparse.Namespace) -> None:
    """The seconds of the second step, on all cores, and the peak MiB above the imports."""
    rows, sizes = [], {"length": flags.tokens, "steps": 2, "dtype": flags.dtype}
    sft, precision = (
        partial(measure, under_sft, **sizes),
        {"float32": "fp32"}.get(flags.dtype, "bf16"),
    )
    theirs = partial(sft, python=str(flags.unsloth.absolute()), how="unsloth")
    keys = f"""model.pretrained={NAME} {LORA} data.seq_len={flags.tokens} trainer.steps=2
        trainer.batch_size=1 trainer.eval_tokens=64 trainer.sample=false
        trainer.precision={precision}""".split()

    def compiled() -> dict[str, float]:
        with mock.patch.dict(os.environ, UNSLOTH_CPU_COMPILE="1"):
            return theirs(saves_memory=False, steps=3)

    for contestants in (
        {
            "Unsloth with checkpointing": partial(theirs, saves_memory=True),
            "TRL with only its tile narrowed": partial(sft, how="tile", saves_memory=True),
            "TRL with speed_up, 30 snapshots": partial(sft, how="speed_up", saves_memory=True),
            "our trainer, 30 snapshots": partial(
                measure, under_our_trainer, keys=[*keys, "model.snapshots=30"]
            ),
        },
        {
            "Unsloth without checkpointing": partial(theirs, saves_memory=False),
            **({"the same, once it has compiled": compiled} if flags.compiled else {}),
            "TRL with speed_up": partial(sft, how="speed_up", saves_memory=False),
            "our trainer by default": partial(measure, under_our_trainer, keys=keys),
        },
    ):
        rounds = [[job() for job in contestants.values()] for _ in range(flags.repeats)]
        for name, runs in zip(contestants, zip(*rounds, strict=True), strict=True):
            pairs = zip(runs, rounds, strict=True)
            speed = median(others[0]["step seconds"] / own["step seconds"] for own, others in pairs)
            time = median(run["step seconds"] for run in runs)
            mib = median(max(run["loading"], run["step"]) - run["imports"] for run in runs)
            rows.append([name, f"{time:.1f}", f"{speed:.2f}", f"{mib:.0f}"])
    print(table(["", "seconds", "speed against Unsloth", "MiB"], rows))


def time_hybrid(length: int, repeats: int, dtype: torch.dtype) -> list[list[float]]:
    """A quarter of the width of Qwen3.5-0.8B, with one period of its layers."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=896, num_hidden_layers=4,
        num_attention_heads=2, num_key_value_heads=1, linear_num_key_heads=4,
        linear_num_value_heads=4,
    )  # fmt: skip
    base, tokens = transformers.Qwen3_5ForCausalLM(config), torch.randint(4096, (1, length))
    lora = peft.LoraConfig(r=8, target_modules="all-linear")
    plain = peft.get_peft_model(base.to(dtype), lora).train()

    def step(model: nn.Module) -> None:
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    steps = [partial(step, model) for model in (plain, revformer.speed_up(deepcopy(plain)))]
    return [[*map(seconds, steps)] for _ in range(1 + repeats)][1:]


def hybrid(flags: argparse.Namespace) -> None:
    rounds = in_fresh_process(time_hybrid, flags.tokens, flags.repeats, getattr(torch, flags.dtype))
    times = (f"{median(side):.2f}" for side in zip(*rounds, strict=True))
    speed = median(plain / ours for plain, ours in rounds)
    print(table(["transformers, seconds", "speed_up", "speed"], [[*times, f"{speed:.2f}"]]))


LORA = "model.lora_rank=8"
RUNS = [
    LORA,
    f"{LORA} model.base_dtype=fp32 trainer.precision=fp32",
    f"{LORA} model.base_dtype=fp32",
    f"{LORA} model.base_dtype=int8",
    f"{LORA} model.base_dtype=nf4",
    f"{LORA} model.base_dtype=nf4 data.seq_len=4096 trainer.batch_size=1",
    "optim.name=adamw",
    "optim.name=adamw8bit",
]


def process(flags: argparse.Namespace) -> None:
    """Peak MiB above the imports, for two steps of two rows of 512 tokens."""
    sizes = "data.seq_len=512 trainer.steps=2 trainer.batch_size=2 trainer.eval_tokens=1024"
    sizes += " model.memory=reversible model.fast_kernels=false"
    phases, rows = ("loading", "step", "saving", "rest"), []
    for run in RUNS:
        keys = [*dict(k.split("=") for k in f"{sizes} {run}".split()).items()]
        keys = [f"model.pretrained={NAME}", *map("=".join, keys)]
        figures = measure(under_our_trainer, keys=keys)
        peaks = [figures[phase] - figures["imports"] for phase in phases]
        rows.append([run, *(f"{x:.0f}" for x in (*peaks, max(peaks)))])
    for is_nf4 in False, True:
        figures = measure(under_trl, kind="SFT", length=512, steps=2, is_nf4=is_nf4)
        peaks = [figures[phase] - figures["imports"] for phase in ("weights", "step", "rest")]
        name, shown = (
            f"SFTTrainer alone, {'nf4' if is_nf4 else 'fp32'}",
            [f"{x:.0f}" for x in peaks],
        )
        rows.append([name, *shown, None, f"{max(peaks):.0f}"])
    print(table(["", *phases, "whole"], rows))


def time_heads(length: int) -> list[list[str]]:
    rows = []
    for (dim, size), is_trained, dtype in itertools.product(
        [(576, 49152), (128, 4096)], [False, True], [torch.float32, torch.bfloat16]
    ):
        head = nn.Linear(dim, size, bias=False).requires_grad_(is_trained)
        hidden, targets = torch.randn(length, dim).requires_grad_(), torch.randint(size, (length,))
        work = partial(_through_head, head, hidden, targets, dtype)
        turns = 1 + (5 if size > 4096 else 50)  # the first warms up
        pairs = [[seconds(partial(work, tiled)) for tiled in (False, True)] for _ in range(turns)]
        ratio = median(tiled / plain for plain, tiled in pairs[1:])
        how = "trained" if is_trained else "frozen"
        rows.append([f"{dim} x {size}", how, str(dtype), f"{ratio:.2f}"])
    return rows


def _through_head(head: nn.Linear, x: Tensor, targets: Tensor, dtype: Any, is_tiled: bool) -> None:
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        if is_tiled:
            loss = tiled_losses(head, x, targets, True, may_sync=True)
        else:
            loss = cross_entropy(linear(head, x), targets, "sum")
    torch.autograd.grad(loss, [y for y in (x, head.weight) if y.requires_grad])


def head(flags: argparse.Namespace) -> None:
    rows = in_fresh_process(time_heads, flags.tokens)
    print(table(["head", "", "", "against plain"], rows))


# Dim, MLP width, layers, heads, key heads, vocabulary, and whether the head is tied.
SHAPES = {
    "Llama 3.2 1B": (2048, 8192, 16, 32, 8, 128256, True),
    "Llama 3.2 3B": (3072, 8192, 28, 24, 8, 128256, True),
    "Llama 3.1 8B": (4096, 14336, 32, 32, 8, 128256, False),
}
WAYS = {
    "all weights": {},
    "all weights, adamw8bit": {"optim.name": "adamw8bit"},
    **{
        f"LoRA, {d}": {"model.lora_rank": 8, "model.base_dtype": d}
        for d in ("fp32", "bf16", "int8", "nf4")
    },
    "LoRA, on disk": {"model.lora_rank": 8, "model.weights": "disk"},
}


def fits(flags: argparse.Namespace) -> None:
    """The GiB that the dry run predicts in fp32, for weights with their training state, and for
    LoRA's activations on one row of 4,096 tokens."""
    columns = []
    for dim, width, depth, heads, key_heads, size, is_tied in SHAPES.values():
        with tempfile.TemporaryDirectory() as folder:
            transformers.LlamaConfig(
                hidden_size=dim, intermediate_size=width, num_hidden_layers=depth, vocab_size=size,
                num_attention_heads=heads, num_key_value_heads=key_heads, dtype="bfloat16",
                tie_word_embeddings=is_tied,
            ).save_pretrained(folder)  # fmt: skip
            stated = {"model.pretrained": folder, "trainer.precision": "fp32"}
            stated |= {"model.memory": "reversible"}
            configs = (resolve(Request(stated | keys, {}, {})) for keys in WAYS.values())
            needs = [Need(config, 4096, torch.device("cpu"), 1) for config in configs]
            sizes = *(need.state for need in needs), needs[-1].activations()
            columns.append([f"{size / 2**30:.1f}" for size in sizes])
    print(table(["", *SHAPES], [*map(list, zip([*WAYS, "activations"], *columns, strict=True))]))


if __name__ == "__main__":
    suites = {
        f.__name__: f for f in (compare, growth, trainers, unsloth, hybrid, process, head, fits)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="for unsloth and hybrid"
    )
    parser.add_argument("--unsloth", type=Path, default=Path(".venv/unsloth/bin/python"))
    parser.add_argument("--compiled", action="store_true", help="also Unsloth with torch.compile")
    flags = parser.parse_args()
    for suite in flags.suites:
        suites[suite](flags)
