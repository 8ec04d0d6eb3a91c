"""Peer-to-peer bots: hosts that go through one list of peers.

A bot joins its network through a list that was built into it. So the bots of one network contact
the same rare endpoints in the same order, each at a constant delay after another. Ordinary clients
of one network meet the same peers too, but at unrelated times.
"""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import SERVICE_KEY
from stoutflow.features.channel.expressions import count_distinct, has_match
from stoutflow.formatting import format_count
from stoutflow.signals.core.signal import TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_PEER_KEY = ("dst_ip", *SERVICE_KEY)
_PAIR_KEY = ("src_ip", "src_ip_other")
_MAX_COMPARED_CLIENTS = 8  # of one peer, which keeps the join linear in the size of the input
# The default ports of BitTorrent's clients and trackers, of eMule and of Gnutella.
_FILE_SHARING_PORTS = [*range(6881, 6890), 6969, 51413, 4662, 4672, 6346]


class Swarm(Signal):
    name, title, signature_id = "swarm", "Shared list of peers", 1900031
    finds = "Several hosts that go through the same list of unnamed peers on rare ports"
    needs = ("many hosts", "every packet")
    category = TROJAN
    techniques = ("T1008", "T1571")
    subject, view = "host", "targets"
    benign_explanation = "The same peer-to-peer program, or the same download, on several hosts."
    measures = ("peer_subnets", "port_ranges", "dead_share", "group_size", "start_lag")
    others_predicate = "use the same list"

    min_host_count = Limit(3, "Two hosts may have joined the same download or game")
    min_subnet_count = Limit(8, "Subnets of the peers that two hosts contact in the same order")
    max_lag_error = Limit(30, "Seconds by which the delay between two hosts may vary")
    base = Weight(-8.0, "Ordinary programs have lists of relays and bootstrap nodes too")
    peer_subnets = Weight(2.5, "Subnets of the shared peers", (4, 20))
    port_ranges = Weight(1.0, "Ranges of 100 ports that they use; a vendor's use few", (3, 12))
    dead_share = Weight(2.0, "The share that never answers, as in a stale list", (0.1, 0.4))
    common_start = Weight(1.5, "Seconds between its start and the other hosts'", (3600, 300))
    group_size = Weight(0.5, "Hosts that use the list", (3, 8))
    unknown_network = Weight(3.0, "Few of the peers use a port of file sharing", (0.15, 0.05))
    majority = Weight(-3.0, "The share of all hosts that use the list", (0.3, 0.7))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = self._select_peers(activity.channels)
        if channels.is_empty():
            return None
        peers = self._select_peers(activity.all_visits).sort("src_ip")
        peers = peers.group_by(_PEER_KEY).head(_MAX_COMPARED_CLIENTS)
        lag, min_other_count = pl.col("lag"), self.min_host_count - 1
        matches = (
            channels.join(peers, on=_PEER_KEY, suffix="_other")
            .filter(pl.col("src_ip") != pl.col("src_ip_other"))
            .with_columns(lag=pl.col("first") - pl.col("first_other"))
            .filter((lag - lag.quantile(0.5, "lower").over(_PAIR_KEY)).abs() <= self.max_lag_error)
            .filter(count_distinct("subnet", *_PAIR_KEY) >= self.min_subnet_count)
            .filter(count_distinct("src_ip_other", "channel") >= min_other_count)
        )
        lags = matches.group_by("src_ip").agg(start_lag=lag.abs().median())
        port = pl.col("dst_port")
        hosts = (
            channels.filter(has_match(matches, "channel"))
            .group_by("src_ip")
            .agg(
                members="channel",
                peer_subnets=pl.n_unique("subnet"),
                port_ranges=(port // 100).n_unique(),
                dead_share=pl.mean("is_dead"),
                file_sharing_share=port.is_in(_FILE_SHARING_PORTS).mean(),
                group_size=pl.quantile("client_count", 0.5, "lower"),
            )
            .filter(pl.col("peer_subnets") >= self.min_subnet_count)
            .join(lags, on="src_ip")
        )
        log_odds = (
            self.base()
            + self.peer_subnets("peer_subnets")
            + self.port_ranges("port_ranges")
            + self.dead_share("dead_share")
            + self.common_start("start_lag")
            + self.group_size("group_size")
            + self.unknown_network("file_sharing_share")
            + self.majority(pl.col("group_size") / activity.hosts)
        )
        return hosts.with_columns(
            score=apply_sigmoid(log_odds), other_hosts=pl.col("group_size") - 1
        )

    def tell(self, row: Row, target: str) -> str:
        return (
            f"went through a list of peers in the same order as other hosts: {target}, in"
            f" {format_count(row['peer_subnets'], 'subnet')}, of which {row['dead_share']:.0%}"
            " never answered"
        )

    def _select_peers(self, channels: pl.DataFrame) -> pl.DataFrame:
        """Return the channels to shared, unnamed endpoints on rare ports, of hosts with many."""
        return (
            channels.lazy()
            .filter(
                pl.col("port_rarity") > 0,
                pl.col("server_hosts") >= self.min_host_count,
                pl.col("domain").is_null(),
                ~pl.col("inside"),
            )
            .filter(pl.len().over("src_ip") >= self.min_subnet_count)
            .select(
                *("channel", "src_ip", *_PEER_KEY, "subnet", "first"),
                client_count="server_hosts",
                is_dead=pl.col("failures") == pl.col("flows"),
            )
            .collect()
        )
