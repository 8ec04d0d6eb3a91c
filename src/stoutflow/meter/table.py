"""The table of open flows, its timeouts, which agree with `flows.join`, and its records."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.flows.direction import ICMP_REQUEST_OF
from stoutflow.flows.schema import ACK, FIN, RECORD_SCHEMA, RST, SYN, conform_to_schema
from stoutflow.meter.jit import inlined, int64, kernel, mix_hash
from stoutflow.meter.layout import (
    DECODED,
    ICMP,
    ICMP6,
    PROTOCOLS,
    SECOND,
    TCP,
    Rows,
    format_addresses,
    mask_values,
)

# Open addressing. A slot holds a row number plus one. The size is a power of two above the table's.
HashIndex = NDArray[np.int32]

# Joining treats datagrams 60 s apart as two flows, and a SYN within 65 s as a retry.
DATAGRAM_TIMEOUT_NS = 60 * SECOND
SYN_TIMEOUT_NS = 65 * SECOND
# These three only decide when a record is emitted: joining merges a flow's records again.
TCP_TIMEOUT_NS = 300 * SECOND
CLOSED_TIMEOUT_NS = 5 * SECOND
ACTIVE_TIMEOUT_NS = 1800 * SECOND

_SUPERSEDED = -(1 << 62)  # the deadline of a flow whose five-tuple another flow has reused

# Pairs are indexed by side: 0 is the `src` of the record's first packet, and 1 its `dst`.
FLOW = np.dtype(
    [
        *((name, "i8") for name in ("src_high", "src_low", "dst_high", "dst_low")),
        *((name, "i8") for name in ("hash", "start", "last", "deadline")),
        ("packets", "i8", 2),
        ("bytes", "i8", 2),
        ("syn_seq", "i8"),  # the sequence number of the client's SYN; -1 if unknown
        ("src_port", "i4"),  # as in the key: an ICMP reply has its request's type
        ("dst_port", "i4"),
        ("icmp_type", "i2"),
        ("icmp_code", "i2"),
        ("flags", "u1", 2),
        ("tos", "u1", 2),
        ("proto", "u1"),
        ("initiator", "u1"),  # the side that opened the connection, or else sent first
        ("has_flags", "?"),
        ("continues", "?"),
    ],
    align=True,
)

_ICMP_REQUEST_TYPES = np.array([ICMP_REQUEST_OF.get(kind, kind) for kind in range(256)])


@kernel
def update_flows(packets: Rows, flows: Rows, flow_count: int, index: HashIndex, seed: int) -> int:
    """Add `packets` to `flows`, which needs a zeroed row for each. Return the new `flow_count`."""
    for number in range(len(packets)):
        packet = packets[number]
        if packet["status"] != DECODED:
            continue
        src_port, dst_port = int64(packet["src_port"]), int64(packet["dst_port"])
        if (packet["proto"] == ICMP or packet["proto"] == ICMP6) and src_port >= 0:
            src_port = dst_port = _ICMP_REQUEST_TYPES[src_port]
        src = mix_hash(mix_hash(mix_hash(seed, packet["src_high"]), packet["src_low"]), src_port)
        dst = mix_hash(mix_hash(mix_hash(seed, packet["dst_high"]), packet["dst_low"]), dst_port)
        key = mix_hash(src + dst, int64(packet["proto"]))  # the same for both directions
        slot, side, row = key & len(index) - 1, -1, -1
        while index[slot]:
            row = index[slot] - 1
            side = _get_sender_side(flows[row], packet, src_port, dst_port)
            if side >= 0:
                break
            slot = slot + 1 & len(index) - 1
        is_new = side < 0 or _starts_new_flow(flows[row], packet, side)
        if is_new or packet["time"] - flows[row]["start"] > ACTIVE_TIMEOUT_NS:
            if side >= 0:
                flows[row]["deadline"] = _SUPERSEDED
            row, side, flow_count = flow_count, 0, flow_count + 1
            index[slot], flow = flow_count, flows[row]
            flow["src_high"], flow["src_low"] = packet["src_high"], packet["src_low"]
            flow["dst_high"], flow["dst_low"] = packet["dst_high"], packet["dst_low"]
            flow["src_port"], flow["dst_port"], flow["proto"] = src_port, dst_port, packet["proto"]
            flow["hash"], flow["syn_seq"], flow["continues"] = key, -1, not is_new
            flow["start"] = packet["time"] + 1
        _add_packet(flows[row], packet, side)
    return flow_count


@kernel
def index_flows(flows: Rows, index: HashIndex) -> None:
    """Insert `flows`, whose five-tuples are distinct, into an empty `index`."""
    for row in range(len(flows)):
        slot = flows[row]["hash"] & len(index) - 1
        while index[slot]:
            slot = slot + 1 & len(index) - 1
        index[slot] = row + 1


@inlined
def _get_sender_side(flow: np.void, packet: np.void, src_port: int, dst_port: int) -> int:
    """Return the side of `flow` that sent `packet`, or -1 if it belongs to another flow."""
    if flow["proto"] != packet["proto"]:
        return -1
    side_0 = flow["src_low"], int64(flow["src_port"]), flow["src_high"]
    side_1 = flow["dst_low"], int64(flow["dst_port"]), flow["dst_high"]
    src = packet["src_low"], src_port, packet["src_high"]
    dst = packet["dst_low"], dst_port, packet["dst_high"]
    return 0 if src == side_0 and dst == side_1 else 1 if src == side_1 and dst == side_0 else -1


@inlined
def _starts_new_flow(flow: np.void, packet: np.void, side: int) -> bool:
    time = packet["time"]
    if time > flow["deadline"] or time < flow["start"] - DATAGRAM_TIMEOUT_NS:
        return True
    if packet["flags"] & (SYN | ACK) != SYN:
        return False
    sender, receiver = flow["flags"][side], flow["flags"][1 - side]
    is_retry = sender & (SYN | ACK) == SYN
    is_simultaneous = sender == 0 and receiver & (SYN | ACK) == SYN
    is_reordered = time < flow["start"] and not sender & SYN
    is_repeated = packet["seq"] == flow["syn_seq"] and not (sender | receiver) & (FIN | RST)
    return not (is_retry or is_simultaneous or is_reordered or is_repeated)


@inlined
def _add_packet(flow: np.void, packet: np.void, side: int) -> None:
    time, flags = packet["time"], packet["flags"]
    if time < flow["start"]:
        flow["start"] = time
        flow["icmp_type"], flow["icmp_code"] = packet["src_port"], packet["dst_port"]
        if flow["syn_seq"] < 0:
            flow["initiator"] = side
    if flags & SYN and not flags & RST and flow["syn_seq"] < 0:
        if flags & ACK:
            flow["initiator"], flow["syn_seq"] = 1 - side, int64(packet["ack"]) - 1 & 0xFFFFFFFF
        else:
            flow["initiator"], flow["syn_seq"] = side, packet["seq"]
    if not flow["packets"][side]:
        flow["tos"][side] = packet["tos"]
    flow["packets"][side] += 1
    flow["bytes"][side] += packet["ip_length"]
    flow["flags"][side] |= flags
    flow["has_flags"] |= packet["tcp_header"] > 0
    flow["last"] = max(flow["last"], time)
    timeout = DATAGRAM_TIMEOUT_NS
    if flow["proto"] == TCP:
        client, server = flow["flags"][flow["initiator"]], flow["flags"][1 - flow["initiator"]]
        is_closed = client & server & FIN or (client | server) & RST
        timeout = CLOSED_TIMEOUT_NS if is_closed else TCP_TIMEOUT_NS
        timeout = SYN_TIMEOUT_NS if client & (SYN | ACK) == SYN else timeout
    flow["deadline"] = flow["last"] + timeout


def build_records(flows: Rows) -> pl.DataFrame:
    """Convert `flows` to RECORD_SCHEMA, with each flow's initiator as `src`."""
    start, last = flows["start"] // 1000, flows["last"] // 1000
    columns = {
        "start": start,
        "duration": (last - start) / 1e6,
        "proto": PROTOCOLS.gather(flows["proto"].astype(np.uint32)),
        "packets": flows["packets"][:, 0] + flows["packets"][:, 1],
        "opened": flows["syn_seq"] >= 0,
        "continues": flows["continues"].copy(),
    }
    is_icmp = np.isin(flows["proto"], (ICMP, ICMP6))
    for side, icmp_field in (("src", "icmp_type"), ("dst", "icmp_code")):
        is_side_1 = flows["initiator"] == (side == "src")
        high, low, port = (
            np.where(is_side_1, flows[f"dst_{name}"], flows[f"src_{name}"])
            for name in ("high", "low", "port")
        )
        packet_count, byte_count, tos, flags = (
            np.where(is_side_1, flows[name][:, 1], flows[name][:, 0])
            for name in ("packets", "bytes", "tos", "flags")
        )
        port = np.where(is_icmp, flows[icmp_field], port)
        columns |= {
            f"{side}_ip": format_addresses({"src_high": high, "src_low": low}, "src"),
            f"{side}_port": mask_values(port, port >= 0),
            f"{side}_packets": packet_count,
            f"{side}_bytes": byte_count,
            f"{side}_tos": mask_values(tos, packet_count > 0),
            f"{side}_flags": mask_values(flags, flows["has_flags"]),
        }
    records = pl.DataFrame(columns).with_columns(byte_layer=pl.lit("ip"), one_way=False)
    return conform_to_schema(records, RECORD_SCHEMA)
