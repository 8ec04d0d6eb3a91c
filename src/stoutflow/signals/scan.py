"""Scans of local hosts from outside."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import (
    ANSWERED,
    GROUP_SECONDS,
    SERVICE_KEY,
    list_answered_values,
)
from stoutflow.formatting import format_duration, format_list
from stoutflow.signals.core.signal import NETWORK_SCAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Scan(Signal):
    name, title, signature_id = "scan", "Scan from outside", 1900010
    finds = "Failed attempts from outside on five or more local hosts, or ports of one host"
    needs = ("every packet",)
    category = NETWORK_SCAN
    techniques = ("T1595.001",)
    outbound, inbound = False, True
    benign_explanation = "One of the research scanners that sweep the whole Internet."
    measures = ("targets", "failed", "took")
    repeats = ("guessing",)

    min_target_count = Limit(5, "Hosts or ports that did not answer", key="fewest_targets")
    base = Weight(-4.5, "Every network is scanned all day")
    size = Weight(3.5, "Targets", (4, 250))
    failing = Weight(1.5, "The share of targets that did not answer", (0.2, 0.7))
    open_targets = Weight(1.0, "One more than the targets that answered", (1, 10), key="found")
    high_udp_ports = Weight(
        -4.0, "They are high UDP ports, where late replies and lost peers arrive", key="stray"
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        if activity.channels.select((~ANSWERED).sum()).item() < self.min_target_count:
            return None

        def summarize_groups(
            key: tuple[str, ...], target_column: str, subject: str
        ) -> pl.DataFrame:
            failures = (~ANSWERED).sum().over(key)
            groups = activity.channels.filter(failures >= self.min_target_count).group_by(key)
            return groups.agg(
                subject=pl.lit(subject),
                targets=pl.len(),
                failed=(~ANSWERED).mean(),
                took=GROUP_SECONDS,
                members="channel",
                answered=list_answered_values("dst_ip"),
                open=list_answered_values(target_column),
                high_udp_share=((pl.col("proto") == "udp") & (pl.col("dst_port") >= 10_000)).mean(),
            ).drop(key[1:])

        sweeps = summarize_groups(("src_ip", *SERVICE_KEY), "dst_ip", "service")
        probes = summarize_groups(("src_ip", "dst_ip", "proto"), "dst_port", "server")
        log_odds = self.base() + self.size("targets") + self.failing("failed")
        log_odds += self.open_targets(pl.col("open").list.len() + 1)
        log_odds += self.high_udp_ports(pl.col("high_udp_share").fill_null(0))
        return pl.concat([sweeps, probes]).with_columns(
            score=apply_sigmoid(log_odds), other_hosts=0
        )

    def tell(self, row: Row, target: str) -> str:
        noun = "ports" if row["subject"] == "server" else "hosts"
        answers = f"{format_list(row['open'], noun)} answered" if row["open"] else "none answered"
        return f"probed {target} within {format_duration(row['took'])}; {answers}"
