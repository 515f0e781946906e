"""`rewind` against transformers' checkpointing, and its memory by depth and by a loop's length.

The workload is one pass of SmolLM2-135M with LoRA of rank 8 on all linear layers, in fp32. Times
are from one process, with the contestants taking turns. Each memory figure has its own.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from measuring import allocate_gradients, in_fresh_process, peak_mib, peak_tensor_bytes, seconds
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import revformer
from revformer.cli.console import table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


if __name__ == "__main__":
    suites = {"compare": compare, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for suite in flags.suites:
        suites[suite](flags)
