"""pfSense and OPNsense filterlog: one line per blocked packet or first packet of a connection."""

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.formats.line_format import LineFormat, filter_lines, split_message
from stoutflow.read.sessions import read_endpoints, read_packet_flags, record_missing_sizes
from stoutflow.read.syslog import read_log_times

_FIELD_INDEXES = {"interface": 4, "action": 6, "way": 7, "version": 8, "id": 12}
_PACKET_FIELDS = ("proto", "length", "src", "dst", "sport", "dport", "flags", "sequence")
_INDEXES_BY_VERSION = {4: (15, 17, 18, 19, 20, 21, 23, 24), 6: (13, 14, 15, 16, 17, 18, 20, 21)}
_ICMP_TYPES = {"request": "8", "reply": "0", "timexceed": "11", "redirect": "5", "tstamp": "13"}
_ICMP_TYPES |= dict.fromkeys(("unreach", "unreachport", "unreachproto", "needfrag"), "3")
_IS_EGRESS = (pl.col("way") == "out") & (pl.col("action") == "pass")
_LOOKBACK_LINES = 50
_IPV6_HEADER_BYTES = 40  # not included in the logged length


def _split_lines(lines: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    indexes = dict(_FIELD_INDEXES)
    for version, field_indexes in _INDEXES_BY_VERSION.items():
        indexes |= zip((f"{name}{version}" for name in _PACKET_FIELDS), field_indexes, strict=True)
    when_ipv6 = pl.when(pl.col("version") == "6")
    fields = {name: when_ipv6.then(f"{name}6").otherwise(f"{name}4") for name in _PACKET_FIELDS}
    rows = split_message(lines, ",", indexes).with_columns(**fields)
    icmp_type = pl.col("sport").replace_strict(_ICMP_TYPES, default=None)
    icmp = pl.col("proto").is_in(["1", "58"])
    ports = pl.when(~icmp).then(pl.col("sport", "dport")).name.keep()
    rows = rows.with_columns(ports, icmp_type=icmp_type)
    if not rows.select(_IS_EGRESS.any()).item():
        return rows
    # NAT rewrites the source without logging it, but preserves the sequence number and IP id.
    packet_id = pl.when(pl.col("proto") == "6").then("sequence").otherwise("id")
    packet = pl.struct("dst", "dport", "proto", "length", packet_id).hash()
    ingress_index = pl.when(pl.col("way") == "in").then("index").forward_fill().over(packet)
    duplicate = (_IS_EGRESS & (pl.col("index") - ingress_index <= _LOOKBACK_LINES)).fill_null(False)
    return filter_lines(rows.with_row_index(), ~duplicate, context, "the same packet, leaving")


def _convert_rows(columns: RawColumns) -> Columns:
    action = columns.get_raw("action")
    denied = action.is_in(["block", "reject"])
    columns.reject(~denied & (action != "pass"), "neither passed nor blocked", damaged=False)
    endpoints, start = read_endpoints(columns), read_log_times(columns)
    letters = select_where(endpoints["proto"] == "tcp", columns.get_raw("flags"))
    flags = read_packet_flags(columns, letters, denied)
    ipv6 = columns.get_raw("version") == "6"
    length = columns.read_count("length") + _IPV6_HEADER_BYTES * ipv6.cast(pl.Int64)
    if not denied.all():
        record_missing_sizes(columns, "The filter log of pfSense or OPNsense")
    return {
        **endpoints,
        "start": start,
        "src_bytes": select_where(denied, length),
        "byte_layer": pl.lit("ip"),
        "state": action,
        "src_flags": flags,
        "denied": denied,
    }


PF_LINES = LineFormat(
    TextFormat("pf filterlog", convert=_convert_rows, observers=("interface", "way")),
    r"^[0-9]*,[0-9]*,[^,]*,[^,]*,[^,]+,[a-z(][^,]*,[a-z-]+,(in|out),",
    _split_lines,
    context=lambda lines: lines.tail(_LOOKBACK_LINES),
    stamped=True,
)
