from dataclasses import dataclass, replace
from typing import Any

from revformer.errors import ConfigError, require_choice
from revformer.settings import Rules, Section, setting

_PLACE = Rules(is_path=True, resume="free")  # the fingerprint guards the data, not its place
FORMATS = (
    *("auto", "text", "jsonl", "csv", "raw_tsv", "parquet", "arrow", "fasta", "conll"),
    *("tokens", "bytes"),
)
BPE, BYTES = "bpe", "bytes"  # as `tokenizer`: train one; take none
_ID_TYPES = "uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"


@dataclass
class DataConfig(Section):
    """docs/configuration.md explains each field."""

    _prefix = "data."

    name: str = "stdlib"
    path: str | None = setting(None, _PLACE)
    val_path: str | None = setting(None, _PLACE)
    split: list[float] = setting([90.0, 5.0, 5.0])
    format: str = setting("auto", Rules(choices=FORMATS, resume="free"))
    encoding: str | None = setting(None, Rules(resume="free"))
    text_field: Any = setting("text", Rules(is_text=True))  # or a list of two
    tokenizer: str | None = setting(None, replace(_PLACE, may_be_a_name=True))
    seq_len: int = setting(1024, Rules(least=1, most=2**30))
    url: str | None = setting(None, Rules(is_text=True, resume="free"))
    checksum: str | None = setting(None, Rules(resume="free"))
    dir: str = setting("data", _PLACE)
    start_len: int | None = setting(None, Rules(least=1))
    growth_steps: int | None = setting(None, Rules(least=1, is_derived=True))
    isolate_documents: bool = False
    split_seed: int | str | None = "auto"
    separator: str | None = setting(None, Rules(is_text=True))
    token_dtype: str | None = None
    vocab_size: int | None = setting(None, Rules(least=256, most=2**18))
    row_shape: list[int] | None = setting(None, Rules(resume="free", is_derived=True))
    test_path: str | None = setting(None, _PLACE)
    split_by: str = setting("auto", Rules(choices=("auto", "content", "position")))
    split_field: str | None = setting(None, Rules(is_text=True))
    reshuffle: bool = setting(True, Rules(resume="by request"))
    columns: list[str] = setting([])
    numbers: str = setting(
        "auto", Rules(choices=("auto", "measurements", "tokens"), is_derived=True)
    )
    group_by_length: bool = setting(False, Rules(resume="by request"))

    @property
    def text_fields(self) -> tuple[str, ...]:
        """One, or the two of a pair."""
        is_list = isinstance(self.text_field, list | tuple)
        return tuple(map(str, self.text_field if is_list else [self.text_field]))

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.split) not in (2, 3) or min(self.split) < 0 or min(self.split[:2]) <= 0:
            raise ConfigError(
                f"data.split={self.split} is not valid; give the shares of training, validation "
                "and test, as in [90,5,5]. Only the last may be 0."
            )
        if len(self.text_fields) not in (1, 2):
            raise ConfigError(
                f"data.text_field={self.text_field} is not valid; name one field, or the two of a "
                "pair. For a table of numbers, set data.columns."
            )
        if self.split_field and self.split_by != "auto":
            raise ConfigError(
                "data.split_field has no effect without data.split_by=auto; unset one."
            )
        if self.encoding is not None:
            try:
                b"    ".decode(self.encoding, "ignore")
            except LookupError:
                raise ConfigError(
                    f"data.encoding={self.encoding} is unknown; use a name such as utf-8 or cp1252."
                ) from None
        if self.token_dtype is not None:
            require_choice(_ID_TYPES, **{"data.token_dtype": self.token_dtype})
        if isinstance(self.split_seed, str) and self.split_seed != "auto":
            raise ConfigError(
                f"data.split_seed={self.split_seed} is unknown; use a number or null."
            )
        if self.tokenizer == BYTES:
            self.tokenizer = None
        if self.vocab_size and self.tokenizer != BPE:
            raise ConfigError("data.vocab_size has no effect without data.tokenizer=bpe; set that.")
        if self.start_len and self.seq_len % self.start_len:
            raise ConfigError(
                f"data.seq_len={self.seq_len} is no multiple of data.start_len={self.start_len}, "
                "so steps could not have the same number of tokens; make it one."
            )
        if self.growth_steps and not self.start_len:
            raise ConfigError("data.growth_steps has no effect without data.start_len; set that.")
