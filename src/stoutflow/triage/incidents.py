"""Incidents: hosts whose findings share one reason to be the same infection."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stoutflow.flows.selector import MAX_LISTED_ITEMS
from stoutflow.formatting import format_bytes, format_duration
from stoutflow.signals.core.finding import Finding, compute_short_id
from stoutflow.triage.result import Incident, RankedHost

_NOTABLE = 0.3  # weaker findings would link hosts by the sites that they happen to share
_NAMED_IN_FINDING = 20  # the incident itself lists all its hosts, once
# One program keeps its period on every host; its requests carry the host's name, and so differ.
_PERIOD_SLACK, _SIZE_SLACK = 0.02, 0.08
# Unrelated programs share round periods, so those must agree in size almost to the byte.
_ROUND_SECONDS, _ROUND_SIZE_SLACK = 5, 0.005
_SURROUNDINGS = (3, 10, 30)  # times the slack; beacons so near show how crowded it is there
_CHANCE_LINKS = 0.1  # how many a scan may expect

Group = tuple[str, list[Finding]]  # a reason, and findings of which it is true


def link_hosts(hosts: Sequence[RankedHost]) -> tuple[tuple[RankedHost, ...], tuple[Incident, ...]]:
    """The hosts with their findings linked to the incidents, and those, worst first."""
    items = [item for host in hosts for item in host.evidence if item.score >= _NOTABLE]
    place = {host.ip: number for number, host in enumerate(hosts)}
    by_hosts: dict[tuple[str, ...], list[Group]] = defaultdict(list)
    for reason, members in (*_by_server(items), *_group_by_peer_list(items), *_by_rhythm(items)):
        if len(ips := {item.selector.host for item in members}) > 1:
            by_hosts[tuple(sorted(ips, key=place.__getitem__))].append((reason, members))
    incidents, linked = [], dict[str, Incident]()
    for ips_in_order, groups in by_hosts.items():
        reasons = tuple(dict.fromkeys(reason for reason, _ in groups))[:MAX_LISTED_ITEMS]
        score = max(item.score for _, members in groups for item in members)
        incidents.append(
            incident := Incident(compute_short_id(*reasons), ips_in_order, score, reasons)
        )
        # A finding in several incidents points to that of its server, which comes first.
        for item in (item for _, members in groups for item in members):
            linked.setdefault(item.id, incident)

    def marked(item: Finding) -> Finding:
        if not (incident := linked.get(item.id)):
            return item
        others = (ip for ip in incident.hosts[: _NAMED_IN_FINDING + 1] if ip != item.selector.host)
        return replace(
            item,
            incident=incident.id,
            same_pattern=tuple(others)[:_NAMED_IN_FINDING],
            same_pattern_count=len(incident.hosts) - 1,
        )

    return (
        tuple(
            replace(h, evidence=tuple(map(marked, h.evidence))) if h.evidence else h for h in hosts
        ),
        tuple(sorted(incidents, key=lambda incident: (-incident.score, incident.hosts))),
    )


def _by_server(items: Sequence[Finding]) -> Iterator[Group]:
    """A flood's victim, or a target that few hosts use beyond those with findings about it."""
    users, victims = defaultdict(list), defaultdict(list)
    for item in items:
        if _has_signal(item, "ddos"):
            for target in item.domains or item.peers:
                victims[f"the flood of {target}"].append(item)
        elif item.domains:
            for site in item.domains:
                users[f"the site {site}"].append(item)
        elif len(item.peers) <= MAX_LISTED_ITEMS and item.signal != "swarm":
            for peer in item.peers:
                users[f"the rare server {peer}"].append(item)
    for reason, members in users.items():
        if min(item.other_hosts or 0 for item in members) <= 2 * len(members):
            yield reason, members
    yield from victims.items()


def _has_signal(item: Finding, name: str) -> bool:
    return name == item.signal or name in item.also


def _group_by_peer_list(items: Sequence[Finding]) -> Iterator[Group]:
    """Group the findings of `swarm` by the peer that most of them have, until none is left."""
    pending = [item for item in items if item.signal == "swarm"]
    while pending:
        ((peer, _),) = Counter(peer for item in pending for peer in item.peers).most_common(1)
        yield f"a list of peers with {peer}", [item for item in pending if peer in item.peers]
        pending = [item for item in pending if peer not in item.peers]


def _by_rhythm(items: Sequence[Finding]) -> Iterator[Group]:
    """Beacons that are all close to one of them, and more of them than chance would bring there."""
    # Failed attempts all have one size, which says nothing of the program.
    beacons = [
        item
        for item in items
        if item.measures.get("failed", 1) < 0.5 and item.measures.get("period")
    ]
    period, size, jitter, contacts = (
        np.array([item.measures[name] for item in beacons])
        for name in ("period", "size", "jitter", "contacts")
    )
    periods, sizes = np.log(period), np.log(size.clip(1))
    protos, free = np.array([hash(item.proto) for item in beacons]), np.ones(len(beacons), bool)
    for at in range(len(beacons)):
        if not free[at]:
            continue
        # The median of jittered gaps is itself uncertain.
        slack = _PERIOD_SLACK + 4 * jitter[at] / np.sqrt(contacts[at])
        is_round = abs(period[at] - round(period[at] / _ROUND_SECONDS) * _ROUND_SECONDS) < 0.3
        size_slack = _ROUND_SIZE_SLACK if is_round and jitter[at] < 0.02 else _SIZE_SLACK
        off_beat, off_size = np.abs(periods - periods[at]), np.abs(sizes - sizes[at])
        alike = free & (off_beat <= slack) & (off_size <= size_slack) & (protos == protos[at])
        if not (others := int(alike.sum()) - 1):
            continue
        distance = np.maximum(off_beat / slack, off_size / size_slack)[~alike]
        # Doubled, because at the edge of a crowd half of the surroundings are empty.
        expected = 2 * max((distance <= far).sum() / (far**2 - 1) for far in _SURROUNDINGS)
        # Chernoff's bound on the log-probability that chance brings so many others.
        chance = others * (1 + math.log(expected / others + 1e-9)) - expected
        if others > expected and chance < math.log(_CHANCE_LINKS / len(beacons)):
            free &= ~alike
            why = (
                f"a contact about every {format_duration(period[at])} that sends"
                f" {format_bytes(size[at])}"
            )
            yield why, [beacons[place] for place in np.flatnonzero(alike)]
