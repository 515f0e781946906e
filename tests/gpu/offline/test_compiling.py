"""Every kernel that a model launches, compiled for each generation of GPU."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

import revformer
from tests.gpu.offline.fake_gpu import SHARED_MEMORY, fake_gpu, targeting


def launches_of(capability, dtype, is_packed, **options):
    with fake_gpu(capability) as gpu:
        with torch.device("cuda", 0):
            model = revformer.ReformerLM(
                pattern=["lsh", "local", "favor", "delta"], depth=4, loss_chunks=2, **options
            )
            x = torch.randint(256, (1, 4096))
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            loss = model(x, targets=x, documents=x if is_packed else None)
        loss.backward()
    return [launch for launch in gpu.launches if launch.name.startswith("revformer.")]


def compiled(launch):
    args = [x.dtype if isinstance(x, torch.Tensor) else x for x in launch.args]
    return launch.kernel.warmup(*args, grid=(1,), **launch.kwargs)


def spilled_bytes(kernel, folder):
    (binary := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


# The defaults, and what takes the most registers and shared memory.
USUAL = {"is_packed": False}
FULLEST = {"is_packed": True, "attn_dropout": 0.1}
WIDEST = FULLEST | {"head_dim": 128, "n_buckets": 126}
CASES = [
    *((n, "bfloat16", WIDEST) for n in (80, 86, 89, 90)),
    (86, "bfloat16", FULLEST),
    (90, "bfloat16", USUAL),
    (86, "float32", WIDEST),
    (75, "float16", USUAL),
    *((75, dtype, WIDEST) for dtype in ("float16", "float32")),
]


@pytest.mark.parametrize(("capability", "dtype", "options"), CASES, ids=str)
def test_each_kernel_fits_shared_memory_and_in_bf16_spills_nothing(
    capability, dtype, options, tmp_path
):
    launches = launches_of(capability, getattr(torch, dtype), **options)
    assert {launch.name for launch in launches} == _all_kernels()
    with targeting(capability):
        kernels = {compiled(launch): launch.name for launch in launches}
    shared = [(name, kernel.metadata.shared) for kernel, name in kernels.items()]
    assert [pair for pair in shared if pair[1] > SHARED_MEMORY[capability]] == []
    if dtype == "bfloat16":
        spills = [(name, spilled_bytes(kernel, tmp_path)) for kernel, name in kernels.items()]
        assert [pair for pair in spills if pair[1]] == []


def _all_kernels():
    """Read off the source: the Triton functions that no other one calls."""
    root, defined, called = Path(revformer.__file__).parents[1], {}, set()
    for path in root.glob("revformer/kernels/**/gpu*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            if re.search(
                "kernel|triton.jit", "".join(map(ast.unparse, getattr(node, "decorator_list", [])))
            ):
                defined[f"{module}.{node.name}"] = node.name
                called |= {ast.unparse(n.func) for n in ast.walk(node) if isinstance(n, ast.Call)}
    return {path for path, name in defined.items() if name not in called}
