"""Indicators that match a flow indirectly: by an alias, an answer, a certificate or a hash."""

from ipaddress import IPv4Address, IPv6Address, ip_network

import polars as pl

from stoutflow.context.indicators import Indicators, get_embedded_ipv4
from stoutflow.flows.addresses import AddressRange, AddressRanges, normalize_addresses
from stoutflow.flows.aggregates import list_request_hostnames, qualify_answers
from stoutflow.flows.encoding import decode_text
from stoutflow.flows.events import (
    COMMON_NAME_PATTERN,
    NO_NAME,
    explode_answers,
    join_certificates,
    unpack_details,
)
from stoutflow.flows.hostnames import match_domains

# `client` gave or looked up `name` for `server`. By `relation`, `domain` is the listed
#   name         domain of that name          alias        domain of a CNAME target of that name
#   answer       address of that name         target       address that a proxy was asked for
#   certificate  name in the certificate      fingerprint  certificate hash, JA3 or JA4
MATCH_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("client", "server", "name", "domain", "relation"), pl.String()),
        **dict.fromkeys(("first", "last"), pl.Float64()),
    }
)
# A certificate with more sites than this is a hosting provider's, and identifies none of them.
_MAX_CERTIFICATE_SITE_COUNT = 10
_HASH_FIELDS = ("certificate_hash", "ja3", "ja4")


def add_embedding_addresses(networks: AddressRanges, addresses: pl.Series) -> AddressRanges:
    """Add those of `addresses` that are a listed IPv4 address in NAT64 or 6to4 form."""
    distinct = addresses.drop_nulls().unique().cast(pl.String)
    candidates = distinct.filter(distinct.str.contains("^(64:ff9b|2002):")).str.replace("%.*", "")
    embedded = (get_embedded_ipv4(IPv6Address(text)) or IPv4Address(0) for text in candidates)
    is_listed = networks.contains(pl.Series(list(map(str, embedded)), dtype=pl.String))
    added = AddressRanges.of(AddressRange.of(ip_network(ip)) for ip in candidates.filter(is_listed))
    return AddressRanges(pl.concat([networks.table, added.table])) if added else networks


def match_indirectly(
    indicators: Indicators,
    conversations: pl.DataFrame,
    lookups: pl.DataFrame,
    hostnames: pl.DataFrame,
    details: pl.DataFrame,
) -> pl.DataFrame:
    """Return MATCH_SCHEMA for every relation but "name", from the tables of an aggregate."""
    events = _match_details(indicators, details)
    is_alias = pl.col("relation") == "alias"
    aliases = events.filter(is_alias).select("name", "domain", "relation").unique()
    lookups = lookups.select("src_ip", "name", "answers", "first", "last")
    names = pl.concat([aliases, _match_answers(indicators.networks, lookups)])
    columns = ("src_ip", "dst_ip", "name", "first", "last")
    # A flow to a proxy has the name, and its lookup was the proxy's.
    requests = list_request_hostnames(conversations)
    requests = pl.concat(rows.select(columns) for rows in (requests, hostnames))
    is_match = pl.col("name").is_in(names["name"].cast(requests["name"].dtype).implode())
    lookups = lookups.filter(is_match)
    resolved = qualify_answers(explode_answers(lookups)).select(columns)
    unresolved = lookups.filter(pl.col("answers").is_null()).rename({"answers": "dst_ip"})
    proxied = requests.filter(is_match).with_columns(is_request=True)
    used = pl.concat([resolved, unresolved.select(columns), proxied], how="diagonal")
    used = decode_text(used).join(names, on="name")
    # The other addresses in an answer are not listed, unlike a proxy that was given the name.
    answers = decode_text(resolved).select("dst_ip", "name").unique().with_columns(is_answer=True)
    used = used.join(answers, on=["dst_ip", "name"], how="left").filter(
        is_alias
        | (pl.col("dst_ip").str.replace("%.*", "") == pl.col("domain"))
        | (pl.col("is_answer").is_null() & pl.col("is_request"))
    )
    tables = (events.filter(~is_alias), used, _match_targets(indicators.networks, requests))
    renamed = (rows.rename({"src_ip": "client", "dst_ip": "server"}) for rows in tables)
    return pl.concat(rows.select(MATCH_SCHEMA.names()) for rows in renamed).drop_nulls("client")


def _is_listed(networks: AddressRanges, addresses: pl.Series) -> pl.Series:
    return add_embedding_addresses(networks, addresses).contains(addresses)


def _match_answers(networks: AddressRanges, lookups: pl.DataFrame) -> pl.DataFrame:
    answers = explode_answers(lookups.select("name", "answers").unique())
    answers = decode_text(answers.filter(_is_listed(networks, answers["dst_ip"]))).unique()
    return answers.select("name", domain="dst_ip", relation=pl.lit("answer"))


def _match_targets(networks: AddressRanges, requests: pl.DataFrame) -> pl.DataFrame:
    names = requests["name"].drop_nulls().unique().cast(pl.String)
    addresses = normalize_addresses(names.filter(names.str.contains(NO_NAME))).drop_nulls()
    listed = addresses.filter(_is_listed(networks, addresses)).cast(requests["name"].dtype)
    rows = decode_text(requests.filter(pl.col("name").is_in(listed.implode())))
    return rows.with_columns(domain="name", relation=pl.lit("target"))


def _match_details(indicators: Indicators, details: pl.DataFrame) -> pl.DataFrame:
    """Return the event groups that match, with `domain` and `relation`."""
    rows = details.filter(pl.col("kind").is_in(["dns", "tls", "quic", "certificate"]))
    distinct = rows.select("kind", "details", document="details").unique()
    fields = join_certificates(unpack_details(distinct))
    common_name = pl.col("subject").str.extract(COMMON_NAME_PATTERN).str.to_lowercase()
    names = pl.col("certificate_names").str.split(",")
    site_count = names.list.eval(pl.element().str.extract(r"([^.]+\.[^.]+)$")).list.n_unique()
    own_names = pl.when(site_count <= _MAX_CERTIFICATE_SITE_COUNT).then("certificate_names")
    texts = {
        "alias": pl.col("aliases"),
        "certificate": pl.concat_str(common_name, own_names, separator=",", ignore_nulls=True),
        "fingerprint": pl.concat_str(_HASH_FIELDS, separator=",", ignore_nulls=True),
    }
    values = pl.concat(
        fields.select("document", value=text.str.split(","), relation=pl.lit(relation))
        for relation, text in texts.items()
    ).explode("value")
    is_hash, value = pl.col("relation") == "fingerprint", pl.col("value")
    hashes = values.filter(is_hash, value.is_in(list(indicators.fingerprints)))
    values = values.filter(~is_hash)
    domains = match_domains(values["value"], indicators.domains)
    matches = pl.concat(
        [values.join(domains, left_on="value", right_on="name"), hashes.with_columns(domain=value)]
    )
    matches = matches.select("domain", "relation", details="document").unique()
    rows = rows.select("src_ip", "dst_ip", "name", "details", "first", "last")
    return decode_text(rows.join(matches, on="details").drop("details"))
