"""What a run would take in memory and time, from small passes on random tokens.

A config that is small enough is measured as it is. Otherwise shallower and shorter versions of it
are, and the figures are extended along straight lines.
"""

import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from revformer.data.bpe import default_vocab_size
from revformer.data.config import BPE
from revformer.errors import ConfigError
from revformer.free_memory import default_budget, format_size, free_memory
from revformer.models.config import ModelConfig
from revformer.models.slices import SNAPSHOTS
from revformer.models.stack import Stack
from revformer.registry import find_part
from revformer.reversible.auxiliary import auxiliary_losses
from revformer.reversible.budget import parse_budget
from revformer.runs.backbones.pretrained import (
    check_length,
    generates,
    shallow_model,
    with_base_dtype,
)
from revformer.runs.backbones.tokenizers import named_tokenizer
from revformer.runs.config import RunConfig
from revformer.runs.fitting import Fitting
from revformer.runs.registry import construct_model, task_class
from revformer.torch_private import TorchDispatchMode, storages_in, tree_leaves
from revformer.training.callbacks import NgramTables, Session
from revformer.training.config import TrainerConfig
from revformer.training.distributed.world import World, pick_device, tuned_process
from revformer.training.optim.optimizers import Optimizers
from revformer.training.optim.row_adagrad import RowAdagrad

LARGEST_PROBE = {"cpu": 1 << 22, "cuda": 1 << 26}  # elements of a stream


@dataclass(frozen=True)
class Estimate:
    """For one rank, in bytes and seconds."""

    device: str
    parameters: int
    state: float  # weights, gradients and the optimizer's
    activations: float
    free: int | None
    seconds: float
    steps: int | None  # at most, unless only the data can tell
    process: float | None = None  # all else that the device holds, if that is counted
    advice: str = ""  # for a run that does not fit

    @property
    def total(self) -> float:
        return self.state + self.activations + (self.process or 0)

    def __str__(self) -> str:
        total, verdict, whole = self.total, "", ""
        if self.free is not None:
            fits = "fits in" if total <= self.free else "DOES NOT FIT in"
            verdict = f", which {fits} the {format_size(self.free)} that are free"
        if self.steps:
            whole = f", so {_duration(self.seconds * self.steps)} for {self.steps:,} steps"
        rows = {
            "weights, gradients, optimizer": format_size(self.state),
            "activations": format_size(self.activations),
            "PyTorch and other libraries": self.process and format_size(self.process),
            "memory": format_size(total) + verdict,
            "step time": self.seconds and _duration(self.seconds) + whole,
        }
        lines = [
            f"Dry run: {self.parameters:,} parameters on {self.device}. Expected for each rank:"
        ]
        lines += [f"  {name:<31}{value}" for name, value in rows.items() if value]
        if self.process is None:
            lines.append(
                "Not counted: PyTorch itself, the allocator's slack, communication and validation."
            )
        return "\n".join(filter(None, [*lines, self.advice]))


