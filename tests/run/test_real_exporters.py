"""Real routers' datagrams against tshark, and softflowd against the meter. All on loopback."""

import os
import random
import shutil
import socket
import subprocess
from datetime import datetime
from ipaddress import ip_address
from xml.etree import ElementTree

import polars as pl
import pytest
from packets import SERVER, add_ethernet, build_pcap, build_udp
from wireshark import require_program, run_tshark

from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import START_SECONDS
from stoutflow.flows.services import normalize_protocol
from stoutflow.meter.netflow import Datagram, Decoder
from stoutflow.meter.packets import packets_of
from stoutflow.read.reader import read_records
from stoutflow.run.collector import Collector


def read_payloads(path):
    return [b.payload(row) for b in packets_of([path]) for row in range(len(b.packets))]


def collect_field_values(element):
    """Each of tshark's fields under an element, with its values in order."""
    values = {}
    for field in element.iter("field"):
        values.setdefault(field.get("name").removeprefix("cflow."), []).append(field.get("show"))
    return values


def decode_with_tshark(paths, merged_path):
    """The flows in each capture. They are read as one, each under an address of its own."""
    sent = [
        (number, payload) for number, path in enumerate(paths) for payload in read_payloads(path)
    ]
    packets = (
        (0, build_udp(f"192.0.2.{number}", 2055, SERVER, 2055, data)) for number, data in sent
    )
    merged_path.write_bytes(build_pcap(add_ethernet(packets)))
    # Two passes, so that data before its template is decoded too.
    decoded = ElementTree.fromstring(run_tshark(merged_path, "-2", "-J", "cflow", "-T", "pdml"))
    flows = {path: [] for path in paths}
    for (number, _), packet in zip(sent, decoded.iterfind("*/*[@name='cflow']"), strict=True):
        path, header = paths[number], collect_field_values(packet)
        for field in packet.iter("field"):
            if field.get("show", "").startswith(("Flow ", "pdu ")) and not field.get("name"):
                flow = collect_field_values(field)
                if "protocol" in flow and ("srcaddr" in flow or "srcaddrv6" in flow):
                    flows[path].append(
                        build_expected_row(flow, header, "fortigate" not in path.name)
                    )
    return flows


def build_expected_row(flow, header, post_is_inside):
    """Return the columns that tshark's fields determine."""

    def get_numbers(*names):
        return [int(text, 0) for name in names for text in flow.get(name, [])]

    def parse_time(text):
        return datetime.strptime(text[:-7] + "Z", "%b %d, %Y %H:%M:%S.%f%z").timestamp()

    ipv6_suffix = "v6" * (flow.get("srcaddr", ["0.0.0.0"])[0] == "0.0.0.0" and "srcaddrv6" in flow)
    expected = {
        f"{end}_ip": str(ip_address(flow[f"{end}addr{ipv6_suffix}"][0])) for end in ("src", "dst")
    }
    expected["proto"] = normalize_protocol(flow["protocol"][0])
    if expected["proto"] in ("tcp", "udp"):
        expected |= {"src_port": get_numbers("srcport")[0], "dst_port": get_numbers("dstport")[0]}
    elif expected["proto"] == "icmp" and "icmp_ipv4_type" in flow:
        expected["src_port"] = get_numbers("icmp_ipv4_type")[0]
    # A reply names the host after translation, but FortiGate's names it before.
    if post_is_inside and flow.get("post_natdestination_ipv4_address", ["0.0.0.0"])[0] != "0.0.0.0":
        expected["dst_ip"] = flow["post_natdestination_ipv4_address"][0]
        if "dst_port" in expected and any(
            ports := get_numbers("post_naptdestination_transport_port")
        ):
            expected["dst_port"] = ports[0]
    sizes = get_numbers("octets", "permanent_octets", "initiator_octets", "responder_octets")
    expected |= zip(("src_bytes", "dst_bytes"), sizes, strict=False)
    expected |= zip(
        ("src_packets", "dst_packets"), get_numbers("packets", "permanent_packets"), strict=False
    )
    if "initiator_octets" in flow:  # payload, to which headers are added
        del expected["src_bytes"], expected["dst_bytes"]
    if expected["proto"] == "tcp" and any(flags := get_numbers("tcpflags")):
        expected |= zip(("src_flags", "dst_flags"), flags, strict=False)
    if "timedelta" in flow:
        expected["duration"] = pytest.approx(float(flow["timedelta"][0]), abs=2e-6)
    if "abstimestart" in flow:
        expected["start"] = pytest.approx(parse_time(flow["abstimestart"][0]), abs=2e-6)
    elif "sysuptime" in header:
        age = float(header["sysuptime"][0]) - float(flow["timestart"][0])
        tolerance = 1 if header["version"] == ["9"] else 2e-6  # its header has whole seconds
        expected["start"] = pytest.approx(parse_time(header["timestamp"][0]) - age, abs=tolerance)
    return expected


