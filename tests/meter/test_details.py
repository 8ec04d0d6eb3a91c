import hashlib
import io
import os
import random
import shutil
import subprocess
from datetime import UTC, datetime

import polars as pl
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from messages import build_crypto_frame, build_handshake, build_quic_initial, prefix_length
from packets import (
    CLIENT,
    SERVER,
    add_ethernet,
    build_pcap,
    build_tcp,
    build_tcp_session,
    build_udp,
)

from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.events import DETAIL_SCHEMA, EVENT_SCHEMA, unpack_details
from stoutflow.flows.hostnames import IS_REQUEST
from stoutflow.flows.schema import ACK
from stoutflow.meter import details, messages, names
from stoutflow.meter.certificates import parse_certificate_names
from stoutflow.meter.packets import read_packets

ROUND_COUNT = int(os.environ.get("STOUTFLOW_FUZZ", "300"))
GET = b"GET /a HTTP/1.1\r\nHost: a.test\r\n\r\n"
POST = (
    b"POST /form.php?q=1 HTTP/1.1\r\nHost: a.test\r\nCookie: " + b"c" * 200 + b"\r\n"
    b"user-AGENT:  curl/8\t1 \r\nReferer: https://user@B.test:8443/page\r\n"
    b"Content-Length: 4\r\n\r\ndata"
)
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: Text/Plain; charset=utf-8\r\n\r\n"
CHUNKED_RESPONSE = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n40\r\n"
EXECUTABLE = b"MZ" + bytes(62)
BANNERS = [b"SSH-2.0-client_1\r\n", b"SSH-2.0-server_2\r\n"]
# With GREASE values in the ciphers, the extensions and the groups.
HELLO = build_handshake(
    1,
    b"\3\3" + bytes(33) + prefix_length(2, b"\x1a\x1a\x13\1\xc0\x2f") + b"\1\0"
    + prefix_length(
        2,
        b"\x2a\x2a\0\0"
        + b"\0\0" + prefix_length(2, prefix_length(2, b"\0" + prefix_length(2, b"a.test")))
        + b"\0\x15" + prefix_length(2, bytes(200))
        + b"\0\x0a" + prefix_length(2, prefix_length(2, b"\x3a\x3a\0\x1d\0\x17"))
        + b"\0\x0b\0\2\1\0",
    ),
)  # fmt: skip
JA3 = hashlib.md5(b"771,4865-49199,0-21-10-11,29-23,0").hexdigest()
SUBJECT, ISSUER = r"CN=a.test,O=Müller\, Inc.,C=DE", "CN=Issuer,1.2.840.9999=x"


def build_der():
    key, date = Ed25519PrivateKey.from_private_bytes(bytes(32)), datetime(2024, 1, 1, tzinfo=UTC)
    issuer, subject = map(x509.Name.from_rfc4514_string, (ISSUER, SUBJECT))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, date, date)
    alternatives = x509.SubjectAlternativeName([x509.DNSName("a.test"), x509.DNSName("*.b.test")])
    return builder.add_extension(alternatives, False).sign(key, None).public_bytes(Encoding.DER)


DER = build_der()
SERVER_HANDSHAKE = build_handshake(2, b"\3\3" + bytes(33) + b"\xc0\x2f\0") + build_handshake(
    11, prefix_length(3, prefix_length(3, DER))
)


def read_blocks(frames, **options):
    return read_packets(Stream(io.BytesIO(build_pcap(frames, **options)), Input(None)))


def extract_events(frames, extractor_class=names.NameExtractor, **options):
    batches = [pl.DataFrame(schema=EVENT_SCHEMA)]
    extractor = extractor_class(batches.append)
    for block in read_blocks(frames, **options):
        extractor.add(block)
    extractor.flush()
    return unpack_details(pl.concat(batches))


def extract_details(exchange, **options):
    rows = extract_events(build_tcp_session(0, exchange, **options)).select(DETAIL_SCHEMA.names())
    return [
        {key: value for key, value in row.items() if value is not None} for row in rows.to_dicts()
    ]


@pytest.mark.parametrize("mss", [1460, 60, 7])
def test_response_fields_join_their_request(mss):
    assert extract_details([POST, RESPONSE + b"text"], mss=mss) == [
        {
            "operation": "POST",
            "resource": "/form.php?q=1",
            "agent": r"curl/8\x091",
            "referrer": "b.test",
            "request_bytes": 4,
            "status": "200",
            "file_type": "text/plain",
        }
    ]


