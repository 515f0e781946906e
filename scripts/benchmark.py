"""One forward and backward pass: our models beside their peers, and across depths and lengths.

Every figure comes from a fresh process, and repeats are interleaved. Unless a row says otherwise:
dim 512, 8 heads, depth 2, one sequence of 4,096 tokens, a GELU feed-forward of 2,048, the same
attention in every layer, 4 hashes with buckets of 64, or 256 features.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import peers
import torch
from measuring import allocate_gradients, in_fresh_process, peak_mib, seconds

from revformer import ReformerLM
from revformer.cli.console import table
from revformer.training.world import has_bf16


def ours(kind: str, dim: int, depth: int, heads: int, length: int, **options: Any) -> ReformerLM:
    sizes = {"dim": dim, "depth": depth, "heads": heads, "max_len": length}
    return ReformerLM(pattern=[kind], activation="gelu", **sizes, **options)


MODELS = {
    "LSH": partial(ours, "lsh"),
    "FAVOR+": partial(ours, "favor"),
    "LSH, checkpoint": partial(ours, "lsh", memory="checkpoint"),
    "LSH, store": partial(ours, "lsh", memory="store"),
    "reformer-pytorch": peers.reformer_pytorch,
    "reformer-pytorch, chunked": partial(peers.reformer_pytorch, ff_chunks=8, attn_chunks=8),
    "transformers": peers.transformers_reformer,
    "performer-pytorch": peers.performer_pytorch,
    "fused attention": partial(peers.fused_attention, checkpointed=False),
    "fused attention, checkpointed": partial(peers.fused_attention, checkpointed=True),
}


@dataclass(frozen=True)
class Case:
    model: str
    precision: str = "fp32"
    depth: int = 2
    length: int = 4096
    dim: int = 512
    is_timed: bool = True


def suites(precisions: list[str]) -> dict[str, list[tuple[Case, Case]]]:
    """Each row of a suite is a case, and the one that its ratios refer to."""
    lsh, favor = Case("LSH"), Case("FAVOR+")
    rivals = [name for name in MODELS if name.startswith(("reformer", "transformers", "fused"))]
    deep, long = replace(lsh, depth=24), {"length": 32_768}
    shallow = [replace(case, depth=6, length=16_384, is_timed=False) for case in (lsh, favor)]
    return {
        "peers": [
            *((Case(name, p), Case("LSH", p)) for p in precisions for name in ["LSH", *rivals]),
            *((Case("FAVOR+", p), favor) for p in precisions),
            (Case("performer-pytorch"), favor),  # it is slower in bf16
        ],
        "depth": [(replace(case, depth=depth), case) for case in shallow for depth in (6, 48)],
        "modes": [(replace(deep, model=m), deep) for m in MODELS if m.startswith("LSH")],
        "length": [(replace(c, length=n), c) for c in (lsh, favor) for n in (4096, 40_960)],
        "long": [
            (Case(name, **long), Case("LSH", **long))
            for name in ("LSH", "FAVOR+", "fused attention, checkpointed")
        ],
    }


def measure(case: Case, device: str, with_memory: bool) -> dict[str, float]:
    torch.manual_seed(0)
    with redirect_stdout(sys.stderr):
        model = MODELS[case.model](case.dim, case.depth, 8, case.length).to(device)
    tokens = torch.randint(256, (1, case.length), device=device)

    def step(length: int = case.length) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bf16"):
            loss = model(tokens[:, :length], targets=tokens[:, :length])
        loss.backward()

    step(256)  # loads code and builds kernels
    allocate_gradients(model)
    result = {"mib": peak_mib(step, device)} if with_memory else {}
    if case.is_timed:
        first = seconds(step, device)
        result["seconds"] = first if first > 3 else seconds(step, device)  # short ones warm up
    return result


def run_suite(rows: list[tuple[Case, Case]], device: str, repeats: int) -> list[dict[str, Any]]:
    times, memory = defaultdict(list), {}
    for repeat in range(repeats):
        for case, _ in rows:
            if repeat == 0 or case.is_timed:
                result = in_fresh_process(measure, case, device, repeat == 0)
                memory.setdefault(case, result.get("mib"))
                times[case] += [result["seconds"]] if case.is_timed else []
    records, cells = [], []
    for case, base in rows:
        records.append(asdict(case) | {"seconds": times[case], "mib": memory[case]})
        timing = [None] * 3
        if spread := times[case]:
            ratio = median(spread) / median(times[base])
            timing = [
                f"{median(spread):.2f}",
                f"{min(spread):.2f}-{max(spread):.2f}",
                f"{ratio:.2f}",
            ]
        size = [round(memory[case]), f"{memory[case] / memory[base]:.2f}"]
        cells.append([case.model, case.precision, case.depth, case.length, *timing, *size])
    header = ["model", "precision", "depth", "tokens", "seconds", "spread", "ratio", "MiB", "ratio"]
    print(table(header, cells), end="\n\n", flush=True)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites([]), default=list(suites([])))
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16"], help="all that run fast"
    )
    parser.add_argument("--skip", nargs="+", choices=MODELS, default=[], metavar="MODEL")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmark.json"))
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here; leave out --device.")
    if "peers" in flags.suites:
        peers.require("reformer_pytorch", "performer_pytorch", "transformers")
    os.environ["HF_HUB_OFFLINE"] = "1"
    precisions = flags.precisions or ["fp32", "bf16"][: 1 + has_bf16(torch.device(flags.device))]
    chosen = suites(sorted({"fp32", *precisions}, reverse=True))
    results = {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "device": flags.device,
    }
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    for name in flags.suites:
        rows = [row for row in chosen[name] if not {row[0].model, row[1].model} & {*flags.skip}]
        results[name] = run_suite(rows, flags.device, flags.repeats)
        flags.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
