"""Decode text however it was saved, a block at a time, with every line ending as "\\n"."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator

from charset_normalizer import from_bytes

from revformer.errors import DataError

logger = logging.getLogger(__name__)

LONGEST_RECORD = 1 << 26  # in characters, where a record is held in memory whole

_BYTE_ORDER_MARKS = {  # UTF-32's first, since one of them begins as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_SAMPLE = 8192


def encoding_of(start: bytes, given: str | None) -> str | None:
    """A byte-order mark decides, and then `given`. None stands for UTF-8 or else cp1252."""
    if marked := next((n for mark, n in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
        return marked
    name = given and codecs.lookup(given).name
    if name not in (None, "utf-16", "utf-32"):  # those two leave the order of bytes open
        return given
    return _guess(start[:_SAMPLE]) if b"\0" in start[:_SAMPLE] else name and f"{name}-le"


def preview(start: bytes, encoding: str | None, size: int) -> str:
    """The first `size` bytes as text, whatever their faults, to tell what they are."""
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")("replace")
    return re.sub("\r\n?", "\n", decoder.decode(start[:size]).removeprefix("\ufeff"))


def is_binary(start: bytes, encoding: str | None) -> bool:
    text = preview(start, encoding, _SAMPLE).rstrip("\0") or "\0" * len(start[:_SAMPLE])
    odd = len(_CONTROL.findall(text))
    if encoding and "a".encode(encoding).count(0):  # in UTF-16, any bytes are few control codes
        odd += text.count("\ufffd")
    return odd > max(2, len(text) // 50)


def decode(
    label: str, blocks: Iterator[bytes], encoding: str | None, is_lenient: bool = False
) -> Iterator[str]:
    """`is_lenient` lets runs of NUL pass, and takes for cp1252 whatever is not UTF-8."""
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for number, block in enumerate(blocks):
        pending = decoder.getstate()[0] + block
        while True:
            try:
                text = decoder.decode(block)
                break
            except UnicodeDecodeError as error:
                sample = pending[max(0, error.start - 256) : error.start + _SAMPLE]
                is_open = encoding is None and (is_lenient or pending[: error.start].isascii())
                if not (is_open and (is_lenient or _guess(sample) == "cp1252")):
                    raise _undecodable(label, line, error, encoding or "utf-8") from None
                logger.warning("%s is not UTF-8; reading it as cp1252 (see data.encoding).", label)
                encoding, block = "cp1252", pending
                decoder = codecs.getincrementaldecoder(encoding)()
        if encoding is None and not text.isascii():
            encoding = "utf-8"
        text = newlines.decode(text.removeprefix("\ufeff") if number == 0 else text)
        if not is_lenient and (hole := text.find("\0" * 64)) >= 0:
            raise DataError(
                f"{label}:{line + text.count(chr(10), 0, hole)}: here begins a run of NUL bytes, "
                "as a copy that broke off leaves it; replace the file with a whole one."
            )
        line += text.count("\n")
        yield text
    if decoder.getstate()[0]:
        logger.warning("%s:%d: the last character is cut short and is left out.", label, line)
    yield newlines.decode("", final=True)


def split_lines(label: str, blocks: Iterable[str], longest: float) -> Iterator[str]:
    """Split at "\\n" alone: `str.splitlines` would also cut a JSON string at U+2028."""
    parts: list[str] = []
    number = 1
    for block in blocks:
        *lines, rest = block.split("\n")
        if sum(map(len, parts)) + len(lines[0] if lines else rest) > longest:
            raise too_long(f"{label}:{number}")
        if lines:
            lines[0], parts = "".join([*parts, lines[0]]), []
            number += len(lines)
            yield from lines
        parts.append(rest)
    yield "".join(parts)


def too_long(place: str) -> DataError:
    return DataError(
        f"{place}: this record has more than the limit of {LONGEST_RECORD:,} characters; split it, "
        "or save it as a text file, which may have any size."
    )


def _guess(sample: bytes) -> str | None:
    """Left free, the library would take French for Baltic, and a short word for UTF-16.

    Its default threshold refuses text with many curly quotes. Other scripts lie far above this one.
    """
    allowed = _WIDE if b"\0" in sample else ["cp1252"]
    best = from_bytes(
        sample, threshold=0.5, cp_isolation=allowed, preemptive_behaviour=False
    ).best()
    return best.encoding if best else None


def _undecodable(label: str, line: int, error: UnicodeDecodeError, encoding: str) -> DataError:
    before = error.object[: error.start].decode(encoding, "ignore")
    line += len(re.findall("\r\n?|\n", before))
    return DataError(
        f"{label}:{line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}; mend the "
        "line, or name the file's encoding, as in data.encoding=cp1252 or data.encoding=shift_jis."
    )
