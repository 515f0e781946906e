"""`python -m revformer` lists the commands, and `python -m revformer COMMAND` runs one."""

import runpy
import sys

COMMANDS = {
    "train": "Train or fine-tune a model, or run a sweep",
    "evaluate": "Score a checkpoint, or every run of a sweep",
    "generate": "Continue or answer a prompt",
    "predict": "Write a model's prediction for each record of a file",
    "export": "Save a model for transformers or ONNX",
    "plot": "Draw the curves of runs",
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        runpy.run_module(f"revformer.{name}", run_name="__main__", alter_sys=True)
        return
    print("usage: python -m revformer.COMMAND [--help]\n")
    print("\n".join(f"  {command:<10}{purpose}" for command, purpose in COMMANDS.items()))
    if name not in ("-h", "--help"):
        sys.exit(f"\nerror: {name} is not one of these commands.")


if __name__ == "__main__":
    main()
