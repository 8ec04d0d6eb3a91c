"""Floods from spoofed addresses. The sources are not hosts, so findings name the victim."""

from collections.abc import Iterator

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.flows.period import build_timeline
from stoutflow.flows.selector import MAX_LISTED_ITEMS, Selector
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.finding import Finding, Subject, compute_short_id
from stoutflow.signals.core.signal import Signal
from stoutflow.signals.core.thresholds import Limit


class Spoofed(Signal):
    name, title, signature_id = "spoofed", "Flood from forged addresses", 1900018
    finds = "Ten thousand or more sources in an hour, of which none completes a connection"
    category = "Detection of a Denial of Service Attack"
    techniques = ("T1498.001",)
    subject, is_about_victim = "host", True
    benign_explanation = "A load test, or a popular server that is down."
    measures = ("sources", "local_sources", "targets", "packets")

    flooded = Limit(0.7, "The score of a flood; it does not say which machine sent it")

    def find_in_aggregates(self, activity: Activity) -> Iterator[Finding]:
        floods = activity.forged.partition_by("flood") if activity.forged.height else []
        return (self._build_finding(channels, activity) for channels in floods)

    def _build_finding(self, channels: pl.DataFrame, activity: Activity) -> Finding:
        source, period = pl.col("src_ip"), activity.period
        totals = channels.select(
            pl.sum("flows", "packets"),
            pl.min("first"),
            pl.max("last"),
            target=pl.col("dst_ip").mode().min(),
            sources=source.n_unique(),
            local_sources=source.filter("from_inside").n_unique(),
            targets=pl.n_unique("dst_ip"),
        ).row(0, named=True)
        target, protos = totals["target"], channels["proto"].unique()
        ports = channels["dst_port"].drop_nulls().unique().sort()
        proto = protos[0] if len(protos) == 1 else None
        selector = Selector(
            target, (), proto, tuple(ports) if len(ports) <= MAX_LISTED_ITEMS else ()
        )
        others = format_count(totals["targets"] - 1, "other address", "other addresses")
        summary = (
            f"{target} {f'and {others} were' if totals['targets'] > 1 else 'was'} flooded from"
            f" {totals['sources']:,} addresses that look forged, as none completed a connection:"
            f" {format_count(totals['flows'], 'flow')} within"
            f" {format_duration(totals['last'] - totals['first'])},"
            f" since {period.clock(totals['first'])}."
        )
        if totals["local_sources"]:
            summary += f" {totals['local_sources']:,} are local, and are not ranked as hosts."
        bins = channels.group_by(bin=period.get_bin(pl.col("first"))).agg(pl.sum("flows"))
        counts = build_timeline(bins["bin"].to_list(), bins["flows"].to_list())
        return Finding(
            id=compute_short_id(self.name, target),
            signal=self.name,
            subject=Subject("host", target),
            selector=selector,
            score=min(self.flooded, 1),
            summary=summary,
            first_seen=totals["first"],
            last_seen=totals["last"],
            flows=totals["flows"],
            harmless=self.benign_explanation,
            techniques=self.techniques,
            timeline=counts,
            plot=counts,
            measures={name: float(totals[name]) for name in self.measures},
        )
