"""What each page shows. A view gives its template and what fills it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from urllib.parse import urlencode

from stoutflow.errors import InputError
from stoutflow.flows.hostnames import is_under_domains
from stoutflow.report.page import NAME, as_address
from stoutflow.report.summary import signal_title
from stoutflow.run import pivots
from stoutflow.run.review import Review, Snapshot
from stoutflow.signals.core.finding import MEDIUM, Finding, get_severity
from stoutflow.state.aggregates import load_zones
from stoutflow.state.migration import read_state
from stoutflow.triage.queue import Queue, QueueEntry
from stoutflow.web.listing import STATUSES, Filters, Group, grouped, is_open, worst_first

Fields = Mapping[str, str]
Page = tuple[str, dict[str, object]]
_GROUPS, _DECISIONS = 40, 100  # on a page
_DETAILED = 20  # findings of an exported incident that come with their flows
_TILES = (
    ("high", "high", "severity=high"),
    ("medium", "medium", "severity=medium"),
    ("low", "low", "severity=low"),
    ("outside", "from outside", "side=outside&severity=low"),
    ("malicious", "judged malicious", "status=malicious&severity=low"),
    ("harmless", "judged harmless", "status=harmless&severity=low"),
)


def number(fields: Fields, key: str, default: int = 0) -> int:
    text = fields.get(key) or str(default)
    if not re.fullmatch(r"[0-9]{1,12}", text):
        raise InputError(f"{key} must be a whole number")
    return int(text)


def queue(_: Review, snapshot: Snapshot, fields: Fields) -> Page:
    entries = snapshot.entries.values()
    tally = Counter(map(_tile, entries))
    given = {
        key: fields[key].strip()
        for key in ("q", "status", "severity", "signal", "side")
        if key in fields
    }
    given.setdefault("severity", "medium" if tally["high"] + tally["medium"] else "low")
    filters, groups = Filters(**given, page=max(number(fields, "page", 1), 1)), []
    if snapshot.queue:
        incidents = {incident.id: incident for incident in snapshot.queue.incidents}
        chosen = filters.apply(entries, snapshot.queue)
        groups = (
            [Group([e]) for e in worst_first(chosen)]
            if filters.side
            else grouped(chosen, incidents)
        )
    signals = sorted({(e.finding.signal, signal_title(e.finding.signal)) for e in entries})
    is_name = NAME.fullmatch(filters.q[:300])
    return "queue", {
        "filters": filters,
        "searched": filters.q,
        "groups": groups[(filters.page - 1) * _GROUPS : filters.page * _GROUPS],
        "pages": math.ceil(len(groups) / _GROUPS),
        "tally": tally,
        "tiles": _TILES,
        "statuses": STATUSES.items(),
        "signals": [("", "All"), *signals],
        "pivot": "address" if as_address(filters.q) else "name" if is_name else None,
    }


def finding(review: Review, snapshot: Snapshot, fields: Fields) -> Page:
    entry, decisions = snapshot.get_entry(fields.get("id", "")), snapshot.decisions
    item, host = entry.finding, entry.finding.selector.host
    with read_state(review.state) as state:
        traffic = pivots.query_finding(state, item, number(fields, "until") or math.inf)
    others = (e for e in snapshot.entries.values() if e.finding.selector.host == host)
    own, counting = decisions.latest.get(item.id), decisions.of(item)
    return "finding", {
        "entry": entry,
        "traffic": traffic,
        "damaged_count": len(state.damaged_files),
        "host": _scanned(snapshot).hosts.get(host),
        "others": worst_first(other for other in others if other is not entry),
        "log": [d for d in reversed(decisions.log) if d.finding.id == item.id or d is counting][
            :10
        ],
        "returned": own and own.verdict == "harmless" and is_open(entry),
    }


def incident_of(snapshot: Snapshot, key: str) -> Group:
    found = next((i for i in _scanned(snapshot).incidents if i.id == key), None)
    members = worst_first(e for e in snapshot.entries.values() if e.finding.incident == key)
    if not (found and members):
        raise InputError("the latest scan has no such incident; search the queue for its hosts")
    return Group(members, found)


def of_host(snapshot: Snapshot, ip: str) -> list[QueueEntry]:
    """Its open findings of medium or high severity."""
    own = (e for e in snapshot.entries.values() if e.finding.selector.host == ip and is_open(e))
    return [entry for entry in own if entry.finding.score >= MEDIUM]


def incident(_: Review, snapshot: Snapshot, fields: Fields) -> Page:
    return "incident", {"group": incident_of(snapshot, fields.get("id", ""))}


def export(review: Review, snapshot: Snapshot, fields: Fields) -> Page:
    if "incident" in fields:
        group = incident_of(snapshot, fields["incident"])
    else:
        group = Group([snapshot.get_entry(fields.get("finding", ""))])
    with read_state(review.state) as state:
        items = (entry.finding for entry in group.entries[:_DETAILED])
        detailed = {item.id: pivots.query_finding(state, item) for item in items}
    return "export", {"group": group, "detailed": detailed}


def host(review: Review, snapshot: Snapshot, fields: Fields) -> Page:
    scanned = _scanned(snapshot)
    if not (ip := as_address(fields.get("ip", "").strip())):
        raise InputError("that is no IP address")
    known = next((h for h in scanned.hosts.values() if ip in (h.ip, *h.other_addresses)), None)
    addresses = (known.ip, *known.other_addresses) if known else (ip,)
    with read_state(review.state) as state:
        in_zones = () if known else load_zones(state).list_qualified(ip)
        addresses += in_zones
        traffic = pivots.query_address(
            state, addresses, scanned.period.start, number(fields, "from")
        )

    def about(item: Finding) -> bool:
        return any(a == item.selector.host or a in item.selector.servers for a in addresses)

    context = {"host": known, "in_zones": in_zones, "damaged_count": len(state.damaged_files)}
    return _traffic(snapshot, fields, addresses[0], traffic, about, **context)


def site(review: Review, snapshot: Snapshot, fields: Fields) -> Page:
    name = fields.get("name", "").strip().lower().strip(".")
    if as_address(name):  # as a proxy was asked for it
        return host(review, snapshot, {"ip": name})
    if not name:
        raise InputError("the address names no site")
    with read_state(review.state) as state:
        traffic = pivots.query_name(state, name, number(fields, "from"))

    def about(item: Finding) -> bool:
        return is_under_domains(name, item.domains) or any(
            is_under_domains(site, [name]) for site in item.domains
        )

    above = name.partition(".")[2] if name.count(".") > 1 else None
    return _traffic(
        snapshot, fields, name, traffic, about, above=above, damaged_count=len(state.damaged_files)
    )


def decisions(_: Review, snapshot: Snapshot, fields: Fields) -> Page:
    log, skipped = snapshot.decisions.log[::-1], number(fields, "from")
    more = len(log) > skipped + _DECISIONS and f"from={skipped + _DECISIONS}"
    return "decisions", {"log": log[skipped : skipped + _DECISIONS], "more": more}


def _traffic(
    snapshot: Snapshot,
    fields: Fields,
    subject: str,
    traffic: pivots.Traffic,
    about: Callable[[Finding], bool],
    **more: object,
) -> Page:
    following = number(fields, "from") + pivots.MAX_ROW_COUNT
    longer = max(traffic.users.total, traffic.targets.total) > following
    return "traffic", {
        "subject": subject,
        "traffic": traffic,
        "period": _scanned(snapshot).period,
        "entries": worst_first(e for e in snapshot.entries.values() if about(e.finding)),
        "serious": len(of_host(snapshot, subject)),
        "skipped": number(fields, "from"),
        "more": longer and urlencode({**fields, "from": following}),
        **dict.fromkeys(("host", "above", "in_zones")),
        **more,
    }


def _tile(entry: QueueEntry) -> str | None:
    """Any address on the Internet is probed all day, so that is counted apart."""
    if not is_open(entry):
        return entry.finding.status
    return "outside" if entry.outside else get_severity(entry.finding.score)


def _scanned(snapshot: Snapshot) -> Queue:
    if not snapshot.queue:
        raise InputError("nothing has been scanned yet; the queue says when that changes")
    return snapshot.queue
