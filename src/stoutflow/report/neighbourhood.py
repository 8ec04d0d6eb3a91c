"""Laying out a host's neighbourhood in columns: clients, the host, servers, who shares them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from stoutflow.analysis.traffic import HostDetail, Neighbour
from stoutflow.flows.zones import format_zones
from stoutflow.formatting import format_count
from stoutflow.report.text import plain
from stoutflow.signals.core.finding import get_severity
from stoutflow.triage.result import RankedHost

BOX_WIDTH, BOX_HEIGHT = 190, 36
_COLUMN, _ROW, _TOP = 256, 42, 22
_LABEL_LENGTH, _REMARK_LENGTH = 25, 30  # characters that fit in a box


@dataclass(frozen=True)
class Box:
    x: int
    y: float
    label: str
    remark: str
    tone: str
    title: str  # both, uncut


@dataclass
class Picture:
    height: float
    headings: list[tuple[int, str]] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    links: list[tuple[str, str, float]] = field(default_factory=list)  # path, tone, thickness
    width: int = 3 * _COLUMN + BOX_WIDTH

    def add(self, column: int, row: float, label: str, remark: str, tone: str) -> Box:
        cut = (_cut(label, _LABEL_LENGTH), _cut(remark, _REMARK_LENGTH))
        box = Box(column * _COLUMN, _TOP + row * _ROW, *cut, tone, f"{label} {remark}")
        self.boxes.append(box)
        return box

    def link(self, left: Box, right: Box, tone: str, flows: int = 1) -> None:
        start, middle = left.x + BOX_WIDTH, (left.x + BOX_WIDTH + right.x) / 2
        y0, y1 = left.y + BOX_HEIGHT / 2, right.y + BOX_HEIGHT / 2
        path = f"M{start} {y0:g}C{middle:g} {y0:g} {middle:g} {y1:g} {right.x} {y1:g}"
        self.links.append((path, tone, round(1 + math.log10(max(flows, 1)), 1)))


def picture(host: RankedHost, detail: HostDetail, severities: Mapping[str, str]) -> Picture:
    """`severities` are those of the local hosts."""
    sharers = list(dict.fromkeys(ip for peer in detail.servers for ip in peer.sharers))
    rows = max(1, len(detail.clients), len(detail.servers), len(sharers))
    drawn = Picture(_TOP + rows * _ROW)
    first = 1 if detail.clients else 0
    centre = drawn.add(first, (rows - 1) / 2, host.ip, host.name or "this host", host.severity)
    for row, client in enumerate(detail.clients):
        place, tone = row + (rows - len(detail.clients)) / 2, severities.get(client.ip, "none")
        box = drawn.add(0, place, client.ip, _remark(client), tone)
        drawn.link(box, centre, "none", client.flows)
    shared = {}
    for row, ip in enumerate(sharers):
        tone = severities.get(ip, "none")
        remark = "no findings" if tone == "none" else f"{tone} severity"
        shared[ip] = drawn.add(first + 2, row, ip, remark, tone)
    for row, peer in enumerate(detail.servers):
        place, tone = row + (rows - len(detail.servers)) / 2, get_severity(peer.score)
        box = drawn.add(first + 1, place, peer.ip, _remark(peer), tone)
        drawn.link(centre, box, tone, peer.flows)
        for ip in peer.sharers:
            drawn.link(box, shared[ip], tone)
    for column, title, count, total in (
        (0, "Contacted by", len(detail.clients), detail.client_count),
        (first + 1, "Contacts", len(detail.servers), detail.server_count),
        (first + 2, "Local hosts that share them", len(sharers), 0),
    ):
        if count:
            part = f" ({count} of {total:,})" if total > count else ""
            drawn.headings.append((column * _COLUMN, title + part))
    return drawn


def _remark(peer: Neighbour) -> str:
    others = format_count(peer.sharer_count, "other host") if peer.sharer_count else None
    return " · ".join(filter(None, [peer.name, format_count(peer.flows, "flow"), others]))


def _cut(text: str, most: int) -> str:
    text = plain(format_zones(text))
    return text if len(text) <= most else text[: most - 1] + "…"
