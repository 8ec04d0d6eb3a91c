"""NFStream CSV. TCP flags are available only with its `statistical_analysis` option."""

import polars as pl

from stoutflow.flows.schema import ACK, FIN, PSH, RST, SYN
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.timestamps import read_milliseconds
from stoutflow.read.transport import has_flag, mask_tcp_flags, read_port, read_protocol

_FLAGS = {"fin": FIN, "syn": SYN, "rst": RST, "psh": PSH, "ack": ACK}
_DIRECTIONS = ("src2dst", "dst2src")
_COUNTERS = ("src2dst_packets", "dst2src_packets", "src2dst_bytes", "dst2src_bytes")
_START, _END = "bidirectional_first_seen_ms", "bidirectional_last_seen_ms"
_REQUIRED_COLUMNS = (
    _START,
    _END,
    "src_ip",
    "src_port",
    "dst_ip",
    "dst_port",
    "protocol",
    *_COUNTERS,
)


def _convert_rows(columns: RawColumns) -> Columns:
    start = read_milliseconds(columns, _START)
    proto = read_protocol(columns, columns.get_raw("protocol"))
    counts = columns.read_sizes(_COUNTERS)
    src_flags = mask_tcp_flags(proto, _read_flags(columns, "src2dst"), counts["src_packets"])
    # A SYN-ACK also counts as a SYN, but only the initiator sends a packet without ACK.
    unacknowledged = (
        columns.read_count("src2dst_ack_packets", required=False) < counts["src_packets"]
    )
    not_icmp = proto != "icmp"  # NFStream exports no ICMP type or code
    return {
        "start": start,
        "duration": columns.compute_duration(start, read_milliseconds(columns, _END)),
        "src_ip": columns.read_address("src_ip"),
        "dst_ip": columns.read_address("dst_ip"),
        "src_port": select_where(not_icmp, read_port(columns, proto, "src_port")),
        "dst_port": select_where(not_icmp, read_port(columns, proto, "dst_port")),
        "proto": proto,
        **counts,
        "byte_layer": pl.lit("frame"),
        "service": columns.get_text("application_name").replace("Unknown", None),
        "origin_id": columns.get_text("id"),
        "src_flags": src_flags,
        "dst_flags": mask_tcp_flags(proto, _read_flags(columns, "dst2src"), counts["dst_packets"]),
        "opened": has_flag(src_flags, SYN) & unacknowledged.fill_null(False),
    }


def _read_flags(columns: RawColumns, direction: str) -> pl.Series:
    first, *others = (
        (columns.read_count(f"{direction}_{name}_packets", required=False) > 0).cast(pl.UInt8) * bit
        for name, bit in _FLAGS.items()
    )
    return sum(others, first)


NFSTREAM = TextFormat(
    name="NFStream",
    matches=lambda names: _START in names,
    columns=(
        *(*_REQUIRED_COLUMNS, "id", "application_name"),
        *(f"{direction}_{name}_packets" for direction in _DIRECTIONS for name in _FLAGS),
    ),
    convert=_convert_rows,
    required_columns={(name,): "give the CSV as NFStream wrote it" for name in _REQUIRED_COLUMNS},
)
