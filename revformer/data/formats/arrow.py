"""Arrow's file and stream formats: Feather, and what Hugging Face `datasets` saves."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from revformer.data.formats.base import Row, Source, no_field
from revformer.data.members import unreadable
from revformer.errors import DataError

BATCH_BYTES = 1 << 22  # turned into Python objects at a time


def matches(source: Source) -> bool:
    member = source.member
    return member.start.startswith(b"ARROW1\0") or member.name.endswith((".arrow", ".feather"))


def read(source: Source) -> Iterator[Row]:
    with reading_table(source), source.member.on_disk() as path, path.open("rb") as file:
        import pyarrow as pa

        # Mapped, since a writer may have put the whole table into one batch.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if source.member.start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(pa.py_buffer(mapped))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(pa.py_buffer(mapped))
        names = columns(source, reader.schema.names)
        yield from rows(source, (part for b in batches for part in _parts(b.select(names), mapped)))


def _parts(batch: Any, mapped: mmap.mmap) -> Iterator[Any]:
    size = max(1, min(4096, len(batch) * BATCH_BYTES // (batch.nbytes + 1)))
    for start in range(0, len(batch), size):
        yield batch.slice(start, size)
        if hasattr(mmap, "MADV_DONTNEED"):  # or the pages that were read would count as ours
            mapped.madvise(mmap.MADV_DONTNEED)


@contextmanager
def reading_table(source: Source) -> Iterator[None]:
    label = source.member.label
    if not find_spec("pyarrow"):
        raise DataError(f"{label} needs pyarrow; run: pip install 'revformer[arrow]'")
    import pyarrow as pa

    try:
        yield
    except (DataError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise unreadable(label, str(error).strip().partition("\n")[0][:200]) from None


def columns(source: Source, names: list[str]) -> list[str]:
    for name in source.reading.names:
        if name not in names:
            raise DataError(f"{source.member.label}: {no_field(name, names, 'column')}")
    wanted = *source.reading.names, "tools"  # which go with a conversation
    return [name for name in names if source.wants_all or name in wanted]


def rows(source: Source, batches: Iterator[Any]) -> Iterator[Row]:
    records = (values for batch in batches for values in _as_python(batch))
    for number, values in enumerate(records, 1):
        yield Row(f"{source.member.label}, row {number}", values)


def _as_python(batch: Any) -> list[dict[str, Any]]:
    """Python has no nanoseconds, so such times become text."""
    for index, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            batch = batch.set_column(index, field.name, batch.column(index).cast("string"))
    return batch.to_pylist()
