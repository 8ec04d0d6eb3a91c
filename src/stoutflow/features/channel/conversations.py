"""Conversations and visits over the whole period, merged from hourly aggregates.

A conversation is one client's attempts to one server, protocol and port. A visit is the part of a
conversation that has one site, or none. Their ids are in the columns `channel` and `visit`.
"""

from dataclasses import dataclass

import polars as pl

from stoutflow.features.channel.expressions import hash_keys
from stoutflow.flows.direction import IS_TCP

CONVERSATION_KEY = ("src_ip", "dst_ip", "proto", "dst_port")
SERVICE_KEY = ("proto", "dst_port")
SITE_COLUMNS = ("site", "hosting", "popular")
ANSWERED = pl.col("failures") < pl.col("flows")  # of a conversation: any flow was answered
GROUP_SECONDS = (pl.max("last") - pl.min("first")).clip(1)  # the span of a group of conversations
# Bytes sent, averaged per day beyond one day, so that a low rate over a month is no upload.
_ACTIVE_DAYS = (pl.col("last") + pl.col("longest") - pl.col("first")) / 86400
DAILY_SENT = pl.col("sent") / _ACTIVE_DAYS.clip(1)
# Bytes sent, without the most that acknowledging the replies can take: 66 for every 1,320.
NET_SENT = (pl.col("sent") - pl.col("received") / 20).clip(0)

# FTP, SSH, Telnet, mail, SMB, databases, RDP, VNC and WinRM: services that ask for a password.
_LOGIN_PORTS = [21, 22, 23, 110, 143, 445, 465, 587, 993, 995, 1433, 1521, 2222, 3306, 3389, 5432]
_LOGIN_PORTS += [5900, 5901, 5985, 5986]


@dataclass(frozen=True)
class NameUsage:
    visits: pl.DataFrame  # of local clients: as conversations, with how they named the server
    answers: pl.DataFrame  # each `dst_ip` that any lookup gave, and for which site
    lookups: pl.DataFrame  # a channel for each local client, name server and site


def hash_conversation() -> pl.Expr:
    """Return the `channel` of rows with decoded text. An ICMP code is no service."""
    port = pl.when(pl.col("proto") != "icmp").then("dst_port")
    return pl.struct(*CONVERSATION_KEY[:3], dst_port=port).hash()


def _sum_attempts() -> list[pl.Expr]:
    return [
        pl.col(CONVERSATION_KEY).first(),
        pl.sum("sent", "received", "packets", "flows", "failures"),
        pl.min("first", "misplaced"),
        pl.max("last", "longest"),
    ]


def merge_conversations(attempts: pl.DataFrame, *constant_columns: str) -> pl.DataFrame:
    return attempts.group_by("channel").agg(*_sum_attempts(), pl.first(*constant_columns))


def merge_visits(attempts: pl.DataFrame) -> pl.DataFrame:
    protocol, source, name = pl.col("protocol"), pl.col("name_source"), pl.col("name")
    is_hello, unnamed_flows = protocol.is_in(["tls", "quic"]), pl.col("flows") * (source != "name")
    has_main_prefix = name.str.starts_with("www.") | name.str.starts_with("api.")
    rows = attempts.with_columns(
        has_auxiliary_name=pl.when(has_main_prefix).then(name.str.slice(4)).otherwise(name)
        != pl.col("site"),
        claimed=(source == "name") & (protocol != "dns"),
        connect=protocol == "connect",
        cleartext=protocol == "http",
        ip_literal_host=unnamed_flows * ~is_hello,
        no_sni=unnamed_flows * is_hello,
        flows_with_events=pl.col("flows") * source.is_not_null(),
        names=name.is_not_null() & hash_keys("visit", name).is_first_distinct(),
    )
    visits = rows.group_by("visit").agg(
        *_sum_attempts(),
        pl.col("channel", *SITE_COLUMNS).first(),
        pl.col("is_ip_echo", "has_auxiliary_name", "claimed", "connect", "cleartext").any(),
        pl.sum("ip_literal_host", "no_sni", "flows_with_events", "names"),
        pl.min("name"),
    )
    is_majority = 2 * pl.col("ip_literal_host", "no_sni") >= pl.col("flows_with_events").clip(1)
    return visits.with_columns(is_majority.name.keep()).drop("flows_with_events")


def is_login() -> pl.Expr:
    return IS_TCP & pl.col("dst_port").is_in(_LOGIN_PORTS).fill_null(False)


def list_answered_values(column: str) -> pl.Expr:
    """List, as text, the values of `column` in a group's answered conversations."""
    return pl.col(column).filter(ANSWERED).unique().sort().cast(pl.String)
