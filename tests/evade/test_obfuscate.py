"""Rewritten captures, as tshark reads them."""

import struct
from functools import cache

import numpy as np
import polars as pl
import pytest
from packets import (
    CLIENT,
    SERVER,
    T0,
    add_ethernet,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    build_tcp,
    build_tcp_session,
    build_udp,
)
from wireshark import CHECKSUM_OPTIONS, read_fields, read_streams

from stoutflow.errors import InputError
from stoutflow.evade.packets import capture, obfuscate_capture
from stoutflow.evade.techniques import TECHNIQUES, Conditions
from stoutflow.flows.schema import ACK, SYN
from stoutflow.meter.packets import packets_of

V6 = {"client": "2001:db8::1", "server": "2001:db8::2"}
MESSAGES = [np.random.default_rng(size).bytes(size) for size in (300, 9001, 40_000, 1)]


@pytest.fixture
def rewrite(tmp_path):
    def run(recorded, conditions, seed=1, **options):
        source, target = tmp_path / "in", tmp_path / "out.pcap"
        source.write_bytes(recorded if isinstance(recorded, bytes) else build_pcap(recorded))
        summary = obfuscate_capture(source, target, conditions, seed, **options)
        added = summary.pieces + summary.resent + summary.duplicated
        assert len(rows(target)) == summary.written == summary.read + added - summary.lost
        return target, summary

    return run


def rows(path):
    return np.concatenate([block.packets for block in packets_of([path])])


def times(path):
    return (rows(path)["time"] - T0 * 10**9) / 1e9


def frames(path):
    return [
        block.data[row["frame"] :][: row["captured"]].tobytes()
        for block in packets_of([path])
        for row in block.packets
    ]


@cache
def trickle(count=20_000, gap=0.001):
    """One-byte segments that wait for nothing; number n was sent at n * gap."""
    return add_ethernet(
        (n * gap, build_tcp(CLIENT, 50000, SERVER, 80, ACK, b"x", seq=n)) for n in range(count)
    )


def correlation(values):
    return np.corrcoef(values[:-1], values[1:])[0, 1]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """IPv4, IPv6, wrapping sequence numbers, reused ports, an offload and a mid-stream start."""
    sessions = [
        build_tcp_session(0, MESSAGES),
        build_tcp_session(2, MESSAGES[::-1], isn=5),
        build_tcp_session(0, MESSAGES, gap=0.0001, **V6),
        build_tcp_session(0, MESSAGES, sport=50001, isn=2**32 - 2000),
        build_tcp_session(0, MESSAGES, sport=50002, mss=30_000),
        build_tcp_session(0, MESSAGES[2:], sport=50003, gap=0.0001)[3:],
    ]
    path = tmp_path_factory.mktemp("mixture") / "in.pcap"
    path.write_bytes(build_pcap(sorted(frame for each in sessions for frame in each)))
    return path, read_streams(path, 9)


@pytest.mark.parametrize("name", TECHNIQUES)
def test_the_application_bytes_stay(name, mixture, rewrite):
    source, carried = mixture
    target, summary = rewrite(source.read_bytes(), TECHNIQUES[name])
    assert carried[f"{CLIENT}:50001", f"{SERVER}:80"] == [MESSAGES[0] + MESSAGES[2]]
    assert summary.connections == 6
    assert frames(target) != frames(source) or (times(target) != times(source)).any()
    assert read_streams(target, 9) == carried


@pytest.mark.parametrize(
    ("file", "name"), [("teams.pcap", "o"), ("ssh.pcap", "c"), ("web_wikipedia.pcap", "n")]
)
def test_the_application_bytes_of_real_captures_stay(file, name, data, rewrite):
    source = data / "captures" / "apps" / file
    target, _ = rewrite(source.read_bytes(), TECHNIQUES[name])
    assert read_streams(target, 50) == read_streams(source, 50) != {}


def test_only_corrupt_copies_have_bad_checksums(mixture, rewrite):
    source, carried = mixture
    target, summary = rewrite(source.read_bytes(), Conditions(corruption=0.3, mtu=251))
    seen = read_fields(
        target, "tcp.checksum.status", "ip.checksum.status", "frame.len", "tcp.srcport"
    )
    bad = seen.filter(pl.col("tcp.checksum.status") != 1)
    assert len(bad) == summary.corrupt > 100
    assert 80 not in bad["tcp.srcport"]
    assert set(seen["ip.checksum.status"]) == {1, None}
    assert seen["frame.len"].max() == 14 + 251
    assert read_streams(target, 9, *CHECKSUM_OPTIONS) == carried


