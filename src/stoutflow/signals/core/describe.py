"""Converting a signal's scored rows to findings, with their selectors, timelines and text."""

import math
from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.hostnames import UNNAMED_SERVER
from stoutflow.flows.period import build_timeline
from stoutflow.flows.selector import Selector, apply_selectors
from stoutflow.formatting import MAX_NAMED_ITEMS, format_count, format_list
from stoutflow.signals.core.anomaly import ANOMALY_COLUMNS, explain_anomaly
from stoutflow.signals.core.finding import (
    MAX_WEAK_FINDING_COUNT,
    ROVING_SUBJECT_KINDS,
    Finding,
    FiveTuple,
    Subject,
    compute_short_id,
)
from stoutflow.signals.core.signal import Row, Signal

# Weaker evidence changes no ranking, and would only lengthen reports.
MIN_REPORTED_SCORE = 0.05
_MIN_UNCAPPED_SCORE = 0.4  # further signals on the same target may raise such a finding to medium
_MAX_ORIGIN_ID_COUNT = 3
_ENDPOINTS = ("src_ip", "dst_ip", "proto", "dst_port")

# By host, signal family and first channel: whether the row became a finding.
RetentionByRow = defaultdict[tuple[str, str, int], bool]


def run_signal(signal: Signal, activity: Activity, described: RetentionByRow) -> Iterator[Finding]:
    """Run `signal`. Of a host's weak rows only the strongest become findings; all are recorded."""
    rows, score = signal.find(activity), pl.col("score")
    if rows is None or (rows := rows.filter(score >= MIN_REPORTED_SCORE)).is_empty():
        return
    keys = rows.select("src_ip", score, channel=pl.col("members").list.min()).with_row_index()
    host_rank = pl.int_range(pl.len()).over("src_ip")
    keys = keys.sort(-score, "channel").with_columns(
        is_retained=(score >= _MIN_UNCAPPED_SCORE) | (host_rank < MAX_WEAK_FINDING_COUNT)
    )
    family = signal.get_family()
    for _, host, _, channel, is_retained in keys.iter_rows():
        described[host, family, channel] |= is_retained
    rows = rows[keys["index"].filter(keys["is_retained"])]
    rows = rows.drop("group", strict=False).with_row_index("group")
    members = rows.select("group", channel="members").explode("channel")
    columns = (*_ENDPOINTS, "channel", "visit", "target", "domain", "via", "flows", "first")
    visits = activity.visits.select(columns)
    if signal.view == "targets":
        visits = visits.with_columns(
            activity.visits.select(ANOMALY_COLUMNS).to_struct("target_attributes")
        )
    members = members.join(visits, on="channel")
    selectors = _build_selectors(members)
    servers = selectors.with_columns(servers=pl.concat_list("peers", "via"))
    visits = visits.select(columns).filter(pl.col("dst_ip").is_in(members["dst_ip"].implode()))
    summaries = _summarize_flows(apply_selectors(visits, servers), activity, signal.plot.column)
    if signal.view == "targets":
        busiest = members.sort("flows", *_ENDPOINTS).unique("group", keep="last")
        summaries = summaries.join(busiest.select("group", "target_attributes"), on="group")
    replaced = ("members", "proto", "via", *(["domain"] if signal.view != "visits" else []))
    rows = rows.drop(replaced, strict=False).join(summaries, on="group")
    for row in rows.join(selectors.drop("src_ip"), on="group").iter_rows(named=True):
        yield _build_finding(signal, activity, row)


def _build_selectors(members: pl.DataFrame) -> pl.DataFrame:
    """List each finding's servers, ports and domains, in descending order of flows."""
    server, portless = pl.col("dst_ip"), pl.col("dst_port").is_null().any()
    table = members.group_by("group").agg(pl.first("src_ip"), portless=portless)
    values: dict[str, pl.Expr] = {
        "peers": pl.when(~pl.col("via")).then(server),
        "via": pl.when("via").then(server),
    }
    values |= {"ports": pl.col("dst_port"), "proto": pl.col("proto"), "domains": pl.col("domain")}
    for name, value in values.items():
        busiest = members.group_by("group", value.alias(name)).agg(pl.sum("flows"))
        busiest = busiest.sort("flows", name, descending=[True, False])
        table = table.join(busiest.group_by("group").agg(pl.col(name).drop_nulls()), on="group")
    protos = pl.col("proto").list
    return table.with_columns(proto=pl.when(protos.len() == 1).then(protos.first()))


