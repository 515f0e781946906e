"""Decode text a block at a time, with every line ending as "\\n"."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

from revformer.errors import DataError

LONGEST_RECORD = 1 << 26  # in characters, where a record is held in memory whole

_BYTE_ORDER_MARKS = {  # UTF-32's first, since one of them begins as UTF-16's does
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NAME_IT = "name the file's encoding, as in data.encoding=cp1252 or data.encoding=shift_jis."
# These decode without an error, but are no text.
_FAULTS = {
    "\0" * 64: "a run of NUL bytes, as a copy that broke off leaves it; replace the file.",
    "\x1b$": "an escape code of ISO 2022; name that encoding, as in data.encoding=iso2022_jp.",
}


def encoding_of(start: bytes, given: str | None) -> str:
    """What the file's byte-order mark declares, or else the given encoding, or else UTF-8."""
    declared = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(declared, given or "utf-8")


def preview(start: bytes, encoding: str, size: int) -> str:
    """The first `size` bytes as text, whatever their faults, to tell what they are."""
    return re.sub("\r\n?", "\n", start[:size].decode(encoding, "replace").removeprefix("\ufeff"))


def is_binary(start: bytes, encoding: str = "utf-8") -> bool:
    text = preview(start, encoding, 8192).rstrip("\0") or "\0" * len(start[:8192])
    odd = len(_CONTROL.findall(text))
    if "a".encode(encoding).count(0):  # in UTF-16, any bytes are few control codes
        odd += text.count("\ufffd")
    return odd > max(2, len(text) // 50)


def decode(label: str, blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for number, block in enumerate(codecs.iterdecode(blocks, encoding)):
            text = newlines.decode(block if number else block.removeprefix("\ufeff"))
            for sign, fault in _FAULTS.items():
                if (at := text.find(sign)) >= 0:
                    line += text.count("\n", 0, at)
                    raise DataError(f"{label}:{line}: here begins {fault}")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += preview(error.object, encoding, error.start).count("\n")
        raise DataError(
            f"{label}:{line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}; mend "
            f"the line, or {_NAME_IT}"
        ) from None
    except UnicodeError as error:
        raise DataError(f"{label} is not {encoding} ({error}); {_NAME_IT}") from None
    yield newlines.decode("", final=True)


def split_lines(label: str, blocks: Iterable[str]) -> Iterator[str]:
    """Split at "\\n" alone: `str.splitlines` would also cut a JSON string at U+2028."""
    parts: list[str] = []
    number = 1
    for block in blocks:
        *lines, rest = block.split("\n")
        if sum(map(len, parts)) + len(lines[0] if lines else rest) > LONGEST_RECORD:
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
