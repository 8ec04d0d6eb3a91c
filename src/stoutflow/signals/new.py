"""Targets that are new to the network. Many hosts that start on one are an outbreak."""

import polars as pl

from stoutflow.features.channel.activity import DAY, HOUR, Activity
from stoutflow.features.channel.expressions import hash_keys
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.anomaly import AnomalousTargetSignal
from stoutflow.signals.core.signal import Row, get_effective_prevalence, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class New(AnomalousTargetSignal):
    name, title, signature_id = "new", "New server", 1900012
    finds = "Repeated contact with an outside target that the network first met in the last week"
    benign_explanation = "Newly installed software, or a supplier that has moved."
    needs, circumstantial = ("history",), True
    behaviour = "staying in touch"
    techniques = ("T1071",)
    measures = ("flows", "over", "known_for")

    min_history_seconds = Limit(
        DAY, "Seconds of history; at first every target is new", key="warm_up"
    )
    max_age_seconds = Limit(7 * DAY, "Seconds for which a target counts as new", key="new_for")
    min_hour_count = Limit(
        3, "Hours with a contact; one visit to a new site is only browsing", key="fewest_hours"
    )
    base = Weight(-6.5, "New sites appear every day")
    duration = Weight(2.2, "Hours with a contact", (3, 12), key="lasting")
    many_flows = Weight(1.8, "Flows", (10, 200))
    long_history = Weight(1.0, "Seconds in which no host contacted it", (DAY / 2, 7 * DAY))
    outbreak = Weight(0.8, "Hosts that have started on it and keep it up", (1, 8))
    prevalent = Weight(
        -3.5, "It is a plain address that many use; large services change theirs", key="shared"
    )
    popular = Weight(
        -5.0, "Public lists know the site, and something vouches for its name", key="famous"
    )
    datagrams = Weight(-2.3, "Cameras, calls, games and VPNs keep UDP ports open")
    p2p_peer = Weight(-3.0, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        assert activity.history is not None
        new_targets = activity.history.filter(
            pl.col("known_for") >= self.min_history_seconds,
            activity.period.end - pl.col("since") <= self.max_age_seconds,
        )
        key, is_candidate = ("src_ip", "target"), ~pl.col("inside") & ~pl.col("is_infrastructure")
        is_candidate &= pl.col("popularity") < 1
        hour_span = pl.max("last") // HOUR - pl.min("first") // HOUR + 1
        can_persist = pl.min_horizontal(hour_span, pl.sum("flows")) >= self.min_hour_count
        channels = activity.channels.filter(is_candidate, can_persist.over(hash_keys(*key)))
        channels = channels.join(new_targets, on="target")
        if channels.is_empty():
            return None
        flows = activity.select_flows(channels, *key, "time")
        hours = flows.group_by(key).agg(hours=(pl.col("time") // HOUR).n_unique())
        hours = hours.filter(pl.col("hours") >= self.min_hour_count)
        # The target's other clients may be in other partitions, so only their totals are known.
        all_visits = activity.all_visits.select(
            *key, "first", "last", "flows", is_candidate=is_candidate
        )
        clients = (
            all_visits.filter("is_candidate", pl.col("target").is_in(hours["target"].implode()))
            .group_by(key)
            .agg(can_persist=can_persist)
            .group_by("target")
            .agg(other_hosts=pl.len() - 1, persistent_hosts=pl.sum("can_persist"))
        )
        anomaly = self.score_anomaly(activity.has("many hosts"))
        is_plain_address = pl.col("domain").is_null() & (anomaly <= self.rare_subnet.value)
        is_datagram = (pl.col("proto") != "tcp") & (pl.col("dst_port") >= 1024).fill_null(True)
        reputation = (
            anomaly
            + self.prevalent(get_effective_prevalence()) * is_plain_address
            + self.popular("popularity")
            + self.datagrams(is_datagram)
            + self.p2p_peer(is_p2p_peer())
        )
        targets = (
            channels.with_columns(reputation=reputation, is_plain_address=is_plain_address)
            .sort("flows", "dst_ip")
            .group_by(key)
            .agg(
                pl.sum("flows"),
                pl.last("known_for", "reputation"),
                pl.all("is_plain_address"),
                over=pl.max("last") - pl.min("first"),
                members="channel",
            )
        )
        novelty = self.long_history("known_for") + self.outbreak("persistent_hosts")
        log_odds = self.base() + pl.col("reputation") + novelty * ~pl.col("is_plain_address")
        log_odds += self.duration("hours") + self.many_flows("flows")
        targets = targets.join(hours, on=key).join(clients, on="target")
        return targets.with_columns(score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        return (
            f"began contacting {target}, which no host had in the"
            f" {format_duration(row['known_for'])} before:"
            f" {format_count(row['flows'], 'flow')} over {format_duration(row['over'])}"
        )
