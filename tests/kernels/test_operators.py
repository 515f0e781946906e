"""Each operator against PyTorch's checks of its schema, its fake form and its gradient, and the
small fused kernels against plain PyTorch in double precision."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from revformer import ReformerLM
from revformer.kernels.rms_norm import rms_norm
from revformer.kernels.swiglu import swiglu, swiglu_apart
from revformer.models.convolution import ShortConvolution
from revformer.models.positions import rotate
from tests.support import assert_equal, relative_error


def assert_operators_pass_opcheck(dtype):
    calls = {}

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "revformer":
                absent = tuple(x is None for x in args)
                calls[operator, absent] = tree_map_only(torch.Tensor, torch.clone, args)
            return operator(*args, **(kwargs or {}))

    sizes = {"dim": 16, "depth": 4, "heads": 2, "bucket_size": 4, "max_len": 32, "n_features": 8}
    model, x = (
        ReformerLM(pattern=["lsh", "local", "favor", "delta"], loss_chunks=2, **sizes),
        torch.randint(9, (2, 11)),
    )
    with Noting(), torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        model(x, targets=x).backward()
        y = torch.randn(3, 5, dtype=dtype, requires_grad=True)
        swiglu_apart(rms_norm(y, torch.ones(5), 1e-6), y).sum().backward()
    for (operator, _), arguments in calls.items():
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
    return {operator.name() for operator, _ in calls}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_operator_is_as_it_declares(dtype):
    only_on_gpus = {f"revformer::{name}" for name in ("gates", "gates_backward", "add_neighbour")}
    assert assert_operators_pass_opcheck(dtype) == defined_operators() - only_on_gpus


def defined_operators():
    return {name for name in torch._C._dispatch_get_all_op_names() if "revformer::" in name}


def derivatives(function, inputs):
    """The output, the gradients, and their gradients."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    weights = torch.arange(out.numel()).view(out.shape).cos().bfloat16().to(out.dtype)
    first = torch.autograd.grad(out, inputs, weights)
    again = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in again), inputs)
    return [x.detach() for x in (out, *first, *second)]


def convolution(causal):
    def convolve(x, weight):
        layer = ShortConvolution(weight.shape[1], len(weight), causal)
        return torch.func.functional_call(layer, {"weight": weight}, (x,))

    return convolve


CASES = {
    "swiglu": (lambda x: swiglu(x * 2), [(3, 70, 2 * 91)]),
    "swiglu of a view": (lambda x: swiglu(x.mT), [(2, 6, 5)]),
    "swiglu of two": (lambda x, y: swiglu_apart(x * 2, y.mT), [(3, 70, 91), (3, 91, 70)]),
    "rms norm": (lambda x, scale: rms_norm(x.mT, scale, 0.01), [(2, 91, 3), (91,)]),
    "rotary": (lambda x: rotate(x, 1000), [(2, 3, 300, 22)]),
    "rotary by row": (lambda x: rotate(x.mT, torch.tensor([[5, 0], [2, 9]])), [(2, 3, 7, 2)]),
    "causal convolution": (convolution(True), [(3, 301, 37), (3, 37)]),
    "centred convolution": (convolution(False), [(2, 70, 5), (4, 5)]),
    "convolution wider than its input": (convolution(False), [(2, 2, 16), (9, 16)]),
}


@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 2e-6), ("bfloat16", 2e-2), ("half", 3e-3)]
)
@pytest.mark.parametrize("name", CASES)
def test_a_fused_kernel_and_two_of_its_derivatives_match_plain_pytorch(name, dtype, error):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape).mul(0.3).to(getattr(torch, dtype)) for shape in shapes]
    got, expected = (
        derivatives(function, inputs),
        derivatives(function, [x.double() for x in inputs]),
    )
    for ours, exact in zip(got, expected, strict=True):
        assert ours.dtype == inputs[0].dtype
        assert relative_error({0: ours}, {0: exact}) < error


@pytest.mark.parametrize("name", ["swiglu", "rotary", "causal convolution"])
def test_the_number_of_threads_changes_no_bit(name):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    expected = derivatives(function, inputs)[: 1 + len(inputs)]
    torch.set_num_threads(3)
    try:
        assert_equal(derivatives(function, inputs)[: 1 + len(inputs)], expected)
    finally:
        torch.set_num_threads(1)


def test_swiglu_is_right_far_from_zero_and_passes_nan_on():
    x = torch.tensor([[-200.0, 200, 0, torch.nan, 3, 3, 3, 3]])
    assert_equal(swiglu(x).nan_to_num(-1), torch.tensor([[0.0, 600, 0, -1]]))
