import io
import json
import os
import random
import shutil
import struct
import subprocess
from datetime import UTC, datetime

import polars as pl
import pytest
from command import stoutflow
from messages import (
    RESOLVER,
    build_certificate,
    build_client_hello,
    build_dns_exchange,
    build_dns_query,
    build_dns_response,
    build_http_request,
    encode_name,
    prefix_length,
)
from packets import (
    CLIENT,
    SERVER,
    T0,
    add_ethernet,
    build_pcap,
    build_tcp,
    build_tcp_session,
    build_udp,
)

from stoutflow.execution.flows import FlowDataset, open_flows
from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.events import EVENT_SCHEMA
from stoutflow.flows.hostnames import IS_REQUEST
from stoutflow.meter import names as packet_names
from stoutflow.meter.packets import read_packets
from stoutflow.read.logs import create_batch_builder
from stoutflow.read.options import ReadOptions
from stoutflow.report.table import write_table

ROUND_COUNT = int(os.environ.get("STOUTFLOW_FUZZ", "300"))


def extract_events(*captures):
    events = [pl.DataFrame(schema=EVENT_SCHEMA)]
    extractor = packet_names.NameExtractor(events.append)
    for content in captures:
        for block in read_packets(Stream(io.BytesIO(content), Input(None))):
            extractor.add(block)
    extractor.flush()
    return pl.concat(events)


def build_name_table(*captures):
    with FlowDataset(ReadOptions(names=True)) as dataset:
        events, builder = extract_events(*captures), create_batch_builder(dataset.options, "", None)
        dataset.add(builder.build_event_batch(events))
        dataset.ledger.event_count = events.height
        return dataset.hostnames.table.sort("src_ip", "dst_ip", "name")


def extract_names(frames, **options):
    return (
        extract_events(build_pcap(frames, **options)).select("kind", "name", "name_source").rows()
    )


def extract_name_triples(frames, **options):
    return set(
        build_name_table(build_pcap(frames, **options)).select("src_ip", "dst_ip", "name").rows()
    )


def test_addresses_are_attributed_to_queried_name():
    frames = build_dns_exchange(
        b"WWW.Shop.example", SERVER, "2001:db8::ffff:1"
    ) + build_dns_exchange(b"gone.example")
    assert build_name_table(build_pcap(frames)).select(
        "src_ip", "dst_ip", "name", "count"
    ).rows() == [
        (CLIENT, None, "gone.example", 1),
        (CLIENT, SERVER, "www.shop.example", 1),
        (CLIENT, "2001:db8::ffff:1", "www.shop.example", 1),
    ]


def test_query_and_response_share_client_endpoint():
    common_fields = (
        datetime.fromtimestamp(T0, UTC),
        "dns",
        "udp",
        CLIENT,
        50053,
        RESOLVER,
        53,
        "a.test",
        "name",
    )
    assert extract_events(build_pcap(build_dns_exchange(b"a.test", SERVER))).rows() == [
        (*common_fields, None, "A", "asked", 0, None, None, None),
        (*common_fields, SERVER, "A", "answered", 8, None, None, None),
    ]


@pytest.mark.parametrize(("code", "result"), [(0, "answered"), (3, "no_such_name"), (5, "failed")])
def test_dns_tunnel_response_is_escaped_and_measured(code, result):
    message = struct.pack(">6H", 7, 0x8180 | code, 2, 1, 0, 0)
    message += encode_name(b"\0\xff\n.t.test") + b"\0\x0a\0\1" + b"\1b\xc0\x10\xff\x77\0\1"
    message += b"\xc0\x0c" + struct.pack(">HHI", 10, 1, 0) + prefix_length(2, bytes(900))
    events = extract_events(
        build_pcap(add_ethernet([(0, build_udp(RESOLVER, 53, CLIENT, 9, message))]))
    )
    assert events.select("name", "query_type", "result", "answer_bytes").rows() == [
        (r"\x00\xff\x0a.t.test", "NULL", result, 900),
        ("b.t.test", "65399", result, 0),
    ]


def test_dns_over_tcp_with_any_segmentation():
    a, b, c = (
        prefix_length(2, build_dns_query(name)) for name in (b"a.test", b"b.test", b"c.test")
    )
    frames = build_tcp_session(0, [a + b, b"", c[:2], b"", c[2:]], dport=53)
    assert [name for _, name, _ in extract_names(frames)] == ["a.test", "b.test", "c.test"]


