"""An incident is one object, and its reason is true of every member."""

import json
import random
from dataclasses import replace

from reports import START, evidence, host, report

from stoutflow.flows.period import Period
from stoutflow.report.json import as_json
from stoutflow.triage.incidents import link_hosts
from stoutflow.triage.persistence import add_status
from stoutflow.triage.ranking import merge_by_target


def build_infected_host(number, peers, period=97.0, size=700.0):
    ip = f"10.0.{number // 250}.{number % 250}"
    measures = {"period": period, "size": size, "jitter": 0.01, "contacts": 100, "failed": 0}
    item = evidence(peers, id=ip, measures=measures)
    return host(ip, evidence=(replace(item, selector=replace(item.selector, host=ip)),))


def build_unrelated_hosts(count):
    rng = random.Random(0)
    return [
        build_infected_host(
            n, [f"198.18.{n // 250}.{n % 250}"], rng.uniform(60, 600), rng.uniform(400, 2000)
        )
        for n in range(count)
    ]


def test_a_large_outbreak_is_listed_once():
    hosts, (incident,) = link_hosts([build_infected_host(n, ["203.0.113.9"]) for n in range(3000)])
    item = hosts[7].evidence[0]
    assert (len(incident.hosts), item.incident, item.same_pattern_count) == (
        3000,
        incident.id,
        2999,
    )
    assert len(json.dumps(as_json(report(hosts=hosts, incidents=(incident,))))) < 3000 * 2500


def test_only_the_outbreak_among_unrelated_beacons_is_an_incident():
    assert link_hosts(build_unrelated_hosts(3000))[1] == ()
    outbreak = [
        build_infected_host(4000 + n, [f"192.0.2.{n}"], 313.0, 900.0 + n) for n in range(30)
    ]
    (incident,) = link_hosts([*outbreak, *build_unrelated_hosts(3000)])[1]
    assert {member.ip for member in outbreak} <= set(incident.hosts)
    assert len(incident.hosts) < 50


def test_links_are_not_transitive():
    servers = [["192.0.2.1"], ["192.0.2.1", "192.0.2.2"], ["192.0.2.2"]]
    hosts = [build_infected_host(n, peers, 50.0 * 3**n) for n, peers in enumerate(servers)]
    assert {incident.hosts: incident.shared for incident in link_hosts(hosts)[1]} == {
        ("10.0.0.0", "10.0.0.1"): ("the rare server 192.0.2.1",),
        ("10.0.0.1", "10.0.0.2"): ("the rare server 192.0.2.2",),
    }


def test_merged_summary_names_the_servers_of_a_narrower_finding():
    def build_finding(signal, score, *peers):
        summary = f"10.0.0.5 did {signal} with {' and '.join(peers)}."
        texts = {"summary": summary, "deed": f"did {signal} there"}
        return evidence(signal=signal, score=score, peers=peers, flows=9 + len(peers), **texts)

    both = "192.0.2.1", "192.0.2.2"
    (merged,) = merge_by_target(
        [
            build_finding("beacon", 0.9, *both),
            build_finding("long", 0.4, *both),
            build_finding("upload", 0.4, both[1]),
        ]
    )
    assert merged.summary == (
        "10.0.0.5 did beacon with 192.0.2.1 and 192.0.2.2. It also did long there."
        " It also did upload with 192.0.2.2."
    )


def test_merged_finding_selects_all_servers():
    (merged,) = merge_by_target(
        [
            evidence(["192.0.2.1", "192.0.2.2"], flows=90),
            evidence(["192.0.2.3", "192.0.2.2"], ports=(449,), signal="c2", flows=80),
            evidence(["192.0.2.3"], signal="long", flows=5, id="another"),
        ]
    )
    assert (merged.peers, merged.ports) == (("192.0.2.1", "192.0.2.2", "192.0.2.3"), (443, 449))


def test_summary_gives_the_start_from_an_earlier_scan():
    item = evidence()
    period = Period(START - 9e5, START + 7200, 9e5)
    assert add_status(item, item.first_seen, period).summary == item.summary
    summary = add_status(item, START - 86400, period).summary
    assert summary == f"{item.summary} The whole finding began at 2023-11-13 22:13:20 UTC."
