"""python -m revformer.evaluate DIR; --help lists the flags."""

from revformer.cli.evaluate import main

if __name__ == "__main__":
    main()
