"""Score a checkpoint, a run's newest checkpoint, or every run of a sweep."""

import argparse
import json
import logging
import math
from pathlib import Path
from typing import Any

from revformer.cli.console import add_import_flag, cell, is_first_rank, run_command, table
from revformer.errors import RevformerError
from revformer.runs.evaluate import EvaluationOptions, Scores, evaluate
from revformer.runs.sweep import runs_in

logger = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.evaluate", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a checkpoint, a run or a sweep")
    add("--best", action="store_true", help="take a run's best checkpoint, not its newest")
    add("--split", choices=["val", "test", "train", "all"], help="val; for other data, all")
    add("--data", metavar="PATH", help="other data, or the new place of the training corpus")
    add("--text-field", metavar="NAME", help="of the JSON Lines in --data")
    add("--encoding", metavar="NAME", help="of the text in --data")
    add("--tokens", type=int, metavar="N", help="score only N tokens, as trainer.eval_tokens does")
    add("--seq-len", type=int, metavar="N", help="another length than in training")
    add("--stride", type=int, metavar="N", help="slide the window by N tokens, for more context")
    add("--n-hashes", type=int, metavar="N", help="another number of LSH rounds")
    add("--batch-size", type=int, metavar="N", help="sequences in a forward pass")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], help="as in training by default")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--nproc", type=int, default=1, metavar="N", help="local processes")
    add_import_flag(parser)
    add("--json", action="store_true", help="print one JSON object")
    flags = vars(parser.parse_args())
    path, as_json = flags.pop("path").expanduser(), flags.pop("json")
    run_command(lambda: _report(path, EvaluationOptions(**flags), as_json))


def _report(path: Path, options: EvaluationOptions, as_json: bool) -> None:
    if runs := runs_in(path):
        results = _evaluate_runs(path, runs, options)
        columns = [key for key in results[0] if key != "checkpoint"]
        text = table(columns, [[result.get(key) for key in columns] for result in results])
        record: dict[str, Any] = {"runs": list(map(_strict, results))}
    else:
        result = evaluate(path, options)
        text = "\n".join(f"{key:<11} {cell(value)}" for key, value in result.items())
        record = _strict(result)
    if is_first_rank():
        print(json.dumps(record) if as_json else text)


def _evaluate_runs(sweep: Path, runs: dict[Path, str], options: EvaluationOptions) -> list[Scores]:
    results = []
    for run, label in runs.items():
        try:
            results.append(scores := evaluate(run, options))
            scores["run"] = label
        except RevformerError as error:
            logger.warning("%s", error)
    if not results:
        raise RevformerError(f"No run in {sweep} could be evaluated; see the warnings above.")
    return sorted(results, key=lambda result: result.get(result.objective, math.inf))


def _strict(result: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in result.items()
    }
