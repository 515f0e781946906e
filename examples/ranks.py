"""What the examples share. Start each with: torchrun --nproc-per-node 2 examples/NAME.py"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

STEPS = 4


def seed(step: int, rank: int, micro_batch: int = 0) -> None:
    """Give each micro-batch data and dropout masks of its own, and the same ones in every run."""
    torch.manual_seed(1_000_000 * step + 1000 * rank + micro_batch)


def main(train: Callable[..., object], **choices: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    for name, values in choices.items():
        parser.add_argument(f"--{name.replace('_', '-')}", choices=values, default=values[0])
    options = vars(parser.parse_args())
    if "RANK" not in os.environ:
        parser.error(f"start this with: torchrun --nproc-per-node 2 {sys.argv[0]}")
    dist.init_process_group("gloo")
    train(**options)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads sometimes hang while the interpreter shuts down


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message)
