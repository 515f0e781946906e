"""What `rewind` adds to a transformers model in training: no cache, MLPs and loss in chunks."""

import inspect
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel
from transformers.utils import ModelOutput

from revformer.errors import ConfigError
from revformer.hf.attention import keep_attention_fused
from revformer.hf.logits import Logits, defer_logits
from revformer.hf.rows import DROPOUT, has_dropout, may_split, on_rows
from revformer.reversible.chunking import count_chunks
from revformer.reversible.forwards import Forward
from revformer.reversible.replay.undo import undoing
from revformer.reversible.sources.chunks import in_chunks
from revformer.torch_private import is_traced, never_compiled

logger = logging.getLogger(__name__)

LAYER_CLASS = GradientCheckpointingLayer

# In multiples of the hidden states. About eight tensors of this size exist at once in an MLP.
_CHUNK_SIZE = 0.5

# Names only nominate a module. Whether it treats each position alone is tried at its first call.
_MLP = re.compile("mlp|feedforward|ffn|dense.*dense", re.IGNORECASE)
_ROUTED = re.compile("moe(?!.*mlp)|expert|router", re.IGNORECASE)


def adapt(model: nn.Module, layers: Iterable[nn.Module]) -> list[str]:
    """Returns what it has done, and what it has left whole."""
    keep_trainable(model)
    keep_attention_fused(model)
    split, whole = [], []
    for module in dict.fromkeys(mlp for layer in layers for mlp in _mlps(layer)):
        name = type(module).__name__
        if any(_ROUTED.search(type(part).__name__) for part in module.modules()):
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
            _Training(module)
            split += ["the loss"] * (module.get_output_embeddings() is not None)
    lists = {"in chunks": split, "left whole": whole}
    parts = [f"{how}: {', '.join(dict.fromkeys(names))}" for how, names in lists.items() if names]
    return [*parts, "in training, no cache without use_cache=True, and no large logits with labels"]


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, evaluation makes bitsandbytes repack 4-bit weights for a kernel that only
    runs forward. Gradients would be wrong from then on."""
    module: Any
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise ConfigError(
                    "bitsandbytes has repacked this model's weights for evaluation, so it can no "
                    "longer be trained; load it again, and call rewind before you evaluate."
                )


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


def _is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled() and not is_traced()


class _SplitMlp(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if not (isinstance(x, Tensor) and x.dim() > 1 and _is_training(self.module)):
            return self.inner(*args, **kwargs)
        if (count := self._count(x)) == 1:
            return self.inner(x)
        function = partial(on_rows, self.inner, dims=x.dim())
        rows = in_chunks(self.module, function, [x.flatten(0, -2)], count, self._watch)
        return rows.unflatten(0, x.shape[:-1])

    @never_compiled
    def _count(self, x: Tensor) -> int:
        widths = (getattr(m, "out_features", getattr(m, "nf", 0)) for m in self.module.modules())
        count = count_chunks(x, max(widths), _CHUNK_SIZE)
        return count if count > 1 and may_split(self.module, self.inner, x) else 1


class _Training(Forward):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.module
        if not torch.is_grad_enabled() or is_traced():
            return self.inner(*args, **kwargs)
        names = [*inspect.signature(type(model).forward).parameters][1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        wants_cache = given.get("use_cache") or any(isinstance(v, Cache) for v in given.values())
        # `from_pretrained` gives a model in evaluation mode, and people train it as it is.
        is_learning = model.training or given.get("labels") is not None
        if is_learning and "use_cache" in names[len(args) :] and not wants_cache:
            kwargs["use_cache"] = False
        if not model.training:
            return self.inner(*args, **kwargs)
        head = model.get_output_embeddings() if given.get("labels") is not None else None
        if head is None:
            return self.inner(*args, **kwargs)
        return self._with_deferred_logits(head, args, kwargs)

    @never_compiled
    @undoing
    def _with_deferred_logits(self, head: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        defer_logits(head, self._watch)
        return _for_output(self.inner(*args, **kwargs))


def _for_output(value: Any) -> Any:
    if isinstance(value, Logits):
        return value.for_output()
    if isinstance(value, ModelOutput) and any(isinstance(x, Logits) for x in value.values()):
        return type(value)(**{name: _for_output(x) for name, x in value.items()})
    return tuple(map(_for_output, value)) if type(value) is tuple else value
