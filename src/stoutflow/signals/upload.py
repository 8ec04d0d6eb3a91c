"""Unusual upload volume: much sent to one outside server, and little received."""

import polars as pl

from stoutflow.context.assets import MAIL
from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import ANSWERED, DAILY_SENT, NET_SENT
from stoutflow.formatting import format_bytes, format_count
from stoutflow.signals.core.signal import ChannelSignal, Plot, Row, each_channel, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Upload(ChannelSignal):
    name, title, signature_id = "upload", "Unusual upload", 1900005
    finds = "Far more sent to an outside server than received from it"
    benign_explanation = "A backup, a video call, or a large file that someone shared."
    techniques = ("T1041", "T1048")
    measures = ("sent", "received", "share", "excess", "flows")
    plot = Plot("Bytes sent", "sent")

    min_bytes = Limit(5e5, "Bytes; less is a form or a letter", key="smallest")
    max_message_bytes = Limit(
        2e4, "Bytes; a service whose heavy users send more is meant for bulk", key="small_messages"
    )
    base = Weight(-6.5, "Backups look the same, so size alone stays below high severity")
    daily_volume = Weight(4.0, "Bytes a day", (5e6, 1e9))
    tunnel = Weight(6.0, "Or times what others send on a port of small messages", (10, 1000))
    one_way = Weight(2.5, "Times what came back", (2, 20))
    share = Weight(1.0, "It is all that the host sent outside")
    rare_port = Weight(1.0, "Few hosts use the port", key="odd_port")
    expected = Weight(-3.0, "The host delivers mail, or this may be its peer-to-peer peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        sent = pl.col("sent")
        is_outbound = ~pl.col("inside") & ANSWERED
        # An attacker's server can pad its replies, so those of an anomalous target do not count.
        is_anomalous = pl.any_horizontal("unlisted", "ip_literal_host", "no_sni", "single_hostname")
        is_anomalous |= pl.col("hostname_mismatch") >= 0.5
        is_anomalous &= (pl.col("proto") == "tcp") & (sent / 2 <= NET_SENT)
        received = (pl.col("received") * ~is_anomalous).clip(1)
        uploads = activity.channels.filter(is_outbound, sent >= self.min_bytes, sent > 2 * received)
        if uploads.is_empty():
            return None
        totals = activity.channels.group_by("src_ip").agg(host_sent=(sent * is_outbound).sum())
        uploads = uploads.join(totals, on="src_ip").with_columns(share=sent / pl.col("host_sent"))
        is_mail_delivery = (pl.col(MAIL) & (pl.col("dst_port") == 25)).fill_null(False)
        excess = (
            pl.when(pl.col("port_hosts") >= 3).then(DAILY_SENT / pl.col("port_upload")).otherwise(1)
        )
        tunnel = self.tunnel(excess) * (pl.col("port_upload") <= self.max_message_bytes)
        log_odds = (
            self.base()
            + pl.max_horizontal(self.daily_volume(DAILY_SENT), tunnel)
            + self.one_way(sent / received)
            + self.share("share")
            + self.rare_port("port_rarity")
            + self.expected(is_p2p_peer() | is_mail_delivery)
            # Attackers also have accounts at popular storage services.
            + self.score_reputation(
                pl.col("popularity")
                * pl.when(pl.col("hosting") == "service").then(0.2).otherwise(0.5)
            )
        )
        return each_channel(uploads, score=apply_sigmoid(log_odds), excess=excess)

    def tell(self, row: Row, target: str) -> str:
        excess = row["excess"]
        unusual = f", and {excess:,.0f} times what others send on that port" * (excess >= 10)
        return (
            f"sent {format_bytes(row['sent'])} to {target} in"
            f" {format_count(row['flows'], 'flow')} and"
            f" received {format_bytes(row['received'])}: {row['share']:.0%} of all that it sent"
            f" outside{unusual}"
        )
