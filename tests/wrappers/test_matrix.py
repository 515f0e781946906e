from functools import cache, partial

import pytest

from revformer.training.distributed.launch import launch
from tests.support import assert_equal
from tests.wrappers.matrix import CASES, LLAMA, NATIVE, STEPS, THIRD_PARTY, modes, run_cells

QUICK = "DDP", "FSDP2 on blocks"
# The wrappers of a group share one start of the processes.
GROUPS = [
    QUICK,
    tuple(name for name in NATIVE if name not in QUICK),
    ("Lightning Trainer", "Fabric", "Accelerate", "transformers Trainer"),
    ("DeepSpeed ZeRO 1", "DeepSpeed ZeRO 2"),
    ("DeepSpeed ZeRO 3",),
    ("FSDP1",),
    ("torch.compile",),
]
SLOW = [pytest.mark.slow, pytest.mark.timeout(1800)]


@cache
def results(group, with_llama):
    return launch(partial(run_cells, group, [LLAMA] if with_llama else CASES), 2)


@pytest.mark.parametrize("case", [*CASES, pytest.param(LLAMA, marks=SLOW)])
@pytest.mark.parametrize(
    "wrapper", [pytest.param(w, marks=[] if w in QUICK else SLOW) for w in NATIVE | THIRD_PARTY]
)
def test_reversible_equals_stored_under_the_wrapper_and_follows_one_process(wrapper, case):
    cell = results(next(group for group in GROUPS if wrapper in group), case == LLAMA)[
        wrapper, case
    ]
    assert len(cell["reversible"]) == 1 + STEPS
    for memory in modes(wrapper, case):
        assert_equal(cell[memory], cell["store"])

    update, expected = (weights[1] - weights[0] for weights in (cell["reversible"], cell["alone"]))
    rounding = 0.03 if case == "half weights" or "mixed" in wrapper else 1e-5
    assert (update - expected).norm() < rounding * expected.norm()
