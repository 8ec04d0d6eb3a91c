"""Findings across scans: their timelines in another period, status, trend and matching keys."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoutflow.flows.period import TIMELINE_BINS, Period
from stoutflow.flows.selector import MAX_LISTED_ITEMS
from stoutflow.signals.core.finding import Finding, Trend

MAX_KEY_COUNT = 32
_NEW_SECONDS = 86400  # before the period's end, in which a finding that began is new
_ANYWHERE = "0.0.0.0/0"  # a scan of the Internet meets other networks every hour
_PORT = re.compile(r"[a-z]+(/\d+)?")


def rebin_finding(finding: Finding, source: Period, target: Period) -> Finding:
    """Convert its timelines from the bins of `source` to those of `target`."""
    middles = (
        source.start
        + (np.arange(TIMELINE_BINS) + 0.5) * (source.end - source.start) / TIMELINE_BINS
    )
    positions = (middles - target.start) * TIMELINE_BINS / max(target.end - target.start, 1e-6)
    bins = positions.clip(0, TIMELINE_BINS - 1).astype(int)

    def rebin(counts: Sequence[int]) -> tuple[int, ...]:
        return (
            tuple(np.bincount(bins, counts, TIMELINE_BINS).astype(int).tolist()) if counts else ()
        )

    return replace(finding, timeline=rebin(finding.timeline), plot=rebin(finding.plot))


def add_status(finding: Finding, first_seen: float, period: Period) -> Finding:
    """`first_seen` is when an earlier scan found it to have begun."""
    if first_seen < finding.first_seen:
        summary = f"{finding.summary} The whole finding began at {period.clock(first_seen)}."
        finding = replace(finding, first_seen=first_seen, summary=summary)
    if finding.first_seen >= period.end - _NEW_SECONDS:
        return replace(finding, status="new", trend="starting")
    return replace(finding, status="known", trend=_compute_trend(finding, period))


def _compute_trend(finding: Finding, period: Period) -> Trend:
    if finding.last_seen < (last_day := period.end - _NEW_SECONDS):
        return "ended"
    bin_seconds = max(period.end - period.start, 1) / TIMELINE_BINS
    start, split = (
        max(int((t - period.start) / bin_seconds), 0) for t in (finding.first_seen, last_day)
    )
    earlier, recent = finding.timeline[start:split], finding.timeline[split:]
    change = np.mean(recent) / np.mean(earlier) if any(earlier) and recent else 1
    return "rising" if change > 2 else "falling" if change < 0.5 else "steady"


def list_match_keys(finding: Finding) -> list[str]:
    """List what a later finding must share. For a sweep, that is its port and one network."""
    subject = finding.subject
    if subject.kind == "site" or (subject.kind == "host" and finding.domains):
        return [subject.value]
    if subject.kind != "service":
        return list(finding.peers[:MAX_KEY_COUNT]) or [subject.value]
    subnets = finding.selector.blocks()
    scattered = [_ANYWHERE] if len(subnets) > MAX_LISTED_ITEMS else []
    return [subject.value.split()[1], *scattered, *subnets[:MAX_LISTED_ITEMS]]


def do_keys_match(keys: list[str], earlier_keys: list[str]) -> bool:
    ports, earlier_ports = (set(filter(_PORT.fullmatch, side)) for side in (keys, earlier_keys))
    targets = set(earlier_keys) - earlier_ports
    return (not targets or not targets.isdisjoint(keys)) and ports <= earlier_ports


def has_sweep_moved(finding: Finding, earlier_keys: list[str], earlier_last_seen: float) -> bool:
    """Return whether a sweep has added a network since a scan of at least half a day earlier."""
    return (
        finding.subject.kind == "service"
        and finding.last_seen - earlier_last_seen > _NEW_SECONDS / 2
        and _ANYWHERE not in earlier_keys
        and not set(list_match_keys(finding)) <= set(earlier_keys)
    )
