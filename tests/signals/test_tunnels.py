"""Tunnels, generated names and lateral movement, with benign look-alikes. All synthetic."""

import pytest
from traffic import HOUR, UNANSWERED, beats, flow, office, table
from zeek import DAY, HOST, RESOLVER, Logs, serious

import stoutflow

ZONE = "relay-example.org"


@pytest.fixture
def logs():
    return Logs().browse()


def list_flagged(report):
    return [(item.selector.host, item.signal) for item in serious(report)]


@pytest.mark.parametrize(
    "reply", [{"answer": "192.0.2.1"}, {}, {"rcode_name": None}], ids=["address", "missing", "none"]
)
def test_slow_tunnel_is_attributed_to_client_not_resolver(logs, tmp_path, reply):
    for at in logs.at_random(900):
        name = f"{logs.letters(32)}.t.{ZONE}"
        logs.look_up(at, name, **reply)
        logs.look_up(at + 0.01, name, host=RESOLVER, resolver="203.0.113.53", **reply)
    report = logs.scan(tmp_path)
    assert list_flagged(report) == [(HOST, "dns_tunnel")]
    (item,) = serious(report)
    assert (item.domains, item.peers, item.score >= 0.8) == ((ZONE,), (), True)


@pytest.mark.parametrize("site_count", [5, 300])
def test_tunnel_over_many_sites_is_flagged(logs, tmp_path, site_count):
    for index, at in enumerate(logs.at_random(60)):
        logs.look_up(at, f"{logs.letters(40)}.relay{index % site_count}-example.org", "192.0.2.1")
    assert set(list_flagged(logs.scan(tmp_path))) == {(HOST, "dns_tunnel")}


def test_commands_in_txt_answers_are_flagged(logs, tmp_path):
    for at in logs.at_random(300):
        logs.look_up(at, f"cmd.{ZONE}", logs.letters(logs.rng.randint(20, 200)), qtype_name="TXT")
    assert list_flagged(logs.scan(tmp_path)) == [(HOST, "dns_tunnel")]


def test_dns_only_input_is_scanned_with_a_note(logs, tmp_path):
    for at in logs.at_random(600):
        logs.look_up(at, f"{logs.letters(32)}.{ZONE}")
    for path in (logs.write(tmp_path, ["dns"]), tmp_path / "dns.log"):
        report = stoutflow.scan(path)
        assert list_flagged(report) == [(HOST, "dns_tunnel")]
        assert report.flows == 0
        assert any("no flow log" in note for note in report.notes)


def test_benign_high_cardinality_names_are_not_flagged(logs, tmp_path):
    logs.look_up(0, "dc.corp-example.net", "10.0.0.10")
    logs.connect(1, "10.0.0.10", 88)
    for n, at in enumerate(logs.at_random(400)):
        # A CDN's made-up hosts, a reputation service, a browser's test names, and reverse lookups.
        logs.tls(at % 1200, f"{logs.letters(20)}.cdn-example.net", "192.0.2.5")
        logs.look_up(at, f"{logs.letters(50)}.sophosxl.net", "127.0.0.2")
        logs.look_up(at, f"x{logs.letters(9)}.corp-example.net")
        logs.look_up(at, f"x{logs.letters(9)}.lan")
        logs.look_up(at, f"x{logs.letters(9)}")
        logs.look_up(at, f"{n % 250}.{n // 250}.0.192.in-addr.arpa", qtype_name="PTR")
    assert not list_flagged(logs.scan(tmp_path))


