"""Train on the duplication task with 4 hashes, and print the accuracy beside the paper's."""

import argparse
import subprocess
import sys
from pathlib import Path

from revformer.cli.console import run_command, table
from revformer.runs.evaluate import EvaluationOptions, evaluate

PUBLISHED = {8: 100.0, 4: 99.9, 2: 99.4, 1: 91.9}  # Kitaev et al. 2020, Table 2, row LSH-4


def report(run: Path) -> None:
    results = [evaluate(run, EvaluationOptions(n_hashes=n)) for n in PUBLISHED]
    rows = [
        ["published, 150,000 steps", *(f"{value:.1f}" for value in PUBLISHED.values())],
        [f"ours, {results[0]['step']:,} steps", *(f"{100 * r['accuracy']:.2f}" for r in results)],
    ]
    print(table(["accuracy in %", *(f"LSH-{n}" for n in PUBLISHED)], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/duplication"))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for revformer.train")
    flags = parser.parse_args()
    arguments = ["+experiment=duplication", f"hydra.run.dir={flags.output}", *flags.overrides]
    if status := subprocess.call([sys.executable, "-m", "revformer.train", *arguments]):
        sys.exit(status)
    run_command(lambda: report(flags.output))


if __name__ == "__main__":
    main()
