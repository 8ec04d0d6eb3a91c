"""The effect of hostnames on targets and scores. All traffic is synthetic."""

import json
import random
import shlex

import pytest
from command import refusal
from command import stoutflow as run
from traffic import HOUR, beats
from zeek import DAY, HOST, RESOLVER, Logs, serious

import stoutflow

SERVER, PROXY = "203.0.113.9", "10.0.0.8"
UNLISTED_NAME = "sync.harbor-quartz-example.net"
OFFICE = [f"10.0.1.{n}" for n in range(1, 16)]


@pytest.fixture
def logs():
    return Logs().browse()


def get_only_finding(report):
    (item,) = serious(report)
    return item


def test_polling_a_popular_site_is_not_flagged(logs, tmp_path):
    for at in beats(60, DAY):
        logs.tls(at, "connectivitycheck.gstatic.com", SERVER)
    assert not serious(logs.scan(tmp_path), 0.2)


def test_cdn_addresses_are_grouped_by_tenant(logs, tmp_path):
    for name in ("d1one.cloudfront.net", "d2two.cloudfront.net"):
        for at in logs.at_random(240):
            logs.tls(at, name, f"198.51.100.{logs.rng.randint(1, 40)}")
    first, second = serious(logs.scan(tmp_path))
    assert {first.domains, second.domains} == {("d1one.cloudfront.net",), ("d2two.cloudfront.net",)}
    assert (len(first.peers), first.subject.kind) == (40, "site")
    assert first.score >= 0.8
    assert "tenant of shared hosting" in first.strange[0]
    assert first.harmless


def test_short_visits_to_unlisted_sites_are_not_flagged(logs, tmp_path):
    for n, begin in enumerate(logs.at_random(600)):
        for at in logs.at_random(30, begin + 900, begin):
            logs.tls(at, f"www.{logs.letters(9)[0]}shop{n}-example.org", f"192.0.2.{n % 250}")
    assert not serious(logs.scan(tmp_path))


@pytest.mark.parametrize("with_lookups", [True, False])
def test_mismatched_popular_name_does_not_lower_score(logs, tmp_path, with_lookups):
    unnamed = Logs().browse()
    for at in beats(130, DAY):
        logs.tls(at, "www.google.com", SERVER, ask=False)
        unnamed.connect(at, SERVER)
    kinds = ("conn", "ssl", "dns")[: 2 + with_lookups]
    mismatched, plain = (
        get_only_finding(stoutflow.scan(each.write(tmp_path / name, kinds)))
        for name, each in (("forged", logs), ("plain", unnamed))
    )
    assert (mismatched.peers, mismatched.domains) == ((SERVER,), ())
    assert mismatched.score > plain.score if with_lookups else mismatched.score == plain.score


def test_allow_rule_for_a_name_does_not_hide_a_mismatch(logs, tmp_path):
    for at in logs.at_random(300):
        logs.tls(at, "www.google.com", SERVER, ask=False)
    (tmp_path / "allow").write_text("name=google.com")
    assert (
        "no lookup ties"
        in get_only_finding(logs.scan(tmp_path, allow=tmp_path / "allow")).strange[0]
    )


def test_dns_over_https_causes_no_hostname_mismatch(tmp_path):
    logs = Logs().browse()
    logs.rows["dns"] = [row for row in logs.rows["dns"] if "microsoft" in row["query"]]
    assert not serious(logs.scan(tmp_path))


def test_a_new_name_for_each_connection_does_not_split_a_channel(logs, tmp_path):
    for at in logs.at_random(300):
        logs.tls(at, f"x{logs.letters(10)}.com", SERVER, ask=False)
    assert get_only_finding(logs.scan(tmp_path)).peers == (SERVER,)


@pytest.mark.parametrize("real_client", [False, True])
def test_public_service_is_anomalous_only_with_a_single_hostname(logs, tmp_path, real_client):
    for n, name in enumerate(["slack.com", "wss-primary.slack.com"][: 1 + real_client]):
        for at in logs.at_random(200):
            logs.tls(at, name, f"198.51.100.{n + 1}")
    findings = serious(logs.scan(tmp_path))
    assert [item.domains for item in findings] == [("slack.com",)] * (not real_client)


def test_prevalent_site_is_not_flagged(tmp_path):
    logs = Logs().browse(OFFICE, 8 * HOUR)
    for n, host in enumerate(OFFICE):
        for at in beats(300, 8 * HOUR, begin=n):
            logs.tls(at, UNLISTED_NAME, SERVER, host=host)
    assert not serious(logs.scan(tmp_path))


def test_prevalence_does_not_clear_unnamed_server_on_rare_port(tmp_path):
    hosts = [f"10.0.1.{n}" for n in range(1, 41)]
    logs = Logs()
    for n, host in enumerate(hosts):
        for at in beats(170, 4 * HOUR, begin=n):
            logs.connect(at, SERVER, 4444, host)
    report = logs.scan(tmp_path)
    assert {item.selector.host for item in serious(report)} == set(hosts)
    assert [len(incident.hosts) for incident in report.incidents] == [40]


