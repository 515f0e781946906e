"""Apply a checkpoint to records, and write one line of JSON for each, in their order."""

import argparse
from pathlib import Path

from revformer.cli.console import add_import_flag, add_model_flags, add_reading_flags, run_command
from revformer.runs.predict import PredictionOptions, predict
from revformer.training.distributed.world import is_first_rank


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.predict", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a checkpoint or a run")
    add("--data", required=True, metavar="PATH", help="a file, a folder or a glob")
    add("--output", required=True, type=Path, metavar="FILE", help="receives the JSON Lines")
    add("--embeddings", action="store_true", help="add the mean of the last hidden states")
    add_reading_flags(parser)
    add_model_flags(parser)
    add_import_flag(parser)
    flags = vars(parser.parse_args())
    path, flags["output"] = flags.pop("path").expanduser(), flags["output"].expanduser()
    run_command(lambda: _run(path, PredictionOptions(**flags)))


def _run(path: Path, options: PredictionOptions) -> None:
    count = predict(path, options)
    if is_first_rank():
        print(f"{options.output}: {count:,} records")