def test_absent_header_is_empty_and_truncated_header_is_null():
    [complete] = extract_details([GET])
    assert (complete["agent"], complete["referrer"], complete["request_bytes"]) == ("", "", 0)
    truncated = extract_events(build_tcp_session(0, [POST]), snap=150)
    assert truncated.select("operation", "agent", "request_bytes").rows() == [("POST", None, None)]


@pytest.mark.parametrize("mss", [1460, len(RESPONSE), len(RESPONSE) + 1])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (RESPONSE + EXECUTABLE, "application/x-dosexec"),
        (CHUNKED_RESPONSE + EXECUTABLE, "application/x-dosexec"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + RESPONSE + b"\x7fELF", "application/x-executable"),
        (RESPONSE + b"\xca\xfe\xba\xbe\0\0\0\x34", "application/x-java-applet"),
        (RESPONSE + b"\xca\xfe\xba\xbe\0\0\0\2", "application/x-mach-o-executable"),
        (RESPONSE + b"#!/bin/sh\n", "text/x-shellscript"),
        (RESPONSE + b"no MZ", "text/plain"),
    ],
)
def test_file_type_follows_magic_number(response, expected, mss):
    [event] = extract_details([GET, response], mss=mss)
    assert (event["status"], event["file_type"]) == ("200", expected)


def test_each_request_gets_its_own_response():
    second, missing = GET.replace(b"/a", b"http://a.test/b"), b"HTTP/1.1 404 Not Found\r\n\r\n"
    events = extract_details([GET, missing, second, RESPONSE])
    assert [(row["resource"], row["status"]) for row in events] == [("/a", "404"), ("/b", "200")]
    events = extract_details([GET + second, missing])
    assert [(row["resource"], row.get("status")) for row in events] == [("/a", "404"), ("/b", None)]


def test_response_without_request_is_no_request():
    events = extract_events(build_tcp_session(0, [b"?", RESPONSE]))
    assert events.select("src_ip", "dst_port", "name", "status", IS_REQUEST).rows() == [
        (CLIENT, 80, None, "200", False)
    ]


def test_other_text_protocols_give_no_events():
    assert extract_details([b"USER anonymous\r\n\r\n", b"HTTP/ is no status\r\n\r\n"]) == []


def test_full_buffer_loses_no_details(monkeypatch):
    monkeypatch.setattr(details, "_BATCH_ROWS", 300)
    events = extract_details([GET, RESPONSE + EXECUTABLE] * 500)
    assert [event["status"] for event in events] == ["200"] * 500


@pytest.mark.parametrize("mss", [1460, 100, 7])
def test_tls_event_has_ja3_and_certificate(mss):
    digest = hashlib.sha1(DER).hexdigest()
    assert extract_details([HELLO, SERVER_HANDSHAKE], mss=mss) == [
        {
            "ja3": JA3,
            "subject": SUBJECT,
            "issuer": ISSUER,
            "certificate_hash": digest,
            "certificate_names": "a.test,*.b.test",
        }
    ]


def test_quic_event_has_ja3():
    datagram = build_quic_initial(build_crypto_frame(0, HELLO[5:]))
    events = extract_events(add_ethernet([(0, build_udp(CLIENT, 50000, SERVER, 443, datagram))]))
    assert events.select("kind", "name", "ja3").rows() == [("quic", "a.test", JA3)]


@pytest.mark.parametrize(("dport", "skipped_count"), [(22, 0), (60022, 0), (22, 3)])
def test_ssh_event_has_client_version(dport, skipped_count):
    events = extract_events(build_tcp_session(0, BANNERS, dport=dport)[skipped_count:])
    assert events.select("kind", "src_ip", "agent").rows() == [("ssh", CLIENT, "SSH-2.0-client_1")]


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_fields_match_tshark(tmp_path):
    frames = build_tcp_session(0, [HELLO, SERVER_HANDSHAKE], dport=443, mss=100)
    frames += build_tcp_session(1, [POST, b"HTTP/1.1 204 No Content\r\n\r\n"], mss=100)
    (tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    fields = {
        "ja3": "tls.handshake.ja3",
        "operation": "http.request.method",
        "resource": "http.request.uri",
        "status": "http.response.code",
    }
    command = [
        "tshark",
        "-nr",
        tmp_path / "a.pcap",
        "-Tfields",
        *(f"-e{f}" for f in fields.values()),
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    events = extract_events(frames)
    assert set(output.split()) == {events[name].drop_nulls().item() for name in fields}


def mutate_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 6)):
        index = rng.randrange(len(data))
        values = rng.choices(
            [0, 9, 10, 13, 32, 0x80, 0xFF, rng.randrange(256)], k=rng.choice([1, 1, 3])
        )
        data[index : index + rng.choice([1, 1, 1, 9])] = bytes(values)
    return bytes(data[: rng.choice([None, None, rng.randint(1, len(data))])])


