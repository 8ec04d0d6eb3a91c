"""A scan's result for other programs. docs/reference.md describes the fields."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from stoutflow.files.outputs import write_atomically
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.period import Period
from stoutflow.flows.zones import format_zones
from stoutflow.report import summary
from stoutflow.report.table import ISO_TIME
from stoutflow.signals.core.finding import Finding, get_severity
from stoutflow.triage.result import RankedHost, ScanReport, unqualify_report

# A scan can touch millions of addresses or every port. The busiest are listed, and all counted.
LONGEST_LIST = 100
_UNLISTED = ("strong", "selector", "latest", "plot", "deed")


def write_json(report: ScanReport, path: Path) -> None:
    write_document(_build_document(report), path)


def write_document(document: Mapping[str, Any], path: Path) -> None:
    text = _encode(document)
    with write_atomically(path) as draft:
        draft.write_text(text + "\n", encoding="ascii")


def as_json(report: ScanReport) -> dict[str, Any]:
    """The report in JSON's own types."""
    document: dict[str, Any] = json.loads(_encode(_build_document(report)))
    return document


def _build_document(report: ScanReport) -> dict[str, Any]:
    verdict, report = format_zones(summary.verdict(report)), unqualify_report(report)
    period, som = report.period, report.som
    return {
        "verdict": verdict,
        "synthetic": report.synthetic,
        "hosts": [_host(host, period) for host in report.hosts],
        "outside": [_host(host, period) for host in report.outside],
        "incidents": [asdict(incident) for incident in report.incidents],
        "servers": [
            {**asdict(server), "severity": get_severity(server.score)} for server in report.servers
        ],
        "notes": report.notes,
        "hidden": [asdict(rule) for rule in report.hidden],
        "not_looked_at": [asdict(spot) for spot in report.blind_spots],
        **input_fields(report.input),
        "flows": report.flows,
        "stray_records": period.strays,
        "period": period_fields(period),
        "local": {"networks": report.local_networks, "inferred": report.local_inferred},
        "som": som
        and {
            **asdict(som),
            "start": json_time(som.start, period),
            "end": json_time(som.end, period),
        },
    }


def _host(host: RankedHost, period: Period) -> dict[str, object]:
    return {
        "ip": host.ip,
        "score": host.score,
        "severity": host.severity,
        "name": host.name,
        "other_addresses": host.other_addresses,
        "identity": {"zone": host.zone},
        "roles": host.roles,
        "flows": host.flows,
        "too_little_data": host.too_little_data,
        "evidence": [_evidence(piece, period) for piece in host.evidence],
        "evidence_left_out": host.left_out,
    }


def _evidence(piece: Finding, period: Period) -> dict[str, object]:
    return {
        **{key: value for key, value in vars(piece).items() if key not in _UNLISTED},
        "subject": asdict(piece.subject),
        "sensor_alerts": [asdict(alert) for alert in piece.sensor_alerts],
        "domains": piece.domains[:LONGEST_LIST],
        "via": piece.selector.logged_via[:LONGEST_LIST],
        "proto": piece.proto,
        "filter": piece.filter,
        "show_command": piece.selector.show_command(),
        "label_line": piece.label_line,
        "example": piece.latest and piece.latest[1:],
        "first_seen": json_time(piece.first_seen, period),
        "last_seen": json_time(piece.last_seen, period),
        "peers": piece.peers[:LONGEST_LIST],
        "peer_count": len(piece.peers),
        "ports": piece.ports[:LONGEST_LIST],
        "port_count": len(piece.ports),
    }


def period_fields(period: Period) -> dict[str, object]:
    return {
        "start": json_time(period.start, period),
        "end": json_time(period.end, period),
        "observed_seconds": period.observed,
        "relative": period.relative,
    }


def input_fields(ledger: Ledger) -> dict[str, object]:
    counts = {"read": ledger.read, "used": ledger.used, "skipped": ledger.skipped}
    return {"input": counts, "input_detail": _input_detail(ledger)}


def _input_detail(ledger: Ledger) -> dict[str, object]:
    return {
        "sources": [asdict(source) for source in ledger.sources],
        "skipped": [{"reason": why, **asdict(entry)} for why, entry in ledger.reasons.items()],
        "copies": ledger.joining.copies,
        "sampled": ledger.joining.sampled,
        "ignored_files": ledger.ignored_files,
        "warnings": ledger.warnings,
    }


def json_time(seconds: float, period: Period) -> str | float:
    if period.relative:
        return round(seconds, 6)
    return datetime.fromtimestamp(seconds, UTC).strftime(ISO_TIME.replace("%.6f", ".%f"))


def _encode(document: Mapping[str, Any]) -> str:
    """Few documents need `_sanitize`, which takes much longer than encoding."""
    with suppress(TypeError, ValueError):
        text = json.dumps(document, indent=1, allow_nan=False, default=_sanitize_object)
        if "\\ud" not in text:  # no surrogate
            return text
    return json.dumps(_sanitize(document), indent=1, allow_nan=False)


def _sanitize_object(value: object) -> object:
    if not isinstance(value, np.generic | Mapping):
        raise TypeError(f"{type(value).__name__} is not a JSON type")
    return _sanitize(value)


def _sanitize(value: object) -> object:
    """Without what strict parsers refuse: NaN, infinities and lone surrogates."""
    if isinstance(value, str):
        return value.encode("utf-8", "backslashreplace").decode("utf-8")
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_sanitize(item) for item in value]
    if isinstance(value, np.generic):
        return _sanitize(value.item())
    if isinstance(value, Mapping):
        return {_sanitize(key): _sanitize(item) for key, item in value.items()}
    return value
