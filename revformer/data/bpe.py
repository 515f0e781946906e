"""`data.tokenizer=bpe`: a byte-level BPE that is trained on the training split.

The `tokenizers` library learns the merges and applies them, and the result is an ordinary
tokenizer.json. But the text is cut into words here, by the file's own pattern. So each distinct
word is merged only once, which is several times faster, and bytes need not be UTF-8.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from revformer.data.files import json_digest
from revformer.data.prepared import named, prepared
from revformer.data.store import TokenStore
from revformer.data.tokenizer import FileTokenizer
from revformer.errors import DataError

# Explicit ranges mean the same to Python and to the library, in every version of Unicode. All that
# is no space, digit or sign counts as a letter, so marks stay with theirs.
_SPACE = r" \t\n\r"
_SIGN = r"!-/:-@\[-`{-~" + "\u00a0-\u00bf\u2000-\u206f\u3000-\u303f\uff01-\uff20"
# Words are short, since the time to merge one grows faster than its length.
WORD = (
    f" ?[^{_SPACE}{_SIGN}0-9]{{1,24}}| ?[0-9]{{1,4}}| ?[{_SIGN}]{{1,24}}"
    f"|[{_SPACE}]{{1,64}}(?![^{_SPACE}])|[{_SPACE}]"
)
_WORD = re.compile(WORD)

# The library writes each byte as a printable character, as GPT-2 does.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted({*range(256)} - {*_PRINTABLE})
CHARACTER_OF = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + n) for n, b in enumerate(_OTHERS)}
_BYTE_OF = {ord(character): byte for byte, character in CHARACTER_OF.items()}

_PIECE = 4096  # bytes of the training split that are sampled at a time


class BpeTokenizer(FileTokenizer):
    """Gives the ids that the library gives for its file. Any bytes come back as they were."""

    takes_any_bytes = True

    def encode(self, text: str | bytes) -> list[int]:
        return [id for ids, _ in self.encode_blocks([text]) for id in ids.tolist()]

    def encode_blocks(self, blocks: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for words in _words(blocks):
            ids = np.frombuffer(b"".join(map(self._merged, words)), np.int32)
            yield ids, self.widths[ids]

    @cached_property
    def widths(self) -> np.ndarray:
        return np.array([len(self._backend.id_to_token(id)) for id in range(self.base_size)])

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        return "".join(map(self._backend.id_to_token, ids)).translate(_BYTE_OF).encode("latin-1")

    def _decode(self, ids: list[int]) -> str:
        return self.to_bytes(ids).decode("utf-8", "replace")

    @cached_property
    def _merged(self) -> Any:
        """From a word to its ids, as the bytes of an array."""
        tokenize = self._backend.model.tokenize

        @lru_cache(1 << 17)
        def merged(word: str) -> bytes:
            return np.array([token.id for token in tokenize(_printable(word))], np.int32).tobytes()

        return merged


def is_our_bpe(definition: str) -> bool:
    """Whether this tokenizer.json is one that `train_bpe` has written, unchanged but for merges."""
    if json.dumps(WORD, ensure_ascii=False) not in definition:
        return False
    found, ours = json.loads(definition), json.loads(_tokenizer(tokenizers.models.BPE()).to_str())
    return all(found.get(key) == ours[key] for key in ours.keys() - {"model", "version"})


def default_vocab_size(n_bytes: int) -> int:
    """For a training split of this size. A small text has too few examples of longer tokens."""
    return 256 if n_bytes < 300_000 else 512 if n_bytes < 3_000_000 else 2048


def train_bpe(store: TokenStore, train: range, vocab_size: int | None, root: Path) -> BpeTokenizer:
    """From these bytes of the store. The first process to ask trains it, and keeps it in `root`.

    It has fewer than `vocab_size` tokens if the text has too few pairs that repeat.
    """
    size = vocab_size or default_vocab_size(len(train))

    def write(folder: Path) -> None:
        learner = tokenizers.Tokenizer(tokenizers.models.BPE())
        learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        alphabet = [*CHARACTER_OF.values()]
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
        )
        pieces = (_words([piece]) for piece in _sample(store, train, max(1 << 20, 512 * size)))
        lines = (" ".join(map(_printable, words)) for piece in pieces for words in piece)
        learner.train_from_iterator(lines, trainer)
        definition = _tokenizer(learner.model).to_str()
        (folder / "tokenizer.json").write_text(definition, "utf-8")
        (folder / "sha256").write_text(json_digest(definition))

    def read(folder: Path) -> BpeTokenizer:
        definition = (folder / "tokenizer.json").read_text("utf-8")
        if json_digest(definition) != (folder / "sha256").read_text():
            raise DataError(f"{folder} is damaged.")
        return BpeTokenizer(definition)

    key = [WORD, store.fingerprint, train.start, train.stop, size]
    return prepared(named(root, key), write, read)


def _tokenizer(model: Any) -> Any:
    tokenizer, parts = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    words = parts.Split(tokenizers.Regex(WORD), "isolated")
    tokenizer.pre_tokenizer = parts.Sequence([words, parts.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _sample(store: TokenStore, train: range, n_bytes: int) -> Iterator[bytes]:
    """About this many bytes, spread evenly, in pieces that lie within documents."""
    count = min(n_bytes // _PIECE, -(-len(train) // _PIECE))
    for number in range(count):
        piece = train[max(number * _PIECE, number * len(train) // count) :][:_PIECE]
        data = store.tokens[piece.start : piece.stop].tobytes()
        yield from [data] if store.separator is None else data.split(bytes([store.separator]))


def _words(blocks: Iterable[str | bytes]) -> Iterator[list[str]]:
    """The same words wherever the blocks end. A byte that is not UTF-8 becomes a lone surrogate."""
    utf8, rest = codecs.getincrementaldecoder("utf-8")("surrogateescape"), ""
    for block in blocks:
        words = _WORD.findall(rest + (block if isinstance(block, str) else utf8.decode(block)))
        rest = "".join(words[-2:])  # the next block may change these
        yield words[:-2]
    yield _WORD.findall(rest + utf8.decode(b"", final=True))


def _printable(word: str) -> str:
    return word.encode("utf-8", "surrogateescape").decode("latin-1").translate(CHARACTER_OF)
