"""`LineFormat`, and functions that split log lines into named fields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.delimited import LINE
from stoutflow.read.format import TextFormat
from stoutflow.read.jsontext import split_paths
from stoutflow.read.syslog import extract_timestamps
from stoutflow.read.text import Block

TEXT = pl.col("text")
OTHER_MESSAGE_REASON = "another kind of message"


@dataclass(frozen=True, eq=False)
class LineFormat:
    """A log format that is identified line by line, so that one file may mix several."""

    format: TextFormat
    mark: str  # regex that matches its lines, including malformed ones
    # Splits `line`, `text` and syslog `header` into string columns; records skipped lines.
    split: Callable[[pl.DataFrame, ReadContext], pl.DataFrame]
    # For stateful formats: selects the lines to prepend to the next block.
    context: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    seed_from_head: bool = False  # whether the file's first lines may initialize `context`
    pattern_after_header: str | None = (
        None  # replaces `mark` once `context` has retained a header line
    )
    stamped: bool = False  # whether timestamps come from the syslog header
    # Fast path for `split`: parses the well-formed lines directly from a block's bytes.
    bulk: Callable[[Block], pl.DataFrame] | None = None


def create_json_line_format(format: TextFormat, mark: str) -> LineFormat:
    """Create a format for JSON objects, whose `format.columns` are nested or dotted paths."""

    def split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
        rows, malformed_lines = split_paths(lines, format.columns)
        context.skip("bad JSON", malformed_lines)
        return rows

    return LineFormat(format, rf"^\{{.*(?:{mark})", split_lines)


def filter_lines(
    lines: pl.DataFrame,
    predicate: pl.Expr,
    context: ReadContext,
    reason: str = OTHER_MESSAGE_REASON,
    *,
    damaged: bool = False,
) -> pl.DataFrame:
    """Return the lines that satisfy `predicate`, and record the rest as skipped for `reason`."""
    mask = lines.select(predicate.fill_null(False)).to_series()
    if mask.all():
        return lines
    line_numbers = lines[LINE if LINE in lines else "line"]
    context.skip(reason, line_numbers.filter(~mask & (line_numbers > 0)), damaged=damaged)
    return lines.filter(mask)


def split_by_index(
    lines: pl.DataFrame, separator: str, indexes: Mapping[str, int], text: pl.Expr = TEXT
) -> pl.DataFrame:
    """Return the fields at the zero-based `indexes`. Fields past the end of a line are null."""
    parts = lines.select(text.str.splitn(separator, max(indexes.values()) + 2)).to_series()
    fields = {name: parts.struct[index] for name, index in indexes.items()}
    return pl.DataFrame(fields | {LINE: lines["line"]})


def split_by_pattern(lines: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Return one column for each named group of `pattern`."""
    groups = lines["text"].str.extract_groups(pattern).struct.unnest()
    return groups.with_columns(lines["line"].alias(LINE))


def split_message(
    lines: pl.DataFrame, separator: str, indexes: Mapping[str, int], text: pl.Expr = TEXT
) -> pl.DataFrame:
    """Like `split_by_index`, with the syslog header's `timestamp`."""
    rows = split_by_index(lines, separator, indexes, text)
    return rows.with_columns(timestamp=extract_timestamps(lines["header"]))
