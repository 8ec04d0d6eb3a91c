"""Format detection: selects a parser from the head of a text."""

from collections.abc import Collection, Iterator
from functools import cache, partial

import polars as pl

from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import find_header, split_rows
from stoutflow.read.envelopes import Unwrapper, find_object_unwrappers, find_text_unwrappers
from stoutflow.read.format import EmptyLogError, OtherLogError, TextFormat, UnknownFormatError
from stoutflow.read.formats.line_format import create_json_line_format
from stoutflow.read.formats.registry import TABLE_FORMATS
from stoutflow.read.formats.zeek_events import is_zeek_log
from stoutflow.read.jsontext import sample_keys, sample_paths, split_paths
from stoutflow.read.mapping import create_mapped_format, describe_missing_columns, find_columns
from stoutflow.read.mixed import ANY_LINE_PATTERN, MixedParser
from stoutflow.read.parsers import DelimitedParser, Parser, create_known_parser
from stoutflow.read.syslog import SYSLOG_HEADER, infer_latest_time
from stoutflow.read.text import HEAD_BYTES, Block, get_nonblank_lines
lazy from stoutflow.read.tables.detect import detect_text_structure
lazy from stoutflow.read.tables.flows import TableParser
lazy from stoutflow.read.tables.generic import GENERIC_LAYOUT

MAX_ENVELOPES = 3
_SAMPLED_BYTES = 1024

_Unwrapped = tuple[tuple[Unwrapper, ...], pl.DataFrame]


def create_parser(head: str, context: ReadContext) -> Parser:
    """Raises UnknownFormatError for an unknown text, and OtherLogError for Zeek's other logs."""
    if not head.strip():
        raise EmptyLogError(f"{context.name}: the file is empty")
    if context.columns and (parser := _create_mapped_parser(head, context, only_given=True)):
        return parser
    if not _is_line_log(head):
        if parser := create_known_parser(head, context, TABLE_FORMATS):
            return parser
        keys = sample_keys(head)
        if head.startswith("#separator") or any(map(is_zeek_log, keys)):
            raise OtherLogError(
                f"{context.name}: a Zeek log, but not a conn log with its #fields line"
            )
    for unwrappers, lines in _iter_unwrapped(_split_head(head)):
        if (mixed := MixedParser(lines, unwrappers, context)).name:
            if len(mixed.yearless_headers):
                context.max_time = infer_latest_time(
                    mixed.yearless_headers, context.modified_time, context.reference_time
                )
            return mixed
    if (
        structure := detect_text_structure(head, context.name)
    ) and structure.layout is not GENERIC_LAYOUT:
        return TableParser(structure, context)
    if parser := _create_mapped_parser(head, context):
        return parser
    if structure:
        raise UnknownFormatError(
            f"{context.name}: not a known flow log, and"
            f" {describe_missing_columns(structure.originals, context)}."
            " A table of your own features is for `train --label COLUMN` and `compare`"
        )
    raise UnknownFormatError(f"{context.name}: {_describe_unknown_text(head)}")


def _is_line_log(head: str) -> bool:
    """Such a log needs no header search, which takes 0.1 s per file."""
    if head.startswith("#separator"):
        return False
    first_lines = pl.Series(head[:_SAMPLED_BYTES].split("\n", 3)[:3])
    has_marker = head[:1] != "{" and first_lines[:1].str.contains(ANY_LINE_PATTERN).any()
    return has_marker or first_lines.str.contains(SYSLOG_HEADER).any()


def _split_head(head: str) -> pl.DataFrame:
    is_truncated = len(head) > HEAD_BYTES // 4 and "\n" in head
    complete = head[: head.rfind("\n") + 1] if is_truncated else head + "\n"
    return get_nonblank_lines(Block(complete.encode(errors="replace")))


def _iter_unwrapped(
    lines: pl.DataFrame, unwrappers: tuple[Unwrapper, ...] = ()
) -> Iterator[_Unwrapped]:
    """Yield each way to unwrap `lines`. An envelope's own fields precede its embedded text."""
    can_unwrap = len(unwrappers) < MAX_ENVELOPES and lines.height

    def unwrap(unwrapper: Unwrapper) -> Iterator[_Unwrapped]:
        # Unchanged lines are no evidence for the unwrapper.
        unwrapped = unwrapper(lines, ReadContext("", Ledger())).join(lines, on="text", how="anti")
        return _iter_unwrapped(
            unwrapped.sort("line", maintain_order=True), (*unwrappers, unwrapper)
        )

    for unwrapper in find_object_unwrappers(lines) if can_unwrap else ():
        yield from unwrap(unwrapper)
    yield unwrappers, lines
    for unwrapper in find_text_unwrappers(lines) if can_unwrap else ():
        yield from unwrap(unwrapper)


def _create_mapped_parser(
    head: str, context: ReadContext, *, only_given: bool = False
) -> Parser | None:
    """Create a parser for any delimited or JSON table with a time and two addresses."""
    scratch_context = context.fork()
    for unwrappers, lines in _iter_unwrapped(_split_head(head)) if "{" in head else ():
        paths = sample_paths(lines["text"])
        if mapping := find_columns(paths, context.columns, only_given=only_given):
            sample = RawColumns(split_paths(lines, mapping.values())[0], scratch_context)
            format = create_json_line_format(create_mapped_format(mapping, sample), "")
            return MixedParser(lines, unwrappers, context, [format])
    find = partial(find_columns, given=context.columns, only_given=only_given)
    if not (header := find_header(head, context.name, lambda header: bool(find(header.names)))):
        return None
    body = Block.of(_split_head(head).filter(pl.col("line") > header[0]))
    rows = (
        split_rows(body, header[1], [*find(header[1].names).values()])[0]
        if body.data
        else pl.DataFrame()
    )

    @cache
    def find_format(names: Collection[str]) -> TextFormat | None:
        mapping = find(names)
        return create_mapped_format(mapping, RawColumns(rows, scratch_context)) if mapping else None

    return DelimitedParser(*header, head, context, find_format)


def _describe_unknown_text(head: str) -> str:
    if head.startswith("PK\x03\x04"):
        return "a zip archive or a workbook: unpack it, or use the exporter's original"
    if head.startswith("ElfFile\0"):
        return "a Windows event log: export it with `wevtutil qe FILE /lf:true /f:xml`"
    if "\0" in head:
        return "binary data of an unknown kind, not a flow log"
    return (
        "not a known flow log, or its header is missing (docs/formats.md lists the formats); "
        f"it starts {head.strip()[:40]!r}"
    )
