"""The README's plots, from the figures that speed.py has gathered."""

from pathlib import Path
from statistics import median
from typing import Any

from cases import CHECKPOINTED

_COLOURS = {"LSH": "#0b6fb8", "FAVOR+": "#d95f02", "LSH, checkpoint": "#6a51a3"}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.5, 3.8), layout="constrained")
    peers, lengths, depths = figure.subplots(1, 3, width_ratios=[1.3, 1, 1])
    _peers(peers, [row for row in results.get("peers", []) if row["seconds"] and row["mib"]])

    timed = [r for s in ("peers", "length", "long") for r in results.get(s, []) if r["seconds"]]
    precision = timed[-1]["precision"] if timed else None
    for name in CHECKPOINTED, "FAVOR+", "LSH":
        rows = [row for row in timed if (row["model"], row["precision"]) == (name, precision)]
        _line(lengths, name, {row["length"] / 1024: median(row["seconds"]) for row in rows})
    lengths.set(title="Time by length", xlabel="tokens / 1,024", ylabel="seconds")

    for name in "LSH, store", "LSH, checkpoint", "LSH":
        rows = [row for row in results.get("modes", []) if row["model"] == name and row["mib"]]
        _line(depths, name, {row["depth"]: row["mib"] for row in rows})
    depths.set(title="Memory by depth", xlabel="layers", ylabel="MiB of activations")

    for axes in lengths, depths:
        axes.set_ylim(0, 1.3 * axes.get_ylim()[1])  # with room for the legend
        if axes.lines:
            axes.legend(frameon=False, loc="upper left", fontsize=9)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "revformer"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _peers(axes: Any, rows: list[dict[str, Any]]) -> None:
    rows = [row for row in rows if row["precision"] == rows[0]["precision"]]
    rows.sort(key=lambda row: -median(row["seconds"]))
    times = [median(row["seconds"]) for row in rows]
    colours = [_COLOURS.get(row["model"], "#999999") for row in rows]
    bars = axes.barh([row["model"] for row in rows], times, color=colours)
    axes.bar_label(bars, [f" {row['mib']:,.0f} MiB" for row in rows], fontsize=9)
    axes.set(title="Time and memory at 4,096 tokens", xlabel="seconds")
    axes.margins(x=0.3)


def _line(axes: Any, name: str, points: dict[float, float]) -> None:
    if points:
        xs, ys = zip(*sorted(points.items()), strict=True)
        axes.plot(xs, ys, marker="o", label=name, color=_COLOURS.get(name, "#999999"))
