"""The input of a signal: some clients' channels and flows, with network-wide statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from stoutflow.context.assets import POLLER
from stoutflow.context.lists import PublicLists
from stoutflow.features.channel.conversations import SERVICE_KEY, NameUsage
from stoutflow.features.channel.expressions import attach_columns, count_distinct, has_match
from stoutflow.features.channel.prevalence import MIN_HOST_COUNT, add_prevalence, count_active_hosts
from stoutflow.features.channel.reputation import assess_reputation
from stoutflow.features.channel.roles import count_polled_servers
from stoutflow.flows.addresses import AddressRanges
from stoutflow.flows.events import DNS_RESULT
from stoutflow.flows.period import Period

HOUR, DAY = 3600, 86400
_NTP_FRAME_BYTES = (90, 110)  # a message without extensions, over IPv4 and IPv6
_ROW_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys(("client", "channel", "visit"), pl.UInt64()),
    **dict.fromkeys(("time", "duration"), pl.Float64()),
    "src_port": pl.UInt16(),
    "origin_id": pl.String(),
}
_FLOW_SCHEMA = _ROW_SCHEMA | dict.fromkeys(("packets", "sent", "received"), pl.Int64())
_FLOW_SCHEMA |= {"failed": pl.Boolean()}
_LOOKUP_SCHEMA = _ROW_SCHEMA | dict.fromkeys(("src_ip", "name", "query_type"), pl.String())
_LOOKUP_SCHEMA |= {"result": DNS_RESULT, "answer_bytes": pl.UInt32()}

# "many hosts" is enough active hosts for prevalence and the graph; "every packet" is no sampling.
Need = Literal["many hosts", "history", "indicators", "lookups", "model", "every packet"]
# The grouping of a signal's channels: a client's flows to one address and port; to one target and
# port; to one address and port under one site; or its lookups of one site at one name server.
View = Literal["addresses", "targets", "visits", "lookups"]


@dataclass(frozen=True)
class IndicatorMatches:
    """The user's indicators, matched against this input."""

    networks: AddressRanges
    named: pl.DataFrame  # hostname rows, with the listed `domain` that they are under
    since: float = -math.inf  # earlier names count only for the flows that used them


