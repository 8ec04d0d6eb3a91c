"""Hourly aggregates: the only form in which flows and events reach the analysis.

They depend on nothing but the records of their own address pair, so aggregates of any hours, files
and workers concatenate. Local networks, host identity and public lists are applied afterwards.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from stoutflow.flows.attempts import classify_flows, estimate_reply_packets
from stoutflow.flows.encoding import decode_text, encode_text, hash_codes
from stoutflow.flows.events import explode_answers
from stoutflow.flows.hostnames import (
    HOSTNAME_SCHEMA,
    IS_REQUEST,
    PAIR_KEY,
    add_unlogged_flows,
    assign_events,
    attach_answer_names,
    attach_nearest_names,
    attach_request_names,
    list_event_hostnames,
    list_lookup_hostnames,
    merge_hostname_rows,
)
from stoutflow.flows.schema import START_HOUR, START_SECONDS, conform_to_schema
from stoutflow.flows.sorting import Runs, argsort_by, hash_columns
from stoutflow.flows.zones import get_zone, qualify_addresses

# Increase it when a change gives other aggregates for the same records. States then rebuild theirs.
AGGREGATE_VERSION = 3
ENDPOINTS = ("src_ip", "dst_ip", "proto", "dst_port")
# A row of `conversations` sums the flows of one start hour that agree in all of these.
CONVERSATION_ATTRIBUTES = (
    *("name", "protocol", "name_source", "misplaced", "logged"),
    *("purpose", "failed", "visibility", "single_packet", "sampling", "src_local", "dst_local"),
)
LOOKUP_ATTRIBUTES = ("name", "query_type", "result", "answers", "answer_bytes")
SUMMED_COLUMNS = ("packets", "reply_packets", "sent", "received")
_HOUR = pl.col("hour")
_HOURLY_PAIR_KEY = hash_codes(PAIR_KEY, START_HOUR)


class FlowPartition(NamedTuple):
    """All flows, events and DNS answers of some address pairs."""

    flows: pl.DataFrame
    events: pl.DataFrame
    answers: pl.DataFrame  # `start`, `name`, the client, and as `dst_ip` one address of the answer

    def attach_names(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the named flows, with those that only events show, and the assigned events."""
        flows, events, answers = map(encode_text, self)
        flows, events = add_unlogged_flows(flows, assign_events(flows, events))
        flows = attach_answer_names(attach_request_names(flows, events), answers)
        return decode_text(attach_nearest_names(flows, answers)), decode_text(events)


class DeferredFrame(Protocol):
    def read(self) -> pl.DataFrame: ...


