"""Channels with a few contacts a day, which only several days of history reveal."""

import polars as pl

from stoutflow.features.channel.activity import DAY, HOUR, Activity
from stoutflow.features.channel.expressions import hash_keys
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.anomaly import AnomalousTargetSignal
from stoutflow.signals.core.signal import TROJAN, Row, get_effective_prevalence, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Slow(AnomalousTargetSignal):
    name, title, signature_id = "slow", "Slow channel", 1900019
    finds = "A strange target that the host calls a few times a day, day after day"
    benign_explanation = "Software that checks for updates or a licence a few times a day."
    category = TROJAN
    needs = ("history",)
    behaviour = "staying in touch"
    techniques = ("T1071", "T1029")
    measures = ("days", "calls", "gap", "regularity")

    min_day_count = Limit(3, "Days with a call", key="fewest_days")
    min_gap_seconds = Limit(
        2 * HOUR, "Seconds between calls; a day shows anything quicker", key="shortest_gap"
    )
    base = Weight(-6.5, "People have sites that they visit every day")
    days = Weight(1.2, "Days with a call", (3, 7))
    calls = Weight(1.0, "Hours with a call", (6, 20))
    regular = Weight(1.3, "The share of gaps that are within a third of the usual one", (0.4, 0.8))
    all_hours = Weight(1.0, "The share of calls made in the quieter half of the day", (0.1, 0.3))
    browsing = Weight(-2.5, "Flows a call, unless it calls at all hours; a page makes many", (2, 8))
    prevalent = Weight(-3.5, "Many local hosts use the target", key="shared")
    popular = Weight(
        -5.0, "Public lists know the site, and something vouches for its name", key="famous"
    )
    p2p_peer = Weight(-3.0, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        key, time, gap = ("src_ip", "target"), pl.col("time"), pl.col("time").diff()
        channels = activity.channels.filter(
            ~pl.col("inside"), ~pl.col("is_infrastructure"), pl.col("popularity") < 1
        ).filter(
            (pl.max("last") - pl.min("first")).over(hash_keys(*key))
            >= (self.min_day_count - 1) * DAY
        )
        if channels.is_empty():
            return None
        calls = activity.select_flows(channels, *key, "time").sort("time")
        calls = calls.group_by(*key, hour=time // HOUR, maintain_order=True).agg(time.first())
        # Each half of the day that starts on a multiple of three hours.
        halves = [((time - 3 * HOUR * n) % DAY < DAY / 2).mean() for n in range(8)]
        timings = calls.group_by(key).agg(
            days=(time // DAY).n_unique(),
            calls=pl.len(),
            gap=gap.median(),
            regularity=((gap / gap.median() - 1).abs() <= 1 / 3).mean(),
            quiet_half=pl.min_horizontal(halves),
        )
        slow = timings.filter(
            pl.col("days") >= self.min_day_count, pl.col("gap") >= self.min_gap_seconds
        )
        reputation = self.score_anomaly(activity.has("many hosts")) + self.prevalent(
            get_effective_prevalence()
        )
        reputation += self.popular("popularity") + self.p2p_peer(is_p2p_peer())
        targets = (
            channels.join(slow, on=key, how="semi")
            .with_columns(reputation=reputation)
            .sort("flows", "dst_ip")
            .group_by(key)
            .agg(
                pl.sum("flows"),
                reputation=pl.last("reputation"),
                members="channel",
                other_hosts=pl.max("server_hosts") - 1,
            )
        )
        log_odds = (
            self.base()
            + pl.col("reputation")
            + self.days("days")
            + self.calls("calls")
            + self.regular("regularity")
            + self.all_hours("quiet_half")
            + self.browsing(pl.col("flows") / pl.col("calls"))
            * (1 - self.all_hours.scale("quiet_half"))
        )
        return slow.join(targets, on=key).with_columns(score=apply_sigmoid(log_odds))

    def tell(self, row: Row, target: str) -> str:
        return (
            f"called {target} about every {format_duration(row['gap'])}:"
            f" {format_count(row['calls'], 'time')} on"
            f" {format_count(row['days'], 'day')}"
        )
