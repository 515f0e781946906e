"""Run the GPU tests, time our models beside their peers, and write one report. It needs no network.

Each part has a process and a time limit of its own, so one that fails or hangs spoils no other. The
work is that of speed.py, in the trainer's default precision. Without a GPU the sizes are toys,
which only shows that this check runs.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from cases import MODELS
from measuring import seconds

from revformer.cli.console import table
from revformer.reversible.guards import deferring_checks
from revformer.training import graphs
from revformer.training.distributed.world import World

ROOT = Path(__file__).parents[1]
# In seconds: the limits of the tests, of the whole check, and of each model.
TESTS, DEADLINE = 200, 590
LORA, STREAMED = "LoRA on a Llama", "the same, on disk"
CONTESTANTS = {
    "LSH": 40,
    "reformer-pytorch, stored": 30,
    "fused attention": 30,
    "FAVOR+": 40,
    "delta": 200,  # of which flash-linear-attention takes about 90 to tune its kernels
    LORA: 40,
    STREAMED: 40,
    "flash-linear-attention": 90,
    "reformer-pytorch": 30,
    "performer-pytorch, stored": 60,
}
MODES = "eager", "graph"


class Outcome(NamedTuple):
    output: str
    failure: str | None


def time_model(name: str, world: World, scratch: str) -> Iterator[tuple[int, str, float | str]]:
    """For each length and mode, the milliseconds of a pass, or why there are none."""
    is_gpu = world.device.type == "cuda"
    dim, lengths = (512, [4096, 32_768]) if is_gpu else (32, [256])
    if not is_gpu:
        sys.path.append(str(ROOT))
        from tests.training.recorder import capture

        graphs.CAPTURES["cpu"] = capture
    # performer-pytorch is slower in 16 bits.
    precision = "fp32" if name.startswith("performer") else world.resolve_precision("auto")
    for length in lengths:
        torch.manual_seed(0)
        with redirect_stdout(sys.stderr):
            if name in (LORA, STREAMED):
                model = _llama_with_lora(Path(scratch, str(length)), dim, name == STREAMED)
            else:
                model = MODELS[name].build(dim, 2, 8, length).to(world.device)
        tokens = torch.randint(256, (1, length), device=world.device)
        for mode in MODES[:1] if name == STREAMED else MODES:
            try:
                yield length, mode, _time_pass(model, tokens, world, precision, mode == "graph")
            except torch.OutOfMemoryError:
                yield length, mode, "out of memory"


def _llama_with_lora(folder: Path, dim: int, is_on_disk: bool) -> Any:
    """With random weights, made ready as a run does it, probes and all."""
    import transformers

    from revformer.runs.registry import backbone_for
    from revformer.runs.resolve import Request, resolve

    sizes = {"hidden_size": dim, "intermediate_size": 3 * dim, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    keys = {"model.pretrained": str(folder), "model.lora_rank": 8, "model.memory": "reversible"}
    keys["model.weights"] = "disk" if is_on_disk else "memory"
    backbone = backbone_for(resolve(Request(keys, {}, {})))
    backbone.prepare_for_training(model := backbone.language_model(), World.join().device)
    return model.train()


def _time_pass(
    model: Any, tokens: Any, world: World, precision: str, is_graphed: bool
) -> float | str:
    def run(tokens: Any) -> tuple:
        with world.autocast(precision):
            loss = model(tokens, targets=tokens)
        loss.backward()
        return (loss.detach(),)

    graph = graphs.GraphedPass(model, world.device, run)

    def step() -> None:  # as the trainer takes one
        model.zero_grad()
        with deferring_checks(model) as deferred:
            graph(tokens, deferred) if is_graphed else run(tokens)
        assert not deferred.any_failed(world.device), "A check has failed."

    for _ in range(3 if is_graphed else 1):
        step()
    if is_graphed and not graph.is_replayed:
        return "no graph"
    times: list[float] = []
    while sum(times) < 1 and len(times) < 20:
        times.append(seconds(step, world.device.type))
    return 1000 * median(times)


def run_part(arguments: list[str], limit: float) -> Outcome:
    if limit < 1:
        return Outcome("", "no time was left for it")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        how: Any = {"stdout": log, "stderr": log, "env": offline, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **how)
        try:
            failure = f"exit status {status}" if (status := process.wait(limit)) else None
        except subprocess.TimeoutExpired:
            failure = f"not finished after {limit:.0f} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return Outcome(log.read(), failure)


def report(machine: str, outcomes: dict[str, Outcome]) -> str:
    figures = {
        (name, length, mode): value if isinstance(value, str) else f"{value:.1f}"
        for name, outcome in outcomes.items()
        for line in outcome.output.splitlines()
        if line.startswith("figure ")
        for length, mode, value in [json.loads(line.removeprefix("figure "))]
    }
    columns = sorted({key[1:] for key in figures})
    header = ["", *(f"{length} {mode}" for length, mode in columns), ""]
    rows = [
        [name, *(figures.get((name, *column), "") for column in columns), outcome.failure or "ok"]
        for name, outcome in outcomes.items()
    ]
    parts = [f"{machine}, torch {torch.__version__}. Milliseconds for a pass:", table(header, rows)]
    for name, outcome in outcomes.items():
        if outcome.failure or name == "tests" or '"no graph"' in outcome.output:
            parts += [f"--- {name} ---", "\n".join(outcome.output.splitlines()[-60:])]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.txt"))
    parser.add_argument("--model", choices=CONTESTANTS, help="time only this one, in this process")
    flags, is_gpu = parser.parse_args(), torch.cuda.is_available()
    if flags.model:
        with tempfile.TemporaryDirectory() as scratch:
            for figure in time_model(flags.model, World.join(), scratch):
                print("figure", json.dumps(figure))
        return
    end = time.monotonic() + DEADLINE
    tests = (
        ["-m", "cuda and not slow", "-nauto", "--maxprocesses=8"]
        if is_gpu
        else ["tests/kernels/test_stream.py"]
    )
    outcomes = {"tests": run_part(["-m", "pytest", "-q", "--tb=line", *tests], TESTS)}
    for name, limit in CONTESTANTS.items():
        if is_gpu or name != "flash-linear-attention":
            outcomes[name] = run_part(
                [__file__, "--model", name], min(limit, end - time.monotonic())
            )
    text = report(torch.cuda.get_device_name() if is_gpu else "No GPU: toy sizes", outcomes)
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    flags.output.write_text(text)
    print(f"{text}\nThe report is in {flags.output}.")
    sys.exit(any(outcome.failure for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
