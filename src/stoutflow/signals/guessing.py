"""Password guessing from outside. A logged success is a finding of `guessed_login`."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import GROUP_SECONDS, is_login, list_answered_values
from stoutflow.formatting import format_count, format_duration, format_list
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class Guessing(Signal):
    name, title, signature_id = "guessing", "Password guessing", 1900011
    finds = "Many brief connections from outside to a login service, such as SSH, RDP or mail"
    needs = ("every packet",)
    category = "Attempted User Privilege Gain"
    techniques = ("T1110",)
    subject = "service"
    outbound, inbound = False, True
    benign_explanation = "A client with an old password, or a monitor."
    measures = ("flows", "guesses", "peak", "took")

    min_guess_count = Limit(15, "Brief connections", key="fewest_guesses")
    max_login_bytes = Limit(
        30_000, "Bytes of a refused login, with its key exchange or certificate", key="brief"
    )
    base = Weight(-4.0, "A mail client or a monitor also logs in again and again")
    guess_count = Weight(2.5, "Brief connections", (15, 500), key="many")
    peak_rate = Weight(3.0, "The most in a minute", (3, 30), key="quick")
    spread = Weight(1.5, "Hosts that answered", (1, 5))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels, key = activity.channels.filter(is_login()), ["src_ip", "dst_port"]
        if channels.is_empty():
            return None
        is_brief = ~pl.col("failed") & (pl.col("sent") + pl.col("received")).is_between(
            1, self.max_login_bytes
        )
        attempts = activity.flows.filter(is_brief).select("channel", minute=pl.col("time") // 60)
        peaks = (
            attempts.join(channels, on="channel")
            .group_by(*key, "minute")
            .len()
            .group_by(key)
            .agg(guesses=pl.sum("len"), peak=pl.max("len"))
            .filter(pl.col("guesses") >= self.min_guess_count)
        )
        groups = channels.group_by(key).agg(
            pl.sum("flows"),
            took=GROUP_SECONDS,
            members="channel",
            answered=list_answered_values("dst_ip"),
        )
        log_odds = self.base() + self.guess_count("guesses") + self.peak_rate("peak")
        log_odds += self.spread(pl.col("answered").list.len())
        return groups.join(peaks, on=key).with_columns(score=apply_sigmoid(log_odds), other_hosts=0)

    def tell(self, row: Row, target: str) -> str:
        return (
            f"made {format_count(row['flows'], 'connection')} to {target} within"
            f" {format_duration(row['took'])},"
            f" up to {format_count(row['peak'], 'brief one')} a minute, as when guessing passwords;"
            f" {format_list(row['answered'], 'hosts')} answered"
        )
