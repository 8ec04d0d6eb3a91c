"""Edge-case inputs, and their verdicts."""

import pytest
from reports import host, report
from traffic import UNANSWERED, flow, office, table

import stoutflow
from stoutflow.analysis import network
from stoutflow.report.summary import verdict

SENDERS = [f"10.0.0.{n % 12 + 1}" for n in range(240)]


def scan_flows(**fields):
    return stoutflow.scan(table([flow(60 * n, src, **fields) for n, src in enumerate(SENDERS)]))


def test_multicast_only_input_has_too_little_data():
    assert verdict(scan_flows(dst="224.0.0.251", proto="udp")).startswith("Too little data")


@pytest.mark.parametrize(("fields", "has_note"), [(UNANSWERED, True), ({}, False)])
def test_input_without_replies_gets_a_note(fields, has_note):
    assert any("No flow has a reply" in note for note in scan_flows(**fields).notes) == has_note


def test_too_many_hosts_are_refused(monkeypatch):
    monkeypatch.setattr(network, "MAX_HOST_COUNT", 12)
    assert len(scan_flows().hosts) == 12
    monkeypatch.setattr(network, "MAX_HOST_COUNT", 11)
    with pytest.raises(stoutflow.InputError, match="over 11 local addresses"):
        scan_flows()


def test_graph_evidence_counts_the_hosts_flows():
    sweep = [flow(100 + n / 10, "10.0.9.9", f"198.51.{n // 200}.{n % 200}") for n in range(400)]
    hosts = stoutflow.scan(table([*office(), *sweep])).hosts
    (sweeper,) = (ranked for ranked in hosts if ranked.ip == "10.0.9.9")
    assert [item.flows for item in sweeper.evidence if item.signal == "graph"] == [400]


def test_the_verdict_counts_low_findings_and_attackers_apart():
    hosts = (host(), host("10.0.0.6", 0.3), host("10.0.0.7", 0.3))
    assert verdict(report(hosts=hosts, outside=(host("192.0.2.1"),))) == (
        "Findings on 1 of 3 local hosts: 1 high; 2 more rated low. Attacks from 1 outside address."
    )
