"""The sentences that every form of a scan's report shares."""

from collections import Counter
from collections.abc import Iterable

from stoutflow.analysis.traffic import ShowReport
from stoutflow.flows.period import Period
from stoutflow.flows.zones import split_zone
from stoutflow.formatting import format_count, format_duration, format_score, format_truncated_list
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import LOW, MEDIUM, Finding, Severity, get_severity
from stoutflow.triage.decisions import is_indicator_hit
from stoutflow.triage.result import Incident, RankedHost, RankedServer, ScanReport

SYNTHETIC = "Synthetic data: this network and its infections are made up."
# Gaps shorter than this share of the period are not worth a mention.
GAP_WORTH_SAYING = 0.05
_SERIOUS: tuple[Severity, ...] = ("high", "medium")


def suspects(hosts: Iterable[RankedHost]) -> list[RankedHost]:
    """The hosts that reach any severity, in their order."""
    return [host for host in hosts if host.severity != "none"]


def main_evidence(host: RankedHost) -> list[Finding]:
    """The evidence that has a severity by itself, or all of it if only its sum has one."""
    pieces = [piece for piece in host.evidence if piece.status != "harmless"]
    return [piece for piece in pieces if get_severity(piece.score) != "none"] or pieces


def identity(host: RankedHost) -> list[str]:
    """What else a host is called."""
    zone = f"zone {host.zone}" if host.zone and not split_zone(host.ip)[1] else None
    return [*filter(None, [host.name, zone]), *(f"also {ip}" for ip in host.other_addresses)]


def called(piece: Finding, most: int) -> list[str]:
    """Names and owners of the busiest peers: "192.0.2.1 is a.example (AS64500 Example)"."""
    lines = []
    for peer in [peer for peer in piece.peers[:100] if peer in piece.names or peer in piece.owners]:
        names, owner = format_truncated_list(piece.names.get(peer, ()), 3), piece.owners.get(peer)
        lines.append(
            f"{peer} is {names} ({owner})" if names and owner else f"{peer} is {names or owner}"
        )
    return lines[:most]


def format_claimed_names(finding: Finding) -> str:
    names = format_truncated_list(finding.claimed_names, 3)
    return names and f"{names} (unverified: from a request or a certificate)"


def format_sensor_alerts(finding: Finding, max_count: int) -> str:
    texts = [
        alert.signature + f" ({alert.count:,} times)" * (alert.count > 1)
        for alert in finding.sensor_alerts
    ]
    omitted = [f"and {len(texts) - max_count} more"] * (len(texts) > max_count)
    return "; ".join([*texts[:max_count], *omitted])


def suspect_servers(report: ScanReport) -> list[RankedServer]:
    return [server for server in report.servers if server.score >= LOW]


def serious_findings(report: ScanReport) -> list[Finding]:
    """Those of local hosts that are medium or high, worst first."""
    found = (item for host in report.hosts for item in host.evidence if item.status != "harmless")
    return sorted((item for item in found if item.score >= MEDIUM), key=lambda item: -item.score)


def new_findings(report: ScanReport) -> list[Finding]:
    """With a state, those of them that began in its latest window."""
    return [item for item in serious_findings(report) if item.status == "new"]


def standing(piece: Finding, period: Period) -> str:
    if not piece.status:
        return ""
    seen = f"first seen {period.clock(piece.first_seen)}, last {period.clock(piece.last_seen)}"
    return f"{piece.status}, {piece.trend}; {seen}; id {piece.id}"


def evasion(piece: Finding) -> tuple[str, str]:
    """What an attacker could not do to hide the finding, and what it could."""
    if is_indicator_hit(piece):
        return "Any contact counts, whatever its size or timing.", "Moving to another server."
    if piece.proven_score < LOW:
        return (
            "Nothing, since the score rests on sizes, outcomes or counts.",
            "Padding or reshaping its flows, or slowing down.",
        )
    return (
        "No added bytes, packets or duration can push the score below"
        f" {format_score(piece.proven_score)}.",
        "Calling less often, or moving to a well-known site.",
    )