@pytest.mark.parametrize("egress", [PROXY, "10.0.0.9"])
@pytest.mark.parametrize("target", [UNLISTED_NAME, "192.0.2.44"])
def test_proxied_traffic_is_attributed_to_its_client(tmp_path, target, egress):
    logs = Logs()
    calls = [(at, target) for at in logs.at_random(200)]
    calls += [(at, f"www.site{n}-example.com") for n, at in enumerate(logs.at_random(1500))]
    for at, name in calls:
        logs.http(at, f"{name}:443", PROXY, 3128, method="CONNECT")
        if name == "192.0.2.44":
            logs.connect(at + 0.1, name, host=egress)
        else:
            logs.tls(at + 0.1, name, f"203.0.113.{hash(name) % 200}", host=egress)
    report = logs.scan(tmp_path)
    item = get_only_finding(report)
    assert (item.selector.host, item.domains) == (HOST, (target.removeprefix("sync."),))
    assert (item.peers, item.selector.via) == ((), (PROXY,))
    assert PROXY not in {server.ip for server in report.servers}
    arguments = shlex.split(item.selector.show_command())
    shown = stoutflow.show(
        tmp_path / "logs", host=HOST, peer=arguments[arguments.index("--peer") + 1]
    )
    assert shown.sides["as_client"].flows == item.flows
    (tmp_path / "allow").write_text(item.allow_line)
    assert not serious(logs.scan(tmp_path, allow=tmp_path / "allow"))


def test_external_server_that_accepts_connect_is_no_proxy(logs, tmp_path):
    for at in logs.at_random(200):
        logs.http(at, "www.google.com:443", SERVER, 443, method="CONNECT")
    assert get_only_finding(logs.scan(tmp_path)).peers == (SERVER,)


def test_single_long_connection_is_flagged(logs, tmp_path):
    logs.tls(HOUR, UNLISTED_NAME, SERVER, duration=20 * HOUR)
    assert get_only_finding(logs.scan(tmp_path)).domains == ("harbor-quartz-example.net",)


def test_requests_on_an_open_connection_are_contacts(logs, tmp_path):
    logs.http(HOUR, SERVER, SERVER, requests=range(0, 5 * HOUR, 45))
    logs.rows["conn"].pop()
    assert get_only_finding(logs.scan(tmp_path)).score >= 0.8


@pytest.mark.parametrize("period", [1, 3])
def test_high_rate_beacon_is_flagged(tmp_path, period):
    logs = Logs().browse(OFFICE, 3 * HOUR)
    for at in beats(period, 3 * HOUR):
        logs.connect(at, SERVER, host=OFFICE[0])
    assert get_only_finding(stoutflow.scan(logs.write(tmp_path, ["conn"]))).peers == (SERVER,)


def test_unknown_server_on_port_53_is_no_resolver(logs, tmp_path):
    for at in logs.at_random(60):
        logs.connect(at, SERVER, 53, proto="udp", history="Dd")
        logs.look_up(at, "www.google.com", "198.18.0.1", resolver="8.8.8.8")
    item = get_only_finding(logs.scan(tmp_path))
    assert (item.peers, item.ports) == ((SERVER,), (53,))


def test_weak_indicators_are_combined_in_time_order(tmp_path):
    logs = Logs().browse(seconds=300)
    logs.look_up(99, "mail.quartz-example.net", SERVER)
    logs.connect(100, SERVER, 587)
    assert not serious(logs.scan(tmp_path))
    logs.look_up(19, "files.cedar-example.org", "192.0.2.7")
    logs.http(20, "files.cedar-example.org", "192.0.2.7", received=600_000)
    logs.tls(60, "ifconfig.me", "192.0.2.8")
    summary = get_only_finding(logs.scan(tmp_path)).summary
    steps = ["fetched 6", "cedar-example.org, then asked ifconfig.me", "then sent mail to quartz"]
    assert 0 < summary.index(steps[0]) < summary.index(steps[1]) < summary.index(steps[2])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda logs, at: logs.http(at, SERVER, SERVER), "only by its address"),
        (lambda logs, at: logs.tls(at, None, SERVER), "name no server"),
        (lambda logs, at: logs.connect(at, SERVER, service="ssh"), "SSH on port 443"),
    ],
)
def test_ten_minute_capture_is_flagged(tmp_path, call, reason):
    logs = Logs().browse(seconds=600)
    for at in logs.at_random(4, 600):
        call(logs, at)
    assert reason in " ".join(get_only_finding(logs.scan(tmp_path)).strange)


def test_rotating_servers_are_one_finding(logs, tmp_path):
    for at in logs.at_random(200):
        logs.tls(at, None, f"192.0.{logs.rng.randint(1, 30)}.7")
    assert len(get_only_finding(logs.scan(tmp_path)).peers) == 30


