"""Hosts that act in step are rated and linked, and their benign counterparts stay below medium."""

import pytest
from traffic import HOUR
from zeek import Logs, serious

HOSTS = [f"10.0.0.{n}" for n in range(1, 31)]
BOTS = HOSTS[:3]
SERVER, LOCAL_SERVER = "203.0.113.9", "10.0.0.200"
SECONDS = 2 * HOUR
NO_REPLY = {"received": 0, "resp_pkts": 0, "conn_state": "S0"}
UDP = {"proto": "udp", "history": "Dd"}
UNANSWERED_UDP = UDP | NO_REPLY | {"history": "D"}
UNANSWERED_SYN = NO_REPLY | {"history": "S", "sent": 60, "orig_pkts": 1}
PINGS = {"proto": "icmp", "id.orig_p": 8, "conn_state": "OTH", "history": "-"}


@pytest.fixture
def logs():
    return Logs().browse(HOSTS, SECONDS)


def list_findings(report, signal, min_score=0.0):
    return [item for item in serious(report, min_score) if signal in (item.signal, *item.also)]


def assert_incident(report, signal, first_peer=SERVER):
    findings = list_findings(report, signal, 0.5)
    assert sorted(item.selector.host for item in findings) == BOTS
    assert {item.peers[0] for item in findings} == {first_peer}
    assert all(item.techniques for item in findings)
    (incident,) = report.incidents
    assert sorted(incident.hosts) == BOTS
    assert {item.incident for item in findings} == {incident.id}


def send_stream(logs, start, host, server=SERVER, port=7777, seconds=120, **changes):
    """Add one flow of 500 packets a second."""
    sizes = {"sent": 500_000 * seconds, "orig_pkts": 500 * seconds, "duration": seconds}
    logs.connect(start, server, port, host, **sizes | UNANSWERED_UDP | changes)


@pytest.mark.parametrize(
    ("server", "changes"),
    [
        (SERVER, {}),
        (SERVER, {"received": 60, "resp_pkts": 1, "conn_state": "SF", "history": "Dd"}),
        (SERVER, PINGS | {"port": 0, "received": 60_000_000, "resp_pkts": 60_000}),
        (LOCAL_SERVER, PINGS | {"port": 0}),
    ],
    ids=["udp", "one reply", "answered pings", "local victim"],
)
def test_simultaneous_floods_form_an_incident(logs, tmp_path, server, changes):
    for index, host in enumerate(BOTS):
        send_stream(logs, HOUR + 10 * index, host, server, **changes)
    assert_incident(logs.scan(tmp_path), "ddos", server)


def test_syn_flood_of_a_popular_server_forms_an_incident(logs, tmp_path):
    for host in HOSTS:
        logs.tls(100, "www.google.com", SERVER, host=host)
    for host in BOTS:
        for index in range(1200):
            logs.connect(HOUR + index / 10, SERVER, 80, host, **UNANSWERED_SYN)
    assert_incident(logs.scan(tmp_path), "ddos")


def test_floods_at_different_times_are_not_distributed(logs, tmp_path):
    for index, host in enumerate(BOTS):
        send_stream(logs, 1000 + 2000 * index, host)
    report = logs.scan(tmp_path)
    assert list_findings(report, "flood")
    assert not list_findings(report, "ddos")


def test_streams_to_a_local_collector_are_below_medium(logs, tmp_path):
    for host in HOSTS[:8]:
        send_stream(logs, HOUR, host, LOCAL_SERVER, 514)
    assert not serious(logs.scan(tmp_path))


def test_retries_of_a_dead_server_are_not_a_distributed_flood(logs, tmp_path):
    for host in BOTS:
        for start in range(HOUR, SECONDS, 3):
            logs.connect(start, SERVER, 443, host, **UNANSWERED_SYN)
    assert not list_findings(logs.scan(tmp_path), "ddos")


