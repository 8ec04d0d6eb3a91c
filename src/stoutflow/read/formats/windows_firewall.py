"""Windows Firewall's pfirewall.log: one line per allowed connection or dropped packet."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import SYN
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import LineFormat, filter_lines, split_by_index
from stoutflow.read.sessions import (
    read_endpoints,
    read_packet_flags,
    record_coverage_gap,
    record_missing_sizes,
)
from stoutflow.read.timestamps import read_times

_FIELD_INDEXES = {
    **{"date": 0, "time": 1, "action": 2, "proto": 3, "src": 4, "dst": 5, "sport": 6, "dport": 7},
    **{"size": 8, "flags": 9, "icmp_type": 13, "icmp_code": 14, "info": 15},
}


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    rows = split_by_index(lines, " ", _FIELD_INDEXES)
    rows = rows.with_columns(time=pl.col("date") + " " + pl.col("time"))
    return filter_lines(
        rows, pl.col("info").is_not_null(), context, "wrong number of fields", damaged=True
    )


def _convert_rows(columns: RawColumns) -> Columns:
    action = columns.get_raw("action")
    if (lost := action == "INFO-EVENTS-LOST").any():
        description = "Windows Firewall says that it left events out of its log."
        record_coverage_gap(columns, "records lost", description)
    columns.reject(lost | (action == "CLOSE"), "not the start of a connection", damaged=False)
    endpoints, denied = read_endpoints(columns), action == "DROP"
    flags = read_packet_flags(columns, columns.get_raw("flags"), denied)
    if not denied.all():
        record_missing_sizes(columns, "Windows Firewall")
    return {
        **endpoints,
        "start": read_times(columns, "time"),
        "src_bytes": select_where(denied, columns.read_count("size", required=False)),
        "byte_layer": pl.lit("ip"),
        "state": action,
        "src_flags": select_where(endpoints["proto"] == "tcp", flags.fill_null(SYN)),
        "denied": denied,
    }


WINDOWS_LINES = LineFormat(
    TextFormat("Windows Firewall", convert=_convert_rows),
    r"^[0-9-]{10} [0-9:]{8} (ALLOW|DROP|OPEN|OPEN-INBOUND|CLOSE|INFO-EVENTS-LOST) ",
    _split_lines,
)
