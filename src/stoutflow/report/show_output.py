"""Conversations for a terminal, as JSON and as a page."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from stoutflow.analysis.traffic import Conversation, ShowReport, Traffic
from stoutflow.flows.period import Period
from stoutflow.flows.zones import format_zones, split_zone
from stoutflow.formatting import format_count
from stoutflow.report import show_summary, summary
from stoutflow.report import show_summary as show
from stoutflow.report.html import SHOWN
from stoutflow.report.json import input_fields, json_time, period_fields, write_document
from stoutflow.report.page import file_page, write_page
from stoutflow.report.terminal import HOST_INDENT, Lines, print_input

_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_SERVICES_SHOWN = 5
_MARGIN = " " * HOST_INDENT
_FLOW_ROW = "{:<23} {:>9} {:>6} {:>7} {:>11} {:>11}  {:<10} {}"


def print_show(report: ShowReport, console: Console, flows: bool = False) -> None:
    out = Lines(console)
    out.prose(show.verdict(report), style="bold")
    for side, traffic in report.sides.items():
        out.heading(show.SIDE_TITLES[side])
        _print_totals(out, traffic)
        for rank, talk in enumerate(traffic.conversations, start=1):
            _print_conversation(out, rank, talk, report.period)
            if flows:
                _print_flows(out, talk, report.period)
        if rest := show.left_out(traffic):
            out.row()
            _print_more(out, rest)
    if report.input.warnings:
        out.heading("Notes")
        for note in report.input.warnings:
            out.prose(note, label="- ", indent=2)
    print_input(out, report.input, report.flows, ("period", summary.coverage(report)))


def sparkline(counts: Sequence[int], width: int, blocks: str = _BLOCKS) -> str:
    """At most `width` characters, in which only a stretch without flows is blank."""
    step = next(
        (n for n in range(1, len(counts)) if not len(counts) % n and len(counts) <= n * width), 1
    )
    sums = [sum(counts[at : at + step]) for at in range(0, len(counts), step)]
    peak = max(sums) or 1
    return "".join(blocks[math.ceil((len(blocks) - 1) * count / peak)] for count in sums)


def _print_timeline(out: Lines, counts: Sequence[int]) -> None:
    blocks = _BLOCKS if out.console.encoding.startswith("utf") else _ASCII_BLOCKS
    line = sparkline(counts, out.console.width - HOST_INDENT - 2, blocks)
    out.row((_MARGIN + "|", "dim"), (line, "cyan"), ("|", "dim"))


def _print_totals(out: Lines, traffic: Traffic) -> None:
    out.prose(show.totals(traffic), indent=HOST_INDENT)
    _print_timeline(out, traffic.timeline)
    services = traffic.services[:_SERVICES_SHOWN]
    if traffic.service_count > 1:
        for item in services:
            text = f"{format_count(item.conversations, 'conversation')}, {show.amount(item)}"
            out.prose(text, label=f"{show.service(item):<10} ", indent=HOST_INDENT)
    if rest := traffic.service_count - len(services):
        out.prose(f"and {format_count(rest, 'more service')}", indent=HOST_INDENT, style="dim")


def _print_conversation(out: Lines, rank: int, talk: Conversation, period: Period) -> None:
    out.row()
    ends = format_zones(f"{talk.client} -> {talk.server} {show.service(talk)}")
    out.row((f"{rank:>3}. ", "dim"), (ends, "bold"))
    out.prose(show.called(talk), indent=HOST_INDENT, style="green")
    out.prose(f"{show.amount(talk)}; {show.habit(talk)}", indent=HOST_INDENT)
    seen = f"{period.clock(talk.first_seen)} to {period.clock(talk.last_seen)}"
    out.prose(seen, indent=HOST_INDENT, style="dim")
    _print_timeline(out, talk.timeline)


def _print_flows(out: Lines, talk: Conversation, period: Period) -> None:
    source = "type" if talk.proto == "icmp" else "port"
    titles = ("start", "seconds", source, "packets", "bytes up", "bytes down", "outcome", "log id")
    out.row((_MARGIN + _FLOW_ROW.format(*titles), "dim"))
    for flow in talk.first_flows:
        cells = (
            period.clock(flow.start),
            show.known(flow.duration, ".3f"),
            *map(show.known, (flow.src_port, flow.packets, flow.sent, flow.received)),
            flow.outcome,
            show.known(flow.origin_id),
        )
        out.row((_MARGIN + _FLOW_ROW.format(*cells), ""))
    if rest := talk.flows - len(talk.first_flows):
        _print_more(out, format_count(rest, "later flow"))


def _print_more(out: Lines, what: str) -> None:
    out.prose(f"and {what}; raise --top to list them", indent=HOST_INDENT, style="dim")


_TIMES = ("start", "first_seen", "last_seen")
_ENDS = ("client", "server")


def write_show_json(report: ShowReport, path: Path) -> None:
    def convert_fields(items: list[tuple[str, Any]]) -> dict[str, object]:
        fields = {k: json_time(v, report.period) if k in _TIMES else v for k, v in items}
        if "client" in fields:
            (client, zone), (server, server_zone) = (split_zone(dict(items)[end]) for end in _ENDS)
            fields |= {"client": client, "server": server}
            fields |= {"zone": zone or server_zone} if zone or server_zone else {}
        return fields

    document = {
        "verdict": show_summary.verdict(report),
        "selection": report.selection,
        "sides": {
            name: asdict(side, dict_factory=convert_fields) for name, side in report.sides.items()
        },
        **input_fields(report.input),
        "flows": report.flows,
        "period": period_fields(report.period),
    }
    write_document(document, path)


def write_show_html(report: ShowReport, path: Path) -> None:
    write_page(show_page(report), path)


def show_page(report: ShowReport) -> str:
    return file_page(
        "show.html",
        report=report,
        period=report.period,
        shown=SHOWN,
    )
