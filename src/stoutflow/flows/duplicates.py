"""Duplicates: rows that were read twice, and records of packets that another record counts too.

Each rule for records looks at one five-tuple. Sizes and durations only show whether two records
count the same packets, and true duplicates of a padded flow are padded identically.
"""

import polars as pl

from stoutflow.flows.direction import IS_ICMP, IS_TCP, has_sent_flag
from stoutflow.flows.encoding import hash_codes
from stoutflow.flows.schema import (
    ACK,
    DESCRIPTIONS,
    END_SECONDS,
    HOST_HINTS,
    LABELS,
    START_SECONDS,
    SYN,
)
from stoutflow.flows.sorting import argsort_by, is_repeated, is_value_change, sort_by_keys

_MAX_CLOCK_SKEW_SECONDS = 5.0  # between two observers that are known to be distinct
_AGGREGATION_SECONDS = 60.0  # further skew where each rounds to its own aggregation intervals
# Without distinct observers, a duplicate must arrive sooner than a retry can: Windows repeats a SYN
# after 0.5 s, and a ping may follow at once. A port that completed a handshake stays unused longer.
_MIN_RETRY_SECONDS, _MIN_PING_SECONDS, _MIN_REUSE_SECONDS = 0.25, 0.001, 1.5
_MAX_COPY_COUNT = 4  # more identical records at one observer are a flood
_ICMP_ERROR_TYPES = [1, 2, 3, 4, 5, 11, 12]
_MAX_ROUNDING_SECONDS = 1.0  # by which two logs may differ on one connection's start

_METADATA = ("source", "sensor", "observer", "interim", *LABELS, *DESCRIPTIONS, *HOST_HINTS)
_BYTES, _FLAGS = ("src_bytes", "dst_bytes"), ("src_flags", "dst_flags")
_SIZE = pl.sum_horizontal(_BYTES)
_ROW, _TIME, _END = pl.col("row"), pl.col("time"), pl.col("end")
_COMPARED_COLUMNS = (
    *("run", "proto", "src_port", "origin_id", "packets", *_BYTES, *_FLAGS, "backward"),
    *("one_way", "opened", "continues", "totals", "sampling", "observer", "coarse"),
)


