"""The tasks of `srun` as ranks, in the variables that torchrun would have set."""

import os
import re


def slurm_ranks() -> dict[str, str]:
    """Empty unless this is one of several tasks of a step, and nothing else has named its rank.

    A batch script has SLURM_NTASKS too, but only srun sets the variables of a step.
    """
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or {"RANK", "WORLD_SIZE"} & env.keys():
        return {}
    step = int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", 0))
    sees_one_gpu = "," not in env.get("CUDA_VISIBLE_DEVICES", ",")  # as under --gpus-per-task=1
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if sees_one_gpu else env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": _tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])[
            int(env["SLURM_NODEID"])
        ],
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": env.get("MASTER_PORT") or str(15_000 + step % 15_000),
    }


def _first_host(hosts: str) -> str:
    """Of a list such as "gpu[07-09,12],big3"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _tasks_by_node(counts: str) -> list[str]:
    """From a list such as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [count for count, repeats in runs for _ in range(int(repeats or 1))]
