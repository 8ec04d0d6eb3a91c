"""The target of each visit, and its reputation.

An attacker chooses its own names. So a name can always raise a score, but lowers it only if other
evidence verifies the name. Only `is_peer` reads durations and outcomes, which padding could change,
and `may_be_peer` is its upper bound under padding.
"""

import polars as pl

from stoutflow.context.assets import P2P, RESOLVER
from stoutflow.context.lists import (
    HOSTING_RANGES,
    KNOWN,
    PLATFORM_ADDRESSES,
    RESOLVERS,
    VENDOR_RANGES,
    PublicLists,
)
from stoutflow.context.sites import INVALID
from stoutflow.features.channel.conversations import ANSWERED, SITE_COLUMNS, NameUsage
from stoutflow.features.channel.expressions import (
    attach_columns,
    count_distinct,
    has_match,
    hash_keys,
    scale_linear,
    scale_log,
)
from stoutflow.features.channel.prevalence import MIN_HOST_COUNT, scale_majority, scale_prevalence
from stoutflow.features.channel.roles import IS_PEER_PORT, MIN_PEER_COUNT, PROXY_PORTS
from stoutflow.flows.addresses import get_subnet

_SITE, _HOSTING, _PORT = pl.col("site"), pl.col("hosting"), pl.col("dst_port")
_LIST_POPULARITY, _HAS_DOMAIN = pl.col("list_popularity"), pl.col("domain").is_not_null()
_TOP_20K_POPULARITY, _TOP_MILLION_POPULARITY = 1.0, 0.6
_VENDOR_POPULARITY = 0.8  # of an unnamed server in a popular vendor's own network
_MIN_CORROBORATION_COUNT = 3  # hosts or sites
_MIN_SAMPLE_SIZE = 5  # sites behind a proxy, or servers from which DNS coverage is estimated
_MIN_RELAYED_SITE_COUNT = 20
_RESOLVER_PORTS = [53, 80, 443, 853]  # with DNS over TLS and HTTPS, and connectivity checks
_OPTIONAL_SNI_PORTS = [25, 110, 143, 465, 587, 853, 993, 995]  # TLS for mail and for DNS
_FLAGS = ("claimed", "connect", "cleartext", "ip_literal_host", "no_sni", "is_ip_echo", "popular")


