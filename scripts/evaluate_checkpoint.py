"""The same as `python -m revformer.evaluate`."""

from revformer.evaluate import main

if __name__ == "__main__":
    main()
