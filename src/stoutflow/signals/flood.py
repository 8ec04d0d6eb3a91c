"""Floods: a high rate of unanswered connections or packets to one server."""

import polars as pl

from stoutflow.context.assets import RESOLVER
from stoutflow.features.channel.activity import HOUR, Activity
from stoutflow.flows.direction import IS_TUNNEL
from stoutflow.signals.core.signal import (
    MAX_MISCONFIGURATION_SCORE,
    ChannelSignal,
    Plot,
    Row,
    each_channel,
    is_p2p_peer,
)
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Flood(ChannelSignal):
    name, title, signature_id = "flood", "Flood", 1900003
    finds = "One server hammered with flows or packets that it does not answer"
    needs = ("every packet",)
    category = "Detection of a Denial of Service Attack"
    techniques = ("T1498",)
    benign_explanation = (
        "A program that retries a dead server without pausing, or a one-way stream."
    )
    measures = ("peak_flows", "peak_packets")
    plot = Plot("Packets", "packets")

    min_packet_count = Limit(50, "Fewer are retries", key="fewest_packets")
    base = Weight(-4.0, "Software retries a dead server")
    flow_rate = Weight(7.0, "Flows a minute; retries come every few seconds at most", (20, 600))
    packet_rate = Weight(7.0, "Or packets a minute; video and syslog send thousands", (1e4, 2e5))
    rare_port = Weight(1.0, "Few hosts use the port", key="odd_port")
    inside = Weight(-2.0, "The server is local")
    p2p_peer = Weight(-1.0, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = activity.channels.filter(
            pl.col("failures") >= 0.9 * pl.col("flows"), pl.col("packets") >= self.min_packet_count
        ).filter(~(pl.col("inside") & IS_TUNNEL))  # a mirror or an overlay expects no answer
        if channels.is_empty():
            return None
        flows = activity.select_flows(channels, "time", "duration", "packets", "failed").filter(
            "failed"
        )
        # A flow counts at its own rate, if it lasts at least 15 seconds.
        packets_per_minute = pl.col("packets") / (pl.col("duration") / 60).clip(0.25)
        peaks = (
            flows.group_by("channel", minute=pl.col("time") // 60)
            .agg(peak_flows=pl.len(), peak_packets=packets_per_minute.sum())
            .group_by("channel")
            .agg(pl.max("peak_flows", "peak_packets"))
        )
        rate_log_odds = pl.max_horizontal(
            self.flow_rate("peak_flows"), self.packet_rate("peak_packets")
        )
        # Popular servers are flooded as well.
        log_odds = (
            self.base()
            + rate_log_odds
            + self.rare_port("port_rarity")
            + self.score_reputation(pl.lit(0.0))
        )
        log_odds += self.inside("inside") + self.p2p_peer(is_p2p_peer())
        flooded = channels.join(peaks, on="channel").filter(rate_log_odds > 0)
        # For hours, at the rate of ordinary lookups, to a name server that never answers.
        is_dead_forwarder = (
            pl.col("dst_port").eq_missing(53)
            & (pl.col("inside") | pl.col(RESOLVER))
            & (pl.col("failures") == pl.col("flows"))
            & (pl.col("last") - pl.col("first") >= HOUR)
            & (self.packet_rate.scale("peak_packets") == 0)
        )
        max_score = pl.when(is_dead_forwarder).then(MAX_MISCONFIGURATION_SCORE).otherwise(1.0)
        score = pl.min_horizontal(apply_sigmoid(log_odds), max_score)
        return each_channel(flooded, score=score, is_dead_forwarder=is_dead_forwarder)

    def get_benign_explanation(self, row: Row) -> str:
        if row["is_dead_forwarder"]:
            return "A misconfiguration: the host's name server or forwarder is down or retired."
        return self.benign_explanation

    def tell(self, row: Row, target: str) -> str:
        if row["is_dead_forwarder"]:
            return (
                f"is probably misconfigured: it sent {row['flows']:,} lookups to {target},"
                " which never answered"
            )
        return (
            f"hammered {target} without getting through: up to {row['peak_flows']:,} flows and"
            f" {row['peak_packets']:,.0f} packets a minute"
        )
