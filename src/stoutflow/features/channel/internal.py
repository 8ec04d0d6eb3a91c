"""Measures that the signals for attacks between local hosts share."""

import polars as pl

from stoutflow.context.assets import P2P
from stoutflow.features.channel.activity import DAY, HOUR, Activity
from stoutflow.features.channel.conversations import ANSWERED
from stoutflow.flows.direction import IS_TCP
from stoutflow.flows.period import Period

PAIR = ("src_ip", "dst_ip")
KERBEROS_PORT = 88
ACTIVE_MINUTES = pl.col("minutes").bitwise_count_ones()  # of an hourly group of events
_MIN_ROUTINE_SECONDS = 600
_EVENT_KINDS = ["kerberos", "ntlm", "smb", "rpc", "ssh"]


def select_internal_events(activity: Activity, predicate: pl.Expr) -> pl.DataFrame:
    """Return the events that match `predicate`, of the activity's clients with local servers."""
    if activity.events.is_empty():
        return activity.events
    # Most events are of web requests, on which the predicate's regular expressions would be slow.
    events = activity.events.filter(pl.col("kind").is_in(_EVENT_KINDS))
    if events.is_empty() or (events := events.filter(predicate)).is_empty():
        return events
    channels = activity.channels.filter("inside")["channel"]
    return events.filter(pl.col("channel").is_in(channels.implode()))


def is_rpc_call(interfaces: str, operations: str) -> pl.Expr:
    """Match RPC events by regular expressions. Zeek puts "unknown-" before a UUID or number."""
    return (
        (pl.col("kind") == "rpc")
        & pl.col("resource").str.contains(f"^(unknown-)?({interfaces})$")
        & pl.col("operation").str.contains(f"^(unknown-)?({operations})$")
    )


def is_routine(period: Period) -> pl.Expr:
    """Aggregate: whether a group of rows began early in `period`, and spans half of it.

    An attacker cannot backdate its traffic, so it must have been active when the input began.
    """
    length = period.end - period.start
    is_early = pl.min("first") <= period.start + min(length / 4, 3 * DAY)
    return is_early & (pl.max("last") - pl.min("first") >= max(length / 2, _MIN_ROUTINE_SECONDS))


def count_routine_units(period: Period, unit_seconds: int) -> pl.Expr:
    """Aggregate: the hours or days in which a routine group's rows start; 0 for other groups."""
    return (pl.col("first") // unit_seconds).n_unique() * is_routine(period)


def count_routine_minutes(period: Period) -> pl.Expr:
    """Aggregate: the minutes with events of a routine group, in its busiest row of each hour."""
    is_busiest = (pl.col("first") // HOUR).sort_by(ACTIVE_MINUTES, descending=True)
    minutes = ACTIVE_MINUTES.sort(descending=True).filter(is_busiest.is_first_distinct())
    return minutes.sum() * is_routine(period)


def count_kerberos_clients(all_visits: pl.DataFrame) -> pl.DataFrame:
    """Return each local `dst_ip` that answers on Kerberos's TCP port, with its `client_count`."""
    visits = all_visits.select(*PAIR, "proto", "dst_port", "inside", "flows", "failures")
    visits = visits.filter("inside", IS_TCP, ANSWERED, dst_port=KERBEROS_PORT)
    return visits.group_by("dst_ip").agg(client_count=pl.n_unique("src_ip"))


def find_callbacks(
    contacts: pl.DataFrame, all_visits: pl.DataFrame, max_delay_seconds: float
) -> pl.DataFrame:
    """Find the servers of `contacts` that began to call a suspect target just after `first`.

    Return PAIR, the earliest `callback_target`, and `is_repeated`: whether the client had itself
    used such a target, or its rare port, before, and few other hosts do.
    """
    is_rare_port = pl.col("port_rarity") >= 0.5
    is_anomalous = pl.any_horizontal("ip_literal_host", "no_sni", is_rare_port) & IS_TCP
    may_be_peer = pl.col(P2P) & (pl.col("dst_port") >= 1024)
    hosts = pl.concat([contacts["src_ip"], contacts["dst_ip"]]).unique().implode()
    visits = all_visits.filter(pl.col("src_ip").is_in(hosts), ~pl.col("inside")).with_columns(
        is_anomalous=is_anomalous & (pl.col("popularity") == 0) & ~may_be_peer,
        rare_port=pl.when(is_rare_port & IS_TCP).then("dst_port"),
    )
    targets = visits.group_by("src_ip", callback_target="target").agg(
        pl.col("is_anomalous", "unlisted").any(),
        pl.min("rare_port"),
        pl.max("prevalence"),
        callback_at=pl.min("first"),
        is_persistent=(pl.sum("flows") >= 3) | (pl.max("longest") >= 30),
    )
    targets = targets.filter(pl.col("is_anomalous") | pl.col("unlisted"))
    port_since = pl.min("callback_at").over("src_ip", "rare_port")
    targets = targets.with_columns(
        victim_since=pl.when(pl.col("rare_port").is_not_null()).then(port_since)
    )
    callbacks = contacts.select(*PAIR, "first").join_where(
        targets.filter("is_persistent").rename({"src_ip": "victim"}),
        pl.col("dst_ip") == pl.col("victim"),
        pl.col("callback_at") >= pl.col("first"),
        pl.col("callback_at") <= pl.col("first") + max_delay_seconds,
    )
    for key in ("callback_target", "rare_port"):
        uses = targets.group_by("src_ip", key).agg(pl.min("callback_at").alias(f"{key}_since"))
        callbacks = callbacks.join(uses, on=["src_ip", key], how="left")
    since = pl.min_horizontal("callback_target_since", "rare_port_since")
    is_new_port = (pl.col("victim_since") >= pl.col("first")).fill_null(True)
    is_repeated = (since < pl.col("first")) & is_new_port & (pl.col("prevalence") < 0.5)
    # Unlisted sites are common in browsing, so one counts only if the client also contacts it.
    return (
        callbacks.filter(pl.col("is_anomalous") | pl.col("callback_target_since").is_not_null())
        .sort("callback_at", "callback_target")
        .group_by(PAIR)
        .agg(
            pl.first("callback_target"),
            is_repeated=(pl.col("is_anomalous") & is_repeated).any(),
        )
    )


def select_strongest(rows: pl.DataFrame, channels: pl.DataFrame) -> pl.DataFrame:
    """Return each client's highest-scoring row, with the `members` of those that are close.

    Of rows with equal scores, the last is taken. `other_hosts` also contact its server.
    """
    is_near_top = pl.col("score") >= pl.max("score") / 2
    strongest = (
        rows.sort("score", maintain_order=True)
        .group_by("src_ip")
        .agg(
            pl.exclude("members").last(),
            pl.col("members").filter(is_near_top).explode().unique(),
        )
    )
    members = strongest.select("src_ip", channel="members").explode("channel")
    servers = members.join(channels.select("channel", "server_hosts"), on="channel")
    counts = servers.group_by("src_ip").agg(other_hosts=pl.max("server_hosts") - 1)
    return strongest.join(counts, on="src_ip")
