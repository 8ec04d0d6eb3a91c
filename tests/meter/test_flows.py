"""Flow boundaries, fragments, table overflow, and paused input."""

import os
import subprocess
import sys
import threading
from ipaddress import ip_address

import polars as pl
import pytest
from packets import (
    CLIENT,
    SERVER,
    T0,
    add_ethernet,
    build_icmp,
    build_ip,
    build_pcap,
    build_tcp,
    build_tcp_session,
    build_udp,
)

from stoutflow.flows.join import join_records
from stoutflow.flows.schema import ACK, RECORD_SCHEMA, RST, SYN
from stoutflow.meter import meter as meter_module
from stoutflow.meter import packets as packets_module
from stoutflow.meter.meter import Meter
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader


def build_client_segment(flags, **options):
    return build_tcp(CLIENT, 50000, SERVER, 40000, flags, **options)


def build_server_segment(flags, **options):
    return build_tcp(SERVER, 40000, CLIENT, 50000, flags, **options)


REQUEST, RESPONSE = build_udp(CLIENT, 50000, SERVER, 40000), build_udp(SERVER, 40000, CLIENT, 50000)
HANDSHAKE = [
    (0, build_client_segment(SYN)),
    (0.1, build_server_segment(SYN | ACK, ack=1)),
    (0.2, build_client_segment(ACK)),
]
CASES = {
    "syn retries": (
        [(t, build_client_segment(SYN)) for t in (0, 1, 3, 35, 99)],
        [(5, 0, "unanswered")],
    ),
    "syn much later": (
        [(0, build_client_segment(SYN)), (70, build_client_segment(SYN))],
        [(1, 0, "unanswered")] * 2,
    ),
    "refused twice": (
        [
            (t + d, p)
            for t in (0, 20)
            for d, p in ((0, build_client_segment(SYN)), (0.1, build_server_segment(RST | ACK)))
        ],
        [(2, 2, "refused")],
    ),
    "mirrored syn": ([*HANDSHAKE, (0.3, build_client_segment(SYN))], [(3, 1, "open")]),
    "reuse without close": (
        [*HANDSHAKE, (2, build_client_segment(SYN, seq=9))],
        [(2, 1, "open"), (1, 0, "unanswered")],
    ),
    "starts at syn-ack": (HANDSHAKE[1:], [(1, 1, "open")]),
    "idle connection": ([*HANDSHAKE, (3000, build_server_segment(ACK))], [(2, 2, "open")]),
    "late reset": (
        [*HANDSHAKE, (1, build_client_segment(RST)), (30, build_server_segment(RST))],
        [(3, 2, "reset")],
    ),
    "pause of 60 s": ([(0, REQUEST), (60, RESPONSE)], [(1, 1, "open")]),
    "pause of 61 s": ([(0, REQUEST), (61, REQUEST)], [(1, 0, "unanswered")] * 2),
    "five busy hours": ([(t, REQUEST) for t in range(0, 18000, 50)], [(360, 0, "unanswered")]),
    "answer saved first": ([(1, RESPONSE), (0, REQUEST)], [(1, 1, "open")]),
    "starts at echo reply": (
        [
            (0, build_icmp(SERVER, CLIENT, 0)),
            (1, build_icmp(CLIENT, SERVER, 8)),
            (2, build_icmp(SERVER, CLIENT, 0)),
        ],
        [(1, 2, "open")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_flow_boundaries(metered, name):
    packets, expected = CASES[name]
    flows, _ = metered(build_pcap(add_ethernet(packets)))
    assert flows.select("src_packets", "dst_packets", "outcome").rows() == expected
    assert set(flows["src_ip"]) == {CLIENT}


def test_reused_port_with_same_sequence_numbers_is_two_flows(metered):
    flows, _ = metered(build_pcap(build_tcp_session(0) + build_tcp_session(2)))
    assert flows.select("packets", "outcome").rows() == [(10, "closed")] * 2


def test_rotated_files_are_ordered_by_time(metered):
    frames = sorted(
        build_tcp_session(0, gap=20) + add_ethernet((t, REQUEST) for t in range(0, 400, 10))
    )
    parts = [build_pcap(frames[offset : offset + 10]) for offset in (20, 0, 40, 10, 30)]
    flows, ledger = metered(*parts)
    assert flows.equals(metered(build_pcap(frames))[0])
    assert (flows.height, len(ledger.sources), ledger.warnings) == (2, 5, [])


def fragment_packet(packet, name=1):
    header_size, size = (20, 4) if packet[0] >> 4 == 4 else (40, 16)
    src, dst = (
        str(ip_address(packet[offset : offset + size]))
        for offset in (header_size - 2 * size, header_size - size)
    )
    body = packet[header_size:]
    return [
        build_ip(
            src,
            dst,
            17,
            body[offset : offset + 800],
            name=name,
            offset=offset,
            more=offset + 800 < len(body),
        )
        for offset in range(0, len(body), 800)
    ]


@pytest.mark.parametrize("endpoints", [(CLIENT, SERVER), ("fd00::1", "fd00::2")])
@pytest.mark.parametrize("order", [1, -1])
def test_fragments_are_assigned_to_their_flow(metered, monkeypatch, endpoints, order):
    monkeypatch.setattr(packets_module, "BLOCK_ROWS", 1)
    first, second = (
        fragment_packet(build_udp(endpoints[0], p, endpoints[1], 53, bytes(2000)))
        for p in (5000, 5001)
    )
    orphan = fragment_packet(build_udp(endpoints[0], 5002, endpoints[1], 53, bytes(2000)), name=2)[
        1
    ]
    packets = [*((0, p) for p in first[::order]), *((40, p) for p in second[::order]), (41, orphan)]
    flows, _ = metered(build_pcap(add_ethernet(packets)))
    size = sum(map(len, first))
    expected = [(5000, 3, size), (5001, 3, size), (None, 1, len(orphan))]
    assert flows.select("src_port", "packets", "src_bytes").rows() == expected


def test_fragmented_tunnel_packet_counts_once(metered):
    inner = add_ethernet([(0, build_udp("10.0.0.1", 5000, "10.0.0.2", 53, bytes(1000)))])[0][1]
    outer = fragment_packet(build_udp("10.9.0.1", 9, "10.9.0.2", 4789, b"\x08" + bytes(7) + inner))
    flows, ledger = metered(build_pcap(add_ethernet((0, p) for p in outer)))
    assert (flows.select("src_ip", "src_bytes").rows(), ledger.skipped) == ([("10.0.0.1", 1028)], 1)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("fragmented", [False, True])
def test_public_tunnel_yields_inner_and_outer_flows(metered, mirrored, fragmented):
    decoy = add_ethernet([(0, build_udp("10.0.0.1", 5000, "10.0.0.2", 53, bytes(1000)))])[0][1]
    disguised = build_udp("10.0.0.7", 50000, SERVER, 4789, b"\x08" + bytes(7) + decoy)
    sent = fragment_packet(disguised) if fragmented else [disguised]
    captured = (
        [build_ip("10.9.0.1", "10.9.0.2", 4, packet) for packet in sent] if mirrored else sent
    )
    flows, _ = metered(build_pcap(add_ethernet((0, packet) for packet in captured)))
    assert sorted(flows.select("src_ip", "dst_ip", "dst_port", "src_bytes").rows()) == [
        ("10.0.0.1", "10.0.0.2", 53, 1028),
        ("10.0.0.7", SERVER, 4789, sum(map(len, sent))),
    ]


def test_fragment_table_overflow_loses_no_packets(metered, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_FRAGMENT_COUNT", 4)
    packets = [(0, build_ip(CLIENT, SERVER, 17, bytes(8), name=n, offset=8)) for n in range(10)]
    flows, ledger = metered(build_pcap(add_ethernet(packets)))
    assert flows["packets"].sum() == 10
    assert "6 fragments were let go" in ledger.warnings[0]


def test_flow_table_overflow_is_counted_and_loses_no_packets(tmp_path, metered):
    frames = sorted(
        f for n in range(200) for f in build_tcp_session(n / 1000, sport=50000 + n, gap=0.5)
    )
    expected, _ = metered(build_pcap(frames))
    meter = Meter(max_flows=64)
    for block in packets_module.packets_of([tmp_path]):
        meter.add(block.packets)
    records = pl.concat(meter.finish())
    assert records.schema == RECORD_SCHEMA
    assert 200 < records.height <= meter.evicted_count + 64
    assert join_records(records).sort("start").equals(expected)


def test_flows_expire_by_capture_time(tmp_path):
    (tmp_path / "x").write_bytes(build_pcap(build_tcp_session() + add_ethernet([(0, REQUEST)])))
    meter = Meter()
    meter.add(next(packets_module.packets_of([tmp_path])).packets)
    for seconds, expected in ((1, []), (20, ["tcp"]), (80, ["udp"])):
        meter.expire((T0 + seconds) * 10**9)
        assert [proto for chunk in meter.take() for proto in chunk["proto"]] == expected


def test_pipe_yields_flows_before_eof(monkeypatch):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, build_pcap(build_tcp_session() + add_ethernet([(100, REQUEST)])))
    watchdog = threading.Timer(60, os.close, [write_fd])
    watchdog.start()
    with os.fdopen(read_fd) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        chunks = (batch.rows for batch in LogReader(ReadOptions()).read_inputs("-"))
        first, is_open = next(chunks), watchdog.is_alive()
        watchdog.cancel()
        assert is_open
        os.close(write_fd)
        actual = [chunk.select("proto", "packets").rows() for chunk in (first, *chunks)]
    assert actual == [[("tcp", 10)], [("udp", 1)]]


def test_reading_a_log_does_not_import_numba(tmp_path, metered):
    metered(build_pcap(build_tcp_session()))[0].write_parquet(tmp_path / "x.parquet")
    code = "import sys, stoutflow; stoutflow.read_flows(sys.argv[1]); print('numba' in sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "x.parquet"]
    assert subprocess.check_output(command, text=True) == "False\n"