def test_the_mss_is_lowered(rewrite):
    header = struct.pack(">HHIIBBH4x", 50000, 80, 1, 0, 0x70, SYN, 9)
    syn = header + bytes.fromhex("01030307020405b4")
    recorded = add_ethernet(
        [(0, build_ip(CLIENT, SERVER, 6, syn)), (1, build_ip(*V6.values(), 6, syn))]
    )
    target, _ = rewrite(recorded, TECHNIQUES["m"])
    assert read_fields(target, "tcp.options.mss_val", "tcp.checksum.status").rows() == [
        (460, 1),
        (440, 1),
    ]


def test_round_trips_add_up_and_a_window_does_not(rewrite):
    for messages, trips in (([b"a", b"b"], 4), ([b"a" * 14_000, b"b"], 4), ([b"a", b"b"] * 3, 6)):
        recorded = build_tcp_session(0, messages)
        target, _ = rewrite(recorded, TECHNIQUES["a"])
        # The SYN, each request, the FIN and the last acknowledgement.
        assert times(target)[-1] == pytest.approx(recorded[-1][0] + trips)


def test_a_long_upload_waits_for_its_window(rewrite):
    recorded = []
    for n in range(100):
        recorded.append(
            (n / 1e4, build_tcp(CLIENT, 50000, SERVER, 80, ACK, bytes(1460), seq=1460 * n))
        )
        recorded.append((n / 1e4, build_tcp(SERVER, 80, CLIENT, 50000, ACK, ack=1460 * (n + 1))))
    target, _ = rewrite(add_ethernet(recorded), TECHNIQUES["a"])
    sent = times(target)[rows(target)["payload_length"] > 0]
    assert np.bincount(sent.astype(int)).tolist() == [0, 10, 20, 40, 30]


def test_an_acknowledgement_waits_for_the_segment_that_fills_a_hole(rewrite):
    recorded = [
        build_tcp(CLIENT, 50000, SERVER, 80, ACK, b"c", seq=2),
        build_tcp(CLIENT, 50000, SERVER, 80, ACK, b"a", seq=0),
        build_tcp(SERVER, 80, CLIENT, 50000, ACK, ack=1),
    ]
    target, _ = rewrite(add_ethernet(enumerate(recorded)), TECHNIQUES["b"])
    assert times(target).tolist() == [8, 9, 10]


@pytest.mark.parametrize(("distribution", "deviation"), [("normal", 1), ("uniform", 3**-0.5)])
def test_delays_match(distribution, deviation, rewrite):
    given = Conditions(delay=5, jitter=1, distribution=distribution, delay_correlation=0.25)
    target, _ = rewrite(trickle(gap=1), given)
    seen = read_fields(target, "tcp.seq_raw", "frame.time_epoch").sort("tcp.seq_raw")
    delays = (seen["frame.time_epoch"] - T0 - seen["tcp.seq_raw"]).to_numpy()
    measured = delays.mean(), delays.std(), correlation(delays)
    assert measured == pytest.approx((5, deviation, 0.25), abs=0.03)


def test_lost_segments_return_with_back_off(rewrite):
    target, _ = rewrite(trickle(gap=1), TECHNIQUES["d"])
    waits, counts = np.unique((times(target) - rows(target)["seq"]).round(3), return_counts=True)
    assert waits[:4].tolist() == [0, 0.2, 0.6, 1.4]
    assert counts[:3] / 20_000 == pytest.approx([0.75, 0.75 / 4, 0.75 / 16], abs=0.01)


@pytest.mark.parametrize("name", "eg")
def test_corruption_matches(name, rewrite):
    given = TECHNIQUES[name]
    target, _ = rewrite(trickle(10_000), given)
    seen = read_fields(target, "tcp.seq_raw", "tcp.checksum.status")
    bad = (seen.sort("tcp.seq_raw", maintain_order=True)["tcp.checksum.status"] == 0).to_numpy()
    expected = given.corruption, given.corruption_correlation
    assert (bad.mean(), correlation(bad)) == pytest.approx(expected, abs=0.02)


def test_duplication_and_reordering_match(rewrite):
    recorded = trickle()
    target, _ = rewrite(recorded, TECHNIQUES["h"])
    assert len(rows(target)) / len(recorded) == pytest.approx(1.05, abs=0.005)
    target, _ = rewrite(recorded, TECHNIQUES["i"])
    order = rows(target)["seq"]
    held = (times(target) - order * 0.001)[order.argsort()]
    assert (held.mean() / 0.01, correlation(held)) == pytest.approx((0.25, 0.5), abs=0.02)
    assert (np.diff(order.astype(int)) < 0).sum() > 1000


