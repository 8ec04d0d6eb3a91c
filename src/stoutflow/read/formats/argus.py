"""Argus's `ra -c ,` output, with any choice of columns that has times, ports and bytes."""

from collections.abc import Collection

import polars as pl

from stoutflow.flows.direction import IS_TCP, compute_direction_confidence
from stoutflow.flows.encoding import TEXT
from stoutflow.flows.schema import ACK, BYTE_LAYER, FIN, LABEL, RST, SYN
from stoutflow.read.columns import DistinctValues, RawColumns, map_distinct_values, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.sessions import record_combined_bytes
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import (
    has_flag,
    mask_tcp_flags,
    parse_flag_letters,
    parse_protocol,
    read_port,
)

_EXPORT_ADVICE = "export with `ra -u -n -Z b -c , -s stime dur proto saddr sport dir daddr dport state spkts dpkts sbytes dbytes cause`"  # noqa: E501
_NOT_IP = ["man", "arp", "rarp", "llc", "ipx/spx", "ipx", "lldp", "stp", "isis", "decr", "loop"]
_MAC_PATTERN = r"^([0-9a-fA-F]{1,2}:){5}[0-9a-fA-F]{1,2}$"

# The flags that each endpoint must have sent for a state, apart from the handshake. RST does not
# identify the endpoint that reset, and connections without a FIN also get CLO.
_COARSE_STATES = {"REQ": 0, "INT": 0, "ACC": 0, "FIN": ACK | FIN, "RST": ACK | RST}
_COARSE_STATES |= dict.fromkeys(["CON", "EST", "CLO"], ACK)


def _convert_rows(columns: RawColumns) -> Columns:
    protocols = DistinctValues(columns.get_raw("proto"))
    proto = protocols.map(parse_protocol, TEXT)
    sources, destinations = (
        DistinctValues(columns.get_raw(name)) for name in ("srcaddr", "dstaddr")
    )
    not_ip = protocols.map(_is_not_ip, pl.Boolean)
    columns.reject(
        not_ip | sources.broadcast(sources.values.str.contains(_MAC_PATTERN)),
        "not IP",
        damaged=False,
    )
    start = read_times(columns, "starttime", dated=True)
    columns.reject(proto.is_null(), "bad protocol", columns.get_raw("proto"))
    fields = {
        "start": start,
        "src_ip": columns.read_distinct_addresses(sources),
        "dst_ip": columns.read_distinct_addresses(destinations),
        "proto": proto,
        **_read_sizes(columns, "bytes", "bytes"),
        **_read_sizes(columns, "pkts", "packets"),
        "src_tos": columns.read_count(
            "stos", required=False, max_value=255, description="type of service"
        ),
        "dst_tos": columns.read_count(
            "dtos", required=False, max_value=255, description="type of service"
        ),
        "continues": map_distinct_values(
            columns.get_raw("cause"), "Status".__eq__, pl.Boolean
        ).fill_null(False),
    }
    if columns.has("dur"):
        fields["duration"] = columns.read_seconds("dur")
    else:
        fields["duration"] = columns.compute_duration(start, read_times(columns, "lasttime"))
    if not columns.has("srcbytes", "dstbytes"):
        fields |= _assign_total_bytes(columns, fields)
    fields |= _read_states(columns, fields)
    is_ipv6 = sources.broadcast(sources.values.str.contains(":", literal=True))
    labels = DistinctValues(columns.get_raw("label"))
    return {
        **fields,
        **_read_ports(columns, proto, fields["state"], is_ipv6),
        "byte_layer": pl.lit("frame", BYTE_LAYER),
        "label": labels.map(_classify_label, LABEL),
        "family": labels.map(str, TEXT),
    }


def _is_not_ip(proto: str) -> bool:
    """With -nn, such rows have their EtherType as the protocol."""
    return proto.lower() in _NOT_IP or (proto.isdecimal() and len(proto) in (4, 5))


def _read_sizes(columns: RawColumns, suffix: str, unit: str) -> dict[str, pl.Series]:
    """Read the total and each endpoint's share from whichever of the three columns exist."""
    total, src, dst = (
        columns.read_count(name) if columns.has(name) else None
        for name in (f"tot{suffix}", f"src{suffix}", f"dst{suffix}")
    )
    if src is not None and dst is not None:
        total = src + dst
    elif total is not None and src is not None:
        dst = total - src
        columns.reject(dst < 0, "bad count")
    elif total is not None and dst is not None:
        src = total - dst
        columns.reject(src < 0, "bad count")
    sizes = {unit: total, f"src_{unit}": src, f"dst_{unit}": dst}
    return {name: size for name, size in sizes.items() if size is not None}


def _assign_total_bytes(columns: RawColumns, fields: dict[str, pl.Series]) -> dict[str, pl.Series]:
    """Give the total to the only sender. If both sent, the source's share stays unknown."""
    record_combined_bytes(columns, "This Argus export")
    state, arrow = (columns.get_text(name).fill_null("") for name in ("state", "dir"))
    # In TCP the arrow points to the server, and in other protocols it shows who sent packets.
    is_datagram = fields["proto"] != "tcp"
    is_src_only = state.str.contains("^(REQ|INT|.+_)$") | (is_datagram & (arrow == "->"))
    is_dst_only = state.str.starts_with("_") | (is_datagram & (arrow == "<-"))
    if "dst_packets" in fields:
        is_src_only, is_dst_only = fields["dst_packets"] == 0, fields["src_packets"] == 0
    total = fields["bytes"]
    return {
        "src_bytes": select_where(is_src_only, total, select_where(is_dst_only, 0)),
        "dst_bytes": select_where(is_src_only, 0, total),
    }


