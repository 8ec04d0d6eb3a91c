"""Conformance tests for every signal. A new one needs traffic in `build_trigger_logs`."""

import json
import math
import shlex
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import pytest
from domain import DomainLogs
from outbreak import office_model
from traffic import HOUR, beats
from zeek import DAY, Logs

import stoutflow
from stoutflow.alerts.eve import alert_event
from stoutflow.execution.flows import open_flows
from stoutflow.report.html import write_html
from stoutflow.run.scan import scan
from stoutflow.run.scanner import Scanner, ScanOptions
from stoutflow.signals import get_signal_classes

RELEASED = "beacon fanout flood long upload rare graph model ioc scan guessing new".split()  # noqa: SIM905
HOSTS = [f"10.0.0.{n}" for n in range(1, 31)]
UNANSWERED = {
    "conn_state": "S0",
    "history": "S",
    "received": 0,
    "resp_pkts": 0,
    "sent": 120,
    "orig_pkts": 2,
}
UDP_FLOOD = {"proto": "udp", "conn_state": "S0", "history": "D", "resp_pkts": 0, "duration": 60}


def build_trigger_logs():
    logs = DomainLogs().browse(HOSTS, 4 * HOUR)
    connect = logs.connect
    for at in beats(110):
        connect(at, "203.0.1.9", 4444, "10.0.0.1")
    for n in range(200):
        connect(50 * n, f"192.0.2.{n}", 25, "10.0.0.2", **UNANSWERED)
        connect(n, f"10.0.0.{n + 1}", 80, "198.51.100.1", **UNANSWERED)
        connect(2 * n, "10.0.0.1", 22, "198.51.100.2")
        logs.look_up(n, f"{logs.letters(40)}.relay-example.org", host="10.0.0.8")
    for n in range(2000):
        connect(n, f"198.19.{n // 250}.{n % 250}", 443, "10.0.0.14")
        connect(500 + n / 20, "203.0.3.9", 80, "10.0.0.3", **UNANSWERED)
    connect(10, "203.0.4.9", 6667, "10.0.0.4", duration=3.9 * HOUR)
    connect(10, "203.0.5.9", host="10.0.0.5", sent=800_000_000)
    for at in logs.at_random(240, 4 * HOUR):
        connect(at, "203.0.6.9", 5555, "10.0.0.6")
    connect(10, "203.0.7.9", host="10.0.0.7")
    for n in range(12):
        logs.look_up(n, f"x{logs.letters(12)}.com", host="10.0.0.9")
    connect(10, "203.0.10.9", 0, "10.0.0.10", 900_000, proto="icmp", **{"id.orig_p": 8})
    logs.tls(10, "region1.v2.argotunnel.com", "203.0.35.9", 7844, "10.0.0.25")
    for port in (445, 135, 5985):
        connect(10, "10.0.0.12", port, "10.0.0.11")
    for n in range(12):
        logs.log_in(n, f"user{n}", False, host="10.0.4.1")
        logs.request_ticket(n, f"MSSQLSvc/db{n}", host="10.0.4.2")
    logs.call_rpc(10, "drsuapi", "DRSGetNCChanges", host="10.0.4.3")
    logs.call_rpc(10, "svcctl", "CreateServiceW", host="10.0.4.4")
    for n in (5, 6):
        logs.sweep(60 * n, f"10.0.4.{n}", [f"10.0.4.{n + step}" for step in range(1, 6)])
    for at in logs.at_random(600, 4 * HOUR):
        logs.tls(at, "quartz-example.net", "203.0.13.9", host="10.0.0.13")
    for n in range(10_500):
        connect(n / 100, "10.0.0.30", 81, f"100.0.{n // 250}.{n % 250}", **UNANSWERED)
    for n, host in enumerate(HOSTS[19:22]):
        connect(5000 + n, "203.0.29.9", 7777, host, 90_000_000, 0, **UDP_FLOOD)
        connect(6000 + 20 * n, "203.0.30.9", 6697, host, duration=1000)
        for peer in range(20):
            connect(7000 + 90 * n + peer, f"198.20.{peer}.9", 20_000 + 300 * peer, host)
    for at in beats(900):
        logs.tls(at, "fresh-example.net", "203.0.15.9", host="10.0.0.15")
    connect(100, "10.0.0.26", 8080, "198.51.100.26")
    connect(101, "198.51.100.26", 4426, "10.0.0.26")
    for n in range(40):
        logs.http(n, "app.example.org", "10.0.0.27", host="198.51.100.27", method="POST")
        logs.rows["http"][-1] |= {
            "uri": "/a.php",
            "status_code": 200,
            "request_body_len": 50 + 9 * n,
        }
        logs.http(n, "app.example.org", "10.0.0.28", host="198.51.100.28")
        logs.rows["http"][-1] |= {"status_code": 401 if n < 39 else 200}
    return logs


def build_history_logs():
    logs = Logs(1)
    for host in HOSTS:
        for at in logs.at_random(2 * HOUR, -10 * HOUR, -4 * DAY):
            logs.tls(at, "www.google.com", "198.18.0.1", host=host)
    for at in range(-4 * DAY, -10 * HOUR, 6 * HOUR):
        logs.tls(at, "patient-example.net", "203.0.16.9", host="10.0.0.16")
    return logs


pytestmark = pytest.mark.parametrize("name", get_signal_classes())


