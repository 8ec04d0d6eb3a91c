"""Logs that need unwrapping or per-line classification, since one file may mix formats."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import LINE
from stoutflow.read.envelopes import Unwrapper
from stoutflow.read.event_search import EventSearch
from stoutflow.read.formats.line_format import OTHER_MESSAGE_REASON, TEXT, LineFormat, filter_lines
from stoutflow.read.formats.registry import LINE_FORMATS, TABLE_FORMATS
from stoutflow.read.formats.zeek import ZEEK, is_zeek
from stoutflow.read.jsontext import sample_keys
from stoutflow.read.parsers import (
    JsonParser,
    Parser,
    Rows,
    create_known_parser,
    skip_malformed_lines,
)
from stoutflow.read.syslog import DATED_TIMESTAMP, YEARLESS_TIMESTAMP, split_syslog_headers
from stoutflow.read.text import Block, get_nonblank_lines

_IS_JSON = TEXT.str.starts_with("{")
ANY_LINE_PATTERN = "|".join(f"(?:{format.mark})" for format in LINE_FORMATS)
_HEAD_LINES = 200
_MIN_BULK_LINE_BYTES = 100  # on average; in bulk, each line allocates a full row


class MixedParser:
    """Dispatches lines to the headerless formats, and to at most one log with field names."""

    def __init__(
        self,
        head: pl.DataFrame,
        unwrappers: Sequence[Unwrapper],
        context: ReadContext,
        formats: Sequence[LineFormat] = LINE_FORMATS,
    ) -> None:
        """`head` has the first lines, already unwrapped."""
        self._context, self._unwrappers = context, unwrappers
        self._inner: Parser | None = None
        self._search: EventSearch | None = None
        self._retained_lines: dict[LineFormat, pl.DataFrame] = {}
        head = split_syslog_headers(head)
        inner = self._detect_inner_parser(head)
        self._formats, yearless_headers = list[LineFormat](), [head["header"].clear()]
        unmatched = head.filter(~_IS_JSON) if isinstance(self._inner, JsonParser) else head
        for format, lines in _group_by_format(unmatched, formats)[0]:
            if format.pattern_after_header and format.context and format.context(lines).height:
                format = replace(format, mark=format.pattern_after_header)
            self._formats.append(format)
            if format.seed_from_head:
                self._prepend_context(format, lines)
            yearless_headers += [lines["header"]] * format.stamped
        headers = pl.concat(yearless_headers)
        # The syslog headers in `head` whose timestamps have no year.
        self.yearless_headers = headers.filter(
            headers.str.contains(YEARLESS_TIMESTAMP) & ~headers.str.contains(DATED_TIMESTAMP)
        )
        names = [format.format.name for format in self._formats]
        self.name = " and ".join([inner.name, *names] if inner else names)
        # Whether a block can be parsed without the lines before it.
        self.is_divisible = not (
            self._retained_lines or len(self.yearless_headers) or self._is_delimited
        )

    @property
    def _is_delimited(self) -> bool:
        return self._inner is not None and not isinstance(self._inner, JsonParser)

    def _detect_inner_parser(self, lines: pl.DataFrame) -> Parser | None:
        """Detect a log that also occurs without a wrapper, such as EVE."""
        objects = lines.filter(_IS_JSON)
        others = lines.head(_HEAD_LINES).filter(~TEXT.str.contains(ANY_LINE_PATTERN))
        subset = objects.head(_HEAD_LINES) if objects.height else others
        text = subset["text"].str.join("\n").item() + "\n"
        self._inner = create_known_parser(
            text, self._context, TABLE_FORMATS, line_numbers=subset["line"]
        )
        if not self._inner and any(map(is_zeek, sample_keys(text))):
            self._inner = JsonParser(ZEEK, self._context)
        if self._inner:
            self._search = EventSearch(self._inner.name, text, self._context)
        return self._inner

    def parse(self, block: Block) -> Iterator[Rows]:
        is_plain = not (self._unwrappers or self._inner or block.unfinished)
        for format in self._formats:
            use_bulk = is_plain and len(block.data) > _MIN_BULK_LINE_BYTES * block.height
            if format.bulk and use_bulk and (rows := format.bulk(block)).height:
                yield format.format, RawColumns(rows, self._context.fork())
                if rows.height == block.height:
                    return
                block = block.filter_lines(
                    ~block.get_line_numbers().is_in(rows[LINE].implode()).to_numpy()
                )
        lines = self._extract_messages(block, self._context)
        if not self._inner and not self._has_json_format and lines.select(_IS_JSON.any()).item():
            self._detect_inner_parser(lines)
        if isinstance(self._inner, JsonParser):
            yield from self._parse_inner(lines.filter(_IS_JSON), block)
            lines = lines.filter(~_IS_JSON)
        groups, unmatched = _group_by_format(lines, self._formats, LINE_FORMATS)
        for format, subset in groups:
            rows = format.split(self._prepend_context(format, subset), self._context)
            rows = rows.filter(pl.col(LINE) > 0) if format.context and rows.height else rows
            if rows.height:
                yield format.format, RawColumns(rows, self._context.fork())
        if self._is_delimited:
            yield from self._parse_inner(unmatched, block)
        elif block.unfinished:
            skip_malformed_lines(self._context, unmatched["line"], "", unfinished=True)
        else:
            self._skip_unmatched(unmatched)

    def recall(self, earlier: Block) -> None:
        """Load the preceding lines, which the next block may refer to."""
        if any(format.context for format in self._formats):
            messages = self._extract_messages(earlier, self._context.fork())
            for format, lines in _group_by_format(messages, self._formats)[0]:
                self._prepend_context(format, lines)

    def _extract_messages(self, block: Block, context: ReadContext) -> pl.DataFrame:
        lines = get_nonblank_lines(block)
        if b"\0" in block.data:  # Windows Firewall preallocates the end of its log
            lines = lines.with_columns(TEXT.str.strip_chars("\0")).filter(TEXT != "")
        for unwrapper in self._unwrappers:
            lines = unwrapper(lines, context)
        return split_syslog_headers(lines)

    @property
    def _has_json_format(self) -> bool:
        return any(format.mark.startswith(r"^\{") for format in self._formats)

    def _parse_inner(self, lines: pl.DataFrame, original: Block) -> Iterator[Rows]:
        if self._inner and lines.height:
            block = Block.of(lines, unfinished=original.unfinished)
            if self._search and self._context.names:
                self._search.search(block)
            yield from self._inner.parse(block)

    def _prepend_context(self, format: LineFormat, lines: pl.DataFrame) -> pl.DataFrame:
        """Return `lines` after the format's retained lines, which have line number 0."""
        if format.context:
            lines = pl.concat([self._retained_lines.get(format, lines.clear()), lines])
            self._retained_lines[format] = format.context(lines).with_columns(pl.col("line") * 0)
        return lines

    def _skip_unmatched(self, lines: pl.DataFrame) -> None:
        lines = lines.filter(~TEXT.str.starts_with("#"))
        is_message = pl.col("header").is_not_null() | TEXT.str.contains(r"^(\{.*\}|<.*</Event>)$")
        lines = filter_lines(
            lines, is_message, self._context, "not a line of this log", damaged=True
        )
        self._context.skip(OTHER_MESSAGE_REASON, lines["line"], damaged=False)


def _group_by_format(
    lines: pl.DataFrame, expected: Sequence[LineFormat], others: Sequence[LineFormat] = ()
) -> tuple[list[tuple[LineFormat, pl.DataFrame]], pl.DataFrame]:
    """Return each format's lines, and the unmatched lines."""
    groups = []
    for format in expected:
        if (is_match := lines["text"].str.contains(format.mark)).any():
            groups.append((format, lines.filter(is_match)))
            lines = lines.filter(~is_match)
        if lines.is_empty():
            return groups, lines
    if others and lines["text"].str.contains(ANY_LINE_PATTERN).any():
        other_groups, lines = _group_by_format(lines, others)
        groups += other_groups
    return groups, lines
