"""The triage queue: the findings of a state's latest scan, stored so that no page has to scan."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stoutflow.flows.period import Period
from stoutflow.signals.core.finding import LOW, MEDIUM, Finding
from stoutflow.triage.decisions import is_indicator_hit
from stoutflow.triage.result import Incident, RankedHost, ScanReport


@dataclass(frozen=True)
class QueueEntry:
    finding: Finding
    period: Period  # of its timelines
    outside: bool = False  # an attack on the network, and not the action of a local host


@dataclass(frozen=True)
class Queue:
    """No decisions are applied, because they change between scans. Field names are stored keys."""

    made: float  # by the wall clock
    period: Period
    entries: tuple[QueueEntry, ...]
    incidents: tuple[Incident, ...]
    hosts: Mapping[str, RankedHost]  # those with a name, a role or further addresses
    host_count: int
    flows: int
    unseen: tuple[str, ...]  # descriptions of the coverage gaps
    notes: tuple[str, ...]
    allowed: int  # the number of findings that the allowlist suppressed
    synthetic: bool = False


def build_queue(
    report: ScanReport, previous: Queue | None, has_indicators: bool, history_start: float
) -> Queue:
    """Retain `previous` findings of medium severity or more that ended before the report's period.

    Without `has_indicators`, retain indicator hits too. Both expire at `history_start`.
    """
    entries = [
        QueueEntry(finding, report.period, outside)
        for outside, hosts in ((False, report.hosts), (True, report.outside))
        for host in hosts
        for finding in host.evidence
        if finding.score >= LOW
    ]
    current_ids = {entry.finding.id for entry in entries}
    for entry in previous.entries if previous else ():
        finding = replace(entry.finding, incident=None)
        if finding.id in current_ids or finding.last_seen < history_start:
            continue
        if is_indicator_hit(finding):
            entries += [replace(entry, finding=finding)] * (not has_indicators)
        elif finding.last_seen < report.period.start and finding.score >= MEDIUM:
            entries.append(replace(entry, finding=replace(finding, status="known", trend="ended")))
    annotated_hosts = (
        h for h in (*report.outside, *report.hosts) if h.name or h.roles or h.other_addresses
    )
    gaps = tuple(gap.why for gap in report.blind_spots)
    return Queue(
        time.time(),
        report.period,
        tuple(entries),
        report.incidents,
        {host.ip: replace(host, evidence=(), timeline=()) for host in annotated_hosts},
        len(report.hosts),
        report.flows,
        gaps,
        tuple(note for note in report.notes if note not in gaps),
        sum(rule.count for rule in report.hidden),
        report.synthetic,
    )
