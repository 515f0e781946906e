"""Score a checkpoint, a run's best checkpoint, or every run of a sweep."""

import argparse
import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from revformer.cli.console import (
    add_import_flag,
    add_model_flags,
    add_reading_flags,
    cell,
    run_command,
    table,
)
from revformer.cli.figures import new_figure, save_figure
from revformer.data.scores import BASELINE
from revformer.errors import ConfigError, RevformerError
from revformer.runs.evaluate import EvaluationOptions, Scores, evaluate, evaluate_contexts
from revformer.runs.sweep import runs_in
from revformer.training.distributed.world import is_first_rank
from revformer.training.reporting.metrics import printable

logger = logging.getLogger(__name__)

_TABLES = {"confusion": "true \\ predicted", "by_type": "type"}  # and their first headings
_MOST_SHOWN = 30  # rows of those. --json has larger ones too


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.evaluate", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a checkpoint, a run or a sweep")
    add("--split", choices=["val", "test", "train", "all"], help="val; for other data, all")
    add("--data", metavar="PATH", help="other data, or the new place of the training corpus")
    add_reading_flags(parser)
    add("--tokens", type=int, metavar="N", help="score only N tokens, as trainer.eval_tokens does")
    add(
        "--context",
        dest="contexts",
        type=int,
        nargs="+",
        default=(),
        metavar="N",
        help="score the same tokens after each of these lengths of context",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the loss by position, or by --context")
    add("--stride", type=int, metavar="N", help="slide the window by N tokens, for more context")
    add("--n-hashes", type=int, metavar="N", help="another number of LSH rounds")
    add_model_flags(parser)
    add_import_flag(parser)
    add("--json", action="store_true", help="print one JSON object")
    flags = vars(parser.parse_args())
    path, as_json, plot = flags.pop("path").expanduser(), flags.pop("json"), flags.pop("plot")
    flags["by_position"] = bool(plot and not flags["contexts"])
    run_command(lambda: _report(path, EvaluationOptions(**flags), as_json, plot))


def _report(path: Path, options: EvaluationOptions, as_json: bool, plot: Path | None) -> None:
    figure, points = plot and new_figure(), {}
    record: dict[str, Any]
    if runs := runs_in(path):
        if plot or options.contexts:
            raise ConfigError(f"{path} is a sweep; --context and --plot take one of its runs.")
        results = _evaluate_runs(path, runs, options)
        text, record = _table(results), {"runs": list(map(_strict, results))}
    elif options.contexts:
        results = evaluate_contexts(path, options)
        text, record = _table(results), {"contexts": list(map(_strict, results))}
        points = {result["context"]: result["loss"] for result in results}
    else:
        record = _strict(result := evaluate(path, options))
        if isinstance(bins := result.pop("by_position", None), list):
            points = {(part["first"] + part["last"]) / 2: part["loss"] for part in bins}
        text = "\n\n".join(_paragraphs(result))
    if not is_first_rank():
        return
    print(json.dumps(record) if as_json else text)
    if plot and figure:
        (axes := figure.subplots()).plot(points.keys(), points.values(), marker=".")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="context" if options.contexts else "position", ylabel="loss in nats")
        axes.grid(alpha=0.3)
        save_figure(figure, plot.expanduser())


def _paragraphs(result: Scores) -> Iterator[str]:
    """The plain scores, each beside that of a constant answer, and then the tables."""
    plain = {key: x for key, x in result.items() if key not in _TABLES}
    width, lines = max(11, *(len(key.removeprefix(BASELINE)) for key in plain)), []
    for key in (key for key in plain if not key.startswith(BASELINE)):
        constant = f"  (baseline {cell(plain[BASELINE + key])})" if BASELINE + key in plain else ""
        lines.append(f"{key:<{width}} {cell(plain[key])}{constant}")
    yield "\n".join(lines)
    for key, corner in _TABLES.items():
        if isinstance(rows := result.get(key), dict) and 0 < len(rows) <= _MOST_SHOWN:
            header = [corner, *map(printable, next(iter(rows.values())))]
            yield table(header, [[printable(name), *row.values()] for name, row in rows.items()])


def _table(results: list[Scores]) -> str:
    hidden = "checkpoint", BASELINE, *_TABLES
    columns = [key for key in results[0] if not key.startswith(hidden)]
    return table(columns, [[result.get(key) for key in columns] for result in results])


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
