"""A finding: one thing that one host did."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stoutflow.flows.selector import Selector

Severity = Literal["high", "medium", "low", "none"]
# Scores are absolute, from 0 to 1: they do not depend on how other hosts scored.
HIGH, MEDIUM, LOW = 0.8, 0.5, 0.2
SEVERITY_FLOORS: dict[Severity, float] = {"high": HIGH, "medium": MEDIUM, "low": LOW}
_MIN_SCORE_INCREASE = 0.15  # within one severity; scores vary by less between scans
MAX_WEAK_FINDING_COUNT = 20  # the most findings below medium that a host keeps for one signal

Status = Literal["new", "known", "harmless", "malicious"]
Trend = Literal["starting", "rising", "steady", "falling", "ended"]
SubjectKind = Literal["channel", "server", "service", "site", "host"]
ROVING_SUBJECT_KINDS = (
    "host",
    "service",
)  # the kinds of finding whose targets change from day to day


def get_severity(score: float) -> Severity:
    return next((name for name, floor in SEVERITY_FLOORS.items() if score >= floor), "none")


def is_worse(score: float, before: float) -> bool:
    escalated = score > before and get_severity(score) != get_severity(before)
    return escalated or score >= before + _MIN_SCORE_INCREASE


def compute_short_id(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class Subject:
    """What a finding is about. It is taken from the first flow, so later ones do not change it.

    channel   a server and port: "203.0.113.9 tcp/443"
    server    a server, on any port: "203.0.113.9 tcp"
    service   a port across a network: "10.0.1.0/24 tcp/445"
    site      a name: "example.com"
    host      the host itself
    """

    kind: SubjectKind
    value: str


class FiveTuple(NamedTuple):
    """A flow as it was logged. For ICMP, the ports are its type and code."""

    src_ip: str
    src_port: int | None
    dst_ip: str
    proto: str
    dst_port: int | None


@dataclass(frozen=True)
class SensorAlert:
    """The alerts of one Suricata signature, or the notices of one Zeek type. Untrusted text."""

    signature: str
    message: str  # Suricata's category, or the first notice's text
    severity: str | None  # as the sensor logged it
    count: int


@dataclass(frozen=True)
class Finding:
    """Times are in the seconds of the scan's `Period`."""

    id: str
    signal: str
    subject: Subject
    selector: Selector
    score: float
    summary: str  # who, to where, how often, since when, and who else does the same
    first_seen: float
    last_seen: float
    flows: int
    proven_score: float = 0.0  # no padding of its flows can push the score below this
    strange: tuple[str, ...] = ()  # why the target is anomalous
    harmless: str = ""  # the likeliest benign explanation
    deed: str = ""  # the summary's predicate, for use in a merged finding
    techniques: tuple[str, ...] = ()  # ATT&CK ids
    also: tuple[str, ...] = ()  # further signals whose findings on the target are part of this one
    strong: tuple[str, ...] = ()  # those of `also` that have a severity by themselves
    forged: bool = False  # the hostnames that the host sent do not belong to its peers
    other_hosts: int | None = None  # local hosts that do the same; None with too few hosts to say
    origin_ids: tuple[str, ...] = ()  # a few of the log's own ids
    timeline: tuple[int, ...] = ()  # flows in each of TIMELINE_BINS equal parts of the period
    plot: tuple[int, ...] = ()  # the same for what its signal plots
    measures: Mapping[str, float] = field(default_factory=dict)  # the inputs of the score
    latest: FiveTuple | None = None
    answered: tuple[str, ...] = ()  # for an attack from outside, the targets that answered
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by peer; untrusted text
    claimed_names: tuple[str, ...] = ()  # only in Host headers or certificates; untrusted text
    sensor_alerts: tuple[SensorAlert, ...] = ()  # they change no score
    processes: tuple[str, ...] = ()  # the host's programs behind it; untrusted text
    owners: Mapping[str, str] = field(default_factory=dict)  # of the busiest peers
    incident: str | None = None  # its id
    same_pattern: tuple[str, ...] = ()  # the first of the other hosts in that incident
    same_pattern_count: int = 0
    status: Status | None = None  # this and the trend are known with a state
    trend: Trend | None = None
    allow_line: str = ""  # for the allow file, if this is harmless

    @property
    def peers(self) -> tuple[str, ...]:
        return self.selector.peers

    @property
    def proto(self) -> str | None:
        return self.selector.proto

    @property
    def ports(self) -> tuple[int, ...]:
        return self.selector.ports

    @property
    def domains(self) -> tuple[str, ...]:
        return self.selector.domains

    @property
    def filter(self) -> str:
        return self.selector.format_bpf()

    @property
    def label_line(self) -> str:
        """For the label rules, if this is malicious; none if it names no flows."""
        conditions = self.selector.format_label_conditions(self.first_seen, self.last_seen)
        return f"malicious {conditions}" if self.peers else ""