def drop_reimported_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the records or events that another file, or another reading of a file, also gave.

    Identical rows of one `source` are distinct. Of the sources that have such rows, the one with
    the most keeps them all, so applying this again after adding further sources is safe.
    """
    if "source" not in rows or rows["source"].min() == rows["source"].max():
        return rows
    # Few rows of different sources share a start and a port, which is far cheaper to test.
    key = pl.col("start").to_physical() * 8191 + pl.col("src_port").fill_null(0)
    keys = rows.select("source", key=key.hash() // (1 << 24))
    is_shared = ~is_value_change("key") & is_value_change("source")
    shared_keys = keys[argsort_by(keys["key"])].filter(is_shared)["key"]
    if shared_keys.is_empty():
        return rows
    content = hash_codes(*(name for name in rows.columns if name not in _METADATA))
    rank = pl.col("observer") if "observer" in rows else pl.lit(0)
    candidates = rows.with_row_index().filter(keys["key"].is_in(shared_keys.implode()))
    candidates = candidates.select("index", "source", content=content, rank=rank)
    counts = candidates.group_by("content", "source").agg(pl.len(), pl.min("rank"))
    ranked = counts.sort("len", "rank", "source", descending=[True, False, False])
    winners = ranked.unique("content", keep="first")
    dropped = candidates.join(winners, on=["content", "source"], how="anti")["index"]
    return rows.filter(pl.repeat(True, rows.height, eager=True).scatter(dropped, False))


def drop_duplicate_records(records: pl.DataFrame) -> pl.DataFrame:
    """`records` have the client as `src`, and are in time order within each `run`."""
    rows = records.select(*_COMPARED_COLUMNS, time=START_SECONDS, end=END_SECONDS).with_row_index(
        "row"
    )
    for find in (
        _find_superseded_totals,
        _find_exact_repeats,
        _find_near_repeats,
        _find_covered_records,
    ):
        if len(duplicates := find(rows)):
            rows = rows.filter(~_ROW.is_in(duplicates.implode()))
    return records if rows.height == records.height else records[rows["row"]]


def _find_superseded_totals(rows: pl.DataFrame) -> pl.Series:
    """The greatest running total of a connection replaces all its records."""
    if not rows["totals"].any():
        return rows["row"].clear()
    is_total, has_no_id = pl.col("totals").fill_null(False), pl.col("origin_id").is_null()
    rows = _select_matching(
        rows.filter(_SIZE > 0), "origin_id", pl.col("one_way") & pl.col("backward")
    )
    is_later = _TIME.diff() > pl.when(has_no_id).then(0).otherwise(_MAX_ROUNDING_SECONDS)
    rows = _number_groups(rows, is_later & (has_no_id | ~pl.col("continues")))
    rows = rows.sort("group", is_total, _SIZE, "end", *_FLAGS)
    # A teardown that counts less than an update is one more delta.
    includes_all = pl.all_horizontal(pl.last(name) >= pl.max(name) for name in _BYTES)
    is_superseded = is_total | (is_total.last() & includes_all).over("group")
    return rows.filter(is_superseded, ~pl.col("group").is_last_distinct())["row"]


def _find_exact_repeats(rows: pl.DataFrame) -> pl.Series:
    """Find a record that was exported twice, as in a datagram that arrived twice."""
    matches = _select_matching(_select_close(rows, 0), "time", "end", "origin_id", *_BYTES, *_FLAGS)
    # Without an id, the packets of a flood within one tick of a coarse clock are identical.
    is_no_flood = pl.col("origin_id").is_not_null() | (pl.len().over("match") <= _MAX_COPY_COUNT)
    return _confirm_duplicates(matches.filter(is_no_flood, ~is_value_change("match")), rows)


def _find_near_repeats(rows: pl.DataFrame) -> pl.Series:
    """Find the duplicates from two observation points that the log does not distinguish."""
    is_connected = pl.any_horizontal(
        has_sent_flag(end, SYN) & has_sent_flag(end, ACK) for end in ("src", "dst")
    )
    tolerance = (
        pl.when(IS_ICMP)
        .then(_MIN_PING_SECONDS)
        .when(is_connected & (pl.col("packets") > 2))
        .then(_MIN_REUSE_SECONDS)
        .otherwise(_MIN_RETRY_SECONDS)
    )
    matches = _select_matching(
        _select_close(rows, _MIN_REUSE_SECONDS),
        "observer",
        "packets",
        *_BYTES,
        *_FLAGS,
        "continues",
    )
    matches = _number_groups(matches, _TIME.diff() > tolerance)
    spread = pl.max_horizontal(_TIME.max() - _TIME.min(), _END.max() - _END.min()).over("group")
    is_no_flood = pl.len().over("group") <= _MAX_COPY_COUNT
    return _confirm_duplicates(
        matches.filter(is_no_flood, spread <= tolerance, ~is_value_change("group")), rows
    )


def _confirm_duplicates(candidates: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Some exporters write a record for each ping and each packet after a FIN, and those repeat.

    Such a record is a duplicate only if the rest of its run was observed twice too.
    """
    is_single_packet = pl.col("packets").eq_missing(1) & pl.col("origin_id").is_null()
    has_no_syn = IS_TCP & ~has_sent_flag("src", SYN) & ~has_sent_flag("dst", SYN)
    is_ambiguous = is_single_packet & (IS_ICMP | has_no_syn)
    if not candidates.select(is_ambiguous.any()).item():
        return candidates["row"]
    candidates = candidates.join(rows.group_by("run").len("records"), on="run")
    # Errors come in bursts, which a clock of whole seconds makes identical.
    is_burst = (
        IS_ICMP & pl.col("src_port").is_in(_ICMP_ERROR_TYPES).fill_null(False) & (_TIME % 1 == 0)
    )
    is_run_doubled = (2 * pl.len() >= pl.first("records")).over("run") & ~is_burst
    return candidates.filter((~is_ambiguous).any().over("run") | is_run_doubled)["row"]


