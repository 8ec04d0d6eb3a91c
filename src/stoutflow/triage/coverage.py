"""Coverage gaps: what a scan could not examine, and why."""

from collections.abc import Iterator, Sequence

from stoutflow.analysis.findings import AnalysisResult
from stoutflow.features.channel.prevalence import MIN_FLOW_COUNT, MIN_HOST_COUNT
from stoutflow.flows.ledger import CoverageGap
from stoutflow.formatting import format_count, format_duration, format_truncated_list
from stoutflow.signals.core.signal import Signal

_SHORT_LOG_SECONDS = 3600
_MIN_BEACON_LOG_SECONDS = 20  # five contacts, and flows within 4 s are one
_ADVICE = "Capture or export both directions"
_INVISIBLE_BY_DIRECTION = {
    "requests": "downloads, refusals and unanswered datagrams",
    "replies": "uploads, scans and floods",
}

NO_NAMES = CoverageGap(
    "no names",
    "No DNS, TLS or HTTP names were read, so servers were judged by their addresses alone, and"
    " DNS tunnels and generated names were not looked for.",
)


def list_gaps(result: AnalysisResult, signals: Sequence[Signal]) -> Iterator[CoverageGap]:
    yield from _list_size_gaps(result.active_host_count, result.period.observed)
    yield from _list_direction_gaps(result)
    if result.sampling_rate:
        names = ", ".join(signal.name for signal in signals if "every packet" in signal.needs)
        yield CoverageGap(
            "samples",
            f"The input is sampled, down to 1 packet in {result.sampling_rate:,}. Its counts are"
            f" scaled up, but most short flows and replies are missing, so these signals are off:"
            f" {names}.",
        )
    if not result.flow_count:
        yield CoverageGap(
            "no flow log",
            "The input has name events but no flow log, so uploads, scans and connections that"
            " used no name were not looked at.",
        )
    if result.period.strays:
        yield CoverageGap(
            "stray times",
            f"{format_count(result.period.strays, 'record')} had a stray time, far from all the"
            " others. Such records are judged as if at the period's nearer end, so their timing"
            " says nothing.",
        )
    if result.transit_flow_count:
        yield CoverageGap(
            "no local end",
            f"{format_count(result.transit_flow_count, 'flow')} had no local end. Such flows are"
            " only matched against indicators; if the hosts are yours, name their networks with"
            " --local.",
        )


def _list_direction_gaps(result: AnalysisResult) -> Iterator[CoverageGap]:
    if result.has_no_replies and not result.one_sided:
        yield CoverageGap(
            "one direction",
            f"No flow has a reply, so ordinary traffic looks like scanning. {_ADVICE}; nfdump's"
            " short CSV drops the replies if you give it -B.",
        )
    for direction, invisible in _INVISIBLE_BY_DIRECTION.items():
        if networks := result.one_sided.list_networks(direction):
            yield CoverageGap(
                "one direction",
                f"{'No flow has a reply. ' * result.has_no_replies}Only one direction, the"
                f" {direction}, was seen of most connections of"
                f" {format_truncated_list(networks, 4)}, as with a one-sided tap or an asymmetric"
                f" route. Silence there is not taken for failure, and {invisible} cannot be seen."
                f" {_ADVICE}.",
            )


def _list_size_gaps(active_host_count: int, seconds: float) -> Iterator[CoverageGap]:
    if not active_host_count:
        why = f"Too little data to judge: no local host made {MIN_FLOW_COUNT} connections."
        yield CoverageGap("too little data", why)
        return
    if active_host_count < MIN_HOST_COUNT:
        yield CoverageGap(
            "few hosts",
            f"With {format_count(active_host_count, 'active local host')}, rarity and the graph are"
            f" off (they need {MIN_HOST_COUNT}), and servers are ranked as well.",
        )
    if seconds < _SHORT_LOG_SECONDS:
        why = f"The input covers only {format_duration(seconds)}: too little to see a beacon"
        if seconds >= _MIN_BEACON_LOG_SECONDS:
            why += (
                f" slower than one every {format_duration(seconds / 6)}, or to rate any beacon high"
            )
        yield CoverageGap("too short a time", f"{why}.")
