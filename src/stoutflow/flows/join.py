"""Joining records into flows: replies are paired with requests, and segments are merged.

Like the direction rule, this reads no duration or size except to detect a duplicate, so padding
cannot change which flows exist.
"""

from collections.abc import Callable
from datetime import timedelta

import numpy as np
import polars as pl

from stoutflow.flows.direction import (
    IS_ICMP,
    IS_TCP,
    compute_direction_confidence,
    get_icmp_request_type,
    has_sent_flag,
    swap_endpoints,
)
from stoutflow.flows.duplicates import drop_duplicate_records
from stoutflow.flows.encoding import decode_text, encode_text, get_code
from stoutflow.flows.ledger import JoinStatistics
from stoutflow.flows.schema import (
    ACK,
    FIN,
    FLOW_SCHEMA,
    OUTCOME,
    ROW_INDEX,
    ROW_INDICES,
    RST,
    START_SECONDS,
    SYN,
    select_case,
)
from stoutflow.flows.sorting import Runs, argsort_by, is_repeated, is_value_change, sort_by_keys

# Exporters split a long connection at least hourly, and a segment starts with the next packet.
_MAX_SEGMENT_GAP = timedelta(hours=2)
# Zeek ends a UDP or ICMP flow after 60 idle seconds. Joining across more would hide a beacon.
_DATAGRAM_TIMEOUT = pl.duration(seconds=60)
# Linux waits up to 64 s before its last SYN.
_MAX_RETRY_GAP = pl.duration(seconds=65)
_MIN_CONNECTION_COUNT = 3  # on one port, to show that it is a server's

# Beside the flow table: the start of the last record, the sampling rate and the local flags.
JOIN_COLUMNS = ("last_record", "sampling", "src_local", "dst_local")
_FIVE_TUPLE = ("src_ip", "src_port", "dst_ip", "dst_port", "proto")
_COUNTERS = ("packets", "src_packets", "dst_packets", "src_bytes", "dst_bytes")
_FLAGS = ("src_flags", "dst_flags")
_START, _CONFIDENCE = pl.col("start"), pl.col("confidence")


def join_records(records: pl.DataFrame) -> pl.DataFrame:
    """Return the flows, in no particular order, of all the records of some address pairs.

    Descriptive columns that the records lack (label with family, states, ToS) are omitted.
    """
    flows = join_and_count(encode_text(records))[0]
    return decode_text(flows.select(name for name in FLOW_SCHEMA if name in records))


def join_and_count(records: pl.DataFrame) -> tuple[pl.DataFrame, JoinStatistics]:
    """Join encoded records. The flows also have JOIN_COLUMNS, and ROW_INDICES if traced."""
    records, is_finished = (
        records.with_columns(last_record=START_SECONDS),
        records["outcome"].is_not_null(),
    )
    columns = [name for name in (*FLOW_SCHEMA, *JOIN_COLUMNS) if name in records]
    finished, unjoined = records.filter(is_finished), records.filter(~is_finished)
    unjoined = unjoined.with_columns(
        key=hash_five_tuple(), confidence=compute_direction_confidence()
    )
    has_neighbour = _has_neighbour(unjoined)
    single = unjoined.select(*columns, *_FLAGS, "confidence", f"^{ROW_INDEX}$").filter(
        ~has_neighbour
    )
    single = swap_endpoints(single, _CONFIDENCE < 0)
    oriented = _orient_runs(unjoined.filter(has_neighbour))
    segments = _number_flows(drop_duplicate_records(oriented))
    merged = _merge_segments(segments)
    if ROW_INDEX in records:
        columns.append(ROW_INDICES)
        row_indices = pl.concat_list(ROW_INDEX).alias(ROW_INDICES)
        finished, single = finished.with_columns(row_indices), single.with_columns(row_indices)
        merged = merged.with_columns(_list_row_indices(oriented, segments))
    joined = pl.concat(
        (flows.select(*columns, *_FLAGS) for flows in (single, merged)), rechunk=True
    )
    rates = pl.concat([rows["sampling"] for rows in (finished, single, segments)])
    max_rate = rates.to_frame().max().item() or 0
    statistics = JoinStatistics(
        records.height - len(rates), len(rates), rates.count(), max_rate, unjoined["one_way"].any()
    )
    flows = joined.with_columns(outcome=_compute_outcome()).select(columns)
    return pl.concat([finished.select(columns), flows], rechunk=bool(finished.height)), statistics


def hash_address_pair(get_address: Callable[[str], pl.Expr] = pl.col) -> pl.Expr:
    """Return a key that all records between two machines share, in either direction."""
    return get_address("src_ip").hash() + get_address("dst_ip").hash()


