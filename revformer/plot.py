"""python -m revformer.plot DIR; --help lists the flags."""

from revformer.cli.plot import main

if __name__ == "__main__":
    main()
