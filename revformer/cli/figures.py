"""Make and save the commands' plots."""

from pathlib import Path
from typing import Any

from revformer.errors import RevformerError


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RevformerError("Plots need matplotlib: pip install matplotlib.") from None
    return Figure(figsize=(5.5, 4), layout="constrained")


def save_figure(figure: Any, output: Path) -> None:
    try:
        figure.savefig(output, dpi=130)
    except (OSError, ValueError) as error:
        raise RevformerError(f"{output} cannot be written: {error}") from None
