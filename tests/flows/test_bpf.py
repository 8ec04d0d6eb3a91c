"""A finding's packet filter, applied by libpcap to the source capture."""

import shutil
import struct
import subprocess

import pytest
from packets import build_ethernet, build_icmp, build_ip, build_pcap, build_udp

import stoutflow

pytestmark = pytest.mark.skipif(not shutil.which("tcpdump"), reason="needs tcpdump")
V4, V6 = ("10.0.0.5", "203.0.113.9", "10.0.0.6"), ("fd00::5", "2001:db8::9", "fd00::6")
TUNNEL_ENDPOINTS = ("192.0.2.1", "192.0.2.2")


def add_vlan_tags(packet, *tags):
    frame = build_ethernet(packet)
    return frame[:12] + b"".join(struct.pack("!HH", tag, 20) for tag in tags) + frame[12:]


ENCAPSULATIONS = {
    "plain": build_ethernet,
    "vlan": lambda p: add_vlan_tags(p, 0x8100),
    "qinq": lambda p: add_vlan_tags(p, 0x88A8, 0x8100),
    "mpls": lambda p: build_ethernet(b"\0\1\1\x40" + p, 0x8847),
    "ip in ip": lambda p: build_ethernet(
        build_ip(*TUNNEL_ENDPOINTS, 4 if p[0] >> 4 == 4 else 41, p)
    ),
    "vxlan": lambda p: build_ethernet(
        build_udp(
            TUNNEL_ENDPOINTS[0],
            9,
            TUNNEL_ENDPOINTS[1],
            4789,
            b"\x08" + bytes(7) + build_ethernet(p),
        )
    ),
}


def build_exchange(client, server, extra):
    packets = [
        build_udp(client, 50000, server, 4444, b"ask"),
        build_udp(server, 4444, client, 50000, b"say"),
    ]
    body = struct.pack("!HHHH", 50000, 4444, 48, 0) + bytes(40)
    if extra == "icmp":
        packets.append(build_icmp(client, server, 128 if ":" in client else 8))
    elif extra and ":" in client:
        packets.append(build_ip(client, server, 60, b"\x11" + bytes(7) + body))
    elif extra:
        packets.append(build_ip(client, server, 17, body[:24], name=7, more=True))
        packets.append(build_ip(client, server, 17, body[24:], name=7, offset=24))
    return packets


@pytest.mark.parametrize("addresses", [V4, V6])
@pytest.mark.parametrize("extra", ["", "fragments or extensions", "icmp"])
@pytest.mark.parametrize(
    "encapsulations", [["plain"], ["vlan"], ["plain", "vlan", "qinq"], list(ENCAPSULATIONS)]
)
def test_filter_matches_only_packets_of_the_finding(tmp_path, addresses, extra, encapsulations):
    host, server, neighbour = addresses
    expected = [
        ENCAPSULATIONS[name](p)
        for name in encapsulations
        for p in build_exchange(host, server, extra)
    ]
    unrelated = [
        ENCAPSULATIONS[name](build_udp(neighbour, 50000, server, 4444)) for name in encapsulations
    ]
    frames = [(n / 1000, frame) for n, frame in enumerate([*expected, *unrelated])]
    (capture := tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    (tmp_path / "ioc").write_text(server)
    report = stoutflow.scan(capture, ioc=tmp_path / "ioc")
    [finding] = next(h.evidence for h in report.hosts if h.ip == host)
    command = ["tcpdump", "-r", capture, "-w", "-", finding.filter]
    matched = subprocess.run(command, capture_output=True, check=True).stdout
    assert len(matched) == 24 + sum(16 + len(frame) for frame in expected)
    assert all(frame in matched for frame in expected)
    if encapsulations == ["plain"] and not extra:
        assert finding.filter == f"host {host} and host {server} and udp and port 4444"
