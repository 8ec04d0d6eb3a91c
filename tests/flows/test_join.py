import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from traffic import flow, records

from stoutflow.execution.flows import sort_flows_by_time
from stoutflow.flows.join import join_records
from stoutflow.flows.schema import ACK, FIN, RST, SYN

CLIENT, SERVER = ("10.0.0.5", 50000), ("203.0.113.9", 443)
WHOLE = SYN | ACK | FIN


def half(at, sender, receiver, flags=None, size=100, **changes):
    """One direction, as NetFlow writes it."""
    row = flow(at, sender[0], receiver[0], receiver[1], src_port=sender[1], src_packets=1)
    row |= {"packets": 1, "dst_packets": 0, "src_bytes": size, "dst_bytes": 0}
    return row | {"src_flags": flags, "one_way": True} | changes


def joined(*rows):
    return sort_flows_by_time(join_records(records(*rows)))


def test_both_ends_closing_and_the_last_ack_are_one_flow():
    flows = joined(
        half(0.01, SERVER, CLIENT, WHOLE, 900),
        half(0, CLIENT, SERVER, WHOLE, 300),
        half(2, CLIENT, SERVER, ACK, 40, duration=0.0),
    )
    assert flows.select("src_ip", "src_bytes", "dst_bytes", "outcome", "duration").rows() == [
        ("10.0.0.5", 340, 900, "closed", 2.0)
    ]


def test_a_reused_port_is_a_new_flow_but_a_retried_syn_is_not():
    twice = [
        half(at, *ends, WHOLE) for at in (0, 2) for ends in [(CLIENT, SERVER), (SERVER, CLIENT)]
    ]
    assert joined(*twice)["packets"].to_list() == [2, 2]
    retries = joined(*(half(at, CLIENT, SERVER, SYN) for at in (0, 1, 3, 7)))
    assert retries.select("packets", "outcome").rows() == [(4, "unanswered")]


@pytest.mark.parametrize(("lag", "coarse"), [(0, False), (-20, True)])
@pytest.mark.parametrize(("proto", "flags"), [("tcp", WHOLE), ("tcp", None), ("udp", None)])
def test_a_high_server_port_does_not_turn_a_channel_round(proto, flags, lag, coarse):
    server, marks = (SERVER[0], 65000), {"proto": proto, "coarse": coarse}
    rows = []
    for n in range(3):
        client = (CLIENT[0], 50000 + n)
        rows += [half(300 * n, client, server, flags, **marks)]
        rows += [half(300 * n + lag, server, client, flags, **marks)]
    assert joined(*rows).select("src_ip", "dst_port").rows() == [(CLIENT[0], 65000)] * 3


def test_a_refusal_is_told_from_a_reset():
    refused = joined(half(0, CLIENT, SERVER, SYN), half(0, SERVER, CLIENT, RST | ACK))
    reset = joined(half(0, CLIENT, SERVER, SYN | ACK | RST), half(0, SERVER, CLIENT, SYN | ACK))
    assert [refused["outcome"].item(), reset["outcome"].item()] == ["refused", "reset"]


def test_a_sensor_that_sees_one_direction_reports_no_failure():
    assert joined(half(0, CLIENT, SERVER, WHOLE))["outcome"].item() == "unknown"


def test_datagrams_from_one_port_stay_apart_when_minutes_apart():
    ends = ("10.0.0.5", 40000), ("203.0.113.9", 7777)
    assert joined(*(half(at, *ends, proto="udp") for at in (0, 5, 10))).height == 1
    assert joined(*(half(at, *ends, proto="udp") for at in (0, 300, 600))).height == 3


@pytest.mark.parametrize(
    ("row", "client"),
    [
        (flow(0, "224.0.0.251", "10.0.0.5", 5353, src_port=5353, proto="udp"), "10.0.0.5"),
        (flow(0, "ff02::fb", "fe80::1", 5353, src_port=5353, proto="udp"), "fe80::1"),
        (flow(0, "203.0.113.9", "10.0.0.5", 0, src_port=0, proto="icmp"), "10.0.0.5"),
        (flow(0, "203.0.113.9", "10.0.0.5", 50000, src_port=53, proto="udp"), "10.0.0.5"),
        (flow(0, "203.0.113.9", "10.0.0.5", 50000, src_port=443, src_flags=ACK), "10.0.0.5"),
    ],
    ids=["multicast", "multicast6", "echo reply", "dns reply", "mid-stream"],
)
def test_a_flow_seen_from_the_server_is_turned_with_its_counters(row, client):
    turned = joined(row).row(0, named=True)
    assert (turned["src_ip"], turned["src_bytes"], turned["dst_bytes"]) == (client, 900, 700)


def test_a_scan_from_a_service_port_keeps_its_sender():
    assert joined(half(0, ("203.0.113.9", 80), CLIENT, SYN))["src_ip"].item() == "203.0.113.9"


def test_a_malicious_piece_labels_the_whole_flow():
    flows = joined(
        half(0, CLIENT, SERVER, WHOLE, label="benign", family="normal"),
        half(1, SERVER, CLIENT, WHOLE, label="malicious", family="bot"),
    )
    assert flows.select("label", "family").rows() == [("malicious", "bot")]


ENDS = st.sampled_from([CLIENT, SERVER, ("10.0.0.5", 50001), ("2001:db8::1", 6000)])
HALVES = st.builds(
    half,
    st.integers(0, 200),
    ENDS,
    ENDS,
    st.sampled_from([None, SYN, SYN | ACK, WHOLE, ACK, RST]),
    proto=st.sampled_from(["tcp", "udp"]),
)


@given(st.lists(HALVES, min_size=1, max_size=12), st.integers(1, 10**6))
def test_joining_loses_nothing_and_padding_changes_no_flow(rows, extra):
    flows = joined(*rows)
    assert flows["packets"].sum() == len(rows)
    assert flows["src_bytes"].sum() + flows["dst_bytes"].sum() == 100 * len(rows)
    padded = joined(*(row | {"src_bytes": 100 + extra, "duration": extra} for row in rows))
    identity = pl.col("start", "src_ip", "src_port", "dst_ip", "dst_port", "proto", "outcome")
    assert_frame_equal(flows.select(identity), padded.select(identity), check_row_order=False)


@given(st.lists(HALVES, min_size=2, max_size=10), st.randoms())
def test_the_order_of_records_does_not_matter(rows, rng):
    shuffled = rng.sample(rows, len(rows))
    assert_frame_equal(joined(*rows), joined(*shuffled), check_row_order=False)
