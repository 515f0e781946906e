"""Whether a pretrained model's run fits into memory, known before its weights are loaded.

The weights and the optimizer's state are counted. The factors for activations and for the process
are measured ones, which `benchmarks/rewind.py` holds against real runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from revformer.errors import ConfigError
from revformer.free_memory import format_size, free_memory
from revformer.kernels.head import TILE
from revformer.models.config import QUANTIZED
from revformer.reversible.budget import parse_budget
from revformer.reversible.snapshots import fewest_for_one_repeat
from revformer.runs.backbones.pretrained import generates, source_of
from revformer.runs.config import RunConfig
from revformer.training.distributed.world import World

_BITS = {"int8": 8, "nf4": 4.5}  # with a scale in fp32 for every 64 weights
_LAYER = 13  # a layer's activations and their gradients, in fp32 tensors of the stream's size
_MLP = 6  # tensors of its width, for an MLP that stays whole
_MIB = 2**20
_MARGIN = 1.15  # on settings that are offered as fitting


@dataclass(frozen=True)
class Need:
    """Of one rank on its device, in bytes."""

    state: float  # weights, gradients and the optimizer's
    activations: float
    overhead: float  # what the libraries take in a run, beyond their import

    @property
    def total(self) -> float:
        return self.state + self.activations + self.overhead


@dataclass(frozen=True)
class Fitting:
    """`sizes` are the model's `hf.sizes.Sizes`, and `precision` is not "auto"."""

    sizes: Any
    device: torch.device
    precision: str
    ranks: int = 1

    @classmethod
    def of(cls, config: RunConfig, world: World, ranks: int) -> "Fitting":
        from revformer.hf.sizes import Sizes

        sizes = Sizes.of(source_of(config), config.model, generates(config))
        return cls(sizes, world.device, world.resolve_precision(config.trainer.precision), ranks)

    def need(self, config: RunConfig) -> Need:
        depth, is_cpu = self.sizes.depth, self.device.type == "cpu"
        # On the CPU: code, compiled products, and for each layer its modules and its graph.
        overhead = 60 + 30 * (self.precision != "fp32") + depth if is_cpu else 300
        return Need(self._state(config), self._activations(config), overhead * _MIB)

    def require(self, config: RunConfig) -> None:
        """Refuses only a run that would not fit even with half the activations that we expect."""
        free, need = free_memory(self.device), self.need(config)
        if free is not None and need.state + need.activations / 2 > free:
            raise ConfigError(
                f"This run needs about {format_size(need.total)} on the {self.device.type}, and "
                f"{format_size(free)} are free. {self.advice(config, free)}"
            )

    def advice(self, config: RunConfig, free: float) -> str:
        offers = [
            f"\n  {' '.join(f'{key}={value}' for key, value in changes.items())}  "
            f"({format_size(size)})"
            for changes, size in self._offers(config, free)
        ]
        return f"These would fit:{''.join(offers)}" if offers else "Take a smaller model."

    def _offers(self, config: RunConfig, free: float) -> Iterator[tuple[dict[str, Any], float]]:
        """For each way to hold the weights, the fewest further changes. The most exact is first."""
        keys, model = config.as_keys(), config.model
        ways: list[dict[str, Any]] = [{}]
        is_sharded = config.trainer.strategy == "fsdp"
        ways += [] if model.lora_rank or is_sharded else [{"optim.name": "adamw8bit"}]
        dtypes = ["fp32", "bf16", *([] if is_sharded or self.sizes.saved_bits else QUANTIZED)]
        adapter = {} if model.lora_rank else {"model.lora_rank": 8}
        for dtype in dtypes[dtypes.index(model.base_dtype) + bool(model.lora_rank) :]:
            if dtype != "bf16" or self.precision == "bf16":
                ways.append(adapter | {"model.base_dtype": dtype})
        savings: list[dict[str, Any]] = [{}, {"model.memory": "reversible"}]
        savings.append({"trainer.micro_batch_size": 1})
        lengths = ((config.data.start_len or 256) * 2**n for n in reversed(range(23)))
        savings += [{"data.seq_len": n} for n in lengths if n < config.data.seq_len]
        for changes in ways:
            for saving in savings:
                changes = changes | {
                    key: value for key, value in saving.items() if keys[key] != value
                }
                size = self.need(RunConfig.from_keys(keys | changes)).total
                if changes and size * _MARGIN <= free:
                    yield changes, size
                    break

    def _float_bytes(self, config: RunConfig) -> int:
        from revformer.hf.weights import Placement

        keeps_bf16 = self.precision == "bf16" and self.sizes.is_saved_in_bf16
        return Placement(self.device, keeps_bf16).float_dtype(config.model).itemsize

    def _state(self, config: RunConfig) -> float:
        sizes, model, floats = self.sizes, config.model, self._float_bytes(config)
        bits = sizes.saved_bits or _BITS.get(model.base_dtype, 8 * floats)
        weights = sizes.quantized * bits / 8 + (sizes.parameters - sizes.quantized) * floats
        trained = sizes.adapter * model.lora_rank if model.lora_rank else sizes.parameters
        in_tables = 0 if model.lora_rank else sizes.embeddings
        moments = {"adamw8bit": 2, "muon": 4}.get(config.optim.name, 8)
        learning = 4 * trained + moments * (trained - in_tables) + 8 * in_tables
        total = weights + learning + 4 * trained * bool(model.lora_rank)
        if self.ranks == 1:
            return total
        if config.trainer.strategy == "ddp":
            return total + 4 * trained  # its buckets
        gathered = 2 * floats * (sizes.embeddings + 2 * sizes.in_layers / sizes.depth)
        return max(total / self.ranks + gathered, weights * (self.device.type == "cpu"))

    def _activations(self, config: RunConfig) -> float:
        from revformer.hf.pretrained import longest_packed

        sizes, model, trainer = self.sizes, config.model, config.trainer
        length = config.data.seq_len
        rows = min(trainer.micro_batch_size, trainer.batch_size)
        tokens, floats = rows * length, self._float_bytes(config)
        products = 2 if floats == 2 or self.precision != "fp32" else 4
        mlp = _MLP * tokens * sizes.width * products
        layer = _LAYER * tokens * sizes.dim * (2 + products / 2) + mlp * sizes.is_mlp_whole
        if model.memory == "store":
            held = sizes.depth * (layer / 2 + mlp * 2 / 3)
        else:
            count = model.snapshots or fewest_for_one_repeat(sizes.depth)
            count = sizes.depth if model.memory == "auto" else min(count, sizes.depth)
            held = (count + 1) * tokens * sizes.dim * floats
            held = min(held, parse_budget(model.memory_budget) or held)
        is_packed = config.data.isolate_documents and config.task.name == "lm"
        mask = (
            tokens
            * length
            * (1 + products)
            * (is_packed and length <= longest_packed(sizes.dim, self.device))
        )
        tile = TILE["cpu" if self.device.type == "cpu" else "other"]
        head = products * min(tile, tokens * tile**0.5) + 4 * 4 * tokens * sizes.dim
        # A layer's weights in the dtype of the products, if they are not held in it.
        is_converted = products != floats or model.base_dtype in QUANTIZED
        weights = sizes.in_layers / sizes.depth * products * is_converted
        # Beside the sum so far, the head and the embeddings each make a whole gradient.
        whole_gradients = 0 if model.lora_rank else 8 * sizes.head
        return held + mask + max(layer + weights, head) + whole_gradients
