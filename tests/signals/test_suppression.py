"""Each suppression on benign traffic, beside an attacker's imitation of it. All synthetic."""

import pytest
from traffic import HOUR, UNANSWERED, beats, flow, office, table
from zeek import DAY, HOST, Logs, serious

import stoutflow

SERVER, CONTROLLER = "203.0.113.9", "10.0.0.2"
UNLISTED_NAME = "sync.harbor-quartz-example.net"


@pytest.fixture
def logs():
    return Logs().browse()


def scan_flows(rows):
    return stoutflow.scan(table([*office(), *rows]))


def list_peers(report, min_score=0.5):
    return {peer for finding in serious(report, min_score) for peer in finding.peers}


@pytest.mark.parametrize("name_server", [SERVER, "192.0.2.53"])
def test_attackers_name_server_does_not_verify_a_popular_name(logs, tmp_path, name_server):
    logs.look_up(1, "www.google.com", SERVER, resolver=name_server)
    for at in beats(130, DAY, begin=2):
        logs.tls(at, "www.google.com", SERVER, ask=False)
    assert list_peers(logs.scan(tmp_path)) == {SERVER}


def test_hosts_only_external_resolver_verifies_names(tmp_path):
    logs = Logs()
    logs.look_up(1, "www.google.com", SERVER, resolver="192.0.2.53")
    for at in beats(130, DAY, begin=2):
        logs.tls(at, "www.google.com", SERVER, ask=False)
    assert not serious(logs.scan(tmp_path), 0.2)


def test_decoy_to_a_nearby_address_does_not_verify_a_popular_name(logs, tmp_path):
    logs.tls(1, "www.google.com", "203.0.113.10", ask=False)
    for at in beats(130, DAY, begin=2):
        logs.tls(at, "www.google.com", SERVER, ask=False)
    assert SERVER in list_peers(logs.scan(tmp_path))


@pytest.mark.parametrize("is_dns", [True, False])
def test_resolvers_port_53_is_suppressed_only_if_it_carries_lookups(tmp_path, is_dns):
    logs = Logs()
    for index in range(60):
        for at in beats(900 + 10 * index, DAY / 2, begin=index):
            logs.look_up(at, "ns.shop-example.org", "192.0.2.1", resolver=f"198.18.{index}.1")
    for at in beats(300, DAY / 2):
        if is_dns:
            logs.look_up(at, UNLISTED_NAME, "192.0.2.2", resolver=SERVER)
        else:
            logs.connect(at, SERVER, 53, proto="udp", history="Dd")
    assert list_peers(logs.scan(tmp_path)) == (set() if is_dns else {SERVER})


@pytest.mark.parametrize("is_shared_hosting", [False, True])
def test_vendors_own_subnet_suppresses_an_unnamed_poller(logs, tmp_path, is_shared_hosting):
    for index in (1, 2):
        logs.look_up(index, "update.adobe.com", f"203.0.113.{index}")
    if is_shared_hosting:
        logs.look_up(3, UNLISTED_NAME, "203.0.113.3")
    for at in beats(190, DAY):
        logs.connect(at, SERVER, 8888, proto="udp", history="Dd")
    assert bool(serious(logs.scan(tmp_path))) == is_shared_hosting


@pytest.mark.parametrize(("server", "expected"), [("168.63.129.16", False), (SERVER, True)])
def test_cloud_platforms_address_is_suppressed(server, expected):
    report = scan_flows(flow(at, HOST, server, 32526) for at in beats(20))
    assert (server in list_peers(report)) == expected


@pytest.mark.parametrize(("client_count", "expected"), [(4, False), (2, True)])
def test_site_of_most_hosts_in_a_small_network_is_suppressed(tmp_path, client_count, expected):
    hosts = [f"10.0.1.{index}" for index in range(1, 6)]
    logs = Logs().browse(hosts, 8 * HOUR)
    for index, host in enumerate(hosts[:client_count]):
        for at in beats(300, 8 * HOUR, begin=index):
            logs.tls(at, UNLISTED_NAME, SERVER, 995, host)
    assert bool(serious(logs.scan(tmp_path))) == expected