def _find_covered_records(rows: pl.DataFrame) -> pl.Series:
    """Where several observers saw one direction at one time, only the best one's records count.

    Their counts may differ: they lose other packets, count other layers, and split at other times.
    """
    observer = pl.col("observer")
    rows = rows.with_columns(observer.fill_null(0))
    has_other_observer = ~is_value_change("run") & is_value_change("observer")
    rows = rows.filter(pl.col("run").is_in(pl.col("run").filter(has_other_observer).implode()))
    if rows.is_empty():
        return rows["row"]
    has_request, has_reply = ((pl.col(name) > 0).fill_null(False) for name in _BYTES)
    # Unsampled traffic is best, then both directions, then one, and then no sizes at all.
    penalty = 3 * pl.col("sampling").is_not_null().cast(pl.Int64) + ~(has_request & has_reply)
    rows = rows.with_columns(rank=(penalty + pl.col("src_bytes").is_null()) * (1 << 32) + observer)
    requests, replies = rows.filter(has_request | ~has_reply), rows.filter(has_reply)
    uncovered = pl.concat([_find_uncovered(requests, "src"), _find_uncovered(replies, "dst")])
    return rows.filter(~_ROW.is_in(uncovered.implode()))["row"]


def _find_uncovered(rows: pl.DataFrame, end: str) -> pl.Series:
    """Among the records in which `end` sent, find those that the best observer does not cover."""
    is_opening = has_sent_flag(end, SYN) | (pl.col("opened") & ~pl.col("continues"))
    # A continuation never begins a flow, so reading a duration for it cannot change which exist.
    rows = rows.with_columns(match="run", is_continuation=IS_TCP & ~is_opening)
    skew = _MAX_CLOCK_SKEW_SECONDS + _AGGREGATION_SECONDS * pl.col("coarse").fill_null(False)
    rows = _number_groups(rows, (_TIME.diff() > skew) & ~pl.col("is_continuation"))
    rows = rows.with_columns(is_best=pl.col("observer") == pl.min("rank").over("group") % (1 << 32))
    group, start, stop = (pl.when("is_best").then(name) for name in ("group", "time", "end"))
    covered_until = (
        pl.when("is_continuation").then(stop.forward_fill()).otherwise(start.forward_fill())
    )
    follows_best = (group.forward_fill() == pl.col("group")) & (covered_until + skew >= _TIME)
    precedes_best = (group.backward_fill() == pl.col("group")) & (
        start.backward_fill() - skew <= _TIME
    )
    return rows.filter(pl.col("is_best") | ~(follows_best | precedes_best).fill_null(False))["row"]


def _select_close(rows: pl.DataFrame, seconds: float) -> pl.DataFrame:
    """Select the records within `seconds` of another, except a single tap's (no observer)."""
    is_close = ~is_value_change("run") & (_TIME.diff() <= seconds)
    return rows.filter(is_close | is_close.shift(-1), pl.col("observer").is_not_null())


def _select_matching(rows: pl.DataFrame, *values: str | pl.Expr) -> pl.DataFrame:
    """Select the records that share `values` with another of their run, sorted by `match`."""
    rows = rows.with_columns(match=pl.struct("run", *values).hash())
    return sort_by_keys(rows.filter(is_repeated(rows["match"])), "match")


def _number_groups(rows: pl.DataFrame, is_boundary: pl.Expr) -> pl.DataFrame:
    return rows.with_columns(
        group=(is_value_change("match") | is_boundary.fill_null(False)).cum_sum()
    )
