"""python -m revformer.generate DIR --prompt TEXT; --help lists the flags."""

from revformer.cli.generate import main

if __name__ == "__main__":
    main()
