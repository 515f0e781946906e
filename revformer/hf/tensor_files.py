"""The files of weights in a model's folder: left where they are, or written a tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from revformer.errors import CheckpointError
from revformer.streaming.files import Stored, WeightsFile, reading
from revformer.streaming.tensor import StreamedTensor
from revformer.torch_private import offset_in_file

SINGLE_FILE = "model.safetensors"
_PIECE = 1 << 23  # numbers that are written at a time
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load."""
    for name in SINGLE_FILE, "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            names = json.loads(index.read_bytes())["weight_map"].values()
            return [folder / name for name in sorted({*names})]
    return []


def read_shards(folder: Path) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file, by the name that the file would have in the safetensors format."""
    return {
        file.with_suffix(".safetensors").name.removeprefix("pytorch_"): open_tensors(file)
        for file in weight_files(folder)
    }


def open_tensors(path: Path) -> dict[str, Tensor]:
    """They stay in the file, unless it has PyTorch's oldest format, which only small models do."""
    file = WeightsFile(path)
    try:
        with reading([file]):
            if path.suffix == ".safetensors":
                return _in_safetensors(file)
            return _in_archive(file) if is_zipfile(path) else load_state_dict(path)
    except (SafetensorError, OSError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is missing, cut short or damaged ({error}); copy or download it again."
        ) from None


def _in_safetensors(file: WeightsFile) -> dict[str, Tensor]:
    # The library checks the header against the file, but does not say where a tensor is.
    with safe_open(file.path, "pt", backend="pread") as checked, file.path.open("rb") as raw:
        names = checked.keys()
        header = json.loads(raw.read(size := int.from_bytes(raw.read(8), "little")))
    tensors: dict[str, Tensor] = {}
    for name, entry in ((name, header[name]) for name in names):
        like = torch.empty(entry["shape"], dtype=str_to_torch_dtype[entry["dtype"]], device="meta")
        start = 8 + size + entry["data_offsets"][0]
        tensors[name] = StreamedTensor(Stored(file, start, like.dtype, like.numel()), like)
    return tensors


def _in_archive(file: WeightsFile) -> dict[str, Tensor]:
    """`torch.save` writes a zip archive without compression."""
    tensors: dict[str, Tensor] = {}
    for name, like in load_state_dict(file.path, map_location="meta").items():
        count = like.untyped_storage().nbytes() // like.itemsize
        tensors[name] = StreamedTensor(Stored(file, offset_in_file(like), like.dtype, count), like)
    return tensors


class ShardWriter:
    """Writes safetensors files whose tensors arrive in any order. That library needs all of a
    file's tensors in memory at once.

    Args:
        layout: For each file, tensors with the names, shapes and dtypes of those that will come.
    """

    def __init__(self, folder: Path, layout: Mapping[str, Mapping[str, Tensor]]) -> None:
        self.pending: dict[str, Tensor] = {}  # what `layout` has for those not yet written
        self._places: dict[str, tuple[Path, int]] = {}
        for name, tensors in layout.items():
            self._begin(folder / name, tensors)
        if [*layout] != [SINGLE_FILE]:
            index = {
                "metadata": {"total_size": sum(x.nbytes for x in self.pending.values())},
                "weight_map": {key: path.name for key, (path, _) in sorted(self._places.items())},
            }
            (folder / f"{SINGLE_FILE}.index.json").write_text(json.dumps(index, indent=2))

    def write(self, name: str, tensor: Tensor) -> None:
        like, (path, start) = self.pending.pop(name), self._places[name]
        numbers = tensor.detach().reshape(like.numel())
        with path.open("r+b") as file:
            file.seek(start)
            for piece in numbers.split(_PIECE):
                data = torch.empty(len(piece), dtype=like.dtype, device="cpu").copy_(piece)
                file.write(data.view(torch.uint8).numpy().data)

    def _begin(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        """The widest dtypes come first, which aligns every tensor."""
        entries, starts, end = {}, {}, 0
        for name, x in sorted(tensors.items(), key=lambda pair: (-pair[1].itemsize, pair[0])):
            starts[name], end = end, end + x.nbytes
            kind = {"dtype": _DTYPE_NAMES[x.dtype], "shape": [*x.shape]}
            entries[name] = kind | {"data_offsets": [starts[name], end]}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        self._places |= {name: (path, 8 + len(header) + start) for name, start in starts.items()}
        self.pending |= tensors
