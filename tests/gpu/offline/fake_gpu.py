"""A GPU that computes nothing: it notes what it is asked to launch, and when the host waits for it.

A launch is a call of a Triton kernel, or of an operator of PyTorch that writes to the device. A few
of those, such as a sort, are several kernels on a real device.
"""

import ctypes
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

import torch
import triton
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from revformer import torch_private
from revformer.kernels import dispatch
from revformer.kernels.build import load_library
from revformer.kernels.delta import library
from revformer.streaming.tensor import StreamedTensor
from revformer.torch_private import tensors_in

aten = torch.ops.aten

# By compute capability, the most that a thread block can ask for, from NVIDIA's programming guide.
SHARED_MEMORY = {
    75: 64 << 10,
    80: 163 << 10,
    86: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
}

_ALLOCATIONS = {
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided,
    aten._unsafe_view, aten.lift_fresh, aten.is_set_to,
}  # fmt: skip
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}


class Launch(NamedTuple):
    name: str
    thread: str
    dtype: torch.dtype | None = None  # of an operator's first input
    kernel: Any = None  # of Triton, with its arguments
    args: tuple = ()
    kwargs: dict = {}


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.clear()

    def clear(self):
        self.launches, self.waits = [], []
        self.moved = 0  # bytes of the tensors that launches have read or written

    def note(self, name, *details):
        self.launches.append(launch := Launch(name, threading.current_thread().name, *details))
        self.moved += 2 * sum(x.nbytes for x in tensors_in(launch.args))  # Triton's may do both

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, func.overloadpacket
        if any(issubclass(kind, StreamedTensor) for kind in types):
            return NotImplemented  # so that its copies and products come here
        # Look inside our own operators, and inside those that are only made of others.
        is_ours = func.namespace == "revformer"
        key = (
            DispatchKey.CompositeExplicitAutograd
            if is_ours
            else DispatchKey.CompositeImplicitAutograd
        )
        if func.namespace != "prim" and torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), key
        ):
            with self:
                return func._op_dk(key, *args, **kwargs)
        given = tensors_in((args, kwargs))
        if packet in _READS and given[0].is_cuda:
            self.waits.append(str(packet))
            if packet is aten._local_scalar_dense:
                return 0.0 if given[0].is_floating_point() else 0
        if packet is aten.is_set_to:
            return args[0].untyped_storage() is args[1].untyped_storage()
        result = func(*args, **kwargs)
        touched = {x.device.type for x in (*given, *tensors_in(result))}
        if "cuda" not in touched or func.is_view or packet in _ALLOCATIONS:
            return result
        if packet in (aten._to_copy, aten.copy_) and "cpu" in touched:
            if not (kwargs.get("non_blocking") or True in args[2:]):
                self.waits.append(str(packet))
        elif func.namespace != "prim" and torch.Tag.inplace_view not in func.tags:
            self.moved += sum(x.nbytes for x in (*given, *tensors_in(result)))
            # Joining tensors of several dtypes copies them one by one.
            is_mixed = packet in (aten.cat, aten.stack) and len({x.dtype for x in given}) > 1
            for _ in given if is_mixed else [None]:
                self.note(str(packet), given[0].dtype if given else None)
        return result


@contextmanager
def fake_gpu(capability=90):
    """Inside, all new tensors are fake, and "cuda" is a device of this compute capability."""
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), ctypes.RTLD_GLOBAL)
    assert load_library(Path(__file__).with_name("no_device.cpp"), with_torch=True)
    gpu = FakeGpu()

    def launcher(kernel, grid):
        return lambda *args, **kwargs: gpu.note(_name_of(kernel), None, kernel, args, kwargs)

    def tolist(x):
        gpu.waits += ["tolist"] * x.is_cuda
        return _zeros(x.shape)

    with ExitStack() as stack:
        for name, value in _cuda_functions(capability).items():
            stack.enter_context(patch.object(torch.cuda, name, value))
        # The engine spares fake tensors its guards, which would make the counts too low.
        for name, value in _as_if_real().items():
            original = getattr(torch_private, name)
            for module in [m for key, m in sys.modules.items() if key.startswith("revformer.")]:
                if vars(module).get(name) is original:
                    stack.enter_context(patch.object(module, name, value))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", launcher))
        stack.enter_context(patch.object(FakeTensor, "tolist", tolist))
        stack.enter_context(patch.object(torch.nn.Module, "to", _move))
        stack.enter_context(
            patch("torch.utils._foreach_utils._foreach_supported_types", [FakeTensor])
        )
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the only one that every build has
        stack.enter_context(targeting(capability))
        stack.callback(_forget_devices)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(gpu)


@contextmanager
def targeting(capability):
    """Have Triton compile for a device that is not there."""
    driver = MagicMock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # the key of Triton's caches
    driver.utils.get_device_properties.return_value = {
        "max_shared_mem": SHARED_MEMORY[capability],
        "multiprocessor_count": 64,
    }
    with patch.object(triton.runtime.driver, "_active", driver):
        yield


def _cuda_functions(capability):
    version = divmod(capability, 10)
    properties = SimpleNamespace(
        major=version[0],
        minor=version[1],
        shared_memory_per_multiprocessor=SHARED_MEMORY[capability] + 1024,
    )
    state = torch.zeros(16, dtype=torch.uint8)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": capability >= 80,
        "is_current_stream_capturing": False,
        "get_device_capability": version,
        "get_device_properties": properties,
        "get_device_name": "fake",
        "get_rng_state": state,
        "max_memory_allocated": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        **dict.fromkeys(["set_rng_state", "set_device", "manual_seed_all", "_lazy_init"]),
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


def _as_if_real():
    return {
        "has_values": lambda x: not x.is_meta,
        "is_plain": lambda x: type(x) in (torch.Tensor, FakeTensor) and x.layout == torch.strided,
    }


def _move(model, device):
    """`Module.to`, which cannot swap real tensors for fake ones."""
    for module in model.modules():
        for table in module._parameters, module._buffers:
            for name, x in [
                (name, x) for name, x in table.items() if x is not None and not x.is_cuda
            ]:
                empty = torch.empty(x.shape, dtype=x.dtype, device=device)
                table[name] = x.to(device) if isinstance(x, StreamedTensor) else empty
                if table is module._parameters:
                    table[name] = torch.nn.Parameter(table[name], x.requires_grad)
    return model


def _forget_devices():
    for function in (*vars(dispatch).values(), *vars(library).values()):
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def _name_of(kernel):
    while not isinstance(kernel, triton.JITFunction):  # under an autotuner
        kernel = kernel.fn
    return f"{kernel.__module__}.{kernel.__name__}"


def _zeros(shape):
    return [_zeros(shape[1:]) for _ in range(shape[0])] if shape else 0
