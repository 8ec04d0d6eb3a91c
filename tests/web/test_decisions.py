"""What a decision hides, what it never hides, and how it leaves the state."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from command import refusal
from command import stoutflow as run
from traffic import HOUR
from triaged import CUSTOMERS, IMPLANT, INFECTED, SUPPLIER, second_day
from watching import events
from zeek import DAY, serious

import stoutflow
from stoutflow.flows.selector import Selector
from stoutflow.learn.labels import Labeller
from stoutflow.report.decisions import allow_file, label_rules
from stoutflow.run.review import DecisionInput, Review
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions
from stoutflow.triage.allow import read_allow
from stoutflow.triage.decisions import Decisions


def get_finding(state, host, signal=None):
    findings = (entry.finding for entry in Review(state).get_snapshot().entries.values())
    return next(i for i in findings if i.selector.host == host and signal in (None, i.signal))


def record_decision(state, host, *choice, signal=None, **options):
    return Review(state).append_decisions(
        [DecisionInput(*choice, **options).create_decision(get_finding(state, host, signal))]
    )


def list_shown(report):
    return {(i.selector.host, i.signal) for i in serious(report) if i.status != "harmless"}


@pytest.mark.parametrize(("scope", "cleared"), [("finding", 1), ("host", 1), ("network", 3)])
def test_a_scope_clears_its_hosts_from_the_ranking(state, scope, cleared):
    record_decision(state, CUSTOMERS[0], "harmless", scope)
    report = stoutflow.scan(state=state)
    suspects = {host.ip for host in report.hosts if host.score >= 0.5}
    assert suspects == {INFECTED, *CUSTOMERS[cleared:]}
    assert [set(i.hosts) for i in report.incidents] == [set(CUSTOMERS[1:])] * (cleared == 1)


def test_it_hides_neither_another_behaviour_nor_an_indicator_hit(state, tmp_path):
    record_decision(state, CUSTOMERS[0], "harmless", "network")
    logs = second_day()
    logs.tls(DAY + HOUR, SUPPLIER, "203.0.113.3", host=CUSTOMERS[0], sent=900_000_000)
    report = stoutflow.scan(logs.write(tmp_path / "logs"), state=state)
    assert {host for host, _ in list_shown(report)} == {CUSTOMERS[0], INFECTED}
    (listed := tmp_path / "listed").write_text(SUPPLIER)
    assert {(h, "ioc") for h in CUSTOMERS} <= list_shown(stoutflow.scan(state=state, ioc=listed))


def test_a_cleared_indicator_hit_returns_with_a_later_contact(state, tmp_path):
    (listed := tmp_path / "listed").write_text(SUPPLIER)
    stoutflow.scan(state=state, ioc=listed)
    stoutflow.scan(state=state)  # a run without the list must not drop its hits from the queue
    with pytest.raises(stoutflow.InputError, match="by itself"):
        record_decision(state, CUSTOMERS[0], "harmless", "network", signal="ioc")
    record_decision(state, CUSTOMERS[0], "harmless", signal="ioc")
    assert (CUSTOMERS[0], "ioc") not in list_shown(stoutflow.scan(state=state, ioc=listed))
    later = second_day().write(tmp_path / "logs")
    assert (CUSTOMERS[0], "ioc") in list_shown(stoutflow.scan(later, state=state, ioc=listed))


def test_a_later_indicator_hit_alerts_though_no_scan_saw_it_cleared(state, tmp_path):
    (listed := tmp_path / "listed").write_text(SUPPLIER)
    options = ScanOptions(state=state, ioc=listed, alerts=str(tmp_path / "eve"))
    scan(None, options)
    record_decision(state, CUSTOMERS[0], "harmless", signal="ioc")
    for logs in (second_day().write(tmp_path / "logs"), None):
        scan(logs, options)
    hits = (e["stoutflow"] for e in events(tmp_path / "eve") if e["stoutflow"]["signal"] == "ioc")
    assert [(hit["host"], hit["revision"]) for hit in hits][3:] == [(CUSTOMERS[0], 2)]


def test_a_cleared_indicator_hit_returns_with_an_earlier_or_worse_contact_too(state):
    item = replace(get_finding(state, INFECTED), signal="ioc", strong=(), score=0.85)
    decisions = Decisions([DecisionInput("harmless").create_decision(item)])
    others = (item, replace(item, flows=item.flows + 1), replace(item, score=0.95))
    assert [decisions.status(other) for other in others] == ["harmless", "new", "new"]


def test_exported_rules_name_every_target_of_a_finding_that_has_many(state, tmp_path):
    servers, item = tuple(f"{n}.0.0.1" for n in range(20, 40)), get_finding(state, INFECTED)
    item = replace(item, selector=Selector(INFECTED, servers, "tcp", (443,)))
    decisions = Decisions([DecisionInput("harmless").create_decision(item)])
    (tmp_path / "allow").write_text(allow_file(decisions))
    stranger = replace(item, selector=replace(item.selector, peers=("203.0.113.66",)))
    left, _ = read_allow(tmp_path / "allow").apply({INFECTED: [item, stranger]})
    assert left == {INFECTED: [stranger]}
    assert f"peer={','.join(servers)} " in label_rules(decisions)


def test_what_each_scope_covers(state):
    item = replace(get_finding(state, CUSTOMERS[0]), score=0.6)

    def changed(**changes):
        return replace(item, selector=replace(item.selector, **changes))

    for other, scopes in (
        (item, ["finding", "host", "network"]),
        (replace(item, score=0.85), ["host", "network"]),
        (changed(ports=(8443,)), ["host", "network"]),
        (replace(changed(host="10.0.0.99"), id="other"), ["network"]),
        (changed(domains=(SUPPLIER, IMPLANT)), []),
        (changed(domains=()), []),
        (replace(item, forged=True), []),
        (replace(item, strong=("dns_tunnel",)), []),
    ):
        created = (
            DecisionInput("harmless", scope).create_decision(item)
            for scope in ("finding", "host", "network")
        )
        assert [d.scope for d in created if Decisions([d]).status(other) == "harmless"] == scopes


def test_a_finding_that_is_malicious_is_never_hidden(state):
    record_decision(state, CUSTOMERS[1], "malicious")
    record_decision(state, CUSTOMERS[0], "harmless", "network")
    assert [get_finding(state, host).status for host in CUSTOMERS] == [
        "harmless",
        "malicious",
        "harmless",
    ]


def test_alerts_stop_and_resume_when_it_expires(state, tmp_path, monkeypatch):
    out = tmp_path / "eve"
    record_decision(state, CUSTOMERS[0], "harmless", "network", duration_seconds=DAY)
    run("watch", second_day().write(tmp_path / "logs"), "--once", "--state", state, "--alerts", out)
    assert {event["src_ip"] for event in events(out)} == {INFECTED}
    later = time.time() + DAY + 1
    monkeypatch.setattr(time, "time", lambda: later)
    scan(None, ScanOptions(state=state, alerts=str(out)))
    assert {event["src_ip"] for event in events(out)} == {INFECTED, *CUSTOMERS}


def test_concurrent_decisions_are_all_recorded(state):
    item = get_finding(state, INFECTED)
    with ThreadPoolExecutor(8) as pool:
        created = (DecisionInput("undecided", note=str(n)).create_decision(item) for n in range(40))
        numbers = list(
            pool.map(lambda decision: Review(state).append_decisions([decision]), created)
        )
    log = Review(state).get_snapshot().decisions.log
    assert {d.number: int(d.note) for d in log} == {number: n for n, number in enumerate(numbers)}


def test_the_command_line_decides_undoes_and_exports(state, scanned, tmp_path):
    supplier, implant = (get_finding(state, host) for host in (CUSTOMERS[0], INFECTED))
    harmless = ("decide", supplier.id, "harmless", "--state", state, "--scope", "network")
    assert run(*harmless, "--dry-run").stdout.count("would hide") == 3
    note = "ours\nhost=10.0.0.0/8 \x1b[2J"  # which must not become a rule of its own
    assert "Decision 1" in run(*harmless, "--note", note, "--expires", "30d").stdout
    record_decision(state, INFECTED, "malicious")
    record_decision(state, INFECTED, "harmless")
    allow, labels = tmp_path / "allow", tmp_path / "labels"
    exports = ("--export-allow", allow, "--export-labels", labels)
    printed = run("decisions", "--state", state, "--undo", 3, *exports).stdout
    assert "undone" in printed
    assert "\x1b" not in printed
    assert list_shown(stoutflow.scan(scanned / "logs", allow=allow)) == {(INFECTED, implant.signal)}
    flows = Labeller.read(labels).apply(stoutflow.read_flows(scanned / "logs"))
    assert flows.filter(label="malicious")["src_ip"].to_list() == [INFECTED] * implant.flows
    run("scan", "--state", state, "--json", tmp_path / "j")
    first = json.loads((tmp_path / "j").read_text())["hosts"][0]
    assert (first["ip"], first["evidence"][0]["status"]) == (INFECTED, "malicious")
    allow.write_text("host=10.0.0.9  # typed by hand\n")
    assert "allow" in refusal("decisions", "--state", state, "--export-allow", allow)
