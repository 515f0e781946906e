"""A transformers model. Only a run with one imports transformers, so the imports are local."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from revformer.data.chats import holds_chats
from revformer.data.corpus import Corpus
from revformer.data.tokenizer import Tokenizer
from revformer.errors import ConfigError
from revformer.free_memory import free_memory
from revformer.models.config import QUANTIZED, ModelConfig
from revformer.models.readouts import Readout, Tags
from revformer.patching import without_logs
from revformer.reversible.snapshots import extra_passes, fewest_for_one_repeat
from revformer.rewinding import rewind
from revformer.runs.backbones.base import Backbone, Build, Depth, Labelled, Plan, SpecialTokens
from revformer.runs.config import RULES
from revformer.runs.layers import Layer, Rank
from revformer.training.checkpoints.format import Checkpoint
from revformer.training.distributed.world import has_bf16, pick_device
from revformer.training.probing import ZeroWeights

logger = logging.getLogger(__name__)

_MOST_FOR_WEIGHTS = 0.75  # of the free memory
_CHEAP = 24 << 20  # numbers in the snapshots of a model on disk
_DEFAULTS = {
    "model.fast_kernels": True,
    "data.isolate_documents": True,
    "trainer.steps": 200,
    "trainer.batch_size": 8,
    "trainer.micro_batch_size": 1,
    "trainer.eval_every": 50,
    "trainer.eval_tokens": 8192,
    "trainer.save_every": 50,
    "trainer.log_every": 1,
    "optim.name": "adamw",
    "optim.weight_decay": 0.0,
    "optim.beta2": 0.999,
    "optim.warmup_steps": 5,
}
_ONLY_FOR_OURS = {key for key in RULES if key.startswith("model.") and not RULES[key].of_pretrained}
_ONLY_FOR_OURS |= {"optim.embedding_lr_ratio", "optim.ngram_lr_ratio", "optim.clear_ngrams"}


class PretrainedBackbone(Backbone):
    has_weights = True
    unused_keys = frozenset(_ONLY_FOR_OURS)

    @staticmethod
    def layers(values: Mapping[str, Any]) -> Iterator[Layer]:
        from revformer.hf.body import longest_input
        from revformer.hf.hub import Source

        source, reason = (
            Source.find(values["model.pretrained"], values["model.revision"]),
            "model.pretrained",
        )
        yield Layer(Rank.FACT, reason, {"model.revision": source.revision})
        has_lora = bool(values["model.lora_rank"])
        own = {
            "data.seq_len": min(1024, longest_input(source) or 1024),
            "optim.lr": 3e-4 if has_lora else 2e-5,
            "model.base_dtype": "bf16" if has_lora and _keeps_bf16(values, source) else "fp32",
        }
        if not (values["model.snapshots"] or values["trainer.strategy"] == "fsdp"):
            own["model.memory"] = "auto"
        yield Layer(Rank.BACKBONE, reason, _DEFAULTS | own)
        reading = (values[f"data.{name}"] for name in ("path", "format", "encoding", "text_field"))
        if values["task.name"] == "lm" and holds_chats(*reading):
            yield Layer(Rank.FACT, "the conversations in data.path", {"task.name": "chat"})

    def check(self, stated: Mapping[str, Any]) -> None:
        model, data, trainer = self.config.model, self.config.data, self.config.trainer
        if self.role is None:
            name = self.config.task.name
            raise ConfigError(f"task={name} has no use for model.pretrained; unset it.")
        for key in sorted(
            key for key in stated.keys() & _ONLY_FOR_OURS if stated[key] not in ([], None)
        ):
            raise ConfigError(
                f"{key} has no effect on a pretrained model; leave it out, or the group or "
                "experiment that sets it."
            )
        for key, is_read, condition in (
            ("model.snapshots", model.memory == "reversible", "model.memory=reversible"),
            ("model.memory_budget", model.memory == "auto", "model.memory=auto"),
            ("model.trained_tokens", model.lora_rank, "model.lora_rank"),
        ):
            if stated.get(key) and not is_read:
                raise ConfigError(
                    f"{key} has no effect without {condition}; set that, or unset it."
                )
        if data.tokenizer or data.separator:
            key = "data.tokenizer" if data.tokenizer else "data.separator"
            raise ConfigError(f"A pretrained model brings its own tokenizer; unset {key}.")
        if trainer.sequence_ranks > 1:
            raise ConfigError(
                "trainer.sequence_ranks does not go with model.pretrained; unset one."
            )
        if model.weights == "disk" and not self.on_disk():
            raise ConfigError(
                "model.weights=disk goes neither with trainer.strategy=fsdp nor with a model that "
                "another library than bitsandbytes has quantized; use model.weights=auto."
            )
        if model.base_dtype in QUANTIZED and trainer.strategy == "fsdp":
            raise ConfigError(
                f"FSDP cannot shard model.base_dtype={model.base_dtype}; use bf16, or "
                "trainer.strategy=ddp."
            )

    def tokenizer(self, start: Checkpoint | None) -> Tokenizer:
        from revformer.hf.tokenizers import ChatTokenizer, FramingTokenizer, PretrainedTokenizer

        kinds: dict[Any, Any] = {"chat model": ChatTokenizer, "language model": PretrainedTokenizer}
        return kinds.get(self.role, FramingTokenizer)(self._source)

    def layers_for_data(
        self, tokenizer: Tokenizer | None, special: SpecialTokens | None, corpus: Corpus | None
    ) -> list[Layer]:
        from revformer.hf.body import longest_input

        length, most = self.config.data.seq_len, longest_input(self._source)
        if length > (most or math.inf):
            raise ConfigError(
                f"{self.config.model.pretrained} has positions for {most} tokens, fewer than "
                f"{length}; use data.seq_len={most} or less."
            )
        return []

    def plan_for(self, data: Labelled) -> Plan:
        """The larger a model, the smaller the steps that it bears."""
        from revformer.hf.weights import has_native_head

        source, has_lora = self._source.config(), self.config.model.lora_rank
        width = getattr(source.get_text_config(), "hidden_size", 768)
        settings = {
            "model.head": "native" if has_native_head(source, data.is_tagged) else "mean",
            "task.tagged_tokens": "ends" if data.is_tagged else "last",
            "trainer.batch_size": 16,
            "trainer.micro_batch_tokens": 2048,
            "trainer.log_every": 10,
            "optim.lr": 5e-4 if has_lora else float(f"{min(2e-4, max(1e-5, 30 / width**2)):.1g}"),
            "optim.head_lr_ratio": 10.0,
        }
        return Plan(settings, 2e5, epochs=(1.5, 10), fewest_steps=50, warmup=math.inf)

    def language_model(self) -> nn.Module:
        from revformer.hf.pretrained import PretrainedLM

        model = self.config.model
        asks_weights = self.role == "chat model" and model.trained_tokens is None
        return PretrainedLM(model, self.tokenizer(None) if asks_weights else None, self._placement)

    def with_head(self, readout: Readout) -> nn.Module:
        from revformer.hf.heads import PretrainedWithHead

        return PretrainedWithHead(self.config.model, readout, self._placement)

    def prepare_for_training(self, model: Any, device: torch.device) -> list[Layer]:
        """Probe and rewind the model. One that a user's task has built is left as it is."""
        from revformer.hf.body import Pretrained
        from revformer.runs.backbones.proving import freeze_unreached, take_leanest_way

        if not isinstance(model, Pretrained):
            return []
        is_sharded = self.config.trainer.strategy == "fsdp"
        (model if is_sharded else model.to(device)).require_trainable(is_sharded)
        found = {
            "model.trained_tokens": model.config.trained_tokens,
            "model.lora_targets": model.config.lora_targets,
            "trainer.find_unused_parameters": freeze_unreached(model),
        }
        take_leanest_way(model, self._rewind)
        return [Layer(Rank.DATA, "probes of the model", found)]

    def _rewind(self, base: Any) -> Any:
        """Also for `model.memory=store`, which gives the same bits only with the same chunks."""
        from revformer.hf.stand_ins import layers_of

        if (config := self.config.model).memory == "auto":
            return rewind(base, memory_budget=config.memory_budget or "auto")
        is_lean = config.memory == "reversible"
        return rewind(base, snapshots=config.snapshots if is_lean else len(layers_of(base)) or 1)

    def smaller_model(self) -> str:
        return "Take a smaller model, or set model.lora_rank and model.base_dtype=nf4."

    def leaner_weights(self) -> Iterator[dict[str, Any]]:
        model, is_sharded = self.config.model, self.config.trainer.strategy == "fsdp"
        if model.lora_rank and model.weights == "memory":
            yield {"model.weights": "auto"}
        if not (model.lora_rank or is_sharded):
            yield {"optim.name": "adamw8bit"}
        dtypes = ["fp32", "bf16"]
        if not (is_sharded or getattr(self._source.config(), "quantization_config", None)):
            dtypes += QUANTIZED
        lora = {"model.lora_rank": model.lora_rank or 8}
        for dtype in dtypes[dtypes.index(model.base_dtype) :]:
            if dtype != "bf16" or _computes_in_bf16(self.config.as_keys()):
                yield lora | {"model.base_dtype": dtype}

    def on_disk(self) -> dict[str, Any]:
        """On a CPU, free memory then serves as the files' cache, unless a budget claims it."""
        model, is_sharded = self.config.model, self.config.trainer.strategy == "fsdp"
        if model.weights == "memory" or is_sharded or not (model.lora_rank and self._can_stream):
            return {}
        if model.memory != "auto" or model.memory_budget or self._device.type != "cpu":
            return {"model.weights": "disk"}
        lean = {"model.memory": "reversible", "model.snapshots": self._cheap_snapshots()}
        return {"model.weights": "disk"} | lean

    def _cheap_snapshots(self) -> int | None:
        """More than the default, if they take little memory. Each spares layers a third reading."""
        sizes, trainer = self._source.config().get_text_config(), self.config.trainer
        tokens = trainer.micro_batch_size * self.config.data.seq_len
        depth, width = (getattr(sizes, name, 1) for name in ("num_hidden_layers", "hidden_size"))
        count = min(depth, _CHEAP // (min(tokens, trainer.micro_batch_tokens or tokens) * width))
        return count if count > fewest_for_one_repeat(depth) else None

    def skeleton(self, build: Build, depth: int | None = None) -> nn.Module:
        from revformer.hf.lora import with_lora

        base, config = self._random_model("meta", depth), self._model_config(depth)
        with torch.device("meta"):  # under the names that a user's optimizer finds in the real one
            head = {"head": nn.Linear(1, 1)} if self._has_new_head else {}
            return nn.ModuleDict(
                {"base": with_lora(base, config) if config.lora_rank else base} | head
            )

    def weight_bytes(self, skeleton: Any) -> float:
        from revformer.hf.stand_ins import saved_by_quantizing, saved_by_streaming

        if self.config.model.weights == "disk":
            saved = saved_by_streaming(skeleton.base, self._device)
        else:
            saved = saved_by_quantizing(skeleton.base, self._source, self.config.model)
        return super().weight_bytes(skeleton) - saved

    def bytes_read(self, skeleton: Any) -> float:
        from revformer.hf.stand_ins import stored_bytes

        if (model := self.config.model).weights != "disk":
            return 0
        layers, head = stored_bytes(skeleton.base, self._source, model)
        return head + layers * (2 + (model.memory != "store") + self.depth(skeleton).extra_runs)

    def depth(self, skeleton: Any) -> Depth:
        from revformer.hf.stand_ins import layers_of, shallowest

        count, config = len(layers_of(skeleton)) or 1, self.config.model
        period = shallowest(skeleton.base, lambda depth: self._random_model("meta", depth))
        if config.memory != "reversible":
            return Depth(count, period, count)
        held = min(count, config.snapshots or fewest_for_one_repeat(count))
        return Depth(count, period, held, extra_passes(count, held))

    @without_logs()  # `rewind` would describe it
    def stand_in(self, build: Build, device: torch.device, depth: int | None) -> nn.Module:
        from revformer.hf.fast import use_fast_paths
        from revformer.hf.heads import PretrainedWithHead
        from revformer.hf.pretrained import PretrainedLM

        base, config = self._random_model(device, depth), self._model_config(depth)
        model: Any = (
            PretrainedWithHead(replace(config, head="mean"), Tags(2), base=base)
            if self._has_new_head
            else PretrainedLM(config, base=base)
        )
        every_layer = self.config.with_flags({"model.snapshots": depth} if depth else {})
        if config.fast_kernels:
            use_fast_paths(model.base, has_real_weights=False)
        PretrainedBackbone(every_layer, self.role)._rewind(model.base)
        return model.to(device)

    def prepare_for_scoring(self, model: Any, device: torch.device) -> None:
        from revformer.hf.fast import use_fast_paths

        if self.config.model.fast_kernels:  # so that it rounds as the run's validation did
            use_fast_paths(model.base)

    def spent(self, share: float, layers: int) -> float:
        return math.floor(share * layers) / layers

    def stages_of_budget(self) -> tuple[dict[str, Any], ...]:
        is_given = self.config.model.memory_budget
        lean = {"model.memory": "reversible", "model.snapshots": 1 if is_given else None}
        return lean, {"model.memory": "checkpoint"}, {"model.memory": "store"}

    @property
    def _has_new_head(self) -> bool:
        return self.role in ("classifier", "tagger")

    @property
    def _source(self) -> Any:
        from revformer.hf.hub import Source

        return Source.find(str(self.config.model.pretrained), self.config.model.revision)

    @property
    def _can_stream(self) -> bool:
        from revformer.hf.streaming import can_stream

        return can_stream(getattr(self._source.config(), "quantization_config", None))

    @property
    def _device(self) -> torch.device:
        return _device(self.config.as_keys())

    @property
    def _placement(self) -> Any:
        from revformer.hf.weights import Placement

        keeps_bf16, model = self._keeps_bf16, self.config.model
        if self.config.trainer.strategy == "fsdp":
            # Ranks share the files' pages, until each block is read onto its device and sharded.
            has_ranks = dist.is_initialized() and dist.get_world_size() > 1
            return Placement(torch.device("cpu"), keeps_bf16, has_ranks and self._can_stream)
        if is_large := model.weights == "auto" and bool(self.on_disk()) and self._fills_memory():
            logger.warning("The model would not fit in memory, so its weights stay on disk.")
        return Placement(self._device, keeps_bf16, is_large or model.weights == "disk")

    def _fills_memory(self) -> bool:
        """By its weights alone. A training run has decided before, and counted activations too."""
        base = self._random_model("meta", None).requires_grad_(False)
        free = free_memory(self._device) or math.inf
        return self.weight_bytes(nn.ModuleDict({"base": base})) > _MOST_FOR_WEIGHTS * free

    @property
    def _keeps_bf16(self) -> bool:
        return _keeps_bf16(self.config.as_keys(), self._source)

    def _model_config(self, depth: int | None) -> ModelConfig:
        """A shallow model may lack the layers that LoRA's targets name, so it adapts all."""
        from revformer.hf.lora import adapted_names

        model, targets = self.config.model, self.config.model.lora_targets
        if model.lora_rank and targets is None:
            return replace(model, lora_targets=self._default_targets)
        if not (depth and targets) or isinstance(targets, dict):
            return model
        names = adapted_names(self._random_model("meta", None), targets)
        return replace(
            model, lora_targets=sorted({re.sub(r".*\.\d+\.", "", name) for name in names})
        )

    @cached_property
    def _default_targets(self) -> Any:
        """LoRA's targets, found on a shallow stand-in, since the weights may not have been
        downloaded.
        """
        from revformer.hf.lora import ALL_LINEAR, default_targets
        from revformer.hf.stand_ins import shallowest

        on_meta = partial(self._random_model, "meta")
        depth = max(2, shallowest(on_meta(None), on_meta))
        with suppress(Exception):  # the real model will say what is wrong
            with ZeroWeights():
                model = self._random_model("cpu", depth)
            return default_targets(model)
        return ALL_LINEAR

    def _random_model(self, device: Any, depth: int | None) -> Any:
        from revformer.hf.stand_ins import random_model
        from revformer.hf.weights import Kind, Placement

        kind = Kind("body" if self._has_new_head else "language model")
        dtype = Placement(keeps_bf16=self._keeps_bf16).float_dtype(self.config.model)
        return random_model(self._source, kind, dtype, device, depth)


def _keeps_bf16(values: Mapping[str, Any], source: Any) -> bool:
    return _computes_in_bf16(values) and source.config().dtype == torch.bfloat16


def _computes_in_bf16(values: Mapping[str, Any]) -> bool:
    is_allowed = values["trainer.precision"] in ("auto", "bf16")
    return is_allowed and (_lacks_its_gpu(values) or has_bf16(_device(values)))


def _lacks_its_gpu(values: Mapping[str, Any]) -> bool:
    """True on a login node, where a run's settings can be shown though it could not start."""
    return values["trainer.device"].startswith("cuda") and not torch.cuda.is_available()


def _device(values: Mapping[str, Any]) -> torch.device:
    """This rank's device."""
    device = pick_device(values["trainer.device"])
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