@pytest.mark.parametrize("mss", [20, 1460])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (b"CONNECT A.test:443 HTTP/1.0\r\n\r\n", ("connect", "a.test", "name")),
        (b"CONNECT [::1]:1 HTTP/1.1\r\nHost: a.test\r\n\r\n", ("connect", "::1", "address")),
        (b"GET http://b.test/ HTTP/1.1\r\nHost: a.test \r\n\r\n", ("http", "a.test", "name")),
        (b"GET http://me@b.test:81/ HTTP/1.0\r\n\r\n", ("http", "b.test", "name")),
        (
            b"BITS_POST /" + b"x" * 3000 + build_http_request(b"1.2.3.4:80")[5:],
            ("http", "1.2.3.4", "address"),
        ),
        (b"POST / HTTP/1.0\r\n\r\n" + b"x" * 9, ("http", None, "nothing")),
        (build_client_hello(b"", 1800), ("tls", None, "nothing")),
        (build_client_hello(b"1.2.3.4"), ("tls", "1.2.3.4", "address")),
        (b"\x80\x0c\1\3\1" + bytes(9), ("tls", None, "nothing")),
        (b"OPTIONS sip:a.test SIP/2.0\r\n\r\n", None),
        (b"\x16\3\3" + prefix_length(2, build_client_hello(b"a.test")[5:60]), None),
    ],
    ids=range(11),
)
def test_client_name_variants(message, expected, mss):
    assert extract_names(build_tcp_session(0, [message], mss=mss)) == (
        [expected] if expected else []
    )


def test_pipelined_http_requests():
    a, b = build_http_request(b"a.test"), build_http_request(b"b.test")
    post = b"POST" + a[3:] + build_http_request(b"body.test")
    frames = build_tcp_session(0, [a + b, b"HTTP/1.1 200 OK\r\n\r\n", post])
    assert [name for _, name, _ in extract_names(frames)] == ["a.test", "b.test", "a.test"]


def test_certificate_name_follows_hello_without_name():
    events = extract_events(
        build_pcap(
            build_tcp_session(0, [build_client_hello(b""), build_certificate(b"c.test")], dport=443)
        )
    )
    assert events.select("src_ip", "src_port", "dst_port", "name", "name_source").rows() == [
        (CLIENT, 50000, 443, None, "nothing"),
        (CLIENT, 50000, 443, "c.test", "certificate"),
    ]


def test_dns_over_tcp():
    messages = [
        prefix_length(2, build_dns_query(b"a.example")),
        prefix_length(2, build_dns_response(b"a.example", SERVER)),
    ]
    assert extract_name_triples(build_tcp_session(0, messages, server=RESOLVER, dport=53)) == {
        (CLIENT, SERVER, "a.example")
    }


def test_dot_within_label_is_escaped():
    assert extract_name_triples(build_dns_exchange([b"evil.vendor", b"example"])) == {
        (CLIENT, None, r"evil\x2evendor.example")
    }


@pytest.mark.parametrize("mss", [2, 5, 43, 536, 1460, 9000])
def test_hello_is_reassembled_from_any_segment_size(mss):
    frames = build_tcp_session(
        0, [build_client_hello(b"a.example", 1800)], mss=mss, dport=8443, isn=2**32 - 700
    )
    assert extract_name_triples(frames) == {(CLIENT, SERVER, "a.example")}


def test_interleaved_hellos_are_reassembled_separately():
    hellos = {f"198.51.100.{n}": f"s{n}.example" for n in range(1, 9)}
    frames = [
        frame
        for server, name in hellos.items()
        for frame in build_tcp_session(0, [build_client_hello(name.encode(), 1800)], server=server)
    ]
    frames.sort(key=lambda frame: frame[0])
    assert extract_name_triples(frames) == {(CLIENT, *pair) for pair in hellos.items()}


@pytest.mark.parametrize("mss", [7, 1460])
@pytest.mark.parametrize(
    ("sent", "name"), [(b"", "c.example"), (SERVER.encode(), "c.example"), (b"a.test", "a.test")]
)
def test_certificate_is_used_only_without_client_name(sent, name, mss):
    frames = build_tcp_session(
        0, [build_client_hello(sent), build_certificate(b"*.c.example")], mss=mss
    )
    assert extract_name_triples(frames) == {(CLIENT, SERVER, name)}


def test_http_host_extraction():
    assert extract_name_triples(build_tcp_session(0, [build_http_request(b"a.example:8080")])) == {
        (CLIENT, SERVER, "a.example")
    }
    assert not extract_name_triples(
        build_tcp_session(0, [build_http_request(b"198.51.100.1:8080")])
    )
    assert not extract_name_triples(
        build_tcp_session(0, [b"POST / HTTP/1.0\r\n\r\nHost: body.example\r\n"])
    )


def test_name_truncated_by_snap_length_is_ignored():
    for message in (build_http_request(b"a.example.org"), build_client_hello(b"a.example.org")):
        content = build_pcap(build_tcp_session(0, [message]), snap=54 + message.index(b".org"))
        assert extract_events(content).filter(IS_REQUEST | pl.col("name").is_not_null()).is_empty()


