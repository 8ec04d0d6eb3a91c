"""PAN-OS traffic logs in the default field order. Counters are cumulative."""

import re

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import TIME
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.delimited import LINE
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines
from stoutflow.read.sessions import build_session_fields, read_counters, read_endpoints
from stoutflow.read.text import Block, scan_delimited
from stoutflow.read.timestamps import parse_times, read_times

_FIELD_INDEXES = {
    **{"serial": 2, "subtype": 4, "logged": 6, "src": 7, "dst": 8, "nat_dst": 10, "app": 14},
    **{"vsys": 15, "id": 22, "sport": 24, "dport": 25, "nat_dport": 27, "proto": 29, "action": 30},
    **{"src_bytes": 32, "dst_bytes": 33, "start": 35, "duration": 36},
    **{"src_packets": 44, "dst_packets": 45, "end": 46, "type": 3},
    "exact": 102,  # since PAN-OS 10; the only timestamp with a UTC offset
}
_ZONED_TIME = "T[0-9:.]{12}[+-][0-9:]{5}"
_IS_TRAFFIC, _IS_COMPLETE = pl.col("type") == "TRAFFIC", pl.col("dst_packets").is_not_null()
_UNKNOWN_APPS = ["incomplete", "insufficient-data", "not-applicable", "unknown-tcp", "unknown-udp"]
_END_REASONS = ("tcp-fin", "tcp-rst-from-client", "tcp-rst-from-server")
_OFFSET_STEP_SECONDS, _MAX_OFFSET_SECONDS = 900, 14 * 3600  # of UTC offsets


def _parse_fields(block: Block, quote: str | None) -> pl.DataFrame:
    """Parse `block` as CSV. A syslog header becomes part of the unused first field."""
    names = {index: name for name, index in _FIELD_INDEXES.items()}
    table = scan_delimited(
        block.data,
        quote_char=quote,
        schema={names.get(index, f"#{index}"): pl.String for index in range(max(names) + 1)},
        missing_columns="insert",
        extra_columns="ignore",
    )
    rows = (
        table.select(*_FIELD_INDEXES)
        .collect()
        .rechunk()
        .hstack([block.get_line_numbers().alias(LINE)])
    )
    missing_exact = rows.filter(_IS_TRAFFIC)["exact"].has_nulls()
    if missing_exact and re.search(_ZONED_TIME.encode(), block.data):  # moved by a custom format
        return rows.with_columns(
            exact=block.get_texts().str.extract(f"20[0-9-]{{8}}{_ZONED_TIME}", 0)
        )
    return rows


def _split_block(block: Block) -> pl.DataFrame:
    try:
        return _parse_fields(block, '"').filter(_IS_TRAFFIC, _IS_COMPLETE)
    except pl.exceptions.PolarsError:  # for example, an unclosed quote merged two lines
        return pl.DataFrame()


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    lines = filter_lines(lines, TEXT.str.contains('^[^,]*,[^,]*,[^,]*,"?TRAFFIC'), context)
    if lines.is_empty():
        return lines
    # Only unused name fields contain quoted commas, such as "Korea, Republic Of".
    unquoted = TEXT.str.replace_all(r'"[^",]+(?:,[^",]+)+"', "").str.replace_all('"', "")
    rows = _parse_fields(Block.of(lines.with_columns(unquoted)), None)
    return filter_lines(rows, _IS_COMPLETE, context, "wrong number of fields", damaged=True)


def _read_start_times(columns: RawColumns) -> pl.Series:
    """Read the local start times, with the UTC offset inferred from the `exact` timestamp."""
    if not columns.get_raw("exact").count():
        return read_times(columns, "start")
    start, logged = (
        columns.get_raw(name)
        .str.to_datetime("%Y/%m/%d %H:%M:%S", strict=False, cache=False)
        .cast(TIME)
        for name in ("start", "logged")
    )
    exact = parse_times(columns, columns.get_raw("exact"))
    steps = ((logged - exact).dt.total_seconds() / _OFFSET_STEP_SECONDS).round()
    offset = steps * _OFFSET_STEP_SECONDS
    offset_micros = select_where(offset.abs() <= _MAX_OFFSET_SECONDS, offset) * 1e6
    zoned = start - offset_micros.cast(pl.Duration("us"))
    return zoned.fill_null(read_times(columns, "start")) if zoned.has_nulls() else zoned


def _convert_rows(columns: RawColumns) -> Columns:
    endpoints, counts = read_endpoints(columns), read_counters(columns)
    answered, action, end = (
        counts["dst_packets"] > 0,
        columns.get_raw("action"),
        columns.get_raw("end"),
    )
    # An application is identified, and blocked, only after the server has replied.
    denied = (action != "allow") & ~answered.fill_null(False)
    ends, app = (end == reason for reason in _END_REASONS), columns.get_text("app")
    return {
        **endpoints,
        **counts,
        **build_session_fields(columns.get_raw("id"), endpoints["proto"], answered, denied, *ends),
        "start": _read_start_times(columns),
        "duration": columns.read_seconds("duration"),
        "byte_layer": pl.lit("frame"),
        "state": select_where(action == "allow", columns.get_text("end"), action),
        "service": select_where(~app.is_in(_UNKNOWN_APPS), app),
        "interim": columns.get_raw("subtype") == "start",
    }


PALO_ALTO_LINES = LineFormat(
    TextFormat("Palo Alto", convert=_convert_rows, observers=("serial", "vsys")),
    r'^[^,{]*,"?[0-9]{4}/[0-9]{2}/[0-9]{2} [0-9:]{8}"?,[^,]*,"?[A-Z-]{4,}"?,',
    _split_lines,
    bulk=_split_block,
)
