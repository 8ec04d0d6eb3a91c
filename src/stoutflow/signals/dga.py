"""Domain generation: malware queries generated domains until one is registered.

The spelling of the names adds no points, so dictionary-based generators are found too.
"""

import polars as pl

from stoutflow.context.assets import MAIL, NAT, PROXY, RESOLVER
from stoutflow.features.channel.activity import Activity
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import MAX_MISCONFIGURATION_SCORE, TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Hosts append these to any name that fails, such as a browser's random test names.
_SEARCH_SUFFIXES = [
    *("local", "localdomain", "lan", "home", "corp", "internal", "intranet", "private", "domain"),
    *("gateway", "router", "modem", "station", "workgroup", "invalid"),
]
# A run of four consonants, or digits and letters in turn, in the first label.
_RANDOM_LABEL = r"^[^.]*([b-df-hj-np-tv-xz]{4}|\d[a-z]+\d+[a-z])"
_SITE_COLUMNS = ("hosting", "server_hosts", "popularity", "is_local_domain")


class Dga(Signal):
    name, title, signature_id = "dga", "Generated names", 1900016
    finds = "Lookups of many unlisted domains that do not exist"
    benign_explanation = (
        "A crawler, a mail filter or a security tool that works through a list of domains."
    )
    category = TROJAN
    subject = "host"
    view, needs = "lookups", ("lookups",)
    techniques = ("T1568.002",)
    measures = ("missing", "share", "peak")
    others_predicate = "ask for any of them"

    min_domain_count = Limit(6, "Domains that do not exist", key="fewest")
    burst = Limit(600, "Seconds within which one round of tries falls")
    base = Weight(-4.5, "People mistype, and pages link to dead sites")
    missing = Weight(4.0, "Domains that do not exist", (5, 60))
    share = Weight(1.5, "Their share of the unlisted domains that the host asked for", (0.05, 0.5))
    peak = Weight(2.0, "The most in one round", (3, 12))
    gateway = Weight(
        -3.0, "The host asks on behalf of others, and few of its names fail", key="many_users"
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        result, site = pl.col("result"), pl.col("site")
        suffix = site.str.extract(r"\.([^.]+)$")
        is_address_query = pl.col("query_type").is_in(["A", "AAAA"]).fill_null(True)
        lookups = activity.flows.select("channel", "time", "query_type", "result").filter(
            is_address_query
        )
        outcomes = (
            lookups.with_columns(has_reply=result != "asked", is_missing=result != "answered")
            .group_by("channel")
            .agg(pl.any("has_reply"), pl.all("is_missing"), pl.min("time"))
        )
        if outcomes["is_missing"].sum() < self.min_domain_count:
            return None
        # An unanswered query counts if the host gets other replies: a resolver that cannot reach
        # a name's servers, or that blocks the name, sends none.
        sites = (
            outcomes.join(
                activity.channels.select("channel", "src_ip", "site", *_SITE_COLUMNS), on="channel"
            )
            .with_columns(pl.col("is_missing") & pl.col("has_reply").any().over("src_ip"))
            .filter(pl.col("popularity") == 0, ~pl.col("is_local_domain"))
            .group_by("src_ip", "site")
            .agg(
                pl.first("hosting", "server_hosts"), pl.all("is_missing"), pl.min("time"), "channel"
            )
            .with_columns(suffix=suffix)
        )
        suffix = pl.col("suffix")
        is_in_use = (
            (~pl.col("is_missing") | site.str.contains(r"^(wpad|isatap)\.")).any().over(suffix)
        )
        is_local = (pl.col("hosting") == "unregistered") & (
            suffix.is_in(_SEARCH_SUFFIXES) | is_in_use
        )
        sites = sites.filter(suffix.is_not_null(), ~is_local)
        missing = sites.with_columns(share=pl.mean("is_missing").over("src_ip")).filter(
            "is_missing"
        )
        missing = missing.with_columns(
            burst_count=pl.len().over("src_ip", pl.col("time") // self.burst)
        )
        hosts = missing.group_by("src_ip").agg(
            pl.first("share"),
            missing=pl.len(),
            random_share=site.str.contains(_RANDOM_LABEL).mean(),
            peak=pl.max("burst_count"),
            members=pl.col("channel").explode(),
            other_hosts=pl.col("server_hosts").median() - 1,
        )
        hosts = hosts.filter(pl.col("missing") >= self.min_domain_count)
        if hosts.is_empty():
            return None
        relays = activity.all_visits.select(
            pl.col("src_ip").filter(pl.any_horizontal(RESOLVER, MAIL, PROXY, NAT))
        )
        is_relay = pl.col("src_ip").is_in(relays["src_ip"].implode())
        # Lookups of existing names are cheap decoys, so they never excuse random names.
        is_ordinary = pl.col("random_share") < 0.4
        is_stale_list = is_ordinary & (self.share.scale("share") == 0)
        log_odds = (
            self.base()
            + self.missing("missing")
            + self.share("share")
            + self.peak("peak")
            + self.gateway(is_relay) * (1 - self.share.scale("share"))
        )
        max_score = pl.when(is_stale_list).then(MAX_MISCONFIGURATION_SCORE).otherwise(1.0)
        score = pl.min_horizontal(apply_sigmoid(log_odds), max_score)
        return hosts.with_columns(score=score, is_stale_list=is_stale_list)

    def get_benign_explanation(self, row: Row) -> str:
        if row["is_stale_list"]:
            return "A misconfiguration: a script or a filter resolves a list with expired domains."
        return self.benign_explanation

    def tell(self, row: Row, target: str) -> str:
        if row["is_stale_list"]:
            return (
                f"probably resolves an outdated list: it looked up {target}, which do not exist,"
                f" but do not look random and are only {row['share']:.0%} of its unlisted domains"
            )
        return (
            f"looked up {target}, none of which exists: up to"
            f" {format_count(row['peak'], 'new one')}"
            f" within {format_duration(self.burst)}, and {row['share']:.0%} of all its"
            " unlisted domains"
        )
