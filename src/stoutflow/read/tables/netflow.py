"""The NF-* datasets of Sarhan, Layeghy and Portmann (nProbe fields). Only v3 has timestamps."""

import re

import polars as pl

from stoutflow.flows.schema import SYN
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.tables.labels import classify_labels
from stoutflow.read.tables.table import Layout, SizeColumns, normalize_table_column
from stoutflow.read.timestamps import read_milliseconds
from stoutflow.read.transport import has_flag, mask_tcp_flags, read_port, read_protocol

_START, _END = "flow_start_milliseconds", "flow_end_milliseconds"
_COUNTERS = ("in_pkts", "out_pkts", "in_bytes", "out_bytes")
_ENDPOINTS = ("ipv4_src_addr", "l4_src_port", "ipv4_dst_addr", "l4_dst_port")
_FLOW_COLUMNS = (_START, _END, *_ENDPOINTS, "protocol", *_COUNTERS)
_LEAKS = r"id|index|unnamed.*|dataset|dns_query_id|ipv[46]_\w+_addr|l4_\w+_port|flow_(start|end)_.*"


def _convert_rows(columns: RawColumns) -> Columns:
    start = read_milliseconds(columns, _START)
    proto = read_protocol(columns, columns.get_raw("protocol"))
    counts = columns.read_sizes(_COUNTERS)
    fields: Columns = {"start": start, "proto": proto, **counts}
    icmp = columns.read_count("icmp_type", required=False, max_value=65535)  # 256 * type + code
    for end, side, icmp_field in (("src", "client", icmp // 256), ("dst", "server", icmp % 256)):
        flags = columns.read_count(f"{side}_tcp_flags", required=False) % 256
        port = read_port(columns, proto, f"l4_{end}_port")
        fields[f"{end}_ip"] = columns.read_address(f"ipv4_{end}_addr")
        fields[f"{end}_port"] = select_where(proto == "icmp", icmp_field, port)
        fields[f"{end}_flags"] = flags = mask_tcp_flags(proto, flags, counts[f"{end}_packets"])
        fields.setdefault("opened", has_flag(flags, SYN))
    duration = columns.compute_duration(start, read_milliseconds(columns, _END))
    return fields | {"duration": duration, "byte_layer": pl.lit("ip")}


NF = Layout(
    name="NF",
    matches_header=lambda names: {*_COUNTERS, "l7_proto"} <= set(names),
    labels=("label", "attack"),
    category="attack",
    classify=classify_labels,
    leaks=re.compile(_LEAKS).fullmatch,
    rename=normalize_table_column,
    host="ipv4_src_addr",
    start=lambda cells: read_milliseconds(cells, _START) if cells.has(_START) else None,
    sizes=SizeColumns("flow_duration_milliseconds", *_COUNTERS[2:], *_COUNTERS[:2], unit=1e-3),
    flows=TextFormat("NF", _convert_rows, columns=_FLOW_COLUMNS),
    optional_columns=("icmp_type", "client_tcp_flags", "server_tcp_flags"),
)
