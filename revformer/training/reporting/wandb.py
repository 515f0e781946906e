"""The wandb client, behind a guard: no trouble with it ends a run."""

import html
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from revformer.settings import Rules, Section, setting

logger = logging.getLogger(__name__)

_PATIENCE = 60  # seconds for the last uploads, which must not hold up a requeue


@dataclass
class WandbConfig(Section):
    """The `wandb.*` keys. Nothing is sent unless `mode` is "online".

    Examples:
        >>> wandb = revformer.WandbConfig(mode="offline", project="long-context")
    """

    _prefix = "wandb."
    _resume = "free"

    mode: str = setting("disabled", Rules(choices=("disabled", "offline", "online")))
    """Whether and how to log to wandb."""
    project: str = setting("revformer", Rules(is_text=True))
    """The wandb project."""
    entity: str | None = None
    """The wandb user or team."""
    name: str | None = setting(None, Rules(is_text=True))
    """The run's name. A sweep sets it."""
    group: str | None = setting(None, Rules(is_text=True))
    """The run's group. A sweep sets it."""
    tags: list[str] = setting([])
    """The run's tags."""
    system_stats: bool = False
    """Also log system statistics. To get them, wandb probes cloud metadata addresses."""


class WandbLogger:
    """Sends each step once, under one id, however often the run is resumed."""

    def __init__(
        self, options: WandbConfig, directory: Path, run_id: str, config: dict[str, Any]
    ) -> None:
        self._run: Any = None
        self._sent = 0
        # Online, the server knows how far the run has come. Offline, this file does.
        self._marker = directory / "wandb" / f"{run_id}.step" if options.mode == "offline" else None
        if options.mode == "disabled":
            return
        with self._guard():
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            self._run = wandb.init(
                id=run_id,
                resume="allow",  # offline too, or `wandb sync` would replace the earlier parts
                dir=directory,
                mode="online" if options.mode == "online" else "offline",
                project=options.project,
                entity=options.entity,
                name=options.name,
                group=options.group,
                tags=options.tags,
                config=config,
                reinit="create_new",
                settings=wandb.Settings(
                    console="off",
                    init_timeout=30,
                    login_timeout=30,
                    finish_timeout=_PATIENCE,
                    x_disable_stats=not options.system_stats,
                    x_disable_machine_info=not options.system_stats,
                ),
            )
            if self._marker is None:
                self._sent = self._run.step - 1
            else:
                with suppress(OSError, ValueError):
                    self._sent = int(self._marker.read_text())

    def log(self, row: dict[str, Any], sample: str | None = None) -> None:
        if self._run is None or row["step"] <= self._sent:
            return
        with self._guard():
            import wandb

            values = {
                key: value for key, value in row.items() if key != "step" and value is not None
            }
            if sample is not None:
                page = f"<pre>{html.escape(sample)}</pre>"
                values["sample"] = wandb.Html(page, data_is_not_path=True)
            self._run.log(values, step=row["step"], commit=True)
            self._sent = row["step"]

    def finish(self, failed: bool) -> None:
        if self._run is None:
            return
        with self._guard():
            self._run.finish(exit_code=int(failed))
            # Only now is it sure that these steps are on disk. After a kill they are sent again.
            if self._marker is not None:
                self._marker.write_text(str(self._sent))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning("wandb failed (%s); going on without it. See metrics.jsonl.", error)
