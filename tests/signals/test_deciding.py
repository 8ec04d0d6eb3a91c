"""Triage context: incidents, inbound attacks, indicators, assets, and allow and label lines."""

from dataclasses import replace
from ipaddress import ip_network

import polars as pl
import pytest
from traffic import T0, UNANSWERED, beats, flow, office, table

from stoutflow import InputError
from stoutflow.context.indicators import read_indicators
from stoutflow.execution.flows import open_flows
from stoutflow.flows.hostnames import HOSTNAME_SCHEMA
from stoutflow.flows.schema import conform_to_schema
from stoutflow.learn.labels import Labeller
from stoutflow.read.options import ReadOptions
from stoutflow.run.scanner import Scanner, ScanOptions

OFFICE = office()
BEACON = [flow(at, port=4444) for at in beats(130)]
ATTACKER = "198.51.100.200"


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """Scans the office plus `rows`, with files of the given texts and (client, server, name)s."""

    def run(rows, names=(), **texts):
        for option, text in texts.items():
            (tmp_path / option).write_text(text)
        scanner = Scanner.load(ScanOptions(**{option: tmp_path / option for option in texts}))
        flows = table([*OFFICE, *rows])
        times = {"first": T0.timestamp(), "last": T0.timestamp()}
        hostnames = pl.DataFrame(
            list(names), dict.fromkeys(("src_ip", "dst_ip", "name"), pl.String), orient="row"
        )
        hostnames = conform_to_schema(
            hostnames.with_columns(is_answer=False, count=1, **times), HOSTNAME_SCHEMA
        )
        with open_flows(flows, ReadOptions(), assets=scanner.assets) as dataset:
            first, *others = dataset.aggregate()
            named = replace(dataset.executor.get_result(first), hostnames=hostnames)
            monkeypatch.setattr(
                dataset, "aggregate", lambda: [dataset.executor.broadcast(named), *others]
            )
            return scanner.scan(dataset)

    return run


def get_ioc_scores(report):
    return {h.ip: e.score for h in report.hosts for e in h.evidence if e.signal == "ioc"}


def test_hosts_are_linked_by_rare_server_or_by_size_and_period(scan):
    report = scan(
        [
            *(flow(at, "10.0.0.1", "203.0.113.9") for at in beats(97)),
            *(flow(at, "10.0.0.2", "203.0.113.9", src_bytes=3000) for at in beats(420)),
            *(flow(at, "10.0.0.3", "192.0.2.3", src_bytes=1500) for at in beats(191)),
            *(flow(at, "10.0.0.4", "192.0.77.4", src_bytes=1540) for at in beats(192)),
            # Unrelated pollers that share a round period.
            *(flow(at, "10.0.0.6", "192.0.6.6", src_bytes=900) for at in beats(300)),
            *(flow(at, "10.0.0.7", "192.0.7.7", src_bytes=930) for at in beats(300)),
        ]
    )
    assert {frozenset(incident.hosts) for incident in report.incidents} == {
        frozenset(["10.0.0.1", "10.0.0.2"]),
        frozenset(["10.0.0.3", "10.0.0.4"]),
    }
    third = next(host for host in report.hosts if host.ip == "10.0.0.3")
    assert third.evidence[0].same_pattern == ("10.0.0.4",)


def test_inbound_scan_lists_responders_and_flags_no_local_host(scan):
    probes = [flow(n, ATTACKER, f"10.0.0.{n}", 80, **UNANSWERED) for n in range(3, 250)]
    report = scan([*probes, flow(1, ATTACKER, "10.0.0.1", 80), flow(2, ATTACKER, "10.0.0.2", 80)])
    (attacker,) = report.outside
    assert (attacker.ip, attacker.evidence[0].signal) == (ATTACKER, "scan")
    assert attacker.evidence[0].answered == ("10.0.0.1", "10.0.0.2")
    assert len(attacker.evidence[0].peers) == 249
    assert report.hosts[0].score < 0.5


def test_password_guessing_is_flagged_but_mail_client_is_not(scan):
    guesses = [flow(2 * n, ATTACKER, "10.0.0.1", 22) for n in range(300)]
    report = scan([*guesses, *(flow(at, "192.0.2.50", "10.0.0.2", 993) for at in beats(60))])
    assert [(h.ip, h.evidence[0].signal) for h in report.outside if h.severity != "none"] == [
        (ATTACKER, "guessing")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "203.0.113.9\n192.0.2.0/24 # a network\nEvil.Example.\n[2001:db8::1]:443\n",
        "203[.]0[.]113[.]9:8080\n192.0.2[.]0/24\nhxxps://evil(dot)example/a?b=1\n2001:db8:0::1\n",
        "type;indicator;reference\nip;203.0.113.9;https://blog.example/post\n"
        'cidr;192.0.2.0/24;\ndomain;*.evil.example;"see a.example; b.example"\nip;2001:db8::1;\n',
        '2024-05-17,203.0.113.9,443,"c2, active",https://blog.example/\n192.0.2.0/24,2001:db8::1\n'
        "0.0.0.0 evil.example\n",
    ],
    ids=["plain", "defanged", "csv", "no header"],
)
def test_indicator_formats_are_equivalent(tmp_path, text):
    (tmp_path / "list").write_text(text)
    indicators = read_indicators(tmp_path / "list")
    expected = map(ip_network, ["203.0.113.9", "192.0.2.0/24", "2001:db8::1"])
    assert (set(indicators.networks), indicators.domains, indicators.unread) == (
        set(expected),
        {"evil.example"},
        (),
    )


@pytest.mark.parametrize(("text", "cause"), [("hello\n", "no address"), ("0.0.0.0/0", "every")])
def test_unusable_indicator_file_is_rejected(tmp_path, text, cause):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_indicators(tmp_path / "list")