def same_pattern(piece: Finding) -> str:
    hosts, count = piece.same_pattern, piece.same_pattern_count
    return (
        f"Same pattern on host{'s' * (count > 1)} {format_truncated_list(hosts, 5, count)}."
        if hosts
        else ""
    )


def incident(linked: Incident) -> str:
    return (
        f"{format_truncated_list(linked.hosts, 10)} share"
        f" {format_truncated_list(linked.shared, 2)}."
    )


def signal_title(signal: str) -> str:
    return get_signal_classes()[signal].title


def plot_title(signal: str) -> str:
    return get_signal_classes()[signal].plot.title


def verdict(report: ScanReport) -> str:
    """The result in a sentence, and more if there were attacks, or if a clean result has gaps."""
    serious = [host for host in report.outside if host.severity in _SERIOUS]
    victims = [
        host.ip for host in serious if get_signal_classes()[host.evidence[0].signal].is_about_victim
    ]
    sentences = [_local_verdict(report)]
    if any(item.status for item in serious_findings(report)):
        new = len(new_findings(report))
        sentences.append(
            f"{format_count(new, 'finding is', 'findings are')} new." if new else "None is new."
        )
    if attackers := len(serious) - len(victims):
        sentences.append(
            f"Attacks from {format_count(attackers, 'outside address', 'outside addresses')}."
        )
    if victims:
        sentences.append(f"A flood from forged addresses hit {format_truncated_list(victims, 3)}.")
    if report.blind_spots and sentences[0].startswith("Nothing"):
        kinds = dict.fromkeys(spot.kind for spot in report.blind_spots)
        sentences.append(f"Not everything could be looked at: {', '.join(kinds)}.")
    return " ".join(sentences)


def _local_verdict(report: ScanReport) -> str:
    hosts = format_count(len(report.hosts), "local host")
    found = Counter(host.severity for host in suspects(report.hosts))
    if not report.hosts:
        advice = " Name your networks with --local." if report.local_inferred else ""
        return f"Nothing to rank: no local host started a flow.{advice}"
    if serious := sum(found[severity] for severity in _SERIOUS):
        # Low findings are leads of which every network has many: counting them in would alarm.
        levels = ", ".join(f"{found[level]:,} {level}" for level in _SERIOUS if found[level])
        low = f"; {found['low']:,} more rated low" if found["low"] else ""
        return f"Findings on {serious:,} of {hosts}: {levels}{low}."
    if all(host.too_little_data for host in report.hosts):
        return f"Too little data to judge {hosts}: this is not a clean result."
    beyond = " beyond what the allow file hid" if any(rule.count for rule in report.hidden) else ""
    if any(piece.status == "harmless" for host in report.hosts for piece in host.evidence):
        beyond = beyond or " beyond what was judged harmless"
    if found:
        return f"Nothing of high or medium severity in {hosts}{beyond}; {found['low']:,} low."
    return f"Nothing suspicious found in {hosts}{beyond}."


def limits(report: ScanReport) -> list[str]:
    """What a reader must know before relying on the verdict, beside the blind spots."""
    told = {spot.why for spot in report.blind_spots}
    notes = [note for note in report.notes if note not in told]
    if weak := sum(host.left_out for host in (*report.hosts, *report.outside)):
        notes.append(
            f"Left out {format_count(weak, 'finding')} below medium, on hosts that have many."
        )
    thin = sum(host.too_little_data for host in report.hosts)
    if 0 < thin < len(report.hosts):
        notes.append(f"Too little data to judge {thin:,} of the local hosts.")
    return notes


def coverage(report: ScanReport | ShowReport) -> str:
    period = report.period
    length = period.end - period.start
    text = f"{period.clock(period.start)} to {period.clock(period.end)} ({format_duration(length)}"
    if period.observed < length * (1 - GAP_WORTH_SAYING):
        text += f", of which {format_duration(period.observed)} observed"
    return text + ("; times count from the start of the capture)" if period.relative else ")")


def local_networks(report: ScanReport) -> str:
    advice = "" if report.synthetic else "; set them with --local"  # which `demo` lacks
    origin = f"inferred{advice}" if report.local_inferred else "as given"
    return f"{format_truncated_list(report.local_networks, 12) or 'none'} ({origin})"
