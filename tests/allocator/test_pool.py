"""The pool changes a whole process's allocator, so each test has a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from revformer import cpu_pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool is for Linux")

PRELUDE = """
import ctypes, os, random, re, threading, torch
from contextlib import ExitStack
from revformer import Reformer, cpu_pool

def mib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

def allocator():
    get = ctypes.CDLL(torch.__path__[0] + "/lib/libc10.so")._ZN3c1015GetCPUAllocatorEv
    get.restype = ctypes.c_void_p
    return get()

pool = ExitStack()
"""


def run(code, **env):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_tensors_keep_their_values_across_threads_forks_and_the_pools_closing():
    run("""
        before, failures = torch.ones(1 << 20), []
        pool.enter_context(cpu_pool())

        def churn(seed, held):
            rng = random.Random(seed)
            for step in range(300):
                held.append((step, torch.full((rng.randint(1, 1 << 19),), step)))
                if len(held) > 6:
                    value, x = held.pop(rng.randrange(len(held)))
                    failures.append(not (x == value).all())

        helds = [[], []]
        threads = [threading.Thread(target=churn, args=pair) for pair in enumerate(helds)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert helds[0] and any(x.data_ptr() % 4096 == 0 for _, x in helds[0])
        if not (child := os.fork()):
            churn(2, helds[0])
            os._exit(any(failures))
        assert os.waitpid(child, 0)[1] == 0
        try:
            torch.empty(1 << 50)
        except RuntimeError as error:
            assert "allocate memory" in str(error)
        else:
            raise AssertionError
        del before
        pool.close()
        churn(3, helds[1])
        assert len(failures) > 800 and not any(failures)
    """)


@pytest.mark.slow
def test_the_pool_holds_no_more_than_was_once_in_use_and_nothing_once_closed():
    run("""
        pool.enter_context(cpu_pool())
        torch.ones(1 << 10)
        start = mib("VmRSS")
        pieces = [torch.ones(1 << 19) for _ in range(50)]  # 100 MiB
        del pieces[::2]
        whole = torch.ones(25 << 19)  # fits none of the gaps
        assert 95 < mib("VmRSS") - start < 106
        del pieces, whole
        assert mib("VmRSS") - start > 95
        pool.close()
        assert mib("VmRSS") - start < 6
    """)


@pytest.mark.slow
def test_a_stack_gives_the_same_bits_in_far_less_resident_memory():
    code = """
        torch.manual_seed(0)
        model = Reformer(64, 5, 2, pattern=["local"], window=2, ff_dim=8)
        x = torch.randn(1, 16384, 64)
        pool.enter_context(cpu_pool())
        model(x[:, :4096]).sum().backward()
        start = mib("VmRSS")
        model(x).square().sum().backward()
        print(mib("VmHWM") - start, sum(float(p.grad.sum()) for p in model.parameters()).hex())
    """
    (pooled, ours), (plain, theirs) = (run(code, REVFORMER_POOL=flag).split() for flag in "10")
    assert ours == theirs
    assert float(pooled) < 18 * 4  # streams of 4 MiB
    assert float(pooled) < float(plain)


def test_a_pool_that_is_switched_off_does_nothing(monkeypatch):
    monkeypatch.setenv("REVFORMER_POOL", "0")
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with cpu_pool():
        assert os.environ == before


@pytest.mark.slow
def test_only_the_pool_and_the_trainer_change_the_allocator_and_they_change_it_back(tmp_path):
    run(f"""
        from revformer import Task, Trainer, TrainerConfig
        model, x, theirs, seen = Reformer(64, 1, 2), torch.randn(1, 4096, 64), allocator(), []
        loss = model(x).sum()
        assert allocator() == theirs
        loss.backward()
        with cpu_pool():
            with cpu_pool():
                kept = x.to_mkldnn(), x.clone()
            assert allocator() != theirs
        assert torch.equal(kept[0].to_dense(), kept[1])
        del kept
        assert allocator() == theirs

        class Noting(Task):
            def train_batch(self, indices):
                seen.append(allocator())
                return x

            def loss(self, model, batch):
                return model(batch).square().sum(), 1

        config = TrainerConfig(1, batch_size=1, device="cpu")
        Trainer(torch.nn.LayerNorm(64), Noting(), {str(tmp_path)!r}, config).fit()
        assert seen[0] != theirs == allocator()
    """)
