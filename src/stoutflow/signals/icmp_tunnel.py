"""ICMP tunnels: data carried in pings."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.flows.direction import IS_ICMP
from stoutflow.formatting import format_bytes, format_count
from stoutflow.signals.core.signal import TROJAN, ChannelSignal, Plot, Row, each_channel
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class IcmpTunnel(ChannelSignal):
    name, title, signature_id = "icmp_tunnel", "ICMP tunnel", 1900015
    finds = "Pings that carry far more than a ping needs, by their size or their pace"
    benign_explanation = "Someone testing the line or its packet size with large pings."
    category = TROJAN
    techniques = ("T1095", "T1572")
    measures = ("carried", "imbalance", "packets")
    plot = Plot("Bytes sent", "sent")

    max_ping_bytes = Limit(128, "Frame bytes of an ordinary ping, with room to spare", key="plain")
    max_ping_rate = Limit(10, "Packets a second of ordinary pings, with their replies", key="pace")
    base = Weight(-4.5, "Administrators send large pings, which come back unchanged")
    carried = Weight(4.3, "Bytes beyond those of ordinary pings", (2e3, 2e5))
    no_echo = Weight(2.5, "The share by which one direction exceeds the other", (0.05, 0.4))
    varied = Weight(1.5, "Distinct sizes of packet; a test has one or a few", (2, 12))
    inside = Weight(-2.5, "The server is local")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        sent, received = pl.col("sent"), pl.col("received")
        channels = activity.channels.filter(IS_ICMP, pl.col("packets") > 0)
        if channels.is_empty():
            return None
        flows = activity.select_flows(channels, "duration", "packets", "sent", "received")
        packets = pl.min_horizontal("packets", self.max_ping_rate * (pl.col("duration") + 5))
        pings = flows.group_by("channel").agg(
            carried=(sent + received - self.max_ping_bytes * packets).clip(0).sum(),
            sizes=((sent + received) // pl.col("packets").clip(1)).n_unique(),
        )
        channels = channels.join(pings.filter(pl.col("carried") > 0), on="channel").with_columns(
            imbalance=(sent - received).abs() / (sent + received) * (received > 0)
        )
        log_odds = (
            self.base()
            + self.carried("carried")
            + self.no_echo("imbalance")
            + self.varied("sizes")
            + self.inside("inside")
            + self.score_reputation()
        )
        return each_channel(channels, score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        return (
            f"exchanged {format_count(row['packets'], 'packet')} with {target}, sending"
            f" {format_bytes(row['sent'])} and receiving {format_bytes(row['received'])}:"
            f" {format_bytes(row['carried'])} more than pings need"
        )
