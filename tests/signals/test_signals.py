"""Each signal on synthetic traffic, with background browsing."""

import random
from datetime import timedelta

import polars as pl
import pytest
from traffic import HOUR, T0, UNANSWERED, beats, browsing, flow, office, table

import stoutflow
from stoutflow.execution import dataset

OFFICE = office()
HOST, DAY = "10.0.0.5", 24 * HOUR


def scan_flows(rows, background=OFFICE):
    return stoutflow.scan(table([*background, *rows]))


def get_host(report, ip=HOST):
    return next(host for host in report.hosts if host.ip == ip)


def get_top_finding(rows, background=OFFICE):
    """Assert that HOST ranks first, and return its strongest finding."""
    top = scan_flows(rows, background).hosts[0]
    assert top.ip == HOST
    return top.evidence[0]


def list_signals(report, ip=HOST, above=0.2):
    return {item.signal for item in get_host(report, ip).evidence if item.score >= above}


@pytest.mark.parametrize("seed", range(3))
def test_browsing_is_not_flagged(seed):
    assert {host.severity for host in scan_flows([], office(seed=seed)).hosts} <= {"none", "low"}


@pytest.mark.parametrize("jitter", [0, 0.2, 0.5])
@pytest.mark.parametrize("period", [20, 300])
def test_a_beacon_is_found_through_jitter(period, jitter):
    item = get_top_finding(flow(at) for at in beats(period, jitter=jitter))
    assert (item.signal, item.peers, item.other_hosts) == ("beacon", ("203.0.113.9",), 0)
    assert item.measures["period"] == pytest.approx(period, rel=0.15)
    assert item.score >= 0.4
    assert item.filter == "host 10.0.0.5 and host 203.0.113.9 and tcp and port 443"
    assert sum(item.timeline) == item.flows


def test_retries_are_one_contact():
    item = get_top_finding(
        flow(at + late, **UNANSWERED) for at in beats(600) for late in (0, 9, 30)
    )
    assert item.measures["period"] == pytest.approx(600, rel=0.01)


def test_rotation_at_random_is_one_finding_of_high_severity():
    rng = random.Random(1)
    servers = [("203.0.113.9", 443), ("192.0.2.77", 8443), ("198.51.100.3", 4433)]
    report = scan_flows(flow(at, HOST, *rng.choice(servers)) for at in beats(240, jitter=0.1))
    (item,) = (item for item in get_host(report).evidence if item.signal == "beacon")
    assert set(item.peers) == {server for server, _ in servers}
    assert get_host(report).severity == "high"


def test_unrelated_pollers_with_one_period_stay_below_high():
    sizes = {"203.0.113.9": 500, "192.0.2.77": 900, "198.51.100.3": 2000}
    rows = [
        flow(at, HOST, ip, src_bytes=n)
        for ip, n in sizes.items()
        for at in beats(300, begin=n / 10)
    ]
    host = get_host(scan_flows(rows))
    assert host.severity == "medium"


def test_ten_hosts_that_share_a_server_are_all_found():
    hosts = {f"10.0.0.{n}" for n in range(1, 11)}
    report = scan_flows(
        flow(at, host) for host in hosts for at in beats(180, jitter=0.2, seed=host)
    )
    assert {host.ip for host in report.hosts[:10]} == hosts
    assert all(host.severity != "none" for host in report.hosts[:10])
    assert "9 other hosts" in report.hosts[0].evidence[0].summary


def test_a_service_that_everyone_polls_is_no_beacon():
    report = scan_flows(flow(at, f"10.0.0.{n}") for n in range(1, 31) for at in beats(300, begin=n))
    assert not list_signals(report)


def test_ntp_is_recognized_by_message_size_not_port():
    ntp = {"proto": "udp", "outcome": "open", "src_packets": 1, "dst_packets": 1, "port": 123}
    assert not list_signals(
        scan_flows(flow(at, **ntp, src_bytes=90, dst_bytes=90) for at in beats(64))
    )
    assert "beacon" in list_signals(scan_flows(flow(at, **ntp, src_bytes=300) for at in beats(64)))


def test_a_stream_cut_by_the_exporter_is_no_beacon():
    segment = {"proto": "udp", "outcome": "open", "src_port": 40000, "duration": 299.5}
    assert "beacon" not in list_signals(
        scan_flows(flow(at, port=7777, **segment) for at in beats(300)), above=0
    )


def test_a_beacon_in_the_last_day_of_a_month_has_its_own_dates():
    rows = (flow(at, port=4444) for at in beats(120, 30 * DAY, begin=29 * DAY))
    item = get_top_finding(rows, office(hosts=12, seconds=30 * DAY))
    assert item.first_seen == (T0 + timedelta(days=29)).timestamp()
    assert item.score >= 0.8


def test_a_slow_beacon_shows_in_a_month():
    item = get_top_finding(
        (flow(at) for at in beats(6 * HOUR, 30 * DAY, 0.1)), office(12, 30 * DAY)
    )
    assert item.signal == "beacon"


def test_short_single_host_input_ranks_servers_and_notes_gaps():
    report = scan_flows((flow(at) for at in beats(20, 600)), browsing(HOST, 600))
    assert report.servers[0].ip == "203.0.113.9"
    assert report.hosts[0].evidence[0].other_hosts is None
    assert report.som is None
    assert "rarity and the graph are off" in report.notes[0]
    assert "covers only" in report.notes[1]


