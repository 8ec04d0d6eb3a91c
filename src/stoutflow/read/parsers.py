"""Parsers of blocks into raw columns. Each is created from a file's head, then gets its blocks."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Protocol

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import (
    FIELDS_PREFIX,
    LINE,
    Header,
    find_header,
    find_lines_containing,
    normalize_column_name,
    split_rows,
    split_zeek_rows,
)
from stoutflow.read.format import TextFormat
from stoutflow.read.formats.argus import ARGUS
from stoutflow.read.formats.native import NATIVE
from stoutflow.read.formats.nfdump import NFDUMP
from stoutflow.read.formats.nfstream import NFSTREAM
from stoutflow.read.formats.suricata import SURICATA
from stoutflow.read.formats.zeek import ZEEK
from stoutflow.read.jsontext import sample_keys, split_objects
from stoutflow.read.text import Block, get_nonblank_lines

TEXT_FORMATS = (NATIVE, ZEEK, NFDUMP, ARGUS, NFSTREAM, SURICATA)
_SPACED_LABELS = re.compile(r"tunnel_parents {3}label")  # IoT-23 appends its labels with spaces

Rows = tuple[TextFormat, RawColumns]
FormatFinder = Callable[[tuple[str, ...]], TextFormat | None]


class Parser(Protocol):
    name: str

    def parse(self, block: Block) -> Iterator[Rows]:
        """Yield rows for `convert_to_records`, and record the other lines in the ledger."""


def create_known_parser(
    head: str,
    context: ReadContext,
    tables: Sequence[TextFormat],
    line_numbers: pl.Series | None = None,
) -> Parser | None:
    """Create a parser for a log with field names.

    `tables` are further formats, whose JSON is not read here. `line_numbers` are those of `head`,
    if they do not count from 1.
    """
    find_format = partial(_find_format, (*tables, *TEXT_FORMATS))
    if format := next(filter(None, map(find_format, sample_keys(head))), None):
        return None if format in tables else JsonParser(format, context)
    if head.startswith("{"):  # its commas are not field separators
        return None
    if match := find_header(head, context.name, lambda h: find_format(h.names) is not None):
        parser = DelimitedParser(*match, head, context, find_format)
        if line_numbers is not None:
            parser.first_row_line = line_numbers[match[0] - 1] + 1
        return parser
    return None


def _find_format(formats: Sequence[TextFormat], names: Collection[str]) -> TextFormat | None:
    return next((format for format in formats if format.matches(names)), None)


def check_required_columns(
    format: TextFormat, names: Collection[str], context: ReadContext
) -> None:
    for aliases, advice in format.required_columns.items():
        if not set(aliases) & set(names):
            raise InputError(f"{context.name}: no {aliases[0]} column; {advice}")


class DelimitedParser:
    """Tracks the header, which may repeat or change where logs were concatenated."""

    def __init__(
        self, line: int, header: Header, head: str, context: ReadContext, find_format: FormatFinder
    ) -> None:
        self._context, self.first_row_line, self._find_format = context, line + 1, find_format
        text = head.split("\n")[line - 1]
        self._separator = header.separator
        self._set_header(text)
        assert self._format
        self.name = f"{self._format.name} {'TSV' if header.separator == chr(9) else 'CSV'}"
        # Later headers are found by a substring that no row contains.
        match = re.search(r"(?i)#fields|srcaddr|orig_h|src_ip|\bsa\b.{1,3}\bda\b", text)
        self._header_substring = (match.group() if match else text).encode()

    def _set_header(self, text: str) -> None:
        self._has_spaced_labels = _SPACED_LABELS.search(text) is not None
        text = text.replace("   ", self._separator) if self._has_spaced_labels else text
        self._header = Header.parse(text, self._separator)
        self._has_fields_prefix = FIELDS_PREFIX in text
        self._format = self._find_format(self._header.names)
        if self._format:
            check_required_columns(self._format, self._header.names, self._context)

    def parse(self, block: Block) -> Iterator[Rows]:
        for part in self.split_at_headers(block):
            yield from self._parse_rows(part, block.unfinished)

    def split_at_headers(self, block: Block) -> Iterator[Block]:
        """Yield the rows between header lines. Each header is set after the rows before it."""
        start = (
            block.get_line_numbers().search_sorted(self.first_row_line)
            if block.first_line < self.first_row_line
            else 0
        )
        for index in find_lines_containing(block, self._header_substring):
            text = block.slice_lines(index, index + 1).data.decode(errors="replace").rstrip("\r\n")
            names = Header.parse(text, self._separator).names
            if index >= start and (text.startswith(FIELDS_PREFIX) or self._find_format(names)):
                yield block.slice_lines(start, index)
                self._set_header(text)
                start = index + 1
        yield block.slice_lines(start, block.height)

    def _parse_rows(self, block: Block, unfinished: bool) -> Iterator[Rows]:
        context, format, header = self._context, self._format, self._header
        if not block.data:
            return
        if format is None:
            others = block.get_line_numbers().filter(~block.get_texts().str.contains(r"^(#|\s*$)"))
            context.skip("another kind of Zeek log", others, damaged=False)
            return
        if self._has_spaced_labels:
            block = Block(block.data.replace(b"   ", self._separator.encode()), block.first_line)
        excluded = () if context.labels else format.labels
        columns = [normalize_column_name(name) for name in format.columns if name not in excluded]
        rows, malformed = (split_zeek_rows if self._has_fields_prefix else split_rows)(
            block, header, columns
        )
        if format.footer:
            malformed = malformed.filter(~pl.col("text").str.contains(format.footer))
            is_summary = pl.first().str.contains(r"^(Summary|flows|\d+)$")
            rows = rows.filter(~(is_summary & pl.nth(-2).is_null()).fill_null(False))
        skip_malformed_lines(context, malformed["line"], "wrong number of fields", unfinished)
        ends_unset = block.data.endswith(b"-\n")
        if unfinished and rows.height and header.names[-1] in columns and not ends_unset:
            context.warn("no line break at the end; the last value may be cut")
        if rows.height:
            yield format, RawColumns(rows, context.fork(), delimited=True)


class JsonParser:
    def __init__(self, format: TextFormat, context: ReadContext) -> None:
        self.name = f"{format.name} JSON"
        self._format, self._context = format, context

    def parse(self, block: Block) -> Iterator[Rows]:
        format, context = self._format, self._context
        lines = get_nonblank_lines(block)
        if format.footer:
            lines = lines.filter(~pl.col("text").str.contains(format.footer))
        if format.is_other_event and not block.unfinished:
            others = format.is_other_event(lines["text"])
            context.skip("not a flow event", lines["line"].filter(others), damaged=False)
            lines = lines.filter(~others)
        rows, malformed = split_objects(lines, format.columns)
        skip_malformed_lines(context, malformed, "bad JSON", block.unfinished)
        if format is ZEEK:
            rows = self._select_conn_rows(rows)
        if rows.height:
            # An absent key becomes an absent column, because formats select among aliases.
            rows = rows.select(column for column in rows if column.null_count() < rows.height)
            yield format, RawColumns(rows, context.fork())

    def _select_conn_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        is_other = rows["conn_state"].is_null() & rows["orig_pkts"].is_null()
        self._context.skip("another kind of Zeek log", rows[LINE].filter(is_other), damaged=False)
        return rows.filter(~is_other)


def skip_malformed_lines(
    context: ReadContext, lines: pl.Series, reason: str, unfinished: bool
) -> None:
    if unfinished and len(lines):
        reason = "cut short"
        context.warn(f"the file is cut short; read up to line {lines[0]}")
    context.skip(reason, lines)