@dataclass(frozen=True)
class Activity:
    """`channels` has the columns of `merge_conversations` and `add_prevalence`, the roles, and:

    inside              the server is local or private
    is_infrastructure   the server is the client's time server or resolver
    observed            the client's uptime in seconds; `daily_observed` is the 24-hour maximum
    is_polling          the client polls local servers on this port; `polled_servers` counts them

    The views of targets and visits also have the columns of `assess_reputation`. `channels` and
    `flows` cover only some clients, so statistics across clients must come from `all_visits`.
    """

    channels: pl.DataFrame
    period: Period
    hosts: int  # the number of active local hosts
    flows: pl.DataFrame = field(default_factory=pl.DataFrame)  # single attempts, in no set order
    visits: pl.DataFrame = field(default_factory=pl.DataFrame)  # those of `channels`
    all_visits: pl.DataFrame = field(
        default_factory=pl.DataFrame
    )  # the visits of all local clients
    lookups: pl.DataFrame | None = None  # lookup channels, if there are name events
    single_lookups: pl.DataFrame | None = None
    inbound_channels: pl.DataFrame = field(default_factory=pl.DataFrame)  # of external clients
    # Hourly groups of all clients' protocol events, except requests to popular external sites. Each
    # has its endpoints, its conversation's `channel`, `kind`, `name`, `site`, `from_inside`,
    # `to_local`, `count`, `first`, `last`, the bit mask `minutes`, and DETAIL_SCHEMA's columns.
    events: pl.DataFrame = field(default_factory=pl.DataFrame)
    inbound: bool = False  # the clients are external, and `channels` lacks the columns above
    history: pl.DataFrame | None = None  # `since` when the network has used each `target`
    indicators: IndicatorMatches | None = None
    verdicts: pl.DataFrame | None = None  # a model's, by channel
    outliers: pl.DataFrame | None = None  # of the graph method, with `flows` and roles
    forged: pl.DataFrame = field(default_factory=pl.DataFrame)  # channels of spoofed floods
    reply_unobservable: pl.Series | None = None  # channels whose replies the sensor cannot observe
    foreign: bool = False  # as `inbound`, but the servers are external too
    sampled: bool = False  # most records are sampled, which misses short flows and replies

    @classmethod
    def from_channels(
        cls,
        channels: pl.DataFrame,
        hosts: pl.DataFrame,
        period: Period,
        names: NameUsage | None,
        lists: PublicLists,
    ) -> Activity:
        """Build it for the whole network, without flows. `hosts` has roles and `observed`."""
        host_count, polled = count_active_hosts(channels), count_polled_servers(channels)
        channels = attach_columns(add_prevalence(channels, host_count), hosts, "src_ip")
        if channels["observed"].has_nulls():
            channels = channels.drop_nulls("observed")
        # A declared role covers all of a host's ports, and an inferred one only those it polls.
        is_declared_poller = pl.col(POLLER) & ~has_match(polled, "src_ip")
        channels = attach_columns(channels, polled, "src_ip", *SERVICE_KEY).with_columns(
            pl.col("polled_servers").fill_null(0),
            is_infrastructure=_is_time_service(),
            is_polling=pl.col("polled_servers").is_not_null() | is_declared_poller,
        )
        visits, lookups = assess_reputation(channels, names, lists, host_count)
        return cls(channels, period, host_count, all_visits=visits, lookups=lookups)

    def has(self, *needs: Need) -> bool:
        is_available = {
            "many hosts": self.hosts >= MIN_HOST_COUNT,
            "history": self.history is not None,
            "indicators": self.indicators is not None,
            "lookups": self.lookups is not None,
            "model": self.verdicts is not None,
            "every packet": not self.sampled,
        }
        return all(is_available[need] for need in needs)

    def select_clients(self, flows: pl.DataFrame | None, lookups: pl.DataFrame | None) -> Activity:
        """Narrow to the clients of `flows` and `lookups`, which have all their single rows."""
        flows = pl.DataFrame(schema=_FLOW_SCHEMA) if flows is None else flows
        lookups = pl.DataFrame(schema=_LOOKUP_SCHEMA) if lookups is None else lookups
        clients = pl.concat([flows["client"].unique(), lookups["client"].unique()]).implode()
        is_selected = pl.col("src_ip").hash().is_in(clients)
        channels, activity = self.channels.filter(is_selected), self
        if self.lookups is not None:
            lookups = lookups.with_columns(duration=0.0, visit="channel")
            activity = replace(
                self, lookups=self.lookups.filter(is_selected), single_lookups=lookups
            )
        flows = flows.filter(pl.col("channel").is_in(channels["channel"].implode()))
        if self.reply_unobservable is not None:
            is_observable = ~pl.col("channel").is_in(self.reply_unobservable.implode())
            flows = flows.with_columns(pl.col("failed") & is_observable)
        if self.inbound:
            return replace(activity, flows=flows, channels=channels)
        medians = flows.group_by(visit="channel" if self.lookups is None else "visit").agg(
            median_sent=pl.quantile("sent", 0.5, "higher").cast(pl.Int64)
        )
        visits = attach_columns(self.all_visits.filter(is_selected), medians, "visit")
        return replace(activity, flows=flows, channels=channels, visits=visits)

    def select_view(self, view: View) -> Activity:
        """Regroup `channels` and `flows` for `view`. Each flow gets its `visit`."""
        flows, visits = self.flows, self.visits
        if view == "addresses" or self.inbound:
            visits = self.channels.with_columns(
                visit="channel", target="dst_ip", domain=pl.lit(None, pl.String), via=False
            )
            return replace(
                self, flows=flows.with_columns(visit="channel"), visits=visits, channels=visits
            )
        if self.lookups is None:
            return replace(self, flows=flows.with_columns(visit="channel"), channels=visits)
        if view == "lookups":
            assert self.single_lookups is not None
            lookups = self.lookups.filter(has_match(self.single_lookups, "channel"))
            flows = self.single_lookups.filter(has_match(lookups, "channel"))
            return replace(self, flows=flows, channels=lookups, visits=lookups)
        target_key = pl.struct("src_ip", "target", *SERVICE_KEY).hash()
        visits = visits.with_columns(channel=target_key if view == "targets" else "visit")
        flows = attach_columns(flows, visits.select("visit", "channel"), "visit")
        if flows["channel"].has_nulls():  # relayed traffic has no visit
            flows = flows.drop_nulls("channel")
        return replace(self, flows=flows, channels=_merge_by_channel(visits), visits=visits)

    def select_flows(self, channels: pl.DataFrame, *columns: str) -> pl.DataFrame:
        """Return `channel` and `columns` for the flows of `channels`, in no set order.

        Columns that `flows` lacks are taken from `channels`.
        """
        flow_columns = [name for name in columns if name in self.flows]
        channel_columns = [name for name in columns if name not in flow_columns]
        return self.flows.select("channel", *flow_columns).join(
            channels.select("channel", *channel_columns), on="channel"
        )

    def get_window_index(self, window_seconds: float) -> pl.Expr:
        """Split the period into equal windows of about `window_seconds`, and locate each `time`."""
        count = max(1, round((self.period.end - self.period.start) / window_seconds))
        return self.period.get_bin(pl.col("time"), count)


