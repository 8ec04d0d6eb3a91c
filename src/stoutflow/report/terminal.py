"""A scan's result for a terminal or a pipe."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from stoutflow import formatting
from stoutflow.flows.ledger import CoverageGap, Ledger
from stoutflow.flows.period import Period
from stoutflow.flows.zones import format_zones
from stoutflow.formatting import format_count, format_truncated_list
from stoutflow.report import account, summary
from stoutflow.report.text import plain
from stoutflow.signals.core.finding import Finding, get_severity
from stoutflow.triage.result import RankedHost, ScanReport

SEVERITY_STYLES = {"high": "bold red", "medium": "bold yellow", "low": "cyan", "none": "dim"}
# Ten hosts should fit on a screen or two. The JSON report has everything.
EVIDENCE_SHOWN = 3
NAMES_SHOWN = 3
WIDEST = 110  # longer lines of prose are hard to follow
HOST_INDENT = 5


def print_report(report: ScanReport, console: Console, top: int = 10) -> None:
    """Print the verdict, the `top` suspects with their reasons, and what they rest on."""
    out = Lines(console)
    if report.synthetic:
        out.prose(summary.SYNTHETIC, style="bold magenta")
    out.prose(summary.verdict(report), style="bold")
    new = summary.new_findings(report)
    if 0 < len(new) < len(summary.serious_findings(report)):  # else the list below is the same
        out.heading("New")
        for piece in new[:top]:
            out.prose(piece.summary, label=f"{get_severity(piece.score):<7}", indent=2)
        out.more(len(new) - top, "that are new")
        out.heading("All hosts")
    _print_hosts(out, summary.suspects(report.hosts), top, report.period)
    if report.incidents:
        out.heading("Linked hosts")
        for linked in report.incidents[:top]:
            out.prose(summary.incident(linked), label="- ", indent=2)
        out.more(len(report.incidents) - top, "of these")
    _print_servers(out, report, top)
    if attackers := summary.suspects(report.outside):
        out.heading("Outside addresses attacking local ones")
        fewer = max(top // 3, 1)  # they must not bury the hosts above
        _print_hosts(out, attackers, fewer, report.period)
    if limits := summary.limits(report):
        out.heading("Notes")
        for note in limits:
            out.prose(note, label="- ", indent=2)
    _print_hidden(out, report, top)
    facts = ("period", summary.coverage(report)), ("local", summary.local_networks(report))
    print_input(out, report.input, report.flows, *facts, unseen=report.blind_spots)


class Terminal(Console):
    """A console for which a reader that has seen enough, such as `head`, is no failure."""

    def on_broken_pipe(self) -> None:
        with suppress(SystemExit):
            super().on_broken_pipe()  # silences the rest


class Lines:
    """Prints `Text` only, so that Rich reads no markup, and wraps without splitting an address."""

    def __init__(self, console: Console) -> None:
        self.console = console

    def row(self, *parts: tuple[str, str]) -> None:
        """One unbroken line of (text, style) parts, safe to copy."""
        encoding = self.console.encoding
        line = Text()
        for text, style in parts:
            line.append(plain(text).encode(encoding, "backslashreplace").decode(encoding), style)
        self.console.print(line, soft_wrap=True)

    def prose(self, text: str, *, label: str = "", indent: int = 0, style: str = "") -> None:
        margin = " " * indent + label
        width = max(min(self.console.width, WIDEST) - len(margin), 20)
        for line in textwrap.wrap(
            plain(format_zones(text)), width, break_long_words=False, break_on_hyphens=False
        ):
            self.row((margin, "dim"), (line, style))
            margin = " " * len(margin)

    def heading(self, title: str) -> None:
        self.row()
        self.row((title, "bold underline"))

    def ranked(self, rank: int, ip: str, score: float, remark: str) -> None:
        severity = get_severity(score)
        head = (
            (f"{rank:>3}. ", "dim"),
            (f"{format_zones(ip):<15}  ", "bold"),
            (f"{severity.upper():<6} {formatting.format_score(score)}", SEVERITY_STYLES[severity]),
        )
        if sum(len(text) for text, _ in head) + len(remark) + 2 <= self.console.width:
            self.row(*head, (f"  {remark}", "dim"))
        else:
            self.row(*head)
            self.prose(remark, indent=HOST_INDENT, style="dim")

    def more(self, count: int, what: str) -> None:
        if count > 0:
            self.prose(
                f"and {count:,} more {what}; --json has all", indent=HOST_INDENT, style="dim"
            )


def _print_hosts(out: Lines, hosts: Sequence[RankedHost], top: int, period: Period) -> None:
    for rank, host in enumerate(hosts[:top], start=1):
        remarks = [*summary.identity(host), format_count(host.flows, "flow"), *host.roles]
        if host.too_little_data:
            remarks.append("little data")
        out.row()
        out.ranked(rank, host.ip, host.score, ", ".join(remarks))
        shown = summary.main_evidence(host)[:EVIDENCE_SHOWN]
        for piece in shown:
            _print_finding(out, piece, period, strongest=piece is shown[0])
        out.more(len(host.evidence) - len(shown), "on this host")
    if len(hosts) > top:
        out.row()
        rest = hosts[top:]
        out.more(len(rest), f"with findings ({sum(h.severity == 'high' for h in rest):,} high)")


def _print_finding(out: Lines, piece: Finding, period: Period, strongest: bool) -> None:
    for label, text in (
        (piece.signal, f"{piece.summary} {summary.same_pattern(piece)}"),
        ("status", summary.standing(piece, period)),
        ("why", " ".join(piece.strange)),
        ("could be", piece.harmless),
        ("names", "; ".join(summary.called(piece, NAMES_SHOWN))),
        ("claimed", summary.format_claimed_names(piece)),
        ("sensor", summary.format_sensor_alerts(piece, NAMES_SHOWN)),
        ("ATT&CK", ", ".join(piece.techniques)),
    ):
        out.prose(text, label=f"{label:<8} ", indent=HOST_INDENT)
    to_copy = {"filter": piece.filter}
    if strongest:  # these lines are long
        to_copy["show"] = piece.selector.show_command()
        to_copy |= {"allow": piece.allow_line, "label": piece.label_line}
    for label, line in to_copy.items():
        if line:
            out.row((" " * HOST_INDENT + f"{label:<8} ", "dim"), (line, "green"))


def _print_servers(out: Lines, report: ScanReport, top: int) -> None:
    servers = summary.suspect_servers(report)
    if not servers:
        return
    out.heading("Servers, most suspect first")
    for rank, server in enumerate(servers[:top], start=1):
        lists = (server.names, server.services, server.signals)
        remarks = [format_truncated_list(items, NAMES_SHOWN) for items in lists]
        out.ranked(rank, server.ip, server.score, "  ".join(filter(None, remarks)))
        if len(report.hosts) > 1:
            out.prose(
                format_truncated_list(server.clients, NAMES_SHOWN),
                label="from ",
                indent=HOST_INDENT,
            )
    out.more(len(servers) - top, "ranked")


def _print_hidden(out: Lines, report: ScanReport, top: int) -> None:
    if not report.hidden:
        return
    out.heading("Hidden by the allow file")
    # Every rule that hid something is shown; an address list may hold thousands that did not.
    idle = [rule for rule in report.hidden if not rule.count]
    for rule in [*(rule for rule in report.hidden if rule.count), *idle[:top]]:
        reason = f" ({rule.reason})" if rule.reason else ""
        out.prose(rule.rule + reason, label=f"{rule.count:>4,} ")
    out.more(len(idle) - top, "that hid nothing")


def print_input(
    out: Lines,
    ledger: Ledger,
    flows: int | None,
    *more: tuple[str, str],
    unseen: Sequence[CoverageGap] = (),
) -> None:
    sources = [f"{source.name} ({source.format})" for source in ledger.sources]
    joined = "" if flows is None else f"; {format_count(flows, 'flow')}"
    out.heading("What was read")
    for label, text in (
        *(("not seen", spot.why) for spot in unseen),
        ("input", format_truncated_list(sources, NAMES_SHOWN)),
        ("ignored", format_truncated_list(ledger.ignored_files, NAMES_SHOWN)),
        ("records", account.records(ledger) + joined),
        *(("skipped", account.skipped(*entry)) for entry in ledger.reasons.items()),
        *more,
    ):
        out.prose(text, label=f"{label:<9}", indent=2)
