"""Long connections to external servers, as remote shells and IRC bots keep open."""

import polars as pl

from stoutflow.features.channel.activity import DAY, Activity, compute_uptime
from stoutflow.features.channel.conversations import NET_SENT
from stoutflow.formatting import format_bytes, format_duration
from stoutflow.signals.core.signal import ChannelSignal, Row, each_channel, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Long(ChannelSignal):
    name, title, signature_id = "long", "Long connection", 1900004
    finds = "A connection to the outside that is held for 20 minutes or more"
    benign_explanation = (
        "A chat, push or mail client, or a management agent, that waits for messages."
    )
    techniques = ("T1071", "T1095")
    measures = ("held", "longest", "sent", "received")

    min_duration_seconds = Limit(
        1200,
        "Seconds; browsers and proxies close idle connections well before this",
        key="shortest",
    )
    base = Weight(-5.5, "Chat, push and mail clients do just this")
    duration = Weight(3.0, "It is held for days, not minutes", (1200, 3 * DAY), key="lasting")
    always_on = Weight(1.5, "It is held whenever the host is on", (0.3, 0.9))
    low_rate = Weight(1.0, "The host sends few bytes a second", (10_000, 100), key="trickle")
    rare_port = Weight(1.8, "Few hosts use the port", key="odd_port")
    p2p_peer = Weight(-3.0, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = activity.channels.filter(
            ~pl.col("inside"), pl.col("longest") >= self.min_duration_seconds
        )
        if channels.is_empty():
            return None
        flows = activity.select_flows(channels, "time", "duration", "failed")
        flows = flows.filter(pl.col("duration") >= self.min_duration_seconds, ~pl.col("failed"))
        # Overlapping connections count once.
        end = pl.col("time") + pl.col("duration")
        added_seconds = end - pl.max_horizontal("time", end.cum_max().shift())
        open_seconds = flows.sort("time").group_by("channel").agg(held=added_seconds.clip(0).sum())
        log_odds = (
            self.base()
            + self.duration("held")
            + self.always_on(
                pl.col("held")
                / compute_uptime(pl.col("last") + pl.col("longest") - pl.col("first"))
            )
            + self.low_rate(NET_SENT / pl.col("held"))
            + self.rare_port("port_rarity")
            + self.p2p_peer(is_p2p_peer())
            + self.score_reputation()
        )
        channels = channels.join(open_seconds, on="channel")
        return each_channel(channels, score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        # A sensor that sees one direction has no bytes for the other.
        byte_counts = {"sending": row["sent"], "receiving": row["received"]}
        sizes = " and ".join(
            f"{direction} {format_bytes(size)}" for direction, size in byte_counts.items() if size
        )
        return (
            f"stayed connected to {target} for"
            f" {format_duration(row['held'])}{sizes and ', '}{sizes}"
        )