def test_buffer_overflow_loses_no_events(monkeypatch):
    monkeypatch.setattr(packet_names, "_BATCH_ROWS", 300)
    frames = [frame for n in range(200) for frame in build_dns_exchange(b"n%d.example" % n, SERVER)]
    assert extract_name_triples(frames) == {(CLIENT, SERVER, f"n{n}.example") for n in range(200)}


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_teams_names_match_tshark(data):
    path = data / "captures/apps/teams.pcap"
    fields = ("ip.src", "ip.dst", "dns.qry.name", "dns.a", "dns.aaaa", "x509ce.dNSName")
    options = [f"-e{field}" for field in (*fields, "tls.handshake.extensions_server_name")]
    command = ["tshark", "-n", "-r", path, "-Y", "!mdns && !icmp", "-T", "fields", *options]
    sent, certified = set(), set()
    for line in subprocess.check_output(command, text=True).lower().splitlines():
        src, dst, queried, ipv4, ipv6, alternatives, server_name = line.split("\t")
        sent |= {(dst, address, queried) for address in f"{ipv4},{ipv6}".split(",") if address}
        if server_name not in ("", dst):
            sent.add((src, dst, server_name))
        certified.add((dst, src, alternatives.split(",")[0]))
    with open_flows(path, ReadOptions(names=True)) as store:
        servers = set(store.collect().filter(proto="tcp")["dst_ip"])
        named = store.hostnames.table.select("src_ip", "dst_ip", "name").drop_nulls()
    assert sent <= set(named.rows()) <= sent | certified
    assert len(servers) == 25
    assert len(servers & set(named["dst_ip"])) >= 20


def test_malicious_names_are_escaped_in_outputs(tmp_path):
    names = [b"<script>alert(1)</script>", b"[red]\x1b[2J\n\xe2\x80\xae", b"=cmd|calc!a1"]
    frames = [
        frame
        for n in range(240)
        for frame in build_tcp_session(
            60 * n, [build_client_hello(names[n % 3]), b"ok"], sport=40000 + n, dport=443
        )
    ]
    capture, page, result = (tmp_path / name for name in ("a.pcap", "a.html", "a.json"))
    capture.write_bytes(build_pcap(frames))
    process = stoutflow("scan", capture, "--local", CLIENT, "--html", page, "--json", result)
    escaped = {"<script>alert(1)</script>", r"[red]\x1b[2j\x0a\xe2\x80\xae", "=cmd|calc!a1"}
    assert all(name in process.stdout for name in escaped)
    assert "\x1b" not in process.stdout
    assert "&lt;script&gt;alert(1)" in page.read_text()
    assert "<script>alert" not in page.read_text()
    assert (
        set(json.loads(result.read_text())["hosts"][0]["evidence"][0]["names"][SERVER]) == escaped
    )
    write_table([build_name_table(build_pcap(frames))], tmp_path / "a.csv")
    assert "'=cmd|calc!a1" in pl.read_csv(tmp_path / "a.csv")["name"]


def mutate_bytes(rng, message):
    message = bytearray(message)
    for _ in range(rng.randrange(4)):
        offset = rng.randrange(len(message))
        new = rng.choice([b"\0", b"\0\0", b"\xff\xff", b"\xc0\x0c", b"\x82", rng.randbytes(1)])
        message[offset : offset + rng.choice([len(new), len(new), 0, 5])] = new
    return bytes(message[: rng.randrange(len(message)) + 1] if rng.random() < 0.4 else message)


def test_mutated_messages_yield_printable_names():
    """Each message ends its capture, so that reading past it fails the bounds check."""
    rng, longest = random.Random(0), [b"\xff" * 63] * 3 + [b"\xff" * 61]
    looping = build_dns_query(b"a").replace(encode_name(b"a"), b"\1a\xc0\x0c")
    datagrams = [
        build_dns_response(b"a.example", SERVER, "2001:db8::1"),
        build_dns_query(longest),
        looping,
    ]
    segments = [
        build_client_hello(b"b.example", 9),
        build_http_request(b"c.example"),
        prefix_length(2, datagrams[0]),
    ]
    segments += [b"CONNECT f.example:1 HTTP/1.1\r\n\r\n", b"GET http://g@h HTTP/1.0\n\n" * 2]

    def generate_captures():
        for _ in range(ROUND_COUNT):
            for message in datagrams:
                yield build_pcap(
                    add_ethernet(
                        [(0, build_udp(RESOLVER, 53, CLIENT, 9, mutate_bytes(rng, message)))]
                    )
                )
            for message in segments:
                yield build_pcap(
                    add_ethernet(
                        [(0, build_tcp(CLIENT, 9, SERVER, 53, 24, mutate_bytes(rng, message)))]
                    )
                )
            messages = [
                mutate_bytes(rng, build_client_hello(b"")),
                mutate_bytes(rng, build_certificate(b"d.example")),
            ]
            yield build_pcap(build_tcp_session(0, messages, mss=rng.choice([30, 1460]))[:-4])
        yield build_pcap(
            build_tcp_session(
                0, [build_client_hello(b"e.example", 20_000), build_certificate(b"e.example")]
            )
        )

    names = build_name_table(*generate_captures())["name"]
    assert names.str.contains("^[ -~]{1,1020}$").all()
    assert {"a.example", "b.example", "c.example", "d.example"} <= set(names)
