"""Builders of synthetic NetFlow and IPFIX datagrams, for tests and benchmarks.

A field is (element, bytes) or (element, bytes, enterprise).
"""

import struct
from ipaddress import ip_address

import numpy as np
from packets import CLIENT, SERVER, T0

VARIABLE, REVERSE = 0xFFFF, 29305
UPTIME = 10_000_000
FIVE_TUPLE_FIELDS = [(8, 4), (12, 4), (7, 2), (11, 2), (4, 1)]
BASIC_FIELDS = [*FIVE_TUPLE_FIELDS, (1, 4), (2, 4)]


def build_message(version, *sets, sequence=0, domain=0, exported=T0, uptime=UPTIME, count=None):
    body = b"".join(sets)
    if version == 9:
        return (
            struct.pack(">HHIIII", 9, count or len(sets), uptime, exported, sequence, domain) + body
        )
    return struct.pack(">HHIII", 10, 16 + len(body), exported, sequence, domain) + body


def build_set(set_id, *parts):
    body = b"".join(parts)
    return struct.pack(">HH", set_id, 4 + len(body)) + body


def build_template(version, fields, template_id=256, *, options=False):
    """Build a set with one template. With `options`, the first field is the scope."""
    header = struct.pack(">HH", template_id, len(fields))
    if options and version == 9:
        header = struct.pack(">HHH", template_id, 4, 4 * len(fields) - 4)
    elif options:
        header += struct.pack(">H", 1)
    specifiers = (
        struct.pack(">HHI", element | 0x8000, size, *enterprise)
        if enterprise
        else struct.pack(">HH", element, size)
        for element, size, *enterprise in fields
    )
    return build_set(2 * (version == 10) + options, header, *specifiers)


def build_record(fields, *values):
    """Values are numbers, addresses as text, or bytes for a field of variable length."""
    parts = []
    for (_, size, *_), value in zip(fields, values, strict=True):
        if size == VARIABLE:
            long_prefix = b"\xff" + len(value).to_bytes(2)
            parts += [bytes([len(value)]) if len(value) < 255 else long_prefix, value]
        else:
            parts.append(
                ip_address(value).packed if isinstance(value, str) else value.to_bytes(size)
            )
    return b"".join(parts)


def build_basic_record(port=50000, size=300, packets=5):
    """Build a record of the BASIC fields."""
    return build_record(BASIC_FIELDS, CLIENT, SERVER, port, 443, 6, size, packets)


# Version 5's layout, as (name, element, type). The other versions describe the same by template.
_LAYOUT = [
    ("src", 8, ">u4"), ("dst", 12, ">u4"), ("hop", 15, ">u4"), ("in", 10, ">u2"),
    ("out", 14, ">u2"), ("packets", 2, ">u4"), ("bytes", 1, ">u4"), ("first", 22, ">u4"),
    ("last", 21, ">u4"), ("src_port", 7, ">u2"), ("dst_port", 11, ">u2"), ("pad", 210, "u1"),
    ("flags", 6, "u1"), ("proto", 4, "u1"), ("tos", 5, "u1"), ("boot", 160, ">u8"),
]  # fmt: skip
FLOW = np.dtype([(name, kind) for name, _, kind in _LAYOUT])
RECORDS_PER_DATAGRAM = 28


def generate_flows(count, seed=0, *, hosts=1000, servers=5000, seconds=60):
    """One-way TCP flows from 10.0.0.0/8 to 198.18.0.0/15, the last of which starts at T0 - 1."""
    rng, flows = np.random.default_rng(seed), np.zeros(count, FLOW)
    flows["src"] = int(ip_address("10.0.0.1")) + rng.integers(hosts, size=count)
    flows["dst"] = int(ip_address("198.18.0.1")) + rng.integers(servers, size=count)
    flows["src_port"], flows["dst_port"] = rng.integers(32768, 61000, count), 443
    flows["packets"] = rng.integers(1, 100, count)
    flows["bytes"] = flows["packets"] * rng.integers(40, 1500, count)
    flows["first"] = UPTIME - 1000 - np.linspace(1000 * seconds, 0, count).astype(int)
    flows["last"] = flows["first"] + rng.integers(1000, size=count)
    flows["flags"], flows["proto"], flows["boot"] = 0x1B, 6, T0 * 1000 - UPTIME
    return flows


def export_flows(version, flows, *, refresh=100):
    """Yield datagrams with consecutive sequence numbers, and a template every `refresh`."""
    template_set = build_template(
        version, [(name, np.dtype(kind).itemsize) for _, name, kind in _LAYOUT]
    )
    for number, start in enumerate(range(0, len(flows), RECORDS_PER_DATAGRAM)):
        chunk = flows[start : start + RECORDS_PER_DATAGRAM]
        if version == 5:
            yield struct.pack(">HHII4xI4x", 5, len(chunk), UPTIME, T0, start) + chunk.tobytes()
        else:
            sets = [template_set] * (number % refresh == 0) + [build_set(256, chunk.tobytes())]
            sequence = number if version == 9 else start
            yield build_message(version, *sets, sequence=sequence, count=len(chunk) + len(sets) - 1)
