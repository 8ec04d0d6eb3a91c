"""Conversion of decoded slot values to RECORD_SCHEMA: times, sampling, addresses and counters."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stoutflow.flows.counters import (
    DELETED,
    DENIED,
    UPDATED,
    add_header_bytes,
    compute_reply_votes,
    convert_denials_to_attempts,
    decode_icmp_ports,
    reverse_nat,
    scale_sampled_counts,
)
from stoutflow.flows.direction import IS_ICMP, IS_TCP, swap_endpoints
from stoutflow.flows.schema import ACK, MAX_COUNT, MAX_DURATION, RECORD_SCHEMA, conform_to_schema
from stoutflow.flows.services import PROTOCOL_NAMES, PROTOCOLS_WITH_PORTS
from stoutflow.meter.layout import (
    ICMP,
    ICMP6,
    MAPPED_IPV4,
    PROTOCOLS,
    TCP,
    format_addresses,
    mask_values,
)
from stoutflow.meter.netflow import protocol
from stoutflow.meter.netflow.protocol import (
    IntArray,
    Mask,
    MatchedSet,
    Slot,
    SlotValues,
    repeat_per_record,
)

_PORT_PROTOCOLS = [
    number for number, name in PROTOCOL_NAMES.items() if name in PROTOCOLS_WITH_PORTS
]
_COUNTERS = (Slot.SRC_BYTES, Slot.SRC_PACKETS, Slot.DST_BYTES, Slot.DST_PACKETS)
_ADDRESSES = tuple(map(Slot, range(Slot.SRC4, Slot.DST6_LOW + 1)))
_NAT_ADDRESSES = tuple(map(Slot, range(Slot.NAT_SRC4, Slot.NAT_DST6_LOW + 1)))
_NOT_A_SYN = 1004  # Cisco ASA's reason for denying a late packet of an expired connection
_HASH_MULTIPLIER = 1_000_003

_MILLI, _SECOND = 10**3, 10**6  # times are in microseconds
_YEAR = 365 * 86400 * _SECOND
# NetFlow dates from 1996, so a clock before 1990 was never set.
_MIN_TIME_US = 20 * _YEAR
# A line card's clock may run ahead of the export clock, even by a time zone.
_MAX_SKEW_US = 86400 * _SECOND
_NTP_EPOCH_SECONDS = 2_208_988_800
_U32_RANGE = 1 << 32
_UNKNOWN = -1

_START_SLOTS = (
    Slot.START_NTP,
    Slot.START_MILLIS,
    Slot.START_DELTA,
    Slot.START_SECONDS,
    Slot.START_UPTIME,
)
_END_SLOTS = (Slot.END_NTP, Slot.END_MILLIS, Slot.END_DELTA, Slot.END_SECONDS, Slot.END_UPTIME)


def compute_times(
    batch: Sequence[MatchedSet], values: SlotValues
) -> tuple[IntArray, IntArray, Mask]:
    """Return start, duration, and a mask of the records dated only by export or arrival time."""
    export_time = repeat_per_record(batch, [item.data.header.export_time_us for item in batch])
    arrival = repeat_per_record(batch, [int(item.data.arrival * _SECOND) for item in batch])
    is_unset = export_time < _MIN_TIME_US
    now = np.where(is_unset, arrival, export_time)
    uptime_ms, is_uptime_estimated = _get_export_uptime(batch, values, export_time)

    def select_time(slots: tuple[Slot, ...]) -> tuple[IntArray, Mask]:
        """Return the most precise plausible time among `slots`, and whether it is estimated."""
        best, is_estimated = np.full(len(export_time), _UNKNOWN), is_unset
        for slot in slots:
            if (is_valid := values.has(slot) & (best == _UNKNOWN)).any():
                time = _convert_time(slot, values[slot], export_time, uptime_ms) + (
                    now - export_time
                )
                is_valid &= (time >= _MIN_TIME_US) & (time <= now + _MAX_SKEW_US)
                best = np.where(is_valid, time, best)
                if slot == slots[-1]:
                    is_estimated = is_estimated | (is_valid & is_uptime_estimated)
        return best, is_estimated

    start, is_start_estimated = select_time(_START_SLOTS)
    end, is_end_estimated = select_time(_END_SLOTS)
    has_start, has_end = start != _UNKNOWN, end != _UNKNOWN
    micros, millis = values[Slot.DURATION_MICROS], values[Slot.DURATION_MILLIS]
    duration = np.where(values.has(Slot.DURATION_MICROS), micros, millis * _MILLI)
    duration = np.where(has_start & has_end, end - start, duration).clip(0, MAX_DURATION * _SECOND)
    start = np.where(has_start, start, np.where(has_end, end, now) - duration)
    return start, duration, np.where(has_start, is_start_estimated, is_end_estimated | ~has_end)


def _convert_time(
    slot: Slot, value: IntArray, export_time: IntArray, uptime_ms: IntArray
) -> IntArray:
    if slot in (Slot.START_UPTIME, Slot.END_UPTIME):
        skew_ms = _MAX_SKEW_US // _MILLI  # uptimes wrap every 49.7 days
        age_ms: IntArray = (uptime_ms - value + skew_ms) % _U32_RANGE - skew_ms
        return export_time - age_ms * _MILLI
    if slot in (Slot.START_DELTA, Slot.END_DELTA):
        return export_time - value
    if slot in (Slot.START_NTP, Slot.END_NTP):
        seconds = ((value >> 32) - _NTP_EPOCH_SECONDS) % _U32_RANGE  # also after NTP wraps in 2036
        return np.asarray(seconds * _SECOND + (value % _U32_RANGE * _SECOND + 2**31 >> 32))
    unit = _MILLI if slot in (Slot.START_MILLIS, Slot.END_MILLIS) else _SECOND
    return np.asarray(value.clip(-1, 1000 * _YEAR // unit) * unit)


def _get_export_uptime(
    batch: Sequence[MatchedSet], values: SlotValues, export_time: IntArray
) -> tuple[IntArray, Mask]:
    """Return uptimes, and a mask of the estimated ones.

    IPFIX gives a boot time instead. Without one, a set's last flow is taken to end at export.
    """
    uptime_ms = repeat_per_record(batch, [item.data.header.uptime_ms for item in batch])
    boot_time_ms = repeat_per_record(batch, [item.boot_time_ms for item in batch])
    boot_time_ms = np.where(values[Slot.BOOT_MILLIS] > 0, values[Slot.BOOT_MILLIS], boot_time_ms)
    is_estimated = (uptime_ms < 0) & (boot_time_ms <= 0)
    uptime_ms = np.where(uptime_ms < 0, export_time // _MILLI - boot_time_ms, uptime_ms)
    if is_estimated.any():
        sizes = np.array([item.record_count for item in batch])
        set_starts = np.cumsum(sizes) - sizes
        last = values[Slot.END_UPTIME]
        last = np.where(values.has(Slot.END_UPTIME), last, values[Slot.START_UPTIME])
        first = np.repeat(last[set_starts], sizes)
        max_delta = np.maximum.reduceat((last - first).astype(np.int32), set_starts)
        uptime_ms = np.where(is_estimated, first + np.repeat(max_delta, sizes), uptime_ms)
    return uptime_ms, is_estimated


def get_stated_rates(values: SlotValues) -> IntArray:
    """Return the sampling rate in each record, as one packet in N, or 0."""
    interval, size = values[Slot.SAMPLING_INTERVAL], values[Slot.SAMPLE_SIZE]
    # Without a space, exporters use the interval as the rate.
    period = (interval + values[Slot.SAMPLING_SPACE]) // interval.clip(1)
    systematic = np.where(values.has(Slot.SAMPLING_SPACE), period, interval)
    random = values[Slot.SAMPLE_POPULATION] // size.clip(1)
    rates = np.max([values[Slot.SAMPLING_RATE], systematic, random], axis=0)
    return np.asarray(rates.clip(0, _U32_RANGE - 1))


def _resolve_sampling_rates(batch: Sequence[MatchedSet], values: SlotValues) -> IntArray:
    """Return each record's own rate, else its sampler's, else its exporter's."""
    defaults = [item.data.header.sampling_rate or _get_default_rate(item) for item in batch]
    rates, sampler = repeat_per_record(batch, defaults), values[Slot.SAMPLER]
    has_sampler = values.has(Slot.SAMPLER)
    if has_sampler.any():
        end = 0
        for item in batch:
            rows = slice(end, end := end + item.record_count)
            for sampler_id, rate in item.rate_by_sampler.items():
                rates[rows][has_sampler[rows] & (sampler[rows] == sampler_id)] = rate
    stated = get_stated_rates(values)
    return np.where(stated > 0, stated, rates)


