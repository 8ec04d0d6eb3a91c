"""An analyst's decisions on findings, and which later findings a harmless one covers."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stoutflow.flows.selector import MAX_LISTED_ITEMS
from stoutflow.formatting import format_count
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import ROVING_SUBJECT_KINDS, Finding, Status, is_worse
from stoutflow.triage.incidents import link_hosts
from stoutflow.triage.ranking import best_first, combined_score, rank_servers
from stoutflow.triage.result import RankedHost, ScanReport

Verdict = Literal["harmless", "malicious", "undecided"]
# This finding as it stands; its target for this host; or its target for every host.
Scope = Literal["finding", "host", "network"]


@dataclass(frozen=True)
class Decision:
    """Times are by the wall clock."""

    finding: Finding  # as it was when it was judged
    verdict: Verdict
    at: float
    scope: Scope = "finding"
    note: str = ""
    by: str = ""
    until: float | None = None
    undoes: int | None = None  # then it decides nothing itself
    number: int = 0  # its place in the log

    def covers(self, item: Finding) -> bool:
        """Whether a harmless decision hides the finding."""
        judged = self.finding
        if behaviours(item) - behaviours(judged) or item.forged > judged.forged:
            return False
        if is_indicator_hit(item):
            # A log that comes late can add contacts before the last one that was judged.
            no_more = item.last_seen <= judged.last_seen and item.flows <= judged.flows
            return item.id == judged.id and no_more and item.score <= judged.score
        same_target = bool(item.domains) == bool(judged.domains)
        same_target &= set(targets(item)) <= set(targets(judged))
        many_ports = len(judged.ports) > MAX_LISTED_ITEMS
        same_ports = item.proto == judged.proto and (many_ports or {*item.ports} <= {*judged.ports})
        if self.scope == "finding":
            unchanged = same_ports and (same_target or not has_fixed_targets(judged))
            return item.id == judged.id and unchanged and not is_worse(item.score, judged.score)
        ours = self.scope == "network" or item.selector.host == judged.selector.host
        return ours and same_target and (same_ports or bool(judged.domains))


def targets(item: Finding) -> tuple[str, ...]:
    return item.domains or item.peers


def has_fixed_targets(item: Finding) -> bool:
    return item.subject.kind not in ROVING_SUBJECT_KINDS


def is_indicator_hit(item: Finding) -> bool:
    return "indicators" in get_signal_classes()[item.signal].needs


def behaviours(item: Finding) -> set[str]:
    """A signal that sums others up is no further behaviour where one of those is there."""
    names = {item.signal, *item.strong}
    signals = (get_signal_classes()[name] for name in names)
    return {s.behaviour or s.name for s in signals if names.isdisjoint(s.subsumes)}


def scopes_of(item: Finding) -> tuple[Scope, ...]:
    """Only a finding about a few targets can speak for those targets."""
    few = has_fixed_targets(item) and 0 < len(targets(item)) <= MAX_LISTED_ITEMS
    return ("finding", "host", "network") if few and not is_indicator_hit(item) else ("finding",)


class Decisions:
    """A log, oldest first, and those of its decisions that hold now."""

    def __init__(self, log: Iterable[Decision] = ()) -> None:
        self.log, now = tuple(log), time.time()
        self.undone = {entry.undoes for entry in self.log if entry.undoes}
        # A later decision on a finding takes the place of the earlier, until it is undone.
        made = (d for d in self.log if not d.undoes and d.number not in self.undone)
        self.latest = {decision.finding.id: decision for decision in made}
        holding = (d for d in self.latest.values() if d.until is None or d.until > now)
        self.standing = {decision.finding.id: decision for decision in holding}
        self._by_target: dict[str, list[Decision]] = defaultdict(list)
        for decision in self.standing.values():
            if decision.verdict == "harmless" and decision.scope != "finding":
                for target in targets(decision.finding):
                    self._by_target[target].append(decision)

    def of(self, item: Finding) -> Decision | None:
        """The one that counts. A finding that was judged malicious is never hidden."""
        own = self.standing.get(item.id)
        if own and own.verdict == "malicious":
            return own
        others = self._by_target.get(targets(item)[0], ()) if targets(item) else ()
        holding = (d for d in (own, *others) if d and (d.verdict != "harmless" or d.covers(item)))
        return max(holding, key=lambda decision: decision.number, default=None)

    def status(self, item: Finding) -> Status | None:
        decision = self.of(item)
        return item.status if not decision or decision.verdict == "undecided" else decision.verdict

    def apply(self, report: ScanReport) -> ScanReport:
        """Harmless findings stay in the evidence, last, but count for no score or incident."""
        if not self.standing:
            return report
        harmless: dict[tuple[bool, str], list[Finding]] = defaultdict(list)

        def without_harmless(hosts: Sequence[RankedHost], local: bool) -> tuple[RankedHost, ...]:
            ranked = []
            for host in hosts:
                rest = list[Finding]()
                for item in host.evidence:
                    item = replace(item, status=self.status(item), incident=None, same_pattern=())
                    hidden = item.status == "harmless"
                    (harmless[local, host.ip] if hidden else rest).append(
                        replace(item, same_pattern_count=0)
                    )
                ranked.append(replace(host, evidence=tuple(rest), score=combined_score(rest)))
            return best_first(ranked)

        def with_harmless(hosts: Sequence[RankedHost], local: bool) -> tuple[RankedHost, ...]:
            return tuple(replace(h, evidence=(*h.evidence, *harmless[local, h.ip])) for h in hosts)

        hosts, incidents = link_hosts(without_harmless(report.hosts, True))
        outside = without_harmless(report.outside, False)
        hidden = sum(map(len, harmless.values()))
        note = f"Decisions cleared {format_count(hidden, 'finding')} as harmless."
        return replace(
            report,
            hosts=with_harmless(hosts, True),
            outside=with_harmless(outside, False),
            incidents=incidents,
            servers=report.servers and rank_servers(hosts),
            notes=(*report.notes, *[note] * bool(hidden)),
        )
