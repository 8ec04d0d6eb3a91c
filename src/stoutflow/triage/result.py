"""What a scan concludes. Writers only display it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from stoutflow.analysis.traffic import HostDetail
from stoutflow.features.som import SomMap
from stoutflow.flows.ledger import CoverageGap, Ledger
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.period import Period
from stoutflow.flows.zones import ZONE_SEPARATOR, format_zones, strip_zone, strip_zones
from stoutflow.signals.core.finding import Finding, Severity, get_severity


@dataclass(frozen=True)
class RankedHost:
    """One address with its evidence, strongest first."""

    ip: str
    score: float
    evidence: tuple[Finding, ...] = ()
    left_out: int = 0  # further findings, all below medium
    roles: tuple[str, ...] = ()
    flows: int = 0
    timeline: tuple[int, ...] = ()  # of all the flows that it started
    too_little_data: bool = False
    name: str | None = None  # from the asset file; for an outside address, its owner
    other_addresses: tuple[str, ...] = ()  # of the same machine
    zone: str | None = None

    @property
    def severity(self) -> Severity:
        return get_severity(self.score)


@dataclass(frozen=True)
class Incident:
    """Hosts whose findings look like one infection. Each reason is true of them all."""

    id: str
    hosts: tuple[str, ...]  # best suspect first
    score: float
    shared: tuple[str, ...]  # what they have in common, in words


@dataclass(frozen=True)
class RankedServer:
    """One server of a log with few hosts, where servers are what there is to rank."""

    ip: str
    score: float
    clients: tuple[str, ...]
    signals: tuple[str, ...]
    services: tuple[str, ...]  # such as "tcp/443"
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Hidden:
    """What one allow rule hid."""

    rule: str
    reason: str
    count: int  # pieces of evidence
    expired: bool = False


@dataclass(frozen=True)
class ScanReport:
    """The result of a scan."""

    hosts: tuple[RankedHost, ...]  # every local host that started a flow, best suspect first
    input: Ledger
    flows: int  # after records were joined
    period: Period
    local: LocalNetworks
    outside: tuple[RankedHost, ...] = ()  # outside addresses attacking local ones
    incidents: tuple[Incident, ...] = ()
    servers: tuple[RankedServer, ...] = ()
    notes: tuple[str, ...] = ()  # limits of this scan, such as signals that were off
    blind_spots: tuple[CoverageGap, ...] = ()  # what could not be looked at, and why
    hidden: tuple[Hidden, ...] = ()
    som: SomMap | None = None  # of the busiest window
    synthetic: bool = False
    details: Mapping[str, HostDetail] = field(default_factory=dict)  # by address, if asked for
    undelivered: tuple[str, ...] = ()  # why alerts did not arrive, and what became of them
    zone: str | None = None  # of all hosts, if there is only one; otherwise addresses have theirs

    @property
    def local_networks(self) -> tuple[str, ...]:
        return self.local.names()

    @property
    def local_inferred(self) -> bool:
        return self.local.inferred


def unqualify_report(report: ScanReport) -> ScanReport:
    """Return `report` with bare addresses, for other programs. Each host keeps its `zone`."""
    hosts = (*report.hosts, *report.outside)
    servers = ("".join(finding.selector.servers) for host in hosts for finding in host.evidence)
    if not any(ZONE_SEPARATOR in text for text in chain((host.ip for host in hosts), servers)):
        return report
    som = report.som and replace(
        report.som,
        cells=tuple(replace(c, local_hosts=strip_zones(c.local_hosts)) for c in report.som.cells),
    )
    return replace(
        report,
        hosts=tuple(map(_unqualify_host, report.hosts)),
        outside=tuple(map(_unqualify_host, report.outside)),
        incidents=tuple(
            replace(i, hosts=strip_zones(i.hosts), shared=tuple(map(format_zones, i.shared)))
            for i in report.incidents
        ),
        servers=tuple(
            replace(s, ip=strip_zone(s.ip), clients=strip_zones(s.clients)) for s in report.servers
        ),
        som=som,
    )


def _unqualify_host(host: RankedHost) -> RankedHost:
    return replace(
        host,
        ip=strip_zone(host.ip),
        other_addresses=strip_zones(host.other_addresses),
        evidence=tuple(map(unqualify_finding, host.evidence)),
    )


def unqualify_finding(finding: Finding) -> Finding:
    """The selector's `host` stays qualified, because its `show` command needs the zone."""
    selector, latest = finding.selector, finding.latest
    aliases = {strip_zone(ip): addresses for ip, addresses in selector.aliases.items()}
    return replace(
        finding,
        subject=replace(
            finding.subject,
            value=" ".join(strip_zones(finding.subject.value.split(" ")))
            if finding.subject.kind != "site"
            else finding.subject.value,
        ),
        selector=replace(
            selector,
            peers=strip_zones(selector.peers),
            via=strip_zones(selector.via),
            aliases=aliases | dict(selector.aliases),
        ),
        summary=format_zones(finding.summary),
        strange=tuple(map(format_zones, finding.strange)),
        latest=latest
        and latest._replace(src_ip=strip_zone(latest.src_ip), dst_ip=strip_zone(latest.dst_ip)),
        answered=strip_zones(finding.answered),
        names={strip_zone(peer): names for peer, names in finding.names.items()},
        owners={strip_zone(peer): owner for peer, owner in finding.owners.items()},
        same_pattern=strip_zones(finding.same_pattern),
    )
