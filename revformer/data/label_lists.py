"""Several labels for a record: a list, a cell such as "4,27", or a row of zeros and ones."""

import re
from collections.abc import Collection
from itertools import pairwise

from revformer.data.cells import as_list
from revformer.data.formats.base import plain_label
from revformer.data.labels import as_flag


def parts_of(name: str) -> list[str]:
    """The items of a label, as a token store spells it."""
    parts = found if isinstance(found := as_list(name), list) else re.split("[,;|]", name)
    return [*filter(None, (plain_label(str(part)) for part in parts))]


def count_flags(names: Collection[str]) -> int:
    """The length of these labels if all are lists of zeros and ones, or else 0."""
    lists = [as_list(name) for name in names]
    if not all(isinstance(x, list) and None not in map(as_flag, x) for x in lists):
        return 0
    return len(lists[0]) if len({*map(len, lists)}) == 1 and len(lists[0]) > 1 else 0


def are_label_lists(names: Collection[str]) -> bool:
    """Whether these labels of a corpus are lists. Otherwise each is a class, commas and all."""
    parts = [*map(parts_of, names)]
    if count_flags(names):
        return any(sum(map(bool, map(as_flag, own))) != 1 for own in parts)  # or it is one-hot
    if any(isinstance(as_list(name), list) for name in names):
        return True
    distinct = {part for own in parts for part in own}
    if len(distinct) >= len(names) or len({*map(len, parts)}) == 1:
        return False
    # Pairs of digits may be numbers with a decimal comma, whose parts need not rise.
    may_be_decimals = all(map(str.isdecimal, distinct)) and max(map(len, parts)) == 2
    return not may_be_decimals or all(int(a) < int(b) for own in parts for a, b in pairwise(own))


def numbers_of(name: str, numbers: dict[str, int], count: int) -> list[int] | None:
    """Which of `count` labels a record has. None if it has one that is not among `numbers`."""
    if name in numbers:
        return [numbers[name]]
    if count_flags([name]) == count and not (count == 2 and numbers.keys() == {"0", "1"}):
        return [place for place, flag in enumerate(parts_of(name)) if as_flag(flag)]
    parts = parts_of(name)
    return sorted({numbers[part] for part in parts}) if numbers.keys() >= {*parts} else None
