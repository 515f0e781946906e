"""Text to tokens and back: UTF-8 bytes, a Hugging Face `tokenizers` file, or bare ids."""

import codecs
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from revformer.errors import DataError

logger = logging.getLogger(__name__)

LARGEST_VOCABULARY = 1 << 24  # that is taken from the ids in a file

_PIECE = 16_000  # characters at a time, so that a token's width in bytes fits 16 bits


class Tokenizer:
    """Bytes. Ids from `base_size` on are special, and no text ever encodes to them.

    The first special id, if there is one, is the separator between documents.
    """

    base_size = 256
    dtype: str | None = None  # of its tokens in a store; by default the smallest that holds them
    takes_any_bytes = True  # and not only UTF-8
    definition: str | None = None  # the contents of the tokenizer's file
    frame: tuple[list[int], ...] = [], []  # what a model with a head reads around a record
    comes_with_model = False  # so that a config which names the model names it too
    start: int | None = None  # the token that a model expects at the start of a text
    own_separator: int | None = None  # an id below `base_size` that takes the separator's place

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
        if self.own_separator is not None:
            return self.own_separator
        return self.base_size if self.n_special else ord("\n")

    @property
    def pair_frame(self) -> tuple[list[int], ...]:
        """As `frame`, before, between and after two texts."""
        return [], [self.separator], []

    def encode(self, text: str) -> list[int]:
        return list(text.encode("utf-8", "surrogateescape"))

    def encode_document(
        self, blocks: Iterable[Any], place: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`encode_blocks` for blocks of text, bytes or ids, with `place` in its errors."""
        rest = iter(blocks)
        blocks = chain([first := next(rest, "")], rest)
        if isinstance(first, np.ndarray):
            widths = self.widths
            for block in blocks:
                ids = self.ids_of(block, place)
                yield ids, 0 * ids if widths is None else widths[ids]
            return
        if not self.takes_any_bytes:
            utf8 = codecs.getincrementaldecoder("utf-8")("replace")
            blocks = (block if isinstance(block, str) else utf8.decode(block) for block in blocks)
        try:
            yield from self.encode_blocks(blocks)
        except DataError as error:
            is_placed = str(error).startswith(place.rstrip("0123456789"))
            raise error if is_placed else DataError(f"{place}: {error}") from None

    def encode_whole(self, blocks: Iterable[Any], place: str) -> tuple[np.ndarray, np.ndarray]:
        """All that `encode_document` yields, joined."""
        dtype = self.dtype or np.min_scalar_type(self.vocab_size)
        parts = [(np.empty(0, dtype), np.empty(0, np.uint16))]
        parts += [
            (a.astype(dtype), b.astype(np.uint16)) for a, b in self.encode_document(blocks, place)
        ]
        ids, widths = map(np.concatenate, zip(*parts, strict=True))
        return ids, widths

    def ids_of(self, numbers: np.ndarray, place: str) -> np.ndarray:
        """The tokens for the numbers of an array."""
        exact = numbers.astype(np.float64)
        if not (is_id := (exact >= 0) & (exact < self.base_size) & (exact == exact.round())).all():
            raise DataError(
                f"{place}: {numbers[is_id.argmin()]} is outside the vocabulary, which has "
                f"the ids 0 to {self.base_size - 1:,}; mend it, or check model.vocab_size."
            )
        return numbers.astype(np.int64)

    def encode_blocks(self, blocks: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield ids, and the bytes of text that each stands for."""
        for block in blocks:
            ids = np.frombuffer(block.encode() if isinstance(block, str) else block, np.uint8)
            yield ids, np.ones_like(ids)

    @cached_property
    def widths(self) -> np.ndarray | None:
        """The bytes of text that each id stands for, if they are known."""
        return np.ones(self.base_size, np.int64)

    def unload(self) -> None:
        """Until they are next used, let go of the parts that a training step does not need."""

    def use_separator(self, name: str | None) -> None:
        """Take one of the tokenizer's own tokens for the separator."""
        if name is not None:
            self.own_separator, self.n_special = self._id_of(name), 0

    def _id_of(self, name: str) -> int:
        raise DataError(f"data.separator={name} names a token of data.tokenizer; set that too.")

    def prompt(self, text: str) -> list[int]:
        """The tokens from which a model continues `text`."""
        start = [] if self.start is None else [self.start]
        return [*start, *self.encode(self.trimmed(text))] or [self.separator]

    def trimmed(self, prompt: str) -> str:
        """Without a last blank that training has only ever shown as the start of the next word."""
        return prompt

    def decode(self, tokens: Any) -> str:
        """Decode a list, array or tensor of ids. The separator becomes a newline."""
        ids = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        documents: list[list[int]] = [[]]
        for token in ids:
            if token in (self.base_size, self.own_separator):
                documents.append([])
            elif token < self.base_size:
                documents[-1].append(token)
        return "\n".join(map(self._decode, documents))

    def decode_stream(self, context: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """After some context, which decides spacing. Half-finished characters are held back."""
        context, pending = context[-8:], []
        for token in tokens:
            pending.append(token)
            text = self.decode(context + pending)[len(self.decode(context)) :]
            if not text.endswith("\ufffd"):
                yield text
                context, pending = (context + pending)[-8:], []
        yield self.decode(context + pending)[len(self.decode(context)) :]

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode("utf-8", "replace")


class FileTokenizer(Tokenizer):
    takes_any_bytes = False
    definition: str

    def __init__(self, definition: str, n_special: int = 1, label: str = "The tokenizer") -> None:
        super().__init__(max(n_special, 1))
        self.definition = definition
        try:
            self.base_size = max(self._backend.get_vocab().values()) + 1
        except Exception as error:  # the library raises nothing narrower
            raise DataError(
                f"{label} is no `tokenizers` file ({error}); give a tokenizer.json."
            ) from None

    @cached_property
    def _backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # "<eos>" in a corpus is text like any other
        return backend

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"n_special": self.n_special, "own_separator": self.own_separator}
        return type(self), (self.definition,), state

    def encode(self, text: str) -> list[int]:
        return self._encode(text).ids

    def trimmed(self, prompt: str) -> str:
        has_words = any(re.match("[Ġ▁ ][^Ġ▁ ]", token) for token in self._backend.get_vocab())
        return prompt.removesuffix(" ") if has_words else prompt

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The widths sum to the text's."""
        for piece in _pieces(blocks):
            encoding = self._encode(piece)
            if not encoding.ids:
                continue
            data = np.frombuffer(piece.encode(), np.uint8)
            character_starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
            ends = np.maximum.accumulate(character_starts[[end for _, end in encoding.offsets]])
            ends[-1] = len(data)
            yield np.array(encoding.ids), np.diff(ends, prepend=0)

    @cached_property
    def widths(self) -> np.ndarray:
        """Each id is decoded after another, since a text's first may lose its space."""
        backend, before = self._backend, self.encode("a")[-1:]
        texts = backend.decode_batch([[*before, id] for id in range(self.base_size)])
        known = len(self._decode(before).encode())
        widths = np.array([len(text.encode()) - known for text in texts])
        for id, text in enumerate(texts):
            if "\ufffd" in text:  # a part of a character: one byte, or a letter for each byte
                token = backend.id_to_token(id)
                widths[id] = 1 if re.fullmatch("<0x..>", token) else len(token)
        return widths.clip(1)  # a special token counts as a separator does

    def _id_of(self, name: str) -> int:
        if (id := self._backend.token_to_id(name)) is None:
            added = self._backend.get_added_tokens_decoder().values()
            raise DataError(
                f"data.separator={name} is no token of the tokenizer; its special ones are "
                f"{[token.content for token in added if token.special][:12]}."
            )
        return id

    def _encode(self, text: str) -> Any:
        try:
            return self._backend.encode(text, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"The tokenizer cannot encode {text[:40]!r}... ({error}).") from None

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class IdTokenizer(Tokenizer):
    """For ids whose tokenizer is not known. Its text is their numbers, with spaces between."""

    takes_any_bytes = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.base_size, self.definition = size, json.dumps({"format": 1, "bare_ids": size})

    @property
    def separator(self) -> int:
        return super().separator if self.n_special or self.own_separator else 0

    def encode(self, text: str) -> list[int]:
        return [*map(self._id_of, text.split())]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece in _pieces(blocks):
            ids = np.array(self.encode(piece), np.int64)
            yield ids, np.zeros_like(ids)

    @cached_property
    def widths(self) -> None:
        return None

    def _id_of(self, name: str) -> int:
        if not (name.isdecimal() and len(name) < 12 and int(name) < self.base_size):
            raise DataError(
                f"{name[:40]!r} is no id from 0 to {self.base_size - 1}. The model has token ids "
                "and no data.tokenizer, so it takes numbers with spaces between."
            )
        return int(name)

    def _decode(self, ids: list[int]) -> str:
        return "".join(f" {id}" for id in ids)


class LevelTokenizer(IdTokenizer):
    """For measurements: each becomes the number of the nearest of some `levels`, which rise."""

    _has_warned = False

    def __init__(self, levels: list[float]) -> None:
        super().__init__(len(levels))
        self.levels, self.definition = np.array(levels), json.dumps({"format": 1, "levels": levels})

    @classmethod
    def fitted(cls, rows: np.ndarray) -> "LevelTokenizer":
        """At quantiles of a million of these numbers. Few numbers could not teach many levels."""
        size = min(256, max(16, math.isqrt(rows.size) // 8))
        sample = rows[:: max(1, rows.size >> 20)].ravel()

        def quantiles(values: np.ndarray, count: int) -> np.ndarray:
            return np.unique(np.quantile(values, (np.arange(count) + 0.5) / max(count, 1)))

        if len(levels := (distinct := np.unique(sample))) > size:
            levels = quantiles(sample, size)
            # Where one value is most of the data, as 0 is among spikes, its quantiles coincide.
            levels = np.union1d(levels, quantiles(distinct, size - len(levels)))
        return cls(levels.tolist() or [0.0])

    def ids_of(self, numbers: np.ndarray, place: str) -> np.ndarray:
        low, high = self.levels[[0, -1]]
        is_far = abs(_finite(numbers, place) - (low + high) / 2) > 2 * (high - low)
        if is_far.any() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: %.4g is far beyond the levels, from %.4g to %.4g. It and any later such "
                "numbers become the nearest level.",
                *(place, numbers[is_far][0], low, high),
            )
        return np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, numbers)

    def _id_of(self, name: str) -> int:
        try:
            return int(self.ids_of(np.array([float(name)]), "")[0])
        except ValueError:
            raise DataError(f"{name[:40]!r} is no number; give some with spaces between.") from None

    def _decode(self, ids: list[int]) -> str:
        return "".join(f" {level:.4g}" for level in self.levels[ids])


class Measurements(IdTokenizer):
    """No tokens at all: the numbers of an array stay what they are."""

    dtype = "<f8"

    def __init__(self) -> None:
        super().__init__(0)
        self.definition = json.dumps({"format": 1, "measurements": True})

    def ids_of(self, numbers: np.ndarray, place: str) -> np.ndarray:
        return _finite(numbers, place).astype(np.float64)

    def encode_document(
        self, blocks: Iterable[Any], place: str
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in blocks:
            if not isinstance(block, np.ndarray):
                raise DataError(f"{place}: found a text, and this run reads the rows of an array.")
            yield self.ids_of(block, place), np.zeros(len(block), int)


def _finite(numbers: np.ndarray, place: str) -> np.ndarray:
    if not (is_finite := np.isfinite(numbers)).all():
        raise DataError(f"{place}: found {numbers[is_finite.argmin()]}; give finite numbers.")
    return numbers


def read_definition(path: str) -> str:
    """The text of a tokenizer's file, or of a folder's tokenizer.json."""
    file = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
    try:
        return file.read_text("utf-8-sig")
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