def _get_default_rate(item: MatchedSet) -> int:
    """If the samplers differ, the rate of a record without a sampler ID is unknown."""
    rates = set(item.rate_by_sampler.values())
    return rates.pop() if len(rates) == 1 else item.rate_by_sampler.get(0, 0)


def has_no_address(values: SlotValues) -> Mask:
    """Return a mask of the records without addresses: padding, or non-IP traffic."""
    return np.asarray(~np.any([values[slot] for slot in _ADDRESSES], axis=0))


def has_invalid_counters(values: SlotValues) -> Mask:
    counters = np.array([values[slot] for slot in _COUNTERS])
    return np.asarray(((counters < 0) | (counters > MAX_COUNT)).any(axis=0))


def build_records(
    batch: Sequence[MatchedSet], values: SlotValues, start: IntArray, duration: IntArray
) -> pl.DataFrame:
    from_initiator = (
        repeat_per_record(batch, [item.template.has_initiator_counters for item in batch]) > 0
    )
    element = repeat_per_record(batch, [item.template.bytes_element for item in batch])
    rates = _resolve_sampling_rates(batch, values)
    _infer_reverse_counters(batch, values)
    proto, event = values[Slot.PROTO], values[Slot.FIREWALL_EVENT]
    is_tcp = proto == TCP
    is_two_way = values.has(Slot.DST_BYTES, Slot.DST_PACKETS)
    # A firewall event without counters also has the initiator as its source.
    is_event_only = values.has(Slot.FIREWALL_EVENT) & ~values.has(*_COUNTERS)
    is_denied = event == DENIED
    is_late = is_denied & (values[Slot.FIREWALL_DETAIL] == _NOT_A_SYN)
    opened = is_tcp & (from_initiator | is_event_only) & ~is_late
    columns = {
        "start": start,
        "duration": duration / 1e6,
        **_build_addresses(values),
        **_build_ports(batch, values),
        "proto": PROTOCOLS.gather(proto),
        **_build_counters(values, "src", is_tcp),
        **_build_counters(values, "dst", is_tcp),
        "origin_id": mask_values(values[Slot.FLOW_ID].view(np.uint64), values.has(Slot.FLOW_ID)),
        "one_way": ~is_two_way & ~is_event_only,
        "opened": opened,
        "continues": opened & np.isin(event, (DELETED, UPDATED)),
        # Cisco ASA's updates have delta counters, and its teardown has totals.
        "totals": np.isin(element, protocol.TOTAL_BYTES) | (from_initiator & (event == DELETED)),
        "sampling": mask_values(rates, rates > 1),
        "observer": _hash_observers(batch, values),
    }
    frame = pl.DataFrame(columns).with_columns(
        packets=pl.col("src_packets") + pl.col("dst_packets"),
        byte_layer=pl.when(pl.Series(np.isin(element, protocol.FRAME_BYTES)))
        .then(pl.lit("frame"))
        .otherwise(pl.lit("ip")),
    )
    # Some exporters put a biflow's lower address first, even if only the other side sent packets.
    is_reversed = (
        (pl.col("src_packets") == 0) & (pl.col("dst_packets") > 0) & ~pl.Series(from_initiator)
    )
    frame = conform_to_schema(frame, RECORD_SCHEMA)
    if values.has(*_NAT_ADDRESSES).any():
        frame = reverse_nat(frame, _build_nat_endpoints(values))
    if (is_payload := element == protocol.INITIATOR_BYTES).any():
        frame = add_header_bytes(frame, pl.lit(pl.Series(is_payload)))
    if is_denied.any():
        flags = pl.when(pl.lit(pl.Series(is_late)) & IS_TCP).then(pl.lit(ACK, pl.UInt8))
        frame = frame.with_columns(src_flags=pl.coalesce(flags, "src_flags"))
        frame = convert_denials_to_attempts(frame, pl.lit(pl.Series(is_denied)))
    if (rates > 1).any():
        frame = scale_sampled_counts(frame)
    if not is_two_way.any():
        return frame
    # An ICMP reply keeps its type in `src_port`, by which joining identifies the client.
    src_port = pl.when(IS_ICMP).then(frame["src_port"]).otherwise("src_port")
    return swap_endpoints(frame, is_reversed).with_columns(src_port=src_port)


