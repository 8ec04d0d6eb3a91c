"""The words for conversations, which the terminal and the pages share."""

from stoutflow.analysis.traffic import Conversation, Service, ShowReport, Traffic
from stoutflow.formatting import format_bytes, format_count, format_duration, format_truncated_list
from stoutflow.signals.core.finding import Finding

SIDE_TITLES = {"as_client": "As client", "as_server": "As server", "all": "All clients"}


def verdict(report: ShowReport) -> str:
    sides = report.sides.values()
    if not sides:
        return f"No flow matches {report.selection}, of {report.flows:,} in the input."
    flows = format_count(sum(side.flows for side in sides), "flow")
    conversations = format_count(sum(side.conversation_count for side in sides), "conversation")
    return f"{flows} in {conversations} for {report.selection}."


def service(item: Conversation | Service) -> str:
    return item.proto if item.port is None else f"{item.proto}/{item.port}"


def amount(item: Conversation | Service | Traffic) -> str:
    failures = f" ({item.failures:,} failed)" if item.failures else ""
    # No flow is empty, so nothing at all means that the source gave no sizes.
    sizes = f"{format_bytes(item.sent)} up, {format_bytes(item.received)} down"
    sizes = sizes if item.sent or item.received else "sizes unknown"
    return f"{format_count(item.flows, 'flow')}{failures}, {sizes}"


def totals(traffic: Traffic) -> str:
    return f"{format_count(traffic.conversation_count, 'conversation')}, {amount(traffic)}"


def habit(talk: Conversation) -> str:
    """How often, and who else."""
    others = format_count(talk.other_hosts, "other local host") if talk.other_hosts else None
    users = f"{others or 'no other local host'} use{'s' * (talk.other_hosts < 2)} this server"
    if talk.usual_gap is None:
        return users
    gap = "under 0.1 s" if talk.usual_gap < 0.1 else format_duration(talk.usual_gap)
    return f"usual gap {gap}; {users}"


def called(talk: Conversation) -> str:
    """The names and owners of both ends."""
    names, owner = format_truncated_list(talk.names, 3), talk.server_owner
    server = f"{names} ({owner})" if names and owner else names or owner
    ends = ((talk.client, talk.client_owner), (talk.server, server))
    return "; ".join(f"{ip} is {name}" for ip, name in ends if name)


def target(piece: Finding) -> str:
    """The other end of a finding, in a few words."""
    if piece.domains:
        return format_truncated_list(piece.domains, 1)
    if not piece.peers:
        return ""
    first, count = piece.peers[0], len(piece.peers)
    name = format_truncated_list(piece.names.get(first, ()), 1) or piece.owners.get(first)
    where = f"{count:,} addresses" if count > 1 else f"{first} ({name})" if name else first
    ports = (
        f"{piece.proto or 'port'}/{format_truncated_list(piece.ports, 1)}"
        if piece.ports
        else piece.proto
    )
    return f"{where} on {ports}" if ports else where


def left_out(traffic: Traffic) -> str:
    """What the list of conversations lacks, if anything."""
    rest = traffic.conversation_count - len(traffic.conversations)
    flows = traffic.flows - sum(talk.flows for talk in traffic.conversations)
    return (
        f"{format_count(rest, 'more conversation')} with {format_count(flows, 'flow')}"
        if rest
        else ""
    )


def known(value: object, form: str = "") -> str:
    """A dash for what the log does not say."""
    return "-" if value is None else format(value, form)
