"""python -m revformer.train [+experiment=NAME] [key=value ...]; add -m for a sweep."""

from revformer.cli.train import main

if __name__ == "__main__":
    main()
