"""Find the repeated layers of an ordinary model, and record each layer's calls in a `Chain`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import jit, nn

from revformer.errors import InputError, InputTypeError
from revformer.reversible.blocks import ReversibleBlock
from revformer.reversible.engine.call import Call
from revformer.reversible.forwards import Forward, forwards_of
from revformer.reversible.replay.recording import run_plainly
from revformer.reversible.replay.saved import effective_memory
from revformer.reversible.sources.chain import Allowance, Chain
from revformer.torch_private import never_compiled, tensors_in

_LISTS = nn.ModuleList, nn.Sequential


class RewoundLayer(Forward):
    """Layer `index` of a stack of `depth`. The layers of one stack share an `allowance`.

    Args:
        must_store: Says of a call's arguments whether it cannot run a second time.
    """

    def __init__(
        self,
        layer: nn.Module,
        index: int,
        depth: int,
        allowance: Allowance,
        must_store: Callable[[tuple, dict[str, Any]], bool] | None,
    ) -> None:
        super().__init__(layer)
        self.index, self.depth, self.allowance, self.must_store = (
            index,
            depth,
            allowance,
            must_store,
        )

    @never_compiled
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.inner(*args, **kwargs)
        tensors = tensors_in((args, kwargs)) if effective_memory("reversible") != "store" else []
        if not tensors or (self.must_store and self.must_store(args, kwargs)):
            return run_plainly(self.inner, *args, **kwargs)
        chain = Chain.ending_in(tensors, self.allowance)
        chain = chain or Chain(self.allowance, self.depth - self.index, self._deferred)
        name = f"Layer {self.index} ({type(self.module).__name__})"
        return chain.extend(Call(name, self.module, self.inner), args, kwargs)


def rewound_layers(model: nn.Module) -> list[RewoundLayer]:
    return [f for m in model.modules() for f in forwards_of(m) if isinstance(f, RewoundLayer)]


def find_stacks(model: nn.Module, layer_class: type | None = None) -> list[list[nn.Module]]:
    """The outermost lists of alike modules, or of those of `layer_class` if there are any.

    A model that is a list itself is one stack, unless it only wraps the model that has the layers.
    """
    found = [*_lists(model, layer_class)] if layer_class else []
    if not found and isinstance(model, _LISTS):
        kinds = Counter(map(type, model))
        found = [inner for part in model if kinds[type(part)] == 1 for inner in _lists(part, None)]
        found = found if sum(map(len, found)) > len(model) else [model]
    found = found or [*_lists(model, None)]
    if layer_class and not found:  # one layer may serve for all depths
        found = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m)][:1]
    return [*map(_checked, found)]


def given_stack(model: nn.Module, layers: nn.Module | Iterable[nn.Module]) -> list[nn.Module]:
    is_one = isinstance(layers, nn.Module) and not isinstance(layers, (*_LISTS, nn.ModuleDict))
    stack = _checked([layers] if is_one or not isinstance(layers, Iterable) else layers)
    own = set(model.modules())
    for layer in stack:
        if layer not in own:
            raise InputError(
                f"The {type(layer).__name__} in `layers` is no part of this "
                f"{type(model).__name__}; pass submodules of the model."
            )
    return stack


def _lists(module: nn.Module, layer_class: type | None) -> Iterator[Any]:
    if isinstance(module, _LISTS):
        if layer_class:
            is_stack = any(isinstance(child, layer_class) for child in module)
        else:
            has_weights = any(True for _ in module.parameters())
            is_stack = len(module) > 1 and len(set(map(type, module))) == 1 and has_weights
        if is_stack:
            yield module
            return
    for child in module.children():
        yield from _lists(child, layer_class)


def _checked(modules: Iterable[object]) -> list[nn.Module]:
    """Flatten nested containers, which have no `forward`, and refuse what cannot be rewound."""
    layers = []
    for module in modules.values() if isinstance(modules, nn.ModuleDict) else modules:
        if not isinstance(module, nn.Module) or isinstance(module, jit.ScriptModule):
            raise InputTypeError(
                f"A {type(module).__name__} cannot be rewound; pass ordinary nn.Modules as layers."
            )
        if isinstance(module, ReversibleBlock):
            raise InputError("Reversible blocks already rebuild their inputs; leave out rewind.")
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        layers += _checked(module) if is_list else [module]  # type: ignore[arg-type]
    if not layers:
        raise InputError("There are no layers to rewind; pass at least one.")
    return layers
