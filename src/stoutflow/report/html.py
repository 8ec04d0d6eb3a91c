"""A scan's result as one page that needs nothing else."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from stoutflow.features.som import SomCell
from stoutflow.report import neighbourhood, summary
from stoutflow.report.page import file_page, write_page
from stoutflow.signals.core.finding import SEVERITY_FLOORS, Finding, get_severity
from stoutflow.triage.result import RankedHost, ScanReport

# These keep the page small enough to mail, whatever the network's size. It counts what they cut.
SHOWN = {
    "ranked": 200,
    "detailed": 30,
    "leading_low": 5,  # unfolded when no host is worse
    "leading_outside": 3,
    "outside": 10,
    "evidence": 5,
    "servers": 25,
    "files": 20,
    "idle_rules": 50,
}
SHADES = 4  # of the map's cells, as in style.css


@dataclass(frozen=True)
class MapCell:
    """A cell of the self-organising map as it is drawn."""

    cell: SomCell
    shade: int
    hosts: list[str]  # best suspect first
    severity: str  # of the first


def write_html(report: ScanReport, path: Path) -> None:
    write_page(scan_page(report), path)


def scan_page(report: ScanReport) -> str:
    suspects = summary.suspects(report.hosts)
    severities = {host.ip: host.severity for host in suspects}
    pictures = {
        host.ip: neighbourhood.picture(host, report.details[host.ip], severities)
        for host in detailed_hosts(report)
        if host.ip in report.details
    }
    return file_page(
        "scan.html",
        report=report,
        period=report.period,
        shown=SHOWN,
        floors=SEVERITY_FLOORS.items(),
        tally=Counter(host.severity for host in report.hosts),
        suspects=suspects,
        leading=sum(host.severity != "low" for host in suspects) or SHOWN["leading_low"],
        shown_evidence=shown_evidence,
        pictures=pictures,
        box_size=(neighbourhood.BOX_WIDTH, neighbourhood.BOX_HEIGHT),
        attackers=summary.suspects(report.outside),
        cells=_map_cells(report),
    )


def detailed_hosts(report: ScanReport) -> list[RankedHost]:
    """The local hosts and outside attackers that get a card."""
    return [
        *summary.suspects(report.hosts)[: SHOWN["detailed"]],
        *summary.suspects(report.outside)[: SHOWN["outside"]],
    ]


def shown_evidence(host: RankedHost) -> list[Finding]:
    """The findings on a host's card."""
    return summary.main_evidence(host)[: SHOWN["evidence"]]


def _map_cells(report: ScanReport) -> list[MapCell]:
    cells = report.som.cells if report.som else ()
    scores = {host.ip: host.score for host in report.hosts}
    # Cluster sizes span orders of magnitude, so shade by their logarithm.
    scale = math.log1p(max((cell.size for cell in cells), default=0)) or 1
    drawn = []
    for cell in cells:
        hosts = sorted(cell.local_hosts, key=lambda ip: -scores.get(ip, 0))
        severity = get_severity(scores.get(hosts[0], 0)) if hosts else "none"
        drawn.append(
            MapCell(cell, math.ceil(SHADES * math.log1p(cell.size) / scale), hosts, severity)
        )
    return drawn
