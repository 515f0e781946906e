"""A `Task` over torch Datasets."""

import hashlib
import itertools
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from revformer.data.sampling import mix, shuffled
from revformer.errors import DataError, InputTypeError, require_at_least, require_at_most
from revformer.reversible.replay.repetition import sample
from revformer.torch_private import end_workers, tree_leaves
from revformer.training.distributed.signals import STOP_SIGNALS
from revformer.training.task import Task


class DatasetTask(Task):
    """Trains on `train` in a new order in each epoch, and validates on all of `val`.

    The generators of torch, NumPy and Python are seeded for each example. So random augmentation is
    the same with any number of workers and ranks, and after a resume.

    Args:
        train: Anything with a length and integer indices.
        val: The same, or None.
        loss: `loss(model, batch)` returns the summed loss and the number of terms in that sum.
        collate: Makes a batch from a list of examples; torch's `default_collate` by default.
        workers: Processes on each rank that load training batches ahead.
        fingerprint: Identifies the data. By default, its lengths and a few examples do.

    Examples:
        >>> def loss(model, batch):
        ...     errors = model(batch[0]) - batch[1]
        ...     return errors.square().sum(), errors.numel()
        >>> data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
        >>> task = revformer.DatasetTask(data, data, loss)
    """

    _loader: "_Loader | None" = None

    def __init__(
        self,
        train: Any,
        val: Any,
        loss: Callable[[Any, Any], tuple[Tensor, Tensor | int]],
        collate: Callable[[list[Any]], Any] | None = None,
        *,
        workers: int = 0,
        fingerprint: str | None = None,
    ) -> None:
        _check_dataset("train", train)
        _check_dataset("val", val := () if val is None else val)
        if len(train) == 0:
            raise DataError("The training dataset is empty; give it at least one example.")
        require_at_least(0, workers=workers)
        require_at_most(256, workers=workers)
        self._train = _Batches(train, collate or default_collate, seed=0, workers=workers)
        self._val, self._loss = _Batches(val, collate or default_collate, seed=None), loss
        if fingerprint is None:
            fingerprint = f"{self._train.digest()}-{self._val.digest()}"
        self.fingerprint = str(fingerprint)

    def train_batch(self, indices: range) -> Any:
        return self._loader.get(indices) if self._loader else self._train[indices]

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | int]:
        return self._loss(model, batch)

    def train_size(self) -> int:
        return len(self._train.dataset)

    def val_size(self) -> int:
        return len(self._val.dataset)

    def val_batch(self, indices: range) -> Any:
        return self._val[indices]

    @contextmanager
    def _planned(self, seed: int, upcoming: Iterator[range]) -> Iterator[None]:
        self._train = replace(self._train, seed=seed)
        self._loader = _Loader(self._train, upcoming) if self._train.workers else None
        try:
            yield
        finally:
            if self._loader:
                self._loader.close()
            self._loader = None


@dataclass(frozen=True)
class _Batches(Dataset):
    """Maps places to their batch: in an endless shuffled order or, without a seed, as they are."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int | None
    workers: int = 0

    def __getitem__(self, places: range) -> Any:
        with _keeping_generators():
            return self.collate([self._example(place) for place in places])

    def _example(self, place: int) -> Any:
        seed = mix(place) if self.seed is None else mix(self.seed, place, 1)
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        size = len(self.dataset)
        return self.dataset[place if self.seed is None else shuffled(place, size, self.seed)]

    def digest(self) -> str:
        """Of a few numbers from each of a few examples, too coarse for a processor to matter."""
        size, in_order, parts = len(self.dataset), replace(self, seed=None), []
        for place in sorted({number * (size - 1) // 7 for number in range(8)} if size else ()):
            for leaf in tree_leaves(in_order[range(place, place + 1)]):
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                    leaf = torch.from_numpy(leaf.astype(np.float64))
                if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                    few = sample(leaf, 16)
                    leaf = leaf.shape, (few.bfloat16() if few.is_floating_point() else few).tolist()
                parts.append(leaf if isinstance(leaf, int | str | bytes | tuple) else None)
        return f"{size}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


class _Loader:
    """Has workers load the batches that are to come. Any other is loaded here."""

    def __init__(self, batches: _Batches, upcoming: Iterator[range]) -> None:
        self._batches = batches
        self._upcoming, sampler = itertools.tee(upcoming)
        self._next = next(self._upcoming, None)
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            num_workers=batches.workers,
            collate_fn=_unchanged,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),
        )
        self._loaded = iter(loader)

    def get(self, places: range) -> Any:
        if places != self._next:
            return self._batches[places]
        self._next = next(self._upcoming, None)
        return next(self._loaded)

    def close(self) -> None:
        """A traceback may keep the loader alive, and its workers ignore the signal at exit."""
        end_workers(self._loaded)


def _unchanged(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker: int) -> None:
    """Schedulers signal every process of a job, and the rank must still finish its step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _keeping_generators() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _check_dataset(name: str, dataset: Any) -> None:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not is_indexed:
        raise InputTypeError(
            f"{name} is a {type(dataset).__name__}, but an exact resume needs examples by their "
            "number; pass a Dataset with __len__ and __getitem__."
        )
