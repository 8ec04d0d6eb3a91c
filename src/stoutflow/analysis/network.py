"""What is usual in the network over a period, and which flows the signals need singly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from stoutflow.analysis.merge import MergedTraffic, explode_minutes, merge_aggregates
from stoutflow.context.assets import RESOLVER, Assets
from stoutflow.context.indicators import Indicators
from stoutflow.context.lists import PublicLists
from stoutflow.context.matching import MATCH_SCHEMA, add_embedding_addresses, match_indirectly
from stoutflow.context.remote_services import mark_remote_services
from stoutflow.context.sites import Sites, attach_sites
from stoutflow.errors import InputError
from stoutflow.features.channel.activity import (
    DAY,
    Activity,
    IndicatorMatches,
    build_target_history,
    find_baseline_services,
)
from stoutflow.features.channel.conversations import (
    CONVERSATION_KEY,
    SITE_COLUMNS,
    NameUsage,
    hash_conversation,
    is_login,
    merge_conversations,
    merge_visits,
)
from stoutflow.features.channel.reputation import is_public_resolver
from stoutflow.features.channel.roles import (
    assign_roles,
    count_client_servers,
    count_server_clients,
)
from stoutflow.features.channel.spoofing import find_spoofed_channels
from stoutflow.features.channel.visibility import OneSidedSubnets
from stoutflow.flows.aggregates import HourlyAggregate
from stoutflow.flows.direction import IS_ICMP, IS_LOOKUP
from stoutflow.flows.encoding import TEXT, decode_text, get_code
from stoutflow.flows.events import explode_answers, join_certificates, unpack_details
from stoutflow.flows.hostnames import PAIR_KEY, match_domains
from stoutflow.flows.mac_observations import NO_MAC_OBSERVATIONS
from stoutflow.flows.networks import LocalNetworks, is_in_networks, is_private, parse_network
from stoutflow.flows.period import MAX_IDLE_GAP_SECONDS, Period
from stoutflow.flows.sorting import Runs, sort_by_keys
from stoutflow.signals.core.signal import Signal

# Each is ranked and reported, at about 2 kB of memory. A fully used /13 network still fits.
MAX_HOST_COUNT = 600_000
_SLOT_MINUTES = 5  # a host that starts a flow in a slot counts as active throughout it
_ANSWER_LIFETIME_SECONDS = 30 * DAY  # before the period, in which an answer still verifies a name
_MIN_SUFFIXED_NAME_COUNT = 4
_REVERSE_NAME = r"^([\da-f]{1,3}\.)+(in-addr|ip6)\.arpa$"
_UNROUTED_NETWORKS = tuple(
    map(parse_network, ("127.0.0.0/8", "169.254.0.0/16", "fe80::/10", "::1"))
)
_IS_INBOUND = ~pl.col("from_inside") & pl.col("to_local")


@dataclass(frozen=True)
class EarlierHistory:
    """What a state holds from before the period."""

    endpoints: pl.DataFrame  # each `dst_ip` and `name`, with `is_answer`, `count`, `first`, `last`
    active_times: Sequence[float]  # at least one for each day with traffic


@dataclass(frozen=True)
class AnalysisOptions:
    signals: Sequence[Signal]
    assets: Assets = field(default_factory=Assets)
    lists: PublicLists = field(default_factory=PublicLists)
    indicators: Indicators | None = None
    local: LocalNetworks | None = None  # None to infer it
    since: float = -math.inf
    mac_observations: pl.DataFrame = field(default_factory=lambda: NO_MAC_OBSERVATIONS)
    earlier: EarlierHistory | None = None


@dataclass(frozen=True)
class Network:
    traffic: MergedTraffic
    outbound: Activity  # of local clients
    inbound: Activity  # of external clients and local servers
    transit: pl.DataFrame  # conversations without a local endpoint that match an indicator
    hosts: pl.DataFrame  # each local client's `flows`, `observed` seconds and roles
    hours: pl.DataFrame  # `traffic.hours`, without the superseded and the spoofed
    # Aligned with the merged rows. `channel` is null in those that no signal reads singly.
    conversation_targets: pl.DataFrame
    lookup_targets: pl.DataFrame
    suppliers: frozenset[str]
    one_sided: OneSidedSubnets
    transit_flow_count: int


def build_network(options: AnalysisOptions, *aggregates: HourlyAggregate) -> Network:
    traffic = merge_aggregates(
        aggregates, options.since, options.local, options.assets, options.mac_observations
    )
    period, local = traffic.period, traffic.local
    listed = _match_indicators(traffic, options)
    rows = _annotate_rows(traffic, listed)
    one_sided = OneSidedSubnets.detect(rows.filter("logged"))
    is_attempt = (rows["purpose"] == "attempt") | one_sided.is_unobserved_request(rows)
    rows = decode_text(rows.with_columns(is_attempt=is_attempt & ~traffic.is_superseded))
    rows = rows.with_columns(
        pl.when(~IS_ICMP).then("dst_port"), logged_port="dst_port", channel=hash_conversation()
    )
    sites = _find_sites(traffic, options)
    if sites is not None:
        rows = attach_sites(rows, sites).with_columns(
            visit=pl.col("channel") + pl.col("site").hash()
        )
    attempts = rows.filter("is_attempt")
    flags = ("inside", "from_inside", "to_local", "listed")
    conversations = merge_conversations(attempts, *flags)
    spoofed = find_spoofed_channels(conversations)
    hours = traffic.hours.filter(~traffic.is_superseded.gather(traffic.conversations.row_indices))
    if spoofed.height:
        conversations = conversations.join(spoofed, on="channel", how="anti")
        hours = _drop_spoofed(hours, spoofed, conversations)
    unobservable = one_sided.find_unobservable_replies(conversations) if one_sided else None
    if unobservable is not None:
        is_observable = ~pl.col("channel").is_in(unobservable.implode())
        conversations = conversations.with_columns(pl.col("failures") * is_observable)
    outbound, inbound = conversations.filter("from_inside"), conversations.filter(_IS_INBOUND)
    transit = conversations.filter(~pl.col("from_inside"), ~pl.col("to_local"))
    hosts, active_times = _summarize_hosts(hours, local, period)
    if not (
        local.inferred
        or hosts.height
        or inbound.height
        or spoofed.height
        or transit["listed"].any()
    ):
        raise InputError(f"no flow involves the local network {', '.join(local.names())}")
    roles = options.assets.with_roles(
        assign_roles(count_client_servers(outbound), count_server_clients(conversations))
    )
    usage, lookup_targets = None, pl.DataFrame()
    if sites is not None:
        lookups, lookup_targets = _merge_lookups(traffic, sites)
        visits = merge_visits(attempts.filter("from_inside"))
        usage = NameUsage(visits, _count_answers(traffic, options, sites, roles), lookups)
    profiles = hosts.select("src_ip", "observed", "daily_observed").join(roles, on="src_ip")
    activity = Activity.from_channels(outbound, profiles, period, usage, options.lists)
    history, suppliers = _build_history(activity, active_times, options.earlier, sites)
    logged = rows.filter("logged")
    is_sampled = 2 * logged.drop_nulls("sampling")["flows"].sum() > logged["flows"].sum()
    common: dict[str, Any] = {
        "indicators": listed,
        "reply_unobservable": unobservable,
        "sampled": is_sampled,
        "events": _select_events(traffic, sites),
    }
    candidates = _select_candidates(conversations)
    is_candidate = pl.col("is_attempt") & pl.col("channel").is_in(candidates.implode())
    return Network(
        traffic,
        replace(activity, history=history, forged=spoofed, inbound_channels=inbound, **common),
        Activity(inbound, period, 0, inbound=True, **common),
        transit.filter("listed"),
        hosts.join(roles, on="src_ip", how="left"),
        hours,
        rows.select(
            "failed",
            pl.col("^visit$|^logged_.*$"),
            pl.when(is_candidate).then("channel"),
            client=pl.col("src_ip").hash(),
            host=pl.when(pl.col("from_inside") & ~traffic.is_superseded).then(
                traffic.conversations.rows["src_ip"]
            ),
        ),
        lookup_targets,
        suppliers,
        one_sided,
        int(transit.filter(~pl.col("src_ip").is_in(["0.0.0.0", "::"]))["flows"].sum()),
    )


def _match_indicators(traffic: MergedTraffic, options: AnalysisOptions) -> IndicatorMatches | None:
    if not (indicators := options.indicators):
        return None
    names = traffic.build_hostname_index(domains=list(indicators.domains)).names
    names = names.join(match_domains(names["name"], indicators.domains), on="name")
    named = names.drop_nulls("src_ip").rename({"src_ip": "client", "dst_ip": "server"})
    named = named.with_columns(relation=pl.lit("name")).select(MATCH_SCHEMA.names())
    rows = traffic.conversations.rows
    tables = (rows, traffic.lookups.rows, traffic.hostnames, traffic.details)
    named = pl.concat([named, match_indirectly(indicators, *tables)])
    # Any external client can send a listed name to a local server. Its TLS stack is evidence.
    is_inbound = ~traffic.local.holds(named["client"]) & traffic.local.holds(named["server"])
    named = named.filter(~is_inbound.fill_null(False) | (named["relation"] == "fingerprint"))
    addresses = pl.concat([rows["src_ip"].unique(), rows["dst_ip"].unique()])
    networks = add_embedding_addresses(indicators.networks, addresses)
    return IndicatorMatches(networks, named, options.since)


def _annotate_rows(traffic: MergedTraffic, listed: IndicatorMatches | None) -> pl.DataFrame:
    rows, local = traffic.conversations.rows, traffic.local
    clients, servers = rows["src_ip"], rows["dst_ip"]
    from_local, to_local = local.holds(clients), local.holds(servers)
    is_listed = from_local & False
    if listed:
        is_listed = is_in_networks(servers, listed.networks) | is_in_networks(
            clients, listed.networks
        )
        # Without a local endpoint, only a match keeps a flow, so a listed name must count here too.
        is_listed |= ~from_local & ~to_local & servers.is_in(listed.named["server"].implode())
        if (hellos := listed.named.filter(relation="fingerprint")).height:
            keys = hellos.select(
                src_ip=pl.col("client").cast(TEXT), dst_ip=pl.col("server").cast(TEXT)
            )
            is_listed |= rows.select(
                PAIR_KEY.is_in(keys.select(PAIR_KEY.implode()).to_series())
            ).to_series()
    # A private range that --local omits may be a VPN's or a rogue device's, so it is external.
    # The resolver, and the addresses of one host or link, are internal in any case.
    is_internal = is_in_networks(servers, _UNROUTED_NETWORKS)
    is_internal |= is_private(servers) & (rows.select(IS_LOOKUP).to_series() | local.inferred)
    return rows.with_columns(
        flows=pl.col("count").cast(pl.Int64),
        failures=pl.col("count").cast(pl.Int64) * pl.col("failed"),
        from_inside=from_local,
        to_local=to_local,
        inside=to_local | is_internal,
        listed=is_listed,
    )


def _find_sites(traffic: MergedTraffic, options: AnalysisOptions) -> pl.DataFrame | None:
    """Return the site of every name, or None if the period has no events."""
    conversations, lookups = traffic.conversations.rows, traffic.lookups.rows
    if not (
        conversations["name_source"].count() or conversations["name"].count() or lookups.height
    ):
        return None
    tables = [conversations, lookups, traffic.hostnames]
    tables += [options.earlier.endpoints] if options.earlier else []
    names = pl.concat(rows["name"].unique() for rows in tables).unique()
    return mark_remote_services(Sites.from_lists(options.lists).find_sites(names.cast(pl.String)))


def _select_events(traffic: MergedTraffic, sites: pl.DataFrame | None) -> pl.DataFrame:
    """Return `Activity.events`. Most events are of requests to popular sites, and are left out."""
    rows, local = traffic.details.filter(pl.col("kind") != "dns"), traffic.local
    rows = rows.with_columns(
        from_inside=local.holds(rows["src_ip"]), to_local=local.holds(rows["dst_ip"])
    )
    if sites is None:
        sites = pl.DataFrame(schema={"name": pl.String, "site": pl.String})
    else:
        popular = sites.filter("popular", hosting="registered")["name"].cast(TEXT).implode()
        rows = rows.filter(pl.col("to_local") | ~pl.col("name").is_in(popular).fill_null(False))
    rows = decode_text(join_certificates(unpack_details(rows)))
    rows = attach_sites(rows, sites.select("name", "site"))
    return rows.with_columns(channel=hash_conversation())


def _drop_spoofed(
    hours: pl.DataFrame, spoofed: pl.DataFrame, conversations: pl.DataFrame
) -> pl.DataFrame:
    """Drop the sources that only took part in a flood, so that they count as hosts nowhere."""
    sources = spoofed.join(conversations, on="src_ip", how="anti")["src_ip"].implode()
    return hours.filter(~pl.col("src_ip").is_in(sources))


def _summarize_hosts(
    hours: pl.DataFrame, local: LocalNetworks, period: Period
) -> tuple[pl.DataFrame, list[float]]:
    """Return each local client's `flows` and `observed` seconds, and the times with traffic."""
    hours = hours.select("src_ip", "first", "minutes", "count").filter(local.holds(hours["src_ip"]))
    key = get_code("src_ip").cast(pl.Int64) * (1 << 32) + (pl.col("first") // 3600).cast(pl.Int64)
    runs = Runs(sort_by_keys(hours.with_columns(key=key), "key"), "key")
    by_hour = runs.first("src_ip").with_columns(
        runs.reduce(np.minimum, "first"),
        runs.reduce(np.bitwise_or, "minutes"),
        flows=runs.reduce(np.add, pl.col("count").cast(pl.Int64)),
    )
    hosts = by_hour.group_by("src_ip").agg(pl.sum("flows"))
    if hosts.height > MAX_HOST_COUNT:
        raise InputError(
            f"over {MAX_HOST_COUNT:,} local addresses start flows, too many to rank: "
            "narrow --local, or scan a shorter time with --since and --until"
        )
    slots = explode_minutes(
        by_hour.select("src_ip", "first", "minutes").sort("first"), _SLOT_MINUTES
    )
    gaps = pl.col("time").diff().clip(upper_bound=MAX_IDLE_GAP_SECONDS)
    observed = (gaps.sum() + 60 * _SLOT_MINUTES).clip(upper_bound=max(period.observed, 1.0))
    daily = observed
    if period.end - period.start > DAY:
        daily = gaps.fill_null(0).rolling_sum_by(pl.col("time").cast(pl.Int64), f"{DAY}i").max()
    uptimes = slots.group_by("src_ip").agg(observed=observed, daily_observed=daily)
    hosts = hosts.join(uptimes, on="src_ip")
    return decode_text(hosts), by_hour["first"].unique().to_list()


def _find_suffixed_names(traffic: MergedTraffic, sites: pl.DataFrame) -> pl.Series:
    """Return the names that are a contacted server's name under a search suffix.

    A resolver library retries names like this, and they carry no data of their own.
    """
    contacted = traffic.conversations.rows["name"].drop_nulls().unique().cast(pl.String).implode()
    name, labels = pl.col("name"), pl.col("labels")
    names = sites.filter(~pl.col("popular"), name.str.count_matches(".", literal=True) >= 3)
    # The prefix has at least two labels, and ends before the site.
    site_depth = pl.col("site").str.count_matches(".", literal=True).cast(pl.Int64) + 1
    names = names.select(name, labels=name.str.split("."), site_depth=site_depth)
    prefixes = names.with_columns(
        length=pl.int_ranges(2, labels.list.len() - pl.col("site_depth") + 1)
    ).explode("length", empty_as_null=False)
    prefixes = prefixes.with_columns(prefix=labels.list.head("length").list.join("."))
    matches = prefixes.filter(pl.col("prefix").is_in(contacted))
    # Data after the prefix would make each suffix different.
    suffix = name.str.strip_prefix(pl.col("prefix"))
    return matches.filter(pl.len().over(suffix) >= _MIN_SUFFIXED_NAME_COUNT)["name"]


def _merge_lookups(
    traffic: MergedTraffic, sites: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a channel for each local client, name server and site, and `lookup_targets`."""
    rows = traffic.lookups.rows.drop("answers")
    is_local = traffic.local.holds(rows["src_ip"])
    sites = sites.with_columns(
        is_ordinary=pl.col("popular")
        | pl.col("name").str.contains(_REVERSE_NAME)
        | pl.col("name").is_in(_find_suffixed_names(traffic, sites).implode())
    )
    rows = attach_sites(decode_text(rows), sites).with_columns(
        is_local=is_local, channel=pl.struct(*CONVERSATION_KEY, "site").hash()
    )
    channels = (
        rows.filter("is_local")
        .group_by("channel")
        .agg(
            pl.col(*CONVERSATION_KEY, *SITE_COLUMNS).first(),
            pl.min("first"),
            pl.max("last"),
            flows=pl.sum("count"),
        )
    )
    targets = rows.select(
        *("src_ip", "name", "result", "query_type", "answer_bytes"),
        pl.col("^logged_.*$"),
        pl.when(pl.col("is_local") & ~pl.col("is_ordinary")).then("channel"),
        client=pl.col("src_ip").hash(),
    )
    return channels, targets


def _list_trusted_answers(
    traffic: MergedTraffic, lists: PublicLists, roles: pl.DataFrame
) -> pl.DataFrame:
    """Return the answers' `dst_ip`, `name` and `count`, except those that an attacker could give.

    Local and public resolvers are trusted. Any other server must have several clients, or a fifth
    of its client's names, or a resolver as its client; and it cannot verify its own address.
    """
    rows = traffic.lookups.rows.select("src_ip", "name", "answers", "count", server="dst_ip")
    servers, server = rows["server"].unique(), pl.col("server")
    servers = servers.filter(~traffic.local.holds(servers) & ~is_private(servers))
    servers = servers.filter(~is_public_resolver(servers.cast(pl.String), lists))
    is_unknown = server.is_in(servers.implode())
    trusted = rows.filter(~is_unknown).group_by("name", "answers").agg(pl.sum("count"))
    answers, columns = explode_answers(trusted), ("dst_ip", "name", "count")
    if servers.is_empty():
        return answers.select(columns)
    name_count, resolvers = pl.col("name").n_unique(), roles.filter(RESOLVER)["src_ip"].cast(TEXT)
    others = rows.filter(
        is_unknown,
        (pl.col("src_ip").n_unique().over(server) >= 3)
        | (5 * name_count.over("src_ip", server) >= name_count.over("src_ip"))
        | pl.col("src_ip").is_in(resolvers.implode()),
    )
    others = explode_answers(others).filter(pl.col("dst_ip") != server)
    return pl.concat([answers.select(columns), others.select(columns)], how="vertical_relaxed")


def _count_answers(
    traffic: MergedTraffic, options: AnalysisOptions, sites: pl.DataFrame, roles: pl.DataFrame
) -> pl.DataFrame:
    """Count how often trusted name servers gave each address for each site."""
    tables = [_list_trusted_answers(traffic, options.lists, roles)]
    tables.append(traffic.hostnames.filter("is_answer"))
    if options.earlier:
        is_recent = pl.col("last") >= traffic.period.start - _ANSWER_LIFETIME_SECONDS
        tables.append(options.earlier.endpoints.filter("is_answer", is_recent).drop_nulls("dst_ip"))
    answers = pl.concat(
        rows.select("dst_ip", "name", pl.col("count").cast(pl.Int64)) for rows in tables
    )
    answers = attach_sites(decode_text(answers.group_by("dst_ip", "name").sum()), sites)
    # An answer holds a bare address, which stands for that address in every zone.
    servers = decode_text(traffic.conversations.rows.select(server=pl.col("dst_ip").unique()))
    qualified = servers.filter(pl.col("server").str.contains("%", literal=True))
    copies = answers.join(
        qualified, left_on="dst_ip", right_on=pl.col("server").str.replace("%.*", "")
    )
    answers = pl.concat([answers, copies.with_columns(dst_ip="server").select(answers.columns)])
    return answers.group_by("dst_ip", *SITE_COLUMNS).agg(answers=pl.sum("count"))


def _build_history(
    activity: Activity,
    active_times: list[float],
    earlier: EarlierHistory | None,
    sites: pl.DataFrame | None,
) -> tuple[pl.DataFrame | None, frozenset[str]]:
    """Return since when each target is known, and the suppliers. The first day has no history."""
    period, first_uses = activity.period, [activity.all_visits.select("target", since="first")]
    start = min([period.start, *(earlier.active_times if earlier else ())])
    if period.end - start < DAY:
        return None, frozenset()
    if earlier:
        contacts = decode_text(earlier.endpoints.filter(~pl.col("is_answer")))
        first_uses.append(contacts.select(target="dst_ip", since="first"))
        if sites is not None:
            first_uses.append(attach_sites(contacts, sites).select(target="site", since="first"))
        active_times = [*earlier.active_times, *active_times]
    history = build_target_history(pl.concat(first_uses).drop_nulls(), start, active_times)
    return history, find_baseline_services(activity.all_visits, history, period, activity.hosts)


def _select_candidates(conversations: pl.DataFrame) -> pl.Series:
    """Return the conversations whose single flows some signal reads."""
    # Lookups at a working local resolver are most of many logs.
    is_routine = pl.col("inside") & IS_LOOKUP & (2 * pl.col("failures") <= pl.col("flows"))
    is_outbound = pl.col("from_inside") & ~is_routine
    is_attack = _IS_INBOUND & ((pl.col("failures") > 0) | is_login())
    return conversations.filter(is_outbound | is_attack | pl.col("listed"))["channel"]
