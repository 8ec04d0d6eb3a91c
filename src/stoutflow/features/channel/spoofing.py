"""Floods from spoofed addresses, whose sources must not count as hosts."""

import polars as pl

from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.attempts import MAX_SYN_BYTES
from stoutflow.flows.direction import IS_TCP

_FLOWS, _SOURCE = pl.col("flows"), pl.col("src_ip")
_COLUMNS = ("channel", "src_ip", "dst_ip", "proto", "dst_port", "flows", "packets", "first", "last")
_MIN_SOURCE_RATIO = 10  # of spoofed local sources to the hosts that completed a connection
# Sources in an hour, of which none completes a connection. A busy server's failures are far fewer.
FLOOD_SOURCES = 10_000
_MAX_COUNT_PER_SOURCE = 3  # of servers or flows


def _is_unconfirmed() -> pl.Expr:
    """Whether a channel has no evidence that its client received a reply."""
    has_failed, has_few_packets = pl.col("failures") == _FLOWS, pl.col("packets") <= 2 * _FLOWS
    # A server retransmits its SYN-ACK, so only the client's bytes are evidence.
    has_only_syns = pl.col("sent").is_between(1, MAX_SYN_BYTES * _FLOWS)
    # One answered datagram from an external client is normal for a name or time server.
    is_local_datagram = has_few_packets & (pl.col("packets") > 0) & pl.col("from_inside")
    return (has_failed & (has_few_packets | IS_TCP)) | pl.when(IS_TCP).then(
        has_only_syns
    ).otherwise(is_local_datagram)


def find_spoofed_channels(conversations: pl.DataFrame) -> pl.DataFrame:
    """Return the channels of each `flood`: on one subnet, or from local addresses to anywhere."""
    if conversations.height < FLOOD_SOURCES:
        return conversations.clear()
    columns = (*_COLUMNS, "from_inside", _is_unconfirmed().alias("is_unconfirmed"))
    channels = conversations.select(columns)
    rows = channels.filter("is_unconfirmed").with_columns(hour=pl.col("first") // 3600)
    empty = rows.clear().with_columns(flood=pl.lit(""))
    if not (rows["hour"].unique_counts() >= FLOOD_SOURCES).any():
        return empty
    confirmed = channels.filter(~pl.col("is_unconfirmed"))
    rows = rows.join(confirmed, on="src_ip", how="anti")
    if not (rows.group_by("hour").agg(_SOURCE.n_unique())["src_ip"] >= FLOOD_SOURCES).any():
        return empty
    rows = rows.filter(pl.n_unique("dst_ip").over("src_ip") <= _MAX_COUNT_PER_SOURCE)
    host_count = confirmed.filter("from_inside")["src_ip"].n_unique()
    if rows.filter("from_inside")["src_ip"].n_unique() < _MIN_SOURCE_RATIO * host_count:
        rows = rows.filter(~pl.col("from_inside"))
    is_flood_hour = (_SOURCE.n_unique().over("flood", "hour") >= FLOOD_SOURCES).alias(
        "is_flood_hour"
    )

    def select_floods(rows: pl.DataFrame, key: pl.Expr) -> pl.DataFrame:
        rows = rows.with_columns(flood=key).with_columns(is_flood_hour)
        return rows.filter(pl.col("is_flood_hour").any().over("flood")).drop("is_flood_hour")

    targeted = select_floods(rows, get_subnet(pl.col("dst_ip")))
    scattered = rows.join(targeted, on="channel", how="anti").filter(
        "from_inside", _FLOWS <= _MAX_COUNT_PER_SOURCE
    )
    return pl.concat([targeted, select_floods(scattered, pl.lit("anywhere"))])