def test_the_seed_decides(rewrite):
    first, again, other = (
        rewrite(build_tcp_session(0, MESSAGES), TECHNIQUES["o"], seed)[0].read_bytes()
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_no_conditions_change_nothing(mixture, rewrite):
    recorded = mixture[0].read_bytes()
    assert rewrite(recorded, Conditions())[0].read_bytes() == recorded


def test_other_packets_are_copied_and_counted(rewrite):
    segment = build_tcp(CLIENT, 50001, SERVER, 80, ACK, bytes(2000))[20:]
    others = [
        *add_ethernet([(0, build_udp(CLIENT, 5000, SERVER, 53, bytes(1200)))]),
        *add_ethernet([(0, build_ip(CLIENT, SERVER, 6, segment[:1000], name=1, more=True))]),
        *add_ethernet([(0, build_ip(CLIENT, SERVER, 6, segment[1000:], name=1, offset=1000))]),
        *build_tcp_session(0, client="192.0.2.200"),
    ]
    target, summary = rewrite(
        others + build_tcp_session(), Conditions(delay=9, mtu=250), hosts=[CLIENT]
    )
    assert frames(target)[: len(others)] == [frame for _, frame in others]
    assert sum(summary.unchanged.values()) == (times(target) < 9).sum() == len(others)


def test_tunnels_are_delayed_but_not_cut(rewrite):
    recorded = [
        (at, build_ethernet(build_ip("10.0.0.1", "10.0.0.2", 4, frame[14:])))
        for at, frame in build_tcp_session(0, [bytes(900)])
    ]
    target, summary = rewrite(recorded, Conditions(delay=1, mtu=250))
    assert frames(target) == [frame for _, frame in recorded]
    assert times(target)[0] == 1
    assert summary.warnings[0].endswith("unusual headers: 1.")


def test_snapped_packets_are_cut_by_their_true_length(rewrite):
    whole = rows(rewrite(build_tcp_session(0, MESSAGES), TECHNIQUES["n"])[0])
    snapped = rows(rewrite(build_pcap(build_tcp_session(0, MESSAGES), snap=68), TECHNIQUES["n"])[0])
    for name in ("wire", "ip_length", "seq", "flags"):
        assert (snapped[name] == whole[name]).all()
    assert snapped["captured"].max() == 68


def test_mixed_link_types_and_nanoseconds_survive(rewrite):
    raw = [(at + 1 + 7e-9, frame[14:], 1) for at, frame in build_tcp_session(sport=50001)]
    recorded = build_pcapng(build_tcp_session() + raw, interfaces=((1, 6), (101, 9)))
    target, summary = rewrite(recorded, TECHNIQUES["a"])
    assert "pcapng" in summary.warnings[0]
    assert set(rows(target)["time"] % 1000) == {0, 7}
    assert list(read_streams(target, 2).values()).count([b"answer"]) == 2


def test_an_unknown_link_type_and_a_cut_file_are_named(rewrite):
    target, summary = rewrite(build_pcap(build_tcp_session(), link_type=147)[:-5], TECHNIQUES["a"])
    assert frames(target) == [frame for _, frame in build_tcp_session()[:-1]]
    assert "link type 147" in summary.warnings[0]
    assert "cut short" in summary.warnings[1]


def test_every_capture_format_is_accounted_for(data, tmp_path):
    for source in (data / "captures" / "formats").iterdir():
        given = Conditions(delay=1, loss=0.2, corruption=0.2, mtu=128)
        summary = obfuscate_capture(source, tmp_path / "out", given)
        read, written = (
            sum(len(block.packets) for block in packets_of([path]))
            for path in (source, tmp_path / "out")
        )
        assert written == read + summary.pieces + summary.resent - summary.lost, source.name


def test_damaged_headers_do_not_crash(rewrite):
    rng = np.random.default_rng(0)
    recorded = build_tcp_session(0, MESSAGES[:2]) + build_tcp_session(0, MESSAGES[:2], **V6)
    damaged = []
    for at, frame in recorded * 100:
        changed = bytearray(frame)
        changed[rng.integers(12, 54)] = rng.integers(256)
        damaged.append((at, bytes(changed[: rng.choice([rng.integers(80), 2000])])))
    _, summary = rewrite(damaged, Conditions(jitter=1, loss=0.2, corruption=0.2, mtu=128))
    assert summary.read == len(damaged)


def test_too_large_a_capture_is_refused(rewrite, monkeypatch, tmp_path):
    monkeypatch.setattr(capture, "MAX_PACKETS", 100)
    with pytest.raises(InputError, match="editcap"):
        rewrite(build_tcp_session(0, MESSAGES), TECHNIQUES["n"])
    assert not (tmp_path / "out.pcap").exists()
