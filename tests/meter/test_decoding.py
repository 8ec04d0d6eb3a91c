"""Files and frames, against the specifications and against tshark."""

import gzip
import struct
import subprocess

import numpy as np
import pytest
from encapsulations import ENCAPSULATIONS, TUNNELS, build_udp_tunnel
from packets import (
    CLIENT,
    SERVER,
    T0,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
    build_tcp,
    build_tcp_session,
    build_udp,
)

from stoutflow import InputError
from stoutflow.meter import packets as packets_module
from stoutflow.meter.layout import format_addresses

V6 = "2001:db8::1", "2001:db8:0:1::ffff"
INNER = [
    build_tcp(CLIENT, 50000, SERVER, 81, 0x18, b"abc", seq=7),
    build_tcp(V6[0], 50001, V6[1], 82, 2),
]


def decode_capture(tmp_path, content):
    (tmp_path / "x").write_bytes(content)
    blocks = list(packets_module.packets_of([tmp_path / "x"]))
    return blocks[0], np.concatenate([block.packets for block in blocks])


def test_every_encapsulation_matches_tshark(tmp_path):
    frames = [
        (0, encapsulate(p), n)
        for n, (_, encapsulate) in enumerate(ENCAPSULATIONS.values())
        for p in INNER
    ]
    interfaces = [(link_type, 6) for link_type, _ in ENCAPSULATIONS.values()]
    first, rows = decode_capture(tmp_path, build_pcapng(frames, interfaces=interfaces))
    fields = [
        "-Tfields",
        "-Eoccurrence=l",
        "-dmpls.label==48,pwethcw",  # tshark cannot guess what this label carries
        "-etcp.srcport",
        "-etcp.dstport",
        "-etcp.len",
        "-etcp.seq_raw",
    ]
    output = subprocess.check_output(["tshark", "-nr", tmp_path / "x", *fields], text=True)
    actual = rows[["src_port", "dst_port", "payload_length", "seq"]].tolist()
    assert actual == [tuple(map(int, line.split())) for line in output.splitlines()]
    assert format_addresses(rows, "dst").to_list() == [SERVER, V6[1]] * len(ENCAPSULATIONS)
    assert rows["ip_length"].tolist() == [43, 60] * len(ENCAPSULATIONS)
    assert rows["tunnels"][::2].tolist() == [name in TUNNELS for name in ENCAPSULATIONS]
    assert {first.payload(row) for row in range(0, len(rows), 2)} == {b"abc"}


FRAMES = build_tcp_session(0.25, gap=0.125)
EQUIVALENT_CAPTURES = {
    "big-endian": build_pcap(FRAMES, order=">"),
    "nanoseconds": build_pcap(FRAMES, nano=True),
    "snap length": build_pcap(FRAMES, snap=48),
    "check sequence": build_pcap([(t, f + b"\1\2\3\4") for t, f in FRAMES], link_type=0x24000001),
    "gzip": gzip.compress(build_pcap(FRAMES)),
    "concatenated": build_pcap(FRAMES[:3]) + build_pcap(FRAMES[3:], nano=True),
    "pcapng": build_pcapng(FRAMES, order=">", offset=T0 - 5),
    "sections": build_pcapng(FRAMES[:3])
    + build_pcapng_block(5, bytes(12))
    + build_pcapng(FRAMES[3:], order=">"),
    "interfaces": build_pcapng(
        [(t, f[14:], 1) if n % 2 else (t, f) for n, (t, f) in enumerate(FRAMES)],
        interfaces=[(1, 9), (101, 128 + 20)],
    ),
    "out of order": build_pcap([FRAMES[1], FRAMES[2], FRAMES[0], *FRAMES[:2:-1]]),
}


@pytest.mark.parametrize("name", EQUIVALENT_CAPTURES)
def test_capture_format_does_not_affect_flows(metered, name):
    flows, ledger = metered(EQUIVALENT_CAPTURES[name])
    assert flows.equals(metered(build_pcap(FRAMES))[0])
    assert (flows["start"][0].timestamp(), flows["duration"][0]) == (T0 + 0.25, 1.125)
    assert (ledger.read, ledger.warnings) == (1, [])


@pytest.mark.parametrize("serialize", [build_pcap, build_pcapng])
def test_records_may_span_blocks(tmp_path, monkeypatch, serialize):
    content = serialize(build_tcp_session(messages=[bytes(9000)]))
    expected = decode_capture(tmp_path, content)[1]
    monkeypatch.setattr(packets_module, "BLOCK_BYTES", 7)
    monkeypatch.setattr(packets_module, "BLOCK_ROWS", 1)
    fields = ["time", "seq", "ip_length"]
    assert decode_capture(tmp_path, content)[1][fields].tolist() == expected[fields].tolist()


def test_extension_headers_and_offloaded_segments(tmp_path):
    segment = INNER[1][40:]
    chain = bytes([43, 0, *bytes(6), 60, 1, *bytes(14), 6, 0, *bytes(6)])
    large = bytearray(build_tcp(CLIENT, 1, SERVER, 2, 0x10) + bytes(70_000))
    large[2:4] = bytes(2)
    frames = [(0, build_ip(*V6, 0, chain + segment)), (0, bytes(large))]
    _, rows = decode_capture(tmp_path, build_pcap(frames, link_type=101, snap=96))
    actual = rows[["proto", "dst_port", "ip_length", "payload_length"]].tolist()
    assert actual == [(6, 82, 92, 0), (6, 2, 70_040, 70_000)]


def test_tunnel_without_inner_ip_is_flow_between_endpoints(metered):
    frame = build_udp_tunnel(4789, struct.pack(">B7x", 8) + build_ethernet(bytes(28), 0x0806))
    assert metered(build_pcap([(0, frame)]))[0]["dst_port"].to_list() == [4789]


@pytest.mark.parametrize("serialize", [build_pcap, build_pcapng])
def test_truncated_file_yields_valid_prefix(metered, serialize):
    flows, ledger = metered(serialize(FRAMES)[:-9])
    assert flows["packets"].to_list() == [9]
    assert "cut short after packet 9" in ledger.warnings[0]


def test_invalid_record_length_stops_parsing(metered):
    flows, ledger = metered(build_pcap(FRAMES) + struct.pack("<4I", T0, 0, 2**31, 60) + bytes(99))
    assert flows["packets"].to_list() == [10]
    assert "impossible after packet 10" in ledger.warnings[0]


def test_unsupported_link_type_is_named_in_error(metered):
    with pytest.raises(InputError, match=r"link type 127 \(802.11 radiotap\) is not supported"):
        metered(build_pcap(FRAMES, link_type=127))
    with pytest.raises(InputError, match="no flows"):
        metered(build_pcap([]))


def test_skipped_packets_are_counted_by_reason(metered):
    valid = build_ethernet(build_udp(CLIENT, 5000, SERVER, 53))
    invalid = valid[:14] + b"\x41" + valid[15:]
    frames = [
        (0, valid),
        (0, build_ethernet(bytes(28), 0x0806)),
        (0, valid[:30]),
        (0, invalid),
        (0, valid, 1),
    ]
    _, ledger = metered(build_pcapng(frames, interfaces=[(1, 6), (999, 6)]))
    assert {reason: entry.examples[0][-1] for reason, entry in ledger.reasons.items()} == {
        "packet is not IP": "2",
        "packet ends before its IP header does": "3",
        "packet has a bad IP header": "4",
        "link type 999 is not supported": "5",
    }
    assert (ledger.read, ledger.used, ledger.skipped) == (5, 1, 4)
