"""Make a kernel an operator, `torch.ops.revformer.NAME`, that PyTorch's own tools understand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from revformer.torch_private import direct_apply, is_batched, is_observed

_library = torch.library.Library("revformer", "DEF")


class Operator:
    """Takes its arguments by position.

    The way through PyTorch's dispatcher takes longer than a small kernel does, so a call goes
    that way only under `torch.compile`, the profiler or a dispatch mode.
    """

    def __init__(
        self, kernel: Callable, fake: Callable, flops: Callable | None, mutates: tuple[str, ...]
    ) -> None:
        name = kernel.__name__.lstrip("_")
        _library.define(name + torch.library.infer_schema(kernel, mutates_args=mutates))
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"revformer::{name}", fake, lib=_library)
        packet = getattr(torch.ops.revformer, name)
        if flops:
            formula: Any = lambda *arguments, out_val: flops(*arguments)  # noqa: E731
            register_flop_formula(packet, get_raw=True)(formula)
        self._name, self._kernel, self._direct, self.overload = name, kernel, kernel, packet.default

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed():
            return self.overload(*arguments)
        return (self._direct if torch.is_grad_enabled() else self._kernel)(*arguments)

    def register_autograd(self, setup_context: Callable, backward: Callable) -> None:
        """The two functions are as for `torch.library.register_autograd`."""
        torch.library.register_autograd(
            self.overload, backward, setup_context=setup_context, lib=_library
        )

        def forward(ctx: Any, *inputs: Any) -> Any:
            setup_context(ctx, inputs, output := self._kernel(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._direct = direct_apply(type(self._name, (torch.autograd.Function,), methods))


def operator(
    fake: Callable, flops: Callable | None = None, mutates: tuple[str, ...] = ()
) -> Callable[[Callable], Operator]:
    """For a function with annotations. `fake` and `flops` take the same arguments as it does.

    Args:
        fake: Returns unfilled tensors with the shapes, strides and dtypes of the results.
        flops: Counts the operations of the matrix products that the method needs.
    """
    return partial(Operator, fake=fake, flops=flops, mutates=mutates)


def needs_plain(grad: Tensor) -> bool:
    """Whether a backward pass must be differentiable itself, or has no single `grad` to read."""
    return torch.is_grad_enabled() or (not torch.compiler.is_compiling() and is_batched(grad))


def plain_gradients(
    plain: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Any
) -> list[Any]:
    """The gradients of `inputs` by way of the `plain` form and autograd."""
    create_graph, given = torch.is_grad_enabled(), [x for x in inputs if x is not None]
    with torch.enable_grad(), torch.autocast(given[0].device.type, enabled=False):
        # Distinct nodes to differentiate by, which stay joined to the graph that they came from.
        given = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in given]

        def with_gaps(values: Sequence[Tensor]) -> list[Any]:
            rest = iter(values)
            return [x if x is None else next(rest) for x in inputs]

        outputs = plain(*with_gaps(given))
        return with_gaps(torch.autograd.grad(outputs, given, grads, create_graph=create_graph))
