"""Write the model in a checkpoint in a format that other programs run."""

import argparse
from pathlib import Path

from revformer.cli.console import add_checkpoint_flags, add_import_flag, run_command
from revformer.errors import ConfigError
from revformer.models.onnx import export_onnx
from revformer.runs.load import load
from revformer.runs.registry import import_modules


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.export", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a checkpoint or a run")
    add("--format", choices=["onnx", "transformers", "peft"], required=True)
    add("--output", type=Path, metavar="PATH", help="DIR/model.onnx or DIR/FORMAT by default")
    add_checkpoint_flags(parser)
    add("--mask", action="store_true", help="for ONNX: also take a mask, True at real tokens")
    add_import_flag(parser)
    flags = parser.parse_args()
    run_command(lambda: (_to_onnx if flags.format == "onnx" else _to_folder)(flags))


def _to_onnx(flags: argparse.Namespace) -> None:
    import_modules(flags.imports)
    output = (flags.output or flags.path / "model.onnx").expanduser()
    error = export_onnx(load(flags.path, best=flags.best), output, flags.mask)
    print(f"{output}: in onnxruntime, its logits have a relative error of {error:.1e}.")


def _to_folder(flags: argparse.Namespace) -> None:
    if flags.mask:
        raise ConfigError("A transformers model always takes an attention_mask; leave out --mask.")
    from revformer.hf.export import export_peft, export_transformers

    import_modules(flags.imports)
    output = (flags.output or flags.path / flags.format).expanduser()
    export = export_peft if flags.format == "peft" else export_transformers
    error = export(load(flags.path, best=flags.best), output)
    print(f"{output}: in {flags.format}, its logits have a relative error of {error:.1e}.")
