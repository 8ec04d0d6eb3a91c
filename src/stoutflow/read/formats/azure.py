"""Azure NSG flow logs (versions 1 and 2) and virtual network flow logs."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import SYN
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat, compute_observer_id
from stoutflow.read.formats.line_format import TEXT, LineFormat, filter_lines, split_by_index
from stoutflow.read.sessions import read_counters, read_endpoints, record_missing_sizes
from stoutflow.read.timestamps import read_times

# NSG tuples have `first` = decision and `second` = state. VNet tuples have `first` = state (D:
# denied).
_FIELDS = (
    *("time", "src", "dst", "sport", "dport", "proto", "way", "first", "second"),
    *("src_packets", "src_bytes", "dst_packets", "dst_bytes"),
)
_TUPLE_PATTERN = r'"[^",]*(?:,[^",]*){5,}"'
_TUPLE_LIST_PATTERN = r'"flowTuples"\s*:\s*\[[^\]]*|"flow\.[0-9]+"\s*:\s*"[^"]*"'


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    lines = filter_lines(lines, TEXT.str.ends_with("}"), context, "bad JSON", damaged=True)
    lists = TEXT.str.extract_all(_TUPLE_LIST_PATTERN).list.join(" ")
    tuples = lines.select(
        "line",
        text=lists.str.replace_all(r'"\s*,\s*"', '""').str.extract_all(_TUPLE_PATTERN),
        # One packet may traverse the security groups of both a subnet and an interface.
        group=TEXT.str.extract(r'"(?:resourceId|flowLogGUID)"\s*:\s*"([^"]*)"'),
        mac=TEXT.str.extract(r'"mac(?:Address)?"\s*:\s*"([^"]*)"'),
    )
    tuples = filter_lines(tuples, TEXT.list.len() > 0, context, "interval with no data").explode(
        "text"
    )
    indexes = {name: index for index, name in enumerate(_FIELDS)}
    rows = split_by_index(tuples, ",", indexes, TEXT.str.strip_chars('"'))
    proto = pl.col("proto").replace({"T": "tcp", "U": "udp"})
    return rows.with_columns(proto, tuples["group"], tuples["mac"])


def _convert_rows(columns: RawColumns) -> Columns:
    first = columns.get_raw("first")
    columns.reject(~first.is_in(["A", "B", "C", "D", "E"]).fill_null(False), "bad state", first)
    state = select_where(first == "A", columns.get_raw("second"), first)
    if state.filter(columns.usable).has_nulls():
        record_missing_sizes(columns, "Version 1 of Azure's flow logs")
    endpoints, continues = read_endpoints(columns), state.is_in(["C", "E"]).fill_null(False)
    return {
        **endpoints,
        **read_counters(columns, continues),  # deltas since the flow's previous record
        "start": read_times(columns, "time"),
        "duration": pl.lit(0.0),
        "byte_layer": pl.lit("frame"),
        "state": state,
        "src_flags": select_where((endpoints["proto"] == "tcp") & ~continues, SYN),
        "opened": ~continues,
        "continues": continues,
        "denied": first == "D",
        "observer": compute_observer_id(columns, "Azure", ["group", "mac", "way"]),
    }


AZURE_LINES = LineFormat(
    TextFormat("Azure", convert=_convert_rows),
    r'^\{.*("flowTuples"|"operationName"\s*:\s*"(FlowLog|NetworkSecurityGroup)FlowEvents?")',
    _split_lines,
)
