"""A packet that was captured twice counts once, and a retransmitted one counts twice."""

import struct
import subprocess
from ipaddress import ip_address

import numpy as np
import pytest
from messages import RESOLVER, build_client_hello, build_dns_exchange, build_dns_query
from packets import (
    CLIENT,
    SERVER,
    add_ethernet,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    build_tcp,
    build_tcp_session,
    build_udp,
)
from read.samples import read_tables
from wireshark import require_program

from stoutflow.features.asnm import connections
from stoutflow.flows.schema import ACK, RST, SYN
from stoutflow.meter import packets as packets_module
from stoutflow.meter.duplicates import HISTORY_SIZE, DuplicateDetector
from stoutflow.meter.layout import DECODED, DUPLICATE

REASON = "packet is a copy of one that was captured before"
V6 = {"client": "2001:db8::1", "server": "2001:db8::2"}
DATAGRAM = build_udp(CLIENT, 5000, SERVER, 53, bytes(range(250)) * 4)[20:]
TRAFFIC = [
    *build_tcp_session(0, [build_client_hello(b"a.example", 1800), bytes(3000)]),
    *build_tcp_session(1, **V6),
    *build_dns_exchange(b"b.example", SERVER, at=2),
    *add_ethernet([(3, build_ip(CLIENT, SERVER, 17, DATAGRAM[:800], name=1, more=True))]),
    *add_ethernet([(3, build_ip(CLIENT, SERVER, 17, DATAGRAM[800:], name=1, offset=800))]),
]


def add_vlan_tag(frame):
    return frame[:12] + b"\x81\0\0\x07" + frame[12:]


def simulate_routing(frame):
    """Change the MAC addresses, TTL, type of service and header checksum."""
    changed = bytearray(b"\x02" * 12 + frame[12:])
    for offset in (15, 22, 24) if frame[14] >> 4 == 4 else (15, 21):
        changed[offset] ^= 0x20
    return bytes(changed)


def offload_checksum(frame):
    """Replace the TCP or UDP checksum, as before the network card computes it."""
    proto, transport = (frame[23], 34) if frame[14] >> 4 == 4 else (frame[20], 54)
    if frame[14] >> 4 == 4 and frame[20:22] != bytes(2):  # a fragment
        return frame
    offset = transport + (16 if proto == 6 else 6)
    return frame[:offset] + b"\x12\x34" + frame[offset + 2 :]


def mirror_over_gre(frame):
    return build_ethernet(build_ip("10.9.0.1", "10.9.0.2", 47, b"\0\0\x65\x58" + frame))


def duplicate_frames(frames, transform=bytes, lag=2e-5):
    return sorted([*frames, *((at + lag, transform(f)) for at, f in frames)], key=lambda f: f[0])


def count_unique_packets(tmp_path, content):
    """Return the number of packets that are not duplicates."""
    (tmp_path / "x").write_bytes(content)
    blocks = map(DuplicateDetector().mark, packets_module.packets_of([tmp_path / "x"]))
    return sum(int((block.packets["status"] == DECODED).sum()) for block in blocks)


@pytest.mark.parametrize(
    "transform", [bytes, add_vlan_tag, simulate_routing, offload_checksum, mirror_over_gre]
)
@pytest.mark.parametrize("lag", [0, 0.045])
def test_duplicated_capture_yields_same_flows(metered, monkeypatch, transform, lag):
    monkeypatch.setattr(packets_module, "BLOCK_ROWS", 7)
    flows, ledger = metered(build_pcap(duplicate_frames(TRAFFIC, transform, lag)))
    assert flows.equals(metered(build_pcap(TRAFFIC))[0])
    assert {reason: (e.count, e.damaged) for reason, e in ledger.reasons.items()} == {
        REASON: (len(TRAFFIC), False)
    }
    assert not ledger.warnings


