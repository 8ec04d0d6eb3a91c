"""Decoding of IP and transport headers."""

import numpy as np
from numpy.typing import NDArray

from stoutflow.meter import layout, links
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel, mix_hash
from stoutflow.meter.layout import DECODED, ICMP, ICMP6, MAPPED_IPV4, TCP, UDP, Bytes, Rows
from stoutflow.meter.links import IPV4, read_be16, read_be32, read_be64

MAX_TUNNEL_DEPTH = 8
_MAX_OFFLOAD_BYTES = 1 << 20  # twice the limit of Linux's BIG TCP
_HOP_BY_HOP, _ROUTING, _FRAGMENT, _AUTHENTICATION, _NO_NEXT, _OPTIONS = 0, 43, 44, 51, 59, 60
_DCCP, _SCTP, _UDP_LITE = 33, 132, 136
_VLAN_TYPES = (0x8100, 0x88A8, 0x9100)  # those that libpcap's `vlan` matches
_MAX_VLAN_TAG_COUNT = 3


@kernel
def decode_packets(data: Bytes, packets: Rows, max_depth: int) -> None:
    """Fill in rows that hold only capture-record fields, entering up to `max_depth` tunnels."""
    data = borrow_array(data)
    for index in range(len(packets)):
        packet = packets[index]
        packet["ip"] = packet["transport"] = packet["payload"] = -1
        packet["src_port"] = packet["dst_port"] = -1
        if packet["status"] != DECODED:
            continue
        offset = int64(packet["frame"])
        end, wire_end = offset + packet["captured"], offset + packet["wire"]
        kind, offset = links.parse_link_layer(data, offset, end, int64(packet["link_type"]))
        for depth in range(max_depth + 1):
            kind, offset = links.find_ip_header(data, offset, end, kind)
            status = _validate_ip(data, offset, end, kind)
            if status != DECODED:
                # A tunnel without a valid inner IP packet stays a packet between its endpoints.
                packet["status"] = DECODED if depth else status
                break
            if packet["fragment"]:
                packet["fragment"] = layout.FIRST_OF_TUNNEL
            packet["ip"], packet["tunnels"] = offset, depth
            _parse_ip(data, offset, wire_end, packet)
            end = min(end, offset + packet["ip_length"])  # excludes padding
            offset = _skip_extensions(data, end, packet)
            _parse_transport(data, offset, end, packet)
            if packet["transport"] < 0:
                break
            kind, offset = links.parse_tunnel(data, offset, end, int64(packet["proto"]))


@inlined
def _validate_ip(data: Bytes, offset: int, end: int, kind: int) -> int:
    """Return the packet's status."""
    if kind < 0 and kind != links.INCOMPLETE:
        return layout.UNSUPPORTED_LINK if kind == links.UNSUPPORTED else layout.NOT_IP
    if kind < 0 or offset + (20 if kind == IPV4 else 40) > end:
        return layout.TRUNCATED
    first_byte = int64(data[offset])
    if kind != IPV4:
        return DECODED if first_byte >> 4 == 6 else layout.BAD_HEADER
    is_too_short = 0 < read_be16(data, offset + 2) < (first_byte & 15) * 4
    return layout.BAD_HEADER if is_too_short or not 0x45 <= first_byte <= 0x4F else DECODED


@inlined
def _parse_ip(data: Bytes, offset: int, wire_end: int, packet: np.void) -> None:
    # With segmentation offload, the captured header has a length of zero.
    wire_length = min(wire_end - offset, _MAX_OFFLOAD_BYTES)
    packet["version"] = data[offset] >> 4
    if packet["version"] == 4:
        length, flags = read_be16(data, offset + 2), read_be16(data, offset + 6)
        packet["ip_length"] = length if length else wire_length
        packet["tos"], packet["proto"] = data[offset + 1], data[offset + 9]
        packet["src_high"], packet["src_low"] = 0, MAPPED_IPV4 | read_be32(data, offset + 12)
        packet["dst_high"], packet["dst_low"] = 0, MAPPED_IPV4 | read_be32(data, offset + 16)
        packet["transport"] = offset + (int64(data[offset]) & 15) * 4
        datagram_id = read_be16(data, offset + 4) << 8 | int64(packet["proto"])
        _mark_fragment(packet, datagram_id, (flags & 0x1FFF) * 8, flags & 0x2000)
    else:
        length = read_be16(data, offset + 4)
        packet["tos"], packet["proto"] = read_be16(data, offset) >> 4, data[offset + 6]
        packet["ip_length"] = 40 + length if length or packet["proto"] == _NO_NEXT else wire_length
        src, dst, packet["transport"] = offset + 8, offset + 24, offset + 40
        packet["src_high"], packet["src_low"] = read_be64(data, src), read_be64(data, src + 8)
        packet["dst_high"], packet["dst_low"] = read_be64(data, dst), read_be64(data, dst + 8)


