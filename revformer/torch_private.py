"""The private functions of PyTorch that revformer relies on, in one place."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.module_tracker import ModuleTracker

__all__ = [
    "FakeTensor",
    "NormWithStatistics",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]

_CPU = torch.device("cpu")
_Function = TypeVar("_Function", bound=Callable[..., Any])


# A module's own parameters and buffers by name: the live dicts, which the engine swaps things into.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
# The tensor that a view looks into, or None.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


# `torch.set_grad_enabled` without the context manager, which an interrupt can leave half done.
set_grad_mode: Callable[[bool], None] = torch._C._set_grad_enabled
set_multithreading: Callable[[bool], None] = torch._C._set_multithreading_enabled
# Operations on lists of tensors, which take one launch for a whole list.
foreach = SimpleNamespace(
    add_=torch._foreach_add_,
    mul_=torch._foreach_mul_,
    lerp=torch._foreach_lerp,
    lerp_=torch._foreach_lerp_,
)
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks


def pop_saved_tensor_hooks(pack: Callable[..., Any]) -> None:
    """If `pack` is the hook in force."""
    top = cast(Any, torch._C._autograd)._top_saved_tensors_default_hooks(True)
    if top and top[0] == pack:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def backward_id() -> int | None:
    """Identify the running backward pass, if there is one."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def graph_is_retained() -> bool:
    """Whether the graph outlives the running backward pass. True outside of one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def can_skip_sync(ddp: DistributedDataParallel) -> bool:
    """With `static_graph`, DDP asserts if its very first backward pass is under `no_sync`."""
    return not ddp.static_graph or getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """DDP will not broadcast the parameters of these names."""
    known = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*known, *names]


def end_workers(batches: Any) -> None:
    """Of the iterator of a `DataLoader`."""
    batches._shutdown_workers()


def has_forward_hooks(module: nn.Module, with_forward: bool = True) -> bool:
    """`with_forward` counts a `forward` that has been set on the instance.

    A FLOP counter's hooks do not count. They change nothing, and may see only one of two runs.
    """
    shared = nn.modules.module
    own: Any = module._forward_hooks or module._forward_pre_hooks
    own = own or (with_forward and "forward" in vars(module))
    if own or not (shared._global_forward_hooks or shared._global_forward_pre_hooks):
        return bool(own)
    hooks = *shared._global_forward_hooks.values(), *shared._global_forward_pre_hooks.values()
    return not all(isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in hooks)


def has_hooks(module: nn.Module, with_forward: bool = True) -> bool:
    shared = nn.modules.module
    backward = module._backward_hooks or module._backward_pre_hooks
    shared_backward = shared._global_backward_hooks or shared._global_backward_pre_hooks
    return bool(backward or shared_backward) or has_forward_hooks(module, with_forward)


def remove_forward_hooks(modules: Iterable[nn.Module], hooks: Collection[Callable]) -> None:
    """By their functions, since an interrupt may strike before a handle has been kept."""
    for module in modules:
        for table in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in table.items() if hook in hooks]:
                del table[key]


def on_replication(module: nn.Module, action: Callable[[nn.Module], None] | None) -> None:
    """Have `DataParallel` pass each copy of `module` to `action`. None ends that."""
    vars(module).pop("_replicate_for_data_parallel", None)
    if action:
        vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module, action)


def _replicate(module: nn.Module, action: Callable[[nn.Module], None]) -> nn.Module:
    action(replica := type(module)._replicate_for_data_parallel(module))
    return replica


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_under_fsdp1(module: nn.Module) -> bool:
    """It marks the parameters that it has flattened, or takes them out of the module."""
    flattened = (getattr(p, "_fsdp_flattened", False) for p in module.parameters())
    return is_under_fsdp(module) and next(flattened, True)


def uncompiled_name(name: str) -> str:
    """The name of a parameter or a submodule, without the wrappers of `torch.compile`."""
    return name.replace("_orig_mod.", "")


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    return [x for x in tree_leaves(nest) if isinstance(x, Tensor)]


def storages_in(nest: object) -> dict[int, torch.UntypedStorage]:
    """The distinct storages of the dense tensors in `nest`, by identity."""
    dense = (x for x in tensors_in(nest) if x.layout == torch.strided and not is_streamed(x))
    return {id(storage): storage for storage in (x.untyped_storage() for x in dense)}


def is_plain(x: object) -> bool:
    """Whether `x` is a dense tensor of no subclass."""
    return type(x) is Tensor and x.layout == torch.strided and not x.is_nested


def tensor_without_storage(
    kind: Any, shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any
) -> Any:
    """An instance of a subclass that defines `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, **layout)


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def written_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes in place."""
    parameters = operator._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(p.name) for p in parameters if p.is_write])


def offset_in_file(tensor: Tensor) -> int:
    """Of the storage of a tensor that `torch.load` has put on the meta device."""
    return cast(Any, tensor.untyped_storage())._checkpoint_offset


def run_without_overrides(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Passes by the `__torch_function__` of its arguments."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def version(tensor: Tensor) -> int:
    """The count of in-place changes, which inference tensors do not keep."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def submodules(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` in another order, at a tenth of the cost."""
    found: list[Any] = [module]
    seen = {id(module), id(None)}
    for parent in found:
        for child in parent._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def attention_flags() -> tuple[bool, ...]:
    """Which kernels `scaled_dot_product_attention` may choose, on the CPU too."""
    return (
        torch._C._get_math_sdp_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
    )


def set_attention_flags(math: bool, flash: bool, efficient: bool, cudnn: bool) -> None:
    torch.backends.cuda.enable_math_sdp(math)
    torch.backends.cuda.enable_flash_sdp(flash)
    torch.backends.cuda.enable_mem_efficient_sdp(efficient)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)


def default_device() -> torch.device:
    """`torch.get_default_device`, which is slow, only where one may have been set."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU


