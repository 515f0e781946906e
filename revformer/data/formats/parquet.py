"""Parquet, a page at a time."""

from collections.abc import Iterator
from typing import Any

from revformer.data import text
from revformer.data.formats.arrow import BATCH_BYTES, columns, reading_table, rows
from revformer.data.formats.base import Row, Source


def matches(source: Source) -> bool:
    return source.member.start.startswith(b"PAR1\x15") or source.member.name.endswith(".parquet")


def read(source: Source) -> Iterator[Row]:
    with reading_table(source), source.member.on_disk() as path:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = _batches(source, file, columns(source, file.schema_arrow.names))
            yield from rows(source, batches, path.stat().st_size, file.schema_arrow)


def _batches(source: Source, file: Any, names: list[str]) -> Iterator[Any]:
    first = 1
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in names)
        if size > 4 * text.LONGEST_RECORD * group.num_rows > 0:  # known before it is unpacked
            raise text.too_long(f"{source.member.label}, row {first}")
        # The size says little if values repeat, since each is stored once.
        count = max(1, min(128, group.num_rows * BATCH_BYTES // (group.total_byte_size + 1)))
        yield from file.iter_batches(count, [number], names, use_threads=False)
        first += group.num_rows