def _sum_by_set(batch: Sequence[MatchedSet], weights: np.ndarray) -> list[float]:
    set_starts = np.cumsum([0, *(item.record_count for item in batch[:-1])])
    return list(np.add.reduceat(weights, set_starts, dtype=float).tolist())


def _infer_reverse_counters(batch: Sequence[MatchedSet], values: SlotValues) -> None:
    """Use the OUT counters as DST counters for templates whose records indicate that meaning."""
    is_ambiguous = values.has(Slot.OUT_BYTES) & ~values.has(Slot.DST_BYTES)
    if not is_ambiguous.any():
        return
    sent = values[Slot.SRC_BYTES], values[Slot.SRC_PACKETS]
    packets = np.where(values.has(Slot.OUT_PACKETS), values[Slot.OUT_PACKETS], sent[1])
    votes = compute_reply_votes(sent, (values[Slot.OUT_BYTES], packets), values[Slot.PROTO] == TCP)
    for item, vote in zip(batch, _sum_by_set(batch, votes), strict=True):
        item.template.reply_votes += vote
    is_reverse = repeat_per_record(batch, [item.template.reply_votes > 0 for item in batch]) > 0
    is_reverse &= is_ambiguous
    values.copy(Slot.OUT_BYTES, Slot.DST_BYTES, is_reverse)
    values.copy(Slot.OUT_PACKETS, Slot.DST_PACKETS, is_reverse)


