"""Attaching Suricata's alerts and Zeek's notices to the findings that they concern."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from stoutflow.flows.hostnames import UNNAMED_SERVER
from stoutflow.signals.core.finding import Finding, SensorAlert

_FIELDS = ("operation", "resource", "status")
_MAX_ALERT_COUNT = 10  # distinct signatures of one finding
_TOLERANCE_SECONDS = 60  # a sensor alerts after a timeout, or once a threshold is reached


def attach_sensor_alerts(findings: Sequence[Finding], events: pl.DataFrame) -> Iterator[Finding]:
    """`events` are `Activity.events`. Either endpoint of an alert may be the finding's host."""
    alerts = events.filter(kind="alert").drop_nulls("operation")
    alerts = alerts.select("src_ip", "dst_ip", "dst_port", "first", "last", "count", *_FIELDS)
    swapped = alerts.with_columns(src_ip="dst_ip", dst_ip="src_ip")
    alerts = pl.concat([alerts, swapped.filter(pl.col("src_ip") != pl.col("dst_ip"))])
    hosts = list({finding.selector.host for finding in findings})
    index: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in alerts.filter(pl.col("src_ip").is_in(hosts)).sort("first", *_FIELDS).to_dicts():
        index[row["src_ip"]][row["dst_ip"].partition("%")[0]].append(row)
    for finding in findings:
        rows_by_peer = index.get(finding.selector.host)
        matches = _select_alerts(finding, rows_by_peer) if rows_by_peer else ()
        yield replace(finding, sensor_alerts=matches) if matches else finding


def _select_alerts(
    finding: Finding, rows_by_peer: dict[str, list[dict[str, Any]]]
) -> tuple[SensorAlert, ...]:
    peers = dict.fromkeys(peer.partition("%")[0] for peer in finding.peers)
    rows = [row for peer in peers if peer != UNNAMED_SERVER for row in rows_by_peer.get(peer, ())]
    # A notice about many connections names no server, and may name no port.
    rows += (
        row
        for row in rows_by_peer.get(UNNAMED_SERVER, ())
        if row["dst_port"] in finding.ports or (row["dst_port"] is None and finding.selector.roving)
    )
    since, until = finding.first_seen - _TOLERANCE_SECONDS, finding.last_seen + _TOLERANCE_SECONDS
    counts, first_rows = Counter[str](), dict[str, dict[str, Any]]()
    for row in rows:
        if row["first"] <= until and row["last"] >= since:
            counts[row["operation"]] += row["count"]
            first_rows.setdefault(row["operation"], row)
    alerts = (
        SensorAlert(signature, row["resource"] or "", row["status"], counts[signature])
        for signature, row in first_rows.items()
    )
    # Suricata's severity 1 is the highest. A notice has none.
    ranked = sorted(
        alerts, key=lambda alert: (alert.severity or "2", -alert.count, alert.signature)
    )
    return tuple(ranked[:_MAX_ALERT_COUNT])