def test_one_contact_with_a_listed_address_is_high(scan):
    rows = [flow(9), flow(9, "10.0.0.6", "192.0.2.8", **UNANSWERED), flow(5, ATTACKER, "10.0.0.1")]
    report = scan(rows, ioc=f"203.0.113.9\n192.0.2.0/24\n{ATTACKER}\nno_indicator!")
    assert get_ioc_scores(report) == {"10.0.0.5": 0.95, "10.0.0.6": 0.85}
    assert report.outside[0].evidence[0].answered == ("10.0.0.1",)
    assert any("line 4" in note for note in report.notes)


def test_listed_name_flags_only_its_clients(scan):
    names = [
        ("10.0.0.5", "203.0.113.9", "a.evil.example"),
        ("10.0.0.6", "203.0.113.9", "notevil.example"),
        ("10.0.0.7", None, "evil.example"),
    ]
    report = scan([flow(9), flow(9, "10.0.0.6")], names, ioc="evil[.]example")
    assert get_ioc_scores(report) == {"10.0.0.5": 0.95, "10.0.0.7": 0.6}


def test_names_are_shown_and_change_no_score(scan):
    named = scan(BEACON, [("10.0.0.5", "203.0.113.9", "updates.example")])
    assert named.hosts[0].evidence[0].names == {"203.0.113.9": ("updates.example",)}
    assert [h.score for h in named.hosts] == [h.score for h in scan(BEACON).hosts]


@pytest.mark.parametrize(
    ("rule", "names", "hidden"),
    [
        ("name=vendor.example", ["up.vendor.example"], 1),
        ("name=vendor.example", ["evilvendor.example"], 0),
        ("name=vendor.example", ["up.vendor.example", "evil.example"], 0),
        ("name=vendor.example", [], 0),
        ("peer=203.0.113.9 until=2999-01-01", [], 1),
        ("peer=203.0.113.9 until=2024-06-01", [], 0),
    ],
)
def test_allow_rules_match_names_and_expire(scan, rule, names, hidden):
    report = scan(BEACON, [("10.0.0.5", "203.0.113.9", name) for name in names], allow=rule)
    assert report.hidden[0].count == hidden
    assert any("expired" in note for note in report.notes) == ("2024" in rule)


def test_generated_allow_and_label_lines_match_only_their_finding(scan, tmp_path):
    ports = [flow(n, "10.0.0.8", "10.0.0.9", n, **UNANSWERED) for n in range(1, 200)]
    rows = [*BEACON, *ports]
    items = [host.evidence[0] for host in scan(rows).hosts[:2]]
    report = scan(rows, allow="\n".join(item.allow_line for item in items))
    assert [rule.count for rule in report.hidden] == [1, 1]
    assert report.hosts[0].score < 0.5
    (tmp_path / "labels").write_text("\n".join(item.label_line for item in items))
    labelled = Labeller.read(tmp_path / "labels", "Asia/Tokyo").apply(table([*OFFICE, *rows]))
    assert (labelled["label"] == "malicious").to_list() == [False] * len(OFFICE) + [True] * len(
        rows
    )


def test_an_asset_is_named_and_its_addresses_are_one_host(scan):
    halves = [flow(at, ("10.0.0.5", "10.0.7.7")[at > 7000], port=4444) for at in beats(130)]
    report = scan(halves, assets='10.0.0.5,10.0.7.7 name="front desk"\n10.0.0.6 role=resolver\n')
    top = report.hosts[0]
    assert (top.name, top.evidence[0].flows) == ("front desk", len(halves))
    assert top.evidence[0].filter.startswith("(host 10.0.0.5 or host 10.0.7.7) and host 203")
    assert {host.ip: host.roles for host in report.hosts if host.roles} == {
        "10.0.0.6": ("resolver",)
    }
    with pytest.raises(InputError, match="already"):
        scan([], assets="10.0.0.5\n10.0.0.6,10.0.0.5\n")


def test_each_listed_name_has_its_own_finding_and_allow_line(scan):
    names = [("10.0.0.5", server, name) for server, name in [
        (None, "a.example"), (None, "x.b.example"), (None, "y.b.example"),
        ("203.0.113.9", "c.example"), ("203.0.113.9", "d.example"),
    ]]  # fmt: skip
    inputs = ([flow(9), flow(9, dst="192.0.2.8")], names)
    listed = "a.example\nb.example\nc.example\nd.example\n192.0.2.8"

    def find_ioc_findings(**allow):
        items = scan(*inputs, ioc=listed, **allow).hosts[0].evidence
        return {item.id: item for item in items if item.signal == "ioc"}

    findings = find_ioc_findings()
    assert sorted(item.subject.value.split()[0] for item in findings.values()) == sorted(
        listed.split()
    )
    for item in findings.values():
        assert findings.keys() - find_ioc_findings(allow=item.allow_line).keys() == {item.id}


def test_only_weak_findings_are_capped_and_counted(scan):
    noise = [flow(n, dst=f"192.0.2.{n}") for n in range(120)]
    rows = [*noise, *(flow(n, dst=f"203.0.113.{n}", **UNANSWERED) for n in range(30))]
    report = scan(rows, ioc="192.0.2.0/24\n203.0.113.0/24", allow="peer=192.0.2.0/24")
    assert report.hidden[0].count == 120
    assert sum(item.signal == "ioc" for item in report.hosts[0].evidence) == 30
    connections = [flow(n, dst=f"192.0.{n}.1", port=6667, duration=7000.0) for n in range(130)]
    (host,) = (host for host in scan(connections).hosts if host.ip == "10.0.0.5")
    assert (sum(item.signal == "long" for item in host.evidence), host.left_out) == (20, 110)
