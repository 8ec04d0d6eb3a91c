"""Merging a target's findings, and ranking hosts, or servers where hosts are few."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import polars as pl

from stoutflow.context.assets import ROLES
from stoutflow.features.channel.prevalence import MIN_FLOW_COUNT
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.period import build_timeline
from stoutflow.flows.selector import Selector
from stoutflow.formatting import format_list
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import HIGH, LOW, MAX_WEAK_FINDING_COUNT, MEDIUM, Finding
from stoutflow.triage.result import RankedHost, RankedServer

# A second kind of evidence counts for this much of its score. More of one kind counts for nothing,
# or the busiest hosts would always come first.
_CORROBORATION = 0.25
_MOST_SERVERS_IN_FINDING = 50  # more are a scan's targets, not the host's servers


def strongest_first(evidence: Iterable[Finding]) -> list[Finding]:
    return sorted(evidence, key=lambda item: (-item.score, item.signal, item.summary))


def by_host(items: Iterable[Finding]) -> dict[str, list[Finding]]:
    grouped = defaultdict(list)
    for item in items:
        grouped[item.selector.host].append(item)
    return {host: _without_repeats(found) for host, found in grouped.items()}


def _without_repeats(evidence: Iterable[Finding]) -> list[Finding]:
    """One host's evidence, less what says again what a stronger piece says."""
    kept: list[Finding] = []
    told: dict[str, set[str]] = defaultdict(set)
    for item in strongest_first(evidence):
        targets = item.domains or item.peers
        if not any(
            told[other].issuperset(targets) for other in get_signal_classes()[item.signal].repeats
        ):
            kept.append(item)
            told[item.signal].update(targets)
    return kept


def combined_score(evidence: Iterable[Finding]) -> float:
    best: dict[str, float] = defaultdict(float)
    for item in evidence:
        best[item.signal] = max(best[item.signal], item.score)
    first, *others = sorted(best.values(), reverse=True) or [0.0]

    def corroborated(least: float) -> float:
        return 1 - (1 - first) * math.prod(1 - s * _CORROBORATION for s in others if s >= least)

    # Findings of no severity, which every busy host has, order hosts but make none medium or high.
    ceiling = next((floor - 1e-4 for floor in (MEDIUM, HIGH) if corroborated(LOW) < floor), 1)
    return round(min(corroborated(0), ceiling), 4)


def best_first(hosts: Iterable[RankedHost]) -> tuple[RankedHost, ...]:
    return tuple(sorted(hosts, key=lambda host: (-host.score, -host.flows, host.ip)))


def rank_hosts(
    hosts: pl.DataFrame, evidence: Mapping[str, Sequence[Finding]]
) -> tuple[RankedHost, ...]:
    """`hosts` as in `Summary`, with their roles; best suspect first."""
    rows = hosts.select("src_ip", "flows", "bins", "counts", *ROLES).rows()
    # A compromised server may start no flows.
    servers = evidence.keys() - set(hosts["src_ip"])
    rows += [(ip, 0, [], []) for ip in servers if evidence[ip]]
    findings = (
        RankedHost(
            ip=ip,
            score=combined_score(evidence.get(ip, ())),
            **_shown(evidence.get(ip, ())),
            roles=tuple(compress(ROLES, roles)),
            flows=flows,
            timeline=build_timeline(bins, counts),
            too_little_data=flows < MIN_FLOW_COUNT,
        )
        for ip, flows, bins, counts, *roles in rows
    )
    return best_first(findings)


def split_attacks(
    evidence: Mapping[str, Sequence[Finding]], local: LocalNetworks
) -> tuple[dict[str, list[Finding]], dict[str, list[Finding]]]:
    """What local hosts did; and what others did, or what a victim suffered."""
    ours, attacks = (defaultdict[str, list[Finding]](list) for _ in range(2))
    is_local = local.holds(pl.Series(list(evidence), dtype=pl.String))
    for (host, items), inside in zip(evidence.items(), is_local, strict=True):
        for item in items:
            (ours if inside and not get_signal_classes()[item.signal].is_about_victim else attacks)[
                host
            ].append(item)
    return dict(ours), dict(attacks)


def rank_outside(evidence: Mapping[str, Sequence[Finding]]) -> tuple[RankedHost, ...]:
    """The outside addresses that have any evidence, worst first."""
    findings = (
        RankedHost(ip, combined_score(items), **_shown(items), flows=max(e.flows for e in items))
        for ip, items in evidence.items()
        if items
    )
    return best_first(findings)


def rank_servers(hosts: Iterable[RankedHost]) -> tuple[RankedServer, ...]:
    about: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for host in hosts:
        for item in host.evidence:
            for peer in item.peers if len(item.peers) <= _MOST_SERVERS_IN_FINDING else ():
                about[peer].append((host.ip, item))
    findings = (
        RankedServer(
            ip=peer,
            score=combined_score(item for _, item in pairs),
            clients=tuple(sorted({client for client, _ in pairs})),
            signals=tuple(dict.fromkeys(s for _, item in pairs for s in (item.signal, *item.also))),
            services=tuple(sorted({name for _, item in pairs for name in _services(item)})),
            names=tuple(dict.fromkeys(n for _, item in pairs for n in item.names.get(peer, ()))),
        )
        for peer, pairs in about.items()
    )
    return tuple(sorted(findings, key=lambda server: -server.score))


