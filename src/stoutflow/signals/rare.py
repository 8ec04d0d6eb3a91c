"""Rare servers and ports that a host contacts repeatedly, periodically or not."""

import polars as pl

from stoutflow.features.channel.activity import Activity, compute_uptime
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import (
    ChannelSignal,
    Row,
    each_channel,
    get_effective_prevalence,
    is_p2p_peer,
)
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Rare(ChannelSignal):
    name, title, signature_id = "rare", "Rare server or port", 1900006
    finds = "A server that few hosts use, and that this one keeps returning to with no rhythm"
    benign_explanation = "A site that only this person uses, left open in a browser."
    needs = ("many hosts",)
    behaviour = "staying in touch"
    techniques = ("T1071",)
    measures = ("flows", "over", "same_size", "port_hosts")
    repeats = ("beacon", "fanout", "flood", "long", "upload")

    bucket_seconds = Limit(
        600, "Seconds; one visit to a site rarely spans more than two panes", key="pane"
    )
    min_bucket_count = Limit(3, "Panes with a contact", key="fewest_panes")
    base = Weight(-6.4, "Everyone has servers of their own")
    returning = Weight(1.5, "Panes with a contact", (3, 30))
    many_flows = Weight(1.0, "Flows", (30, 300))
    always_on = Weight(2.0, "It is contacted whenever the host is on", (0.2, 0.9))
    same_size = Weight(1.2, "Requests have one size", (0.4, 0.9))
    rare_port = Weight(2.0, "Few hosts use the port", key="odd_port")
    p2p_peer = Weight(-2.5, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = activity.channels.filter(
            ~pl.col("inside"),
            ~pl.col("is_infrastructure"),
            get_effective_prevalence() < 0.5,
            pl.col("flows") >= self.min_bucket_count,
        )
        if channels.is_empty():
            return None
        median = pl.col("median_sent")
        visits = (
            activity.select_flows(channels, "time", "sent", "median_sent")
            .with_columns(
                bucket=pl.col("time") // self.bucket_seconds,
                same=((pl.col("sent") - median).abs() <= median / 10) & (median > 0),
            )
            .group_by("channel")
            .agg(buckets=pl.n_unique("bucket"), same_size=pl.mean("same"))
            .filter(pl.col("buckets") >= self.min_bucket_count)
        )
        log_odds = (
            self.base()
            + self.returning("buckets")
            + self.many_flows("flows")
            + self.always_on(
                self.bucket_seconds
                * pl.col("buckets")
                / compute_uptime(pl.col("last") - pl.col("first"))
            )
            + self.same_size("same_size")
            + self.rare_port("port_rarity")
            + self.p2p_peer(is_p2p_peer())
            + self.score_reputation()
        )
        span = pl.col("last") - pl.col("first")
        return each_channel(
            channels.join(visits, on="channel"), score=apply_sigmoid(log_odds), over=span
        )

    def tell(self, row: Row, target: str) -> str:
        suffix = ", and is alone in using that port" if row["port_hosts"] == 1 else ""
        visits = f"{format_count(row['flows'], 'flow')} over {format_duration(row['over'])}"
        return f"kept returning to {target}: {visits}{suffix}"