def assess_reputation(
    channels: pl.DataFrame, usage: NameUsage | None, lists: PublicLists, host_count: int
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Return the visits and the lookup channels. Visits have the columns of `channels`, and:

    target               the site if its name is verified, and otherwise the address
    domain               the site, where it is the target
    via                  the server is only a proxy for the target
    list_popularity      0 to 1: the site's rank in public lists, verified or not
    popularity           0 to 1: the target's rank in public lists, or that of its network's owner
    unlisted             its name is in no list of sites
    single_hostname      anyone can use the service, and the host uses none of its other names
    hostname_mismatch    0 to 1: confidence that a listed name was sent to another party's server
    no_dns_lookup        0 to 1: confidence that the host got the address without a lookup
    is_resolver          it is DNS traffic to a resolver
    unknown_dns_server   it is an external name server with no evidence of being a resolver
    is_peer              it is one of a peer-to-peer client's peers
    may_be_peer          it would be one if all of the host's flows were answered

    `prevalence`, `subnet_prevalence` and `server_hosts` describe the `domain` where there is one.
    Traffic that a proxy or resolver relayed for a client in the input is dropped.
    """
    if usage is None:
        visits = _add_null_names(_mark_resolvers(channels, None, lists, host_count))
        return _add_owner_popularity(_mark_peers(visits), None, lists), None
    visits, lookups = _fill_sites(usage.visits, usage.answers), usage.lookups
    visits, lookups = _add_list_popularity(lists, visits, lookups)
    channels = _mark_resolvers(channels, lookups, lists, host_count)
    context = channels.select("channel", *(name for name in channels.columns if name not in visits))
    visits = attach_columns(visits, context, "channel")
    if visits["inside"].has_nulls():  # the channels of spoofed sources have been dropped
        visits = visits.drop_nulls("inside")
    visits = _verify_names(_mark_proxies(visits), usage.answers)
    visits = _add_site_prevalence(_assign_targets(visits), host_count)
    visits = _add_owner_popularity(_mark_peers(visits), usage.answers, lists)
    lookups = _annotate_lookups(lookups, channels, visits)
    request_key = ("src_ip", "dst_ip", "site")
    proxied = visits.select(request_key).filter(visits["via"])
    resolved = lookups.select(request_key).filter(lookups["inside"])
    return _drop_relayed(visits, proxied), _drop_relayed(lookups, pl.concat([proxied, resolved]))


def _fill_sites(visits: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
    """Give unnamed visits the site that any client's lookups most often resolved to the server.

    A host may query from another address than it connects from, or through a forwarder.
    """
    # Another host's lookup does not clear a request that itself has no server name.
    is_unnamed = _SITE.is_null() & ~pl.col("ip_literal_host") & ~pl.col("no_sni")
    servers = visits.select(pl.col("dst_ip").filter(is_unnamed))
    modes = answers.filter(has_match(servers, "dst_ip")).sort("answers", "site")
    if modes.height:
        modes = modes.unique("dst_ip", keep="last").drop("answers")
        sites = attach_columns(visits.select("dst_ip"), modes, "dst_ip")
        visits = visits.with_columns(
            pl.when(is_unnamed).then(sites[name]).otherwise(name).alias(name)
            for name in SITE_COLUMNS
        )
    return visits.with_columns(pl.col(_FLAGS).fill_null(False))


def _add_list_popularity(lists: PublicLists, *tables: pl.DataFrame) -> list[pl.DataFrame]:
    # Anyone can rent a tenant, even one that is in the top million.
    is_eligible = ~pl.col("popular") & (_HOSTING == "registered")
    sites = pl.concat(rows.select(_SITE.filter(is_eligible)) for rows in tables)["site"].unique()
    is_known = _SITE.is_in(lists.select_listed(KNOWN, sites).implode()) | (_HOSTING == "service")
    lower_rank = is_known.fill_null(False) * _TOP_MILLION_POPULARITY
    popularity = pl.when("popular").then(_TOP_20K_POPULARITY).otherwise(lower_rank)
    return [rows.with_columns(list_popularity=popularity) for rows in tables]


def _mark_resolvers(
    channels: pl.DataFrame, lookups: pl.DataFrame | None, lists: PublicLists, host_count: int
) -> pl.DataFrame:
    """A resolver `is_infrastructure`: its queries follow a program's period but do not cause it."""
    dns = channels.select("channel", "src_ip", "dst_ip", "dst_port", "inside", "flows", RESOLVER)
    dns = dns.filter(_PORT.is_in([53, 853]))
    # The list includes open resolvers on compromised routers, so the network must also use it.
    servers = dns["dst_ip"].unique()
    public = servers.filter(is_public_resolver(servers, lists)).implode()
    is_public = pl.col("dst_ip").is_in(public) & _PORT.is_in(_RESOLVER_PORTS).fill_null(True)
    dns = dns.filter(_PORT == 53).with_columns(
        **dict.fromkeys(("site_count", "lookup_count"), pl.lit(None, pl.UInt32))
    )
    if lookups is not None:
        is_counted = (_LIST_POPULARITY > 0) & hash_keys(
            "src_ip", "dst_ip", "site"
        ).is_first_distinct()
        counts = lookups.select("src_ip", "dst_ip", site_count=is_counted, lookup_count="flows")
        dns = attach_columns(dns, counts.group_by("src_ip", "dst_ip").sum(), "src_ip", "dst_ip")
    site_count, has_lookups = pl.col("site_count"), dns["site_count"].count() > 0
    is_resolver = pl.col("inside") | is_public
    # Recursion spreads its queries, so a few decoys do not excuse the busiest server.
    pair_flows = pl.sum("flows").over("src_ip", "dst_ip")
    is_recursive = count_distinct("dst_ip", "src_ip") >= _MIN_SAMPLE_SIZE
    is_recursive &= 2 * pair_flows < pl.sum("flows").over("src_ip")
    # A few lookups do not excuse other traffic on the port. A sensor may log only some lookups.
    logged_share = (pl.sum("lookup_count") / pl.sum("flows")).clip(upper_bound=1)
    is_dns = (pl.col("lookup_count") >= pair_flows * logged_share / 4).fill_null(False)
    is_server = pl.col("src_ip").is_in(pl.col("dst_ip").implode())
    if has_lookups:
        is_resolver |= is_dns & (site_count >= _MIN_CORROBORATION_COUNT)
        is_resolver |= is_server & site_count.is_not_null()
    else:
        is_resolver |= count_distinct("src_ip", "dst_ip") >= _MIN_CORROBORATION_COUNT
        # Without other evidence, a host's only name servers are its resolvers.
        is_resolver |= ~is_resolver.any().over("src_ip") | is_server | is_recursive
    # If most of the host's name servers have logged lookups, a busy one without any is not DNS.
    is_other_protocol = ~is_dns & (is_dns.mean().over("src_ip") > 0.5) & (pair_flows >= 20)
    is_decidable = has_lookups or host_count >= MIN_HOST_COUNT
    dns = dns.select(
        "channel",
        is_resolver=is_resolver,
        unknown_dns_server=~is_resolver & (~is_recursive | is_other_protocol) & is_decidable,
        # These follow the records' lifetimes. The signals of lookups judge the names in them.
        is_recursion=pl.col(RESOLVER) & is_recursive & is_dns,
    )
    public_popularity = pl.when(_PORT == 853).then(_TOP_20K_POPULARITY)
    channels = attach_columns(channels, dns, "channel").with_columns(
        pl.col("unknown_dns_server", "is_resolver").fill_null(False),
        pl.col("is_infrastructure")
        | (pl.col("is_resolver") | pl.col("is_recursion")).fill_null(False),
        popularity=is_public * public_popularity.otherwise(_TOP_MILLION_POPULARITY),
    )
    return channels.drop("is_recursion")


def is_public_resolver(servers: pl.Series, lists: PublicLists) -> pl.Series:
    return lists.contains_addresses(RESOLVERS, servers) | servers.is_in(PLATFORM_ADDRESSES)


def _mark_peers(visits: pl.DataFrame) -> pl.DataFrame:
    """The role covers only a kind of traffic that several answered peers have too.

    Over TCP, those must also stay in contact for a tenth as long as the server under test.
    """
    rows = visits.select(
        *("src_ip", "dst_ip", "proto", "dst_port", "inside", P2P),
        is_unnamed=~_HAS_DOMAIN,
        has_request=pl.any_horizontal("claimed", "ip_literal_host", "no_sni"),
        is_answered=~pl.col("inside") & ANSWERED,
        span=pl.col("last") + pl.col("longest") - pl.col("first"),
    )
    rows = rows.with_row_index().filter(IS_PEER_PORT)
    port_count = count_distinct("dst_port", "src_ip", where=~pl.col("inside"))
    rows = rows.with_columns(has_swarm=port_count >= MIN_PEER_COUNT)
    rows, kind = rows.filter(pl.col("has_swarm") | pl.col(P2P)), ("src_ip", "proto", "has_request")
    swarms = (
        rows.filter("is_answered")
        .sort("span", "dst_ip", "dst_port", descending=True)
        # NAT traversal gives one peer several UDP ports.
        .filter((pl.col("proto") != "tcp") | hash_keys(*kind, "dst_ip").is_first_distinct())
        .unique([*kind, "dst_port"], keep="first", maintain_order=True)
        .group_by(kind)
        .agg(swarm_span=pl.col("span").slice(_MIN_SAMPLE_SIZE - 1, 1).first())
    )
    candidates = attach_columns(rows.filter("is_unnamed"), swarms, *kind)
    swarm_span = pl.col("swarm_span")
    is_similar = swarm_span.is_not_null() & (
        (pl.col("proto") != "tcp") | (pl.col("span") <= (10 * swarm_span).clip(60))
    )
    # A host with the role and without a swarm was given it in the asset file.
    peers = candidates.filter(P2P, is_similar | ~pl.col("has_swarm"))
    index = pl.int_range(pl.len(), dtype=pl.UInt32)
    return visits.with_columns(
        is_peer=index.is_in(peers["index"].implode()),
        may_be_peer=index.is_in(candidates["index"].implode()),
    ).with_columns(pl.col("no_dns_lookup") * ~pl.col("is_peer"))


def _add_owner_popularity(
    visits: pl.DataFrame, answers: pl.DataFrame | None, lists: PublicLists
) -> pl.DataFrame:
    """Rate unnamed servers in networks where an attacker cannot run one."""
    is_unnamed = ~_HAS_DOMAIN & ~pl.col("inside") & ~pl.col("unlisted")
    servers = visits.select("dst_ip", "subnet").filter(visits.select(is_unnamed).to_series())
    servers = servers.unique("dst_ip")
    is_owned = lists.contains_addresses(VENDOR_RANGES, servers["dst_ip"])
    owned = servers["dst_ip"].filter(is_owned)
    if answers is not None:
        # A popular site has several addresses in the subnet, and no less popular site has any.
        is_vendor = (pl.col("popular") & (_HOSTING == "registered")).fill_null(False)
        subnets = (
            answers.with_columns(subnet=get_subnet(pl.col("dst_ip")))
            .filter(has_match(servers, "subnet"))
            .filter(is_vendor.all().over("subnet"), count_distinct("dst_ip", "subnet", "site") > 1)
        )
        nearby = servers.filter(has_match(subnets, "subnet"))["dst_ip"]
        owned = owned.append(nearby.filter(~lists.contains_addresses(HOSTING_RANGES, nearby)))
    server = pl.col("dst_ip")
    return visits.with_columns(
        popularity=pl.max_horizontal(
            "popularity",
            (is_unnamed & server.is_in(owned.implode())) * _VENDOR_POPULARITY,
            (~pl.col("via") & server.is_in(PLATFORM_ADDRESSES)) * _TOP_20K_POPULARITY,
        )
    )


def _add_null_names(channels: pl.DataFrame) -> pl.DataFrame:
    return channels.with_columns(
        **dict.fromkeys(("domain", "name", "hosting"), pl.lit(None, pl.String)),
        **dict.fromkeys((*_FLAGS, "via", "unlisted", "single_hostname"), False),
        **dict.fromkeys(("hostname_mismatch", "list_popularity", "no_dns_lookup"), 0.0),
        visit="channel",
        target="dst_ip",
    )


def _mark_proxies(visits: pl.DataFrame) -> pl.DataFrame:
    is_connect, inside, server = pl.col("connect"), pl.col("inside"), ("dst_ip", "dst_port")
    is_local_proxy_port = inside & _PORT.is_in(PROXY_PORTS)
    if not visits.select((is_connect | is_local_proxy_port).any()).item():
        return visits.with_columns(via=False)
    has_request_name = pl.col("claimed") | is_connect
    site_count = count_distinct("site", *server, where=has_request_name & (_LIST_POPULARITY > 0))
    accepts_connect = is_connect.any().over(hash_keys(*server))
    # Anyone can run an external server that accepts CONNECT.
    # So it must serve several hosts, or carry most of its client's listed sites.
    client_site_count = count_distinct("site", "src_ip", where=_LIST_POPULARITY > 0)
    is_established = (2 * site_count > client_site_count) | (
        pl.col("server_hosts") >= _MIN_CORROBORATION_COUNT
    )
    is_proxy = (accepts_connect & is_established) | is_local_proxy_port
    is_proxy &= site_count >= _MIN_SAMPLE_SIZE
    is_proxy |= accepts_connect & inside
    return visits.with_columns(
        via=(is_proxy & has_request_name & _SITE.is_not_null()).fill_null(False)
    )


def _verify_names(visits: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
    """Add the evidence for each name, and `dns_coverage`: confidence that lookups are logged.

    in_answer      a lookup of the site returned the server
    is_confirmed   one returned its subnet, a proxy was asked, or the site has a nearby server
                   (which a lookup or another host must show, if the client's lookups are logged)
    is_verified    it is confirmed, or several clients use the site in that subnet
    """
    answers = answers.drop_nulls("site")
    visits = visits.with_columns(in_answer=has_match(answers, "dst_ip", "site"))
    in_answer = pl.col("in_answer")
    unmatched = visits.select(_SITE.filter(~in_answer))
    subnets = answers.filter(has_match(unmatched, "site"))
    subnets = subnets.select("site", subnet=get_subnet(pl.col("dst_ip")))
    wide_subnet = get_subnet(pl.col("subnet"), wide=True)
    visits = visits.with_columns(wide_subnet=wide_subnet).with_columns(
        is_confirmed=pl.col("via") | in_answer | has_match(subnets, "subnet", "site"),
        has_neighbor=count_distinct("dst_ip", "site", "wide_subnet") > 1,
        has_witness=in_answer.any().over(hash_keys("site", "wide_subnet"))
        | (count_distinct("src_ip", "site", "wide_subnet") > 1),
    )
    expects_lookup = (pl.col("proto") == "tcp") & (_PORT < 1024)
    expects_lookup &= ~pl.any_horizontal(
        "inside", "via", "ip_literal_host", "no_sni", "is_infrastructure"
    )
    target_key = hash_keys("src_ip", pl.when(in_answer).then("site").otherwise("dst_ip"))
    targets = visits.select("src_ip", in_answer, key=pl.when(expects_lookup).then(target_key))
    targets = targets.filter(pl.col("key").is_not_null() & pl.col("key").is_first_distinct())
    # The target under test must not lower the estimate.
    coverage = in_answer.sum() / (pl.len() - 1).clip(_MIN_SAMPLE_SIZE)
    hosts = targets.group_by("src_ip").agg(dns_coverage=scale_linear(coverage, 0.6, 0.85))
    is_corroborated = count_distinct("src_ip", "site", "subnet") >= _MIN_CORROBORATION_COUNT
    host_coverage = pl.col("dns_coverage").fill_null(0.0)
    is_nearby = pl.col("has_neighbor") & (pl.col("has_witness") | (host_coverage < 0.5))
    is_confirmed = pl.col("is_confirmed") | is_nearby
    visits = attach_columns(visits, hosts, "src_ip").with_columns(
        host_coverage, is_confirmed, is_verified=is_confirmed | is_corroborated
    )
    return visits.drop("wide_subnet", "has_neighbor", "has_witness")


def _assign_targets(visits: pl.DataFrame) -> pl.DataFrame:
    coverage, via, is_confirmed = pl.col("dns_coverage"), pl.col("via"), pl.col("is_confirmed")
    is_external = ~pl.col("inside") | via
    # A lookup cached before the input began explains only a few connections in a short time.
    key = hash_keys("src_ip", "dst_ip", "is_confirmed")
    pair_span = pl.max("last") - pl.min("first")
    is_uncached = scale_log(pair_span, 120, 3600) * scale_log(pl.sum("flows"), 3, 15)
    visits = visits.with_columns(no_dns_lookup=coverage * is_uncached.over(key))
    no_lookup = pl.col("no_dns_lookup")
    mismatch = (pl.col("claimed") & (_LIST_POPULARITY > 0) & ~is_confirmed) * no_lookup
    is_accepted = pl.col("is_verified") & (mismatch < 0.5)
    is_accepted |= (_LIST_POPULARITY == 0) & (coverage < 0.5)
    is_accepted &= is_external & (via | (_SITE != INVALID))
    visits = visits.with_columns(
        domain=pl.when(is_accepted).then(_SITE), hostname_mismatch=mismatch * is_external
    )
    visits = visits.with_columns(single_hostname=_find_single_hostname_visits(visits))
    is_address = _HOSTING.is_null()  # also an address that was requested from a proxy
    site_popularity = _LIST_POPULARITY * ~pl.col("single_hostname")
    return visits.drop("dns_coverage", "is_confirmed", "is_verified").with_columns(
        pl.col("ip_literal_host") & is_address,
        pl.col("no_sni") & is_address & ~_PORT.is_in(_OPTIONAL_SNI_PORTS),
        pl.col("port_rarity") * ~via,
        pl.col("is_infrastructure") & ~via,
        no_lookup * ~_HAS_DOMAIN,
        target=pl.coalesce("domain", "dst_ip"),
        inside=~is_external,
        unlisted=~is_address & (_LIST_POPULARITY == 0),
        popularity=pl.when(_HAS_DOMAIN).then(site_popularity).otherwise("popularity"),
    )


def _find_single_hostname_visits(visits: pl.DataFrame) -> pl.Series:
    """A service's real client also fetches scripts, images and events from its other names."""
    flags, is_service = pl.repeat(False, visits.height, eager=True), _HOSTING == "service"
    services = visits.select(_SITE.filter(is_service).unique())
    if services.is_empty():
        return flags
    brand = _SITE.str.extract(r"([^.]{1,5})[^.]*\.[^.]+$").alias("brand")
    brands = services.select(brand).to_series().drop_nulls().to_list()
    span = pl.col("last") - pl.col("first")
    name_columns = ("site", "hosting", "domain", "name", "names", "has_auxiliary_name")
    rows = visits.select("src_ip", "first", "last", *name_columns)
    # The substring search is much faster than the extraction.
    rows = rows.with_row_index().filter(is_service | _SITE.str.contains_any(brands))
    rows = rows.with_columns(key=hash_keys("src_ip", brand))
    rows = rows.with_columns(is_concurrent=_HAS_DOMAIN & (span >= span.max().over("key") / 4))
    is_concurrent = pl.col("is_concurrent")
    has_many_names = count_distinct("name", "key", where=is_concurrent) > 1
    has_many_names |= (is_concurrent & (pl.col("names") > 1)).any().over("key")
    is_client = has_many_names & (is_concurrent & pl.col("has_auxiliary_name")).any().over("key")
    return flags.scatter(rows.filter(is_service & ~is_client & _HAS_DOMAIN)["index"], True)


def _add_site_prevalence(visits: pl.DataFrame, host_count: int) -> pl.DataFrame:
    """Count the clients of a site, not those of the CDN in front of it."""
    site_hosts = pl.when(_HAS_DOMAIN).then(count_distinct("src_ip", "target"))
    visits = visits.with_columns(server_hosts=site_hosts.otherwise("server_hosts"))
    client_count = pl.col("server_hosts")
    prevalence = scale_majority(client_count, host_count)
    if host_count >= MIN_HOST_COUNT:
        prevalence = pl.max_horizontal(prevalence, scale_prevalence(client_count, host_count))
    return visits.with_columns(
        pl.col("subnet_prevalence") * ~_HAS_DOMAIN,
        prevalence=pl.when(_HAS_DOMAIN).then(prevalence).otherwise("prevalence"),
    )


def _annotate_lookups(
    lookups: pl.DataFrame, channels: pl.DataFrame, visits: pl.DataFrame
) -> pl.DataFrame:
    """Add `contacted_names`, the number of the site's names that the host then contacted.

    `is_local_domain` marks the network's own domains, which resolve to local servers.
    """
    pair = ("src_ip", "dst_ip")
    resolvers = channels.select(*pair, "inside", via="is_resolver").filter("via").unique()
    contacts = visits.group_by(key=hash_keys("src_ip", "site")).agg(contacted_names=pl.sum("names"))
    local_domains = visits.select(_SITE.filter("inside", "in_answer"))
    lookups = lookups.with_columns(key=hash_keys("src_ip", "site"))
    lookups = attach_columns(attach_columns(lookups, resolvers, *pair), contacts, "key")
    return lookups.drop("key").with_columns(
        pl.col("inside", "via").fill_null(False),
        pl.col("contacted_names").fill_null(0),
        visit="channel",
        target="site",
        domain="site",
        popularity="list_popularity",
        is_local_domain=has_match(local_domains, "site"),
        server_hosts=count_distinct("src_ip", "site"),
    )


def _drop_relayed(rows: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Drop the relays' own traffic for the sites in `requests`, which clients sent to them.

    A relay's egress address may differ from its listening address, and is recognized by its sites.
    """
    if requests.is_empty():
        return rows
    sites, is_requested = requests["site"].unique(), pl.col("is_requested")
    direct = rows.select("src_ip", "site", "inside")
    direct = direct.filter(~pl.col("inside"), ~has_match(requests, "src_ip")).drop_nulls().unique()
    egress = (
        direct.with_columns(is_requested=_SITE.is_in(sites.implode()))
        .group_by("src_ip")
        .agg(count=is_requested.sum(), share=is_requested.mean())
        .filter(pl.col("count") >= max(len(sites) / 3, _MIN_RELAYED_SITE_COUNT))
        .filter(pl.col("share") >= 0.8)
    )
    relayed = pl.concat(
        [
            requests.select("site", src_ip="dst_ip"),
            sites.to_frame().join(egress.select("src_ip"), how="cross"),
        ]
    )
    keys = rows.select("src_ip", site=pl.coalesce("site", "dst_ip"))
    is_relayed = keys.select(has_match(relayed, "src_ip", "site")).to_series()
    return rows.filter(~is_relayed) if is_relayed.any() else rows
