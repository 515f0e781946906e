"""Tiny passes that show what a pretrained model does, where a name or an attribute could mislead.

Each leaves the model as it was.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from revformer.errors import CheckpointError
from revformer.hf.hub import gist
from revformer.reversible.auxiliary import auxiliary_losses
from revformer.reversible.chunking import always_split
from revformer.reversible.diagnostics import relative_error
from revformer.reversible.replay.recording import set_gradients
from revformer.reversible.replay.repetition import sample
from revformer.reversible.replay.undo import defer, undoing
from revformer.reversible.trials import begin_trial, noise_like
from revformer.streaming.tensor import StreamedTensor
from revformer.torch_private import graph_leaves

LENGTH = 11  # a prime, so that no other dimension of a model is taken for it
_CHOICES = {"topk", "argmax", "max", "sort", "argsort"}
_SAMPLED = 256  # numbers of each gradient
# Errors of the machine, from which a probe must draw no conclusion about a model.
NOT_THE_MODELS = MemoryError, torch.OutOfMemoryError, CheckpointError

Gradients = dict[str, Tensor]
Faults = dict[str, str]  # a sentence for each thing that is wrong, by its name


def probe_tokens(model: Any) -> Tensor:
    """Two rows from the middle of the vocabulary, where special tokens are rare."""
    size = model.config.get_text_config().vocab_size
    return ((size // 3 + 3 * torch.arange(2 * LENGTH, device=model.device)) % size).view(2, -1)


def outputs_of(model: Any, tokens: Tensor, **inputs: Any) -> Tensor:
    """The logits or, for a model without a head, the last hidden states."""
    outputs = model(input_ids=tokens, use_cache=False, **inputs)
    return outputs.logits if hasattr(outputs, "logits") else outputs.last_hidden_state


class Reach(NamedTuple):
    """The parts of a model on which its outputs for a text depend, by their names."""

    parameters: set[str]
    layers: set[str]  # that are called. A layer whose weight is only read would skip an adapter
    routers: set[str]  # those layers by whose outputs the model chooses among experts
    varies: bool  # whether the text decides which of them take part


@undoing
def find_reach(model: Any, layers: dict[str, Any]) -> Reach:
    """A zero that needs a gradient is added to the output of each of `layers`, so that frozen and
    quantized ones show in the graph too."""
    marks: dict[str, Tensor] = {}

    def mark(name: str, layer: Any, _: Any, output: Any) -> Any:
        width = getattr(layer, "out_features", None) or layer.nf
        if not (isinstance(output, Tensor) and output.shape[-1] == width):
            return output  # of a subclass that is no plain product, which an adapter would spoil
        choices.latest = name, output.numel()
        return output + marks.setdefault(name, output.new_zeros((), requires_grad=True))

    _evaluate(model, with_gradients=True)
    for name, layer in layers.items():
        defer(layer.register_forward_hook(partial(mark, name)).remove)
    with _Choices() as choices:
        leaves = {*graph_leaves(outputs_of(model, probe_tokens(model)[:1]))}
    parameters = dict(model.named_parameters())
    reached = {name for name, x in (*parameters.items(), *marks.items()) if x in leaves}
    # The few tokens of a probe may miss some of a layer's experts.
    experts = {_any_expert(name) for name in reached if choices.are_made} - reached
    reached |= {name for name in (*parameters, *layers) if _any_expert(name) in experts}
    return Reach(reached & {*parameters}, reached & {*layers}, choices.routers, bool(experts))


def _any_expert(name: str) -> str:
    """With a star for each index but the first, which is the layer's."""
    layer, *rest = re.split(r"(?<=\d\.)", name, maxsplit=1)
    return layer + re.sub(r"\b\d+\.", "*.", "".join(rest))