def hash_five_tuple() -> pl.Expr:
    """Return a key that all records on one five-tuple share, in either direction."""

    def hash_endpoint(end: str) -> pl.Expr:
        port = pl.when(IS_ICMP).then(get_icmp_request_type()).otherwise(f"{end}_port")
        return (get_code(f"{end}_ip") * (1 << 16) + port.fill_null(0)).hash()

    return hash_endpoint("src") + hash_endpoint("dst") + get_code("proto")


def _has_neighbour(records: pl.DataFrame) -> pl.Series:
    """Whether another record has the same `key` within _MAX_SEGMENT_GAP. Most have none."""
    indices = is_repeated(records["key"]).arg_true()
    keys, starts = records["key"].gather(indices), records["start"].to_physical().gather(indices)
    order, result = argsort_by(keys, starts), np.zeros(records.height, np.bool_)
    key_steps, gaps = (np.diff(column.to_numpy().take(order)) for column in (keys, starts))
    pairs = np.flatnonzero(
        (key_steps == 0) & (gaps <= _MAX_SEGMENT_GAP // timedelta(microseconds=1))
    )
    result[indices.to_numpy()[order[np.concatenate([pairs, pairs + 1])]]] = True
    return pl.Series(result)


def _orient_runs(records: pl.DataFrame) -> pl.DataFrame:
    """Sort into runs on one five-tuple, each with the client of its most confident record."""
    src_port, dst_port, from_lower = pl.col("src_port"), pl.col("dst_port"), pl.col("from_lower")
    by_port = pl.when(~IS_ICMP & (src_port != dst_port)).then(src_port < dst_port)
    rows = records.select(
        *_FIVE_TUPLE, "key", "start", "confidence", "one_way", "coarse", "src_flags",
        from_lower=by_port.otherwise(pl.col("src_ip") < pl.col("dst_ip")),
    ).with_row_index("record")  # fmt: skip
    # With equal confidence the first sender is the client; in the same instant, the higher port.
    rows = sort_by_keys(rows, "key", _START.dt.epoch("us") * 2 + from_lower)
    rows = rows.with_columns(
        run=(is_value_change("key") | (_START.diff() > _MAX_SEGMENT_GAP)).cum_sum()
    )
    rows = rows.with_columns(confidence=_resolve_ties_by_port_reuse(rows))
    runs, is_lower_client = (
        Runs(rows, "run"),
        rows.select(from_lower ^ (_CONFIDENCE < 0)).to_series(),
    )
    is_lower_client = is_lower_client.gather(
        np.repeat(runs.argmax(_CONFIDENCE.abs()), runs.lengths)
    )
    rows = rows.select(
        "record", "run", "start", "src_flags", backward=from_lower != is_lower_client
    )
    # In one instant a request precedes its reply, and an opening precedes a later segment.
    instant = (is_value_change("run") | is_value_change("start")).cum_sum().cast(pl.Int64)
    position = (instant * 2 + pl.col("backward")) * 2 + ~has_sent_flag("src", SYN)
    rows = sort_by_keys(rows, position * 256 + pl.col("src_flags").fill_null(0))
    ordered = records.drop("key", "confidence")[rows["record"]].hstack(
        rows.select("run", "backward")
    )
    return swap_endpoints(ordered, pl.col("backward"))


def _resolve_ties_by_port_reuse(records: pl.DataFrame) -> pl.Series:
    """Return `confidence`, using the pair's other connections where even the times tie.

    A server keeps its port while its client's changes, however high an attacker sets it.
    """
    from_lower = pl.col("from_lower")
    rows = records.with_row_index().filter(pl.col("one_way") & (_CONFIDENCE == 0))
    if rows.is_empty():
        return records["confidence"]
    lag = (_START.filter(from_lower).min() - _START.filter(~from_lower).min()).over("run")
    rows = rows.filter((lag == timedelta()) | (lag.is_not_null() & pl.col("coarse")))
    is_src_reused, is_dst_reused = (
        pl.n_unique("key").over("src_ip", "dst_ip", "proto", port) >= _MIN_CONNECTION_COUNT
        for port in ("src_port", "dst_port")
    )
    confidences = rows.select(is_dst_reused.cast(pl.Int8) - is_src_reused.cast(pl.Int8)).to_series()
    return records["confidence"].clone().scatter(rows["index"], confidences)


def _number_flows(records: pl.DataFrame) -> pl.DataFrame:
    """Split each run where a new connection begins. A one-way reply never begins one."""
    is_request = ~(pl.col("one_way") & pl.col("backward"))

    def get_previous(value: pl.Expr) -> pl.Expr:
        """Return `value` of the previous request."""
        return pl.when(is_request).then(value).forward_fill().shift()

    follows_request = get_previous(pl.col("run")) == pl.col("run")
    gap = _START - get_previous(_START)
    never_connected = has_sent_flag("src", SYN) & ~has_sent_flag("src", ACK)
    is_retry = get_previous(never_connected) & (gap <= _MAX_RETRY_GAP)
    is_opening = has_sent_flag("src", SYN) | (pl.col("opened") & pl.col("src_flags").is_null())
    # Records of a steady stream are an aggregation interval apart, give or take a few seconds.
    timeout = pl.when("coarse").then(2 * _DATAGRAM_TIMEOUT).otherwise(_DATAGRAM_TIMEOUT)
    is_first = pl.when(IS_TCP).then(is_opening & ~is_retry).otherwise(gap > timeout)
    # A firewall that reports no creations shows a reused port by the connection's id.
    has_new_id = pl.col("opened") & (pl.col("origin_id") != get_previous(pl.col("origin_id")))
    is_first &= is_request & follows_request & (~pl.col("continues") | has_new_id)
    return records.with_columns(flow=(is_value_change("run") | is_first.fill_null(False)).cum_sum())


def _list_row_indices(records: pl.DataFrame, segments: pl.DataFrame) -> pl.Series:
    """Return ROW_INDICES for each flow of `segments`. A duplicate goes with the nearest of them."""
    duplicates = records.join(segments, on=ROW_INDEX, how="anti").sort("start")
    originals = segments.sort("start", maintain_order=True)
    by_id, by_time = (
        duplicates.join_asof(
            originals.select(*keys, "start", "flow"),
            on="start",
            by=keys,
            strategy="nearest",
            check_sortedness=False,
        )["flow"]
        for keys in (["run", "origin_id"], ["run"])
    )
    duplicates = duplicates.select(ROW_INDEX).with_columns(flow=by_id.fill_null(by_time))
    flows = (
        pl.concat([segments.select(ROW_INDEX, "flow"), duplicates]).group_by("flow").agg(ROW_INDEX)
    )
    return flows.sort("flow")[ROW_INDEX].alias(ROW_INDICES)


def _merge_segments(records: pl.DataFrame) -> pl.DataFrame:
    """Give each flow its first record's description, and all its records' counters and flags."""
    flow_start = pl.when(is_value_change("flow")).then(_START).forward_fill()
    end = (_START - flow_start).dt.total_microseconds() / 1e6 + pl.col("duration")
    runs = Runs(records, "flow")
    totals = [
        *(runs.reduce(np.add, name) for name in _COUNTERS),
        *(runs.reduce(np.bitwise_or, name) for name in _FLAGS),
        *(
            runs.reduce(np.maximum, name)
            for name in ("sampling", "last_record", "dst_tos")
            if name in records
        ),
        runs.reduce(np.maximum, end).round(6).alias("duration"),
    ]
    names = {*FLOW_SCHEMA, *JOIN_COLUMNS}.intersection(records.columns) - {
        total.name for total in totals
    }
    flows = runs.first(*names).hstack(totals)
    if "label" in records:
        # A flow is malicious if any segment is, and takes that segment's family.
        worst = runs.argmax((pl.col("label").to_physical() + 1).fill_null(0))
        flows = flows.with_columns(records.select("label", "family")[worst])
    return flows


def _compute_outcome() -> pl.Expr:
    has_request, has_reply = pl.col("src_bytes") > 0, pl.col("dst_bytes") > 0
    # A client that acknowledges was answered, even if this sensor saw only one direction.
    is_one_sided = ~has_request | (IS_TCP & ~has_reply & has_sent_flag("src", ACK))
    is_one_sided |= ~has_reply & pl.col("sampling").is_not_null()  # a sample misses most replies
    never_connected = has_sent_flag("src", SYN) & ~has_sent_flag("src", ACK)
    cases = {
        "unknown": is_one_sided,
        "unanswered": ~has_reply,
        "refused": IS_TCP
        & never_connected
        & has_sent_flag("dst", RST)
        & ~has_sent_flag("dst", SYN),
        "reset": IS_TCP & (has_sent_flag("src", RST) | has_sent_flag("dst", RST)),
        "closed": IS_TCP & (has_sent_flag("src", FIN) | has_sent_flag("dst", FIN)),
        "open": ~IS_TCP | pl.col("src_flags").is_not_null(),
    }
    return select_case(OUTCOME, cases, "unknown")
