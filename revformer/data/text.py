"""Decode text however it was saved, a block at a time, with every line ending as "\\n"."""

import codecs
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from revformer.errors import DataError

logger = logging.getLogger(__name__)

_BYTE_ORDER_MARKS = {  # UTF-32's first, since one of them begins as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")


class NotTextError(DataError):
    """The file is binary."""


def decode(label: str, blocks: Iterator[bytes], encoding: str | None = None) -> Iterator[str]:
    """A byte-order mark decides the encoding; then `encoding`; then what the bytes look like."""
    first = next(blocks, b"")
    marked = next((name for bom, name in _BYTE_ORDER_MARKS.items() if first.startswith(bom)), None)
    if encoding is not None and (name := codecs.lookup(encoding).name) in ("utf-16", "utf-32"):
        encoding = _wide_encoding(first) or f"{name}-le"  # these two codecs insist on a mark
    encoding = marked or encoding or _wide_encoding(first)
    if encoding is None and _is_binary(first[:8192].decode("latin-1")):
        raise NotTextError(
            f"{label} is not text; to train on its raw bytes, set data.format=bytes."
        )

    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for number, block in enumerate(itertools.chain([first], blocks)):
        pending = decoder.getstate()[0] + block
        try:
            text = decoder.decode(block)
        except UnicodeDecodeError as error:
            where = f"{label}:{line + _lines_before(error, encoding)}"
            if encoding is not None or not _looks_western(pending):
                raise DataError(
                    f"{where}: byte 0x{error.object[error.start]:02x} is not valid "
                    f"{encoding or 'utf-8'}; mend the line, or name the file's encoding, as in "
                    "data.encoding=cp1251 or data.encoding=shift_jis."
                ) from None
            logger.warning("%s is not UTF-8; reading it as cp1252 (see data.encoding).", label)
            encoding, decoder = "cp1252", codecs.getincrementaldecoder("cp1252")()
            text = pending.decode(encoding)
        if encoding is None and not text.isascii():
            encoding = "utf-8"
        text = newlines.decode(text.removeprefix("\ufeff") if number == 0 else text)
        line += text.count("\n")
        yield text
    if decoder.getstate()[0]:
        logger.warning("%s:%d: the last character is cut short and is left out.", label, line)
    yield newlines.decode("", final=True)


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Split at "\\n" alone: `str.splitlines` would also cut a JSON string at U+2028."""
    parts: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        if lines:
            lines[0], parts = "".join([*parts, lines[0]]), []
            yield from lines
        parts.append(rest)
    yield "".join(parts)


def _lines_before(error: UnicodeDecodeError, encoding: str | None) -> int:
    before = error.object[: error.start].decode(encoding or "utf-8", "ignore")
    return len(re.findall("\r\n?|\n", before))


def _is_binary(text: str) -> bool:
    return len(_CONTROL.findall(text)) > max(2, len(text) // 50)


def _wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: the one reading with spaces and no control characters."""
    sample = start[:8192]
    if b"\0" not in sample:
        return None
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeDecodeError:
            continue
        if len(re.findall("[ -~\n]", text)) * 10 > len(text) > 0 and not _is_binary(text):
            return encoding
    return None


def _looks_western(data: bytes) -> bool:
    """Accents stand alone or in pairs among ASCII letters; other scripts come in long runs."""
    try:
        data.decode("cp1252")
    except UnicodeDecodeError:
        return False
    high = sum(map(len, re.findall(rb"[\x80-\xff]+", data)))
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
    as_utf8 = sum(len(c.encode()) for c in re.findall("[^\0-\x7f]", data.decode("utf-8", "ignore")))
    return in_runs * 4 < high and as_utf8 * 4 < high
