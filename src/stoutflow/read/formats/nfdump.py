"""nfdump CSV and JSON, with the column names of versions 1.6 to 1.7.8."""

from collections.abc import Collection
from itertools import chain

import polars as pl

from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.counters import (
    CREATED,
    DELETED,
    DENIED,
    UPDATED,
    add_header_bytes,
    compute_reply_votes,
    convert_denials_to_attempts,
    decode_icmp_ports,
    reverse_nat,
)
from stoutflow.flows.direction import IS_TCP
from stoutflow.read.columns import RawColumns, map_distinct_values, select_where
from stoutflow.read.format import Columns, TextFormat
from stoutflow.read.timestamps import read_times
from stoutflow.read.transport import mask_tcp_flags, parse_flag_letters, read_port, read_protocol

_EVENT_TIME = ("t_event", "eventtime")
_START = ("ts", "firstseen", "first", "t_first", "t_event")
_END = ("te", "lastseen", "last", "t_last")
_DURATION = ("td", "duration")
_PROTO = ("pr", "proto")
_SRC = ("sa", "srcaddr", "src4_addr", "src6_addr")
_DST = ("da", "dstaddr", "dst4_addr", "dst6_addr")
_SRC_PORT = ("sp", "srcport", "src_port")
_DST_PORT = ("dp", "dstport", "dst_port")
_PACKETS = ("ipkt", "inpackets", "in_packets", "packets")
_BYTES = ("ibyt", "inbytes", "in_bytes", "bytes")
_REPLY_PACKETS = ("opkt", "outpackets", "out_packets")
_REPLY_BYTES = ("obyt", "outbytes", "out_bytes")
_FLAGS = ("flg", "flags", "tcp_flags")
_TOS = ("stos", "src_tos", "srctos", "tos")
_ICMP_TYPE = ("icmp_type", "icmptype")
_ICMP_CODE = ("icmp_code", "icmpcode")
_EXPORTER = ("ra", "ip4_router", "ip6_router", "routerip")
_VLAN = ("svln", "src_vlan", "srcvlan")
_OBSERVERS = (*_EXPORTER, *_VLAN, "in", "input_snmp", "input", "dir", "direction")
_TRANSLATED = {
    "src_ip": ("src4_xlt_ip", "src6_xlt_ip", "srcxip"),
    "dst_ip": ("dst4_xlt_ip", "dst6_xlt_ip", "dstxip"),
    "src_port": ("src_xlt_port", "srcxport"),
    "dst_port": ("dst_xlt_port", "dstxport"),
}
_EVENTS = {"CREATE": CREATED, "DELETE": DELETED, "DENIED": DENIED, "UPDATE": UPDATED}
_FLOW_ID = ("connect_id", "connectionid")
_ZERO_TIME = r"^\s*(1970-01-01|1969-12-31)"  # the epoch, in any time zone
_MIN_PACKET_BYTES = 20
_MIN_DISTINCT_SIZES = 20  # makes a coincidental common factor unlikely
_REQUIRED = (
    _START,
    _DURATION + _END,
    _PROTO,
    _SRC,
    _DST,
    _SRC_PORT,
    _DST_PORT,
    _PACKETS,
    _BYTES,
)


def _matches_header(names: Collection[str]) -> bool:
    return any(name in names for name in _START) and any(name in names for name in _SRC)


def _convert_rows(columns: RawColumns) -> Columns:
    start = _read_start_times(columns)
    proto = read_protocol(columns, columns.get_raw(*_PROTO))
    is_event = _is_event(columns)
    sent = _read_counts(columns, _BYTES, is_event), _read_counts(columns, _PACKETS, is_event)
    dst_bytes, dst_packets = _read_reply_counters(columns, proto, sent, is_event)
    # With -B, one field holds both directions' flags. 0 means that the exporter collects none.
    flags = map_distinct_values(columns.get_raw(*_FLAGS), _parse_flags, pl.UInt8)
    return {
        "start": start,
        "duration": _read_durations(columns, start, is_event),
        "src_ip": columns.read_address(*_SRC),
        "dst_ip": columns.read_address(*_DST),
        **_read_ports(columns, proto),
        "proto": proto,
        "packets": sent[1] + dst_packets,
        "src_packets": sent[1],
        "dst_packets": dst_packets,
        "src_bytes": sent[0],
        "dst_bytes": dst_bytes,
        "byte_layer": pl.lit("ip"),
        "state": select_where(proto == "tcp", columns.get_text(*_FLAGS)),
        "src_tos": columns.read_count(
            *_TOS, required=False, max_value=255, description="type of service"
        ),
        "origin_id": columns.get_text(*_FLOW_ID),
        "src_flags": mask_tcp_flags(proto, flags, select_where(~is_event, sent[1])),
        "dst_flags": mask_tcp_flags(proto, flags, select_where(~is_event, dst_packets)),
        "one_way": (dst_packets == 0) & ~is_event,
        "sampling": _infer_sampling_rate(columns, *sent),
    }


