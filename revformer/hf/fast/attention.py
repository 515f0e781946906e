"""Our band kernel as one of transformers' attention functions.

The model describes its mask by a function. Where that shows each token one run of its neighbours,
as with causality, windows, padding and packed documents, no mask of the length squared is made.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import causal_mask_function, sdpa_mask

from revformer.hf.fast.functions import file_of, is_hybrid
from revformer.kernels.band import backends
from revformer.kernels.band.grouped import grouped_attention
from revformer.kernels.band.spec import Band
from revformer.kernels.layout import result_dtype
from revformer.kernels.linear import mkl_is_slow
from revformer.reversible.forwards import Forward
from revformer.torch_private import is_traced

_QUERY_BLOCK = 1 << 22  # entries of the mask that exist at once
_NAMES = {"sdpa": "revformer_sdpa", "eager": "revformer_eager"}  # by the function to fall back on
_UNSUPPORTED = "softcap", "position_bias", "output_attentions", "head_mask"


def install(model: nn.Module) -> None:
    parts = (m for m in model.modules() if isinstance(m, PreTrainedModel))
    for part in parts:
        # Hybrids take any attention function, but do not say so because of their other layers.
        takes_ours = part.is_backend_compatible() or is_hybrid(file_of(part))
        if takes_ours and part.config._attn_implementation in _NAMES:
            _OwnAttention(part)


class _OwnAttention(Forward):
    """Only holds the setting, so that it is taken back with the other wrappers."""

    is_fast_path = True

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._config, self._original = module.config, module.config._attn_implementation
        self._config._attn_implementation = {"": _NAMES[self._original]}  # not for its parts

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def remove(self) -> None:
        super().remove()
        self._config._attn_implementation = {"": self._original}


class BandMask:
    """A token sees those of its bucket from `before` places back to `after` places ahead.

    Args:
        buckets: [batch, length], -1 at padding, or None if there is just one.
        make_dense: Gives the mask that the model's own attention takes.
    """

    def __init__(
        self, buckets: Tensor | None, before: int, after: int, make_dense: Callable[[], Any]
    ) -> None:
        self.buckets, self._make_dense = buckets, make_dense
        self.band = Band(
            1 if buckets is None else max(1, int(buckets.max()) + 1), before, after, True
        )

    @cached_property
    def dense(self) -> Any:
        return self._make_dense()


def _mask(original: str, **given: Any) -> Any:
    make_dense, length = partial(AttentionMaskInterface()[original], **given), given["q_length"]
    is_square = length == given["kv_length"] > 1 and not (given["q_offset"] or given["kv_offset"])
    is_cpu = torch.device(given["device"]).type == "cpu"
    if not (is_square and is_cpu) or is_traced() or torch.compiler.is_compiling():
        return make_dense()
    if given["mask_function"] is causal_mask_function and given["attention_mask"] is None:
        return BandMask(None, length, 0, make_dense)
    band = band_of(*_visible_runs(given))
    return BandMask(*band, make_dense) if band else make_dense()


def _visible_runs(given: dict[str, Any]) -> list[Tensor]:
    """For each query: its first key, its last key, their count, and whether it sees itself."""
    length, found = given["q_length"], []
    size = max(1, _QUERY_BLOCK // (given["batch_size"] * length))
    written_out: dict[str, Any] = given | {
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    for start in range(0, length, size):
        rows: dict[str, Any] = {"q_offset": start, "q_length": min(size, length - start)}
        mask: Any = sdpa_mask(**written_out | rows)
        seen = mask[:, 0].to(torch.uint8)
        last = length - 1 - seen.flip(2).argmax(2)
        count, itself = seen.sum(2, dtype=torch.int32), mask[:, 0].diagonal(start, 1, 2).clone()
        found.append((seen.argmax(2), last, count, itself))
    return [torch.cat(blocks, 1) for blocks in zip(*found, strict=True)]


def band_of(
    first: Tensor, last: Tensor, count: Tensor, is_real: Tensor
) -> tuple[Tensor, int, int] | None:
    """The band that gives every real token just these keys, if there is one."""
    places = torch.arange(first.shape[1]).expand_as(first)
    before, after = (int((x * is_real).max()) for x in (places - first, last - places))
    buckets = (is_real & (first == places)).cumsum(1)
    starts = torch.searchsorted(buckets, buckets)
    sizes = torch.zeros(len(first), first.shape[1] + 1, dtype=torch.long)
    ends = starts + sizes.scatter_add(1, buckets, is_real.long()).gather(1, buckets) - 1
    is_run = (count == last - first + 1) & (places <= ends)
    fits = (first == starts.maximum(places - before)) & (last == ends.minimum(places + after))
    if not (is_run & fits | ~is_real).all():
        return None
    return (buckets - 1).masked_fill(~is_real, -1).int(), before, after


def _attend(original: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    q, k, v, *rest = args
    mask = rest[0] if rest else kwargs.get("attention_mask")
    if isinstance(mask, BandMask):
        q, k, v = (x.to(result_dtype(v)) for x in (q, k, v))
        if len(rest) < 2 and _suits_kernel(q, k, v, mask, kwargs):
            scale = kwargs.get("scaling") or q.shape[3] ** -0.5
            band = mask.band._replace(dropout=kwargs.get("dropout") or 0.0, scale=scale)
            out = grouped_attention(q, k, v, mask.buckets, band, kwargs.get("s_aux"))
            return out.transpose(1, 2).contiguous(), None
        args = tuple(mask.dense if x is mask else x for x in args)
        kwargs = {name: mask.dense if x is mask else x for name, x in kwargs.items()}
    own = file_of(module).get("eager_attention_forward")
    return AttentionInterface().get_interface(original, own)(module, *args, **kwargs)  # type: ignore[arg-type]


def _suits_kernel(q: Tensor, k: Tensor, v: Tensor, mask: BandMask, options: dict[str, Any]) -> bool:
    if any(options.get(name) is not None and options[name] is not False for name in _UNSUPPORTED):
        return False
    if not (q.shape[2:] == k.shape[2:] == v.shape[2:] and backends.take(q, k, v)):
        return False
    is_plain = mask.buckets is None and options.get("s_aux") is None and not options.get("dropout")
    if not is_plain or mkl_is_slow():
        return True
    # PyTorch's kernel rests on MKL, and is the faster in 16 bits or once keys outgrow the cache.
    return q.dtype == torch.float32 and q.shape[2] * q.shape[3] <= 2**18


for _original, _name in _NAMES.items():
    AttentionInterface.register(_name, partial(_attend, _original))
    AttentionMaskInterface.register(_name, partial(_mask, _original))
