"""Public captures, against tshark, Argus and Zeek."""

import subprocess
from collections import Counter
from ipaddress import ip_address

import numpy as np
import polars as pl
import pytest
from wireshark import require_program, run_tshark

import stoutflow

FIVE_TUPLE = ["src_ip", "dst_ip", "proto", "src_port", "dst_port"]
EXPORTED = ["made_semantics_probe", "skype", "ssh_zeek", "teams", "web_wikipedia"]
# Packets and bytes captured twice, as counted from tshark's fields or, for Instagram, by editcap.
DUPLICATES = {
    "apps/alexa-app.pcapng": (7, 727),
    "apps/dropbox.pcap": (234, 112145),
    "apps/imaps.pcap": (3, 693),
    "apps/instagram.pcap": (2, 176),
    "formats/ipv4_fragments.pcap": (14, 19880),
    "formats/made_semantics_probe.pcap": (8, 620),
    "formats/ng_le_test202_sections.pcapng": (3, 792),
    "formats/ng_many_interfaces.pcapng": (2, 328),
    "formats/qinq.pcap": (2, 350),
    "formats/raw_ip.pcap": (1, 328),
    "formats/vlan_collisions.pcap": (14, 5891),
}


def read_capture_flows(data, name):
    return stoutflow.read_flows(next(data.glob(f"captures/*/{name}.pcap")))


def test_totals_match_tshark_except_for_duplicates(data):
    totals = pl.read_csv(data / "captures/totals.tsv", separator="\t").rows()
    sums = pl.sum("packets"), pl.sum("src_bytes") + pl.sum("dst_bytes")
    differences = {}
    for name, *expected in totals:
        actual = stoutflow.read_flows(data / "captures" / name).select(sums).row(0)
        if any(difference := np.subtract(expected, actual).tolist()):
            differences[name] = tuple(difference)
    assert differences == DUPLICATES


@pytest.mark.parametrize("name", EXPORTED)
def test_endpoints_and_packet_counts_match_argus(data, name):
    def sum_packets(flows):
        return set(
            flows.group_by(FIVE_TUPLE[:3] + ports).agg(pl.sum("src_packets", "dst_packets")).rows()
        )

    ports = [pl.when(pl.col("proto") != "icmp").then(port) for port in FIVE_TUPLE[3:]]
    argus = stoutflow.read_flows(data / "exports" / name / "argus_S5_noA.csv")
    # The probe shows this connection on two VLANs, and Argus counts both.
    is_duplicated = pl.col("src_port").eq_missing(40000) & (pl.col("src_ip") == "192.0.2.10")
    argus = argus.with_columns(pl.col("src_packets", "dst_packets") // (1 + is_duplicated))
    assert sum_packets(read_capture_flows(data, name)) == sum_packets(argus)


@pytest.mark.parametrize("name", ["ssh_zeek", "web_wikipedia"])
def test_flows_match_zeek(data, name):
    zeek = stoutflow.read_flows(next((data / "exports" / name).glob("zeek_3.2*")))
    columns = [
        "start",
        *FIVE_TUPLE,
        "src_packets",
        "dst_packets",
        "src_bytes",
        "dst_bytes",
        "outcome",
    ]
    assert read_capture_flows(data, name).select(columns).rows() == zeek.select(columns).rows()


def test_tunnel_bytes_match_tshark(data, tmp_path):
    names, path = ["gre", "erspan2", "erspan3_dot1q", "vxlan_http", "geneve"], tmp_path / "all"
    files = [data / f"captures/formats/{name}.pcap" for name in names]
    subprocess.run([require_program("mergecap"), "-a", "-w", path, *files], check=True)
    # Without the packet that an ICMP error quotes.
    options = ["--disable-protocol", "icmp", "-Tfields", "-eip.src", "-eip.dst", "-eip.len"]
    expected, actual = Counter(), Counter()
    for line in run_tshark(path, *options).splitlines():
        *tunnels, inner = zip(*(field.split(",") for field in line.split()), strict=True)
        public = [
            header for header in tunnels if any(ip_address(ip).is_global for ip in header[:2])
        ]
        for sender, _, size in [*public, inner]:
            expected[sender] += int(size)
    for end in ("src", "dst"):
        for address, size in stoutflow.read_flows(path).select(f"{end}_ip", f"{end}_bytes").rows():
            actual[address] += size
    assert +actual == expected
