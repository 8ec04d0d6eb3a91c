"""Zeek's conn log, as TSV or JSON, with IoT-23's labels if it has them."""

import re
from collections.abc import Collection
from functools import lru_cache, partial
from pathlib import Path

import polars as pl

from stoutflow.flows.encoding import TEXT
from stoutflow.flows.events import SENSOR_FIELD
from stoutflow.flows.networks import is_private
from stoutflow.flows.schema import ACK, BYTE_LAYER, FIN, PSH, RST, SYN
from stoutflow.read.columns import (
    DistinctValues,
    RawColumns,
    map_distinct_values,
    select_where,
    strip_unset,
)
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.hosts import ZEEK_HOST_FIELDS, read_zeek_host_fields
from stoutflow.read.labels import read_labels
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import mask_tcp_flags, parse_flag_letters, read_port, read_protocol

# `history` has no PSH, so a data packet implies it.
_HISTORY = {"S": SYN, "H": SYN | ACK, "A": ACK, "D": PSH | ACK, "F": FIN, "R": RST, "I": FIN | RST}
_HISTORY["Q"] = SYN  # with either FIN or RST, as scanners send it
_REPLY_HISTORY = {letter.lower(): flags for letter, flags in _HISTORY.items()}
# Each hour's log has hundreds of histories, and mostly the same ones.
_FLAGS_OF_HISTORY = [
    lru_cache(10_000)(partial(parse_flag_letters, meanings=letters))
    for letters in (_HISTORY, _REPLY_HISTORY)
]
_ESTABLISHED = SYN | ACK
_STATE_FLAGS = {
    "S0": (SYN, 0),
    "S1": (_ESTABLISHED, _ESTABLISHED),
    "SF": (_ESTABLISHED | FIN, _ESTABLISHED | FIN),
    "REJ": (SYN, RST | ACK),
    "S2": (_ESTABLISHED | FIN, _ESTABLISHED),
    "S3": (_ESTABLISHED, _ESTABLISHED | FIN),
    "RSTO": (_ESTABLISHED | RST, _ESTABLISHED),
    "RSTR": (_ESTABLISHED, _ESTABLISHED | RST),
    "RSTOS0": (SYN | RST, 0),
    "RSTRH": (0, _ESTABLISHED | RST),
    "SH": (SYN | FIN, 0),
    "SHR": (0, _ESTABLISHED | FIN),
}
# For ICMP requests and replies, Zeek gives the counterpart's type in place of the code, which is 0.
_ICMP_PAIRS = [(8, 0), (13, 14), (15, 16), (10, 9), (17, 18)]
_ICMP_PAIRS += [(128, 129), (133, 134), (135, 136), (130, 131), (139, 140), (144, 145)]
_COUNTERPARTS = [a << 16 | b for pair in _ICMP_PAIRS for a, b in (pair, pair[::-1])]
_SIZES = ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
_OBSERVERS = (SENSOR_FIELD, "vlan", "inner_vlan")
# Add-ons log connections that are still open; conn.log has them again when they end.
_OPEN_LOG_PATTERN = "conn_long|long_conn|open_conn"
_TUNNELS = ["vxlan", "geneve"]


def is_zeek(names: Collection[str]) -> bool:
    """Whether these are the fields of any Zeek log about connections, such as dns.log."""
    return "id_orig_h" in names


