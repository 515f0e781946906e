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
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import peers
import torch
from cases import MODELS, Case, suites
from measuring import allocate_gradients, in_fresh_process, peak_mib, seconds
from plots import draw

from revformer.cli.console import table
from revformer.kernels.linear import linear
from revformer.training.distributed.world import has_bf16


def measure(case: Case, device: str, weighing: bool) -> float | None:
    """MiB or seconds; None if the model does not fit."""
    torch.manual_seed(0)
    with redirect_stdout(sys.stderr):
        model = MODELS[case.model].build(case.dim, case.depth, 8, case.length).to(device)
    tokens = torch.randint(256, (1, case.length), device=device)

    def step(length: int = case.length) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bf16"):
            loss = model(tokens[:, :length], targets=tokens[:, :length])
        loss.backward()

    try:
        step(256)  # loads code and builds kernels
        allocate_gradients(model)
        return (peak_mib if weighing else settled_seconds)(step, device)
    except torch.OutOfMemoryError:
        print(f"{case.model} ran out of memory at {case.length} tokens.", file=sys.stderr)
    return None


def settled_seconds(work: Any, device: str) -> float:
    """Short work is warmed up, and repeated for a second."""
    times = [seconds(work, device)]
    while times[0] < 3 and sum(times[1:]) < 1:
        times.append(seconds(work, device))
    return median(times[1:] or times)


def peak_flops(device: str, precision: str) -> float:
    """The best rate of a large product, by PyTorch's route or by that of our linear layers."""
    size, dtype = 2048 if device == "cpu" else 8192, {"bf16": torch.bfloat16}.get(precision)
    layer = torch.nn.Linear(size, size, bias=False).to(device, dtype).requires_grad_(False)
    x = torch.randn_like(layer.weight)
    routes = [lambda: layer(x), lambda: linear(layer, x)]
    return 2 * size**3 / min(seconds(route, device) for route in routes * 6)


def run_suite(rows: list[tuple[Case, Case]], device: str, repeats: int) -> list[dict[str, Any]]:
    times, memory, peaks = defaultdict(list), {}, defaultdict(float)
    for _ in range(repeats):
        for precision in {case.precision for case, _ in rows if case.is_timed or device == "cuda"}:
            peak = in_fresh_process(peak_flops, device, precision, device=device)
            peaks[precision] = max(peaks[precision], peak)
        for case, _ in rows:
            run = partial(in_fresh_process, measure, case, device, device=device)
            if case not in memory:
                is_weighed = case.is_weighed or device == "cuda"
                memory[case] = run(True, weighing=True) if is_weighed else None
            if (case.is_timed or device == "cuda") and (taken := run(False)):
                times[case].append(taken)

    records, cells = [], []
    for case, base in rows:
        timing, size, share = [None] * 4, [None] * 2, None
        if spread := times[case]:
            middle = median(spread)
            share = case.flops() / middle / peaks[case.precision]
            ratio = f"{middle / median(times[base]):.2f}" if times[base] else None
            timing = [
                f"{middle:.3g}",
                f"{min(spread):.3g}-{max(spread):.3g}",
                ratio,
                f"{share:.0%}",
            ]
        if mib := memory[case]:
            size = [round(mib), f"{mib / memory[base]:.3f}" if memory[base] else None]
        cells.append([case.model, case.precision, case.depth, case.length, *timing, *size])
        figures = {"seconds": spread, "mib": mib, "share_of_peak": share}
        records.append(asdict(case) | figures | {"peak_flops": peaks.get(case.precision)})
    header = "model,precision,depth,tokens,seconds,spread,ratio,of peak,MiB,ratio"
    print(table(header.split(","), cells))
    for precision, peak in peaks.items():
        print(f"Matrix products peak at {peak / 1e9:,.0f} GFLOP/s in {precision}.")
    print(flush=True)
    return records


def describe_machine(device: str) -> dict[str, Any]:
    if device == "cuda":
        return {"torch": torch.__version__, "device": torch.cuda.get_device_name()}
    return {"torch": torch.__version__, "device": f"{torch.get_num_threads()} CPU threads"}


def main() -> None:
    names = list(suites(["fp32"]))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="*", choices=names, default=names, help="give none to only draw")
    add("--precisions", nargs="+", choices=["fp32", "bf16"], help="by default, all that run fast")
    add("--skip", nargs="+", choices=MODELS, default=[], metavar="MODEL")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--repeats", type=int, default=3)
    add(
        "--output", type=Path, help="a JSON file, whose other suites are kept; the plot goes beside"
    )
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here; leave out --device.")
    if flags.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    peers.require("matplotlib")
    if "peers" in flags.suites:
        peers.require("reformer_pytorch", "performer_pytorch", "transformers")
    os.environ["HF_HUB_OFFLINE"] = "1"
    precisions = flags.precisions or ["fp32", "bf16"][: 1 + has_bf16(torch.device(flags.device))]
    output = flags.output or Path(f"outputs/benchmark-{flags.device}.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(output.read_text()) if output.exists() else {}
    machine = describe_machine(flags.device)
    if flags.suites and results.setdefault("machine", machine) != machine:
        parser.error(f"{output} holds figures from {results['machine']}; choose another --output.")
    for name in flags.suites:
        rows = suites(precisions, flags.device)[name]
        rows = [row for row in rows if not {row[0].model, row[1].model} & {*flags.skip}]
        results[name] = run_suite(rows, flags.device, flags.repeats)
        output.write_text(json.dumps(results, indent=1))
    draw(results, output.with_suffix(".svg"))
    print(output, output.with_suffix(".svg"))


if __name__ == "__main__":
    main()
