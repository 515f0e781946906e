"""Plain text: the whole file is one record."""

from collections.abc import Iterator

from revformer.data.formats.base import Row, Source


def read(source: Source) -> Iterator[Row]:
    if source.preview:
        yield Row(source.member.label, {"file": source.member.label}, source.blocks())