def _convert_rows(columns: RawColumns) -> Columns:
    start = read_times(columns, "ts")
    names = columns.get_raw("proto")
    if columns.has("ip_proto"):
        is_unnamed = (names == "unknown_transport") & columns.get_text("ip_proto").is_not_null()
        names = select_where(is_unnamed, columns.get_raw("ip_proto"), names)
    proto = read_protocol(columns, names.cast(TEXT))
    src_port, dst_port = (
        read_port(columns, proto, "id_orig_p"),
        read_port(columns, proto, "id_resp_p"),
    )
    is_icmp_pair = (src_port.cast(pl.Int64) * (1 << 16) + dst_port).is_in(_COUNTERPARTS)
    sizes = columns.read_sizes(_SIZES)
    states = DistinctValues(columns.get_raw("conn_state"))
    src_ip, dst_ip = (
        columns.read_distinct_addresses(DistinctValues(columns.get_raw(name)))
        for name in ("id_orig_h", "id_resp_h")
    )
    service = map_distinct_values(columns.get_raw("service"), str, TEXT)
    # Zeek also logs the inner flows. A tunnel with a public endpoint may be evasion, so it is
    # retained.
    if (is_tunnel := service.is_in(_TUNNELS) & columns.usable).any():
        private = (is_private(ip.fill_null("0.0.0.0")) for ip in (src_ip, dst_ip))
        is_mirror = is_tunnel & next(private) & next(private)
        columns.reject(is_mirror, "outer flow of a mirror or an overlay", damaged=False)
    is_open_log = re.search(_OPEN_LOG_PATTERN, Path(columns.context.name).name) is not None
    return {
        "start": start,
        "duration": _read_duration(columns),
        "src_ip": src_ip,
        "dst_ip": dst_ip,
        "src_port": src_port,
        "dst_port": select_where((proto == "icmp") & is_icmp_pair, 0, dst_port),
        "proto": proto,
        **sizes,
        "byte_layer": pl.lit("ip", BYTE_LAYER),
        "state": states.map(str, TEXT),
        "service": service,
        **_read_label_columns(columns),
        "origin_id": columns.get_text("uid"),
        **_read_flags(columns, proto, sizes, states),
        **read_zeek_host_fields(columns),
        "totals": pl.lit(True),
        "interim": columns.get_raw(normalize_column_name("_path"))
        .str.contains(_OPEN_LOG_PATTERN)
        .fill_null(is_open_log),
    }


def _read_label_columns(columns: RawColumns) -> Columns:
    """IoT-23 may have the detail after the label in the same field."""
    texts = columns.get_text("label")
    families = columns.get_text("detailed_label", "detailedlabel").fill_null(texts)
    if texts.count():
        texts = texts.str.replace(r"(?i)^(malicious|benign)\s.*", "$1")
    return read_labels(columns, texts, families, "label")


def _read_flags(
    columns: RawColumns, proto: pl.Series, sizes: dict[str, pl.Series], states: DistinctValues
) -> dict[str, pl.Series]:
    """Read the TCP flags from `history`, or else from `states`."""
    histories = DistinctValues(columns.get_raw("history"))
    src_flags, dst_flags = (histories.map(flags, pl.UInt8) for flags in _FLAGS_OF_HISTORY)
    src_flags = src_flags.fill_null(states.map(lambda text: _get_state_flags(text, 0), pl.UInt8))
    dst_flags = dst_flags.fill_null(states.map(lambda text: _get_state_flags(text, 1), pl.UInt8))
    opened = histories.map(lambda text: "S" in text, pl.Boolean).fill_null((src_flags & SYN) != 0)
    return {
        "src_flags": mask_tcp_flags(proto, src_flags, sizes["src_packets"]),
        "dst_flags": mask_tcp_flags(proto, dst_flags, sizes["dst_packets"]),
        "opened": (opened & (proto == "tcp")).fill_null(False),
    }


def _read_duration(columns: RawColumns) -> pl.Series:
    """Zeek omits a duration of 0, together with the payload counts."""
    duration = columns.read_seconds("duration")
    indices = duration.is_null().arg_true()
    has_no_payload = strip_unset(columns.get_raw("orig_bytes")[indices]).is_null()
    return duration.scatter(indices.filter(has_no_payload), 0.0)


def _get_state_flags(state: str, end: int) -> int | None:
    return _STATE_FLAGS[state][end] if state in _STATE_FLAGS else None


_ENDS = ("id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p")
ZEEK = TextFormat(
    name="Zeek",
    matches=lambda names: is_zeek(names) and ("conn_state" in names or "orig_pkts" in names),
    columns=(
        *("ts", "uid", *_ENDS, "proto", "ip_proto", "service", "duration", "conn_state"),
        *("history", "orig_bytes", *_SIZES, "label", "detailed-label", "detailedlabel"),
        *ZEEK_HOST_FIELDS,
        *("_path", *_OBSERVERS),
    ),
    observers=_OBSERVERS,
    convert=_convert_rows,
    required_columns={
        (name.replace(".", "_"),): "give the whole conn log, as Zeek wrote it"
        for name in ("ts", *_ENDS, "proto", "duration", *_SIZES)
    },
)
