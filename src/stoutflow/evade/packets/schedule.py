"""When the sensor sees each segment, once the client's packets cross an impaired link.

Each end keeps the recorded gaps between its own packets, and waits besides for what a packet
depends on: the data that it acknowledges, and the acknowledgement that makes room in the window.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from stoutflow.evade.packets.segments import SIGHTING, Numbers, ahead
from stoutflow.evade.techniques import Conditions
from stoutflow.flows.schema import ACK, FIN, RST, SYN
from stoutflow.meter.jit import inlined, int64, kernel
from stoutflow.meter.layout import SECOND, Rows

# Linux gives up after 15 retries. Here the last one gets through, so that no data is lost.
MAX_RETRIES = 15
MAX_TIMEOUT = 120 * SECOND  # Linux's ceiling on back-off
MAX_COPIES = MAX_RETRIES + 2  # corrupt ones, then a sound one and its twin

# Places in the counters, and the first three also in the link's memory.
COUNTERS = 6
LOST, CORRUPT, REORDERED, DUPLICATED, SENT, RESENT = range(COUNTERS)
DELAY = 3  # in the memory only


class Link(NamedTuple):
    """Conditions as the kernels take them: floats throughout, and times in nanoseconds."""

    delay: float
    jitter: float
    uniform: bool
    delay_correlation: float
    rates: tuple[float, float, float]  # by LOST, CORRUPT and REORDERED
    correlations: tuple[float, float, float]
    duplication: float
    reordering_delay: float


def link_of(given: Conditions) -> Link:
    return Link(
        float(given.delay * SECOND),
        float(given.jitter * SECOND),
        given.distribution == "uniform",
        float(given.delay_correlation),
        (float(given.loss), float(given.corruption), float(given.reordering)),
        (
            float(given.loss_correlation),
            float(given.corruption_correlation),
            float(given.reordering_correlation),
        ),
        float(given.duplication),
        float(given.reordering_delay * SECOND),
    )


@inlined
def fresh_memory(link: Link, rng: Generator) -> NDArray[np.float64]:
    """The last outcome of each kind, drawn so that the rates hold from the first packet."""
    memory = np.empty(4)
    for event in (LOST, CORRUPT, REORDERED):
        memory[event] = rng.random() < link.rates[event]
    memory[DELAY] = rng.standard_normal()
    return memory


@inlined
def _happens(
    event: int, link: Link, memory: NDArray[np.float64], counters: Numbers, rng: Generator
) -> bool:
    """Repeating the last outcome at times gives the correlation, and leaves the rate as it is."""
    if link.rates[event] > 0 and rng.random() >= link.correlations[event]:
        memory[event] = rng.random() < link.rates[event]
    counters[event] += int(memory[event])
    return bool(memory[event])


@inlined
def _transit(link: Link, memory: NDArray[np.float64], counters: Numbers, rng: Generator) -> int:
    kept = link.delay_correlation
    draw = memory[DELAY] = kept * memory[DELAY] + math.sqrt(1 - kept**2) * rng.standard_normal()
    if link.uniform:
        draw = math.erf(draw / math.sqrt(2))
    delay = max(link.delay + link.jitter * draw, 0.0)
    if _happens(int64(REORDERED), link, memory, counters, rng):
        delay += link.reordering_delay
    return round(delay / 1000) * 1000  # whole microseconds, which every capture format holds


@inlined
def transmit(
    sent: int,
    timeout: int,
    repeated: bool,
    link: Link,
    memory: NDArray[np.float64],
    counters: Numbers,
    rng: Generator,
    arrivals: Numbers,
) -> tuple[int, int]:
    """Fill `arrivals` with the times of corrupt copies, then of sound ones, and count each kind."""
    corrupt = 0
    for attempt in range(MAX_RETRIES + 1 if repeated else 1):
        counters[SENT] += 1
        counters[RESENT] += attempt > 0
        may_fail = attempt < MAX_RETRIES
        if not (may_fail and _happens(int64(LOST), link, memory, counters, rng)):
            arrivals[corrupt] = sent + _transit(link, memory, counters, rng)
            if not (may_fail and _happens(int64(CORRUPT), link, memory, counters, rng)):
                twin = int(rng.random() < link.duplication)
                counters[DUPLICATED] += twin
                arrivals[corrupt + 1] = arrivals[corrupt]
                return corrupt, 1 + twin
            corrupt += 1
        sent += timeout
        timeout = max(timeout, min(2 * timeout, MAX_TIMEOUT))
    return corrupt, 0


SYN_TIMEOUT = SECOND  # RFC 6298, before a round trip has been measured
TIMEOUT_MARGIN = SECOND // 5  # the least that Linux adds to the round trip
INITIAL_WINDOW = 14_600  # RFC 6928; slow start then adds each byte that is acknowledged
MAX_WINDOW = 2**20  # about what receive buffers grow to
MAX_FLIGHT = 8192  # segments: that window at the smallest MTU; it bounds the work for each reply
NEVER = -(2**62)

# One end of a connection. Its cursors run over the connection's segments.
_END = np.dtype(
    [
        ("lag", "i8"),  # how much later than recorded it now sends
        ("first_seq", "i8"),  # -1 until it has sent
        ("sent", "i8"),  # sequence numbers used since then
        ("last_arrival", "i8"),  # of all that it has sent
        ("floor", "i8"),  # no packet of its arrives before this
        ("has_data", "?"),
        ("unacknowledged", "i8"),  # cursor: the peer's first segment that it has yet to answer
        ("unheard", "i8"),  # cursor: the peer's first acknowledgement that it has yet to need
    ]
)


@inlined
def _span(segment: np.void) -> int:
    """The sequence numbers that a segment uses."""
    return int(segment["size"] + (segment["flags"] & SYN > 0) + (segment["flags"] & FIN > 0))


@inlined
def _await_data(segments: Rows, now: int, end: np.void, arrived: Numbers) -> None:
    """A reply follows the last to arrive of what it acknowledges, by the recorded gap."""
    reply = segments[now]
    recorded, ready = NEVER, NEVER
    first_open = now
    # Look past data that is still open: a later segment may fill a hole before it.
    for place in range(end["unacknowledged"], now):
        if place > first_open + MAX_FLIGHT:
            break
        earlier = segments[place]
        if earlier["from_client"] != reply["from_client"] and _span(earlier):
            beyond = ahead(reply["ack"], earlier["seq"])
            if beyond > 0:
                recorded, ready = max(recorded, earlier["time"]), max(ready, arrived[place])
            # A number that lies further off than any window is a stray, and is not kept open.
            if -16 * MAX_WINDOW < beyond < _span(earlier):
                first_open = min(first_open, place)
    end["unacknowledged"] = first_open
    end["lag"] = max(end["lag"], ready - recorded)


@inlined
def _await_window(segments: Rows, now: int, end: np.void, arrived: Numbers) -> None:
    """Data waits for the acknowledgement that makes room for it, if the capture has one."""
    segment = segments[now]
    needed = max((end["sent"] - INITIAL_WINDOW) // 2, end["sent"] - MAX_WINDOW)
    while needed > 0 and end["unheard"] < now:
        earlier = segments[end["unheard"]]
        if earlier["from_client"] != segment["from_client"] and earlier["flags"] & ACK:
            end["lag"] = max(end["lag"], arrived[end["unheard"]] - segment["time"])
            if ahead(earlier["ack"], end["first_seq"] + needed) >= 0:
                break
        end["unheard"] += 1


@inlined
def _round_trip(segments: Rows) -> int:
    """From the last SYN to the client's next packet, wherever between the ends it was recorded."""
    asked = NEVER
    for segment in segments:
        if segment["from_client"]:
            if not segment["flags"] & SYN:
                return 0 if asked == NEVER else min(max(segment["time"] - asked, 0), SYN_TIMEOUT)
            asked = segment["time"]
    return 0