class Scans:
    """Scans of the same traffic with everything that a signal needs."""

    def __init__(self, directory, history):
        self.directory, self.log = directory, build_trigger_logs().write(directory / "logs")
        (directory / "listed").write_text("203.0.7.9\n")
        self.options = ScanOptions(ioc=directory / "listed", model=office_model())
        if history:
            self.options = ScanOptions(state=directory / "state")
            scan([build_history_logs().write(directory / "earlier"), self.log], self.options)
            self.log = None
        self.report = scan(self.log, replace(self.options, details=True))
        write_html(self.report, directory / "page.html")

    def scan_with_allow_rule(self, line):
        (self.directory / "allow").write_text(line)
        options = replace(self.options, allow=self.directory / "allow")
        if not self.log:
            return scan(None, options)
        return Scanner.load(options).build_report(*self.default_analysis)

    def list_scores(self, name):
        """Return the signal's scores with the default thresholds, and with scaled ones."""
        if self.log:  # signals are independent until their findings are merged
            results = (self.default_analysis[0], self.scaled_analysis[0])
            return ([f.score for f in result.findings if f.signal == name] for result in results)
        changed = scan(None, replace(self.options, thresholds={name: scale_thresholds(name)}))
        both = (list_findings(report, name) for report in (self.report, changed))
        return ([(item.score, item.also) for _, item in pairs] for pairs in both)

    @cached_property
    def default_analysis(self):
        return self._analyze_logs({})

    @cached_property
    def scaled_analysis(self):
        return self._analyze_logs({name: scale_thresholds(name) for name in get_signal_classes()})

    def _analyze_logs(self, thresholds):
        """Return the arguments of `Scanner.build_report`."""
        scanner = Scanner.load(replace(self.options, thresholds=thresholds))
        with open_flows(self.log, self.options.reading) as dataset:
            aggregates = dataset.aggregate()
            options = scanner.create_analysis_options(
                -math.inf, dataset.mac_observations, dataset.zones
            )
            result = scanner.analyze(
                aggregates,
                options,
                dataset.executor,
                dataset.progress,
                lambda: nullcontext(dataset),
            )
            return result, dataset.ledger, dataset.zones


def scale_thresholds(name):
    return {
        key: 99 * threshold.value
        for key, threshold in get_signal_classes()[name].thresholds().items()
    }


def list_signals(item):
    return (item.signal, *item.also)


def list_findings(report, name):
    hosts = (*report.hosts, *report.outside)
    return [(host, item) for host in hosts for item in host.evidence if name in list_signals(item)]


@pytest.fixture(scope="module")
def get_scans(tmp_path_factory):
    return cache(lambda history: Scans(tmp_path_factory.mktemp("signals"), history))


@pytest.fixture
def scans(get_scans, name):
    return get_scans("history" in get_signal_classes()[name].needs)


def test_declaration_is_valid_and_documented(name):
    signal = get_signal_classes()[name]
    ids = [other.signature_id for other in get_signal_classes().values()]
    assert ids.count(signal.signature_id) == 1
    if name in RELEASED:
        assert signal.signature_id == 1_900_001 + RELEASED.index(name)
    assert {*signal.repeats, *signal.subsumes} <= set(get_signal_classes())
    assert all(threshold.why for threshold in signal.thresholds().values())
    row = f"| `{name}` | {signal.signature_id} | {signal.finds} |"
    assert row in (Path(__file__).parents[2] / "docs/signals.md").read_text()


def test_findings_are_complete(name, scans):
    pairs = list_findings(scans.report, name)
    assert len({item.id for _, item in pairs}) == len(pairs) > 0
    for host, item in pairs:
        signal = get_signal_classes()[item.signal]
        assert 0 <= item.proven_score <= item.score <= 1
        assert item.harmless
        assert item.summary.startswith(f"{host.ip} ")
        assert item.first_seen <= item.last_seen
        assert set(item.measures) == {
            m for s in list_signals(item) for m in get_signal_classes()[s].measures
        }
        event = json.loads(alert_event(host, item, 1))
        assert event["alert"]["signature_id"] == signal.signature_id
        assert (event["stoutflow"]["id"], event["stoutflow"]["filter"]) == (item.id, item.filter)
    _, item = max(pairs, key=lambda pair: pair[1].score)
    assert get_signal_classes()[item.signal].title in (scans.directory / "page.html").read_text()


def test_show_command_lists_the_plotted_flows(name, scans):
    _, item = max(list_findings(scans.report, name), key=lambda pair: pair[1].score)
    arguments = shlex.split(item.selector.show_command())[3:]
    options = {
        option[2:]: value for option, value in zip(arguments[::2], arguments[1::2], strict=True)
    }
    is_inbound = item.latest is not None and item.latest.dst_ip == item.selector.host
    side = "as_server" if is_inbound or get_signal_classes()[name].is_about_victim else "as_client"
    shown = stoutflow.show(scans.log, state=scans.options.state, **options).sides[side]
    assert shown.flows == item.flows
    # A state aggregates by the hour, so its timelines are approximate.
    assert shown.timeline == item.timeline or not item.peers or scans.options.state


def test_allow_line_hides_only_its_finding(name, scans):
    host, item = max(list_findings(scans.report, name), key=lambda pair: pair[1].score)
    report = scans.scan_with_allow_rule(item.allow_line)
    assert report.hidden[0].count == 1
    assert item.id not in {other.id for _, other in list_findings(report, name)}
    for other in get_signal_classes():
        before, after = (
            {finding.id for owner, finding in list_findings(each, other) if owner.ip != host.ip}
            for each in (scans.report, report)
        )
        assert before == after  # which also shows that ids repeat from scan to scan


def test_thresholds_can_be_overridden(name, scans):
    before, after = scans.list_scores(name)
    assert before and sorted(before) != sorted(after)
