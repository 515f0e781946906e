"""The team of sleeping threads that keeps OpenMP from spinning on a busy machine."""

import os
import sys
import threading

import pytest
import torch

from revformer.training.distributed import spinning
from tests.tiny_runs import wait_for


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_team_larger_than_the_machine_is_held_only_while_threads_wait_for_cores(monkeypatch):
    def new_threads():
        return len({*os.listdir("/proc/self/task")} - before)

    share, pause = [0.5], threading.Event().wait
    monkeypatch.setattr(spinning, "_share_of_waiting", lambda _: pause(0.01) or share[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before = {*os.listdir("/proc/self/task")}
    with spinning.yielding_when_busy():
        wait_for(lambda: new_threads() >= 2 + len(os.sched_getaffinity(0)), 20)
        share[0] = 0
        wait_for(lambda: new_threads() == 1, 20)
    wait_for(lambda: not new_threads(), 20)