@inlined
def _gap_to_next(segments: Rows, now: int) -> int:
    """The recorded time until the client sends again."""
    for later in range(now + 1, len(segments)):
        if segments[later]["from_client"]:
            return int(max(segments[later]["time"] - segments[now]["time"], 0))
    return -NEVER


@inlined
def _connection(
    segments: Rows, offset: int, lag: int, link: Link, counters: Numbers, rng: Generator
) -> Rows:
    """The sightings of one connection, whose first segment is number `offset` of the capture."""
    seen = np.empty(len(segments) + MAX_COPIES, SIGHTING)
    count = 0
    ends = np.zeros(2, _END)
    for end in ends:
        end["lag"], end["first_seq"] = lag, -1
        end["last_arrival"] = end["floor"] = NEVER
    server = ends[0]
    arrived, copies = np.empty(len(segments), np.int64), np.empty(MAX_COPIES, np.int64)
    memory = fresh_memory(link, rng)
    timeout = _round_trip(segments) + int(link.delay + max(TIMEOUT_MARGIN, 4 * link.jitter))
    timeout -= timeout % 1000
    shaking_hands = False

    for now in range(len(segments)):
        segment = segments[now]
        end, peer = ends[int(segment["from_client"])], ends[1 - int(segment["from_client"])]
        flags, span, is_first = segment["flags"], _span(segment), end["first_seq"] < 0
        if is_first:
            end["first_seq"] = segment["seq"]
        start = ahead(segment["seq"], end["first_seq"] + end["sent"])
        if span:
            end["sent"] += max(start + span, 0)
        if flags & ACK:
            _await_data(segments, now, end, arrived)
        if segment["size"]:
            _await_window(segments, now, end, arrived)
        if flags & RST:  # it may answer anything, and nothing sent before it should be cut off
            end["floor"] = max(end["floor"], peer["last_arrival"])
        # Overtaking would change what the stream holds: these may overlap, or end it.
        if flags & (SYN | RST) or (span and start < 0):
            end["floor"] = max(end["floor"], end["last_arrival"])

        sent = segment["time"] + end["lag"]
        completes_handshake = shaking_hands and segment["from_client"] and not flags & SYN
        if segment["from_client"]:
            shaking_hands = flags & SYN > 0
            gap = _gap_to_next(segments, now)
            # A bare acknowledgement is not missed if the next packet makes up for it in time.
            repeated = span > 0 or flags & RST > 0 or is_first or completes_handshake
            wait = max(timeout, SYN_TIMEOUT) if flags & SYN else timeout
            corrupt, sound = transmit(
                sent, wait, repeated or gap > timeout, link, memory, counters, rng, copies
            )
            arrival = copies[corrupt] if sound else sent + int(link.delay) // 1000 * 1000 + gap
        else:
            corrupt, sound, arrival, copies[0] = 0, 1, sent, sent
        arrival = arrived[now] = max(arrival, end["floor"])

        if count + MAX_COPIES > len(seen):
            seen = np.concatenate((seen, seen))
        for copy in range(corrupt + sound):
            sighting = seen[count]
            sighting["time"] = max(copies[copy], end["floor"])
            sighting["frame"], sighting["segment"] = segment["frame"], offset + now
            sighting["corrupt"] = copy < corrupt
            count += 1

        end["last_arrival"] = max(end["last_arrival"], arrival)
        # A reader takes a connection's direction and its streams' starts from what comes first.
        if is_first or flags & SYN or (segment["size"] and not end["has_data"]):
            end["floor"] = arrival
            end["has_data"] |= segment["size"] > 0
        if now == 0:
            peer["floor"] = arrival
        if completes_handshake:
            server["lag"] = max(server["lag"], arrival - segment["time"])
    return seen[:count]


@kernel
def schedule(segments: Rows, link: Link, counters: Numbers, rng: Generator, most: int) -> Rows:
    """All sightings, connection by connection. It stops early once they are more than `most`."""
    seen = np.empty(len(segments), SIGHTING)
    count, first, finished = 0, int64(0), NEVER
    for last in range(len(segments)):
        if last + 1 < len(segments) and not segments[last + 1]["opens"]:
            continue
        # Ports are used again only when the connection that held them is over.
        lag = max(finished - segments[first]["time"], 0) if segments[first]["reuses"] else 0
        more = _connection(segments[first : last + 1], first, lag, link, counters, rng)
        while count + len(more) > len(seen):
            seen = np.concatenate((seen, seen))
        finished = NEVER
        for sighting in more:
            seen[count] = sighting
            finished = max(finished, sighting["time"])
            count += 1
        if count > most:
            break
        first = last + 1
    return seen[:count]
