"""Merging hourly aggregates over a period: hosts are identified, and flows get their names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from stoutflow.context.assets import Assets
from stoutflow.context.identity import HostIdentityMap
from stoutflow.errors import InputError
from stoutflow.flows.aggregates import (
    CONVERSATION_ATTRIBUTES,
    ENDPOINTS,
    LOOKUP_ATTRIBUTES,
    HourlyAggregate,
    list_answer_hostnames,
    list_request_hostnames,
    qualify_answers,
)
from stoutflow.flows.direction import IS_LOOKUP
from stoutflow.flows.encoding import decode_text
from stoutflow.flows.events import explode_answers
from stoutflow.flows.hostnames import (
    HOSTNAME_SCHEMA,
    PAIR_KEY,
    HostnameIndex,
    attach_answer_names,
    attach_nearest_names,
    mark_claims,
    match_domains,
)
from stoutflow.flows.networks import LocalNetworks, infer_local_networks
from stoutflow.flows.period import Period
from stoutflow.flows.schema import conform_to_schema
from stoutflow.flows.sorting import Runs, argsort_by, hash_columns

_FIRST = pl.col("first")
_LOGGED_ENDPOINTS = ("logged_src", "logged_dst")
_REDUCTIONS = {
    **dict.fromkeys(("count", "packets", "sent", "received"), np.add),
    **dict.fromkeys(("last", "longest"), np.maximum),
    "first": np.minimum,
}


@dataclass(frozen=True)
class MergedRows:
    """Hourly groups merged by all their attributes, and for each group the index of its row."""

    rows: pl.DataFrame
    row_indices: pl.Series

    @classmethod
    def from_groups(cls, groups: pl.DataFrame, attributes: Sequence[str]) -> MergedRows:
        keys = [name for name in (*ENDPOINTS, *attributes, *_LOGGED_ENDPOINTS) if name in groups]
        hashes = groups.select(key=hash_columns(groups, keys))
        order = argsort_by(hashes["key"])
        runs = Runs(hashes[order], "key")
        totals = (
            pl.Series(name, reduce.reduceat(groups[name].to_numpy().take(order), runs.starts))
            for name, reduce in _REDUCTIONS.items()
            if name in groups
        )
        indices = np.empty(len(order), np.uint32)
        indices[order] = np.repeat(np.arange(len(runs.starts)), runs.lengths)
        return cls(groups.select(keys)[order[runs.starts]].with_columns(totals), pl.Series(indices))


@dataclass(frozen=True)
class MergedTraffic:
    period: Period
    local: LocalNetworks
    identity: HostIdentityMap
    conversations: MergedRows
    lookups: MergedRows
    hostnames: pl.DataFrame  # HOSTNAME_SCHEMA, for what the two above do not show
    hours: pl.DataFrame  # the hourly conversations' endpoints, `minutes`, counts and packets
    details: pl.DataFrame  # the hourly groups of events with `details`
    is_superseded: pl.Series  # of the merged conversations: only events show them, and a log too

    def build_hostname_index(
        self, servers: pl.Series | None = None, domains: Sequence[str] | None = None
    ) -> HostnameIndex:
        """Index the names of `servers`, or those under `domains`."""
        requests = list_request_hostnames(self.conversations.rows)
        lookups = self.lookups.rows
        if domains is not None:
            names = pl.concat(rows["name"].unique() for rows in (requests, lookups, self.hostnames))
            predicate = pl.col("name").is_in(match_domains(names, domains)["name"].implode())
            lookups = lookups.filter(predicate)
        else:
            assert servers is not None
            predicate = pl.col("dst_ip").is_in(servers.implode()) | pl.col("process").is_not_null()
            lookups = select_lookups_by_answer(lookups, servers)
        rows = pl.concat([requests, list_answer_hostnames(lookups), self.hostnames])
        rows = rows.filter(predicate)
        is_inbound = ~self.local.holds(rows["src_ip"]) & self.local.holds(rows["dst_ip"])
        return HostnameIndex.from_rows(mark_claims(rows, is_inbound.fill_null(False)))


def merge_aggregates(
    aggregates: Sequence[HourlyAggregate],
    since: float,
    local: LocalNetworks | None,
    assets: Assets,
    mac_observations: pl.DataFrame,
) -> MergedTraffic:
    """`local` is inferred if it is None. `mac_observations` have qualified addresses."""
    conversations = pl.concat(
        (a.conversations.groups.drop("origin_id") for a in aggregates), how="diagonal", rechunk=True
    )
    lookups = pl.concat(
        (a.lookups.groups.drop("origin_id") for a in aggregates), how="diagonal", rechunk=True
    )
    hostnames = pl.concat(conform_to_schema(a.hostnames, HOSTNAME_SCHEMA) for a in aggregates)
    if conversations.is_empty():
        raise InputError("there are no flows to work on")
    period = _find_period(conversations, lookups, since)
    if period.strays:
        clipped = period.clip_outliers("first", "last", "end")
        conversations, lookups = conversations.with_columns(clipped), lookups.with_columns(clipped)
    if local is None:
        logged = conversations.filter("logged") if conversations["logged"].any() else conversations
        local = infer_local_networks(logged)
    identity = HostIdentityMap.of(mac_observations, local, assets.by_address)
    details = pl.concat(aggregate.details for aggregate in aggregates)
    details = details.with_columns(period.clip_outliers("first", "last", "end"))
    conversations, lookups, details = (
        assets.merged(identity.map_endpoints(t, _FIRST)) for t in (conversations, lookups, details)
    )
    hostnames = identity.map_name_clients(hostnames).with_columns(assets.machine("src_ip"))
    conversations = _attach_earlier_names(conversations, lookups, hostnames)
    merged = MergedRows.from_groups(conversations, CONVERSATION_ATTRIBUTES)
    is_logged = pl.col("logged")
    is_superseded = ~is_logged & PAIR_KEY.is_in(PAIR_KEY.filter(is_logged).implode())
    hour_columns = (
        "src_ip",
        "dst_ip",
        "first",
        "minutes",
        "count",
        "packets",
        "reply_packets",
        "logged",
    )
    return MergedTraffic(
        period,
        local,
        identity,
        merged,
        MergedRows.from_groups(lookups, LOOKUP_ATTRIBUTES),
        hostnames,
        conversations.select(hour_columns),
        details,
        merged.rows.select(
            is_superseded if not merged.rows["logged"].all() else ~is_logged
        ).to_series(),
    )


def select_lookups_by_answer(lookups: pl.DataFrame, servers: pl.Series) -> pl.DataFrame:
    """Select the lookups whose answer has any of `servers`, in any zone."""
    addresses = servers.unique().cast(pl.String).str.replace("%.*", "").implode()
    answers = explode_answers(
        lookups.select(pl.col("answers").unique()).with_columns(text="answers")
    )
    matches = decode_text(answers).filter(pl.col("dst_ip").is_in(addresses))["text"]
    return lookups.filter(pl.col("answers").is_in(matches.unique().implode()))


def _find_period(conversations: pl.DataFrame, lookups: pl.DataFrame, since: float) -> Period:
    """Each group gives its first and last start, and the minutes between that had one."""
    columns = ("first", "last", "end", pl.col("count").cast(pl.Int64), "minutes", "hour")
    groups = pl.concat(rows.select(columns) for rows in (conversations, lookups))
    hours = groups.group_by("hour").agg(
        pl.min("first"), pl.max("last", "end"), pl.sum("count"), pl.col("minutes").bitwise_or()
    )
    minutes = explode_minutes(hours).with_columns(
        pl.col("time").clip("first", "last"), is_first=pl.col("hour").is_first_distinct()
    )
    starts = minutes.select(
        first="time", last="time", end="end", count=pl.col("count") * pl.col("is_first")
    )
    ends = hours.select(first="last", last="last", end="end", count=pl.col("count") * 0)
    return Period.from_time_ranges(pl.concat([starts, ends]), since)


def explode_minutes(hours: pl.DataFrame, step: int = 1) -> pl.DataFrame:
    """Repeat each row with `first` for each `step` of its `minutes`, whose start is `time`."""
    masks = np.uint64((1 << step) - 1) << np.arange(0, 60, step, dtype=np.uint64)
    rows, steps = np.nonzero(hours["minutes"].to_numpy()[:, None] & masks)
    return hours[pl.Series(rows)].with_columns(
        time=_FIRST // 3600 * 3600 + pl.Series(steps * step * 60.0)
    )


def _attach_earlier_names(
    conversations: pl.DataFrame, lookups: pl.DataFrame, hostnames: pl.DataFrame
) -> pl.DataFrame:
    """Name the groups for which their own hour had no lookup."""
    if lookups.is_empty() and hostnames.is_empty() and not conversations["name"].count():
        return conversations
    servers = conversations.filter(pl.col("name").is_null(), ~IS_LOOKUP)["dst_ip"]
    columns = ("src_ip", "name", "first", "last")
    exploded = explode_answers(
        select_lookups_by_answer(lookups, servers).select(*columns, "answers")
    )
    answers = pl.concat(
        [qualify_answers(exploded), hostnames.filter("is_answer").select(*columns, "dst_ip")]
    )
    answers = answers.drop_nulls("src_ip")
    answers = pl.concat(
        [answers, answers.filter(pl.col("last") > _FIRST).with_columns(first="last")]
    )
    return attach_nearest_names(
        attach_answer_names(conversations, answers, _FIRST), answers, _FIRST
    )
