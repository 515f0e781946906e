from dataclasses import dataclass

from revformer.errors import ConfigError, require_choice
from revformer.settings import Rules, Section, setting
from revformer.training.distributed.world import TIMEOUT


@dataclass
class TrainerConfig(Section):
    """docs/configuration.md explains each field."""

    _prefix = "trainer."
    _resume = "free"

    steps: int | None = setting(None, Rules(least=1))
    batch_size: int = setting(4, Rules(least=1, most=2**24, resume="fixed"))
    micro_batch_size: int = setting(2, Rules(least=1, resume="by request"))
    eval_every: int = setting(200, Rules(least=0))
    eval_tokens: int | None = setting(50_000, Rules(least=1))
    save_every: int = setting(200, Rules(least=0))
    keep_last: int = setting(3, Rules(least=1))
    log_every: int = setting(10, Rules(least=1))

    device: str = "auto"
    precision: str = setting(
        "auto", Rules(choices=("auto", "fp32", "bf16", "fp16"), resume="by request")
    )
    nproc: int = setting(1, Rules(least=1, most=512))
    threads: int | None = setting(None, Rules(least=1, most=4096))
    strategy: str = setting("ddp", Rules(choices=("ddp", "fsdp")))
    find_unused_parameters: bool = False
    deterministic: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    tensorboard: bool = False
    sequence_ranks: int = setting(1, Rules(least=1))
    timeout: float = setting(TIMEOUT, Rules(least=1, most=10**8))
    max_minutes: float | None = setting(None, Rules(least=0.001, most=10**8))
    max_epochs: float | None = setting(None, Rules(least=0.001, most=10**8))
    sample: bool = True
    eval_at_start: bool = False
    micro_batch_tokens: int | None = setting(None, Rules(least=1, resume="by request"))
    patience: int | None = setting(None, Rules(least=1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.steps or self.max_minutes or self.max_epochs):
            self.steps = 1000
        for name in "compile", "cuda_graphs":
            if self.sequence_ranks > 1 and getattr(self, name):
                raise ConfigError(
                    f"trainer.sequence_ranks does not go with trainer.{name}; unset one."
                )
        kind, _, index = self.device.partition(":")
        device = kind if kind == "cuda" and index.isdigit() else self.device
        require_choice(("auto", "cpu", "cuda"), **{"trainer.device": device})
