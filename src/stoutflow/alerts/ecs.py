"""EVE events in the Elastic Common Schema."""

import json
from ipaddress import ip_address
from typing import Any

from stoutflow.alerts.eve import parsed

_VERSION = {"version": "9.4.0"}
_OBSERVER = {"product": "stoutflow", "type": "ids"}
_SEVERITY = {"high": 73, "medium": 47, "low": 21}  # the scale of Elastic's own rules


def as_ecs(lines: bytes) -> bytes:
    """The same lines always give the same bytes, by which a cut-short append is completed."""
    return b"".join(map(_line, lines.splitlines(keepends=True)))


def _line(line: bytes) -> bytes:
    event = parsed(line)
    convert = {"alert": _alert, "stats": _stats}.get(event.get("event_type", ""))
    if convert is None:
        return line
    common = {"@timestamp": _time(event["timestamp"]), "ecs": _VERSION, "observer": _OBSERVER}
    return json.dumps(common | convert(event)).encode() + b"\n"


def _alert(event: dict[str, Any]) -> dict[str, Any]:
    ours, rule = event["stoutflow"], event["alert"]
    host = ours.get("host", event["src_ip"])  # an older state's lines lack some fields
    addresses = [host, event["src_ip"], event.get("dest_ip"), *ours["peers"]]
    names = [ours["host_name"], *ours.get("domains", ()), *ours["names"]]
    groups = {
        "event": {
            "module": "stoutflow",
            "dataset": "stoutflow.alert",
            "kind": "alert",
            "category": ["network", "intrusion_detection"],
            "type": ["info"],
            "id": f"{ours['id']}-{ours['revision']}",
            "severity": _SEVERITY.get(ours["severity"]),
            "risk_score": round(100 * ours["score"], 2),
            "start": _time(ours["first_seen"]),
            "end": _time(event["timestamp"]),
        },
        "rule": {
            "id": str(rule["signature_id"]),
            "name": rule["signature"],
            "category": rule["category"],
        },
        "host": {"ip": [host], "name": ours["host_name"]},
        "source": {"ip": event["src_ip"], "port": event.get("src_port")},
        "destination": {"ip": event.get("dest_ip"), "port": event.get("dest_port")},
        "network": {
            "transport": event.get("proto", "").lower() or None,
            "community_id": event.get("community_id"),
        },
        "related": {
            "ip": list(dict.fromkeys(filter(_is_address, addresses))),
            "hosts": list(dict.fromkeys(filter(None, names))) or None,
        },
    }
    if techniques := ours.get("techniques"):
        groups["threat"] = {"framework": "MITRE ATT&CK", "technique": {"id": techniques}}
    filled = {
        name: known
        for name, group in groups.items()
        if (known := {key: value for key, value in group.items() if value is not None})
    }
    icmp = {key: event[key] for key in ("icmp_type", "icmp_code") if key in event}  # not in ECS
    return filled | {"message": ours["summary"], "stoutflow": ours | icmp}


def _stats(event: dict[str, Any]) -> dict[str, Any]:
    stats = event["stats"]
    return {
        "event": {"module": "stoutflow", "dataset": "stoutflow.stats", "kind": "metric"},
        "stoutflow": {"stats": {"uptime": stats["uptime"], **stats["stoutflow"]}},
    }


def _is_address(text: str | None) -> bool:
    """Elasticsearch rejects a whole event for one value that does not fit its field."""
    try:
        ip_address(text or "")
    except ValueError:
        return False
    return True


def _time(eve: str) -> str:
    return eve.replace("+0000", "Z")