def hold_connections(logs, hosts=BOTS, start=HOUR, delay=20, name=None, port=7001, **changes):
    for index, host in enumerate(hosts):
        if name:
            logs.look_up(start + delay * index - 1, name, SERVER, host)
        logs.connect(start + delay * index, SERVER, port, host, duration=1800, **changes)


@pytest.mark.parametrize(
    "changes",
    [{}, {"name": "chat.quartz-example.net", "port": 6667}, {"received": 30_000_000}],
    ids=["bare address", "named IRC server", "padded replies"],
)
def test_common_start_on_a_rare_server_forms_an_incident(logs, tmp_path, changes):
    hold_connections(logs, **changes)
    assert_incident(logs.scan(tmp_path), "lockstep")


@pytest.mark.parametrize(("phase_seconds", "expected_count"), [(2, 3), (200, 0)])
def test_calls_are_in_step_only_with_a_common_phase(logs, tmp_path, phase_seconds, expected_count):
    for index, host in enumerate(BOTS):
        for start in (10, 700, 2500, 3100, 4900, 6500):
            logs.connect(start + phase_seconds * index, SERVER, 7001, host)
    findings = list_findings(logs.scan(tmp_path), "lockstep", 0.5)
    assert ["in step with 2 other hosts" in f.summary for f in findings] == [True] * expected_count


@pytest.mark.parametrize(
    "changes",
    [
        {"hosts": HOSTS[:5], "delay": 2, "name": "agent.vendor-example.net"},
        {"hosts": HOSTS[:5], "start": 600, "delay": 1000},
        {"hosts": HOSTS[:15], "delay": 2, "name": "www.course-example.net", "port": 8443},
        {"hosts": HOSTS[:15], "delay": 2, "port": 443},
        {"port": 8801, "sent": 20_000_000, "received": 200_000_000, **UDP},
        {"hosts": HOSTS, "delay": 1, "port": 6443},
        {"start": 5},
        {"hosts": BOTS[:2]},
    ],
    ids=[
        "rollout",
        "gradual rollout without names",
        "class",
        "class without names",
        "video call",
        "cluster",
        "already running",
        "two hosts",
    ],
)
def test_benign_common_use_is_below_medium(logs, tmp_path, changes):
    hold_connections(logs, **changes)
    assert not serious(logs.scan(tmp_path))


def contact_peers(logs, hosts=BOTS, get_port=lambda peer: 20_000 + 700 * peer, max_jitter=0):
    """Each host contacts the same 24 peers, of which every third is dead, and 24 of its own."""
    for index, host in enumerate(hosts):
        for peer in range(24):
            start = 1000 + 200 * index + peer + logs.rng.uniform(0, max_jitter)
            state = UDP if peer % 3 else UNANSWERED_UDP
            logs.connect(start, f"198.20.{peer}.9", get_port(peer), host, **state)
            logs.connect(start + 60, f"198.{30 + index}.{peer}.9", 30_000 + peer, host, **UDP)


def test_shared_peer_list_forms_an_incident(logs, tmp_path):
    contact_peers(logs)
    report = logs.scan(tmp_path)
    assert_incident(report, "swarm", "198.20.0.9")
    assert {len(item.peers) for item in list_findings(report, "swarm")} == {24}


@pytest.mark.parametrize(
    "changes",
    [
        {"get_port": lambda peer: 20_000 + 700 * peer if peer % 4 else 6881},
        {"max_jitter": HOUR},
        {"hosts": BOTS[:2]},
    ],
    ids=["same torrent", "unrelated order", "two hosts"],
)
def test_ordinary_peer_to_peer_clients_are_below_medium(logs, tmp_path, changes):
    contact_peers(logs, **changes)
    assert not serious(logs.scan(tmp_path))


def test_vendor_relay_list_is_below_medium(logs, tmp_path):
    for host in HOSTS[:6]:
        for relay in range(30):
            logs.connect(HOUR + relay, f"198.20.{relay}.9", 27_015 + relay, host, **UDP)
    assert not serious(logs.scan(tmp_path))
