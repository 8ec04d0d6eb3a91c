"""Conversion of text columns to typed values, recording the first reason to skip each row."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.addresses import normalize_distinct_addresses
from stoutflow.flows.encoding import DistinctText
from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import MAX_COUNT, MAX_DURATION
from stoutflow.read.delimited import LINE

UNSET_VALUES = ["", "-", "(empty)"]

_GROUPED_NUMBER = r"^[1-9]\d{0,2}([,.'\u2019\s]\d{3})+([.,]\d+)?$"
_ROUNDED_NUMBER = r"^\d([.,]\d{1,5})?E\+\d\d$"  # a spreadsheet's scientific notation
RESAVE_HINT = "a spreadsheet seems to have rewritten this file: use the exporter's original"


def map_distinct_values(texts: pl.Series, convert: Callable[[str], Any], dtype: Any) -> pl.Series:
    """Call `convert` once for each distinct value, as suits states and protocols."""
    return DistinctValues(texts).map(convert, dtype)


class DistinctValues(DistinctText):
    """A column's distinct values, so that several conversions share one pass over the rows."""

    def map(self, convert: Callable[[str], Any], dtype: Any) -> pl.Series:
        values = [
            None if text in UNSET_VALUES else convert(text)
            for text in self.values.str.strip_chars()
        ]
        return self.broadcast(pl.Series(values, dtype=dtype))


