"""Conversions shared by firewall and cloud logs, on columns with standard names."""

import polars as pl

from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.ledger import CoverageGap
from stoutflow.flows.schema import ACK, FIN, RST, SYN
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where
from stoutflow.read.format import Columns
from stoutflow.read.transport import has_flag, parse_flag_letters, read_port, read_protocol

DENY_PATTERN = r"(?i)\b(den(y|ied)|drop(ped)?|block(ed)?|reject(ed)?)\b"
LATE_PACKET_REASON = "blocked packet of no connection"
_COUNTERS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")


def read_endpoints(columns: RawColumns) -> dict[str, pl.Series]:
    """Read `proto`, `src`, `sport`, `dst` and `dport`; for ICMP, `icmp_type` and `icmp_code`.

    `nat_dst` and `nat_dport` replace the server. The client remains the pre-NAT source.
    """
    src, dst = columns.read_address("src"), columns.read_address("dst")
    proto = read_protocol(columns, columns.get_raw("proto"))
    icmp = proto.eq_missing("icmp")
    ports = {}
    for column, port, icmp_field in (("src_port", "sport", "type"), ("dst_port", "dport", "code")):
        ports[column] = (
            read_port(columns, proto, port) if columns.has(port) else columns.get_raw(port)
        )
        if icmp.any():
            number = columns.get_raw(f"icmp_{icmp_field}").cast(pl.Float64, strict=False)
            ports[column] = select_where(icmp, number.cast(pl.UInt8, strict=False), ports[column])
    if columns.get_raw("nat_dst").count():
        server = normalize_addresses(columns.get_raw("nat_dst"))
        translated = ~server.is_in(["0.0.0.0", "::"]).fill_null(True)
        translated &= server.str.contains(":", literal=True) == dst.str.contains(":")
        dst = select_where(translated, server, dst)
        server_port = columns.get_raw("nat_dport").cast(pl.UInt16, strict=False)
        translated &= (server_port > 0) & (proto != "icmp") & ports["dst_port"].is_not_null()
        ports["dst_port"] = select_where(translated, server_port, ports["dst_port"])
    return {"src_ip": src, "dst_ip": dst, "proto": proto, **ports}


def read_counters(columns: RawColumns, valid: pl.Series | None = None) -> dict[str, pl.Series]:
    """Read the packet and byte counters. They are null where all are 0 or `valid` is false."""
    counts = {name: columns.read_count(name, required=False) for name in _COUNTERS}
    nonzero = pl.select(pl.sum_horizontal(*counts.values()) > 0).to_series()
    valid = nonzero if valid is None else valid & nonzero
    if not valid.all():
        counts = {name: select_where(valid, values) for name, values in counts.items()}
    return counts | {"packets": counts["src_packets"] + counts["dst_packets"]}


def build_one_way_counters(packets: pl.Series) -> Columns:
    counts: Columns = {"packets": packets, "src_packets": packets, "dst_packets": packets * 0}
    return counts | {"byte_layer": pl.lit("ip"), "one_way": pl.lit(True)}


def read_packet_flags(columns: RawColumns, texts: pl.Series, denied: pl.Series) -> pl.Series:
    """Parse TCP flag letters, and skip denied packets with ACK, which are not attempts."""
    flags = map_distinct_values(texts, parse_flag_letters, pl.UInt8)
    columns.reject(denied & has_flag(flags, ACK), LATE_PACKET_REASON, damaged=False)
    return flags


def build_session_fields(
    ids: pl.Series, proto: pl.Series, answered: pl.Series, denied: pl.Series, *ends: pl.Series
) -> Columns:
    """Describe sessions with cumulative counters. `ends` are FIN, client RST and server RST."""
    closed, client_reset, server_reset = map(pl.lit, ends)
    session = select_where(ids != "0", ids)

    def infer_flags(unanswered_flags: int, reset: pl.Expr) -> pl.Expr:
        end = pl.when(reset).then(RST).when(closed).then(FIN).otherwise(0)
        sent = pl.when(pl.lit(answered)).then((SYN | ACK) + end).otherwise(unanswered_flags)
        return pl.when(pl.lit(proto) == "tcp").then(sent)

    return {
        "src_flags": infer_flags(SYN, client_reset),
        "dst_flags": infer_flags(0, server_reset),
        "origin_id": session,
        "opened": pl.lit(True),
        "continues": session.is_not_null(),
        "totals": ~denied,
        "denied": denied,
    }


def record_coverage_gap(columns: RawColumns, kind: str, description: str) -> None:
    """Record, for the report, what the log cannot show."""
    if columns.usable.any():
        columns.context.ledger.unseen.append(CoverageGap(kind, description))


def record_missing_sizes(columns: RawColumns, source: str) -> None:
    record_coverage_gap(
        columns,
        "no sizes",
        f"{source} gives no sizes or replies for the connections that it allows, so the signals"
        " upload, guessing and icmp_tunnel cannot see them, and scan, fanout and flood see only"
        " those that it blocked.",
    )


def record_combined_bytes(columns: RawColumns, source: str) -> None:
    record_coverage_gap(
        columns,
        "one total",
        f"{source} gives one count of bytes for both directions. It is shown as received, and the"
        " signal upload cannot see these connections.",
    )