@pytest.mark.parametrize("is_controller", [True, False])
def test_periodic_smb_to_a_controller_is_no_beacon(is_controller):
    rows = [flow(at, HOST, CONTROLLER, 445) for at in beats(310)]
    rows += [flow(port, HOST, CONTROLLER, port) for port in (88, 389) if is_controller]
    assert (CONTROLLER in list_peers(scan_flows(rows), 0.05)) != is_controller


@pytest.mark.parametrize("changes", [UNANSWERED, {"proto": "udp", "outcome": "open"}, {}])
def test_brief_decoy_peers_do_not_hide_a_channel(changes):
    rows = [flow(at, HOST, SERVER, 48211) for at in beats(60)]
    rows += [flow(n, HOST, f"198.18.{n}.1", 20000 + 97 * n, **changes) for n in range(60)]
    assert SERVER in list_peers(scan_flows(rows), 0.8)


@pytest.mark.parametrize(("port", "expected"), [(1, False), (6881, False), (445, True)])
def test_swarm_suppresses_dead_peers_but_no_service_scan(port, expected):
    rows = [flow(n, HOST, f"198.18.{n}.1", 20000 + 97 * n) for n in range(200)]
    rows += [flow(n, HOST, f"198.19.{n}.1", port, **UNANSWERED) for n in range(100)]
    assert bool(serious(scan_flows(rows))) == expected


def test_immediate_retries_do_not_make_a_scan_a_monitor():
    rows = [
        flow(n + attempt / 20, HOST, f"10.0.7.{n}", 445, src_port=2000 + attempt, **UNANSWERED)
        for n in range(1, 40)
        for attempt in range(12)
    ]
    assert "fanout" in {finding.signal for finding in serious(scan_flows(rows))}


def test_padded_replies_do_not_lower_a_beacon():
    plain, padded = (
        serious(scan_flows(flow(at, HOST, SERVER, dst_bytes=size) for at in beats(130)))[0]
        for size in (900, 30_000_000)
    )
    assert padded.score >= plain.score


def test_padded_replies_do_not_hide_an_upload(logs, tmp_path):
    logs.tls(HOUR, UNLISTED_NAME, SERVER, sent=10**9, received=10**9)
    (finding,) = serious(logs.scan(tmp_path))
    assert "upload" in (finding.signal, *finding.also)


def test_dead_forwarder_is_a_misconfiguration_below_medium():
    times = [*beats(60, 2 * HOUR), *(index / 10 for index in range(1, 600))]
    rows = [flow(at, HOST, "10.9.9.9", 53, proto="udp", **UNANSWERED) for at in times]
    (finding,) = (item for item in serious(scan_flows(rows), 0.2) if "10.9.9.9" in item.peers)
    assert finding.score < 0.5
    assert "misconfigured" in finding.summary


@pytest.mark.parametrize("is_random", [False, True])
def test_existing_names_suppress_only_ordinary_failed_names(logs, tmp_path, is_random):
    for index in range(1500):
        logs.look_up(index, f"shop{index}-example.com", "192.0.2.1")
    for index in range(60):
        logs.look_up(index, f"{logs.letters(14) if is_random else f'oldcasino{index}'}.com")
    (finding,) = serious(logs.scan(tmp_path), 0.2)
    assert (finding.signal, finding.score >= 0.5) == ("dga", is_random)


@pytest.mark.parametrize("is_contacted", [True, False])
def test_contacted_names_under_a_search_suffix_are_no_tunnel(logs, tmp_path, is_contacted):
    for index in range(150):
        name = f"{logs.letters(20)}.gstatic.com"
        logs.look_up(60 * index, f"{name}.office.harbor-quartz-example.net")
        if is_contacted:
            logs.tls(60 * index + 1, name, "198.18.30.1")
    assert bool(serious(logs.scan(tmp_path))) != is_contacted
