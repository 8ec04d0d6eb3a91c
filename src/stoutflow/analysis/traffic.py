"""Traffic as conversations, for `show` and for the drill-down of a scan. Times are in seconds."""

from dataclasses import dataclass

from stoutflow.flows.ledger import Ledger
from stoutflow.flows.period import Period


@dataclass(frozen=True)
class Flow:
    start: float
    duration: float | None
    src_port: int | None  # for ICMP, the message type
    packets: int | None
    sent: int  # bytes from the client, as the log counted them
    received: int
    outcome: str
    origin_id: str | None


@dataclass(frozen=True)
class Conversation:
    """All of one client's flows to one server and port."""

    client: str
    server: str
    proto: str
    port: int | None
    flows: int
    failures: int
    sent: int
    received: int
    first_seen: float
    last_seen: float  # when the last flow ended
    usual_gap: float | None  # the median time between starts; None with under three flows
    other_hosts: int  # local ones that contact this server, on any port
    timeline: tuple[int, ...]
    first_flows: tuple[Flow, ...]
    names: tuple[str, ...] = ()  # of the server; attackers' text
    server_owner: str | None = None  # from the asset file, else from the ASN file
    client_owner: str | None = None


@dataclass(frozen=True)
class Service:
    """The conversations with one server port."""

    proto: str
    port: int | None
    conversations: int
    flows: int
    failures: int
    sent: int
    received: int


@dataclass(frozen=True)
class Traffic:
    """Some flows: totals of all, and the services and conversations that have the most."""

    flows: int
    failures: int
    sent: int
    received: int
    timeline: tuple[int, ...]
    service_count: int
    services: tuple[Service, ...]
    conversation_count: int
    conversations: tuple[Conversation, ...]


@dataclass(frozen=True)
class ShowReport:
    """The result of `show`."""

    selection: str  # in words
    sides: dict[str, Traffic]  # "as_client" and "as_server", or "all"; without the empty ones
    input: Ledger
    flows: int  # in the whole input
    period: Period


@dataclass(frozen=True)
class Neighbour:
    ip: str
    flows: int
    name: str | None = None
    score: float = 0.0  # of the strongest finding about it, if it is a suspect peer
    sharers: tuple[str, ...] = ()  # some other local hosts that contact a suspect peer
    sharer_count: int = 0


@dataclass(frozen=True)
class HostDetail:
    """What lies behind one host's findings."""

    findings: dict[int, Traffic]  # by place among the findings on the host's card
    sides: dict[str, Traffic]  # all that it did, as in `ShowReport`
    servers: tuple[Neighbour, ...]  # the suspect ones, then the busiest
    server_count: int
    clients: tuple[Neighbour, ...]
    client_count: int
