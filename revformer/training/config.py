from dataclasses import dataclass

from revformer.errors import ConfigError, require_choice
from revformer.settings import Rules, Section, setting
from revformer.training.distributed.world import TIMEOUT


@dataclass
class TrainerConfig(Section):
    """The `trainer.*` keys: how long a run is, its batches, its devices and its checkpoints.

    Examples:
        >>> config = revformer.TrainerConfig(steps=500, batch_size=32, micro_batch_size=8)
    """

    _prefix = "trainer."
    _resume = "free"

    steps: int | None = setting(None, Rules(least=1))
    """End after this many optimizer steps. Without any limit, Python takes 1000."""
    batch_size: int = setting(4, Rules(least=1, most=2**24, resume="fixed"))
    """The examples in a step, over all ranks."""
    micro_batch_size: int = setting(2, Rules(least=1, resume="by request"))
    """The examples in one forward pass. Gradients are accumulated over a step's passes."""
    eval_every: int = setting(200, Rules(least=0))
    """The steps between validations, or 0 to validate only at the end."""
    eval_tokens: int | None = setting(50_000, Rules(least=1))
    """The most tokens to validate on, or null for all."""
    save_every: int = setting(200, Rules(least=0))
    """The steps between checkpoints. The last step and a new best one are always saved."""
    keep_last: int = setting(3, Rules(least=1))
    """How many of the newest checkpoints are kept, beside the best."""
    log_every: int = setting(10, Rules(least=1))
    """The steps between rows of `metrics.jsonl`."""

    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: str = setting(
        "auto", Rules(choices=("auto", "fp32", "bf16", "fp16"), resume="by request")
    )
    """`auto` is bf16 where the hardware has it, fp16 on a GPU that has only that, and otherwise
    fp32.
    """
    nproc: int = setting(1, Rules(least=1, most=512))
    """The processes (ranks) to start on this machine, one for each GPU."""
    threads: int | None = setting(None, Rules(least=1, most=4096))
    """The threads of each rank. By default the ranks share out the cores."""
    strategy: str = setting("ddp", Rules(choices=("ddp", "fsdp")))
    """Whether each rank holds the whole model (`ddp`) or a shard (`fsdp`)."""
    find_unused_parameters: bool = False
    """Under DDP, allow parameters that a loss does not use."""
    deterministic: bool = False
    """Make PyTorch use only deterministic algorithms."""
    compile: bool = False
    """Run each sublayer through `torch.compile`."""
    cuda_graphs: bool = False
    """Capture a micro-batch as a CUDA graph, and replay it."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""
    sequence_ranks: int = setting(1, Rules(least=1))
    """How many ranks share each sequence."""
    timeout: float = setting(TIMEOUT, Rules(least=1, most=10**8))
    """The seconds that a rank waits for the others."""
    max_minutes: float | None = setting(None, Rules(least=0.001, most=10**8))
    """End after this time."""
    max_epochs: float | None = setting(None, Rules(least=0.001, most=10**8))
    """End after this many epochs."""
    sample: bool = True
    """Show a sample at the end, with what the model adds in ⟦brackets⟧."""
    eval_at_start: bool = False
    """Validate and save before the first step, so that the run cannot end worse than it began. It
    is on with `init_from` in the same task.
    """
    micro_batch_tokens: int | None = setting(None, Rules(least=1, resume="by request"))
    """The most tokens in a forward pass of records, with their padding."""
    patience: int | None = setting(None, Rules(least=1))
    """End early if validation has been worse than its best for this many steps."""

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