@pytest.mark.parametrize("suffix", ["com", "duckdns.org", "bazar"])
def test_dictionary_generated_names_are_flagged(logs, tmp_path, suffix):
    words = ["maple", "harbor", "cedar", "orbit", "willow", "summit", "lumen"]
    for n, name in enumerate(f"{a}{b}zz.{suffix}" for a in words for b in words):
        logs.look_up(HOUR * (n // 12) + n, name)
    report = logs.scan(tmp_path)
    assert list_flagged(report) == [(HOST, "dga")]
    assert len(serious(report)[0].domains) == 49


def test_a_few_dead_sites_in_a_day_are_no_generator(logs, tmp_path):
    for n, at in enumerate(logs.at_random(DAY / 150)):
        logs.look_up(at, f"shop{n}-example.com", "192.0.2.1" if n % 12 else None)
    assert not list_flagged(logs.scan(tmp_path))


def build_ping(at, packets=2, size=98, back=None, **changes):
    sizes = {"src_bytes": packets * size, "dst_bytes": packets * (back or size)}
    counts = {"src_packets": packets, "dst_packets": packets, "outcome": "open"}
    return flow(at, port=0, proto="icmp", src_port=8, **sizes, **counts, **changes)


@pytest.mark.parametrize(
    ("rows", "is_tunnel"),
    [
        ([build_ping(90 * n, 20, 200 + 37 * n % 900, 110 + 11 * n) for n in range(40)], True),
        ([build_ping(5, 9000, duration=4.0, back=20)], True),
        ([build_ping(5, 14_000, duration=14_000.0)], False),
        ([build_ping(5, 100, 1514, duration=100.0)], False),
    ],
    ids=["shell", "file", "monitor", "size test"],
)
def test_icmp_tunnels_are_distinguished_from_pings(rows, is_tunnel):
    report = stoutflow.scan(table([*office(), *rows]))
    assert list_flagged(report) == [(HOST, "icmp_tunnel")] * is_tunnel


def build_admin_flows(at, target, source=HOST):
    return [
        flow(at, source, target, 445, src_bytes=400_000),
        flow(at + 1, source, target, 135),
        flow(at + 2, source, target, 49_700),
    ]


def find_lateral(rows):
    report = stoutflow.scan(table([*office(), *rows]))
    return [item for item in serious(report) if item.signal == "lateral"]


def test_remote_execution_between_workstations_is_flagged():
    (alone,) = find_lateral(build_admin_flows(HOUR, "10.0.0.6"))
    calls = [flow(at, "10.0.0.6", port=4444) for at in beats(60, 2 * HOUR, begin=HOUR + 30)]
    (followed,) = find_lateral([*build_admin_flows(HOUR, "10.0.0.6"), *calls])
    assert (alone.selector.host, alone.peers) == (HOST, ("10.0.0.6",))
    assert alone.score < 0.8 <= followed.score
    assert "10.0.0.6 then began to contact 203.0.113.9" in followed.summary


@pytest.mark.parametrize("port", [22, 3389, 5985])
def test_logins_to_many_workstations_are_one_finding(port):
    (item,) = find_lateral(flow(HOUR + 60 * n, HOST, f"10.0.0.{n}", port) for n in range(6, 14))
    assert len(item.peers) == 8


@pytest.mark.parametrize(
    "rows",
    [
        [flow(HOUR, HOST, "10.0.0.6", 3389, duration=900.0)],
        [row for n in range(1, 9) for row in build_admin_flows(HOUR, "10.0.0.20", f"10.0.0.{n}")],
        [*build_admin_flows(HOUR, "10.0.0.6"), flow(5, HOST, "10.0.0.6", 88)],
        [row for at in beats(600) for row in build_admin_flows(at, "10.0.0.6")],
    ],
    ids=["help desk", "file server", "domain controller", "established use"],
)
def test_ordinary_administration_is_not_flagged(rows):
    assert not find_lateral(rows)


@pytest.mark.parametrize("polled_port", [161, 445])
def test_poller_role_does_not_suppress_a_sweep(polled_port):
    polls = [flow(at, HOST, f"10.0.2.{n}", polled_port) for n in range(4) for at in beats(1800)]
    sweep = [flow(100 + n, HOST, f"10.0.1.{n}", 445, **UNANSWERED) for n in range(200)]
    top = stoutflow.scan(table([*office(), *polls, *sweep])).hosts[0]
    assert (top.ip, top.roles, top.severity) == (HOST, ("poller",), "high")


def test_graph_alone_lists_only_extreme_outliers():
    def find_outliers(rows):
        report = stoutflow.scan(table([*office(60), *rows]))
        return {host.ip for host in report.hosts for e in host.evidence if e.signal == "graph"}

    assert find_outliers([]) == set()
    assert find_outliers(flow(n, HOST, f"192.0.{n % 9}.{n // 9}") for n in range(1, 900)) == {HOST}
