"""Decisions in words, and as an allow file and label rules."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from stoutflow.flows.selector import format_rule_time
from stoutflow.flows.zones import format_zones, strip_zone
from stoutflow.formatting import format_truncated_list
from stoutflow.report.text import plain
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import Finding
from stoutflow.triage.decisions import (
    Decision,
    Decisions,
    Scope,
    behaviours,
    is_indicator_hit,
    targets,
)

HEADING = "# Exported from stoutflow's decisions."


def clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def reach(item: Finding, scope: Scope) -> str:
    """What a harmless decision is about."""
    if scope == "finding":
        limit = "up to its latest contact" if is_indicator_hit(item) else "until it gets worse"
        return f"this finding, {limit}"
    who = item.selector.host if scope == "host" else "every host"
    return f"{format_truncated_list(targets(item), 3)} for {who}"


def told(decision: Decision) -> str:
    if decision.undoes:
        return f"Undid decision {decision.undoes}"
    if decision.verdict != "harmless":
        return decision.verdict.capitalize()
    expiry = f", until {clock(decision.until)}" if decision.until else ""
    return f"Harmless: {reach(decision.finding, decision.scope)}{expiry}"


def fate(decision: Decision, decisions: Decisions) -> str:
    """Why it no longer holds, if it does not."""
    if decision.undoes or decisions.standing.get(decision.finding.id) is decision:
        return ""
    if decision.number in decisions.undone:
        return "undone"
    return "expired" if decisions.latest[decision.finding.id] is decision else "replaced"


def allow_file(decisions: Decisions) -> str:
    return _rules(decisions, _allow_lines)


def label_rules(decisions: Decisions) -> str:
    return _rules(decisions, _label_lines)


def _rules(decisions: Decisions, lines_of: Callable[[Decision], Iterator[str]]) -> str:
    lines = [HEADING]
    # Malicious ones last, because a later label overrules an earlier.
    for made in sorted(decisions.standing.values(), key=lambda d: (d.verdict, d.number)):
        why = plain(" ".join(f"decision {made.number}: {made.note}".split())).removesuffix(":")
        lines += (f"{plain(line)}  # {why}" for line in lines_of(made))
    return "\n".join(lines) + "\n"


def _allow_lines(decision: Decision) -> Iterator[str]:
    item = decision.finding
    if decision.verdict != "harmless":
        return
    if is_indicator_hit(item):
        yield f"# Left out, since a rule would hide later hits too: {format_zones(item.summary)}"
        return
    selector = item.selector
    if decision.scope != "finding" and item.domains:
        selector = replace(selector, ports=(), proto=None)
    if decision.scope == "network":  # in every zone, unless the targets are in one
        selector = replace(selector, host=strip_zone(selector.host))
    conditions = selector.format_allow_conditions().split()[decision.scope == "network" :]
    covered = (
        s for s in get_signal_classes().values() if (s.behaviour or s.name) in behaviours(item)
    )
    conditions.append(f"signal={','.join(signal.name for signal in covered)}")
    if decision.until:
        conditions.append(f"until={format_rule_time(decision.until)}")
    yield " ".join(conditions)


def _label_lines(decision: Decision) -> Iterator[str]:
    item = decision.finding
    if decision.verdict == "undecided":
        return
    if not item.label_line:
        yield f"# Left out, since it names no flows: {format_zones(item.summary)}"
        return
    label = "benign" if decision.verdict == "harmless" else "malicious"
    yield f"{label} {item.selector.format_label_conditions(item.first_seen, item.last_seen)}"
