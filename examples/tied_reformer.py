"""A Reformer with tied layers and a chunked feed-forward, in mixed or half precision, with
accumulation. It reads data/enwik8 if that exists, and some Python source otherwise."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import STEPS, main, report, seed
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from revformer import ReformerLM

SOURCE = next(path for path in (Path("data/enwik8"), Path(argparse.__file__)) if path.exists())
TEXT = torch.frombuffer(bytearray(SOURCE.read_bytes()), dtype=torch.uint8)
ACCUMULATE = 2


def make_model(precision: str = "autocast") -> nn.Module:
    torch.manual_seed(0)
    sizes = {"dim": 32, "depth": 4, "heads": 2, "max_len": 128, "bucket_size": 16}
    model = ReformerLM(pattern=["lsh"], tie_layers=True, ff_chunks=4, dropout=0.1, **sizes)
    return model.bfloat16() if precision == "half" else model


def loss_of(model: nn.Module, step: int, rank: int, micro_batch: int, precision: str) -> Tensor:
    seed(step, rank, micro_batch)
    rows = TEXT[torch.randint(len(TEXT) - 129, (2, 1)) + torch.arange(129)]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        return model(rows[:, :-1], targets=rows[:, 1:]).mean()


def train(wrapper: str, precision: str) -> nn.Module:
    model = make_model(precision)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    if wrapper == "deepspeed":
        return train_with_deepspeed(model, optimizer, precision)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else DataParallel(model)
    # DataParallel is one process, so it takes the micro-batches of all ranks.
    ranks = [dist.get_rank()] if wrapper == "ddp" else range(dist.get_world_size())
    shares = [(rank, micro_batch) for rank in ranks for micro_batch in range(ACCUMULATE)]
    for step in range(STEPS):
        for share in shares:
            with wrapped.no_sync() if wrapper == "ddp" and share != shares[-1] else nullcontext():
                loss = loss_of(wrapped, step, *share, precision)
                (loss / len(shares)).backward()
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.item():.4f}")
    return model


def train_with_deepspeed(
    model: nn.Module, optimizer: torch.optim.Optimizer, precision: str
) -> nn.Module:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": precision == "half"},
        "torch_autocast": {"enabled": precision == "autocast", "dtype": "bfloat16"},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(STEPS):
        for micro_batch in range(ACCUMULATE):
            engine.backward(loss := loss_of(engine, step, dist.get_rank(), micro_batch, precision))
            engine.step()
        report(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main(
        train, wrapper=["ddp", "data_parallel", "deepspeed"], precision=["autocast", "half", "fp32"]
    )