def estimate(config: RunConfig) -> Estimate:
    """Reads no data and writes nothing."""
    if config.model.pretrained:
        return _estimate_pretrained(config)
    if not hasattr(task_class(config), "random_loss"):
        raise ConfigError(
            f"The task {config.task.name} has no dry run; give it a static method "
            "random_loss(model, config, batch_size, length), or try trainer.steps=1."
        )
    config, trainer = _completed(config), config.trainer
    world = World(0, 1, pick_device(trainer.device))
    precision, free = world.resolve_precision(trainer.precision), free_memory(world.device)
    probe = _Probe(config, world, precision)
    parameters, state = probe.count_state(config.model)
    # The probes are as wide as the model, so its shallowest version must fit with room to spare.
    shallow = replace(config.model, depth=min(config.model.depth, 3 * len(config.model.pattern)))
    if free is not None and 1.2 * probe.count_state(shallow)[1] > free:
        raise ConfigError(
            f"This model DOES NOT FIT: {parameters:,} parameters take about {format_size(state)} "
            f"with their gradients and optimizer, and {format_size(free)} are free. Lower "
            "model.dim, model.depth or model.vocab_size."
        )
    with tuned_process(world.device, _count_threads(trainer), trainer.deterministic):
        if config.model.memory != "auto":
            activations, a_pass, update = probe.whole(config.model.memory)
        else:
            rewound, stored = probe.whole("reversible"), probe.whole("store")
            budget = parse_budget(config.model.memory_budget) or default_budget(world.device)
            share = (
                1
                if budget > 2 * stored[0]
                else np.clip((budget - 2 * rewound[0]) / stored[0], 0, 1)
            )
            activations, a_pass, update = rewound + share * (stored - rewound)
    state = probe.count_state(config.model)[1]  # now with the optimizers' state as measured
    ranks = _count_ranks(trainer)
    return Estimate(
        f"{ranks} x {world.device.type}, {precision}",
        parameters,
        state / (ranks if trainer.strategy == "fsdp" else 1),
        activations,
        _share_of(free, world, trainer),
        *_step_and_steps(trainer, a_pass, update),
    )


def _estimate_pretrained(config: RunConfig) -> Estimate:
    """The memory is counted from the model's config. Only the time is measured."""
    from revformer.hf.lora import import_peft

    trainer, world = config.trainer, World(0, 1, pick_device(config.trainer.device))
    check_length(config := with_base_dtype(config))
    fitting = Fitting.of(config, world, _count_ranks(trainer))
    need, free = fitting.need(config), _share_of(free_memory(world.device), world, trainer)
    if config.model.lora_rank:
        import_peft()
    imported = psutil.Process().memory_info().rss if world.device.type == "cpu" else 0
    fits = free is None or need.total <= free
    with tuned_process(world.device, _count_threads(trainer), trainer.deterministic):
        a_pass = _time_pass(config, fitting, world) if fits else 0
    seconds, steps = _step_and_steps(trainer, a_pass, 0) if a_pass else (0, None)
    return Estimate(
        f"{fitting.ranks} x {world.device.type}, {fitting.precision}",
        fitting.sizes.parameters,
        need.state,
        need.activations,
        free and free + imported,
        seconds,
        steps,
        imported + need.overhead,
        "" if fits else fitting.advice(config, free or 0),
    )


def _time_pass(config: RunConfig, fitting: Fitting, world: World) -> float:
    """From unquantized models of one and three layers, on at most 1,024 tokens; 0 without those."""
    sizes, length, short = fitting.sizes, config.data.seq_len, min(config.data.seq_len, 1024)
    tokens = torch.zeros(1, short, dtype=torch.long, device=world.device)

    def seconds(depth: int) -> float:
        if (model := shallow_model(config, depth, world.device)) is None:
            return 0

        def a_pass() -> None:
            with world.autocast(fitting.precision):
                output = model(input_ids=tokens, **{"labels": tokens} if generates(config) else {})
            output[0].sum().backward()

        return min(_seconds(a_pass, world.device) for _ in range(2))

    one, three = seconds(1), seconds(min(3, sizes.depth))
    if not (one and three):
        return 0
    layer, products = max((three - one) / 2, three / 10), sizes.in_layers / sizes.depth / sizes.dim
    # Attention grows with the length, and most layers run forward once more than the probes' do.
    layers = sizes.depth * layer * 1.15 * (products + length) / (products + short)
    rows = min(config.trainer.micro_batch_size, config.trainer.batch_size)
    return rows * length / short * (max(one - layer, 0) + layers)


def _count_ranks(trainer: TrainerConfig) -> int:
    return int(os.environ.get("WORLD_SIZE", trainer.nproc))


