"""python -m revformer.export DIR --format onnx; --help lists the flags."""

from revformer.cli.export import main

if __name__ == "__main__":
    main()
