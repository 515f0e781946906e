"""A canary for each private name of torch that we use, so that a new torch fails here first.

Each test acts through torch's public interface, and looks whether our helper sees the effect.
"""

import ast
import inspect
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from revformer import torch_private as private
from revformer.training.distributed.launch import launch
from tests.support import needs_jit_trace


def leaf():
    return torch.ones(3, requires_grad=True)


def during_backward(function, **options):
    results, x = [], leaf()
    x.register_hook(lambda _: results.append(function()))
    (x * 2).sum().backward(**options)
    return results[0]


def test_every_helper_has_a_canary():
    names = set(private.__all__)
    for node in ast.parse(inspect.getsource(private)).body:
        target = getattr(node, "target", None) or next(iter(getattr(node, "targets", [node])))
        names.add(getattr(target, "name", None) or getattr(target, "id", "_"))
    with open(__file__) as file:
        tested = set(re.findall(r"\bprivate\.(\w+)", file.read()))
    assert {name for name in names if name[0] != "_"} - tested == set()


def test_a_modules_tables_are_live():
    norm, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    private.own_parameters(norm)["weight"] = weight
    private.own_buffers(norm)["running_mean"] = mean
    assert norm.weight is weight
    assert norm.running_mean is mean


def test_the_norms_that_keep_statistics_share_a_class():
    norms = nn.BatchNorm2d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2), nn.LayerNorm(2)
    assert [isinstance(n, private.NormWithStatistics) for n in norms] == [True, True, True, False]


def test_lists_of_tensors_are_changed_as_each_would_be():
    xs, ys = [torch.tensor([1.0, 2]), torch.tensor(4.0)], [torch.zeros(2), torch.tensor(8.0)]
    private.foreach.lerp_(xs, private.foreach.lerp(xs, ys, 0.5), 0.5)
    private.foreach.mul_(xs, 4)
    private.foreach.add_(xs, ys, alpha=-1)
    assert [x.tolist() for x in xs] == [[3, 6], 12]


def test_autograds_threads_can_be_switched_off():
    with torch.autograd.set_multithreading_enabled(True):
        private.set_multithreading(False)
        assert not torch.autograd.is_multithreading_enabled()


def test_submodules_are_found_once_each():
    model = nn.Sequential(shared := nn.Linear(1, 1), nn.Sequential(shared, nn.ReLU()))
    model.add_module("absent", None)
    assert sorted(map(id, private.submodules(model))) == sorted(map(id, model.modules()))


def test_views_and_versions():
    view = (whole := torch.zeros(4))[1:]
    assert private.base_of(view) is whole
    assert private.base_of(whole) is None
    view.add_(1)
    assert private.version(whole) == 1
    with torch.inference_mode():
        assert private.version(torch.zeros(1)) == 0


def test_nests():
    x, y = torch.zeros(2), torch.ones(2).to_sparse()
    nest = {"a": [x, 1], "b": (x[1:], y)}
    leaves, structure = private.tree_flatten(nest)
    assert [*map(id, leaves)] == [*map(id, private.tree_leaves(nest))]
    assert private.tree_unflatten(range(4), structure) == {"a": [0, 1], "b": (2, 3)}
    assert private.tree_map(torch.is_tensor, nest) == {"a": [True, False], "b": (True, True)}
    assert [private.is_plain(z) for z in private.tensors_in(nest)] == [True, True, False]
    assert [*private.storages_in(nest).values()] == [x.untyped_storage()]


def test_the_gradient_mode_is_set_without_a_context():
    with torch.enable_grad():
        private.set_grad_mode(False)
        assert not (leaf() * 2).requires_grad


def test_saved_tensor_hooks_are_popped_only_by_their_owner():
    packed = []

    def pack(x):
        return packed.append(x) or x

    private.push_saved_tensor_hooks(pack, lambda x: x)
    private.pop_saved_tensor_hooks(print)
    leaf().sin()
    private.pop_saved_tensor_hooks(pack)
    private.pop_saved_tensor_hooks(pack)
    leaf().sin()
    assert len(packed) == 1


def test_a_backward_pass_is_seen_from_inside():
    assert private.backward_id() is None
    assert len({None, *(during_backward(private.backward_id) for _ in range(2))}) == 3
    assert not during_backward(private.graph_is_retained)
    assert during_backward(private.graph_is_retained, retain_graph=True)
    assert private.graph_is_retained()