def _hash_observers(batch: Sequence[MatchedSet], values: SlotValues) -> IntArray:
    state = repeat_per_record(batch, [item.observer for item in batch])
    for slot in (Slot.DIRECTION, Slot.INTERFACE, Slot.VLAN):
        state = (state * _HASH_MULTIPLIER + values[slot]) % _U32_RANGE
    return state


def _build_nat_endpoints(values: SlotValues) -> pl.DataFrame:
    columns: dict[str, pl.Series] = {}
    for side in ("src", "dst"):
        names = ("4", "6_HIGH", "6_LOW", "_PORT")
        ipv4, high, low, port = (values[Slot[f"NAT_{side.upper()}{name}"]] for name in names)
        words = {f"{side}_high": high, f"{side}_low": np.where(high, low, ipv4 | MAPPED_IPV4)}
        columns |= {f"{side}_ip": format_addresses(words, side), f"{side}_port": pl.Series(port)}
    return pl.DataFrame(columns)


def _build_addresses(values: SlotValues) -> dict[str, pl.Series]:
    """A template may have both IPv4 and IPv6 fields, and leave one pair zero."""
    has_ipv4 = values.has(Slot.SRC4) & values.has(Slot.DST4)
    ipv4_unused = (values[Slot.SRC4] | values[Slot.DST4] == 0) | (values[Slot.IP_VERSION] == 6)
    ipv6 = values.has(Slot.SRC6_LOW) & values.has(Slot.DST6_LOW) & (ipv4_unused | ~has_ipv4)
    words = {}
    for side in ("src", "dst"):
        ipv4, high, low = (values[Slot[side.upper() + n]] for n in ("4", "6_HIGH", "6_LOW"))
        words[f"{side}_high"] = np.where(ipv6, high, 0)
        words[f"{side}_low"] = np.where(ipv6, low, ipv4 | MAPPED_IPV4)
    return {f"{side}_ip": format_addresses(words, side) for side in ("src", "dst")}


