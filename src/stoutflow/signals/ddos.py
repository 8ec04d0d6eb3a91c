"""Distributed floods: several local hosts that flood one target at the same time."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.expressions import has_match
from stoutflow.flows.direction import IS_ICMP, IS_TCP, IS_TUNNEL
from stoutflow.formatting import format_count
from stoutflow.signals.core.signal import ChannelSignal, Plot, Row
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_VICTIM_KEY = ("target", "proto")  # a flood may use any number of ports
# Packets that are no transfer, although a few were answered. A victim may answer every ping.
_IS_NO_TRANSFER = IS_ICMP | (~IS_TCP & (1000 * pl.col("received") < pl.col("sent"))).fill_null(
    False
)
_IS_UNANSWERED = _IS_NO_TRANSFER | (pl.col("failures") >= 0.9 * pl.col("flows"))
_MIN_RATE_SECONDS = 15  # a shorter flow's rate is computed over this duration
_MIN_VOLUME_RATIO = 0.1  # of another source's volume to the host's; less is not the same flood
_MAX_SOURCE_COUNT = 100  # of one victim, with which each host is compared


class Ddos(ChannelSignal):
    name, title, signature_id = "ddos", "Distributed flood", 1900029
    finds = "Several hosts that flood one server at the same time"
    needs = ("every packet",)
    category = "Detection of a Denial of Service Attack"
    techniques = ("T1498.001",)
    benign_explanation = "A load test, or clients that retry a dead server without pausing."
    measures = ("peak_flows", "peak_packets", "sources")
    plot = Plot("Packets", "packets")
    others_predicate = "flood this server"

    min_volume = Limit(1000, "Unanswered packets, or answered flows, from each host")
    max_start_offset = Limit(120, "Seconds between the starts of hosts that obey one command")
    base = Weight(-4.5, "All clients of a dead server retry it at the same time")
    flow_rate = Weight(4.5, "Flows a minute", (60, 600))
    packet_rate = Weight(4.0, "Or packets a minute that are pings or get no answer", (3000, 60_000))
    sources = Weight(1.0, "Hosts that flood it during this one's busiest minute", (2, 8))
    common_start = Weight(1.5, "Another of them started at the same time, after the input did")
    icmp = Weight(2.5, "It is ICMP, which no program streams or retries at such a rate")
    answered = Weight(-2.0, "The server answers, as a busy service does")
    inside = Weight(-3.0, "The server is local, as collectors and databases are; not for ICMP")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        if (sources := self._find_sources(activity.all_visits)).is_empty():
            return None
        channels = activity.channels.filter(has_match(sources, "src_ip", *_VICTIM_KEY))
        if channels.is_empty():
            return None
        hosts = self._measure_peaks(activity, channels).join(sources, on=["src_ip", *_VICTIM_KEY])
        others = sources.sort("volume", "src_ip", descending=True)
        others = others.group_by(_VICTIM_KEY).head(_MAX_SOURCE_COUNT)
        start, other_start = pl.col("start"), pl.col("start_other")
        pairs = hosts.drop("members").join(others, on=_VICTIM_KEY, suffix="_other")
        counts = (
            pairs.filter(
                pl.col("src_ip") != pl.col("src_ip_other"),
                pl.col("volume_other") >= _MIN_VOLUME_RATIO * pl.col("volume"),
                pl.col("peak_start") <= pl.col("end_other"),
                pl.col("peak_end") >= other_start,
            )
            .group_by("src_ip", *_VICTIM_KEY)
            .agg(
                other_hosts=pl.len(),
                sources=pl.len() + 1,
                has_common_start=((start - other_start).abs() <= self.max_start_offset).any(),
            )
        )
        rate_log_odds = pl.max_horizontal(
            self.flow_rate("peak_flows"), self.packet_rate("peak_packets")
        )
        # A stream that was already running starts with the input on every host.
        has_onset = start > activity.period.start + self.max_start_offset
        log_odds = (
            self.base()
            + rate_log_odds
            + self.sources("sources")
            + self.common_start(pl.col("has_common_start") & has_onset)
            + self.icmp(IS_ICMP)
            + self.answered(~pl.col("is_unanswered"))
            + self.inside(pl.col("inside") & ~IS_ICMP)
        )
        hosts = hosts.join(counts, on=["src_ip", *_VICTIM_KEY]).filter(rate_log_odds > 0)
        return hosts.with_columns(score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        rate = f"{row['peak_flows']:,} flows"
        if row["is_unanswered"]:
            rate += f" and {row['peak_packets']:,.0f} packets"
        others = format_count(row["other_hosts"], "other host")
        return f"flooded {target} at the same time as {others}: up to {rate} a minute"

    def _find_sources(self, visits: pl.DataFrame) -> pl.DataFrame:
        """Return each client and victim with `min_volume`, if the victim has several."""
        volume = pl.when(_IS_UNANSWERED).then("packets").otherwise("flows")
        is_candidate = _IS_UNANSWERED | (pl.col("flows") >= self.min_volume)
        # Resolvers, proxies, mirrors and overlays receive this much from their ordinary clients.
        is_expected = pl.col("is_resolver") | pl.col("via") | (pl.col("inside") & IS_TUNNEL)
        return (
            visits.lazy()
            .filter(is_candidate, ~is_expected, pl.col("server_hosts") > 1)
            .group_by("src_ip", *_VICTIM_KEY)
            .agg(
                volume=volume.sum(),
                start=pl.min("first"),
                end=(pl.col("last") + pl.col("longest")).max(),
                is_unanswered=2 * (volume * _IS_UNANSWERED).sum() > volume.sum(),
            )
            .filter(pl.col("volume") >= self.min_volume)
            .filter(pl.len().over(_VICTIM_KEY) > 1)
            .collect()
        )

    def _measure_peaks(self, activity: Activity, channels: pl.DataFrame) -> pl.DataFrame:
        """Return each client's channels to each victim, and its rates in its busiest minute."""
        key = ("src_ip", *_VICTIM_KEY)
        columns = ("time", "duration", "packets", "failed", "is_no_transfer")
        flows = activity.select_flows(
            channels.with_columns(is_no_transfer=_IS_NO_TRANSFER), *key, *columns
        )
        packet_rate = 60 * pl.col("packets") / pl.col("duration").clip(_MIN_RATE_SECONDS)
        packet_rate *= pl.col("failed") | pl.col("is_no_transfer")
        peaks = (
            flows.group_by(*key, peak_start=pl.col("time") // 60 * 60)
            .agg(
                peak_flows=pl.len(),
                peak_packets=packet_rate.sum(),
                peak_end=(pl.col("time") + pl.col("duration")).max(),
            )
            .sort("peak_packets", "peak_flows", "peak_start")
            .group_by(key)
            .agg(pl.last("peak_start", "peak_end"), pl.max("peak_flows", "peak_packets"))
        )
        return channels.group_by(key).agg(pl.first("inside"), members="channel").join(peaks, on=key)
