"""python -m revformer.train [+experiment=NAME] [key=value ...]; add -m for a sweep."""

from revformer.cli import hydra_app
from revformer.cli.console import run_command


def main() -> None:
    run_command(hydra_app.main)


if __name__ == "__main__":
    main()
