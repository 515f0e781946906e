"""The files of weights in a model's folder: read as maps, and written a tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

SINGLE_FILE = "model.safetensors"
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
        file.with_suffix(".safetensors").name.removeprefix("pytorch_"): load_state_dict(file)
        for file in weight_files(folder)
    }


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
        data = tensor.detach().to("cpu", like.dtype).reshape(like.shape).contiguous()
        with path.open("r+b") as file:
            file.seek(start)
            file.write(data.view(-1).view(torch.uint8).numpy().data)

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
