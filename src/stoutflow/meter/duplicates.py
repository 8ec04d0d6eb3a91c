"""Detection of packets that were sent once but captured repeatedly, as by a two-way mirror port.

A duplicate has the same bytes from the IP header on, except for fields that change in transit: IP's
TTL, type of service and options, the checksums, and a SYN's options, where routers lower the MSS.
A packet's location is a hash of its link-layer header and TTL.
"""

import secrets

import numpy as np

from stoutflow.flows.schema import SYN
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel, mix_hash, view_memory
from stoutflow.meter.layout import DECODED, DUPLICATE, SECOND, TCP, UDP, Bytes, PacketBlock, Rows
from stoutflow.meter.links import read_be16

# Longer than a switch's queueing delay, and shorter than the timeouts of TCP and of resolvers.
WINDOW_NS = SECOND // 20
HISTORY_SIZE = 1 << 16  # packets

# A router with bridges and VLANs shows a packet three times on each side. More is a flood.
_MAX_REPEAT_COUNT, _MAX_OTHER_LOCATION_COUNT = 3, 7
# Without an IP ID, an identical frame may be a retransmission, which takes longer than this.
_MIN_RETRANSMISSION_NS = SECOND // 1000
# For this many packets after a duplicate at the same location, identical frames are duplicates.
_DUPLICATION_SPAN = 1000
_MAX_CHAIN_LENGTH = 32  # comparisons per packet, so that no sender can slow the search
_PREFIX_BYTES = 16  # which even a short snap length keeps
_TCP_CHECKSUM_END, _UDP_HEADER_BYTES = 18, 8
_MAX_LINK_HEADER_BYTES = 32  # longer headers, such as NFLOG's, hold timestamps or counters

_ENTRY = np.dtype(
    [
        ("time", "i8"),  # of the latest observation at its first location
        ("key", "i8"),  # a hash of the headers and the prefix
        ("digest", "i8"),  # a hash of the remaining bytes
        ("location", "i8"),
        ("captured", "i4"),
        ("previous", "i4"),  # the distance in rows to the previous entry of its bucket
        ("repeat_count", "i4"),  # further observations at its first location
        ("other_count", "i4"),  # observations at other locations since the last non-duplicate
    ]
)
# The sequence number of a hash bucket's last entry, and the latest time of its entries.
_BUCKET = np.dtype([("number", "i8"), ("time", "i8")])
_STATE = np.dtype([("seed", "i8"), ("count", "i8"), ("last_duplicate", "i8")])
_WORD = np.dtype([("word", "i8")])  # a record type needs no alignment


