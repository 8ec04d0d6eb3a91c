"""A login from outside that succeeds after password guessing."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.formatting import format_count
from stoutflow.signals.core.server import (
    IS_HTTP_SUCCESS,
    PATH,
    ServerSignal,
    attach_inbound_members,
    select_inbound_events,
)
from stoutflow.signals.core.signal import Row
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid


class GuessedLogin(ServerSignal):
    name, title, signature_id = "guessed_login", "Login after guessing", 1900028
    finds = "A login from outside that succeeds after the same client has failed many times"
    category = "Successful User Privilege Gain"
    techniques = ("T1110", "T1078")
    benign_explanation = (
        "A client with an old password that was then corrected. Zeek infers an SSH login's result"
        " from packet sizes, so check the server's own log."
    )
    measures = ("failures", "successes")

    min_failure_count = Limit(5, "Failed logins before the first success")
    base = Weight(-1.5, "Users mistype their passwords")
    failure_count = Weight(3.5, "Failed logins on that port of any local host", (5, 100))

    def score_attacks(self, activity: Activity) -> pl.DataFrame | None:
        events = select_inbound_events(activity, "ssh", "ntlm", "kerberos", "smb", "http")
        if events.is_empty():
            return None
        # HTTP authentication protects a path, so only a success on that path counts.
        is_http = pl.col("kind") == "http"
        is_failure = (
            pl.when(is_http).then(pl.col("status") == "401").otherwise(~pl.col("succeeded"))
        )
        is_success = pl.when(is_http).then(IS_HTTP_SUCCESS).otherwise("succeeded")
        service = pl.when(is_http).then(pl.col("dst_ip") + PATH).otherwise(pl.lit(""))
        failures = events.filter(is_failure).with_columns(service=service)
        if failures["count"].sum() < self.min_failure_count:
            return None
        key = ["src_ip", "dst_port", "service"]
        successes = events.filter(is_success).with_columns(service=service)
        starts = successes.group_by(key).agg(success_time=pl.min("first"))
        # A group's failures are assumed to be evenly spaced.
        elapsed, span = (pl.col(name) - pl.col("first") for name in ("success_time", "last"))
        counts = (
            failures.join(starts, on=key)
            .filter(elapsed > 0)
            .group_by(key)
            .agg(failures=(1 + (pl.col("count") - 1) * (elapsed / span).clip(0, 1)).floor().sum())
            .filter(pl.col("failures") >= self.min_failure_count)
        )
        groups = (
            successes.join(counts, on=key)
            .group_by(*key, "dst_ip")
            .agg(pl.min("first", "user"), pl.max("last", "failures"), successes=pl.sum("count"))
        )
        score = apply_sigmoid(self.base() + self.failure_count("failures"))
        return attach_inbound_members(groups.with_columns(score=score), activity)

    def tell(self, row: Row, target: str) -> str:
        user = f" as {row['user']}" if row["user"] else ""
        return (
            f"accepted {format_count(row['successes'], 'login')}{user} from {target} on port"
            f" {row['dst_port']} after {format_count(int(row['failures']), 'failed one')}"
        )