def _move_totals_to_servers(records: pl.DataFrame, columns: RawColumns) -> pl.DataFrame:
    """A total must not count as the client's, so it is dropped if the client is unknown."""
    if columns.has("srcbytes", "dstbytes"):
        return records
    is_total, confidence = pl.col("src_bytes").is_null(), compute_direction_confidence()
    is_misplaced = is_total & ((confidence < 0) | (IS_TCP & (confidence == 0)))
    return records.with_columns(
        src_bytes=pl.when(is_total & (confidence < 0)).then("dst_bytes").otherwise("src_bytes"),
        dst_bytes=pl.when(~is_misplaced).then("dst_bytes"),
    )


def _read_ports(
    columns: RawColumns, proto: pl.Series, state: pl.Series, is_ipv6: pl.Series
) -> Columns:
    src, dst = read_port(columns, proto, "sport"), read_port(columns, proto, "dport")
    # For ICMP, Sport is the code and the type as two bytes, left empty if both are 0.
    is_icmp = proto == "icmp"
    src = select_where(is_icmp & (state == "ECR"), src.fill_null(0), src)
    # For ICMPv6, Sport is the type alone, in decimal, and Dport the code.
    is_packed = is_icmp & ~is_ipv6
    dst = select_where(is_packed, src // 256, select_where(~is_icmp | (dst < 256), dst))
    return {"src_port": select_where(is_icmp, src % 256, src), "dst_port": dst}


def _read_states(columns: RawColumns, fields: dict[str, pl.Series]) -> dict[str, pl.Series]:
    states, directions = (
        DistinctValues(columns.get_raw("state")),
        DistinctValues(columns.get_raw("dir")),
    )
    state, proto = states.map(str, TEXT), fields["proto"]
    is_direction_known = directions.map(lambda arrow: "?" not in arrow, pl.Boolean).fill_null(False)
    if columns.has("synack") and not columns.has("dir"):
        is_direction_known = (columns.parse_decimals(columns.get_raw("synack"))[0] > 0).fill_null(
            False
        )  # a timed handshake
    src = states.map(lambda text: _parse_state_flags(text, 0), pl.UInt8)
    dst = states.map(lambda text: _parse_state_flags(text, 1), pl.UInt8)
    coarse = select_where(proto == "tcp", states.map(_COARSE_STATES.get, pl.UInt8))
    is_unanswered = fields["dst_bytes"] == 0
    if coarse.is_not_null().any():
        has_start = (is_direction_known | state.is_in(["REQ", "ACC"])) & ~fields["continues"]
        coarse_src, coarse_dst = _infer_coarse_flags(coarse, state, has_start, fields)
        src, dst = src.fill_null(coarse_src), dst.fill_null(coarse_dst)
    src = mask_tcp_flags(proto, src, fields["src_bytes"])
    # Argus reports the sender of a SYN-ACK as the source if it observed no other packet.
    is_syn_ack_only = is_unanswered & has_flag(src, ACK) & (state == "ACC")
    return {
        "state": state,
        "direction": directions.map(str, TEXT),
        "src_flags": src,
        "dst_flags": mask_tcp_flags(proto, dst, fields["dst_bytes"]),
        "opened": (
            is_direction_known & has_flag(src, SYN) & ~is_syn_ack_only & ~fields["continues"]
        ).fill_null(False),
    }


def _infer_coarse_flags(
    common: pl.Series, state: pl.Series, has_start: pl.Series, fields: dict[str, pl.Series]
) -> tuple[pl.Series, pl.Series]:
    """Infer flags for states such as CON. `has_start` marks a connection's first record."""
    flags = select_where(has_start | (state == "REQ"), common | SYN, common)
    accepted = select_where(state == "ACC", flags | ACK, flags)
    src = select_where(fields["dst_bytes"] == 0, accepted, flags)
    return src, accepted


def _parse_state_flags(state: str, end: int) -> int | None:
    """`ra -Z b` gives the source's flags, an underscore, and the destination's."""
    return parse_flag_letters(state.split("_")[end]) if "_" in state else None


def _classify_label(text: str) -> str | None:
    text = text.lower()
    if "background" in text:
        return None
    if "botnet" in text or "malicious" in text:
        return "malicious"
    return "benign" if "normal" in text or "benign" in text else None


def _matches_header(names: Collection[str]) -> bool:
    """Other formats use the same address column names."""
    distinctive = {"starttime", "lasttime", "dir", "flgs", "totpkts", "srcpkts"} & set(names)
    return {"srcaddr", "dstaddr"} <= set(names) and bool(distinctive) and "firstseen" not in names


ARGUS = TextFormat(
    name="Argus",
    matches=_matches_header,
    columns=(
        *("starttime", "lasttime", "dur", "proto", "srcaddr", "sport", "dir", "dstaddr", "dport"),
        *("state", "stos", "dtos", "synack", "cause", "label"),
        *("totpkts", "srcpkts", "dstpkts", "totbytes", "srcbytes", "dstbytes"),
    ),
    convert=_convert_rows,
    postprocess=_move_totals_to_servers,
    labels=("label",),
    required_columns={
        ("srcbytes", "totbytes"): _EXPORT_ADVICE,
        **dict.fromkeys([("starttime",), ("dur", "lasttime"), ("proto",)], _EXPORT_ADVICE),
        **dict.fromkeys([("sport",), ("dport",), ("totbytes", "dstbytes")], _EXPORT_ADVICE),
        **dict.fromkeys([("totpkts", "srcpkts"), ("totpkts", "dstpkts")], _EXPORT_ADVICE),
    },
)
