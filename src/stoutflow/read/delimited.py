"""Splits delimited text into string columns, independently of any log format."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.flows.events import LINE_NUMBER
from stoutflow.read.text import SCAN_BYTES, Block, scan_delimited

SEPARATORS = ",\t;|"
MAX_COLUMNS = 2000  # the widest research tables have about 900
MAX_LINES_ABOVE_HEADER = 50
FIELDS_PREFIX = "#fields"  # starts Zeek's header, and has no column in its rows
LINE = LINE_NUMBER
_MAX_CANDIDATE_LINES = 100


@lru_cache(MAX_COLUMNS)
def normalize_column_name(name: str) -> str:
    """Return `name` without differences of case, padding or punctuation."""
    return re.sub(r"[ .\-]", "_", name.strip().lstrip("\ufeff").strip().lower())


def split_fields(line: str, separator: str) -> list[str]:
    try:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [field.strip() for field in fields]


@dataclass(frozen=True)
class Header:
    """The layout of the rows below a header line."""

    names: tuple[str, ...]
    separator: str

    @classmethod
    def parse(cls, text: str, separator: str) -> Header:
        fields = split_fields(text, separator)
        return cls(
            tuple(normalize_column_name(field) for field in fields if field != FIELDS_PREFIX),
            separator,
        )


def find_header(
    head: str, name: str, predicate: Callable[[Header], bool]
) -> tuple[int, Header] | None:
    """Return the first header that satisfies `predicate`, with its line number."""
    lines = head.split("\n", MAX_LINES_ABOVE_HEADER)[:MAX_LINES_ABOVE_HEADER]
    # Below a Zeek header, rows start with a digit and cannot be headers.
    has_zeek_header = False
    for number, text in enumerate(lines, start=1):
        if has_zeek_header and text[:1].isdigit():
            continue
        has_zeek_header |= text.startswith(FIELDS_PREFIX)
        for separator in SEPARATORS:
            if separator in text and predicate(header := Header.parse(text, separator)):
                if len(header.names) > MAX_COLUMNS:
                    raise InputError(f"{name}: more columns than the limit of {MAX_COLUMNS}")
                return number, header
    return None


def find_lines_containing(block: Block, substring: bytes) -> Iterator[int]:
    """Yield the index of each line that contains `substring`, a part of a header."""
    # Most logs' rows start with a timestamp, so only the other lines need searching.
    candidates = np.flatnonzero(block.first_bytes - ord("0") > 9)
    if len(candidates) < _MAX_CANDIDATE_LINES:
        yield from (
            position
            for position in candidates.tolist()
            if substring in block.slice_lines(position, position + 1).data
        )
        return
    position = block.data.find(substring)
    while position >= 0:
        index = int(np.searchsorted(block.bounds, position, side="right")) - 1
        yield index
        position = block.data.find(substring, block.bounds[index + 1])


def split_rows(
    block: Block, header: Header, columns: Collection[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return `columns` as strings with LINE, and the `line` and `text` of malformed lines.

    Comments and blank lines are in neither. Only lines that are malformed on their own are tried as
    one row with quoted line breaks, so that a corrupt line never absorbs a valid one.
    """
    width = len(header.names)
    is_valid = _check_field_counts(block, header.separator, width) & (block.first_bytes != ord("#"))
    numbers = block.get_line_numbers()
    indices = sorted(header.names.index(name) for name in set(columns) & set(header.names))
    schema = {
        header.names[index] if index in indices else f"#{index}": pl.String
        for index in range(width)
    }
    rows = pl.DataFrame(schema=schema)[:, indices]
    if is_valid.any():
        rows = (
            scan_delimited(
                block.select_bytes(is_valid),
                separator=header.separator,
                quote_char='"' if block.has_quotes else None,
                schema=schema,
            )
            .select(rows.columns)
            .collect()
        )
    may_be_blank = all(column.has_nulls() for column in rows)
    rows = rows.hstack([(numbers if is_valid.all() else numbers.filter(is_valid)).alias(LINE)])
    if may_be_blank:
        rows = rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    if is_valid.all():
        return rows, pl.DataFrame(schema={"line": pl.Int64, "text": pl.String})
    malformed = pl.DataFrame(
        [numbers.filter(~is_valid), Block(block.select_bytes(~is_valid)).get_texts()]
    )
    if block.has_quotes and (joined := _join_multiline_rows(malformed, header)).height:
        rows = pl.concat(
            [rows, _split_joined_rows(joined, header, schema).select(rows.columns)]
        ).sort(LINE)
        malformed = malformed.filter(~pl.col("line").is_in(joined["lines"].explode().implode()))
    empty = rf'^["\s{re.escape(header.separator)}]*(#+\s|#[a-z]|$)'  # "#N/A" is no comment
    return rows, malformed.filter(~pl.col("text").str.contains(empty))