def _count_threads(trainer: TrainerConfig) -> int:
    return trainer.threads or max(1, torch.get_num_threads() // trainer.nproc)


def _share_of(free: int | None, world: World, trainer: TrainerConfig) -> int | None:
    return free and free // (trainer.nproc if world.device.type == "cpu" else 1)


def _step_and_steps(
    trainer: TrainerConfig, a_pass: float, update: float
) -> tuple[float, int | None]:
    """The seconds of a step, and the most steps."""
    passes = math.ceil(trainer.batch_size / trainer.micro_batch_size / _count_ranks(trainer))
    seconds = passes * a_pass + update
    steps = math.ceil(60 * trainer.max_minutes / seconds) if trainer.max_minutes else None
    return seconds, min(filter(None, [steps, trainer.steps]), default=None)


@dataclass
class _Probe:
    """A measurement is [bytes of activations, seconds of a pass, seconds of an update]."""

    config: RunConfig
    world: World
    precision: str
    copies: list[float] = field(default_factory=list)  # of its weights that each optimizer keeps
    is_linear: bool = True  # whether the time is, in the length
    has_depth: bool = True  # whether model.depth is known to count its layers

    def count_state(self, settings: ModelConfig) -> tuple[int, int]:
        """The parameters, and the bytes of them, their gradients and the optimizers' state."""
        try:
            with torch.device("meta"):
                model = construct_model(replace(self.config, model=settings))
        except RuntimeError as error:
            raise ConfigError(
                f"A dry run builds the model without values, which failed ({error}); create the "
                'tensors that a constructor reads with device="cpu", or try trainer.steps=1.'
            ) from error
        stacks = [module for module in model.modules() if isinstance(module, Stack)]
        self.has_depth = bool(stacks)
        for stack in stacks:
            if stack.positions:
                stack.positions.check_length(self.config.data.seq_len)
        size = sum(parameter.nbytes for parameter in model.parameters())
        copies = chain(self.copies, repeat(2))  # until they are measured, as many as AdamW's
        for optimizer, count in zip(self._optimizers(model), copies, strict=False):
            is_sparse = isinstance(optimizer, RowAdagrad) and self._is_sparse(model)
            size += 0 if is_sparse else (1 + count) * _weight_bytes(optimizer)
        return sum(parameter.numel() for parameter in model.parameters()), round(size)

    def _is_sparse(self, model: nn.Module) -> bool:
        return self._tables(model)._can_be_sparse()

    def _tables(self, model: nn.Module) -> NgramTables:
        kind = find_part("optimizer", self.config.optim.name, "optim.name")
        return NgramTables(Session(model, self.world, self.config.trainer, self.config.optim, kind))

    def _optimizers(self, model: nn.Module) -> Optimizers:
        kind = find_part("optimizer", self.config.optim.name, "optim.name")
        with self.world.autocast(self.precision):
            return Optimizers(model, lambda model: kind(model, self.config.optim))

    def whole(self, memory: str) -> np.ndarray:
        model, trainer, length = self.config.model, self.config.trainer, self.config.data.seq_len
        batch = min(trainer.micro_batch_size, trainer.batch_size)
        if model.slice_len and (n_slices := length / model.slice_len) > 3:
            two, three = (self._at_depth(memory, 1, n * model.slice_len) for n in (2, 3))
            snapshots = (three[0] - two[0]) * (min(n_slices, SNAPSHOTS + 1) - 3)
            # Far beyond the snapshots, each slice runs forward once more, which adds a fifth.
            seconds = three[1] * n_slices / 3 * (1.2 if n_slices > 2 * SNAPSHOTS else 1)
            # Some memory is the same for any number of rows, such as the gradients of tables.
            row = self._at_depth(memory, 2, 3 * model.slice_len)[0] - three[0] if batch > 1 else 0
            size = three[0] + (batch - 1) * max(row, 0) + batch * snapshots
            return np.array([size, batch * seconds, three[2]])
        most = max(2, LARGEST_PROBE[self.world.device.type] // model.dim)
        if batch * length <= most:
            return self._at_depth(memory, batch, length)
        rows, short = max(1, most // length), min(length, most)
        halved = (rows // 2, short) if rows > 1 else (1, short // 2)
        small, large = self._at_depth(memory, *halved), self._at_depth(memory, rows, short)
        few, many = math.prod(halved), rows * short
        # At small sizes the loss may hide the stack, which needs about ten streams.
        slope = max((large[0] - small[0]) / (many - few), 10 * 4 * model.dim)
        per_token = large[1] / many
        if rows == 1 and not self.is_linear:
            per_token += max(0, per_token - small[1] / few) * (length - short) / (many - few)
        tokens = batch * length
        return np.array([large[0] + slope * (tokens - many), per_token * tokens, large[2]])

    def _at_depth(self, memory: str, batch: int, length: int) -> np.ndarray:
        depth, period = self.config.model.depth, len(self.config.model.pattern)
        if depth <= 3 * period or not self.has_depth:
            return self._measure(memory, batch, length, depth)
        one, two = (self._measure(memory, batch, length, n * period) for n in (1, 2))
        growth = np.maximum(two - one, [0, two[1] / 4, 0])  # noise must not make layers free
        return two + growth * [memory != "reversible", 1, 1] * (depth / period - 2)

    def _measure(self, memory: str, batch: int, length: int, depth: int) -> np.ndarray:
        settings = replace(self.config.model, memory=memory, depth=depth)
        if length < self.config.data.seq_len:  # with buckets as full as they will be
            settings = replace(settings, max_len=length, n_buckets=None, axial_shape=None)
        config = replace(self.config, model=settings)
        model = construct_model(config).to(self.world.device)
        with self._tables(model).training():
            return self._measure_model(model, config, batch, length)

    def _measure_model(
        self, model: nn.Module, config: RunConfig, batch: int, length: int
    ) -> np.ndarray:
        device = self.world.device
        optimizers, random_loss = self._optimizers(model), task_class(config).random_loss
        stacks = [module for module in model.modules() if isinstance(module, Stack)]
        self.is_linear = len(stacks) == 1 and stacks[0]._all_attention("is_linear")

        def a_pass(batch: int = batch, length: int = length) -> None:
            with self.world.autocast(self.precision), auxiliary_losses() as extra:
                loss = random_loss(model, config, batch, length)
            sum(extra, loss).backward()

        def update() -> None:
            for optimizer in optimizers:
                optimizer.step()

        a_pass(min(batch, 2), min(length, 512))  # builds the kernels, and allocates the gradients
        update()
        self.copies = [_state_bytes(o) / _weight_bytes(o) for o in optimizers]
        with _LiveTensors() as live:
            seconds = _seconds(a_pass, device)
        if seconds < 2 or device.type == "cuda":  # or the counting would show
            seconds = min(_seconds(a_pass, device) for _ in range(2))
        return np.array([live.peak, seconds, _seconds(update, device)])


class _LiveTensors(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = storages_in((args, kwargs))
        for key, storage in storages_in(result).items():
            if key not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self.now += change
        self.peak = max(self.peak, self.now)


def _completed(config: RunConfig) -> RunConfig:
    """With guesses for what the data would tell."""
    model, data = config.model, config.data
    if data.tokenizer == BPE:
        vocab_size = model.vocab_size or data.vocab_size or default_vocab_size(sys.maxsize)
    else:
        vocab_size = model.vocab_size or named_tokenizer(data.tokenizer).base_size
    model = replace(model, vocab_size=vocab_size, max_len=model.max_len or config.data.seq_len)
    return replace(config, model=model)


def _weight_bytes(optimizer: Optimizer) -> int:
    return sum(p.nbytes for group in optimizer.param_groups for p in group["params"]) or 1


def _state_bytes(optimizer: Optimizer) -> int:
    """Without counters, whose number does not grow with the width."""
    state = tree_leaves([*optimizer.state.values()])
    return sum(x.nbytes for x in state if isinstance(x, Tensor) and x.dim())


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    began = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - began


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("h", 3600), ("min", 60), ("s", 0)
    name, length = next(unit for unit in units if seconds >= 2 * unit[1])
    return f"{seconds / (length or 1):.3g} {name}"
