"""Draw the training and validation curves of runs or of a sweep into an image."""

import argparse
from pathlib import Path

from revformer.cli.console import run_command
from revformer.cli.figures import new_figure, save_figure
from revformer.errors import RevformerError
from revformer.runs.sweep import labels_by_settings, runs_in
from revformer.training.callbacks.ngram_tables import CLEARED
from revformer.training.reporting.metrics import read_metrics

_AXES = {"steps": ("step", "step"), "time": ("train/seconds", "seconds")}  # a key and a label


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.plot", description=__doc__)
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="DIR", help="runs or sweeps")
    add("-o", "--output", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf file")
    add("--metric", action="append", metavar="KEY", help="a key of metrics.jsonl; may be repeated")
    add("--against", choices=_AXES, default="steps", help="what the horizontal axis shows")
    flags = parser.parse_args()
    run_command(lambda: _plot(flags.paths, flags.metric, flags.output, flags.against))


def _plot(paths: list[Path], metrics: list[str] | None, output: Path, against: str) -> None:
    figure, logs = new_figure(), dict[Path, list[dict]]()
    of_sweeps: dict[Path, str] = {}
    for path in paths:
        of_sweeps |= (below := runs_in(path))
        found = {run: read_metrics(run) for run in below or [path]}
        if not any(found.values()):
            raise RevformerError(f"{path} holds no metrics.jsonl; give a run or a sweep directory.")
        logs |= {run: rows for run, rows in found.items() if rows}
    are_distinct = len(set(of_sweeps.values())) == len(of_sweeps)
    are_told_apart = are_distinct and of_sweeps.keys() >= logs.keys()
    labels = of_sweeps if are_told_apart else labels_by_settings([*logs])
    curves = [(labels.get(run, str(run)), rows) for run, rows in logs.items()]
    x_key, x_label = _AXES[against]
    for label, rows in curves:
        if not any(x_key in row for row in rows):
            raise RevformerError(f"{label} has not logged its time; use --against steps.")
    keys = {key for _, rows in curves for row in rows for key in row}
    validation = [key for key in ("val/bpb", "val/loss") if key in keys]
    metrics = metrics or ["train/loss", *validation[:1]]
    for metric in set(metrics) - keys:
        raise RevformerError(f"No run has logged {metric}; use one of {', '.join(sorted(keys))}.")

    marks = []
    figure.set_size_inches(5.5 * len(metrics), 4 + 0.2 * len(curves))
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        lines = []
        for _, rows in curves:
            logged = [row for row in rows if row.get(metric) is not None and x_key in row]
            steps, values = [row[x_key] for row in logged], [row[metric] for row in logged]
            lines += axes.plot(steps, values, marker="." if len(logged) < 30 else None)
            for row in (row for row in rows if row.get(CLEARED) and x_key in row):
                marks = [axes.axvline(row[x_key], color=lines[-1].get_color(), ls=":", lw=1)]
        axes.set(xlabel=x_label, ylabel=metric)
        axes.grid(alpha=0.3)
    names = [label for label, _ in curves] + ["n-gram tables cleared"] * len(marks)
    legend = figure.legend(lines + marks, names, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, output)
    print(output)