@inlined
def _skip_extensions(data: Bytes, end: int, packet: np.void) -> int:
    """Return the offset of the transport header, and set `proto` to its protocol."""
    offset, first_proto = int64(packet["transport"]), packet["proto"]
    while offset + 8 <= end and not packet["fragment_offset"]:
        proto, word_count = packet["proto"], int64(data[offset + 1])
        if proto == _AUTHENTICATION:
            size = 8 + 4 * word_count
        elif packet["version"] == 4:
            break
        elif proto in (_HOP_BY_HOP, _ROUTING, _OPTIONS):
            size = 8 + 8 * word_count
        elif proto == _FRAGMENT:
            size, flags = 8, read_be16(data, offset + 2)
            _mark_fragment(packet, read_be32(data, offset + 4), flags & 0xFFF8, flags & 1)
        else:
            break
        packet["proto"], offset = data[offset], offset + size
    packet["has_extensions"] = packet["proto"] != first_proto
    return offset


@inlined
def _mark_fragment(packet: np.void, datagram_id: int, offset: int, has_more: int) -> None:
    if offset or has_more:
        packet["fragment"] = layout.LATER_FRAGMENT if offset else layout.FIRST_FRAGMENT
        packet["fragment_offset"] = offset
        state = mix_hash(mix_hash(datagram_id, packet["src_high"]), packet["src_low"])
        packet["datagram"] = mix_hash(mix_hash(state, packet["dst_high"]), packet["dst_low"])


@inlined
def _parse_transport(data: Bytes, offset: int, end: int, packet: np.void) -> None:
    proto, header_size = -1 if packet["fragment_offset"] else int64(packet["proto"]), 0
    packet["src_port"] = packet["dst_port"] = -1
    packet["transport"] = offset if offset <= end and proto >= 0 else -1
    if proto in (TCP, UDP, _SCTP, _DCCP, _UDP_LITE):
        header_size = 20 if proto == TCP else 8 if proto in (UDP, _UDP_LITE) else 0
        if offset + 4 <= end:
            packet["src_port"], packet["dst_port"] = (
                read_be16(data, offset),
                read_be16(data, offset + 2),
            )
        if proto == TCP and offset + 14 <= end:
            header_size = max(20, (read_be16(data, offset + 12) >> 12) * 4)
            packet["seq"], packet["ack"] = read_be32(data, offset + 4), read_be32(data, offset + 8)
            packet["flags"], packet["tcp_header"] = data[offset + 13], header_size
    elif proto in (ICMP, ICMP6):
        header_size = 8
        if offset + 2 <= end:
            packet["src_port"], packet["dst_port"] = data[offset], data[offset + 1]
    offset += header_size
    packet["payload"] = offset if offset <= end else -1
    packet["payload_length"] = max(0, packet["ip"] + packet["ip_length"] - offset)
    packet["payload_captured"] = max(0, end - offset)


@kernel
def scan_encapsulation(
    data: Bytes, packets: Rows, ip_offsets: NDArray[np.int64]
) -> tuple[int, int, bool, bool, bool]:
    """Write `8 * offset + version` to `ip_offsets` for each IP header behind extra headers.

    Return their count, the most VLAN tags on a frame, and whether any packet has another
    encapsulation, is a fragment, or has extension headers.
    """
    count = max_tag_count = 0
    is_encapsulated = has_fragments = has_extensions = False
    for index in range(len(packets)):
        packet = packets[index]
        if packet["status"] != DECODED and packet["status"] != layout.DUPLICATE:
            continue
        has_fragments |= packet["fragment"] > 0
        has_extensions |= packet["has_extensions"]
        frame, link_type = int64(packet["frame"]), packet["link_type"]
        offset = packet["ip"] - frame
        # Ethernet, and the two versions of Linux cooked capture.
        size = (
            14 if link_type == 1 else 16 if link_type == 113 else 20 if link_type == 276 else offset
        )
        if offset == size and not packet["tunnels"]:
            continue
        ip_offsets[count], count = 8 * offset + packet["version"], count + 1
        tag_count = (offset - size) // 4
        is_vlan = link_type == 1 and offset % 4 == 2 and tag_count <= _MAX_VLAN_TAG_COUNT
        for tag in range(tag_count if is_vlan else 0):
            is_vlan &= read_be16(data, frame + 12 + 4 * tag) in _VLAN_TYPES
        max_tag_count = max(max_tag_count, tag_count if is_vlan else 0)
        is_encapsulated |= not is_vlan
    return count, max_tag_count, is_encapsulated, has_fragments, has_extensions
