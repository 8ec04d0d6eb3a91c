"""The site of a name: its registrable domain, or one tenant of shared hosting."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from stoutflow.context.lists import ABUSED, DYNAMIC_DNS, OWN_ADDRESS, POPULAR, PublicLists
from stoutflow.context.remote_services import SERVICE_KINDS
from stoutflow.flows.events import NO_NAME

# A site's kind: registered under a public suffix; a tenant of shared hosting; a dynamic-DNS name; a
# service on which anyone can have an account; or under no public suffix. The others are set by
# `mark_remote_services`.
HOSTING = pl.Enum(["registered", "tenant", "dynamic", "service", "unregistered", *SERVICE_KINDS])
INVALID = "invalid"  # reserved by RFC 2606; the site of names that no registry could hold
_MAX_LABEL_COUNT = 8  # of a suffix rule, with a site's own label
_VALID_NAME = r"^(?:[a-z0-9_-]+\.)*[a-z][a-z0-9-]*$"
_OVERLONG_LABEL = r"[a-z0-9_-]{64}"
_VALID_TAIL = (
    rf"(?:^|\.)((?:[a-z0-9_-]{{1,63}}\.){{0,{_MAX_LABEL_COUNT - 1}}}[a-z][a-z0-9-]{{0,62}})$"
)


@dataclass(frozen=True)
class Sites:
    """Small enough to send to workers. A site is plain ASCII, so it is safe in any rule file."""

    rules: pl.DataFrame  # a name suffix (`tail`), the `extra_labels` of a site, and its `hosting`
    popular: pl.Series
    ip_echo_names: pl.Series

    @classmethod
    def from_lists(cls, lists: PublicLists) -> Sites:
        rule = pl.first()
        is_private = rule.str.ends_with(" private")
        suffixes = (
            lists.suffixes()
            .to_frame()
            .select(
                tail=rule.str.strip_suffix(" private").str.strip_chars_start("*.!"),
                extra_labels=1
                + rule.str.starts_with("*").cast(pl.Int64)
                - rule.str.starts_with("!"),
                hosting=pl.when(is_private).then(pl.lit("tenant")).otherwise(pl.lit("registered")),
            )
        )
        tail, has_tenants = rule.str.strip_chars_start("."), rule.str.starts_with(".")
        abused = (
            lists.entries(ABUSED)
            .to_frame()
            .select(
                tail=tail,
                extra_labels=has_tenants.cast(pl.Int64),
                hosting=pl.when(has_tenants).then(pl.lit("tenant")).otherwise(pl.lit("service")),
            )
        )
        dynamic = (
            lists.entries(DYNAMIC_DNS)
            .to_frame()
            .select(tail=tail, extra_labels=pl.lit(1, pl.Int64), hosting=pl.lit("dynamic"))
        )
        rules = pl.concat([dynamic, abused, suffixes]).cast({"hosting": HOSTING})
        return cls(rules, lists.entries(*POPULAR), lists.entries(OWN_ADDRESS))

    def attach(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the columns of `find_sites`."""
        return attach_sites(rows, self.find_sites(rows["name"]))

    def find_sites(self, texts: pl.Series) -> pl.DataFrame:
        """Return the `site` of each distinct `name`, its `hosting`, and whether it is `popular`.

        `is_ip_echo` marks the services that return the caller's public address. An address in
        place of a name is its own site.
        """
        name, labels = pl.col("name"), pl.col("labels")
        names = texts.unique().drop_nulls().to_frame("name")
        is_valid = name.str.contains(_VALID_NAME) & ~name.str.contains(_OVERLONG_LABEL)
        names = names.with_columns(invalid_name=pl.when(~is_valid).then(name))
        invalid_name = pl.col("invalid_name")
        is_address = invalid_name.str.contains(r"^[0-9a-f.:]+$") & invalid_name.str.contains(
            NO_NAME
        )
        names = names.with_columns(is_address=is_address.fill_null(False))
        malformed, valid_tail = pl.when(~pl.col("is_address")).then(invalid_name), name
        # Compiling _VALID_TAIL is slow, and most inputs do not need it.
        if names.select(malformed.count()).item():
            extracted = malformed.str.extract(_VALID_TAIL).fill_null(INVALID)
            valid_tail = pl.when(malformed.is_null()).then(name).otherwise(extracted)
        names = names.with_columns(labels=valid_tail.str.split("."))
        names = names.with_columns(tail=_join_last_labels(2))
        names = names.hstack(self._match_rules(names))
        depth = pl.col("depth").fill_null(2)
        deep_site = pl.when(depth != 2).then(labels).list.tail(depth).list.join(".")
        sites = names.select(
            "name",
            site=pl.coalesce(pl.when("is_address").then(name), deep_site, "tail"),
            hosting=pl.when(~pl.col("is_address")).then(
                pl.col("hosting").fill_null("unregistered")
            ),
        )
        echo_names = self.ip_echo_names.implode()
        return sites.with_columns(
            popular=pl.col("site").is_in(self.popular.implode()),
            is_ip_echo=name.str.strip_prefix("www.").is_in(echo_names)
            | pl.col("site").is_in(echo_names),
        )

    def _match_rules(self, names: pl.DataFrame) -> pl.DataFrame:
        """Return each row's `hosting` and its site's label count (`depth`), by the longest rule."""
        tail, labels = pl.col("tail"), pl.col("labels")
        rules = self.rules.with_row_index("priority").with_columns(
            label_count=tail.str.count_matches(".", literal=True).cast(pl.Int64) + 1
        )
        # Few names end in the last two labels of a longer rule, and only those need long suffixes.
        long_rules = rules.filter(pl.col("label_count") > 2).select(labels=tail.str.split("."))
        long_tails = long_rules.select(_join_last_labels(2)).to_series().implode()
        names = names.select("labels", "tail").with_row_index()
        long_names = names.filter(tail.is_in(long_tails))
        long_names = long_names.with_columns(depth=pl.int_ranges(3, labels.list.len() + 1))
        suffixes = (
            names.select("index", tail=labels.list.last()),
            names.select("index", "tail"),
            long_names.explode("depth")
            .drop_nulls("depth")
            .select("index", tail=labels.list.tail("depth").list.join(".")),
        )
        candidates = pl.concat(suffixes)
        rules = rules.filter(tail.is_in(candidates["tail"].unique().implode()))
        # The last rule in this order wins.
        rules = rules.sort("label_count", "extra_labels", -pl.col("priority").cast(pl.Int64))
        matches = candidates.join(rules.select("tail").with_row_index("rule"), on="tail")
        best_rules = np.full(names.height, -1)
        np.maximum.at(best_rules, matches["index"].to_numpy(), matches["rule"].to_numpy())
        results = rules.select("hosting", depth=pl.col("label_count") + pl.col("extra_labels"))
        return results.select(pl.all().gather(pl.Series(best_rules).replace(-1, None)))


def _join_last_labels(count: int) -> pl.Expr:
    labels = (pl.col("labels").list.get(index, null_on_oob=True) for index in range(-count, 0))
    return pl.concat_str(labels, separator=".", ignore_nulls=True)


def attach_sites(rows: pl.DataFrame, sites: pl.DataFrame) -> pl.DataFrame:
    """Join `sites`, the result of `Sites.find_sites` for at least the names in `rows`."""
    return rows.join(sites, on="name", how="left", maintain_order="left")
