"""DNS tunnels: data in the names that a host queries under one site, or in the answers."""

import zlib

import polars as pl

from stoutflow.features.channel.activity import DAY, Activity
from stoutflow.features.channel.expressions import hash_keys
from stoutflow.features.channel.timing import measure_presence
from stoutflow.formatting import format_bytes, format_count, format_duration
from stoutflow.signals.core.finding import MEDIUM
from stoutflow.signals.core.signal import TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Record types that can hold arbitrary data, and that a client does not need in order to connect.
_DATA_TYPES = ["TXT", "NULL", "CNAME", "MX", "KEY", "ANY", "65399"]
_MAX_COMPRESSED_NAMES = 2000  # the size of the rest is extrapolated
_MIN_POOLED_SITE_COUNT = 3
_SITE_COLUMNS = ("popularity", "is_local_domain", "contacted_names", "server_hosts")


class DnsTunnel(Signal):
    name, title, signature_id = "dns_tunnel", "DNS tunnel", 1900014
    finds = "Data in the names that a host asks about one site, or in the answers, at any pace"
    benign_explanation = (
        "Security software that checks files or senders against its maker's list by DNS."
    )
    category = TROJAN
    view, one_target, needs = "lookups", True, ("lookups",)
    techniques = ("T1071.004", "T1048.003")
    measures = ("names", "carried", "returned", "lookups", "present")
    others_predicate = "look this server up"

    min_lookup_count = Limit(10, "Lookups", key="fewest")
    min_pooled_length = Limit(
        20, "Characters before the site, from which a host's unknown sites count together"
    )
    base = Weight(-5.0, "Large sites have many names, and mail servers ask for text records")
    carried = Weight(5.0, "Bytes of the distinct names, once compressed", (100, 2000))
    returned = Weight(5.0, "Or bytes in text and similar answers", (500, 4000))
    polling = Weight(3.5, "Or seconds for which it kept asking for such answers", (1800, DAY / 2))
    distinct = Weight(2.0, "Distinct names, which no cache can answer", (4, 60))
    long_names = Weight(1.5, "Compressed bytes a name; host names are short", (6, 20))
    data_records = Weight(1.5, "The share of lookups that ask for text or similar records")
    contacted = Weight(
        -5.0, "The share of the names that the host went on to contact", (0.1, 0.6), key="reached"
    )
    known = Weight(-4.0, "The site is among the top million")
    local_domain = Weight(
        -3.5, "It is the network's own domain, which hosts add to any name", key="own"
    )
    prevalent = Weight(-3.0, "Hosts that ask about the site", (3, 30), key="shared")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = activity.channels.select(
            "channel", "flows", "src_ip", "site", *_SITE_COLUMNS, group=hash_keys("src_ip", "site")
        )
        rows = self._score_groups(activity, channels)
        if rows is not None:
            channels = channels.join(rows.filter(pl.col("score") >= MEDIUM), "group", "anti")
        pooled = self._pool_sites(activity, channels)
        if (pools := self._score_groups(activity, pooled)) is None:
            return rows
        pools = pools.with_columns(subject=pl.lit("host"), other_hosts=pl.lit(0, pl.UInt32))
        if rows is None:
            return pools
        is_pooled = pl.col("members").list.first().is_in(pooled["channel"].implode())
        rows = rows.filter(~is_pooled).with_columns(subject=pl.lit(self.subject))
        return pl.concat([rows, pools], how="diagonal_relaxed")

    def _pool_sites(self, activity: Activity, channels: pl.DataFrame) -> pl.DataFrame:
        """Group by host the unknown sites with long names, over which a tunnel may be spread."""
        channels = channels.filter(
            pl.col("popularity") == 0, ~pl.col("is_local_domain"), contacted_names=0
        )
        length = pl.col("name").str.len_bytes().cast(pl.Int64) - pl.col("site").str.len_bytes()
        lengths = (
            activity.select_flows(channels, "site", "name")
            .group_by("channel")
            .agg(length=length.mean())
        )
        channels = channels.join(
            lengths.filter(pl.col("length") > self.min_pooled_length), "channel", "semi"
        )
        channels = channels.filter(pl.n_unique("site").over("src_ip") >= _MIN_POOLED_SITE_COUNT)
        return channels.with_columns(
            pl.median("server_hosts").over("src_ip"), group=hash_keys("src_ip")
        )

    def _score_groups(self, activity: Activity, channels: pl.DataFrame) -> pl.DataFrame | None:
        channels = channels.filter(pl.sum("flows").over("group") >= self.min_lookup_count)
        if channels.is_empty():
            return None
        lookups = activity.select_flows(
            channels, "group", "site", "name", "query_type", "answer_bytes", "time", "duration"
        ).with_columns(
            is_data=pl.col("query_type").is_in(_DATA_TYPES).fill_null(False),
            is_new_name=hash_keys("group", "name").is_first_distinct(),
        )
        queries = lookups.group_by("group").agg(
            lookups=pl.len(), names=pl.sum("is_new_name"), data_share=pl.mean("is_data")
        )
        queries = queries.filter((pl.col("names") >= 4) | (pl.col("data_share") > 0.5))
        if queries.is_empty():
            return None
        lookups, is_data = lookups.join(queries, on="group", how="semi"), pl.col("is_data")
        labels = pl.col("name").str.strip_suffix(pl.col("site")).unique().sort()
        payloads = lookups.group_by("group").agg(
            text=labels.head(_MAX_COMPRESSED_NAMES).str.join(""),
            returned=pl.col("answer_bytes").filter(is_data).sum(),
            # Repeated queries for one record carry no new data.
            sizes=hash_keys("name", "answer_bytes").filter(is_data).n_unique(),
        )
        queries = queries.join(payloads, on="group")
        sizes = pl.Series(
            [len(zlib.compress(text.encode())) for text in queries["text"]], dtype=pl.Int64
        )
        sites = channels.group_by("group").agg(
            pl.first("src_ip", *_SITE_COLUMNS), members="channel"
        )
        names, data_share = pl.col("names"), pl.col("data_share")
        rows = queries.with_columns(
            carried=sizes * (queries["names"] / _MAX_COMPRESSED_NAMES).clip(1)
        )
        rows = rows.join(sites, on="group").join(
            measure_presence(lookups, present=1800), on="group"
        )
        new_answer_bytes = pl.col("returned") * (2 * pl.col("sizes") / pl.col("lookups")).clip(0, 1)
        data_log_odds = pl.max_horizontal(
            self.carried("carried"),
            self.returned(new_answer_bytes),
            self.polling("present") * data_share,
        )
        log_odds = (
            self.base()
            + data_log_odds
            + self.distinct(names)
            + self.long_names(pl.col("carried") / names) * self.distinct.scale(names)
            + self.data_records(data_share)
            + self.contacted(pl.col("contacted_names") / names) * (1 - data_share)
            + self.known("popularity")
            + self.local_domain("is_local_domain")
            + self.prevalent("server_hosts")
        )
        # Padding adds to flows, and changes no lookup.
        return rows.with_columns(
            score=apply_sigmoid(log_odds),
            proven_score=apply_sigmoid(log_odds),
            other_hosts=pl.col("server_hosts") - 1,
        )

    def tell(self, row: Row, target: str) -> str:
        text = f"made {format_count(row['lookups'], 'lookup')} under {target}"
        text += (
            f" over {format_duration(max(row['present'], 1))}:"
            f" {format_count(row['names'], 'distinct name')}"
        )
        text += f" that hold {format_bytes(row['carried'])} of data"
        returned = f", with {format_bytes(row['returned'])} in text answers"
        return text + (returned if row["returned"] else "")