def _services(item: Finding) -> list[str]:
    proto = item.proto or "any"
    return [f"{proto}/{port}" for port in item.ports[:3]] or [proto]


def _shown(evidence: Sequence[Finding]) -> dict[str, Any]:
    seen: dict[str, int] = defaultdict(int)
    shown = []
    for item in strongest_first(evidence):
        seen[item.signal] += 1
        if seen[item.signal] <= MAX_WEAK_FINDING_COUNT or item.score >= MEDIUM:
            shown.append(item)
    return {"evidence": tuple(shown), "left_out": len(evidence) - len(shown)}


@dataclass
class _Group:
    members: list[Finding]  # the widest first
    selector: Selector  # of the flows of them all


def merge_by_target(evidence: Sequence[Finding]) -> list[Finding]:
    """One host's findings, with those on one target merged.

    Findings of a supporting signal are left out if the host has no other of any severity.
    """
    signals = get_signal_classes()
    groups = _grouped(item for item in evidence if signals[item.signal].one_target)
    rest = [item for item in evidence if not signals[item.signal].one_target]
    merged = [*(_merged(group.members, group.selector) for group in groups), *rest]
    if any(item.score >= LOW for item in merged):
        return merged
    return [item for item in merged if not signals[item.signal].supporting]


def _grouped(items: Iterable[Finding]) -> list[_Group]:
    """A finding joins the first group that has its id, or all of its flows."""
    groups, by_key = list[_Group](), defaultdict[str, list[_Group]](list)
    for item in sorted(items, key=lambda item: (-item.flows, not item.proven_score, item.id)):
        near = (*by_key[item.id], *by_key[item.selector.servers[0]])
        same = (g for g in near if g.members[0].id == item.id or g.selector.covers(item.selector))
        if group := next(same, None):
            group.members.append(item)
            if group.selector.covers(item.selector):
                continue
            # Two signals may each have seen other servers of one rotation.
            group.selector = group.selector.merge_with(item.selector)
        else:
            groups.append(group := _Group([item], item.selector))
        for key in (item.id, *item.selector.servers):
            by_key[key].append(group)
    return groups


def _merged(group: list[Finding], selector: Selector) -> Finding:
    if len(group) == 1:
        return group[0]
    widest, ranked = group[0], strongest_first(group)
    sums = [item for item in ranked if get_signal_classes()[item.signal].subsumes]
    parts = [item for item in ranked if item not in sums]
    summed_up = {name for item in sums for name in get_signal_classes()[item.signal].subsumes}
    score = max(
        combined_score(parts), combined_score(i for i in group if i.signal not in summed_up)
    )
    # A particular habit says more than a sum does, if it is the habit of most of the flows.
    fitting = (item for item in parts if item.score >= LOW and 2 * item.flows >= widest.flows)
    # That a target is new says less still: it tells nothing of what the host does there.
    candidates = [*fitting, *(item for item in sums if item.score >= LOW), ranked[0]]
    lead = min(candidates, key=lambda item: get_signal_classes()[item.signal].circumstantial)
    teller = next((item for item in sums if item.deed and item.score >= lead.score), lead)
    others = {item.signal: item for item in reversed(ranked) if item.signal != teller.signal}
    in_order = sorted(others.values(), key=lambda item: (item.first_seen, item.signal))
    told = [item for item in in_order if item.deed and item.score >= LOW]
    deeds = [_addition(item, teller) for item in told]
    named = {port for item in (teller, *told) for port in item.ports}
    if untold := [port for port in selector.ports if port not in named]:
        deeds.append(
            f"It also used port{'s' * (len(untold) > 1)} {format_list(untold, 'ports')} there."
        )
    as_wide = set(lead.selector.servers) == set(widest.selector.servers)
    base = lead if as_wide and set(lead.ports) == set(widest.ports) else widest
    return replace(
        base,
        selector=base.selector if selector == widest.selector else selector,
        id=widest.id,
        signal=lead.signal,
        first_seen=min(item.first_seen for item in group),
        last_seen=max(item.last_seen for item in group),
        score=score,
        # Padding may change which signal leads, but cannot take the sum away.
        proven_score=max(item.proven_score for item in group if item.id == widest.id),
        summary=" ".join([teller.summary, *deeds]),
        techniques=tuple(
            dict.fromkeys(
                t
                for item in (lead, *ranked)
                if item is lead or item.score >= LOW
                for t in item.techniques
            )
        ),
        strange=tuple(dict.fromkeys(why for item in ranked for why in item.strange)),
        harmless=teller.harmless,
        also=tuple(sorted({item.signal for item in group} - {lead.signal})),
        strong=tuple(sorted({item.signal for item in group if item.score >= LOW} - {lead.signal})),
        forged=any(item.forged for item in group),
        plot=lead.plot,
        measures={k: v for item in (*reversed(ranked), lead) for k, v in item.measures.items()},
    )


def _addition(item: Finding, told: Finding) -> str:
    """A deed says "that server", which is only right if the sentence before has named the same."""
    if set(item.domains or item.peers) == set(told.domains or told.peers):
        return f"It also {item.deed}."
    return f"It also{item.summary.removeprefix(item.selector.host)}"