class _Choices(TorchFunctionMode):
    """Notes the layers of whose outputs the largest are picked before any other product runs."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: tuple[str, int] | None = None  # a layer's name, and the size of its output
        self.routers: set[str] = set()
        self.are_made = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("linear", "matmul", "__matmul__", "bmm", "einsum"):
            self.latest = None
        elif name in _CHOICES and args and args[0].is_floating_point():
            self.are_made = True
            if self.latest and self.latest[1] == args[0].numel():
                self.routers.add(self.latest[0])
        return func(*args, **kwargs or {})


@undoing
def looks_ahead(model: Any) -> bool:
    """Whether early logits depend on later tokens.

    Their gradient says so at any precision. Their values would also change with the rounding of
    int8 layers and of experts, which depends on the other tokens.
    """
    embedded: list[Tensor] = []

    def mark(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(torch.zeros_like(output, requires_grad=True))
        return output + embedded[-1]

    _evaluate(model, with_gradients=True)
    defer(model.get_input_embeddings().register_forward_hook(mark).remove)
    early = outputs_of(model, probe_tokens(model)[:1])[:, : LENGTH // 2]
    (gradient,) = torch.autograd.grad(early, embedded[0], noise_like(early))
    sizes = gradient.flatten(0, 1)[:LENGTH].float().norm(dim=-1)
    return bool(sizes[LENGTH // 2 :].max() > 1e-6 * sizes.max())


@undoing
def isolates_documents(model: Any) -> bool:
    """Whether positions that start again from 0 hide the earlier tokens, as most models have it."""
    _evaluate(model)
    tokens, positions = probe_tokens(model)[:, :4], torch.tensor([[0, 1, 0, 1]] * 2)
    tokens[1, 2:] = tokens[0, 2:]
    try:
        one, other = outputs_of(model, tokens, position_ids=positions.to(tokens.device))[:, 2:]
    except NOT_THE_MODELS:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError):  # it takes no such positions
        return False
    return torch.allclose(one, other, rtol=1e-5, atol=1e-7)


@undoing
def ignores_padding(model: Any, outputs: Callable[[Tensor, Tensor | None], Tensor]) -> bool:
    """Whether a row that is padded beside a longer one gets what it gets alone."""
    _evaluate(model)
    tokens, length = probe_tokens(model), LENGTH // 2
    mask = torch.ones_like(tokens, dtype=torch.bool)
    mask[0, length:] = False
    alone, padded = outputs(tokens[:1, :length], None)[0], outputs(tokens, mask)[0]
    return relative_error(padded[: len(alone)], alone) <= (5e-2 if is_coarse(model) else 1e-5)


@undoing
def sampled_gradients(
    model: nn.Module, loss: Callable[[], Tensor], is_training: bool = True
) -> Gradients:
    """The loss of a pass, and a few numbers of each gradient.

    Whatever can go in chunks does, however small the input. No whole gradient is kept.
    """
    found: Gradients = {}

    def take(name: str, parameter: Any) -> None:
        found[name], parameter.grad = sample(parameter.grad, _SAMPLED).double().cpu(), None

    set_mode(model, is_training)
    begin_trial(model, next(model.parameters()).device)
    set_gradients(True)
    always_split()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            defer(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            defer(parameter.register_post_accumulate_grad_hook(partial(take, name)).remove)
    with auxiliary_losses():
        value = loss()
    value.backward()
    return found | {"the loss": value.detach().double().cpu()}


def faults_of(model: nn.Module, attempt: Callable[[], Gradients], expected: Gradients) -> Faults:
    """How `attempt` fails, or differs by more than rounding from what is `expected`."""
    try:
        got = attempt()
    except NOT_THE_MODELS:
        raise
    except Exception as failure:
        return dict.fromkeys([*expected, "the loss"], f"a pass fails ({gist(failure)})")
    if not expected:
        return {}
    tolerance = 0.25 if is_coarse(model) else 2e-3
    # A gradient that should be zero, as that of a key's bias, consists of rounding alone.
    floor = torch.stack([x.norm() for x in expected.values() if x.dim()]).mean() / 10
    faults = {}
    for name, x in reversed(expected.items()):
        error = (got.get(name, 0) - x).norm() / (x.norm() + floor * x.dim())
        if not error <= tolerance:
            faults[name] = f"{f'the gradient of {name}' if x.dim() else name} is {error:.1%} off"
    return faults


def is_coarse(model: nn.Module) -> bool:
    """Whether it computes with fewer digits than fp32 has."""
    has_tf32 = torch.get_float32_matmul_precision() != "highest"
    return any(not (holds_floats(p) and p.itemsize >= 4) for p in model.parameters()) or has_tf32


def holds_floats(weight: Tensor) -> bool:
    """Quantizers keep their weights in bytes, or in classes of their own."""
    return type(weight) in (nn.Parameter, StreamedTensor) and weight.itemsize > 1


def _evaluate(model: nn.Module, with_gradients: bool = False) -> None:
    set_mode(model, is_training=False)
    set_gradients(with_gradients)


def set_mode(model: nn.Module, is_training: bool) -> None:
    """Until `undoing` ends."""
    for module in model.modules():
        defer(setattr, module, "training", module.training)
    model.train(is_training)
