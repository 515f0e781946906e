"""Milliseconds for each generated token after a prompt: dim 512, 8 heads, depth 2, fp32."""

import time
from itertools import pairwise
from statistics import median

import peers
import torch
from cases import MODELS
from measuring import in_fresh_process

from revformer.cli.console import table
from revformer.models.decoding import Sampling


def measure(name: str, length: int) -> float:
    model = MODELS[name].build(512, 2, 8, length + 128).eval()
    tokens, moments = torch.randint(256, (1, length)), []
    if name == "reformer-pytorch":  # it has no cache, and runs the whole sequence for each token
        for _ in range(5):
            with torch.no_grad():
                tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
            moments.append(time.perf_counter())
    else:
        moments = [time.perf_counter() for _ in model.stream(tokens, None, 100, Sampling(0))]
    return 1000 * median(b - a for a, b in pairwise(moments))


if __name__ == "__main__":
    peers.require("reformer_pytorch")
    cases = [
        ("reformer-pytorch", 4096),
        *((m, n) for m in ("LSH", "FAVOR+") for n in (256, 4096, 32_768)),
    ]
    times = [in_fresh_process(measure, *case) for case in cases]
    rows = [
        [*case, f"{ms:.2f}", f"{times[0] / ms:.0f}"] for case, ms in zip(cases, times, strict=True)
    ]
    print(table(["model", "prompt", "ms a token", "speed against the first row"], rows))