class DuplicateDetector:
    """Keeps hashes of the latest packets across blocks."""

    def __init__(self) -> None:
        self._history = np.zeros(HISTORY_SIZE, _ENTRY)  # a ring buffer
        self._buckets = np.zeros(HISTORY_SIZE // 4, _BUCKET)
        # The seed is secret, so that no sender can construct a hash collision.
        self._state = np.array([(secrets.randbits(63), HISTORY_SIZE, 0)], _STATE)

    def mark(self, block: PacketBlock) -> PacketBlock:
        """Set the status of each duplicate in `block` to DUPLICATE, and return `block`."""
        _mark_duplicates(block.data, block.packets, self._history, self._buckets, self._state)
        return block


@kernel
def _mark_duplicates(
    data: Bytes, packets: Rows, history: Rows, buckets: Rows, states: Rows
) -> None:
    data, history, state = borrow_array(data), borrow_array(history), states[0]
    for index in range(len(packets)):
        packet, count = packets[index], state["count"]
        if packet["status"] != DECODED:
            continue
        entry = history[count % HISTORY_SIZE]
        _hash_packet(data, packet, state["seed"], entry)
        bucket = buckets[entry["key"] & len(buckets) - 1]
        match = _find_match(history, count, bucket)
        bucket["time"] = max(bucket["time"], entry["time"])
        if match < 0:
            entry["previous"] = min(count - bucket["number"], HISTORY_SIZE)
            bucket["number"], state["count"] = count, count + 1
        elif _record_repeat(data, packet, entry, history[match], state):
            packet["status"] = DUPLICATE
        else:
            history[match]["other_count"] = 0


@inlined
def _find_match(history: Rows, count: int, bucket: np.void) -> int:
    """Return the index in `history` of an entry that matches entry number `count`, or -1."""
    new, number = history[count % HISTORY_SIZE], int64(bucket["number"])
    if new["time"] - bucket["time"] > WINDOW_NS:  # the common case, which avoids a cache miss
        return -1
    for _ in range(_MAX_CHAIN_LENGTH):
        if count - number >= HISTORY_SIZE:
            break
        old = history[number % HISTORY_SIZE]
        # A VLAN tag leaves fewer bytes within the snap length, and then only keys are compared.
        may_match = old["digest"] == new["digest"] or old["captured"] != new["captured"]
        if may_match and old["key"] == new["key"] and abs(old["time"] - new["time"]) <= WINDOW_NS:
            return number % HISTORY_SIZE
        number -= old["previous"]
    return -1


@inlined
def _record_repeat(
    data: Bytes, packet: np.void, new: np.void, old: np.void, state: np.void
) -> bool:
    """Update `old` and `state`. Return True for a duplicate, False for a retransmission."""
    if new["location"] != old["location"]:
        old["other_count"] += 1
        return bool(old["other_count"] <= _MAX_OTHER_LOCATION_COUNT)
    gap, old["time"] = abs(new["time"] - old["time"]), new["time"]
    if old["repeat_count"] == _MAX_REPEAT_COUNT:
        return False
    old["repeat_count"] += 1
    is_duplicating = state["count"] - state["last_duplicate"] <= _DUPLICATION_SPAN
    # TCP answers each segment of a burst with the same empty ACK or RST.
    is_empty_segment = packet["proto"] == TCP and not packet["payload_length"]
    is_immediate = gap <= _MIN_RETRANSMISSION_NS and not is_empty_segment
    if is_duplicating or is_immediate or _read_ip_id(data, packet) or packet["flags"] & SYN:
        state["last_duplicate"] = state["count"]
        return True
    return False


@inlined
def _read_ip_id(data: Bytes, packet: np.void) -> int:
    """Return IPv4's identification, which most senders change for each packet; 0 for IPv6."""
    return read_be16(data, int64(packet["ip"]) + 4) if packet["version"] == 4 else 0


@inlined
def _hash_packet(data: Bytes, packet: np.void, seed: int, entry: np.void) -> None:
    frame, ip = int64(packet["frame"]), int64(packet["ip"])
    end = min(ip + packet["ip_length"], frame + packet["captured"])
    # Three independent chains, which the processor runs in parallel.
    src = mix_hash(mix_hash(seed, packet["src_high"]), packet["src_low"])
    dst = mix_hash(mix_hash(seed + 1, packet["dst_high"]), packet["dst_low"])
    fields = int64(packet["ip_length"]) << 24 | _read_ip_id(data, packet) << 8 | packet["proto"]
    fields = mix_hash(mix_hash(seed + 2, fields), packet["datagram"] + packet["fragment_offset"])
    ports = int64(packet["src_port"]) << 32 | packet["dst_port"] & 0xFFFF
    prefix, rest = _get_hash_offsets(packet, end)
    prefix_hash = _hash_bytes(data, prefix, min(prefix + _PREFIX_BYTES, end), seed)
    entry["key"] = mix_hash(mix_hash(src + dst + fields, ports), prefix_hash)
    entry["digest"] = _hash_bytes(data, rest, end, seed)
    link = ip if packet["tunnels"] or ip - frame > _MAX_LINK_HEADER_BYTES else frame
    ttl = data[ip + (8 if packet["version"] == 4 else 7)]
    entry["location"] = _hash_bytes(data, link, ip, seed) + (ip - frame << 8 | ttl)
    entry["time"], entry["captured"] = packet["time"], end - ip
    entry["repeat_count"] = entry["other_count"] = 0


@inlined
def _get_hash_offsets(packet: np.void, end: int) -> tuple[int, int]:
    """Return the offsets of the prefix and of the remaining bytes, which exclude checksums."""
    transport = int64(packet["transport"])
    payload = int64(packet["payload"]) if packet["payload"] >= 0 else end
    if transport < 0:
        return payload, payload
    if packet["proto"] == TCP:
        return transport, payload if packet["flags"] & SYN else transport + _TCP_CHECKSUM_END
    if packet["proto"] != UDP:
        return transport, transport
    # The exception: only the checksum reflects the missing bytes of a truncated datagram.
    is_truncated = packet["payload_captured"] < packet["payload_length"]
    return transport + _UDP_HEADER_BYTES, transport if is_truncated else payload


@inlined
def _hash_bytes(data: Bytes, start: int, end: int, seed: int) -> int:
    """Hash `data[start:end]` by XXH3's keyed sum of 32-bit products, which vectorizes."""
    key, total, tail = seed, 0, 0
    if end - start < 8:
        for offset in range(start, end):
            tail = tail << 8 | int64(data[offset])
    else:  # the last word overlaps the one before it, unless the size is a multiple of 8
        tail = view_memory(data, end - 8, int64(1), _WORD)[0]["word"]
        words = view_memory(data, start, end - start - 1 >> 3, _WORD)
        for index in range(len(words)):
            word = words[index]["word"]
            keyed, key = word ^ key, key + seed
            total += (keyed & 0xFFFFFFFF) * (keyed >> 32 & 0xFFFFFFFF) + word
    return mix_hash(mix_hash(seed, tail), total)