def test_real_routers_give_the_flows_that_tshark_decodes(data, tmp_path):
    paths = sorted((data / "captures/netflow").iterdir())
    assert len(paths) >= 21
    for path, flows in decode_with_tshark(paths, tmp_path / "all").items():
        with Collector("127.0.0.1:0") as collector, socket.socket(type=socket.SOCK_DGRAM) as sender:
            for payload in read_payloads(path):
                sender.sendto(payload, collector.address)
        records = collector.take(Ledger()).drop("observer")  # here the sender is loopback
        assert read_records([path], Ledger()).drop("observer").equals(records), path.name
        as_sent = pl.col("^(src|dst)_(bytes|packets)$") // pl.col("sampling").fill_null(1)
        remaining = records.with_columns(START_SECONDS, as_sent).to_dicts()
        for expected in flows:
            matches = [
                row for row in remaining if {name: row[name] for name in expected} == expected
            ]
            assert matches, (path.name, expected, remaining[:1])
            remaining.remove(matches[0])
        assert not remaining, path.name


def mutate_payload(rng, payload, others):
    data = bytearray(payload)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([40, 200, 2000])) + 1)
        match rng.randrange(5):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                data[at : at + 2] = rng.choice([0, 1, 2, 3, 4, 255, 256, 0x8000, 0xFFFF]).to_bytes(
                    2
                )
            case 2:
                data[at : at + 8] = rng.choice([b"\0", b"\xff", b"\x7f"]) * 8
            case 3:
                del data[at : at + rng.choice([1, 4, 2000])]
            case 4:
                data[at:] = rng.choice(others)[at:]
    if data[:2] == b"\0\x0a" and rng.random() < 0.8:  # or the first check would stop most
        data[2:4] = len(data).to_bytes(2)
    return bytes(data)


@pytest.mark.filterwarnings("error")
def test_mutated_datagrams_give_only_addresses_that_were_sent(data):
    captures = [read_payloads(path) for path in sorted((data / "captures/netflow").iterdir())]
    rng, record_count = random.Random(0), 0
    for valid_payloads in captures * int(os.environ.get("STOUTFLOW_FUZZ_ROUNDS", 2)):
        sent = [
            mutate_payload(rng, p, valid_payloads) if rng.random() < 0.7 else p
            for p in rng.choices(valid_payloads, k=150)
        ]
        decoder, all_bytes = Decoder(), b"".join(sent)
        records = decoder.decode((Datagram("192.0.2.1", 1, 1.7e9, p) for p in sent), Ledger())
        record_count += records.height
        assert records.height <= len(all_bytes) / 9  # two addresses and a protocol
        for text in pl.concat([records["src_ip"], records["dst_ip"]]).unique():
            assert ip_address(text).packed in all_bytes
        assert (records["start"].dt.year() > 1984).all()
        assert (records["duration"] >= 0).all()
        Decoder().exporters.restore(decoder.exporters.snapshot())
    assert record_count > 5000


def sum_conversations(records):
    keys, sums = ["src_ip", "dst_ip", "proto", "dst_port"], ["src_packets", "dst_packets"]
    totals = pl.col(*sums, "src_bytes", "dst_bytes").sum(), pl.len(), START_SECONDS.min()
    return join_records(records).group_by(keys).agg(totals).sort(keys)


@pytest.mark.parametrize("name", ["web_wikipedia", "dropbox", "whatsapp_login_call"])
@pytest.mark.parametrize("options", ["5", "9", "10", "10 -b", "10 -A sec", "10 -A nano"])
def test_softflowd_gives_the_conversations_that_the_meter_finds(data, tmp_path, name, options):
    if not (program := shutil.which("softflowd", path=os.environ["PATH"] + ":/usr/sbin")):
        pytest.skip("needs softflowd")
    path = data / f"captures/apps/{name}.pcap"
    deduplicated_path = path
    if name == "dropbox":  # which has packets twice, and softflowd would count both
        deduplicated_path = tmp_path / "single"
        subprocess.run(
            [require_program("editcap"), "-F", "pcap", "-w", "0.05", path, deduplicated_path],
            check=True,
        )
    with Collector("127.0.0.1:0") as collector:
        target = "{}:{}".format(*collector.address)
        command = [
            program,
            "-d",
            "-a",
            "-r",
            deduplicated_path,
            "-n",
            target,
            "-c",
            "none",
            "-p",
            "pid",
        ]
        command += ["-v", *options.split()]
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=60)
    actual = sum_conversations(collector.take(ledger := Ledger()))
    expected = sum_conversations(read_records([path], Ledger()))
    if options == "5":  # which has no IPv6
        expected = expected.filter(~pl.col("src_ip").str.contains(":"))
    if (
        "-b" in options
    ):  # its biflows omit the initiator, so only a service port gives the direction
        has_known_direction = (
            (pl.col("proto") != "udp") | (pl.col("dst_port") < 1024) | (pl.col("dst_packets") == 0)
        )
        port_without_icmp_code = pl.when(pl.col("proto") != "icmp").then(
            "dst_port"
        )  # not always exported
        actual, expected = (
            side.filter(has_known_direction).with_columns(port_without_icmp_code)
            for side in (actual, expected)
        )
    assert actual.drop("start").rows() == expected.drop("start").rows()
    assert (actual["start"] - expected["start"]).abs().max() <= (
        0.002 if options in ("5", "10") else 1
    )
    assert (ledger.skipped, ledger.warnings) == (0, [])
