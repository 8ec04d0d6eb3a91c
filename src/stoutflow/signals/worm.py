"""A worm's spread: a host sweeps a service, and a host that it reached starts the same sweep."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import ANSWERED, is_login
from stoutflow.features.channel.internal import count_kerberos_clients, select_strongest
from stoutflow.flows.direction import IS_TCP
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Beside the login services: RPC, NetBIOS, Telnet's second port, Docker, ADB and Redis.
_OTHER_PORTS = [135, 139, 2323, 2375, 5555, 6379]
_SERVICE = ("src_ip", "dst_port")
_MIN_PAYLOAD_BYTES = 3000  # sent to the victim; a port scan sends fewer
_MIN_DELAY_SECONDS = 2  # a server that passes on a request is faster


class Worm(Signal):
    name, title, signature_id = "worm", "Worm spread", 1900024
    finds = "A sweep of a local service, which a host that it reached then repeats"
    benign_explanation = "A cluster that starts, or a deployment that works through relays."
    category = TROJAN
    techniques = ("T1210", "T1046")
    subject = "service"
    measures = ("target_count", "delay")
    others_predicate = "take part in this spread"

    min_target_count = Limit(3, "Local hosts that a sweep tries on one port")
    window_seconds = Limit(
        900, "Seconds between the hosts of a sweep, and until a victim starts its own"
    )
    max_client_count = Limit(4, "Clients after which a host counts as a server of that port")
    base = Weight(-3.0, "Servers that are reached also use other servers")
    overlap = Weight(1.5, "The share of the victim's targets that its attacker tried", (0.3, 0.9))
    returned = Weight(1.0, "The victim also tried its attacker")
    retries = Weight(1.5, "The victim's connections to each target, as exploits need", (1.5, 5))
    failures = Weight(2.0, "The share of the victim's targets that did not answer", (0.1, 0.6))
    breadth = Weight(2.5, "The victim's targets", (3, 30))
    established = Weight(-3.0, "Seconds for which the attacker used the victim", (3600, 6 * 3600))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        port = pl.col("dst_port")
        is_candidate = pl.col("inside") & (is_login() | (IS_TCP & port.is_in(_OTHER_PORTS)))
        is_sweep = pl.len().over(_SERVICE) >= self.min_target_count
        clients = activity.channels.select(*_SERVICE, is_candidate=is_candidate)
        if clients.filter("is_candidate").filter(is_sweep).is_empty():
            return None
        sweeps = self._list_sweeps(activity.all_visits, is_candidate)
        summaries = sweeps.group_by(*_SERVICE, "sweep").agg(
            start=pl.min("first"),
            targets="dst_ip",
            target_count=pl.len(),
            flows_per_target=pl.col("flows").filter(ANSWERED).mean().fill_null(0),
            failed_share=(~ANSWERED).mean(),
            channels="channel",
        )
        # A victim has not swept that port before.
        victims = summaries.filter(pl.col("start") == pl.min("start").over(_SERVICE))
        delay = pl.col("start") - pl.col("first")
        spreads = (
            sweeps.filter(ANSWERED, pl.col("sent") >= _MIN_PAYLOAD_BYTES)
            .join(victims, left_on=["dst_ip", "dst_port"], right_on=_SERVICE)
            .filter(delay.is_between(_MIN_DELAY_SECONDS, self.window_seconds))
            .join(summaries.select(*_SERVICE, "sweep", tried="targets"), on=[*_SERVICE, "sweep"])
        )
        is_returned = pl.col("targets").list.contains(pl.col("src_ip"))
        shared_count = pl.col("targets").list.set_intersection("tried").list.len() + is_returned
        log_odds = (
            self.base()
            + self.overlap(shared_count / pl.col("target_count"))
            + self.returned(is_returned)
            + self.retries(pl.col("flows_per_target").clip(1))
            + self.failures("failed_share")
            + self.breadth("target_count")
            + self.established(pl.col("last") - pl.col("first"))
        )
        spreads = spreads.with_columns(
            score=apply_sigmoid(log_odds), delay=delay, attacker="src_ip", victim="dst_ip"
        )
        columns = ("score", "delay", "target_count", "attacker", "victim")
        rows = pl.concat(
            [
                spreads.select(*columns, "src_ip", members=pl.concat_list("channel")),
                spreads.select(*columns, src_ip="victim", members="channels"),
            ]
        )
        other_hosts = rows["src_ip"].n_unique() - 1
        rows = rows.filter(pl.col("src_ip").is_in(activity.channels["src_ip"].implode()))
        return select_strongest(rows.sort("attacker", "victim"), activity.channels).with_columns(
            other_hosts=other_hosts
        )

    def tell(self, row: Row, target: str) -> str:
        delay, hosts = (
            format_duration(row["delay"]),
            format_count(row["target_count"], "local host"),
        )
        if row["src_ip"] == row["victim"]:
            return f"tried {target}, {delay} after {row['attacker']} reached it in the same way"
        return (
            f"reached {target} in a sweep; {delay} later, {row['victim']} tried {hosts} on"
            " that port,"
            " as when a worm spreads"
        )

    def _list_sweeps(self, all_visits: pl.DataFrame, is_candidate: pl.Expr) -> pl.DataFrame:
        """Return the conversations that began in a burst, with its number `sweep`.

        Those with controllers and other common servers, such as a login opens, are left out.
        """
        controllers = count_kerberos_clients(all_visits)["dst_ip"].implode()
        columns = (*_SERVICE, "dst_ip", "channel", "first", "last", "flows", "failures", "sent")
        visits = all_visits.select(*columns, is_candidate=is_candidate).filter("is_candidate")
        conversations = visits.group_by(*_SERVICE, "dst_ip", "channel").agg(
            pl.min("first"), pl.max("last"), pl.sum("flows", "failures", "sent")
        )
        client_rank = pl.col("first").rank("min").over("dst_ip", "dst_port")
        is_common = (client_rank > self.max_client_count) | pl.col("dst_ip").is_in(controllers)
        is_gap = (pl.col("first").diff() > self.window_seconds).fill_null(True)
        return (
            conversations.filter(~is_common | ~ANSWERED)
            .sort("first", "dst_ip")
            .with_columns(sweep=is_gap.cum_sum().over(_SERVICE))
            .filter(pl.len().over(*_SERVICE, "sweep") >= self.min_target_count)
        )