def test_sensor_downtime_does_not_lower_a_beacons_score():
    day = table([*OFFICE, *(flow(at) for at in beats(300))])
    later = day.with_columns(pl.col("start") + timedelta(days=3))
    report = stoutflow.scan(pl.concat([day, later]))
    assert report.period.observed < 9 * HOUR
    assert get_host(report).score >= get_host(stoutflow.scan(day)).score


def test_too_little_data_is_reported():
    report = scan_flows([flow(0), flow(5)], [])
    assert report.hosts[0].too_little_data
    assert "Too little data" in report.notes[0]


@pytest.mark.parametrize(
    "target",
    [
        lambda n: (f"192.0.2.{n}", 25),
        lambda n: (f"10.0.1.{n}", 445),
        lambda n: (f"2001:db8::{n + 1:x}", 22),
        lambda n: ("10.0.0.20", n + 1),
    ],
    ids=["spam", "worm inside", "ipv6", "port scan"],
)
def test_failed_fan_out_is_high(target):
    item = get_top_finding(flow(100 + 2 * n, HOST, *target(n), **UNANSWERED) for n in range(200))
    assert (item.signal, item.measures["targets"]) == ("fanout", 200)
    assert item.score >= 0.8


def test_multicast_and_icmp_errors_are_no_fan_out():
    group = [flow(n, HOST, f"239.1.1.{n}", 1900, proto="udp", **UNANSWERED) for n in range(200)]
    errors = [
        flow(n, HOST, f"192.0.2.{n}", 3, proto="icmp", src_port=3, **UNANSWERED) for n in range(200)
    ]
    assert "fanout" not in list_signals(scan_flows(group + errors), above=0)


def test_resolver_role_suppresses_fan_out_to_dead_name_servers():
    dns = {"proto": "udp", "port": 53}
    dead = [flow(n, HOST, f"192.0.2.{n}", **dns, **UNANSWERED) for n in range(100)]
    clients = [flow(n, f"10.0.0.{n}", HOST, **dns, outcome="open") for n in range(10, 20)]
    assert get_host(scan_flows(dead)).severity == "high"
    resolver = get_host(scan_flows(dead + clients))
    assert resolver.roles == ("resolver",)
    assert resolver.score < 0.5


@pytest.mark.parametrize(
    ("role", "rows"),
    [
        ("mail server", [flow(n, f"192.0.2.{n}", HOST, 25) for n in range(9)]),
        ("poller", [flow(at, HOST, f"10.0.0.{n}", 161) for n in range(6, 14) for at in beats(300)]),
        ("peer-to-peer", [flow(n, HOST, f"192.0.2.{n}", 20000 + 97 * n) for n in range(60)]),
        (
            "proxy",
            [flow(n, f"10.0.0.{n}", HOST, 3128) for n in range(10, 20)]
            + [flow(n, HOST, f"192.0.2.{n}") for n in range(60)],
        ),
        ("NAT gateway", [row for seed in range(60) for row in browsing(HOST, seed=seed)]),
    ],
)
def test_roles_are_recognized_and_stay_below_medium(role, rows):
    host = get_host(scan_flows(rows))
    assert role in host.roles
    assert host.score < 0.5


def test_flood_is_flagged():
    item = get_top_finding(flow(500 + n / 20, port=80, **UNANSWERED) for n in range(2000))
    assert (item.signal, item.flows) == ("flood", 2000)


def test_long_connection_is_flagged():
    item = get_top_finding([flow(10, port=6667, duration=3.9 * HOUR, src_bytes=9000)])
    assert (item.signal, item.measures["held"]) == ("long", 3.9 * HOUR)


def test_upload_is_flagged_but_download_is_not():
    assert (
        get_top_finding([flow(10, src_bytes=800_000_000, dst_bytes=9_000_000)]).signal == "upload"
    )
    assert "upload" not in list_signals(
        scan_flows([flow(10, src_bytes=9_000_000, dst_bytes=800_000_000)])
    )


def test_aperiodic_rare_server_is_flagged():
    rng = random.Random(0)
    assert (
        get_top_finding(flow(rng.uniform(0, 4 * HOUR), port=4444) for _ in range(60)).signal
        == "rare"
    )


def test_upload_far_above_the_ports_baseline_is_flagged():
    baseline = [flow(n, f"10.0.0.{n}", f"192.0.2.{n}", 5222) for n in range(10, 16)]
    item = get_top_finding([*baseline, flow(10, port=5222, src_bytes=2_000_000, dst_bytes=100_000)])
    assert (item.signal, round(item.measures["excess"])) == ("upload", 2857)


def test_a_backup_over_the_web_stays_below_high():
    backup = [flow(600 * n, src_bytes=2_000_000_000, dst_bytes=20_000_000) for n in (1, 4, 13)]
    assert get_host(scan_flows(backup)).severity == "medium"


def test_outbreak_on_a_new_server_does_not_depend_on_partitioning(monkeypatch):
    hosts = [f"10.0.0.{n}" for n in range(1, 7)]
    times = list(beats(900, 3 * DAY, jitter=0.9, begin=2 * DAY))
    rows = [flow(at, host, port=4444) for host in hosts for at in times]

    def list_results():
        report = scan_flows(rows, office(12, 3 * DAY))
        findings = (get_host(report, host).evidence[0] for host in hosts)
        return [
            (item.score, item.other_hosts, "new" in (item.signal, *item.also)) for item in findings
        ]

    expected = list_results()
    assert {result[1:] for result in expected} == {(5, True)}
    monkeypatch.setattr(dataset, "PARTITION_ROWS", 1000)
    assert list_results() == expected
