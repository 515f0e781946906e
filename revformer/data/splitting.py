"""Which records of a store are trained on, and which are held out.

A stored run finds its split again by these rules, so they are part of the checkpoint format.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from revformer.data.config import DataConfig
from revformer.data.id_store import IdStore
from revformer.data.label_lists import are_label_lists
from revformer.data.sampling import mix, shuffled
from revformer.data.split_names import TEST, TRAIN, VAL, believed
from revformer.data.store import TokenStore
from revformer.data.store_writer import reordered_store

Store = TokenStore | IdStore


class Division(NamedTuple):
    """A store in which the splits follow each other, and the four borders around them."""

    store: Store
    tokens: Sequence[int]
    records: Sequence[int]
    method: str  # for people


def divide(store: Store, config: DataConfig, shares: list[float], is_stream: bool) -> Division:
    """`is_stream` if examples may begin and end within a document."""
    if not (isinstance(store, TokenStore) and store.n_records):
        return _in_order(store, shares, is_cut=True)
    seed = config.split_seed
    if isinstance(seed, str):
        seed = None if store.formats == ["text"] else 0
    if config.split_by == "position" or store.records is None:
        return _by_position(store, shares, seed)

    names = believed(store.records["name"])
    is_free, splits = names <= TRAIN, np.maximum(names, TRAIN)
    if is_named := not is_free.all():  # then only validation is still taken from the rest
        shares = [shares[0], shares[1] * (VAL not in names), 0]
    if any(shares[1:]):
        sizes = np.diff(store.document_ends[store.n_fields - 1 :: store.n_fields, 1], prepend=0)
        keys, sizes = store.records["key"][is_free], sizes[is_free]
        if config.split_seed is None or len(np.unique(keys)) < 2:
            splits[is_free] = _by_size(sizes, shares)
        elif seed is None:
            splits[is_free] = _with_first_copy(_by_size(sizes, shares), keys)
        else:
            labels = store.label_names if store.label_kind == "class" else []
            has_classes = labels and not are_label_lists(labels)
            splits[is_free] = _by_content(
                keys, store.labels[is_free] if has_classes else None, shares, seed
            )
        if is_stream and not _are_near(sizes, splits[is_free], shares):  # a few large documents
            return _cut_within(store, names, shares)
    # Records are shuffled, since they may be sorted. Text files stay in their order.
    places = np.arange(len(splits), dtype=np.uint64)
    is_shuffled = seed is not None and any(shares[1:])
    order = np.lexsort([_scrambled(places, 0) if is_shuffled else places, splits])
    method = "in order" if seed is None else "by content"
    method = ("by " + (config.split_field or "name")) if is_named else method
    return _at_records(
        reordered_store(store, order), np.bincount(splits, minlength=4).cumsum(), method
    )


def _by_content(
    keys: np.ndarray, classes: np.ndarray | None, shares: list[float], seed: int
) -> np.ndarray:
    """A record's split follows from the hash of its input. So copies share a split, and an edit
    of the data moves no other record. Only a split that lacks a class takes one from training."""
    distinct, group_of, copies = np.unique(keys, return_inverse=True, return_counts=True)
    draws = _scrambled(distinct, seed) / 2**64
    _, val, test = np.divide(shares, sum(shares))
    splits = np.select([draws < test, draws < test + val], [TEST, VAL], TRAIN)
    splits[copies > max(1, val * len(keys))] = TRAIN  # or one input would fill a split

    pairs = np.c_[np.zeros_like(group_of) if classes is None else classes, group_of]
    pairs = np.unique(pairs, axis=0)
    is_needed = np.zeros(len(distinct), bool)  # where it is, as the only one of some class
    by_class = np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1)
    for split in (n for n, share in enumerate(shares, TRAIN) if share):
        for groups in by_class:
            groups = groups[np.argsort(draws[groups])][:: -1 if split == TRAIN else 1]
            if not len(present := groups[splits[groups] == split]):
                free = groups[~is_needed[groups]]
                present = free[np.argsort(splits[free] != TRAIN, kind="stable")]
            splits[present[:1]], is_needed[present[:1]] = split, True
    return splits[group_of]


def _by_size(sizes: np.ndarray, shares: list[float]) -> np.ndarray:
    borders = _record_borders(sizes.cumsum(), shares)
    return np.repeat([TRAIN, VAL, TEST], np.diff(borders, prepend=0))


def _with_first_copy(splits: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Unless that leaves nothing to validate on."""
    _, firsts, group_of = np.unique(keys, return_index=True, return_inverse=True)
    return joined if VAL in (joined := splits[firsts][group_of]) else splits


def _are_near(sizes: np.ndarray, splits: np.ndarray, shares: list[float]) -> bool:
    """Whether training has three quarters of its share, and validation a tenth of its own."""
    found = np.bincount(splits, sizes, minlength=4)[1:] / sizes.sum()
    return bool((found >= np.divide(shares, sum(shares)) * [0.75, 0.1, 0]).all())


def _cut_within(store: TokenStore, names: np.ndarray, shares: list[float]) -> Division:
    """The documents that no name holds out are cut as if they were one text."""
    splits = np.maximum(names, TRAIN)
    if (splits == TRAIN).all():
        return _in_order(store, shares, is_cut=True)
    store, count = (
        reordered_store(store, np.argsort(splits, kind="stable")),
        (splits == TRAIN).sum(),
    )
    n_bytes, end = store.document_ends[count - 1, 1], store.document_start(count)
    border = store.token_at_byte(round(n_bytes * shares[0] / sum(shares)))
    return Division(store, [1, border, end, len(store)], [0, count, count, len(splits)], "by name")


def _by_position(store: TokenStore, shares: list[float], seed: int | None) -> Division:
    """After a shuffle, unless `seed` is None."""
    if seed is not None and any(shares[1:]):
        count = store.n_records
        order = (shuffled(index, count, seed) for index in range(count))
        store = reordered_store(store, order, seed)
    return _in_order(store, shares, is_cut=False)


def _in_order(store: Store, shares: list[float], is_cut: bool) -> Division:
    """By bytes of text, so that a split holds the same text under every tokenizer."""
    if isinstance(store, TokenStore) and not is_cut:
        ends = store.document_ends[store.n_fields - 1 :: store.n_fields, 1]
        return _at_records(store, [0, *_record_borders(ends, shares)], "by position")
    offsets = (round(store.n_bytes * s / sum(shares)) for s in itertools.accumulate(shares))
    return Division(store, [1, *map(store.token_at_byte, offsets)], [0] * 4, "in order")


def _at_records(store: TokenStore, borders: Sequence[int] | np.ndarray, method: str) -> Division:
    records = [*map(int, borders)]
    return Division(
        store, [store.document_start(n * store.n_fields) for n in records], records, method
    )


def _record_borders(ends: np.ndarray, shares: list[float]) -> list[int]:
    """The borders nearest to the shares that leave a record for each split, earlier ones first."""
    borders = [0]
    for index, share in enumerate(itertools.accumulate(shares)):
        offset = round(int(ends[-1]) * share / sum(shares))
        border = bisect.bisect_right(ends, offset)
        start = ends[border - 1] if border else 0
        if border < len(ends) and ends[border] - offset < offset - start:
            border += 1
        border = min(border, len(ends) - sum(share > 0 for share in shares[index + 1 :]))
        borders.append(min(max(border, borders[-1] + (shares[index] > 0)), len(ends)))
    return borders[1:]


def _scrambled(numbers: np.ndarray, seed: int) -> np.ndarray:
    """The finaliser of SplitMix64. NumPy's generators may change between its releases."""
    x = numbers + np.uint64(mix(seed))
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