def test_names_and_asnm_features_ignore_duplicates(tmp_path):
    def read_names_and_features(frames):
        (path := tmp_path / "x").write_bytes(build_pcap(frames))
        return read_tables([path])[1].rows(), connections(path).rows()

    events, features = read_names_and_features(TRAFFIC)
    assert (len(events), len(features)) == (3, 2)
    assert read_names_and_features(duplicate_frames(TRAFFIC)) == (events, features)


def test_six_observations_on_a_router_count_once(tmp_path):
    observations = [
        (at, observed) for at, f in TRAFFIC for observed in [f] * 3 + [simulate_routing(f)] * 3
    ]
    assert count_unique_packets(tmp_path, build_pcap(observations)) == len(TRAFFIC)


def test_duplicates_match_across_consecutively_written_interfaces(tmp_path):
    raw = [(at - 0.001, frame[14:], 1) for at, frame in TRAFFIC]
    content = build_pcapng(TRAFFIC + raw, interfaces=[(1, 6), (101, 6)])
    assert count_unique_packets(tmp_path, content) == len(TRAFFIC)


@pytest.mark.parametrize("snap", [84, 96])
def test_duplicates_match_when_vlan_tag_reduces_captured_bytes(tmp_path, snap):
    assert count_unique_packets(
        tmp_path, build_pcap(duplicate_frames(TRAFFIC, add_vlan_tag), snap=snap)
    ) == len(TRAFFIC)


def test_syn_with_clamped_mss_is_duplicate(tmp_path):
    header = struct.pack(">HHIIBBH4x", 50000, 80, 1, 0, 0x60, SYN, 9)
    syns = [
        (0, build_ip(CLIENT, SERVER, 6, header + b"\2\4" + mss.to_bytes(2))) for mss in (1460, 1452)
    ]
    assert count_unique_packets(tmp_path, build_pcap(add_ethernet(syns))) == 1


def build_segment(flags=ACK, payload=b"data", **options):
    return build_tcp(CLIENT, 50000, SERVER, 80, flags, payload, **options)


def build_query(**options):
    return build_udp(CLIENT, 50053, RESOLVER, 53, build_dns_query(b"a.example"), **options)


RETRANSMISSIONS = {
    "fast retransmission": [(0, build_segment(name=1)), (0.0001, build_segment(name=2))],
    "the same without an IP ID": [(0, build_segment()), (0.005, build_segment())],
    "after a time-out, with the same IP ID": [
        (0, build_segment(name=1)),
        (0.2, build_segment(name=1)),
    ],
    "repeated SYN": [(at, build_segment(SYN, b"")) for at in (0, 0.5, 1)],
    "duplicate ACKs": [(0, build_segment(ACK, b""))] * 3,
    "a burst of resets": [(0, build_segment(RST, b""))] * 3,
    "query repeated at once": [(0, build_query(name=1)), (0, build_query(name=2))],
    "query repeated without an IP ID": [(0, build_query()), (0.1, build_query())],
    "a steady stream": [(n / 100, build_query()) for n in range(20)],
    "any one byte of data differs": [
        (0, build(bytes(n) + b"\x80" + bytes(98 - n)))
        for build in (
            lambda data: build_segment(ACK, data),
            lambda data: build_udp(CLIENT, 1, SERVER, 2, data),
        )
        for n in range(99)
    ],
}


@pytest.mark.parametrize("name", RETRANSMISSIONS)
def test_retransmissions_are_not_duplicates(tmp_path, name):
    frames = add_ethernet(RETRANSMISSIONS[name])
    assert count_unique_packets(tmp_path, build_pcap(frames)) == len(frames)
    if name != "any one byte of data differs":  # exceeds the hash chain limit
        assert count_unique_packets(
            tmp_path, build_pcap(duplicate_frames(frames, simulate_routing))
        ) == len(frames)


def test_truncated_datagrams_differ_by_checksum(tmp_path):
    frames = add_ethernet(
        (0, build_udp(V6["client"], 1, V6["server"], 2, bytes([n]) * 99)) for n in range(9)
    )
    assert count_unique_packets(tmp_path, build_pcap(duplicate_frames(frames), snap=62)) == 9