class RawColumns:
    """Unparsed rows. Where a method takes several `names`, they are aliases of one column."""

    def __init__(
        self, rows: pl.DataFrame, context: ReadContext, *, delimited: bool = False
    ) -> None:
        self.rows, self.context, self.delimited = rows, context, delimited
        self.usable = pl.repeat(True, rows.height, eager=True)

    def has(self, *names: str) -> bool:
        return any(name in self.rows for name in names)

    def get_raw(self, *names: str) -> pl.Series:
        present = [name for name in names if name in self.rows]
        if not present:
            return pl.Series(names[0], dtype=pl.String).clear(self.rows.height)
        return reduce(pl.Series.fill_null, (self.rows[name] for name in present))

    def get_text(self, *names: str) -> pl.Series:
        return strip_unset(self.get_raw(*names)) if self.has(*names) else self.get_raw(*names)

    def reject(
        self, rows: pl.Series, reason: str, texts: pl.Series | None = None, *, damaged: bool = True
    ) -> None:
        if rows.any() and (rows := rows.fill_null(False) & self.usable).any():
            value = "" if texts is None else texts.filter(rows)[0] or ""
            self.context.skip(reason, self.rows[LINE].filter(rows), damaged=damaged, value=value)
            self.usable &= ~rows

    def raise_input_error(self, rows: pl.Series, texts: pl.Series, cause: str) -> NoReturn:
        index = rows.arg_true()[0]
        location = f"{self.context.name}:{self.rows[LINE][index]}"
        raise InputError(f"{location}: {texts.name} is {texts[index][:40]!r}; {cause}")

    def read_address(self, *names: str) -> pl.Series:
        return self.read_distinct_addresses(DistinctText(self.get_raw(*names))).cast(pl.String)

    def read_distinct_addresses(self, texts: DistinctText) -> pl.Series:
        """Like `read_address`, but the result is dictionary-encoded."""
        addresses = texts.broadcast(normalize_distinct_addresses(texts))
        self.reject(addresses.is_null(), "bad address", texts.encoded)
        return addresses

    def read_count(
        self,
        *names: str,
        required: bool = True,
        max_value: int = MAX_COUNT,
        description: str = "count",
    ) -> pl.Series:
        """Read integers from 0 to `max_value`."""
        texts = self.get_raw(*names)
        values, texts = _cast_numbers(texts, pl.Int64)
        if values.null_count() > texts.null_count():
            texts = strip_unset(texts)
            self.check_spreadsheet_numbers(texts, values)
            values = texts.str.replace(r"[.,]0{1,2}$", "").cast(pl.Int64, strict=False)
        return self._validate_range(values, texts, max_value, required, description)

    def read_sizes(self, names: Sequence[str]) -> dict[str, pl.Series]:
        """Read the counters. `names` are each endpoint's packet column, then its byte column."""
        counters = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
        sizes = dict(zip(counters, map(self.read_count, names), strict=True))
        return {"packets": sizes["src_packets"] + sizes["dst_packets"], **sizes}

    def parse_decimals(self, texts: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Parse numbers with a decimal point or comma. Also return the text that was parsed."""
        values, texts = _cast_numbers(texts, pl.Float64)
        if values.null_count() > texts.null_count():
            texts = strip_unset(texts)
            # "1,234" is a fraction only if other values, such as "0,5", have a decimal comma.
            is_fraction = texts.str.contains(r"^\d+,\d+([eE]-\d+)?$")
            if (is_fraction & ~texts.str.contains(_GROUPED_NUMBER)).any():
                texts = texts.str.replace(",", ".", literal=True)
            values = texts.cast(pl.Float64, strict=False)
            self.check_spreadsheet_numbers(texts, values)
        return values, texts

    def read_seconds(self, *names: str) -> pl.Series:
        return self.validate_durations(*self.parse_decimals(self.get_raw(*names)))

    def read_clock_duration(self, name: str) -> pl.Series:
        """Read durations such as "1:02:03" as seconds."""
        texts = self.get_text(name)
        parts = texts.str.splitn(":", 3).struct.unnest().cast(pl.Float64, strict=False)
        hours, minutes, seconds = parts
        return self.validate_durations(3600 * hours + 60 * minutes + seconds, texts)

    def validate_durations(self, values: pl.Series, texts: pl.Series) -> pl.Series:
        return self._validate_range(values, texts, MAX_DURATION, False, "duration")

    def compute_duration(self, start: pl.Series, end: pl.Series) -> pl.Series:
        seconds = (end - start).dt.total_microseconds() / 1e6
        self.reject(~seconds.is_between(0, MAX_DURATION), "bad duration")
        return seconds

    def _validate_range(
        self, values: pl.Series, texts: pl.Series, max_value: int, required: bool, description: str
    ) -> pl.Series:
        null_count = 0 if required else texts.null_count()
        if values.null_count() == null_count and values.is_between(0, max_value).all():
            return values
        is_invalid = ~values.is_between(0, max_value).fill_null(False)
        self.reject(
            is_invalid if required else is_invalid & texts.is_not_null(),
            f"bad {description}",
            texts,
        )
        return values

    def check_spreadsheet_numbers(self, texts: pl.Series, values: pl.Series) -> None:
        """Raise for spreadsheet-formatted numbers: skipping them would drop the largest."""
        is_unparsed = values.is_null() & self.usable
        if not texts.filter(is_unparsed).str.contains(f"{_GROUPED_NUMBER}|{_ROUNDED_NUMBER}").any():
            return
        grouped, rounded = (
            texts.str.contains(pattern) & is_unparsed
            for pattern in (_GROUPED_NUMBER, _ROUNDED_NUMBER)
        )
        if grouped.sum() > (values >= 1000).sum():  # otherwise they are isolated errors
            self.raise_input_error(grouped, texts, RESAVE_HINT)
        if rounded.any():
            self.raise_input_error(rounded, texts, RESAVE_HINT)


def _cast_numbers(texts: pl.Series, dtype: type[pl.DataType]) -> tuple[pl.Series, pl.Series]:
    """Also return `texts` with Zeek's "-" as null, so that it does not trigger the slow path."""
    values = texts.cast(dtype, strict=False)
    if values.null_count() > texts.null_count():
        texts = select_where(texts != "-", texts).alias(texts.name)
    return values, texts


def is_set(text: pl.Expr) -> pl.Expr:
    """Comparing with a few short strings is faster than hashing each value."""
    return pl.all_horizontal(text != value for value in UNSET_VALUES)


def strip_unset(texts: pl.Series) -> pl.Series:
    """Strip whitespace, and replace UNSET_VALUES by null."""
    stripped = texts.str.strip_chars().to_frame()
    return stripped.select(pl.when(is_set(pl.first())).then(pl.first())).to_series()


def matches_majority(sample: pl.Series, pattern: str) -> bool:
    return 2 * sample.str.contains(pattern).sum() > len(sample)


def select_where(condition: pl.Series, then: Any, otherwise: Any = None) -> pl.Series:
    """Select `then` or `otherwise` for each row. Each is a column or a constant."""
    selection = pl.when(condition).then(pl.lit(then)).otherwise(pl.lit(otherwise))
    return pl.select(selection).to_series()
