"""Hosts that stay in touch with one rare server on a rare port, and are synchronized."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import SERVICE_KEY
from stoutflow.features.channel.expressions import has_match
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import TROJAN, ChannelSignal, Row, each_channel, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_SERVER_KEY = ("target", *SERVICE_KEY)
_SPAN_SECONDS = pl.max_horizontal(pl.col("last") - pl.col("first"), "longest")
_WEB_PORTS = [8000, 8008, 8080, 8081, 8443, 8888]
_IRC_PORTS = [194, *range(6660, 6670), 6697, 7000]
_MIN_PACKET_COUNT = 10  # fewer are stray datagrams that an exporter joined into one long flow
_MIN_STEP_FLOW_COUNT = 5
_MAX_PHASE_SHARE = 1 / 30  # of the interval between calls
# Everything that was already running appears within this time of the input's start.
_WARM_UP_SECONDS = 300
_BOOT_SECONDS = 60  # likewise, after the host's own first flow


class Lockstep(ChannelSignal):
    name, title, signature_id = "lockstep", "Hosts in step", 1900030
    finds = "Several hosts that start to use one rare server and port together, or call it in step"
    needs = ("many hosts",)
    category = TROJAN
    techniques = ("T1571",)
    benign_explanation = "Software that was installed on these hosts at the same time."
    measures = ("group_size", "start_spread", "span")

    min_host_count = Limit(3, "Two hosts often start together by chance")
    min_span_seconds = Limit(240, "Seconds for which each host holds or calls the server")
    max_start_offset = Limit(900, "Seconds between a host's start and the median start")
    base = Weight(-9.3, "Software is rolled out to several hosts at once")
    synchrony = Weight(
        2.5, "Seconds in which all started; in full if they call in step", (1800, 120)
    )
    early_start = Weight(
        -2.5, "Time before its first client, over that spread; slow pollers appear early", (4, 1)
    )
    group_size = Weight(1.5, "Hosts in the group", (2, 4))
    span = Weight(1.0, "Seconds for which the host stays in touch", (240, 1800))
    low_rate = Weight(2.0, "It sends few bytes a second, unlike a call or a game", (1500, 150))
    rare_port = Weight(1.5, "Few other hosts use the port, and it is no alternative web port")
    anonymous = Weight(2.0, "The server has no name, or one that anyone can get for free")
    irc = Weight(2.0, "The port is IRC's, on which a bot waits for commands")
    unanswered = Weight(1.0, "They keep calling although it never answers")
    majority = Weight(-3.0, "The share of all hosts that use it, as in a cluster", (0.3, 0.7))
    p2p_peer = Weight(-3.0, "The host is a peer-to-peer client, and this may be a peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        if activity.channels.select(~self._is_candidate().any()).item():
            return None
        if (groups := self._find_groups(activity)).is_empty():
            return None
        channels = activity.channels.filter(has_match(groups, "src_ip", *_SERVER_KEY))
        channels = channels.join(groups, on=["src_ip", *_SERVER_KEY])
        port, span = pl.col("dst_port"), pl.col("span")
        is_anonymous = pl.col("domain").is_null() | (pl.col("hosting") == "dynamic")
        log_odds = (
            self.base()
            + self.synchrony(pl.col("start_spread") * ~pl.col("is_in_step"))
            + self.early_start("lead_ratio") * ~pl.col("is_in_step")
            + self.group_size("group_size")
            + self.span(span)
            + self.low_rate(pl.col("sent") / span)
            + self.rare_port(pl.col("port_rarity") * ~port.is_in(_WEB_PORTS))
            + self.anonymous(is_anonymous)
            + self.irc(port.is_in(_IRC_PORTS) & (pl.col("proto") == "tcp"))
            + self.unanswered(pl.col("failures") == pl.col("flows"))
            + self.majority(pl.col("server_hosts") / activity.hosts)
            + self.p2p_peer(is_p2p_peer())
            + self.score_reputation()
        )
        return each_channel(channels, score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        others = format_count(row["group_size"] - 1, "other host")
        if row["is_in_step"]:
            return f"called {target} in step with {others} for {format_duration(row['span'])}"
        return (
            f"started to use {target} within {format_duration(row['start_spread'])} of"
            f" {others}, and stayed in touch for {format_duration(row['span'])}"
        )

    def _is_candidate(self) -> pl.Expr:
        return (
            (pl.col("port_rarity") > 0)
            & (pl.col("server_hosts") >= self.min_host_count)
            & ~pl.col("inside")
            & ~pl.col("is_infrastructure")
            & (self.min_span_seconds <= _SPAN_SECONDS)
            & (pl.col("packets") >= _MIN_PACKET_COUNT)
        )

    def _find_groups(self, activity: Activity) -> pl.DataFrame:
        """Return each client and server that belongs to a synchronized group."""
        visits, first, last = activity.all_visits.lazy(), pl.col("first"), pl.col("last")
        clients = (
            visits.filter(self._is_candidate())
            .group_by("src_ip", *_SERVER_KEY)
            .agg(pl.min("first"), pl.max("last", "longest"), pl.sum("flows"))
            .filter(pl.len().over(_SERVER_KEY) >= self.min_host_count)
            .collect()
        )
        if clients.is_empty():
            return clients
        hosts = visits.group_by("src_ip").agg(host_start=pl.min("first")).collect()
        start_offset, end_offset = (
            (time - time.quantile(0.5, "lower").over(_SERVER_KEY)).abs() for time in (first, last)
        )
        interval = (last - first) / (pl.col("flows") - 1).clip(1)
        is_in_step = pl.max_horizontal(start_offset, end_offset) <= _MAX_PHASE_SHARE * interval
        is_in_step &= pl.col("flows") >= _MIN_STEP_FLOW_COUNT
        # A few long flows may have started well before the sensor did.
        input_start = activity.all_visits["first"].quantile(0.01, "lower")
        has_onset = first - input_start > _WARM_UP_SECONDS
        has_onset &= first > pl.col("host_start") + _BOOT_SECONDS
        # Among many clients, a few are synchronized by chance.
        min_size = (pl.len().over(_SERVER_KEY) / 2).clip(self.min_host_count)
        clients = clients.join(hosts, on="src_ip").with_columns(
            is_in_step=is_in_step,
            has_common_start=has_onset & (start_offset <= self.max_start_offset),
            min_size=min_size,
            server_start=first.min().over(_SERVER_KEY),
        )
        spread = (first.max() - first.min()).over(_SERVER_KEY).clip(1)
        is_step_group = pl.col("is_in_step").sum().over(_SERVER_KEY) >= pl.col("min_size")
        return (
            clients.filter(pl.when(is_step_group).then("is_in_step").otherwise("has_common_start"))
            .with_columns(group_size=pl.len().over(_SERVER_KEY))
            .filter(pl.col("group_size") >= pl.col("min_size"))
            .select(
                "src_ip",
                *_SERVER_KEY,
                "group_size",
                pl.col("is_in_step").all().over(_SERVER_KEY),
                start_spread=spread,
                lead_ratio=(pl.col("server_start") - input_start) / spread,
                span=_SPAN_SECONDS,
            )
        )