def compute_uptime(span: pl.Expr) -> pl.Expr:
    """Return the client's uptime on the days that a channel lasted, up to 24 hours.

    Earlier days do not count, so a new channel scores the same in a week's log as in its day's.
    """
    uptime = pl.col("daily_observed").clip(60) * (span / DAY).clip(1)
    return pl.min_horizontal(uptime, "observed", DAY)


def _merge_by_channel(visits: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each channel. Columns that are not aggregated are its busiest visit's."""
    summed = ("flows", "failures", "sent", "received", "packets")
    maximized = ("last", "longest", "hostname_mismatch", "no_dns_lookup", "cleartext")
    rows = visits.select("channel", "dst_ip", "site", "first", *summed, *maximized).with_row_index()
    totals = (
        rows.sort("flows", "dst_ip", "site", descending=[True, False, False])
        .group_by("channel")
        .agg(pl.first("index"), pl.sum(*summed), pl.max(*maximized), pl.min("first"))
        .sort("index")
    )
    return visits[totals["index"]].with_columns(totals.drop("index").get_columns())


def _is_time_service() -> pl.Expr:
    """Recognize NTP by its message sizes, and never by its port alone."""
    total_bytes = pl.col("sent") + pl.col("received")
    is_ntp = pl.any_horizontal(total_bytes == size * pl.col("packets") for size in _NTP_FRAME_BYTES)
    return ((pl.col("proto") == "udp") & (pl.col("dst_port") == 123) & is_ntp).fill_null(False)


_MAX_IDLE_SECONDS = 4 * DAY  # a long weekend
_MIN_BASELINE_HOST_COUNT, _MIN_BASELINE_HOST_SHARE, _MIN_BASELINE_DAYS = 5, 0.15, 3


def build_target_history(
    observations: pl.DataFrame, start: float, active_times: Sequence[float]
) -> pl.DataFrame:
    """Return each `target`'s first use (`since`), and the history's length by then (`known_for`).

    `active_times` are timestamps with traffic. Gaps of several days between them do not count.
    """
    targets = observations.group_by("target").agg(pl.min("since"))
    times = np.sort(active_times)
    gaps = np.diff(times)
    idle_totals = np.concatenate([[0, 0], np.cumsum(gaps * (gaps > _MAX_IDLE_SECONDS))])
    idle_seconds = pl.Series(
        idle_totals[times.searchsorted(targets["since"].to_numpy(), side="right")]
    )
    return targets.with_columns(known_for=(pl.col("since") - start - idle_seconds).clip(0))


def find_baseline_services(
    visits: pl.DataFrame, history: pl.DataFrame, period: Period, host_count: int
) -> frozenset[str]:
    """Return the baseline services: sites that many hosts have used since the first day."""
    start = pl.col("since") - pl.col("known_for")
    # Recent clients do not count, or an infection would become a baseline by spreading.
    is_early = pl.col("first") < max(period.start, 0) + DAY
    clients = visits.select("src_ip", "target", "domain", "first").filter(is_early).drop_nulls()
    clients = clients.join(history, on="target").filter(
        pl.col("known_for") < DAY,
        period.end - start >= _MIN_BASELINE_DAYS * DAY,
    )
    min_host_count = max(_MIN_BASELINE_HOST_COUNT, _MIN_BASELINE_HOST_SHARE * host_count)
    return frozenset(
        clients.filter(count_distinct("src_ip", "target") >= min_host_count)["target"].unique()
    )
