"""Beaconing: periodic contacts with one server, or with a few in rotation."""

import polars as pl

from stoutflow.context.lists import HOSTING_RANGES, PublicLists
from stoutflow.features.channel.activity import DAY, HOUR, Activity, compute_uptime
from stoutflow.features.channel.conversations import ANSWERED, SERVICE_KEY
from stoutflow.features.channel.expressions import scale_log
from stoutflow.features.channel.timing import (
    MIN_GAP_COUNT,
    PERIODICITY_COLUMNS,
    measure_periodicity,
)
from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.networks import is_private
from stoutflow.flows.sorting import sort_by_keys
from stoutflow.formatting import format_bytes, format_count, format_duration
from stoutflow.signals.core.describe import MIN_REPORTED_SCORE
from stoutflow.signals.core.signal import (
    TROJAN,
    ChannelSignal,
    Row,
    get_effective_prevalence,
    is_p2p_peer,
)
from stoutflow.signals.core.thresholds import Weight, apply_sigmoid

# (burst seconds, window seconds): each suits periods from about twice the burst to a tenth of the
# window. Windows let a beacon change its period or start late.
_SCALES = ((4, 3 * HOUR), (30, DAY), (150, DAY), (900, 30 * DAY))
_HIGH_RATE_SCALE = (0.3, HOUR)  # only for series that never pause long enough for the others
_MAX_ROTATION_SIZE = 12
_KERBEROS_PORT, _LDAP_PORT, _MIN_DYNAMIC_RPC_PORT = 88, 389, 49152
_DOMAIN_PORTS = [53, _KERBEROS_PORT, 123, 135, 137, 138, 139, _LDAP_PORT, 445, 464, 636, 3268, 3269]
_MAX_LOG_ODDS_GAP = 1.5 + 1e-6  # between series of one program; a gap of exactly 1.5 is common


