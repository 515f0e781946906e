"""Text to tokens and back: UTF-8 bytes, or a Hugging Face `tokenizers` file."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from revformer.errors import DataError

_PIECE = 16_000  # characters at a time, so that a token's width in bytes fits 16 bits


class Tokenizer:
    """Bytes. Ids from `base_size` on are special, and no text ever encodes to them.

    The first special id, if there is one, is the separator between documents.
    """

    base_size = 256
    definition: str | None = None  # the contents of the tokenizer's file
    start: int | None = None  # the token that a model expects at the start of a text

    def __init__(self, n_special: int = 0) -> None:
        self.n_special = n_special

    @property
    def key(self) -> Any:
        """All that decides how it prepares a corpus, as JSON values."""
        return self.definition

    @property
    def vocab_size(self) -> int:
        return self.base_size + self.n_special

    @property
    def separator(self) -> int:
        """A model that was trained without one takes a newline in its place."""
        return self.base_size if self.n_special else ord("\n")

    def encode(self, text: str) -> list[int]:
        return list(text.encode("utf-8", "surrogateescape"))

    def prompt(self, text: str) -> list[int]:
        """The tokens from which a model continues `text`."""
        return [*([] if self.start is None else [self.start]), *self.encode(text)] or [
            self.separator
        ]

    def decode(self, tokens: Any) -> str:
        """Decode a list, array or tensor of ids. The separator becomes a newline."""
        ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        documents: list[list[int]] = [[]]
        for token in ids:
            if token < self.base_size:
                documents[-1].append(token)
            elif token == self.base_size:
                documents.append([])
        return "\n".join(map(self._decode, documents))

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode("utf-8", "replace")


class FileTokenizer(Tokenizer):
    def __init__(self, definition: str, n_special: int = 1, label: str = "The tokenizer") -> None:
        if find_spec("tokenizers") is None or not version("tokenizers").startswith("0."):
            raise DataError('A tokenizer file needs this package: pip install "tokenizers<1".')
        import tokenizers

        try:
            self._backend: Any = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(
                f"{label} is no `tokenizers` file ({error}); give a tokenizer.json."
            ) from None
        super().__init__(max(n_special, 1))
        self.definition = definition
        self.base_size = max(self._backend.get_vocab().values()) + 1
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # "<eos>" in a corpus is text like any other

    def __reduce__(self) -> tuple[Any, ...]:
        return FileTokenizer, (self.definition, self.n_special)

    def encode(self, text: str) -> list[int]:
        return self._encode(text).ids

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield ids, and the bytes of text that each stands for. The widths sum to the text's."""
        for piece in _pieces(blocks):
            encoding = self._encode(piece)
            if not encoding.ids:
                continue
            data = np.frombuffer(piece.encode(), np.uint8)
            character_starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
            ends = np.maximum.accumulate(character_starts[[end for _, end in encoding.offsets]])
            ends[-1] = len(data)
            yield np.array(encoding.ids), np.diff(ends, prepend=0)

    def _encode(self, text: str) -> Any:
        try:
            return self._backend.encode(text, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"The tokenizer cannot encode {text[:40]!r}... ({error}).") from None

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


def read_tokenizer(path: str | None) -> Tokenizer:
    """Bytes, or the tokenizer in a file or in a folder's tokenizer.json."""
    if path is None:
        return Tokenizer()
    file = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
    try:
        return FileTokenizer(file.read_text("utf-8-sig"), label=str(file))
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"data.tokenizer={path} cannot be read ({error}); give the path of a tokenizer.json."
        ) from None


def _pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut long text before a space, where tokenizers begin a new word anyway."""
    rest = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > _PIECE:
            space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
            end = space if space > 0 else start + _PIECE
            yield text[start:end]
            start = end
        rest = text[start:]
    yield rest