def fake_mode() -> object | None:
    """The active `FakeTensorMode`, under which tensors have no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_observed() -> bool:
    """Whether the profiler or a dispatch mode, such as a FLOP counter, is looking at operators."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._autograd._profiler_enabled()


def is_traced() -> bool:
    """Whether `torch.export`, `torch.jit.trace`, `torch.func` or forward-mode AD is running.

    These get PyTorch's own operators only, and no decision that depends on a value or a length.
    """
    if torch.compiler.is_dynamo_compiling():
        return _is_exporting()
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transformed or torch._C._is_tracing() or torch.compiler.is_exporting()


def is_tracing_for_export() -> bool:
    return torch._C._is_tracing() or torch.compiler.is_exporting()


def is_batched(grad: Any) -> bool:
    """Whether `grad` stands for many gradients, as under `jacobian(vectorize=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its second of imports."""
    cast(Any, function)._dynamo_marked_constant = True
    return function


@constant_when_compiled
def _is_exporting() -> bool:
    """Really called, since torch 2.10's compiler would answer True for it."""
    return torch.compiler.is_exporting()


@contextmanager
def compiler_settings(recompile_limit: int) -> Iterator[None]:
    """Also makes the compiler try its oldest graph first. Otherwise a later and more general one
    could serve the second run of a sublayer, and save other tensors than the first did."""
    from torch._C._dynamo import eval_frame
    from torch._dynamo import config

    prefer_newest = cast(Any, eval_frame)._set_lru_cache
    prefer_newest(False)
    try:
        with config.patch(recompile_limit=max(recompile_limit, config.recompile_limit)):
            yield
    finally:
        prefer_newest(True)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python wrapper that serves `torch.func`."""
    return cast(Any, super(torch.autograd.Function, function)).apply


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values, which no compiler or trace would follow."""
    return not (torch.compiler.is_compiling() or is_traced()) and has_values(tensor)


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor, without the import of `torch.distributed.tensor`."""
    return hasattr(tensor, "device_mesh")


def is_streamed(tensor: object) -> bool:
    """Whether it is a `StreamedTensor`, for the code on which that class itself is built."""
    return hasattr(tensor, "is_streamed")


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without its second of imports at decoration."""
    return cast(_Function, torch._disable_dynamo(function))


def graph_leaves(outputs: Any) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass from `outputs` would fill."""
    yield from (root for root in tensors_in(outputs) if root.is_leaf)
    yield from (node.variable for node in _graph_nodes(outputs) if hasattr(node, "variable"))


# Autograd numbers the nodes that a thread makes, in order.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def reaches_before(outputs: Any, number: int) -> bool:
    """Whether the graph of `outputs` has a node that is older than this number."""
    return any(node._sequence_nr() < number for node in _graph_nodes(outputs))


def _graph_nodes(outputs: Any) -> Iterator[Any]:
    pending = [root.grad_fn for root in tensors_in(outputs) if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
