"""From one capture file to another, with an account of what changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoutflow.errors import InputError
from stoutflow.evade.packets.capture import (
    MAX_PACKETS,
    chosen_segments,
    load_capture,
    refuse_beyond_limits,
)
from stoutflow.evade.packets.edit import piece_counts, resegment, room, write_capture
from stoutflow.evade.packets.schedule import (
    CORRUPT,
    COUNTERS,
    DUPLICATED,
    LOST,
    REORDERED,
    RESENT,
    SENT,
    link_of,
    schedule,
)
from stoutflow.evade.packets.segments import COPIED, SIGHTING
from stoutflow.evade.techniques import Conditions
from stoutflow.files.kinds import CAPTURE
from stoutflow.files.outputs import check_outputs, write_atomically
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import Network, parse_network
from stoutflow.meter.layout import Rows
from stoutflow.read.reader import resolve_inputs


@dataclass(frozen=True)
class Summary:
    """Counts of packets: `written` = `read` + `pieces` + `resent` + `duplicated` - `lost`."""

    read: int
    written: int
    connections: int  # that were rewritten
    pieces: int  # added by cutting to the MTU
    sent: int  # by clients onto the impaired link, with those sent again
    lost: int
    corrupt: int
    resent: int
    duplicated: int
    reordered: int
    unchanged: Mapping[str, int]  # copied as they were, by reason
    warnings: tuple[str, ...]

    def lines(self) -> list[str]:
        return [
            *self.warnings,
            f"Read {self.read:,} packets and rewrote {self.connections:,} TCP connections.",
            f"Clients sent {self.sent:,} packets: {self.lost:,} lost, {self.corrupt:,} corrupt, "
            f"{self.resent:,} sent again, {self.duplicated:,} duplicated, "
            f"{self.reordered:,} held back.",
            *[f"Cutting to the MTU added {self.pieces:,} packets."] * bool(self.pieces),
            *(
                f"Copied unchanged: {count:,} packets {why}."
                for why, count in self.unchanged.items()
            ),
        ]


def obfuscate_capture(
    source: Path, target: Path, conditions: Conditions, seed: int = 0, *, hosts: Sequence[str] = ()
) -> Summary:
    """Write `source` as if its TCP clients, or those in `hosts`, had sent under `conditions`."""
    networks = [_network(text.strip()) for given in hosts for text in given.split(",")]
    check_outputs([(target, CAPTURE)], [source, *resolve_inputs([str(source)])])
    ledger, unchanged = Ledger(), Counter[str]()
    capture = load_capture(source, ledger)
    frames = capture.frames
    unchanged["that are not TCP, or lack its header"] = len(frames) - len(capture.tcp)
    recorded = chosen_segments(capture, networks, unchanged)
    if networks and not len(recorded):
        raise InputError(
            f"{source}: no TCP connection to rewrite has a client in {', '.join(hosts)}"
        )

    rooms = room(frames, conditions.mtu)
    refuse_beyond_limits(source, int(piece_counts(recorded, rooms).sum()))
    segments = resegment(recorded, rooms)
    counters = np.zeros(COUNTERS, np.int64)
    link, rng = link_of(conditions), np.random.default_rng(seed)
    seen = _with_copied(schedule(segments, link, counters, rng, MAX_PACKETS), recorded, frames)
    refuse_beyond_limits(source, len(seen))

    pcapng = target.suffix.lower() == ".pcapng"
    if not pcapng and len(np.unique(frames["link"])) > 1:
        pcapng = True
        ledger.warn(f"{target} is in pcapng format: pcap cannot hold several link types.")
    if conditions.mtu and (uncut := _longer_than(conditions.mtu, segments, frames)):
        ledger.warn(f"Segments left over the MTU, in tunnels or with unusual headers: {uncut:,}.")
    for reason, skipped in ledger.reasons.items():
        ledger.warn(f"Left out {skipped.count:,} packets with {reason}.")
    with write_atomically(target) as draft, draft.open("wb") as stream:
        write_capture(stream, capture.data, frames, segments, seen, conditions.mtu, pcapng)
    return Summary(
        read=len(frames),
        written=len(seen),
        connections=int(recorded["opens"].sum()),
        pieces=len(segments) - len(recorded),
        sent=int(counters[SENT]),
        lost=int(counters[LOST]),
        corrupt=int(counters[CORRUPT]),
        resent=int(counters[RESENT]),
        duplicated=int(counters[DUPLICATED]),
        reordered=int(counters[REORDERED]),
        unchanged=dict(+unchanged),
        warnings=tuple(ledger.warnings),
    )


def _network(text: str) -> Network:
    try:
        return parse_network(text)
    except ValueError as error:
        raise InputError(f"--host {text!r} {error}") from None


def _with_copied(seen: Rows, rewritten: Rows, frames: Rows) -> Rows:
    """Add the frames that were not rewritten, and put all in time order."""
    others = np.delete(np.arange(len(frames)), rewritten["frame"])
    copied = np.zeros(len(others), SIGHTING)
    copied["time"], copied["frame"], copied["segment"] = frames["time"][others], others, COPIED
    seen = np.concatenate((seen, copied))
    # Packets that now share a time keep their recorded order.
    return seen[np.lexsort((seen["frame"], frames["time"][seen["frame"]], seen["time"]))]


def _longer_than(mtu: int, segments: Rows, frames: Rows) -> int:
    headers = (frames["data"] - frames["ip"])[segments["frame"]]
    return int((headers + segments["size"] > mtu).sum())