def test_a_callback_runs_when_the_last_gradient_is_in_place():
    seen, x = [], leaf()
    (y := x * 2).register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad)))
    y.sum().backward()
    assert seen[0].tolist() == [2, 2, 2]


def test_a_graph_is_walked_and_its_nodes_are_numbered():
    x, w = leaf(), leaf()
    old, number = x * 2, private.next_node_number()
    assert {*map(id, private.graph_leaves([old + w]))} == {id(x), id(w)}
    assert private.reaches_before(old + w, number)
    assert not private.reaches_before(w * 2, number)


def test_gradients_in_a_batch_are_told_from_one():
    seen, x = [], leaf()
    (y := x * 2).register_hook(lambda grad: seen.append(private.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(3), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    assert seen == [False, True]


def test_a_function_is_applied_directly():
    class Tripling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    private.direct_apply(Tripling)(x := leaf()).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    "kind", ["forward_pre", "forward", "full_backward", "full_backward_pre"], ids=str
)
def test_every_kind_of_hook_is_seen(kind, is_global):
    module = nn.ReLU()
    owner, prefix = (nn.modules.module, "register_module") if is_global else (module, "register")
    assert not private.has_hooks(module)
    with getattr(owner, f"{prefix}_{kind}_hook")(print):
        assert private.has_hooks(module)
        assert private.has_forward_hooks(module) == ("forward" in kind)
    if "backward" in kind and is_global:  # torch remembers that the hooks were the full kind
        nn.modules.module._global_is_full_backward_hook = None


def test_hooks_are_removed_by_their_functions():
    module, calls = nn.ReLU(), []
    ours, theirs = (partial(lambda name, *_: calls.append(name), name) for name in "ab")
    for hook in ours, theirs:
        module.register_forward_pre_hook(hook)
        module.register_forward_hook(hook)
    private.remove_forward_hooks([module], [ours])
    module(leaf())
    assert calls == ["b", "b"]


def test_data_parallel_makes_its_copies_through_the_method_that_we_replace():
    name, module, seen = "_replicate_for_data_parallel", nn.Linear(1, 1), []
    assert f"module.{name}()" in inspect.getsource(nn.parallel.replicate)
    private.on_replication(module, seen.append)
    replica = getattr(module, name)()
    private.on_replication(module, None)
    getattr(module, name)()
    assert seen == [replica]


def test_a_loaders_workers_are_ended():
    before = set(torch.multiprocessing.active_children())
    batches = iter(DataLoader(range(9), num_workers=1))
    (worker,) = set(torch.multiprocessing.active_children()) - before
    private.end_workers(batches)
    assert not worker.is_alive()


def test_the_choice_of_attention_kernels_is_read_and_set():
    usual = private.attention_flags()
    backends = "MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"
    for backend in backends:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            assert private.attention_flags() == tuple(name == backend for name in backends)
            private.set_attention_flags(*usual)
            assert private.attention_flags() == usual


def test_the_default_device_is_seen():
    assert private.default_device().type == "cpu"
    with torch.device("meta"):
        assert private.default_device().type == "meta"
        assert not private.has_values(torch.zeros(1))


def test_fake_tensors_are_seen():
    from torch._subclasses import FakeTensorMode

    assert private.fake_mode() is None
    assert private.can_read(leaf())
    with FakeTensorMode() as mode:
        assert private.fake_mode() is mode
        assert isinstance(x := torch.zeros(1), private.FakeTensor)
        assert not private.can_read(x)


def test_observers_are_seen():
    class Passing(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    assert not private.is_observed()
    for observer in Passing(), torch.autograd.profiler.profile():
        with observer:
            assert private.is_observed()


def _with_duals(module, x):
    with torch.autograd.forward_ad.dual_level():
        module(x)


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (lambda module, x: module(x), (False, False)),
        (lambda module, x: torch.compile(module, backend="eager")(x), (False, False)),
        (lambda module, x: torch.vmap(module)(x), (True, False)),
        (_with_duals, (True, False)),
        pytest.param(
            lambda module, x: torch.jit.trace(module, x, check_trace=False),
            (True, True),
            marks=needs_jit_trace,
        ),
        (lambda module, x: torch.export.export(module, (x,)), (True, True)),
    ],
    ids=["eager", "compile", "vmap", "forward AD", "trace", "export"],
)
@pytest.mark.filterwarnings("ignore")
def test_tracers_are_seen(tool, expected):
    class Asking(nn.Module):
        def forward(self, x):
            assert (private.is_traced(), private.is_tracing_for_export()) == expected
            return x + 1

    tool(Asking(), torch.ones(2))