def test_beacon_allow_rule_hides_c2_but_not_upload(logs, tmp_path):
    for at in beats(300, DAY):
        logs.tls(at, UNLISTED_NAME, SERVER, sent=3_000_000)
    (tmp_path / "allow").write_text(f"host={HOST} peer={SERVER} port=tcp/443 signal=beacon")
    assert set(get_only_finding(logs.scan(tmp_path)).also) >= {"c2"}
    item = get_only_finding(logs.scan(tmp_path, allow=tmp_path / "allow"))
    assert (item.signal, item.also) == ("upload", ())


@pytest.mark.parametrize("seed", range(12))
def test_padding_cannot_lower_score_below_proven_score(tmp_path, seed):
    rng, seconds = random.Random(seed), random.Random(seed).choice([600, 2 * HOUR, DAY])
    logs = Logs(seed).browse(OFFICE[: rng.choice([1, 12])], seconds)
    host, name = OFFICE[0], rng.choice([None, UNLISTED_NAME, "a.duckdns.org"])
    port, sizes = rng.choice([443, 4444]), {"sent": rng.choice([700, 90_000])}
    for at in beats(seconds / 90, seconds, rng.choice([0, 0.9]), seed=seed):
        logs.tls(at, name, SERVER, port, host, **sizes)
    (before,) = (item for item in serious(logs.scan(tmp_path), 0.05) if SERVER in item.peers)
    assert 0 < before.proven_score <= before.score
    for row in (row for row in logs.rows["conn"] if row["id.resp_h"] == SERVER):
        row["duration"] += rng.choice([0, 10 ** rng.uniform(0, 4)])
        row |= rng.choice([{}, {"conn_state": "RSTO", "history": "ShADadR"}])
        for side in ("orig", "resp"):
            padding_bytes = int(10 ** rng.uniform(1, 4 + seed % 4))
            row[f"{side}_ip_bytes"] += 40 + padding_bytes
            row[f"{side}_pkts"] += 1 + padding_bytes // rng.choice([40, 1400])
    (after,) = (item for item in serious(logs.scan(tmp_path), 0) if item.id == before.id)
    assert after.score >= before.proven_score


@pytest.mark.parametrize(
    "name", ["a b=c #x.example.net", "$(reboot).duckdns.org", "x.com;ls", "--x"]
)
def test_malicious_name_never_reaches_generated_commands(tmp_path, name):
    logs = Logs()
    for at in logs.at_random(300):
        logs.tls(at, name, SERVER)
        logs.http(at, name, PROXY, 3128, method="CONNECT")
    for item in serious(logs.scan(tmp_path), 0):
        for line in (item.allow_line, item.selector.show_command(), item.filter):
            assert not set(line) & set("$;#`'\"")
            assert "b=c" not in line
            assert " --x" not in line


def test_newer_lists_are_used_and_dated(logs, tmp_path):
    for at in logs.at_random(200):
        logs.tls(at, UNLISTED_NAME, SERVER)
    assert any("popular sites of 20" in note for note in logs.scan(tmp_path).notes)
    (newer := tmp_path / "misp/lists/cisco_top20k").mkdir(parents=True)
    listed = {"version": 20991231, "list": ["harbor-quartz-example.net"]}
    (newer / "list.json").write_text(json.dumps(listed))
    text = run("scan", tmp_path / "logs", "--lists", tmp_path / "misp").stdout
    assert "Nothing suspicious" in text
    assert "2099-12-31" in text
    (newer / "list.json").write_text("[1, 2")
    assert "not a warning list" in refusal("scan", tmp_path / "logs", "--lists", tmp_path / "misp")
    assert "holds no list" in refusal("scan", tmp_path / "logs", "--lists", tmp_path / "logs")


def test_watch_and_scan_agree_on_names(logs, tmp_path):
    for at in logs.at_random(200):
        logs.tls(at, UNLISTED_NAME, SERVER)
        logs.look_up(at, f"{logs.letters(30)}.relay-example.org", resolver=RESOLVER)
    expected = {item.id for item in serious(logs.scan(tmp_path))}
    alerts = run("watch", tmp_path / "logs", "--once").stdout.splitlines()
    events = [event["stoutflow"] for event in map(json.loads, alerts) if "alert" in event]
    assert {event["id"] for event in events} == expected
    assert len(expected) == 2


def test_high_rate_beacon_on_single_host_without_names(tmp_path):
    logs = Logs()
    for at in beats(1, 6 * HOUR):
        logs.connect(at, SERVER)
    assert get_only_finding(logs.scan(tmp_path)).measures["period"] == pytest.approx(1)


def test_generated_lines_list_all_scattered_servers(tmp_path):
    logs, servers = Logs().browse(), [f"{n}.0.113.9" for n in range(20, 40)]
    for n, at in enumerate(logs.at_random(60)):
        logs.tls(at, None, servers[n % len(servers)], 449)
    item = max(serious(logs.scan(tmp_path)), key=lambda item: len(item.peers))
    lines = (item.allow_line, item.label_line, item.filter, item.selector.show_command())
    assert all(server in line for server in servers for line in lines)
