import io
import os
import random

import polars as pl
import pytest
from messages import QUIC_SALTS, build_client_hello, build_crypto_frame, build_quic_initial
from packets import CLIENT, SERVER, add_ethernet, build_pcap, build_udp
from wireshark import run_tshark

from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.events import EVENT_SCHEMA
from stoutflow.meter import names, quic
from stoutflow.meter.packets import read_packets

ROUND_COUNT = int(os.environ.get("STOUTFLOW_FUZZ", "300"))
LONG_HELLO = build_client_hello(b"a.example", 1800)[5:]  # QUIC has no records
ACK = b"\2\5\0\1\0\1\1"  # of two ranges


def build_udp_packets(*datagrams, port=50000):
    return [(0, build_udp(CLIENT, port, SERVER, 443, datagram)) for datagram in datagrams]


def extract_events(content):
    events = [pl.DataFrame(schema=EVENT_SCHEMA)]
    extractor = names.NameExtractor(events.append)
    for block in read_packets(Stream(io.BytesIO(content), Input(None))):
        extractor.add(block)
    extractor.flush()
    return pl.concat(events)


def extract_names(packets):
    return extract_events(build_pcap(add_ethernet(packets)))["name"].to_list()


def split_hello(message, **options):
    """Two packets of shuffled frames, with padding and pings between them."""
    frames = [
        build_crypto_frame(offset, message[offset : offset + 100]) + b"\0\0\1"
        for offset in range(0, len(message), 100)
    ]
    random.Random(0).shuffle(frames)
    return [build_quic_initial(b"".join(frames[number::2]), number, **options) for number in (0, 1)]


@pytest.mark.parametrize("version", QUIC_SALTS)
def test_retransmitted_split_hello_yields_one_event(version):
    events = extract_events(
        build_pcap(add_ethernet(build_udp_packets(*split_hello(LONG_HELLO, version=version) * 2)))
    )
    assert events[:, 1:9].rows() == [
        ("quic", "udp", CLIENT, 50000, SERVER, 443, "a.example", "name")
    ]


def test_names_match_tshark(tmp_path):
    packets = []
    for n, version in enumerate(QUIC_SALTS):
        datagram = build_quic_initial(
            build_crypto_frame(0, LONG_HELLO), version=version, first_id=bytes([n]) * 8
        )
        packets += build_udp_packets(datagram, port=50000 + n)
    (tmp_path / "a.pcap").write_bytes(build_pcap(add_ethernet(packets)))
    output = run_tshark(tmp_path / "a.pcap", "-Tfields", "-etls.handshake.extensions_server_name")
    assert output.split() == extract_names(packets) == ["a.example"] * len(QUIC_SALTS)


def test_hello_continues_under_server_connection_id():
    rest = build_quic_initial(
        ACK + build_crypto_frame(900, LONG_HELLO[900:]), 1, destination_id=b"server's"
    )
    assert extract_names(
        build_udp_packets(build_quic_initial(build_crypto_frame(0, LONG_HELLO[:1000])), rest)
    ) == ["a.example"]


def test_coalesced_packets():
    assert extract_names(build_udp_packets(b"".join(split_hello(LONG_HELLO)) + bytes(9))) == [
        "a.example"
    ]


def test_reused_port_yields_both_names():
    second = build_quic_initial(
        build_crypto_frame(0, build_client_hello(b"b.example")[5:]), first_id=b"another id"
    )
    assert extract_names(build_udp_packets(*split_hello(LONG_HELLO), second)) == [
        "a.example",
        "b.example",
    ]


def test_incomplete_hello_yields_no_event():
    packets = split_hello(build_client_hello(b"", 1800)[5:])
    assert extract_names(build_udp_packets(*packets)) == [None]
    assert extract_names(build_udp_packets(packets[0])) == []


def test_only_client_initials_are_decrypted(monkeypatch):
    decrypted, first = [], build_quic_initial(build_crypto_frame(0, LONG_HELLO))
    monkeypatch.setattr(
        quic.HelloReassembler, "add", lambda _, _connection, datagram: decrypted.append(datagram)
    )
    reply = (0, build_udp(SERVER, 443, CLIENT, 50000, build_quic_initial(ACK, side=b"server")))
    extract_names(
        [
            *build_udp_packets(first),
            reply,
            *build_udp_packets(b"\xe0" + first[1:], b"\x40" + first[1:]),
        ]
    )
    assert decrypted == [first]


def test_buffer_overflow_loses_no_events(monkeypatch):
    monkeypatch.setattr(names, "_BATCH_ROWS", 260)
    first = build_quic_initial(build_crypto_frame(0, LONG_HELLO))
    assert (
        extract_names(
            [p for port in range(2000, 2020) for p in build_udp_packets(first, port=port)]
        )
        == ["a.example"] * 20
    )


def test_oldest_hello_is_evicted(monkeypatch):
    monkeypatch.setattr(quic, "MAX_CONNECTION_COUNT", 2)
    hellos, (first, second) = quic.HelloReassembler(), split_hello(LONG_HELLO)
    assert [hellos.add(connection, first) for connection in range(3)] == [None] * 3
    assert [hellos.add(connection, second) for connection in (2, 1, 0)] == [
        LONG_HELLO,
        LONG_HELLO,
        None,
    ]


def test_hello_is_dropped_after_packet_limit():
    pings = [build_quic_initial(b"\1", number) for number in range(2, 40)]
    assert extract_names(build_udp_packets(*pings, *split_hello(LONG_HELLO))) == []


def test_malformed_packets_yield_printable_names():
    """Corrupt the unencrypted header, and encrypt arbitrary frames."""
    rng, short = random.Random(0), build_client_hello(b"b.example")[5:]

    def corrupt_bytes(data, span):
        data = bytearray(data)
        for _ in range(rng.randrange(3)):
            offset = rng.randrange(span)
            data[offset : offset + 1] = rng.choice(
                [b"", b"\0", b"\xff", b"\xff" * 8, rng.randbytes(1)]
            )
        return bytes(data[: rng.randrange(1, len(data))] if rng.random() < 0.2 else data)

    def generate_frame():
        offset = rng.choice([0, 0, 3, quic.MAX_HELLO_BYTES - 1, 2**62 - 1, rng.randrange(9000)])
        invalid = [b"\3\0\0" + b"\xff" * 20, b"\6\0\0" * 300, rng.randbytes(9), b"\6\0\1\1"]
        valid = [
            ACK,
            build_crypto_frame(offset, corrupt_bytes(short, len(short))),
            build_crypto_frame(0, corrupt_bytes(short, 9)),
        ]
        return corrupt_bytes(rng.choice([*invalid, *valid * 3]), 9)

    hellos, packets = quic.HelloReassembler(), []
    for number in range(4 * ROUND_COUNT):
        frames = b"".join(generate_frame() for _ in range(rng.randrange(4)))
        datagram = build_quic_initial(frames, number % 999, version=rng.choice([*QUIC_SALTS]))
        datagram = corrupt_bytes(datagram, 30) if number % 3 == 0 else datagram
        message = hellos.add(number // 2, datagram)
        assert message is None or 4 <= len(message) <= quic.MAX_HELLO_BYTES
        packets += build_udp_packets(datagram, port=1024 + number // 2 % 60_000)
    assert all(len(state.data) <= quic.MAX_HELLO_BYTES for state in hellos._hellos.values())
    escaped = pl.Series(extract_names(packets))
    assert escaped.str.contains("^[ -~]{1,1020}$").all()
    assert "b.example" in escaped
