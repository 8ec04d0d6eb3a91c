"""Which findings the queue shows, and in what order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from urllib.parse import urlencode

from stoutflow.errors import InputError
from stoutflow.flows.zones import format_zones
from stoutflow.report.summary import signal_title
from stoutflow.signals.core.finding import LOW, SEVERITY_FLOORS, get_severity
from stoutflow.triage.queue import Queue, QueueEntry
from stoutflow.triage.result import Incident

STATUSES = {
    "open": "Not yet decided",
    "new": "New",
    "malicious": "Malicious",
    "harmless": "Harmless",
    "all": "All",
}
_FLOORS = dict[str, float](SEVERITY_FLOORS.items())


@dataclass(frozen=True)
class Group:
    """The findings of one incident, else of one host; or all from outside. The worst is first."""

    entries: Sequence[QueueEntry]
    incident: Incident | None = None

    @property
    def hosts(self) -> int:
        return len({entry.finding.selector.host for entry in self.entries})


@dataclass(frozen=True)
class Filters:
    q: str = ""
    status: str = "open"
    severity: str = "medium"  # and worse
    signal: str = ""
    side: str = ""  # "outside" for attacks on the network alone, and each in its own row
    page: int = 1

    def __post_init__(self) -> None:
        if self.status not in STATUSES or self.severity not in _FLOORS:
            raise InputError("the address has a filter that does not exist")

    def query(self, page: int, side: str = "") -> str:
        return urlencode(asdict(replace(self, page=page, side=side or self.side)))

    def apply(self, entries: Iterable[QueueEntry], queue: Queue) -> list[QueueEntry]:
        floor, words = _FLOORS[self.severity], self.q.lower().split()

        def wanted(entry: QueueEntry) -> bool:
            item = entry.finding
            if item.score < floor or self.signal not in ("", item.signal, *item.also):
                return False
            if self.status != "all" and self.status not in (item.status, is_open(entry) and "open"):
                return False
            if self.side and not entry.outside:
                return False
            text = _searched(entry, queue) if words else ""
            return all(word in text for word in words)

        return list(filter(wanted, entries))


def is_open(entry: QueueEntry) -> bool:
    return entry.finding.status not in ("harmless", "malicious")


def worst_first(entries: Iterable[QueueEntry]) -> list[QueueEntry]:
    """By severity; within one, our own hosts before attackers, and then the new."""

    def order(entry: QueueEntry) -> tuple[float | str, ...]:
        item = entry.finding
        floor, known = _FLOORS.get(get_severity(item.score), LOW), item.status != "new"
        return (
            not is_open(entry),
            -floor,
            entry.outside,
            known,
            -item.score,
            -item.last_seen,
            item.id,
        )

    return sorted(entries, key=order)


def grouped(entries: Iterable[QueueEntry], incidents: Mapping[str, Incident]) -> list[Group]:
    members: dict[str, list[QueueEntry]] = {}
    for entry in worst_first(entries):
        key = "outside" if entry.outside else entry.finding.incident or entry.finding.selector.host
        members.setdefault(key, []).append(entry)
    return [Group(some, incidents.get(key)) for key, some in members.items()]


def _searched(entry: QueueEntry, queue: Queue) -> str:
    item, host = entry.finding, queue.hosts.get(entry.finding.selector.host)
    names = (name for known in item.names.values() for name in known)
    ports = (f"{item.proto}/{port}" for port in item.ports[:100])
    called = (host.name or "", *host.other_addresses) if host else ()
    words = (item.id, item.summary, signal_title(item.signal), item.signal, *item.domains)
    text = " ".join((*words, *item.selector.servers, *names, *ports, *called))
    return f"{text} {format_zones(text)}".lower()