class Beacon(ChannelSignal):
    name, title, signature_id = "beacon", "Beaconing", 1900001
    finds = "Contacts that recur by a clock, through jitter, retries and rotation among servers"
    needs = ("every packet",)
    benign_explanation = "Software that checks for updates or mail, or reports its health."
    category, techniques = TROJAN, ("T1071",)
    behaviour = "staying in touch"
    measures = ("period", "jitter", "contacts", "covered", "same_size", "size", "failed", "servers")
    repeats = ("fanout",)

    base = Weight(-8.0, "Much honest software polls, so a perfect beat alone stays below high")
    regular = Weight(2.0, "The share of gaps that keep the beat, beyond chance", (0.3, 0.8))
    log_likelihood = Weight(
        0.9, "The log-likelihood of the beat against chance", (3, 20), key="no_accident"
    )
    contacts = Weight(0.6, "Contacts", (6, 30))
    always_on = Weight(2.5, "It runs whenever the host does, unlike an open page", (0.2, 0.9))
    duration = Weight(1.5, "Seconds for which the beat was kept", (600, DAY / 2), key="lasting")
    same_request = Weight(1.5, "Asking for orders takes the same few bytes each time", (0.4, 0.9))
    large_reply = Weight(-2.0, "Bytes from a listed or shared target; feeds are large", (4e3, 4e4))
    short_period = Weight(
        -1.0, "The period in seconds; streams and live pages are quicker", (60, 10), key="hasty"
    )
    scheduled = Weight(-0.5, "It fires on the minute, as schedulers do; a sleep loop drifts")
    rare_port = Weight(1.2, "Few hosts use the port", key="odd_port")
    peer_port = Weight(-0.8, "But the host is a peer-to-peer client")
    failing = Weight(0.3, "The server does not answer")
    departed_peer = Weight(-2.0, "But the host is a peer-to-peer client", key="peer_left")
    inside = Weight(-2.5, "The server is local, as with health checks")
    dead_server = Weight(-1.0, "And it does not answer, so it gives no orders", key="server_gone")
    poller = Weight(-2.0, "And the host polls other local servers on that port")
    not_tcp = Weight(-0.7, "Health checks are often pings and datagrams")
    fallback_servers = Weight(
        1.5, "Unrelated networks among its servers; a service has one", (1, 3), key="spare_servers"
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        channels = activity.channels.filter(
            ~pl.col("is_infrastructure"),
            get_effective_prevalence() < 1,
            ~_is_domain_traffic(activity),
        )
        # A private address that never answers is a stale setting, also outside the local networks.
        is_stale = is_private(channels["dst_ip"]) & (channels["failures"] == channels["flows"])
        channels = channels.with_columns(pl.col("inside") | is_stale)
        members = _build_series(channels)
        if members.is_empty() or (scales := _measure_series(activity, members)) is None:
            return None
        members = members.filter(pl.col("series").is_in(scales["series"].implode()))
        channels = channels.filter(pl.col("channel").is_in(members["channel"].implode()))
        channels = channels.with_columns(
            reputation=self.score_reputation(),
            is_p2p_peer=is_p2p_peer(),
            is_reputable=(pl.col("popularity") > 0)
            | ((pl.col("server_hosts") > 1) & (pl.col("port_rarity") < 0.5))
            | pl.col("inside"),
            tcp=pl.col("proto") == "tcp",
            is_named=pl.col("domain").is_not_null(),
            name=pl.concat_str("target", "dst_port", ignore_nulls=True),
        )
        series = (
            members.join(channels, on="channel")
            .group_by("series")
            .agg(
                pl.first("src_ip", "observed", "daily_observed"),
                pl.mean("reputation", "port_rarity", "inside", "is_p2p_peer", "tcp"),
                pl.all("is_polling", "is_reputable"),
                pl.any("is_named"),
                pl.min("name"),
                span=pl.max("last") - pl.min("first"),
                members="channel",
                member_key=pl.sum("channel"),
                other_hosts=pl.max("server_hosts") - 1,
            )
        )
        # Sites that were each visited once are browsing, however regular the visits are.
        is_repeated = ~pl.col("is_named") | (pl.col("contacts") >= 2 * pl.col("members").list.len())
        scored = scales.join(series, on="series").filter(is_repeated)
        scored = scored.with_columns(log_odds=self._compute_log_odds())
        scored = scored.filter(apply_sigmoid(pl.col("log_odds")) >= MIN_REPORTED_SCORE / 4)
        if scored.is_empty():
            return None
        fallback = self.fallback_servers("subnets") * (1 - 0.5 * pl.col("is_p2p_peer"))
        return _merge_series(scored, channels, activity.lists).with_columns(
            score=apply_sigmoid(pl.col("log_odds") + fallback)
        )

    def tell(self, row: Row, target: str) -> str:
        jitter = f" (±{row['jitter']:.0%})" if row["jitter"] >= 0.05 else ""
        suffix = ", each" if row["series_count"] > 1 else ""
        text = f"contacted {target}{suffix} about every {format_duration(row['period'])}{jitter}"
        text += f": {format_count(row['contacts'], 'time')} over {format_duration(row['covered'])}"
        if row["failed"] >= 0.5:
            return f"{text}, {row['failed']:.0%} of them failing"
        if row["same_size"] >= 0.5:
            return f"{text}, mostly sending the same {format_bytes(row['size'])}"
        return text

    def _compute_log_odds(self) -> pl.Expr:
        minutes, is_peer = pl.col("period") / 60, pl.col("is_p2p_peer")
        # An open page polls too, but only until it is closed.
        is_short_session = 1 - scale_log(pl.col("covered"), 2 * HOUR, 8 * HOUR)
        is_whole_minutes = (minutes - minutes.round()).abs() < 0.004 * minutes
        return (
            self.base()
            + self.regular("regularity")
            + self.log_likelihood("log_likelihood")
            + self.contacts("contacts")
            + self.always_on(pl.col("covered") / compute_uptime(pl.col("span")))
            + self.duration("covered")
            + self.same_request("same_size")
            + self.large_reply("received") * pl.col("is_reputable")  # an attacker can pad replies
            + self.short_period("period") * (1 - pl.col("port_rarity")) * is_short_session
            + self.scheduled(is_whole_minutes & (pl.col("jitter") < 0.02))
            + pl.col("port_rarity") * (self.rare_port() + self.peer_port(is_peer))
            + pl.col("failed") * (self.failing() + self.departed_peer(is_peer))
            + pl.col("inside") * self.dead_server("failed")
            + pl.col("inside") * (self.inside() + self.poller("is_polling"))
            + self.not_tcp(1 - pl.col("tcp"))
            + pl.col("reputation")
        )


def _is_domain_traffic(activity: Activity) -> pl.Expr:
    """Whether a channel is to a domain controller's services, which members poll on timers."""
    port = pl.col("dst_port")
    is_service = pl.col("inside") & ANSWERED & port.is_in([_KERBEROS_PORT, _LDAP_PORT])
    services = activity.all_visits.select(pl.col("dst_ip", "dst_port").filter(is_service)).unique()
    controllers = services.filter(pl.col("dst_ip").is_duplicated())["dst_ip"]
    is_domain_port = (port.is_in(_DOMAIN_PORTS) | (port >= _MIN_DYNAMIC_RPC_PORT)).fill_null(True)
    return pl.col("dst_ip").is_in(controllers.implode()) & is_domain_port & ~pl.col("via")


def _build_series(channels: pl.DataFrame) -> pl.DataFrame:
    """Assign a `series` to each channel, and to each group that may be one rotation."""
    columns = ("channel", "src_ip", *SERVICE_KEY, "domain", "flows", "first", "last", "median_sent")
    channels = channels.select(*columns, is_rare=_is_rare_target())
    singletons = channels.filter(pl.col("flows") > MIN_GAP_COUNT).select(
        members=pl.concat_list("channel")
    )
    recurring = channels.filter(pl.col("last") - pl.col("first") >= 120, "is_rare")
    recurring = recurring.with_columns(is_named=pl.col("domain").is_not_null())
    recurring = recurring.sort("src_ip", "is_named", "proto", "median_sent")
    is_new_size = pl.col("median_sent").log().diff().abs() > 0.03
    recurring = recurring.with_columns(size_class=is_new_size.fill_null(True).cum_sum())
    # A server with only a flow or two is not part of a rotation.
    is_active, span = (
        pl.col("flows") >= (pl.max("flows") / 20).clip(3),
        pl.col("last") - pl.col("first"),
    )
    # Nor is a site that was browsed briefly, however many flows its page took.
    is_persistent = ~pl.col("is_named") | (span >= span.max() / 10)
    members = pl.col("channel").filter(is_active & is_persistent).sort()
    groups = (
        recurring.group_by("src_ip", "is_named", *key).agg(members=members).select("members")
        for key in (SERVICE_KEY, ("proto", "size_class"))
    )
    is_rotation = pl.col("members").list.len().is_between(2, _MAX_ROTATION_SIZE)
    series = pl.concat([singletons, pl.concat(groups).filter(is_rotation).unique()])
    return series.with_row_index("series").explode("members").rename({"members": "channel"})


def _is_rare_target() -> pl.Expr:
    """Whether the target is external, unpopular, and in no widely used server or subnet."""
    is_common = (
        (pl.col("subnet_prevalence") >= 0.4)
        | (pl.col("prevalence") >= 0.8)
        | (pl.col("popularity") > 0)
    )
    return ~pl.col("inside") & ~is_common


def _measure_series(activity: Activity, members: pl.DataFrame) -> pl.DataFrame | None:
    """Return a row for each series and scale, which pools its periodic windows."""
    flows = activity.select_flows(members, "series", *PERIODICITY_COLUMNS).drop("channel")
    flows = sort_by_keys(flows, "series", "time", "sent", pl.col("src_port").fill_null(0))
    rates = flows.group_by("series").agg(pl.len(), span=pl.max("time") - pl.min("time"))
    frequent = rates.filter(pl.col("len") >= 300, pl.col("span") / pl.col("len") < 8)
    inputs: list[tuple[pl.DataFrame, tuple[float, int]]] = [
        (flows, scale) for scale in _SCALES if rates["span"].ge(MIN_GAP_COUNT * scale[0]).any()
    ]
    if frequent.height:
        is_frequent = pl.col("series").is_in(frequent["series"].implode())
        inputs.append((flows.filter(is_frequent), _HIGH_RATE_SCALE))
    scales: list[pl.DataFrame] = []
    for rows, (burst_seconds, window_seconds) in inputs:
        rows = rows.with_columns(window=activity.get_window_index(window_seconds))
        if (windows := measure_periodicity(rows, burst_seconds)) is not None:
            scales.append(windows.with_columns(scale=len(scales)))
    if not scales:
        return None
    pooled = (
        pl.concat(scales)
        .group_by("series", "scale")
        .agg(
            pl.sum("contacts", "covered", "log_likelihood"),
            pl.median("period", "size", "received", "jitter"),
            pl.mean("regularity", "same_size", "failed"),
        )
    )
    return pooled


def _merge_series(scored: pl.DataFrame, channels: pl.DataFrame, lists: PublicLists) -> pl.DataFrame:
    """Merge the scales and series that share a channel, or a client and a period."""
    # Ties are common, and must not be decided by row order or by the rounding errors of sums.
    ranked = scored.with_columns(
        pl.col("log_odds", "log_likelihood").round(9), member_count=pl.col("members").list.len()
    ).sort(-pl.col("log_odds"), "member_count", "name", "period", "scale", "member_key")
    ranked = ranked.unique("series", keep="first", maintain_order=True).with_row_index("rank")
    # A rotation replaces its channels' other series if it has the highest likelihood of them.
    memberships = ranked.sort(
        "log_likelihood", descending=True, maintain_order=True
    ).with_row_index("likelihood_rank")
    memberships = memberships.select(
        "rank", "likelihood_rank", "member_count", "members", "log_odds", "same_size"
    ).explode("members")
    # If its request sizes differ it may be several synchronized programs, so it must also have the
    # highest score.
    is_outscored = pl.col("log_odds") < pl.max("log_odds").over("members")
    rejected = memberships.filter(
        pl.col("member_count") > 1, pl.col("same_size") < 0.5, is_outscored
    )
    memberships = memberships.filter(~pl.col("rank").is_in(rejected["rank"].implode()))
    memberships = memberships.with_columns(
        is_likeliest=pl.col("likelihood_rank") == pl.min("likelihood_rank").over("members")
    )
    memberships = memberships.with_columns(is_selected=pl.col("is_likeliest").all().over("rank"))
    is_unclaimed = (pl.col("member_count") == 1) & ~pl.col("is_selected").any().over("members")
    # A rotation scores at least as high as each series that it replaces.
    best_log_odds = pl.max("log_odds").over("members")
    memberships = memberships.with_columns(
        log_odds=pl.when("is_selected").then(best_log_odds).otherwise("log_odds")
    )
    retained = memberships.filter(pl.col("is_selected") | is_unclaimed).group_by("rank")
    selected = ranked.drop("log_odds").join(retained.agg(pl.max("log_odds")), on="rank")
    selected = selected.sort("src_ip", "inside", "is_named", "period", "rank")
    has_same_period = (
        (pl.col("src_ip") == pl.col("src_ip").shift())
        & (pl.col("inside") == pl.col("inside").shift())
        & ~pl.col("is_named")  # a site identifies a program better than a period
        & ~pl.col("is_named").shift()
        & (pl.col("period").log().diff() < 0.2)
    )
    clusters = selected.with_columns(cluster=(~has_same_period).fill_null(True).cum_sum())
    clusters = clusters.sort("log_odds", "rank", descending=[True, False])
    # Unrelated programs share round periods. One program also sends the same request, unless the
    # server is dead, and has a similar score.
    has_same_request = (pl.col("size") / pl.first("size").over("cluster")).log().abs() < 0.15
    is_dead = (pl.col("failed") > 0.5) | (pl.first("failed").over("cluster") > 0.5)
    is_similar = (has_same_request | is_dead) & (
        pl.col("log_odds") >= pl.first("log_odds").over("cluster") - _MAX_LOG_ODDS_GAP
    )
    findings = clusters.group_by(
        "cluster", separate_rank=pl.when(~is_similar).then("rank"), maintain_order=True
    ).agg(
        pl.exclude("members", "other_hosts", "rank").first(),
        pl.col("members").explode(),
        pl.max("other_hosts"),
        best=pl.min("rank"),
        series_count=pl.len(),
    )
    members = findings.select("best", channel="members").explode("channel")
    return findings.join(_count_servers(members.join(channels, on="channel"), lists), on="best")


def _count_servers(members: pl.DataFrame, lists: PublicLists) -> pl.DataFrame:
    """Count each finding's `servers`, and as `subnets` the unrelated networks that they are in.

    On a common port, a /16 or one hosting provider is one network, as behind a load balancer.
    Datagrams to many networks on such a port are a latency test or a pool, and count as one.
    """
    network, is_common_port = pl.col("network"), pl.col("port_rarity") < 0.5
    members = members.with_columns(
        network=pl.when(_is_rare_target()).then(
            pl.when(~is_common_port)
            .then("subnet")
            .when("tcp")
            .then(get_subnet(pl.col("dst_ip"), wide=True))
            .otherwise("proto")
        )
    )
    is_spread = is_common_port & (network.drop_nulls().n_unique().over("best") > 1)
    servers = members.filter(is_spread, network.is_not_null())["dst_ip"].unique()
    for provider in HOSTING_RANGES:
        hosted = servers.filter(lists.contains_addresses([provider], servers)).implode()
        is_hosted = pl.col("dst_ip").is_in(hosted) & is_common_port & network.is_not_null()
        members = members.with_columns(
            network=pl.when(is_hosted).then(pl.lit(provider)).otherwise(network)
        )
    return members.group_by("best").agg(
        servers=pl.n_unique("target"), subnets=network.drop_nulls().n_unique()
    )
