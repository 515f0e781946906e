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
    """The `data.*` keys: which data a run reads, and how."""

    _prefix = "data."

    name: str = "stdlib"
    """The name of a built-in or downloadable corpus. The `data` group sets it."""
    path: str | None = setting(None, _PLACE)
    """Your data: a file, a folder or a glob."""
    val_path: str | None = setting(None, _PLACE)
    """Files to validate on, in place of a share of `path`."""
    split: list[float] = setting([90.0, 5.0, 5.0])
    """The shares of training, validation and test."""
    format: str = setting("auto", Rules(choices=FORMATS, resume="free"))
    """The format of the files, if their names and first bytes do not tell."""
    encoding: str | None = setting(None, Rules(resume="free"))
    """The encoding of text files; UTF-8 by default."""
    text_field: Any = setting("text", Rules(is_text=True))
    """The field that holds a record's text, or the two of a pair, as in `[a,b]`."""
    tokenizer: str | None = setting(None, replace(_PLACE, may_be_a_name=True))
    """A `tokenizer.json`, a model's folder or name, or `bpe` to train one. By default, tokens are
    bytes.
    """
    seq_len: int = setting(1024, Rules(least=1, most=2**30))
    """The tokens in a training sequence."""
    url: str | None = setting(None, Rules(is_text=True, resume="free"))
    """Where to download the corpus from."""
    checksum: str | None = setting(None, Rules(resume="free"))
    """The download's checksum, as `sha256:HEX`."""
    dir: str = setting("data", _PLACE)
    """The folder for downloads and prepared data."""
    start_len: int | None = setting(None, Rules(least=1))
    """Start with rows of this length, and double it in stages up to `seq_len`."""
    growth_steps: int | None = setting(None, Rules(least=1, is_derived=True))
    """The step at which the length stops growing; three quarters of the run by default."""
    isolate_documents: bool = False
    """Whether documents that share a row are kept from seeing each other."""
    split_seed: int | str | None = "auto"
    """A number draws another split, and null cuts the records in the order of the file."""
    separator: str | None = setting(None, Rules(is_text=True))
    """The token between documents. By default it gets a new id."""
    token_dtype: str | None = None
    """The dtype of bare token ids in a `.bin` file; `uint16` by default."""
    vocab_size: int | None = setting(None, Rules(least=256, most=2**18))
    """The size of the BPE that `tokenizer=bpe` trains; by the size of the text by default."""
    row_shape: list[int] | None = setting(None, Rules(resume="free", is_derived=True))
    """The shape of an image that is stored as a flat row, as in `[28,28]`."""
    test_path: str | None = setting(None, _PLACE)
    """Files that are the test split."""
    split_by: str = setting("auto", Rules(choices=("auto", "content", "position")))
    """`content` ignores the names of files. `position` also ignores copies, and shuffles by the
    record's number.
    """
    split_field: str | None = setting(None, Rules(is_text=True))
    """A field whose value names each record's split."""
    reshuffle: bool = setting(True, Rules(resume="by request"))
    """Whether each epoch has a new order. It is off where n-gram tables are cleared."""
    columns: list[str] = setting([])
    """The columns of a table that the model reads; by default all numbers but ids and labels."""
    numbers: str = setting(
        "auto", Rules(choices=("auto", "measurements", "tokens"), is_derived=True)
    )
    """Whether the numbers in an array are measurements or token ids."""
    group_by_length: bool = setting(False, Rules(resume="by request"))
    """Whether records of similar length share a step. It is on for classes, numbers and tags."""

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
