"""Findings and counts as Suricata EVE events, which a SIEM takes as they are."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import communityid

from stoutflow.flows.zones import strip_zone
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import Finding, get_severity
from stoutflow.triage.result import RankedHost, unqualify_finding

_PRIORITY = {"high": 1, "medium": 2, "low": 3, "none": 4}
_PROTOCOLS = {"tcp": 6, "udp": 17, "sctp": 132}
_LISTED = 20


def alert_event(host: RankedHost, item: Finding, revision: int) -> str:
    """One line of JSON. The five-tuple is that of the finding's latest flow."""
    severity, signal = get_severity(item.score), get_signal_classes()[item.signal]
    zone = host.zone or next(iter(item.selector.zones), None)  # an outside attacker has none
    address, item = strip_zone(host.ip), unqualify_finding(item)
    event = {
        "timestamp": _time(item.last_seen),
        "event_type": "alert",
        "src_ip": address,
        **{name: value for name, value in _flow_fields(item).items() if value is not None},
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": signal.signature_id,
            "rev": 1,
            "signature": f"stoutflow: {signal.title}",
            "category": signal.category,
            "severity": _PRIORITY[severity],
        },
        "stoutflow": {
            "id": item.id,
            "revision": revision,
            "signal": item.signal,
            "subject": asdict(item.subject),
            "severity": severity,
            "score": item.score,
            "host": address,
            "host_name": host.name,
            "zone": zone,
            "summary": item.summary,
            "strange": item.strange,
            "techniques": item.techniques,
            "harmless": item.harmless,
            "also": item.also,
            "proven_score": item.proven_score,
            "first_seen": _time(item.first_seen),
            "flows": item.flows,
            "peers": item.peers[:_LISTED],
            "peer_count": len(item.peers),
            "ports": item.ports[:_LISTED],
            "port_count": len(item.ports),
            "domains": item.domains[:_LISTED],
            "names": [name for names in item.names.values() for name in names][:_LISTED],
            "claimed_names": item.claimed_names,
            "sensor_alerts": [asdict(alert) for alert in item.sensor_alerts],
            "incident": item.incident,
            "same_pattern": item.same_pattern,
            "filter": item.filter,
            "allow_line": item.allow_line,
        },
    }
    return json.dumps(event) + "\n"


def stats_event(counts: Mapping[str, int], uptime: float) -> str:
    stats = {"uptime": round(uptime), "stoutflow": dict(counts)}
    now = _time(datetime.now(UTC).timestamp())
    return json.dumps({"timestamp": now, "event_type": "stats", "stats": stats}) + "\n"


def parsed(line: bytes) -> dict[str, Any]:
    """The event on a line of the outbox. One that was damaged there is empty."""
    try:
        event = json.loads(line)
    except ValueError, RecursionError:
        return {}
    return event if isinstance(event, dict) else {}


def _flow_fields(item: Finding) -> dict[str, Any]:
    if item.latest is None:
        return {}
    client, source_port, server, proto, port = item.latest
    version_6 = ":" in server
    fields: dict[str, Any] = {"src_ip": client, "dest_ip": server, "proto": proto.upper()}
    if proto == "icmp":
        number, name = (58, "IPv6-ICMP") if version_6 else (1, "ICMP")
        fields |= {"proto": name, "icmp_type": source_port, "icmp_code": port}
    elif proto in _PROTOCOLS:
        number = _PROTOCOLS[proto]
        fields |= {"src_port": source_port, "dest_port": port}
    else:
        return fields
    if source_port is not None and port is not None:
        flow = communityid.FlowTuple(number, client, server, source_port, port)
        fields["community_id"] = communityid.CommunityID().calc(flow)
    return fields


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%f}+0000"