@dataclass(frozen=True)
class GroupedRows:
    """Groups with their totals, and the timing of the single rows in the order of the groups.

    Each group has `hour`, `count`, the `first` and `last` start, the latest `end`, the bit mask
    `minutes` of the minutes in which a row starts, and its first row's `origin_id`.
    """

    groups: pl.DataFrame
    timings: pl.DataFrame | DeferredFrame | None  # None once a state has expired them

    @classmethod
    def from_rows(
        cls, rows: pl.DataFrame, keys: Iterable[str], timings: Mapping[str, pl.Expr]
    ) -> GroupedRows:
        rows, keys = rows.with_columns(hour=START_HOUR), ["hour", *keys]
        sort_keys = rows.select(key=hash_columns(rows, keys), time=pl.col("start").to_physical())
        order = argsort_by(*sort_keys)
        runs = Runs(sort_keys.select("key")[order], "key")
        groups = rows.select(*keys, "origin_id").rechunk()[order[runs.starts]]
        items = rows.select(time=START_SECONDS, src_port="src_port", **timings).rechunk()[order]
        # The copy releases the text buffer of all the other rows' ids.
        groups = groups.with_columns(pl.col("origin_id") + "", count=pl.Series(runs.lengths))
        return cls(_compute_totals(groups, items), items.drop("last_input", strict=False))

    def read_timings(self) -> pl.DataFrame:
        """Return the single rows with the index of their `group`.

        Expired rows are estimated: evenly spaced between each group's first and last start.
        """
        counts = self.groups["count"].to_numpy()
        indices = pl.Series("group", np.repeat(np.arange(len(counts), dtype=np.uint32), counts))
        if self.timings is not None:
            rows = self.timings if isinstance(self.timings, pl.DataFrame) else self.timings.read()
            return rows.with_columns(indices)
        offsets = np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)
        progress = pl.Series(offsets) / (pl.col("count") - 1).clip(1)
        is_last = pl.Series(offsets) == pl.col("count") - 1
        return self.groups[indices].select(
            indices,
            *(pl.col(name) // pl.col("count") for name in SUMMED_COLUMNS if name in self.groups),
            time=pl.col("first") + (pl.col("last") - pl.col("first")) * progress,
            src_port=pl.lit(None, pl.UInt16),
            duration=(pl.col("end") - pl.col("last")) * is_last,
        )

    def filter_groups(self, predicate: pl.Expr) -> GroupedRows:
        mask = self.groups.select(predicate).to_series()
        if mask.all():
            return self
        if self.timings is None:
            return GroupedRows(self.groups.filter(mask), None)
        rows = self.read_timings()
        kept_rows = rows.filter(mask.gather(rows["group"])).drop("group")
        return GroupedRows(self.groups.filter(mask), kept_rows)

    def split(self, key: pl.Expr) -> dict[int, GroupedRows]:
        groups = self.groups.with_columns(key=key)
        parts = groups.partition_by("key", as_dict=True, include_key=False)
        if self.timings is None:
            return {value: GroupedRows(part, None) for (value,), part in parts.items()}
        rows = self.read_timings()
        rows = rows.with_columns(groups["key"].gather(rows["group"])).drop("group")
        timings = rows.partition_by("key", as_dict=True, include_key=False)
        return {value: GroupedRows(part, timings[value,]) for (value,), part in parts.items()}

    def select_spans(self, spans: Sequence[tuple[float, float]]) -> GroupedRows:
        """Keep the rows that overlap any of `spans`. Without timings, keep whole groups."""
        first, last = pl.col("first"), pl.col("last")
        is_contained = pl.any_horizontal(
            (first >= since) & (last < until) for since, until in spans
        )
        if self.groups.select(is_contained.all()).item():
            return self
        if self.timings is None:
            return self.filter_groups(overlaps_spans(first, pl.col("end"), spans))
        rows, time = self.read_timings(), pl.col("time")
        rows = rows.filter(
            overlaps_spans(time, time + (pl.col("duration") if "duration" in rows else 0), spans)
        )
        runs = Runs(rows, "group")
        groups = self.groups[rows["group"].gather(runs.starts)]
        groups = groups.with_columns(count=pl.Series(runs.lengths))
        return GroupedRows(_compute_totals(groups, rows), rows.drop("group"))

    @classmethod
    def concat(cls, parts: list[GroupedRows]) -> GroupedRows:
        timings = [part.read_timings().drop("group") for part in parts if part.timings is not None]
        groups = pl.concat(part.groups for part in parts)
        return cls(groups, pl.concat(timings) if len(timings) == len(parts) else None)


def overlaps_spans(start: pl.Expr, end: pl.Expr, spans: Sequence[tuple[float, float]]) -> pl.Expr:
    return pl.any_horizontal(
        False, *(((start >= since) | (end > since)) & (start < until) for since, until in spans)
    )


def _compute_totals(groups: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the totals of `rows`, which are sorted by group and then by time."""
    counts = groups["count"].to_numpy()
    starts, times = counts.cumsum() - counts, rows["time"].to_numpy()
    durations = rows["duration"].to_numpy() if "duration" in rows else 0.0
    minutes = np.uint64(1) << (np.floor(times / 60).astype(np.int64) % 60).view(np.uint64)
    totals = {
        "first": times[starts],
        "last": times[starts + counts - 1],
        "end": np.maximum.reduceat(times + durations, starts),
        "minutes": np.bitwise_or.reduceat(minutes, starts),
    }
    if "duration" in rows:
        totals["longest"] = np.maximum.reduceat(durations, starts)
        totals |= {name: np.add.reduceat(rows[name].to_numpy(), starts) for name in SUMMED_COLUMNS}
    if "last_input" in rows:
        totals["last_input"] = np.maximum.reduceat(rows["last_input"].to_numpy(), starts)
    return groups.with_columns(pl.Series(name, values) for name, values in totals.items())


@dataclass(frozen=True)
class HourlyAggregate:
    conversations: GroupedRows  # `last_input` is the time of the last record or event in a group
    lookups: GroupedRows
    hostnames: pl.DataFrame  # HOSTNAME_SCHEMA and `hour`, for what the other two do not show
    details: pl.DataFrame  # groups of the events that have `details`, by `kind` and `name` too

    @classmethod
    def from_partition(cls, partition: FlowPartition) -> HourlyAggregate:
        flows, events, answers = partition
        flows, events = add_unlogged_flows(flows, assign_events(flows, events), _HOURLY_PAIR_KEY)
        flows = attach_request_names(flows, events)
        # Flows whose lookup was in an earlier hour are named when the hours are merged.
        flows = classify_flows(attach_answer_names(flows, answers, scope=_HOURLY_PAIR_KEY))
        timings = {
            "duration": pl.col("duration").fill_null(0),
            "packets": pl.col("packets").fill_null(0),
            "reply_packets": estimate_reply_packets(),
            "sent": pl.col("sent"),
            "received": pl.col("received"),
            "requests": pl.col("requests"),
            "last_input": pl.max_horizontal(START_SECONDS, "last_record", "last_event"),
        }
        is_flow_name = pl.col("name").eq_missing(flows["name"].gather(events["row"])) & IS_REQUEST
        is_represented = is_flow_name | pl.col("kind").eq_missing("dns")
        others = events.filter(~is_represented | pl.col("process").is_not_null())
        hostnames = list_event_hostnames(others)
        hour = (pl.col("first") // 3600).cast(pl.Int32)
        detailed = events.drop_nulls("details")
        return cls(
            GroupedRows.from_rows(flows, (*ENDPOINTS, *CONVERSATION_ATTRIBUTES), timings),
            GroupedRows.from_rows(select_lookups(events), (*ENDPOINTS, *LOOKUP_ATTRIBUTES), {}),
            merge_hostname_rows(hostnames.with_columns(hour=hour), "hour"),
            GroupedRows.from_rows(detailed, (*ENDPOINTS, "kind", "name", "details"), {}).groups,
        )

    @classmethod
    def concat(cls, parts: list[HourlyAggregate]) -> HourlyAggregate:
        return cls(
            GroupedRows.concat([part.conversations for part in parts]),
            GroupedRows.concat([part.lookups for part in parts]),
            pl.concat((part.hostnames for part in parts), how="diagonal"),
            pl.concat(part.details for part in parts),
        )

    @property
    def tables(self) -> tuple[pl.DataFrame, ...]:
        return self.conversations.groups, self.lookups.groups, self.hostnames, self.details

    @property
    def row_count(self) -> int:
        return sum(int(rows.groups["count"].sum()) for rows in (self.conversations, self.lookups))

    @property
    def group_count(self) -> int:
        return sum(map(len, self.tables))

    def list_hours(self) -> pl.Series:
        return pl.concat(table["hour"].unique() for table in self.tables).unique().sort()

    def filter_groups(self, predicate: pl.Expr) -> HourlyAggregate:
        """`predicate` may read `hour`, `src_ip`, `dst_ip` and `name`."""
        return HourlyAggregate(
            self.conversations.filter_groups(predicate),
            self.lookups.filter_groups(predicate),
            self.hostnames.filter(predicate),
            self.details.filter(predicate),
        )

    def map_timings(
        self, convert: Callable[[pl.DataFrame], DeferredFrame | pl.DataFrame | None]
    ) -> HourlyAggregate:
        def convert_rows(rows: GroupedRows) -> GroupedRows:
            is_loaded = isinstance(rows.timings, pl.DataFrame)
            return replace(rows, timings=convert(rows.timings)) if is_loaded else rows  # type: ignore[arg-type]

        return replace(
            self, conversations=convert_rows(self.conversations), lookups=convert_rows(self.lookups)
        )

    def split(self, key: pl.Expr) -> dict[int, HourlyAggregate]:
        """`key` may read `hour`."""
        empty = self.filter_groups(pl.col("hour").is_null())
        conversations, lookups = self.conversations.split(key), self.lookups.split(key)
        hostnames, details = (
            GroupedRows(rows, None).split(key) for rows in (self.hostnames, self.details)
        )
        return {
            value: HourlyAggregate(
                conversations.get(value, empty.conversations),
                lookups.get(value, empty.lookups),
                hostnames[value].groups if value in hostnames else empty.hostnames,
                details[value].groups if value in details else empty.details,
            )
            for value in {*conversations, *lookups, *hostnames, *details}
        }

    def select_spans(self, spans: Sequence[tuple[float, float]]) -> HourlyAggregate:
        """Keep what overlaps any of `spans`, and the answers of earlier lookups for naming."""
        since, until = min(spans)[0], max(end for _, end in spans)
        earlier = self.lookups.groups.filter(pl.col("first") < since).drop_nulls("answers")
        answers = list_answer_hostnames(earlier.with_columns(pl.col("last").clip(None, since - 1)))
        # Zeek logs a certificate once a day, however many connections use it.
        is_earlier_certificate = (pl.col("kind") == "certificate") & (pl.col("first") < since)
        is_needed = pl.col("is_answer") | (pl.col("last") >= since)
        return HourlyAggregate(
            self.conversations.select_spans(spans),
            self.lookups.select_spans(spans),
            pl.concat(
                [self.hostnames.filter(pl.col("first") < until, is_needed), answers], how="diagonal"
            ),
            self.details.filter(
                overlaps_spans(pl.col("first"), pl.col("last"), spans) | is_earlier_certificate
            ),
        )

    def drop_names(self) -> HourlyAggregate:
        """Return it as if no events had been read."""
        flows = self.conversations.filter_groups(pl.col("logged"))
        cleared = (
            flows.groups[name].clear(flows.groups.height)
            for name in ("name", "protocol", "name_source")
        )
        conversations = replace(flows, groups=flows.groups.with_columns(cleared))
        return HourlyAggregate(
            conversations,
            self.lookups.filter_groups(_HOUR.is_null()),
            self.hostnames.clear(),
            self.details.clear(),
        )


def select_lookups(events: pl.DataFrame) -> pl.DataFrame:
    """Select the DNS events, without the queries whose reply is a separate event."""
    lookups = events.filter(kind="dns")
    is_query = pl.col("result") == "asked"
    if not lookups.select(is_query.any()).item():
        return lookups
    exchange = hash_codes(_HOURLY_PAIR_KEY, "src_port", "dst_port", "name", "query_type")
    exchanges = lookups.select(key=exchange, is_query=is_query)
    has_reply = pl.col("key").is_in(pl.col("key").filter(~pl.col("is_query")).implode())
    return lookups.filter(exchanges.select(~(pl.col("is_query") & has_reply)).to_series())


def list_answers(events: pl.DataFrame) -> pl.DataFrame:
    """Return the `answers` table of a FlowPartition, with the columns that give its zone."""
    return explode_answers(events.select("start", "src_ip", "name", "answers", "sensor", "zone"))


def list_request_hostnames(conversations: pl.DataFrame) -> pl.DataFrame:
    """Convert the groups that gave their server's name to HOSTNAME_SCHEMA."""
    is_request = (pl.col("name_source") == "name") | (pl.col("protocol") == "connect")
    requests = conversations.filter(is_request, pl.col("protocol") != "dns").drop_nulls("name")
    return conform_to_schema(
        requests.drop("dst_port").with_columns(
            is_answer=False, is_claim=pl.col("protocol") == "http"
        ),
        HOSTNAME_SCHEMA,
    )


def list_answer_hostnames(lookups: pl.DataFrame) -> pl.DataFrame:
    """Apply `list_lookup_hostnames`. A private address in an answer is in the client's zone."""
    return qualify_answers(list_lookup_hostnames(lookups))


def qualify_answers(rows: pl.DataFrame) -> pl.DataFrame:
    zone = get_zone(pl.col("src_ip"))
    has_zones = rows.select(pl.col("src_ip").unique()).select(zone.count()).item()
    return qualify_addresses(rows, zone, "dst_ip") if has_zones else rows
