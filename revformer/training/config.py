from dataclasses import dataclass

from revformer.errors import require_at_least, require_choice


@dataclass
class TrainerConfig:
    """docs/configuration.md explains each field."""

    steps: int = 1000
    batch_size: int = 4
    micro_batch_size: int = 2
    eval_every: int = 200
    eval_tokens: int | None = 50_000
    save_every: int = 200
    keep_last: int = 3
    log_every: int = 10

    device: str = "auto"
    precision: str = "auto"
    nproc: int = 1
    threads: int | None = None
    strategy: str = "ddp"
    find_unused_parameters: bool = False
    deterministic: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        def named(names: str) -> dict:
            return {f"trainer.{name}": getattr(self, name) for name in names.split()}

        sizes = "steps batch_size micro_batch_size eval_tokens keep_last log_every nproc threads"
        require_at_least(1, **named(sizes))
        require_at_least(0, **named("eval_every save_every"))
        require_choice(("auto", "fp32", "bf16", "fp16"), **named("precision"))
        require_choice(("ddp", "fsdp"), **named("strategy"))
        kind, _, index = self.device.partition(":")
        device = kind if kind == "cuda" and index.isdigit() else self.device
        require_choice(("auto", "cpu", "cuda"), **{"trainer.device": device})
