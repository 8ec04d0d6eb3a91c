"""Builders of synthetic captures. A capture is a list of (seconds after T0, frame) pairs."""

import struct
from ipaddress import ip_address

from stoutflow.flows.schema import ACK, FIN, PSH, SYN

T0 = 1_700_000_000
CLIENT, SERVER = "192.0.2.1", "198.51.100.1"


def compute_checksum(data):
    total = sum(struct.unpack(f">{(len(data) + 1) // 2}H", data + b"\0" * (len(data) % 2)))
    return struct.pack(">H", -total % 0xFFFF)


def build_ip(src, dst, proto, body, *, tos=0, ttl=64, name=0, offset=0, more=False):
    """Build an IPv4 or IPv6 packet. `name` is the IP ID; `offset` or `more` makes a fragment."""
    endpoints = ip_address(src).packed + ip_address(dst).packed
    if ":" in src:
        if offset or more:
            proto, body = 44, struct.pack(">BxHI", proto, offset | more, name) + body
        return struct.pack(">IHBB", 6 << 28 | tos << 20, len(body), proto, ttl) + endpoints + body
    flags = more << 13 | offset // 8
    header = struct.pack(">BBHHHBB", 0x45, tos, 20 + len(body), name, flags, ttl, proto)
    return header + compute_checksum(header + endpoints) + endpoints + body


def _build_with_checksum(src, dst, proto, before, after, **options):
    endpoints = ip_address(src).packed + ip_address(dst).packed
    pseudo = endpoints + struct.pack(">HH", proto, len(before) + 2 + len(after))
    return build_ip(
        src, dst, proto, before + compute_checksum(pseudo + before + after) + after, **options
    )


def build_tcp(src, sport, dst, dport, flags, payload=b"", *, seq=0, ack=0, window=65535, **options):
    header = struct.pack(">HHIIBBH", sport, dport, seq % 2**32, ack % 2**32, 0x50, flags, window)
    return _build_with_checksum(src, dst, 6, header, b"\0\0" + payload, **options)


def build_udp(src, sport, dst, dport, payload=b"", **options):
    header = struct.pack(">HHH", sport, dport, 8 + len(payload))
    return _build_with_checksum(src, dst, 17, header, payload, **options)


def build_icmp(src, dst, icmp_type, code=0):
    return build_ip(src, dst, 58 if ":" in src else 1, struct.pack(">BB6x", icmp_type, code))


def build_ethernet(packet, ether_type=None):
    ether_type = ether_type or (0x0800 if packet[0] >> 4 == 4 else 0x86DD)
    return bytes.fromhex("020000000002020000000001") + struct.pack(">H", ether_type) + packet


def add_ethernet(packets):
    """Add an Ethernet header to each (time, IP packet) pair."""
    return [(at, build_ethernet(packet)) for at, packet in packets]


def build_tcp_session(
    at=0, messages=(b"ask", b"answer"), *, client=CLIENT, server=SERVER, sport=50000, dport=80,
    gap=0.01, mss=1460, isn=1000,
):  # fmt: skip
    """Build the frames of a TCP connection. `messages` alternate, starting with the client."""
    endpoints, seq, packets = [(client, sport), (server, dport)], [isn, 7 * isn], []

    def send(side, flags, payload=b""):
        numbers = {"seq": seq[side], "ack": seq[1 - side] if flags & ACK else 0}
        packet = build_tcp(*endpoints[side], *endpoints[1 - side], flags, payload, **numbers)
        packets.append((at + gap * len(packets), packet))
        seq[side] += len(payload) + bool(flags & (SYN | FIN))

    for side, flags in ((0, SYN), (1, SYN | ACK), (0, ACK)):
        send(side, flags)
    for turn, message in enumerate(messages):
        for start in range(0, len(message), mss):
            send(turn % 2, PSH | ACK, message[start : start + mss])
        send(1 - turn % 2, ACK)
    for side, flags in ((0, FIN | ACK), (1, FIN | ACK), (0, ACK)):
        send(side, flags)
    return add_ethernet(packets)


def build_pcap(frames, *, link_type=1, order="<", nano=False, snap=262144):
    ticks, magic = (10**9, 0xA1B23C4D) if nano else (10**6, 0xA1B2C3D4)
    parts = [struct.pack(order + "IHH8xII", magic, 2, 4, snap, link_type)]
    for at, frame in frames:
        time = divmod(T0 * ticks + round(at * ticks), ticks)
        parts += [struct.pack(order + "4I", *time, len(frame[:snap]), len(frame)), frame[:snap]]
    return b"".join(parts)


def build_pcapng_block(block_type, body, order="<"):
    """Pad `body`, and add the block type and both length fields."""
    body += bytes(-len(body) % 4)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", block_type) + size + body + size


def build_pcapng(frames, *, interfaces=((1, 6),), order="<", offset=0):
    """`interfaces` are (link type, resolution code). A frame may have an interface ID third."""
    parts = [
        build_pcapng_block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)
    ]
    for link_type, resolution in interfaces:
        body = struct.pack(order + "H6xHHB3xHHq4x", link_type, 9, 1, resolution, 14, 8, offset)
        parts.append(build_pcapng_block(1, body, order))
    for at, frame, *interface_ids in frames:
        interface_id = interface_ids[0] if interface_ids else 0
        resolution = interfaces[interface_id][1]
        ticks = 2 ** (resolution - 128) if resolution >= 128 else 10**resolution
        timestamp = divmod((T0 - offset) * ticks + round(at * ticks), 2**32)
        header = struct.pack(order + "5I", interface_id, *timestamp, len(frame), len(frame))
        parts.append(build_pcapng_block(6, header + frame, order))
    return b"".join(parts)
