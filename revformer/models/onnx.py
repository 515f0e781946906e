"""Export a model to ONNX, for any batch size and length, and check the file in onnxruntime."""

import importlib.util
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from revformer.drafts import publish
from revformer.errors import ConfigError, UnsupportedError
from revformer.models.encoder_decoder import EncoderDecoder

# Rounding alone gives about 1e-6. It can also move a token to another of LSH's buckets.
_LARGEST_ERROR = 0.02


@runtime_checkable
class _ReadsTokens(Protocol):
    longest_input: float

    def prepare_for_tracing(self) -> None: ...

    def random_input(self, batch: int, length: int) -> Tensor: ...


def export_onnx(model: Any, path: Path, with_mask: bool) -> float:
    """Returns the relative error of the logits, on inputs of other sizes than the traced ones.

    A pretrained model has its adapter merged in, for good.
    """
    if not all(map(importlib.util.find_spec, ["onnxscript", "onnxruntime"])):
        raise ConfigError("ONNX needs further packages; run: pip install 'revformer[onnx]'")
    if not (isinstance(model, _ReadsTokens) and isinstance(model, nn.Module)):
        raise UnsupportedError(
            f"The inputs of a {type(model).__name__} are not known here; pass revformer.load(DIR) "
            "and an example to torch.onnx.export."
        )
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"{path} cannot be written; give --output a file in an existing folder.")
    if path.suffix != ".onnx":  # other suffixes choose formats that onnxruntime does not read
        raise ConfigError(f"{path} must end in .onnx; give --output such a name.")
    model.prepare_for_tracing()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
        draft = Path(scratch, path.name)
        _trace(model, _examples(model, 2, 37, with_mask)).save(draft)
        error = _error(model, draft, _examples(model, 3, 300, with_mask))
        if not error <= _LARGEST_ERROR:
            raise UnsupportedError(
                f"The exported model is {error:.0%} off at another length, so nothing was written. "
                "A layer of yours may decide something in Python by the length or by values."
            )
        for file in Path(scratch).iterdir():  # above 2 GB, the weights are a second file
            publish(file, path.with_name(file.name))
    return error


@torch.random.fork_rng([])
def _examples(model: Any, batch: int, length: int, with_mask: bool) -> dict[str, Tensor]:
    torch.default_generator.manual_seed(0)
    most = model.longest_input - (batch == 2)  # the traced length differs from the checked one
    sides = [("tokens", "mask", length)]
    if isinstance(model, EncoderDecoder):
        sides.insert(0, ("source", "source_mask", length + 5))
    inputs = {}
    for tokens, mask, size in sides:
        inputs[tokens] = model.random_input(batch, int(max(1, min(size, most))))
        if with_mask:
            inputs[mask] = torch.rand(inputs[tokens].shape[:2]) < 0.8
    return inputs


def _trace(model: nn.Module, inputs: dict[str, Tensor]) -> Any:
    axes = {
        name: {0: "batch", 1: "source_length" if name.startswith("source") else "length"}
        for name in inputs
    }
    if getattr(model.config, "template", None):  # which takes rows of one length
        axes = {name: {0: "batch"} for name in inputs}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists what torchvision would add
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                model, kwargs=inputs, dynamic_shapes=axes, output_names=["logits"], verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"A layer of this model cannot be exported: {cause}") from error
    assert program is not None
    if definition := getattr(getattr(model, "tokenizer", None), "definition", None):
        program.model.metadata_props["tokenizer.json"] = definition
    return program


def _error(model: nn.Module, path: Path, inputs: dict[str, Tensor]) -> float:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    except Exception as error:  # its errors have no common class
        raise UnsupportedError(f"The exported model fails in onnxruntime: {error}") from error
    with torch.no_grad():
        expected = model(**inputs)
    return float((torch.from_numpy(logits) - expected).norm() / expected.norm())
