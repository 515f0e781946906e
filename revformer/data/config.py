from dataclasses import dataclass, field

from revformer.errors import ConfigError, require_at_least, require_choice


@dataclass
class DataConfig:
    """docs/configuration.md explains each field."""

    name: str = "stdlib"
    path: str | None = None
    val_path: str | None = None
    split: list[float] = field(default_factory=lambda: [90.0, 5.0, 5.0])
    format: str = "auto"
    encoding: str | None = None
    text_field: str = "text"
    tokenizer: str | None = None
    seq_len: int = 1024
    url: str | None = None
    checksum: str | None = None
    dir: str = "data"

    def __post_init__(self) -> None:
        require_at_least(1, **{"data.seq_len": self.seq_len})
        require_choice(("auto", "text", "jsonl", "bytes"), **{"data.format": self.format})
        if len(self.split) not in (2, 3) or min(self.split) < 0 or min(self.split[:2]) <= 0:
            raise ConfigError(
                f"data.split={self.split} is not valid; give the shares of training, validation "
                "and test, as in [90,5,5]. Only the last may be 0."
            )
        if self.encoding is not None:
            try:
                b"    ".decode(self.encoding, "ignore")
            except LookupError:
                raise ConfigError(
                    f"data.encoding={self.encoding} is unknown; use a name such as utf-8 or cp1252."
                ) from None
        if self.tokenizer == "bytes":
            self.tokenizer = None