def _infer_sampling_rate(columns: RawColumns, sizes: pl.Series, packets: pl.Series) -> pl.Series:
    """Infer the rate by which nfdump scaled the counters; most samples contain one packet.

    JSON flags sampled records. In CSV, the only evidence is a factor common to all counters.
    """
    flagged = columns.get_raw("sampled").replace_strict({"1": True}, default=False)
    rows = pl.select(
        size=sizes, packets=packets, exporter=columns.get_raw(*_EXPORTER), marked=flagged
    )
    rate = pl.col("packets").filter(pl.col("packets") > 0).min().over("exporter", "marked")
    rows = rows.with_columns(rate=rate.clip(upper_bound=(1 << 32) - 1))
    rate, sampled = pl.col("rate"), pl.col("marked")
    if not columns.has("sampled") and (rows["rate"] > 2).any():  # 2 may be port mirroring
        divisible = ((pl.col("size") % rate == 0) & (pl.col("packets") % rate == 0)).all()
        varied = pl.col("size").n_unique() >= _MIN_DISTINCT_SIZES
        sampled = (divisible & varied).over("exporter") & (rate > 2)
    return rows.select(pl.when(sampled & (rate > 1)).then(rate)).to_series()


def _read_event_types(columns: RawColumns) -> pl.Series:
    return map_distinct_values(columns.get_raw("event"), lambda t: _EVENTS.get(t.upper()), pl.UInt8)


def _is_event(columns: RawColumns) -> pl.Series:
    """Identify firewall events. CSV has no event type, but leaves their end time at zero."""
    no_start, no_end = (
        columns.get_raw(*names).str.contains(_ZERO_TIME) for names in (_START, _END)
    )
    return (no_end & ~no_start).fill_null(False) | _read_event_types(columns).is_not_null()


def _read_event_times(columns: RawColumns) -> pl.Series:
    """Normalize event times: JSON writes ".5" for 5 ms, and "<unknown>" for a missing time."""
    seconds, millis = columns.get_raw(*_EVENT_TIME).str.splitn(".", 2).struct.unnest()
    known = ~seconds.str.contains(f"^<|{_ZERO_TIME}")
    return select_where(known, seconds + "." + millis.fill_null("0").str.zfill(3))


def _read_start_times(columns: RawColumns) -> pl.Series:
    """A denied flow has no start time, so its event time is used."""
    if columns.has(*_EVENT_TIME):
        unset = columns.get_raw(*_START).str.contains(_ZERO_TIME)
        first = select_where(unset, _read_event_times(columns)).fill_null(columns.get_raw(*_START))
        columns.rows = columns.rows.with_columns(first.alias(_START[0]))
    return read_times(columns, *_START, dated=True)


def _read_durations(columns: RawColumns, start: pl.Series, is_event: pl.Series) -> pl.Series:
    if is_event.any():  # an event ends at its event time, if present
        event_times = _read_event_times(columns).fill_null(columns.get_raw(*_START))
        end = select_where(is_event, event_times, columns.get_raw(*_END))
        present = filter(columns.has, _DURATION)
        durations = (select_where(~is_event, columns.get_raw(name)).alias(name) for name in present)
        columns.rows = columns.rows.with_columns(*durations, end=end)
    if columns.has(*_DURATION):
        return columns.read_seconds(*_DURATION)
    return columns.compute_duration(
        start, read_times(columns, *(["end"] if is_event.any() else _END))
    )


def _read_counts(columns: RawColumns, names: tuple[str, ...], is_event: pl.Series) -> pl.Series:
    counts = columns.read_count(*names, required=False)
    columns.reject(counts.is_null() & ~is_event, "bad count")
    return counts.fill_null(0)


def _read_reply_counters(
    columns: RawColumns, proto: pl.Series, sent: tuple[pl.Series, pl.Series], is_event: pl.Series
) -> tuple[pl.Series, pl.Series]:
    """Return the `out` bytes and packets, or 0 for an exporter that copies `sent` into them."""
    byte_count = columns.read_count(*_REPLY_BYTES, required=False).fill_null(0)
    packets = columns.read_count(*_REPLY_PACKETS, required=False).fill_null(0)
    votes = compute_reply_votes(
        (sent[0].to_numpy(), sent[1].to_numpy()),
        (byte_count.to_numpy(), packets.to_numpy()),
        proto.eq_missing("tcp").to_numpy(),
    )
    rows = pl.DataFrame({"vote": votes, "exporter": columns.get_raw(*_EXPORTER)})
    duplicated = rows.select(pl.sum("vote").over("exporter") <= -1).to_series() & ~is_event
    return select_where(duplicated, 0, byte_count), select_where(duplicated, 0, packets)


