"""What `rewind` adds to a transformers model: no cache, MLPs in chunks, and the loss in tiles."""

import inspect
import logging
import re
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel
from transformers.utils import ModelOutput

from revformer.allocator import limit_compiled_products
from revformer.hf.attention import keep_attention_fused
from revformer.hf.logits import Logits, defer_logits
from revformer.hf.quantized import drop_unused_inputs, keep_trainable
from revformer.hf.rows import DROPOUT, has_dropout, may_split, on_rows
from revformer.hf.trl import narrow_tiles, restore_tiles
from revformer.kernels.layout import result_dtype
from revformer.kernels.linear import is_bare
from revformer.reversible.chunking import count_chunks
from revformer.reversible.forwards import Forward, remove_forwards
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.sources.chunks import in_chunks
from revformer.torch_private import is_traced, is_under_fsdp, never_compiled, tensors_in

logger = logging.getLogger(__name__)

LAYER_CLASS = GradientCheckpointingLayer

# In multiples of the hidden states. About eight tensors of this size exist at once in an MLP.
_CHUNK_SIZE = 0.5
# On a CPU, a chunk has at least the rows that the usual one has at this width, which are 512. Each
# chunk reads all the weights again, and with fewer rows that would show in the time. In 16 bits,
# twice the rows take the same memory and about the same time.
_WIDE = 2048

# Names only nominate a module. Whether it treats each position alone is tried at its first call.
_MLP = re.compile("mlp|feedforward|ffn|dense.*dense", re.IGNORECASE)
_ROUTED = re.compile("moe(?!.*mlp)|expert|router", re.IGNORECASE)


def adapt(model: nn.Module, layers: Collection[nn.Module]) -> list[str]:
    """Returns what it has done, and what it has left whole."""
    limit_compiled_products()
    keep_trainable(model)
    drop_unused_inputs(model)
    keep_attention_fused(model)
    for layer in layers:
        _Unchecked(layer)
    split, whole = [], []
    for module in dict.fromkeys(mlp for layer in layers for mlp in _mlps(layer)):
        name = type(module).__name__
        if _routes(module):
            whole.append(f"{name} (it routes tokens)")
            continue
        _SplitMlp(module)
        if has_dropout(module):
            whole.append(f"{name} ({DROPOUT})")
        else:
            split.append(name)
    if not (split or whole):
        whole.append("the MLPs (none is a module of its own)")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _WholeModel(module)
            split += ["the loss"] * (module.get_output_embeddings() is not None)
    lists = {"in chunks": split, "left whole": whole}
    parts = [f"{how}: {', '.join(dict.fromkeys(names))}" for how, names in lists.items() if names]
    return [*parts, "in training, no cache without use_cache=True, and no large logits with labels"]


def keep_whole(model: nn.Module) -> None:
    """Take back the chunks of a rewound model's MLPs."""
    remove_forwards(model, lambda forward: isinstance(forward, _SplitMlp))


def has_cache(args: tuple, kwargs: dict[str, Any]) -> bool:
    """A layer writes to its cache, so it cannot run a second time."""
    if found := any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        _warn_of_cache()
    return found


@cache
def _warn_of_cache() -> None:
    logger.warning(
        "Layers that are given a cache store their activations. To rewind them, call model.train() "
        "or pass use_cache=False; to evaluate, use torch.no_grad()."
    )


def _mlps(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        name = type(child).__name__
        is_mlp = _MLP.search(name) or re.search("moe(block)?$", name, re.IGNORECASE)
        yield from [child] if is_mlp else _mlps(child)


def _routes(mlp: nn.Module) -> bool:
    return any(_ROUTED.search(type(part).__name__) for part in mlp.modules())


def _is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled() and not is_traced()


class _Unchecked(Forward):
    """A rewound layer that checkpointed itself as well would run once more, and save nothing."""

    @never_compiled
    @undoing
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        own = vars(self.module)
        is_checkpointing = own.get("gradient_checkpointing") and torch.is_grad_enabled()
        if is_checkpointing and not has_cache(args, kwargs):
            defer(own.update, {"gradient_checkpointing": True})
            own["gradient_checkpointing"] = False
        return self.inner(*args, **kwargs)


class _SplitMlp(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if not (isinstance(x, Tensor) and x.dim() > 1 and _is_training(self.module)):
            return self.inner(*args, **kwargs)
        if (count := self._count(x)) == 1:
            return self.inner(x)
        function = partial(on_rows, self.inner, dims=x.dim())
        rows = in_chunks(self.module, function, [x.flatten(0, -2)], count, self._deferred)
        return rows.unflatten(0, x.shape[:-1])

    @never_compiled
    def _count(self, x: Tensor) -> int:
        widths = (getattr(m, "out_features", getattr(m, "nf", 0)) for m in self.module.modules())
        width = max(widths)
        least = width / _WIDE * (2 if result_dtype(x).itemsize == 2 else 1) if x.is_cpu else 0
        count = count_chunks(x, width, _CHUNK_SIZE, max(_CHUNK_SIZE, least))
        return count if count > 1 and may_split(self.module, self.inner, x) else 1


class _WholeModel(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.module
        if is_traced():
            return self.inner(*args, **kwargs)
        narrow_tiles(tensors_in((args, kwargs)))
        names = [*inspect.signature(type(model).forward).parameters][1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        has_labels = given.get("labels") is not None
        head = model.get_output_embeddings() if has_labels else None
        if torch.is_grad_enabled():
            has_own = given.get("use_cache") or any(isinstance(v, Cache) for v in given.values())
            # `from_pretrained` gives a model in evaluation mode, and people train it as it is.
            if (model.training or has_labels) and "use_cache" in names[len(args) :] and not has_own:
                kwargs["use_cache"] = False
            is_deferred = head is not None and model.training
        else:  # these logits may be computed later, when FSDP would have put the weights away
            is_deferred = head is not None and is_bare(head) and not is_under_fsdp(head)
        if not is_deferred:
            return self.inner(*args, **kwargs)
        return self._with_deferred_logits(head, args, kwargs)

    def remove(self) -> None:
        super().remove()
        restore_tiles()

    @never_compiled
    @undoing
    def _with_deferred_logits(self, head: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        defer_logits(head, self._deferred)
        return _for_output(self.inner(*args, **kwargs))


def _for_output(value: Any) -> Any:
    if isinstance(value, Logits):
        return value.for_output()
    if isinstance(value, ModelOutput) and any(isinstance(x, Logits) for x in value.values()):
        return type(value)(**{name: _for_output(x) for name, x in value.items()})
    if type(value) is dict:
        return {name: _for_output(x) for name, x in value.items()}
    return type(value)(map(_for_output, value)) if type(value) in (tuple, list) else value
