"""What sweeps need of Hydra's launchers and sweepers."""

import os
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from revformer.cli.overrides import key_of
from revformer.training.checkpoints.files import set_aside

_VISIBLE, _SAVED = "CUDA_VISIBLE_DEVICES", "REVFORMER_VISIBLE_DEVICES"


def gpus_for_a_job(arguments: list[str], *, _root_: DictConfig) -> int:
    """Slurm is asked once for all jobs of a sweep, so each gets what the largest needs."""
    swept = OmegaConf.select(_root_, "hydra.sweeper.params") or {}
    overrides = [*(f"{key}={value}" for key, value in swept.items()), *arguments]

    def values(key: str) -> list[Any]:
        if not (given := [text for text in overrides if key_of(text) == key]):
            return [OmegaConf.select(_root_, key)]
        parsed = OverridesParser.create().parse_override(given[-1])
        return list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]

    return 0 if set(values("trainer.device")) == {"cpu"} else max(values("trainer.nproc"))


def keep_visible_gpus() -> None:
    """submitit's local launcher hides all GPUs from its jobs. They get back what the sweep had."""
    env = os.environ
    if env.get("SUBMITIT_EXECUTOR") != "local":
        env[_SAVED] = env.get(_VISIBLE, "all")
    elif env.get(_SAVED) == "all":
        env.pop(_VISIBLE, None)
    elif _SAVED in env:
        env[_VISIBLE] = env[_SAVED]


def draws_its_jobs(hydra: Any) -> bool:
    """Whether the sweeper, as Optuna's does, gives other jobs each time that it is started."""
    return not hydra.sweeper._target_.endswith(".BasicSweeper")


def keep_earlier_results(sweep: Path) -> None:
    if (results := sweep / "optimization_results.yaml").exists():
        set_aside(results)
