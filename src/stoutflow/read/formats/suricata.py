"""The `flow` and `netflow` events of Suricata's EVE log."""

import polars as pl

from stoutflow.flows.schema import SYN
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where
from stoutflow.read.format import Columns, TextFormat, compute_observer_id
from stoutflow.read.hosts import EVE_HOST_FIELDS, read_eve_host_fields
from stoutflow.read.rotation import get_rotation_series
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import has_flag, mask_tcp_flags, read_port, read_protocol

_COUNTERS = (
    "flow/pkts_toserver",
    "flow/pkts_toclient",
    "flow/bytes_toserver",
    "flow/bytes_toclient",
)
_NETFLOW_FIELDS = {
    "flow/start": "netflow/start",
    "flow/end": "netflow/end",
    "tcp/tcp_flags_ts": "tcp/tcp_flags",
    "flow/pkts_toserver": "netflow/pkts",
    "flow/bytes_toserver": "netflow/bytes",
}
_OBSERVERS = ("host", "in_iface", "vlan")


def _is_other_event(lines: pl.Series) -> pl.Series:
    complete = lines.str.contains(r'"event_type"\s*:\s*"\w+"') & lines.str.ends_with("}")
    return complete & ~lines.str.contains(r'"event_type"\s*:\s*"(net)?flow"')


def _convert_rows(columns: RawColumns) -> Columns:
    event_type = columns.get_raw("event_type")
    columns.reject(columns.get_text("event_type").is_null(), "no event type")
    columns.reject(~event_type.is_in(["flow", "netflow"]), "not a flow event", damaged=False)
    if (one_way := event_type.eq_missing("netflow")).any():
        _copy_netflow_fields(columns, one_way)
    start = read_times(columns, "flow/start")
    proto = read_protocol(columns, columns.get_raw("proto"))
    counts = columns.read_sizes(_COUNTERS)
    src_flags = mask_tcp_flags(proto, _read_flags(columns, "ts"), counts["src_packets"])
    # If both event types are logged, they are duplicate observations of one connection.
    observer = compute_observer_id(columns, get_rotation_series(columns.context.name), _OBSERVERS)
    return {
        "start": start,
        "duration": columns.compute_duration(start, read_times(columns, "flow/end")),
        "src_ip": columns.read_address("src_ip"),
        "dst_ip": columns.read_address("dest_ip"),
        "src_port": read_port(columns, proto, "icmp_type", "src_port"),
        "dst_port": read_port(columns, proto, "icmp_code", "dest_port"),
        "proto": proto,
        **counts,
        "byte_layer": pl.lit("frame"),
        "state": columns.get_text("flow/state"),
        "service": map_distinct_values(columns.get_raw("app_proto"), _normalize_service, pl.String),
        "origin_id": columns.get_text("flow_id"),
        "src_flags": src_flags,
        "dst_flags": mask_tcp_flags(proto, _read_flags(columns, "tc"), counts["dst_packets"]),
        "opened": has_flag(src_flags, SYN) & ~one_way,
        "one_way": one_way,
        "observer": observer.xor(pl.lit(one_way.cast(pl.UInt32))),
        **read_eve_host_fields(columns),
    }


def _copy_netflow_fields(columns: RawColumns, one_way: pl.Series) -> None:
    fields = {name: columns.get_raw(source) for name, source in _NETFLOW_FIELDS.items()}
    fields |= dict.fromkeys(("flow/pkts_toclient", "flow/bytes_toclient"), pl.Series(["0"]))
    columns.rows = columns.rows.with_columns(
        select_where(one_way, values, columns.get_raw(name)).alias(name)
        for name, values in fields.items()
    )


def _read_flags(columns: RawColumns, direction: str) -> pl.Series:
    """Return null for 00, which Suricata writes if it missed the handshake."""
    texts = columns.get_raw(f"tcp/tcp_flags_{direction}")
    flags = texts.str.to_integer(base=16, strict=False).cast(pl.UInt8, strict=False)
    return select_where(flags != 0, flags)


def _normalize_service(name: str) -> str | None:
    return None if name in ("failed", "unknown") else name


SURICATA = TextFormat(
    name="Suricata",
    matches=lambda names: "event_type" in names and "timestamp" in names,
    columns=(
        *("event_type", "flow_id", "src_ip", "src_port", "dest_ip", "dest_port", "proto"),
        *(
            "icmp_type",
            "icmp_code",
            "app_proto",
            "flow/start",
            "flow/end",
            "flow/state",
            *_COUNTERS,
        ),
        *("tcp/tcp_flags_ts", "tcp/tcp_flags_tc", *_OBSERVERS),
        *(*EVE_HOST_FIELDS, *_NETFLOW_FIELDS.values()),
    ),
    convert=_convert_rows,
    required_columns={("flow/start",): "give eve.json as Suricata wrote it"},
    is_other_event=_is_other_event,
)
