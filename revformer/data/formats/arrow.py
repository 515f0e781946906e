"""Arrow's file and stream formats: Feather, and what Hugging Face `datasets` saves."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from revformer.data.formats.base import MissingField, Row, Source, no_field, warn_once
from revformer.data.members import check_expansion, unreadable
from revformer.errors import DataError

BATCH_BYTES = 1 << 22  # turned into Python objects at a time
_UNLABELLED = -1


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
        parts = (part for batch in batches for part in _parts(batch.select(names), mapped))
        yield from rows(source, parts, len(mapped), reader.schema)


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
            raise MissingField(f"{source.member.label}: {no_field(name, names, 'column')}")
    wanted = *source.reading.names, *source.reading.optional, source.reading.split_field
    return [name for name in names if source.wants_all or name in wanted]


def rows(source: Source, batches: Iterator[Any], file_size: int, schema: Any) -> Iterator[Row]:
    label, number, unpacked = source.member.label, 0, 0
    classes, wanted, unlabelled = _class_names(schema), source.reading.label_field, 0
    for batch in batches:
        check_expansion(label, file_size, unpacked := unpacked + batch.nbytes)
        for values in _as_python(batch):
            number += 1
            if wanted in classes and values.get(wanted) == _UNLABELLED:
                unlabelled += 1
                continue
            named = {key: _named(values[key], classes[key]) for key in classes if key in values}
            yield Row(f"{label}, row {number}", values | named)
    if unlabelled:
        warn_once(f"Left out: {unlabelled:,} records of {label}, whose label -1 stands for none.")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column that `datasets` has saved as a ClassLabel, or as lists of them."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, kind in described.get("info", {}).get("features", {}).items():
        kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel":
            found[column] = kind["names"]
    return found


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names[value] if value in range(len(names)) else value


def _as_python(batch: Any) -> list[dict[str, Any]]:
    import pyarrow as pa

    readable = pa.schema(
        field.with_type(_without_nanoseconds(field.type)) for field in batch.schema
    )
    records = (batch if readable == batch.schema else batch.cast(readable)).to_pylist()
    if not any(field.type.num_fields for field in batch.schema):
        return records
    return [{name: _without_nulls(value) for name, value in row.items()} for row in records]


def _without_nanoseconds(kind: Any) -> Any:
    """Python has no nanoseconds, so such times become text, however deeply they are nested."""
    import pyarrow as pa

    if getattr(kind, "unit", None) == "ns":
        return pa.int64() if pa.types.is_duration(kind) else pa.string()
    fields = [*map(kind.field, range(kind.num_fields))]
    if (inner := [f.with_type(_without_nanoseconds(f.type)) for f in fields]) == fields:
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*inner[0].type)
    return pa.struct(inner) if pa.types.is_struct(kind) else pa.large_list(inner[0])


def _without_nulls(value: Any) -> Any:
    """A table gives each nested object the keys of all the others, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