@pytest.mark.parametrize("gap", [0, 0.01])
def test_flood_of_identical_packets_loses_only_three(tmp_path, gap):
    assert (
        count_unique_packets(
            tmp_path, build_pcap(add_ethernet((n * gap, build_query(name=1)) for n in range(500)))
        )
        == 497
    )


def test_history_holds_latest_packets(tmp_path):
    (tmp_path / "x").write_bytes(build_pcap(add_ethernet([(0, build_query(name=1))])))
    (block,) = packets_module.packets_of([tmp_path / "x"])
    for other_count, status in ((HISTORY_SIZE - 2, DUPLICATE), (HISTORY_SIZE - 1, DECODED)):
        packets = block.packets.repeat(other_count + 2)
        packets["src_low"][1:-1] += 1 + np.arange(other_count)
        DuplicateDetector().mark(type(block)(block.data, packets, "x", 1))
        assert packets["status"].tolist() == [DECODED] * (other_count + 1) + [status]


def test_two_short_overlapping_files_count_once(metered):
    flows, ledger = metered(*(build_pcap(build_tcp_session(at)) for at in (0, 0.001)))
    assert (flows["packets"].to_list(), ledger.warnings) == ([10], [])


LONG_TRAFFIC = sorted(
    [
        *build_tcp_session(0, [b"ask", b"answer"] * 9, gap=20),
        *build_tcp_session(5, sport=50001, gap=20),
    ]
    + [frame for n in range(9) for frame in build_dns_exchange(b"b.example", SERVER, at=1 + 90 * n)]
)


def rotate_capture(frames, seconds):
    periods = sorted({at // seconds for at, _ in frames})
    return [build_pcap([f for f in frames if f[0] // seconds == period]) for period in periods]


@pytest.mark.parametrize("seconds", [10_000, 300])
@pytest.mark.parametrize("skew", [0.001, 2])
def test_files_of_two_taps_count_once(metered, seconds, skew):
    skewed = [(at + skew, frame) for at, frame in LONG_TRAFFIC]
    flows, ledger = metered(
        *rotate_capture(LONG_TRAFFIC, seconds), *rotate_capture(skewed, seconds)
    )
    assert flows.equals(metered(build_pcap(LONG_TRAFFIC))[0])
    assert ledger.joining.copies and not ledger.warnings


def test_file_per_direction_yields_complete_flows(metered):
    client = ip_address(CLIENT).packed
    directions = (
        [f for f in LONG_TRAFFIC if (f[1][26:30] == client) == is_outbound]
        for is_outbound in (True, False)
    )
    assert metered(*map(build_pcap, directions))[0].equals(metered(build_pcap(LONG_TRAFFIC))[0])


def test_exceeding_open_tap_limit_loses_no_packets(metered):
    files = [build_pcap(build_tcp_session(n / 100, sport=50000 + n, gap=1)) for n in range(20)]
    assert metered(*files)[0]["packets"].to_list() == [10] * 20


def test_public_tunnel_counts_once_when_inner_packet_is_duplicate(metered):
    inner = build_udp("10.0.0.1", 5000, "10.0.0.2", 53, b"x", name=1)
    outer = build_ip("10.0.0.7", SERVER, 4, inner, name=2)
    flows, _ = metered(build_pcap(duplicate_frames(add_ethernet([(0, inner), (0.001, outer)]))))
    assert flows.select("dst_ip", "packets").rows() == [("10.0.0.2", 1), (SERVER, 1)]


@pytest.mark.parametrize("name", ["apps/dropbox.pcap", "formats/ipv4_fragments.pcap"])
def test_real_duplicates_match_editcap(data, tmp_path, metered, name):
    path, deduplicated = data / "captures" / name, tmp_path / "single"
    subprocess.run([require_program("editcap"), "-w", "0.05", path, deduplicated], check=True)
    (flows, ledger), (expected, expected_ledger) = (
        metered(path.read_bytes()),
        metered(deduplicated.read_bytes()),
    )
    assert flows.equals(expected)
    assert REASON in set(ledger.reasons) - set(expected_ledger.reasons)
