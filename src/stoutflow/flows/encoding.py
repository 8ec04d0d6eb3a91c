"""Dictionary encoding of text columns, and functions that run once for each distinct value.

Codes are valid in one process only. `hash()` of an encoded column depends on the text alone, so it
can partition rows across workers that run the same Polars version. Neither is ever stored.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import polars as pl

TEXT = pl.Categorical()
_UNIQUE_COLUMNS = ("origin_id",)  # a dictionary would be as large as the column


def encode_text(frame: pl.DataFrame) -> pl.DataFrame:
    names = [name for name, dtype in frame.schema.items() if dtype == pl.String]
    return frame.cast({name: TEXT for name in names if name not in _UNIQUE_COLUMNS})


def decode_text(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.cast({pl.Categorical: pl.String})


def get_code(column: str) -> pl.Expr:
    return pl.col(column).to_physical().cast(pl.UInt64)


def hash_codes(*columns: str | pl.Expr) -> pl.Expr:
    """Hash encoded or numeric columns into a key that is valid in this process only."""
    values = (pl.col(column) if isinstance(column, str) else column for column in columns)
    fields = (value.to_physical().alias(str(index)) for index, value in enumerate(values))
    return pl.struct(fields).hash()


class DistinctText:
    """The distinct values of a text column, and the index of each row's value among them."""

    def __init__(self, texts: pl.Series) -> None:
        if texts.null_count() == len(texts):
            texts = pl.Series(texts.name, dtype=TEXT).clear(len(texts))
        self.encoded = texts.cast(TEXT)
        self._distinct = self.encoded.drop_nulls().unique()
        self.values = self._distinct.cast(pl.String)

    @cached_property
    def _indices(self) -> pl.Series:
        codes = self._distinct.to_physical().to_numpy()
        index_by_code = np.zeros(codes.max(initial=0) + 1, np.uint32)
        index_by_code[codes] = np.arange(len(codes))
        return pl.Series(index_by_code).gather(self.encoded.to_physical())

    def broadcast(self, results: pl.Series) -> pl.Series:
        """Return each row's item of `results`, which is aligned with `values`. Nulls stay null."""
        if self.values.is_empty():
            return results.clear(len(self.encoded)).alias(self.values.name)
        if results.dtype == TEXT and results.equals(self._distinct):
            return self.encoded.clone()
        return results.gather(self._indices).alias(self.values.name)

    def normalize_values(
        self, pattern: str, convert: Callable[[pl.Series], pl.Series]
    ) -> pl.Series:
        """Return `values` encoded, with `convert` applied to those that do not match `pattern`."""
        indices = self.values.str.contains(pattern).not_().arg_true()
        if indices.is_empty():
            return self._distinct
        return self._distinct.clone().scatter(indices, convert(self.values[indices]).cast(TEXT))


def map_distinct(texts: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply `convert` to the distinct values of `texts`, which it receives as strings."""
    distinct = DistinctText(texts)
    return distinct.broadcast(convert(distinct.values))


def map_text(texts: pl.Expr, convert: Callable[[pl.Expr], pl.Expr], dtype: pl.DataType) -> pl.Expr:
    """`map_distinct` as an expression, so that string functions work on encoded columns too."""

    def evaluate(values: pl.Series) -> pl.Series:
        return values.to_frame().select(convert(pl.first()).cast(dtype)).to_series()

    return texts.map_batches(partial(map_distinct, convert=evaluate), dtype, is_elementwise=True)
