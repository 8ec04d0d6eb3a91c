"""The base class of signals about a local server that an external client has compromised."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import CONVERSATION_KEY
from stoutflow.flows.period import build_timeline
from stoutflow.flows.selector import Selector
from stoutflow.signals.core.describe import MIN_REPORTED_SCORE
from stoutflow.signals.core.finding import (
    MAX_WEAK_FINDING_COUNT,
    Finding,
    FiveTuple,
    Subject,
    compute_short_id,
)
from stoutflow.signals.core.signal import Row, Signal

IS_INBOUND = ~pl.col("from_inside") & pl.col("to_local")
PATH = pl.col("resource").str.replace(r"[?#].*", "")  # of an HTTP request, without its query
IS_HTTP_SUCCESS = pl.col("status").str.starts_with("2")
# The flows of a finding are described by their conversations.
MEMBER = pl.struct(*CONVERSATION_KEY, "flows", "first", "last")
_MAX_TIMELINE_POINTS = 256  # per conversation


class ServerSignal(Signal):
    """Its findings are on the server, with the attacker as first peer.

    Single flows are partitioned by client, so it reads only the aggregates.
    """

    subject = "server"

    def score_attacks(self, activity: Activity) -> pl.DataFrame | None:
        """Return `server`, `attacker`, `score`, a list of `members` (MEMBER), and the measures."""
        raise NotImplementedError

    def find_in_aggregates(self, activity: Activity) -> Iterator[Finding]:
        if (rows := self.score_attacks(activity)) is None:
            return
        rows = rows.filter(pl.col("score") >= MIN_REPORTED_SCORE).sort(-pl.col("score"), "attacker")
        rows = rows.unique(["server", "attacker"], keep="first", maintain_order=True)
        rows = rows.filter(pl.int_range(pl.len()).over("server") < MAX_WEAK_FINDING_COUNT)
        yield from (self._build_finding(row, activity) for row in rows.iter_rows(named=True))

    def _build_finding(self, row: Row, activity: Activity) -> Finding:
        server, attacker, period = row["server"], row["attacker"], activity.period
        members = pl.DataFrame(row["members"]).sort(-pl.col("flows"), *CONVERSATION_KEY)
        peers = dict.fromkeys([attacker, *members.filter(src_ip=server)["dst_ip"]])
        spans = members.select("first", "last", "flows").rows()
        first_seen, last_seen = min(span[0] for span in spans), max(span[1] for span in spans)
        latest = members.sort("last", maintain_order=True).row(-1, named=True)
        # The flows of a conversation are assumed to be evenly spaced.
        points = [
            (float(time), flows // size + (index < flows % size))
            for first, last, flows in spans
            for size in [min(flows, _MAX_TIMELINE_POINTS)]
            for index, time in enumerate(np.linspace(first, last, size))
        ]
        bins = pl.DataFrame(points, ["time", "flows"], orient="row")
        timeline = build_timeline(*bins.select(period.get_bin(pl.col("time")), "flows"))
        return Finding(
            id=compute_short_id(self.name, server, attacker),
            signal=self.name,
            subject=Subject("server", f"{attacker} tcp"),
            selector=Selector(
                server, tuple(peers), "tcp", tuple(dict.fromkeys(members["dst_port"]))
            ),
            score=round(row["score"], 4),
            summary=f"{server} {self.tell(row, attacker)}, since {period.clock(first_seen)}.",
            first_seen=first_seen,
            last_seen=last_seen,
            flows=sum(timeline),
            harmless=self.benign_explanation,
            techniques=tuple(row.get("techniques") or self.techniques),
            latest=FiveTuple(latest["src_ip"], None, latest["dst_ip"], "tcp", latest["dst_port"]),
            timeline=timeline,
            plot=timeline,
            measures={name: round(float(row[name]), 4) for name in self.measures},
        )


def select_inbound_events(activity: Activity, *kinds: str) -> pl.DataFrame:
    """Return the TCP events of `kinds` from external clients, in the period."""
    if activity.events.is_empty():
        return activity.events
    is_selected = pl.col("kind").is_in(kinds) & (pl.col("proto") == "tcp")
    return activity.events.filter(IS_INBOUND, is_selected, pl.col("dst_port").is_not_null())


def attach_inbound_members(rows: pl.DataFrame, activity: Activity) -> pl.DataFrame:
    """Add `server`, `attacker` and `members` to rows about one inbound conversation each.

    If the input has no flows of a conversation, its row's `first` and `last` stand for one.
    """
    key = ["src_ip", "dst_ip", "dst_port"]
    channels = activity.inbound_channels.filter(proto="tcp").select(*key, logged=MEMBER)
    rows = rows.with_columns(proto=pl.lit("tcp"), flows=pl.lit(1, pl.Int64))
    return rows.join(channels, on=key, how="left").with_columns(
        server="dst_ip", attacker="src_ip", members=pl.concat_list(pl.coalesce("logged", MEMBER))
    )