def _summarize_flows(
    visits: pl.DataFrame, activity: Activity, plot_column: str | None
) -> pl.DataFrame:
    """Return the times, ids, latest five-tuple, subjects and timeline of each `group`."""
    time, count = pl.col("time"), pl.len()
    flows = activity.flows.filter(pl.col("visit").is_in(visits["visit"].implode()))
    flows = flows.join(visits.select("group", "visit"), on="visit")
    summaries = flows.group_by("group").agg(
        flow_count=count, first_seen=time.min(), last_seen=(time + pl.col("duration")).max()
    )
    ids = flows.drop_nulls("origin_id").sort("time", "origin_id")
    ids = ids.group_by("group").agg(origin_ids=pl.col("origin_id").head(_MAX_ORIGIN_ID_COUNT))
    latest = flows.filter(time == time.max().over("group"))
    latest = latest.join(visits.select("group", "visit", *_ENDPOINTS), on=["group", "visit"])
    latest = latest.sort("src_port", *_ENDPOINTS).unique("group", keep="last")
    logged = {"src_ip": "logged_src", "dst_ip": "logged_dst", "dst_port": "logged_port"}
    latest = latest.with_columns(
        **{end: pl.coalesce(name, end) for end, name in logged.items() if name in latest}
    )
    first = visits.sort("first", *_ENDPOINTS, "target").unique("group", keep="first")
    service = pl.concat_str("proto", "dst_port", separator="/", ignore_nulls=True)
    bins = flows.group_by("group", bin=activity.period.get_bin(time)).agg(
        len=count, plotted=pl.sum(plot_column) if plot_column else count
    )
    for table in (
        ids,
        latest.select("group", latest=pl.struct(FiveTuple._fields)),
        first.select(
            "group",
            channel_subject=pl.format("{} {}", "target", service),
            server_subject=pl.format("{} {}", "dst_ip", "proto"),
            service_subject=pl.format("{} {}", get_subnet(pl.col("dst_ip")), service),
            site_subject="domain",
            host_subject="src_ip",
        ),
        bins.group_by("group").agg("plotted", bins="bin", counts="len"),
    ):
        summaries = summaries.join(table, on="group", how="left")
    return summaries


def _build_finding(signal: Signal, activity: Activity, row: Row) -> Finding:
    host, domain, kind = row["src_ip"], row.get("domain"), row.get("subject", signal.subject)
    domains = (domain,) if domain else tuple(row["domains"]) * (signal.view != "visits")
    peers, ports, via = (tuple(row[name]) for name in ("peers", "ports", "via"))
    selector = Selector(
        host,
        peers,
        row["proto"],
        ports,
        domains,
        via,
        portless=row["portless"],
        roving=kind in ROVING_SUBJECT_KINDS,
    )
    is_unlogged = UNNAMED_SERVER in via and row["latest"]["dst_ip"] == UNNAMED_SERVER
    subject = Subject("site", domain) if domain else Subject(kind, row[f"{kind}_subject"])
    finding_id = compute_short_id(signal.get_family(), host, subject.value)
    if kind == "channel" and row["site_subject"]:
        subject = Subject("site", row["site_subject"])
    other_host_count = int(row["other_hosts"]) if activity.has("many hosts") else None
    sentence = f"{host} {signal.tell(row, _format_target(selector))}"
    sentence += f", since {activity.period.clock(row['first_seen'])}."
    if other_host_count is not None:
        other_hosts_text = (
            format_count(other_host_count, "other host") if other_host_count else "No other hosts"
        )
        verb, _, rest = signal.others_predicate.partition(" ")
        rest = rest.replace("this server", _format_reference(selector, "this", "these"))
        sentence += f" {other_hosts_text} {verb}{'s' * (other_host_count == 1)} {rest}."
    reputation, counts = row.get("target_attributes"), build_timeline(row["bins"], row["counts"])
    return Finding(
        id=finding_id,
        signal=signal.name,
        subject=subject,
        selector=selector,
        score=round(row["score"], 4),
        proven_score=math.floor(row.get("proven_score", 0) * 1e4) / 1e4,
        summary=sentence,
        deed=signal.format_addendum(row, _format_reference(selector, "that", "those"))
        if signal.one_target
        else "",
        strange=tuple(explain_anomaly(reputation)) if reputation else (),
        forged=bool(reputation and reputation["hostname_mismatch"] >= 0.5),
        harmless=signal.get_benign_explanation(row),
        techniques=tuple(row.get("techniques") or signal.techniques),
        first_seen=row["first_seen"],
        last_seen=row["last_seen"],
        flows=row["flow_count"],
        other_hosts=other_host_count,
        latest=None if is_unlogged else FiveTuple(**row["latest"]),
        answered=tuple(row.get("answered", ())),
        origin_ids=tuple(row["origin_ids"] or ()),
        timeline=counts,
        plot=build_timeline(row["bins"], row["plotted"]) if signal.plot.column else counts,
        measures={name: round(float(row[name]), 4) for name in signal.measures},
    )


def _format_reference(selector: Selector, singular: str, plural: str) -> str:
    noun, targets = ("site", selector.domains) if selector.domains else ("server", selector.peers)
    return f"{plural} {noun}s" if len(targets) > 1 else f"{singular} {noun}"


def _format_target(selector: Selector) -> str:
    proto, ports = selector.proto, selector.ports
    servers = format_list(selector.servers, "addresses")
    if selector.domains:
        sites = format_list(selector.domains, "sites")
        if not selector.peers:
            proxies = selector.logged_via
            return f"{sites} through {format_list(proxies, 'addresses')}" if proxies else sites
        servers = f"{sites} at {servers}"
    service = f"{proto} " if proto else ""
    if not ports:
        return f"{servers} over {proto}" if proto else servers
    if len(ports) > MAX_NAMED_ITEMS:
        return f"{servers} on {len(ports):,} {service}ports"
    return f"{servers} on {service}port{'s' * (len(ports) > 1)} {format_list(ports, 'ports')}"
