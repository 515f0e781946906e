"""Numbers and lists in the fields of a record, also where a table's cell spells them as text."""

import ast
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from revformer.data.formats.base import Row, describe, get
from revformer.errors import DataError

LONGEST_LIST = 1 << 19  # items: the words of a sentence, or the numbers in a field
_LONGEST_PYTHON_LIST = 1 << 20  # characters. Python's parser takes 500 bytes for each


def as_list(value: Any) -> Any:
    """A list, if `value` spells one as JSON or Python does. Anything else stays as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        if value.count(",") >= LONGEST_LIST:
            raise too_many_items()
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if len(value) > _LONGEST_PYTHON_LIST:
            raise DataError(
                f"a list of {len(value):,} characters must be JSON, with double quotes; save the "
                "records as JSON Lines, or split this one."
            )
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := ast.literal_eval(value), list):
                return found
    if isinstance(value, list) and len(value) > LONGEST_LIST:
        raise too_many_items()
    return value


def too_many_items() -> DataError:
    return DataError(f"this record has over {LONGEST_LIST:,} words or items in a list; split it.")


def numbers_in(row: Row, fields: Iterable[str]) -> np.ndarray:
    """Each field holds a number, or a list of them."""
    numbers = []
    for field in fields:
        value = as_list(get(row.values, field, int, float, str, list))
        numbers += [_number(field, x) for x in (value if isinstance(value, list) else [value])]
        if value == []:
            raise DataError(f'"{field}" is empty; give the record a number.')
    return np.array(numbers)


def _number(field: str, value: Any) -> float:
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    shown = f"{value!r:.40}" if isinstance(value, str) else describe(value)
    raise DataError(
        f'"{field}" holds {shown}; give a finite number, with a point before its decimals, or '
        "remove the record."
    )
