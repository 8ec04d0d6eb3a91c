"""Matching findings to earlier alerts: each keeps its id, and alerts again only if it worsens."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

from stoutflow.alerts.eve import alert_event
from stoutflow.alerts.outbox import Outbox
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import MEDIUM, Finding, is_worse
from stoutflow.state.manifest import OpenAlert
from stoutflow.state.store import StateStore
from stoutflow.triage.decisions import Decisions
from stoutflow.triage.persistence import (
    MAX_KEY_COUNT,
    do_keys_match,
    has_sweep_moved,
    list_match_keys,
)
from stoutflow.triage.result import RankedHost, ScanReport

_EXPIRY_SECONDS = 7 * 86400
_MAX_OPEN_ALERTS = 50_000


def track_findings(
    report: ScanReport, store: StateStore, outbox: Outbox, decisions: Decisions
) -> ScanReport:
    """Give the findings the ids that they first had, and post those that are new or worse."""
    unmatched, matched, lines = defaultdict(list), [], []
    cleared_ids = _take_cleared_ids(store, decisions)
    for alert in store.manifest.alerts:
        if alert.id in cleared_ids:
            alert.score = 0
        unmatched[alert.host, _get_family(alert.signal)].append(alert)
    current_ids = {f.id for host in (*report.hosts, *report.outside) for f in host.evidence}

    def track_finding(host: RankedHost, finding: Finding) -> Finding:
        if finding.score < MEDIUM:
            return finding
        keys, earlier = list_match_keys(finding), unmatched[host.ip, _get_family(finding.signal)]
        # A finding that has been idle for a week has ended, however few scans have run since.
        active_since = max(finding.first_seen, finding.last_seen - _EXPIRY_SECONDS / 7)
        candidates = [a for a in earlier if active_since - a.last_seen <= _EXPIRY_SECONDS]
        for other in candidates if finding.subject.kind == "site" else ():
            if other.id not in current_ids and not set(finding.peers).isdisjoint(other.keys):
                other.keys = keys  # it alerted by its address, before its site was known
        matches = (a for a in candidates if a.id not in current_ids and do_keys_match(keys, a.keys))
        alert = next((a for a in candidates if a.id == finding.id), None) or next(matches, None)
        alert = alert or OpenAlert(id=finding.id, host=host.ip, signal=finding.signal)
        has_moved = has_sweep_moved(finding, alert.keys, alert.last_seen)
        if has_moved or not do_keys_match(keys, alert.keys):
            alert.score = 0  # new targets alert again
        earlier[:] = [other for other in earlier if other.id != alert.id]
        matched.append(alert)
        finding = replace(finding, id=alert.id)
        alert.keys = list(dict.fromkeys([*keys, *alert.keys]))[:MAX_KEY_COUNT]
        alert.last_seen = max(alert.last_seen, finding.last_seen)
        if decisions.status(finding) == "harmless":
            alert.score = 0  # so that it alerts once the decision no longer holds
        elif "alerts" in outbox.sinks and is_worse(finding.score, alert.score):
            alert.score, alert.revision = finding.score, alert.revision + 1
            lines.append(alert_event(host, finding, alert.revision))
        return finding

    hosts, outside = (
        tuple(replace(h, evidence=tuple(track_finding(h, f) for f in h.evidence)) for h in ranked)
        for ranked in (report.hosts, report.outside)
    )
    # From the start of the period, because a misdated record may have put its end anywhere.
    now = min(report.period.start, store.manifest.clock.now or report.period.start)
    recent = [a for a in chain(*unmatched.values()) if a.last_seen >= now - _EXPIRY_SECONDS]
    recent += matched
    store.manifest.alerts = sorted(recent, key=lambda alert: alert.last_seen)[-_MAX_OPEN_ALERTS:]
    store.increment_counter("alerts_evicted", len(recent) - len(store.manifest.alerts))
    store.increment_counter("alerts", len(lines))
    outbox.post("alerts", "".join(lines).encode())
    return replace(report, hosts=hosts, outside=outside)


def _take_cleared_ids(store: StateStore, decisions: Decisions) -> set[str]:
    """Return the findings judged harmless since the last scan. If one recurs, it alerts again."""
    seen_count = int(store.settings.get("decisions_seen", 0))
    store.settings["decisions_seen"] = str(len(decisions.log))
    return {
        decision.finding.id
        for decision in decisions.latest.values()
        if decision.number > seen_count and decision.verdict == "harmless"
    }


def _get_family(signal: str) -> str:
    return get_signal_classes()[signal].get_family() if signal in get_signal_classes() else signal