def _build_ports(batch: Sequence[MatchedSet], values: SlotValues) -> dict[str, pl.Series]:
    """ICMP's type and code are in separate fields, in one packed field, or in a port field."""
    proto, src_port, dst_port = values[Slot.PROTO], values[Slot.SRC_PORT], values[Slot.DST_PORT]
    is_icmp, has_ports = np.isin(proto, (ICMP, ICMP6)), np.isin(proto, _PORT_PROTOCOLS)
    icmp_type = values[Slot.ICMP4_TYPE] | values[Slot.ICMP6_TYPE]
    code = values[Slot.ICMP4_CODE] | values[Slot.ICMP6_CODE]
    packed = icmp_type << 8 | code | values[Slot.ICMP4] | values[Slot.ICMP6]
    has_type_field = values.has(Slot.ICMP4_TYPE, Slot.ICMP6_TYPE)
    indices = np.flatnonzero(is_icmp & ~has_type_field & (packed == 0))
    packed[indices] = decode_icmp_ports(src_port[indices], dst_port[indices])
    is_reply_only = values.has(Slot.REPLY_ICMP) & (values[Slot.SRC_PACKETS] == 0)
    packed = np.where(is_reply_only, values[Slot.REPLY_ICMP], packed)
    # Zero is an echo reply only from an exporter that has reported some other type.
    for item, typed_count in zip(batch, _sum_by_set(batch, is_icmp & (packed > 0)), strict=True):
        item.template.has_icmp_types |= typed_count > 0
    has_type = repeat_per_record(batch, [item.template.has_icmp_types for item in batch]) > 0
    has_type = is_icmp & (has_type | has_type_field)
    # ICMPv6 has no type 0, and softflowd leaves the reverse type zero.
    has_type &= (packed > 0) | ((proto == ICMP) & ~is_reply_only)
    has_src = has_type | (has_ports & values.has(Slot.SRC_PORT))
    has_dst = has_type | (has_ports & values.has(Slot.DST_PORT))
    return {
        "src_port": mask_values(np.where(is_icmp, packed >> 8, src_port), has_src),
        "dst_port": mask_values(np.where(is_icmp, packed & 255, dst_port), has_dst),
    }


def _build_counters(values: SlotValues, side: str, is_tcp: Mask) -> dict[str, pl.Series]:
    """Return the columns for what `side` sent. In a one-way record, "dst" sent nothing."""
    size, packets, flags, tos = (
        Slot[f"{side.upper()}_{name}"] for name in ("BYTES", "PACKETS", "FLAGS", "TOS")
    )
    is_silent = values.has(*_COUNTERS) & (values[size] == 0) & (values[packets] == 0)
    one_way = ~values.has(Slot.DST_BYTES, Slot.DST_PACKETS)
    has_size = values.has(size) | (one_way & values.has(Slot.SRC_BYTES))
    has_packets = values.has(packets) | (one_way & values.has(Slot.SRC_PACKETS))
    # Exporters that do not collect flags send zero.
    has_flags = (values[flags] != 0) | (is_silent & has_packets)
    return {
        f"{side}_bytes": mask_values(values[size], has_size),
        f"{side}_packets": mask_values(values[packets], has_packets),
        f"{side}_flags": mask_values(values[flags] & 255, is_tcp & has_flags),
        f"{side}_tos": mask_values(values[tos], values.has(tos) & ~is_silent),
    }
