"""Polars building blocks for channel features: scaling to [0, 1], and operations on hashed keys.

Grouping or joining on one 64-bit hash is several times faster than on several text columns.
"""

import math
from functools import reduce

import polars as pl

type Column = str | pl.Expr

_HASH_MULTIPLIER = pl.lit(0x9E3779B97F4A7C15, pl.UInt64)


def scale_linear(value: pl.Expr, zero_at: float, one_at: float) -> pl.Expr:
    """Map `zero_at` to 0 and `one_at` to 1 linearly, and clip to that range."""
    return ((value - zero_at) / (one_at - zero_at)).clip(0, 1)


def scale_log(value: pl.Expr, zero_at: float, one_at: float) -> pl.Expr:
    """Apply `scale_linear` to the logarithms."""
    logarithm = value.cast(pl.Float64).clip(min(zero_at, one_at)).log()
    return scale_linear(logarithm, math.log(zero_at), math.log(one_at))


def hash_keys(*columns: Column) -> pl.Expr:
    """Return one key for the values of `columns`. Nulls are equal to each other."""
    hashes = ((pl.col(item) if isinstance(item, str) else item).hash() for item in columns)
    return reduce(lambda key, value: key * _HASH_MULTIPLIER + value, hashes)


def count_distinct(value: Column, *keys: Column, where: pl.Expr | None = None) -> pl.Expr:
    """Count, for each row, the distinct values in the rows with its `keys` that satisfy `where`."""
    if where is None:
        is_counted = hash_keys(*keys, value).is_first_distinct()
    else:
        is_counted = where & pl.when(where).then(hash_keys(*keys, value)).is_first_distinct()
    return is_counted.sum().over(hash_keys(*keys))


def has_match(table: pl.DataFrame, *keys: str) -> pl.Expr:
    """Whether a row of `table` has the same `keys`."""
    return hash_keys(*keys).is_in(table.select(hash_keys(*keys)).to_series().implode())


def attach_columns(rows: pl.DataFrame, table: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Left-join `table`, whose `keys` are unique, without copying or reordering `rows`.

    A column of `table` replaces the column of `rows` that has its name.
    """
    key = hash_keys(*keys).alias("_key")
    matches = rows.select(key).join(
        table.select(key, pl.exclude(keys)), on="_key", how="left", maintain_order="left"
    )
    return rows.with_columns(matches.drop("_key").get_columns())