def split_zeek_rows(
    block: Block, header: Header, columns: Collection[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Like `split_rows`, for rows below a #fields line."""
    rows, malformed = split_rows(block, header, columns)
    if rows.is_empty() and header.names[-1]:
        # A spreadsheet pads every row to the width of the #fields line, which is one more.
        padded = Header((*header.names, ""), header.separator)
        if malformed["text"].str.ends_with(header.separator).all():
            return split_rows(block, padded, columns)
    return rows, malformed


def _join_multiline_rows(malformed: pl.DataFrame, header: Header) -> pl.DataFrame:
    """Return the `text` and `lines` of each run with an open quote that forms a valid row."""
    quote_parity = pl.col("text").str.count_matches('"', literal=True) % 2
    lines = malformed.with_columns(run=(pl.col("line").diff() != 1).fill_null(True).cum_sum())
    lines = lines.with_columns(
        closed=((quote_parity.cum_sum() - quote_parity) % 2 == 0).over("run")
    )
    rows = lines.group_by(pl.col("closed").cum_sum(), maintain_order=True).agg(
        pl.col("text").str.join("\n"), lines="line"
    )
    rows = rows.filter(pl.col("lines").list.len() > 1)
    return rows.filter(
        _check_quoted_field_counts(rows["text"], header.separator, len(header.names))
    )


def _split_joined_rows(
    rows: pl.DataFrame, header: Header, schema: Mapping[str, Any]
) -> pl.DataFrame:
    text = rows["text"].str.join("\n").cast(pl.Binary).item()
    fields = scan_delimited(text, separator=header.separator, schema=schema).collect()
    return fields.with_columns(rows["lines"].list.first().alias(LINE))


def _check_field_counts(block: Block, separator: str, width: int) -> NDArray[np.bool_]:
    """Return whether each line has exactly `width` fields."""
    if not block.has_quotes:
        return np.asarray(_count_separators(block, separator) == width - 1)
    return _check_quoted_field_counts(block.get_texts(), separator, width).to_numpy(writable=True)


def _count_separators(block: Block, separator: str) -> NDArray[np.int64]:
    """Count per line, from the cumulative popcount of a bit mask of the block."""
    codes, bounds = block.codes, block.bounds
    words = np.zeros(len(codes) // 64 + 1, "<u8")
    for offset in range(0, len(codes), SCAN_BYTES):
        bits = np.packbits(codes[offset : offset + SCAN_BYTES] == ord(separator), bitorder="little")
        words.view(np.uint8)[offset // 8 :][: len(bits)] = bits
    indices, shifts = bounds >> 6, (bounds & 63).astype(np.uint64)
    totals = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    counts_before: NDArray[np.int64] = totals[indices] - np.bitwise_count(words[indices] >> shifts)
    return np.diff(counts_before)


def _check_quoted_field_counts(texts: pl.Series, separator: str, width: int) -> pl.Series:
    escaped = re.escape(separator)
    field = f'(?:"(?:[^"]|"")*"|[^"{escaped}]*)'
    well_quoted = texts.str.contains(f"^{field}(?:{escaped}{field})*$")
    separators = texts.str.replace_all('"[^"]*"', "").str.count_matches(separator, literal=True)
    return well_quoted & (separators == width - 1)
