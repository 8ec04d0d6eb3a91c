"""Sorting rows into runs and reducing each, which is several times faster than a group-by."""

from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it loses no bits
_BITS_BY_TYPE: dict[type, int] = {pl.Boolean: 2, pl.UInt16: 17}  # with room for null


def hash_columns(frame: pl.DataFrame, names: Iterable[str]) -> pl.Series:
    """Return a key for each row that is the same in any process that has the same frame.

    A cluster relies on that when it computes a lost result again.
    """
    key, word, used_bits = np.zeros(frame.height, np.uint64), pl.lit(0, pl.UInt64), 0
    for column in map(frame.get_column, names):
        if not column.count():
            continue
        dtype = column.dtype
        bit_count = (
            len(dtype.categories).bit_length()
            if isinstance(dtype, pl.Enum)
            else _BITS_BY_TYPE.get(type(dtype), 64)
        )
        if used_bits + bit_count > 64 or bit_count == 64:
            key *= _HASH_MULTIPLIER
            key += column.hash().to_numpy()
        else:  # small columns are packed into one word
            value = (pl.col(column.name).to_physical().cast(pl.UInt64) + 1).fill_null(0)
            word, used_bits = word + value * (1 << used_bits), used_bits + bit_count
    return frame.select((pl.lit(pl.Series(key)) + word.hash()).hash()).to_series()


def sort_by_keys(frame: pl.DataFrame, *keys: str | pl.Expr) -> pl.DataFrame:
    """Sort stably by numeric keys, in one pass each. Polars compares whole rows far more slowly."""
    order = pl.Series(argsort_by(*(frame.select(key).to_series() for key in keys)))
    # Gathering from several chunks is slower than merging them first.
    return frame if order.is_sorted() else frame.rechunk()[order]


def argsort_by(*keys: pl.Series) -> NDArray[np.uint32]:
    """Return the row indices in the order of `sort_by_keys`. Nulls come first."""
    order = _argsort_ranks(_convert_to_ranks(keys[-1]))
    for key in reversed(keys[:-1]):
        order = order.take(_argsort_ranks(_convert_to_ranks(key).take(order)))
    return order


def _convert_to_ranks(key: pl.Series) -> NDArray[np.uint64]:
    """Return unsigned integers that are in the same order as the values of `key`."""
    if key.dtype == pl.UInt64 and not key.has_nulls():
        return key.to_numpy()
    if key.has_nulls() or not (key.dtype.is_integer() or key.dtype.is_float()):
        return key.rank("dense").fill_null(0).cast(pl.UInt64).to_numpy()
    if key.dtype.is_float():
        bits = (key.cast(pl.Float64).to_numpy() + 0.0).view(np.int64)  # the sum has no -0.0
        return np.asarray(bits ^ (bits >> 63 | -(1 << 63))).view(np.uint64)
    return np.asarray(key.cast(pl.Int64).to_numpy() ^ -(1 << 63)).view(np.uint64)


def _argsort_ranks(ranks: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """NumPy sorts values with vector instructions, so each carries its index in its low bits."""
    if not len(ranks):
        return np.zeros(0, np.uint32)
    packed, index_bits = ranks - ranks.min(), len(ranks).bit_length()
    lost_bits = max(int(packed.max()).bit_length() + index_bits - 64, 0)
    packed >>= lost_bits
    packed <<= index_bits
    packed |= np.arange(len(ranks), dtype=np.uint64)
    packed.sort()
    order = packed.astype(np.uint32) & np.uint32((1 << index_bits) - 1)
    if lost_bits and ((presorted := ranks.take(order))[1:] < presorted[:-1]).any():
        return order.take(np.argsort(presorted, kind="stable"))  # fast on nearly sorted values
    return order


def is_repeated(key: pl.Series) -> pl.Series:
    """Compute `is_duplicated` of numbers by sorting."""
    order = _argsort_ranks(ranks := _convert_to_ranks(key))
    sorted_ranks, result = ranks.take(order), np.zeros(len(key), np.bool_)
    repeats = np.flatnonzero(sorted_ranks[1:] == sorted_ranks[:-1])
    result[order[repeats]] = result[order[repeats + 1]] = True
    return pl.Series(result)


def is_value_change(column: str) -> pl.Expr:
    """True in the first row, and wherever a column without nulls takes a new value."""
    return pl.col(column).ne_missing(pl.col(column).shift())


class Runs:
    """Consecutive rows that share a value of one column."""

    def __init__(self, frame: pl.DataFrame, column: str) -> None:
        self._frame = frame
        self.starts = np.flatnonzero(frame.select(is_value_change(column)).to_series().to_numpy())
        self.lengths = np.diff(self.starts, append=frame.height)

    def first(self, *columns: str) -> pl.DataFrame:
        return self._frame.select(columns)[self.starts]

    def reduce(self, function: np.ufunc, value: str | pl.Expr) -> pl.Series:
        """Reduce each run, such as with `np.add`. Nulls count as 0, unless all are null."""
        values = self._frame.select(value).to_series()
        if values.null_count() == len(values):
            return values.head(len(self.starts))
        numbers = values.fill_null(0).to_numpy()
        reduced = pl.Series(values.name, function.reduceat(numbers, self.starts), values.dtype)
        if not values.has_nulls():
            return reduced
        has_value = np.logical_or.reduceat(values.is_not_null().to_numpy(), self.starts)
        return reduced.scatter(np.flatnonzero(~has_value), None)

    def argmax(self, priority: pl.Expr) -> NDArray[np.int64]:
        """Return the index of each run's first row with the highest `priority`, a small integer."""
        height = self._frame.height
        packed = priority.cast(pl.Int64) * height + (height - 1 - pl.int_range(height))
        return np.asarray(height - 1 - self.reduce(np.maximum, packed).to_numpy() % max(height, 1))
