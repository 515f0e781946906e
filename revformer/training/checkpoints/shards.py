"""Tensors in one file or in a file for each rank, which holds some rows of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from revformer.reversible.gathering import gather_padded
from revformer.torch_private import is_sharded
from revformer.training.distributed.world import World


@dataclass
class StoredTensor:
    """Stands for a tensor on disk. Slicing it reads those rows, from whichever files hold them."""

    name: str
    parts: list[tuple[Path, list[int]]] = field(default_factory=list)  # with their shapes

    @property
    def shape(self) -> torch.Size:
        first = self.parts[0][1]
        return torch.Size(first and [sum(shape[0] for _, shape in self.parts), *first[1:]])

    def __getitem__(self, rows: Any) -> Tensor:
        """`rows` is a slice, or `...` for the whole."""
        if not self.shape or not self.shape.numel():  # which safetensors cannot slice
            return self._read(self.parts[0][0], None).view(self.shape)[rows]
        start, stop, _ = (slice(None) if rows is ... else rows).indices(self.shape[0])
        pieces = []
        for path, (count, *_) in self.parts:
            if max(start, 0) < min(stop, count):
                pieces.append(self._read(path, slice(max(start, 0), min(stop, count))))
            start, stop = start - count, stop - count
        if not pieces:
            return self[:1][:0]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _read(self, path: Path, rows: slice | None) -> Tensor:
        """A copy, and the file is closed again, since its mapped pages would count as memory."""
        with safe_open(path, "pt") as file:
            return (file.get_slice(self.name)[rows] if rows else file.get_tensor(self.name)).clone()


def stored_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    """`paths` are in the order of their ranks."""
    found: dict[str, StoredTensor] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                parts = found.setdefault(name, StoredTensor(name)).parts
                parts.append((path, file.get_slice(name).get_shape()))
    return found


def own_files(
    files: Mapping[str, Mapping[str, Any]], world: World, are_sharded: bool
) -> dict[str, dict[str, Tensor]]:
    """What this rank writes: its rows of what is sharded, and on rank 0 all else. All must call."""
    own: dict[str, dict[str, Tensor]] = {}
    for file, tensors in files.items() if are_sharded or world.rank == 0 else ():
        if are_sharded:
            file = file.replace(".", f"-{world.rank:05d}-of-{world.size:05d}.")
        own[file], storages = {}, set()
        for name, tensor in sorted(tensors.items()):
            tensor = tensor.detach()
            if is_sharded(tensor) and tensor.placements[0].is_shard(0):
                own[file][name] = tensor.to_local().cpu().contiguous()
                continue
            whole = gathered(tensor)
            if world.rank == 0:
                whole = whole.cpu().contiguous()
                is_shared = (storage := whole.untyped_storage().data_ptr()) in storages
                own[file][name] = whole.clone() if is_shared else whole  # as safetensors wants it
                storages.add(storage)
    return own


def gathered(tensor: Any) -> Tensor:
    """All rows of a tensor that FSDP may have sharded. All ranks must call.

    `full_tensor` would take a coalesced all-gather, which is open to the race in gloo that
    `parallel.py` describes.
    """
    if not is_sharded(tensor):
        return tensor
    mesh = tensor.device_mesh
    if mesh.ndim > 1 or not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    count = -(-len(tensor) // mesh.size())
    parts = gather_padded(tensor.to_local(), count, mesh.get_group())
    return parts.flatten(0, 1)[: len(tensor)]


def shard_like(parameter: Any, source: Tensor | StoredTensor) -> Tensor:
    """If `parameter` is sharded and `source` has a row for each of its rows, this rank's rows.
    Otherwise all of `source`.
    """
    if not is_sharded(parameter) or is_sharded(source):
        return source[...]
    if source.shape not in (parameter.shape, (len(parameter), 1)):
        return source[...]
    from torch.distributed.tensor import DTensor

    mesh = parameter.device_mesh
    count = -(-len(parameter) // mesh.size())  # as `torch.chunk` cuts, and so FSDP
    rows = source[mesh.get_local_rank() * count : (mesh.get_local_rank() + 1) * count]
    whole = torch.empty(source.shape, device="meta")
    layout: Any = {"shape": whole.shape, "stride": whole.stride()}
    return DTensor.from_local(rows.to(parameter.device), mesh, parameter.placements, **layout)
