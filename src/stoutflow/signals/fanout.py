"""Failed connections in bulk: to many servers on one port, or to many ports of one server."""

import polars as pl

from stoutflow.context.assets import MAIL, NAT, P2P, PROXY, RESOLVER, ROLES
from stoutflow.features.channel.activity import DAY, Activity
from stoutflow.features.channel.conversations import SERVICE_KEY
from stoutflow.features.channel.expressions import count_distinct, hash_keys
from stoutflow.features.channel.roles import IS_PEER_PORT
from stoutflow.flows.direction import IS_ICMP
from stoutflow.formatting import format_duration
from stoutflow.signals.core.signal import NETWORK_SCAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Short windows find a fast scan in a month's browsing, and long ones find a slow scan.
_WINDOW_SECONDS = (600, DAY, 30 * DAY)
_MIN_MONITORING_SECONDS = 900


class Fanout(Signal):
    name, title, signature_id = "fanout", "Scan or fan-out", 1900002
    finds = "Failed connections to many addresses on one port, or to many ports of one address"
    needs = ("every packet",)
    category, techniques = NETWORK_SCAN, ("T1046",)
    benign_explanation = (
        "An inventory or vulnerability scan, or software that searches for its peers."
    )
    measures = ("targets", "failed", "within")
    others_predicate = "use such a port"

    min_target_count = Limit(8, "Addresses or ports that never answered", key="fewest_targets")
    base = Weight(-6.5, "Some servers are always down")
    targets = Weight(5.5, "Targets that never answered", (4, 100))
    many_targets = Weight(1.5, "The same, further on", (100, 1000), key="very_many")
    failing = Weight(3.0, "Their share of all that it tried there in that time", (0.2, 0.9))
    always_failing = Weight(1.0, "Their share over the whole input", (0.2, 0.9))
    outage = Weight(-2.0, "That share is small, as when the line was down for a while", (0.3, 0.1))
    monitor = Weight(-3.0, "Tries of each local target; a scanner moves on", (3, 12))
    role = Weight(-4.0, "It is the job of a resolver, mail server, gateway or poller")
    traversal = Weight(-4.0, "They are high UDP ports of one address, as in NAT traversal")
    p2p_client = Weight(
        -3.0, "The host is a peer-to-peer client, and tries peers that have left", key="swarm"
    )
    large_swarm = Weight(-2.0, "And the peers that answered, for each that did not", (0.5, 2))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        # A server that ever answered had an outage, and was not probed blindly.
        channels = activity.channels.with_columns(dead=pl.col("failures") == pl.col("flows"))
        if channels["dead"].sum() < self.min_target_count:
            return None
        is_peer = ~pl.col("dead") & ~pl.col("inside") & (pl.col("dst_port") >= 1024)
        channels = channels.with_columns(
            answered_peers=count_distinct("dst_ip", "src_ip", where=is_peer)
        )
        keys = {"service": ("src_ip", *SERVICE_KEY), "server": ("src_ip", "dst_ip", "proto")}
        summaries = (
            self._summarize_groups(activity, channels, key, kind) for kind, key in keys.items()
        )
        if not (groups := [rows for rows in summaries if rows is not None]):
            return None
        port, is_web = pl.col("dst_port"), pl.col("dst_port").is_in([80, 443])
        # A monitor has some servers that are down, but not far more than it has ones that are up.
        max_polled_targets = (
            pl.when(pl.col("polled_servers") > 0)
            .then(4 * pl.col("polled_servers"))
            .otherwise("targets")
        )
        is_expected = (
            (pl.col(RESOLVER) & (port == 53))
            | (pl.col(MAIL) & (port == 25))
            | ((pl.col(NAT) | pl.col(PROXY)) & is_web)
            # A gateway pings each address before it leases it out.
            | (pl.col(NAT) & IS_ICMP & (pl.col("inside") > 0.5) & (pl.col("within") > 1800))
            | (
                pl.col("is_polling")
                & (pl.col("inside") > 0.5)
                & (pl.col("targets") <= max_polled_targets)
            )
        )
        # Peers also announce their private addresses, but those are not adjacent.
        is_sweep, is_udp = pl.col("subject") == "service", pl.col("proto") == "udp"
        is_scattered = (pl.col("inside") < 0.5) | (is_sweep & (pl.col("per_subnet") < 4))
        is_p2p = (
            pl.col(P2P)
            & is_scattered
            & (is_sweep | is_udp)
            & (IS_PEER_PORT | is_web).fill_null(True)
        )
        is_traversal = ~is_sweep & is_udp & (port >= 10_000) & (pl.col("inside") < 0.5)
        is_p2p = (is_p2p & ~is_traversal).fill_null(False)
        is_monitored = pl.col("tried_for") >= _MIN_MONITORING_SECONDS
        log_odds = (
            self.base()
            + self.targets("targets")
            + self.many_targets("targets")
            + self.failing("failed")
            + self.always_failing("failed_overall")
            + self.outage("failed_overall")
            + self.monitor("tries") * pl.col("inside") * is_monitored
            + self.role(is_expected.fill_null(False))
            + self.traversal(is_traversal.fill_null(False))
            + (self.p2p_client() + self.large_swarm(pl.col("answered_peers") / pl.col("targets")))
            * is_p2p
        )
        return pl.concat(groups).with_columns(score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        return (
            f"tried {target} and never got through: {row['targets']:,} failed within"
            f" {format_duration(row['within'])}, {row['failed']:.0%} of all that it tried there in"
            " that time"
        )

    def _summarize_groups(
        self, activity: Activity, channels: pl.DataFrame, key: tuple[str, ...], subject: str
    ) -> pl.DataFrame | None:
        """Summarize each group of channels by the window with its strongest failures."""
        channels = channels.with_columns(group=hash_keys(*key))
        failures = channels["group"].filter(channels["dead"]).value_counts()
        candidates = failures.filter(pl.col("count") >= self.min_target_count)["group"]
        if candidates.is_empty():
            return None
        grouped = channels.filter(pl.col("group").is_in(candidates.implode()))
        flows = activity.select_flows(grouped, "time", "group", "dead")
        failure_times = pl.col("time").filter("dead")
        windows = pl.concat(
            flows.group_by("group", "channel", window=activity.get_window_index(seconds))
            .agg(pl.first("dead"), pl.min("time"))
            .group_by("group", "window")
            .agg(
                targets=pl.sum("dead"),
                failed=pl.mean("dead"),
                within=(failure_times.max() - failure_times.min()).clip(1),
            )
            for seconds in _WINDOW_SECONDS
        )
        weight = pl.col("targets") * pl.col("failed") ** 2
        ranked = windows.drop_nulls().sort(weight, -pl.col("within"), "targets")
        best = ranked.group_by("group").last().filter(pl.col("targets") >= self.min_target_count)
        groups = grouped.group_by("group").agg(
            pl.col("src_ip", "proto", *ROLES).first(),
            pl.col("dst_port").median().cast(pl.Int64),
            pl.mean("inside"),
            pl.col("is_polling").all(),
            pl.max("polled_servers", "answered_peers"),
            per_subnet=pl.len() / pl.n_unique("subnet"),
            subject=pl.lit(subject),
            members=pl.col("channel").filter("dead"),
            tries=pl.col("flows").filter("dead").median(),
            tried_for=(pl.col("last") - pl.col("first")).filter("dead").median(),
            failed_overall=pl.mean("dead"),
            other_hosts=pl.min("port_hosts") - 1,
        )
        return groups.join(best, on="group").drop("group")
