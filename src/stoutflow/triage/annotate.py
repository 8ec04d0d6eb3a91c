"""Adding to findings what an analyst needs in order to decide: names, owners and ready lines."""

import math
from collections.abc import Callable
from dataclasses import replace

from stoutflow import formatting
from stoutflow.context.assets import Assets
from stoutflow.context.identity import HostIdentityMap
from stoutflow.flows.bpf import Framing
from stoutflow.flows.zones import split_zone
from stoutflow.signals import get_signal_classes
from stoutflow.signals.core.finding import Finding
from stoutflow.triage.result import RankedHost

_PROCESSES = 3  # in a summary


def annotate_ranked_host(
    host: RankedHost,
    owner: Callable[[str], str | None],
    assets: Assets,
    machines: HostIdentityMap,
    framing: Framing,
    only_zone: str | None = None,
) -> RankedHost:
    def addresses(ip: str, first: float = -math.inf, last: float = math.inf) -> tuple[str, ...]:
        given = assets.get_asset(ip).addresses
        held = (a for known in given for a in machines.addresses(known, first, last))
        return tuple(dict.fromkeys([*given, *held]))

    def decidable(item: Finding) -> Finding:
        owners = ((peer, owner(peer)) for peer in item.peers[:3])
        ends = (host.ip, *item.selector.networks)
        aliases = {ip: addresses(ip, item.first_seen, item.last_seen) for ip in ends}
        aliases = {ip: known for ip, known in aliases.items() if len(known) > 1}
        by = (
            f" Made by {formatting.format_truncated_list(item.processes, _PROCESSES)}."
            if item.processes
            else ""
        )
        return replace(
            item,
            summary=item.summary + by,
            selector=replace(item.selector, aliases=aliases, framing=framing),
            owners={peer: name for peer, name in owners if name},
            allow_line=get_signal_classes()[item.signal].allow_line(item),
        )

    return replace(
        host,
        zone=split_zone(host.ip)[1] or only_zone,
        name=assets.get_asset(host.ip).name or (owner(host.ip) if host.evidence else None),
        other_addresses=addresses(host.ip)[1:],
        evidence=tuple(map(decidable, host.evidence)),
    )
