"""CICFlowMeter tables: CIC-IDS2017, CSE-CIC-IDS2018 and related datasets."""

import re
from datetime import date

import polars as pl

from stoutflow.flows.schema import MAX_DURATION
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.tables.labels import classify_labels
from stoutflow.read.tables.table import Layout, SizeColumns, normalize_table_column
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import read_port, read_protocol

_COUNTERS = (
    *("total_fwd_packets", "total_backward_packets"),
    *("total_length_of_fwd_packets", "total_length_of_bwd_packets"),
)
_ENDPOINTS = ("src_ip", "src_port", "dst_ip", "dst_port")
_FLOW_COLUMNS = ("timestamp", "flow_duration", *_ENDPOINTS, "protocol", *_COUNTERS)
# Column names differ between releases. The required columns get one canonical name.
_CANONICAL_NAMES = {
    r"^source_": "src_",
    r"^destination_": "dst_",
    r"^(tot_fwd_pkts|total_fwd_packet)$": _COUNTERS[0],
    r"^(tot_bwd_pkts|total_bwd_packets)$": _COUNTERS[1],
    r"^(totlen_fwd_pkts|total_length_of_fwd_packet|fwd_packets_length_total)$": _COUNTERS[2],
    r"^(totlen_bwd_pkts|total_length_of_bwd_packet|bwd_packets_length_total)$": _COUNTERS[3],
}
_LEAKS = (
    r"(flow_)?id|index|unnamed.*|(src|dst)_(ip|port)|external_ip|timestamp"
    r"|attempted_category|simillarhttp|inbound"
)
_DAY_FIRST = r"^(\d\d?)/(\d\d?)/(\d{4}) (\d\d?):(\d\d)(:\d\d(?:\.\d+)?)? ?([AP]M)?$"
# Files from these dates use a 12-hour clock without AM or PM, and start after 08:00.
_TWELVE_HOUR_DATES = ((date(2017, 7, 3), date(2017, 7, 7)), (date(2018, 2, 14), date(2018, 3, 2)))
_FIRST_HOUR = 8
_TCP_HEADER_BYTES, _OTHER_HEADER_BYTES = 40, 28  # minimum IP and transport headers


def _normalize_name(name: str) -> str:
    name = normalize_table_column(name)
    for pattern, replacement in _CANONICAL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _read_start_times(columns: RawColumns) -> pl.Series:
    texts = columns.get_text("timestamp")
    parts = texts.str.extract_groups(_DAY_FIRST).struct.unnest()
    day, month, year, hour, minute, second, meridiem = parts
    days = (year + "-" + month + "-" + day).str.to_date("%Y-%m-%d", strict=False)
    hours = hour.cast(pl.Int32)
    twelve_hour = days.is_between(*_TWELVE_HOUR_DATES[0]) | days.is_between(*_TWELVE_HOUR_DATES[1])
    afternoon = meridiem.is_null() & twelve_hour & (hours < _FIRST_HOUR)
    hours = select_where(afternoon | (meridiem == "PM"), hours % 12 + 12, hours)
    hours = select_where(meridiem == "AM", hours % 12, hours)
    if (minute.is_not_null() & second.is_null()).any():
        columns.context.warn("times are whole minutes, so faster rhythms cannot be seen")
    time_of_day = hours.cast(pl.String).str.zfill(2) + ":" + minute + second.fill_null(":00")
    year_first = (days.cast(pl.String) + " " + time_of_day).fill_null(texts)
    columns.rows = columns.rows.with_columns(timestamp=year_first)
    return read_times(columns, "timestamp")


def _convert_rows(columns: RawColumns) -> Columns:
    start = _read_start_times(columns)
    proto = read_protocol(columns, columns.get_raw("protocol"))
    counts = columns.read_sizes(_COUNTERS)
    micros, texts = columns.parse_decimals(columns.get_raw("flow_duration"))
    valid = micros.is_between(0, MAX_DURATION * 1e6).fill_null(False)
    columns.reject(~valid, "bad duration", texts)
    fields: Columns = {"start": start, "duration": micros / 1e6, "proto": proto, **counts}
    headers = select_where(proto == "tcp", _TCP_HEADER_BYTES, _OTHER_HEADER_BYTES)
    for end in ("src", "dst"):
        fields[f"{end}_ip"] = columns.read_address(f"{end}_ip")
        port = read_port(columns, proto, f"{end}_port")
        fields[f"{end}_port"] = select_where(proto != "icmp", port)
        fields[f"{end}_bytes"] = counts[f"{end}_bytes"] + headers * counts[f"{end}_packets"]
    return fields | {"byte_layer": pl.lit("ip"), "origin_id": columns.get_text("flow_id")}


CIC_IDS = Layout(
    name="CIC-IDS",
    matches_header=lambda names: {"flow_duration", "flow_iat_mean", "fwd_iat_mean"} <= set(names),
    labels=("label",),
    classify=classify_labels,
    leaks=re.compile(_LEAKS).fullmatch,
    rename=_normalize_name,
    host="src_ip",
    start=lambda cells: _read_start_times(cells) if cells.has("timestamp") else None,
    sizes=SizeColumns("flow_duration", *_COUNTERS[2:], *_COUNTERS[:2], unit=1e-6),
    flows=TextFormat("CIC-IDS", _convert_rows, columns=_FLOW_COLUMNS),
    optional_columns=("flow_id",),
)
