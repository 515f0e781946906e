"""Have transformers load a model as it always does, but leave the weights in their files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming

from revformer.allocator import keep_pool_open
from revformer.data.prepared import file_stats
from revformer.errors import ConfigError
from revformer.hf.converted import Conversions
from revformer.hf.quantized import keep_trainable
from revformer.hf.tensor_files import open_tensors
from revformer.patching import replaced
from revformer.streaming.read_ahead import read_ahead
from revformer.streaming.tensor import StreamedTensor
from revformer.torch_private import tensors_in, tree_map

# Numbers. Smaller weights are read into memory: they weigh nothing, and the kernels of some
# libraries take them by their addresses.
SMALLEST = 1 << 16


def stream(name: str | os.PathLike[str], *, auto_class: Any = None, **options: Any) -> Any:
    """Load a transformers model whose weights are frozen, and stay in their files.

    Each weight is in memory only while an operation uses it. Add adapters with peft, and call
    `speed_up` or `rewind` so that the activations take little memory too. The results are those of
    the same model in memory, bit for bit.

    Args:
        name: A model's name on the Hugging Face hub, or its folder.
        auto_class: Such as `AutoModelForSequenceClassification`. By default, the class that the
            model was saved from.
        **options: For `from_pretrained`, such as `dtype`, `revision`, or a `quantization_config`
            of bitsandbytes.

    Returns:
        The model, in evaluation mode. Only weights that the files lack, such as those of a new
        head, need gradients.

    Examples:
        >>> base = revformer.stream(name)
        >>> model = revformer.speed_up(peft.get_peft_model(base, peft.LoraConfig()), snapshots=8)
    """
    if auto_class is None:
        config = options.get("config") or AutoConfig.from_pretrained(name, **options)
        auto_class = getattr(transformers, (config.architectures or [""])[0], AutoModel)
    with leaving_weights():
        return auto_class.from_pretrained(name, **options)


def can_stream(quantization: Any) -> bool:
    """Whether a model with this `quantization_config`, or with none, can stay in its files."""
    return not quantization or dict(quantization).get("quant_method") == "bitsandbytes"


@contextmanager
def leaving_weights(cache: Path | None = None) -> Iterator[None]:
    """Inside, `from_pretrained` makes streamed weights.

    Its own steps run on them: renaming, casting and tying only change their descriptions. What it
    has to compute goes to a folder in `cache`.
    """
    load_files, models = PreTrainedModel._load_pretrained_model, list[Any]()

    def load_streamed(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        if state_dict is not None or model in models:  # the second load is that of an adapter
            return load_files(model, state_dict, checkpoint_files, load_config, **options)
        quantizer = load_config.hf_quantizer
        quantization = quantizer and quantizer.quantization_config.to_dict()
        if not can_stream(quantization):
            raise ConfigError(
                f"{model.name_or_path} is quantized in a form that cannot stay on disk. Load it "
                "into memory, or take the model before its quantization."
            )
        paths = [Path(file).absolute() for file in checkpoint_files]
        tensors = {key: x for path in paths for key, x in open_tensors(path).items()}
        key = file_stats(paths), quantization and quantization | {"llm_int8_skip_modules": None}
        conversions = Conversions(model, key, cache)
        models.append(model)
        with (
            replaced(WeightRenaming, "convert", _converting(WeightRenaming.convert, conversions)),
            replaced(WeightConverter, "convert", _converting(WeightConverter.convert, conversions)),
            # It would reserve a GPU's memory for all the weights.
            replaced(modeling_utils, "caching_allocator_warmup", lambda *_: None),
        ):
            return load_files(model, tensors, checkpoint_files, load_config, **options)

    with replaced(PreTrainedModel, "_load_pretrained_model", staticmethod(load_streamed)):
        yield
    for model in models:
        keep_trainable(model)  # repacking would also bring the weights into memory
        _plan_reading(model)


def _converting(convert: Any, conversions: Conversions) -> Any:
    """In place of the method by which one of transformers' rules makes the tensor `name`."""

    def method(rule: Any, name: str, *, model: Any, hf_quantizer: Any, **options: Any) -> Any:
        inputs = tensors_in(given := rule.materialize_tensors())
        is_quantized = bool(hf_quantizer and hf_quantizer.param_needs_quantization(model, name))

        def run() -> Any:
            rule.collected_tensors = tree_map(_read, given) if is_quantized else given
            return convert(rule, name, model=model, hf_quantizer=hf_quantizer, **options)

        # A quantizer's own rules pass the tensors on that it has not quantized.
        steps = (x for x in getattr(rule, "operations", ()) if not hasattr(x, "hf_quantizer"))
        is_stored = is_quantized or (any(steps) and sum(map(Tensor.numel, inputs)) >= SMALLEST)
        tensors = conversions.get(name, run, inputs[0]) if is_stored else run()
        return {key: _frozen(model, key, tensors_in(x)[0]) for key, x in tensors.items()}

    return method


def _read(x: Tensor) -> Tensor:
    return x.read() if isinstance(x, StreamedTensor) else x


def _frozen(model: nn.Module, name: str, x: Tensor) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    if not isinstance(getattr(model.get_submodule(owner), attribute, None), nn.Parameter):
        return _read(x)
    if isinstance(x, nn.Parameter):
        return x
    return nn.Parameter(x if x.numel() >= SMALLEST else _read(x), requires_grad=False)


def _plan_reading(model: Any) -> None:
    """Only a few rows of the embeddings are read, so they belong to no layer."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    ends = {head, *(m.weight for m in model.modules() if isinstance(m, nn.Embedding))}
    weights = ((name, p) for name, p in model.named_parameters() if p not in ends)
    inner = ((name, p.stored) for name, p in weights if isinstance(p, StreamedTensor))
    groups = groupby(inner, lambda pair: layer_of(pair[0]))
    layers = [[stored for _, stored in group] for _, group in groups]
    if isinstance(head, StreamedTensor):
        head.stored.is_head = True
        layers.append([head.stored])
    read_ahead(layers)
    if layers:  # or each copy of a weight could leave a hole in the heap
        keep_pool_open(layers[0][0])


def layer_of(name: str) -> str:
    """The start of a tensor's name up to its first index, or "" if it has none."""
    return re.findall(r".*?\.\d+\.|$", name)[0]
