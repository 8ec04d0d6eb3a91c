"""A web shell in use: an external client's commands, posted to a script on a local server."""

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

# The extensions that web servers execute, and the path up to one.
_SCRIPT = (
    r"(?i)^(.*?\.(?:php\d?|phtml|phar|jsp[xf]?|as[hmp]x|asp|asa|cer|cf[cm]|cgi|pl|py))(?:[/;]|$)"
)


_MAX_SCRIPT_COUNT = 16  # per client and server


class WebShell(ServerSignal):
    name, title, signature_id = "web_shell", "Web shell in use", 1900027
    finds = "An outside client's repeated successful posts to one script that others do not use"
    category = "Web Application Attack"
    techniques = ("T1505.003",)
    benign_explanation = "An API with a single client, such as a partner's webhook."
    measures = ("posts", "script_share", "size_ratio", "other_clients")

    min_post_count = Limit(3, "Successful posts to the script")
    base = Weight(-3.5, "Forms and APIs take posts too")
    post_count = Weight(1.5, "Successful posts", (2, 8))
    script_share = Weight(
        1.5, "Their share of the client's requests meanwhile; a browser loads pages", (0.3, 0.8)
    )
    size_ratio = Weight(
        1.5, "The largest body over the smallest; password guesses are alike", (1.25, 2)
    )
    other_clients = Weight(-3.0, "Other clients with a successful request for the script", (1, 8))

    def score_attacks(self, activity: Activity) -> pl.DataFrame | None:
        requests = select_inbound_events(activity, "http")
        if requests.is_empty() or not (posts := requests.filter(operation="POST")).height:
            return None
        key, script = ["src_ip", "dst_ip", "dst_port"], PATH.str.extract(_SCRIPT).alias("script")
        size = pl.col("request_bytes").filter(pl.col("request_bytes") > 0)
        groups = (
            posts.filter(IS_HTTP_SUCCESS)
            .group_by(*key, script)
            .agg(
                pl.min("first"),
                pl.max("last"),
                posts=pl.sum("count"),
                size_ratio=(size.max() / size.min()).fill_null(1),
            )
            .filter(pl.col("script").is_not_null(), pl.col("posts") >= self.min_post_count)
        )
        if groups.is_empty():
            return None
        is_served = pl.col("dst_ip").is_in(groups["dst_ip"].implode())
        requests = activity.events.filter(is_served, kind="http").with_columns(script)
        by_script = requests.filter(IS_HTTP_SUCCESS).group_by("dst_ip", "script")
        clients = by_script.agg(other_clients=pl.n_unique("src_ip") - 1)
        groups = groups.join(clients, on=["dst_ip", "script"])
        # A server that answers every path gives a scanner thousands of groups.
        groups = groups.sort("other_clients", -pl.col("posts").cast(pl.Int64), "script")
        groups = groups.filter(pl.int_range(pl.len()).over(key) < _MAX_SCRIPT_COUNT)
        other_requests = (
            groups.join(requests.drop_nulls("operation"), on=key, suffix="_other")
            .filter(
                pl.col("script").ne_missing(pl.col("script_other")),
                pl.col("last_other") >= pl.col("first"),
                pl.col("first_other") <= pl.col("last"),
            )
            .group_by(*key, "script")
            .agg(other_requests=pl.sum("count"))
        )
        groups = groups.join(other_requests, on=[*key, "script"], how="left").with_columns(
            script_share=pl.col("posts") / (pl.col("posts") + pl.col("other_requests").fill_null(0))
        )
        log_odds = self.base() + self.post_count("posts") + self.script_share("script_share")
        log_odds += self.size_ratio("size_ratio") + self.other_clients("other_clients")
        return attach_inbound_members(groups.with_columns(score=apply_sigmoid(log_odds)), activity)

    def tell(self, row: Row, target: str) -> str:
        count = row["other_clients"]
        return (
            f"accepted {format_count(row['posts'], 'post')} from {target} to"
            f" {row['script']} on port"
            f" {row['dst_port']}, a script that"
            f" {format_count(count, 'other client') if count else 'no other client'} used"
        )
