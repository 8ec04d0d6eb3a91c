"""From a table's columns to the matrix that a scorer takes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from stoutflow.files.stored import StoredModel
from stoutflow.flows.labels import format_label_values
from stoutflow.flows.ledger import Ledger
from stoutflow.learn.trees import Floats
from stoutflow.read.frame_conversion import convert_to_polars

# Argus alone writes hundreds of states, nearly all rare, and each would cost a column.
MOST_CATEGORIES = 16
_AT_ONCE = 20_000  # rows in a matrix, which may have hundreds of columns


class Encoding(StoredModel):
    """Numbers as they are, unset as zero; then a column of 0 and 1 for each known category.

    A category that is unset, rare or new has 0 in all of its feature's columns.
    """

    numbers: list[str]
    categories: list[tuple[str, str]]  # column and value

    @classmethod
    def learn(cls, table: Any, names: Sequence[str], most: int = MOST_CATEGORIES) -> Self:
        """Columns of text are categorical, and keep their `most` commonest values."""
        table = convert_to_polars(table)
        text = (pl.String, pl.Enum, pl.Categorical)
        numbers = [name for name in names if not isinstance(table.schema[name], text)]
        categories = [
            (name, value)
            for name in names
            if name not in numbers
            for value in _commonest(table[name], most)
        ]
        return cls(numbers=numbers, categories=categories)

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.categories)

    def matrix(self, table: Any) -> Floats:
        """Of a pandas or Polars frame."""
        known = (pl.col(name).cast(pl.String) == value for name, value in self.categories)
        columns = (
            column.cast(pl.Float64).fill_null(0).alias(str(place))
            for place, column in enumerate((*map(pl.col, self.numbers), *known))
        )
        return convert_to_polars(table).select(columns).to_numpy(order="c")

    def respelt(self, table: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """With "TCP" as the "tcp" that was learnt. It warns of a column with no known value."""
        learnt = defaultdict(list)
        for name, value in self.categories:
            learnt[name].append(value)
        for name, values in learnt.items():
            texts = table[name].cast(pl.String)
            spellings = {value.lower(): value for value in reversed(values)}
            known = texts.str.to_lowercase().replace_strict(spellings, default=None)
            if texts.count() and not known.count():
                ledger.warn(
                    f"No value of {name} was seen in training, where it was"
                    f" {format_label_values(values)}."
                    " The model's verdicts may be wrong."
                )
            table = table.with_columns(texts.zip_with(texts.is_in(values) | known.is_null(), known))
        return table

    def apply(self, score: Callable[[Floats], Floats], table: pl.DataFrame) -> Floats:
        """`score` of the table's matrix, which is made a slice at a time."""
        matrices = map(self.matrix, table.iter_slices(_AT_ONCE))
        return np.concatenate([np.zeros(0), *map(score, matrices)])


def _commonest(values: pl.Series, most: int) -> list[str]:
    counts = values.cast(pl.String).drop_nulls().rename("value").value_counts()
    return counts.sort("count", "value", descending=[True, False])["value"].head(most).to_list()