def test_the_compiler_obeys_our_marks():
    @private.never_compiled
    def opaque():
        return torch.compiler.is_compiling()

    @private.constant_when_compiled
    def constant():
        return len(inspect.stack()) > 0  # which could not be compiled

    assert torch.compile(lambda x: x + opaque(), backend="eager")(torch.zeros(1)) == 0
    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(leaf())[0] == 2


def test_under_our_settings_the_compiler_prefers_its_oldest_graph():
    used = []

    def backend(graph, inputs):
        is_first = not used
        return lambda *args: used.append(is_first) or graph(*args)

    with private.compiler_settings(recompile_limit=99):
        assert torch._dynamo.config.recompile_limit == 99
        double = torch.compile(lambda x: x * 2, backend=backend)
        for size in 2, 3, 2:  # the second graph takes any size
            double(torch.ones(size))
    assert used == [True, False, True]


def test_a_compiled_modules_names_lose_their_wrapper():
    names = torch.compile(nn.Linear(1, 1), backend="eager").state_dict()
    assert [*map(private.uncompiled_name, names)] == ["weight", "bias"]


def test_a_subclass_may_have_no_storage_and_be_passed_by():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "overridden"

        __torch_dispatch__ = __torch_function__

    x = private.tensor_without_storage(Empty, (2**40, 2), torch.half, torch.device("cpu"))
    assert x.size() == "overridden"
    assert private.run_without_overrides(torch.Tensor.size, x) == (2**40, 2)


def test_a_subclass_can_leave_functions_alone_and_see_what_an_operator_writes():
    class Watching(torch.Tensor):
        is_streamed, __torch_function__ = True, private.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            written.append(private.written_arguments(func, args, kwargs or {}))
            return y

    x = private.tensor_without_storage(Watching, (2,), torch.float32, torch.device("cpu"))
    y, written = torch.ones(2), []
    assert type(x + 1) is torch.Tensor
    y.add_(x), torch.neg(x, out=y)
    assert [[z is y for z in tensors] for tensors in written] == [[], [True], [True]]
    assert (private.is_streamed(x), private.is_streamed(y)) == (True, False)


def test_a_saved_tensor_is_found_in_its_file(tmp_path):
    torch.save([torch.zeros(3), torch.tensor([*b"abc"], dtype=torch.uint8)], tmp_path / "a")
    start = private.offset_in_file(torch.load(tmp_path / "a", map_location="meta")[1])
    assert (tmp_path / "a").read_bytes()[start : start + 3] == b"abc"


def _ask_wrappers():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    plain, first, second = (nn.Linear(2, 2) for _ in range(3))
    FullyShardedDataParallel(first, device_id=torch.device("cpu"))
    fully_shard(second, mesh=dist.init_device_mesh("cpu", (2,)))
    marks = [(private.is_under_fsdp(m), private.is_under_fsdp1(m)) for m in (plain, first, second)]
    ddp = DistributedDataParallel(plain, static_graph=True)
    before = private.can_skip_sync(ddp)
    ddp(torch.ones(2)).sum().backward()
    own = nn.Linear(2, 2)
    nn.init.constant_(own.weight, dist.get_rank()).requires_grad_(False)
    private.hide_from_ddp(own, ["weight"])
    assert (DistributedDataParallel(own).module.weight == dist.get_rank()).all()
    sharded = [private.is_sharded(m.weight) for m in (plain, second)]
    return marks, sharded, [before, private.can_skip_sync(ddp)]


def test_the_marks_of_ddp_and_fsdp_are_seen():
    marks, sharded, can_skip = launch(_ask_wrappers, 2)
    assert marks == [(False, False), (True, True), (True, False)]
    assert sharded == can_skip == [False, True]