@pytest.mark.parametrize(
    "exchange",
    [
        (POST, RESPONSE + EXECUTABLE),
        (GET * 300, b"HTTP/1.1 100 Continue\r\n\r\n" + CHUNKED_RESPONSE + EXECUTABLE),
        (GET[:-2] + b"User-Agent: \xff\xff\xff\xff\r\n" * 600, RESPONSE),
        (HELLO, SERVER_HANDSHAKE),
        BANNERS,
    ],
    ids=["post", "pipelined", "oversized", "tls", "ssh"],
)
def test_fuzzed_messages_do_not_affect_a_later_connection(exchange):
    rng, frames = random.Random(0), []
    for index in range(ROUND_COUNT):
        mutated = [mutate_bytes(message, rng) for message in exchange]
        mss = rng.choice([90, 1460, 20_000])
        frames += build_tcp_session(index, mutated, sport=1024 + index % 60_000, mss=mss)
    frames += build_tcp_session(ROUND_COUNT, [GET, RESPONSE], dport=81)
    events = extract_events(frames)
    assert events.filter(dst_port=81).select("resource", "status").rows() == [("/a", "200")]
    assert events.height > ROUND_COUNT // 4


def test_fuzzed_certificate_gives_all_names_or_none():
    rng = random.Random(0)
    results = (parse_certificate_names(mutate_bytes(DER, rng)) for _ in range(20 * ROUND_COUNT))
    assert {tuple(map(type, pair)) for pair in results} == {(str,) * 3, (type(None),) * 3}


def build_segments(times, *, sport=50000, advance=10, client=CLIENT):
    """Build a client segment at each of `times`, and the server's reply to it."""
    packets = []
    for index, time in enumerate(times):
        seq = (2**32 - 50 + advance * index) % 2**32
        packets.append((time, build_tcp(client, sport, SERVER, 443, ACK, bytes(10), seq=seq)))
        packets.append(
            (time + 0.01, build_tcp(SERVER, 443, client, sport, ACK, b"ok", seq=2 * index))
        )
    return add_ethernet(packets)


def extract_messages(frames, **options):
    events = extract_events(frames, messages.MessageExtractor, **options)
    return events.select("src_ip", "message_count", "message_gap", "message_regularity").rows()


@pytest.mark.parametrize("count", [4, 1000])
def test_heartbeat_bursts_are_counted(count):
    times = [30 * index + delay for index in range(count) for delay in (0, 0.1, 0.2)]
    assert extract_messages(build_segments(times), snap=54) == [(CLIENT, count, 30, 1)]


def test_irregular_messages_have_low_regularity():
    assert extract_messages(build_segments([0, 1, 5, 15, 55, 155])) == [(CLIENT, 6, 10, 0.2)]


def test_retransmissions_and_brief_connections_give_no_event():
    assert extract_messages(build_segments(range(0, 300, 30), advance=0)) == []
    assert extract_messages(build_segments(range(8))) == []


def test_closed_connections_on_one_port_are_separate():
    frames = [
        frame
        for start in (0, 1000)
        for frame in build_tcp_session(start, [b"ping", b"pong"] * 5, gap=2, dport=60000)
    ]
    assert extract_messages(frames) == [(CLIENT, 5, 8, 1)] * 2


def test_held_connection_survives_a_full_table(monkeypatch):
    monkeypatch.setattr(messages, "MAX_CONNECTION_COUNT", 16)
    frames = build_segments(range(0, 600, 30))
    for index in range(400):
        frames += build_segments([100 + index], sport=2000 + index)
    assert extract_messages(sorted(frames)) == [(CLIENT, 20, 30, 1)]


def test_full_batch_and_eviction_lose_no_held_connection(monkeypatch):
    monkeypatch.setattr(messages, "MAX_CONNECTION_COUNT", 16)
    monkeypatch.setattr(messages, "_BATCH_ROWS", 3)
    frames = []
    for index in range(50):
        frames += build_segments(range(5000 * index, 5000 * index + 50, 10), sport=2000 + index)
    assert extract_messages(frames) == [(CLIENT, 5, 10, 1)] * 50


def test_flush_repeats_an_open_connection_only_when_its_count_doubles():
    batches, frames = [], build_segments(range(0, 200, 10))
    extractor = messages.MessageExtractor(batches.append)
    for frame in frames:
        extractor.add(next(read_blocks([frame])))
        extractor.flush()
    assert unpack_details(pl.concat(batches))["message_count"].to_list() == [4, 8, 16]