def _apply_nat_and_events(records: pl.DataFrame, columns: RawColumns) -> pl.DataFrame:
    if columns.has(*_TRANSLATED["src_ip"], *_TRANSLATED["dst_ip"]):
        translated = {
            name: normalize_addresses(columns.get_text(*names))
            if name.endswith("ip")
            else columns.get_text(*names).cast(pl.UInt16, strict=False)
            for name, names in _TRANSLATED.items()
        }
        records = reverse_nat(records, pl.DataFrame(translated).filter(columns.usable))
    is_event = pl.lit(_is_event(columns).filter(columns.usable))
    event_type = pl.lit(_read_event_types(columns).filter(columns.usable))
    # A byte count below the minimum IP packet size also excludes headers.
    payload = is_event | (pl.col("src_bytes") < _MIN_PACKET_BYTES * pl.col("src_packets"))
    if not records.select(payload.any()).item():
        return records
    sizes, packets = pl.col("src_bytes", "dst_bytes"), pl.col("^.*packets$")
    is_update = event_type.is_in([DELETED, UPDATED]).fill_null(False)
    no_counters = is_event & ~is_update & (pl.sum_horizontal(sizes, packets) == 0)
    records = records.with_columns(
        pl.when(~no_counters).then(sizes).name.keep(),
        pl.when(~is_event | (pl.col("packets") > 0)).then(packets).name.keep(),
        opened=is_event & IS_TCP,
        continues=is_event & IS_TCP & ~no_counters & event_type.ne_missing(DENIED),
        totals=is_event & (event_type == DELETED).fill_null(True),
    )
    records = add_header_bytes(records, payload)
    return convert_denials_to_attempts(records, event_type.eq_missing(DENIED))


def _read_ports(columns: RawColumns, proto: pl.Series) -> Columns:
    """Read the ports. ICMP type and code may be separate fields, "8.0", or packed in a port."""
    icmp = proto.eq_missing("icmp")
    src, dst = read_port(columns, proto, *_SRC_PORT), read_port(columns, proto, *_DST_PORT)
    dotted = select_where(icmp, columns.get_raw(*_DST_PORT)).str.extract_groups(r"(\d+)[.,](\d+)")
    icmp_type, code = (
        columns.get_raw(*names).fill_null(part).cast(pl.UInt8, strict=False).cast(pl.Int64)
        for names, part in zip((_ICMP_TYPE, _ICMP_CODE), dotted.struct.unnest(), strict=True)
    )
    encoded = (icmp_type * 256 + code.fill_null(0)).fill_null(dst).fill_null(0)
    src_ports = src.fill_null(0).cast(pl.Int64).to_numpy()
    packed = pl.Series(decode_icmp_ports(src_ports, encoded.to_numpy()))
    # 0 means echo reply only if the exporter also reports a nonzero type.
    packed = select_where(icmp & (icmp & (packed > 0)).any(), packed)
    return {
        "src_port": select_where(icmp, packed // 256, src),
        "dst_port": select_where(icmp, packed % 256, dst),
    }


def _parse_flags(text: str) -> int | None:
    """Parse flag letters, or the hexadecimal that version 1.6 writes if an ECN flag is set."""
    try:
        return (int(text, 16) & 0xFF if text.startswith("0x") else parse_flag_letters(text)) or None
    except ValueError:
        return None


NFDUMP = TextFormat(
    name="nfdump",
    matches=_matches_header,
    columns=(
        *chain(*_REQUIRED, _REPLY_PACKETS, _REPLY_BYTES, _FLAGS, _TOS, _ICMP_TYPE, _ICMP_CODE),
        *chain(*_TRANSLATED.values(), _FLOW_ID, _EVENT_TIME, _OBSERVERS, ("event", "sampled")),
    ),
    observers=_OBSERVERS,
    postprocess=_apply_nat_and_events,
    convert=_convert_rows,
    required_columns=dict.fromkeys(_REQUIRED, "export with `nfdump -o csv` or `nfdump -o json`"),
    footer=r"^\W*(Summary|flows\W+bytes|No match(ing|ed) flows|(\d+\W+){5}\d+\W*$)",
)
