"""The timing of the client's messages in held TCP connections, in bounded memory.

A message is a burst of segments with new payload, so retransmissions and keep-alives are none.
"""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.flows.events import normalize_events
from stoutflow.flows.schema import FIN, RST, SYN
from stoutflow.meter.directions import (
    ClientTable,
    allocate_client_table,
    hash_direction,
    is_from_client,
    record_client,
)
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel, mix_hash
from stoutflow.meter.layout import DECODED, SECOND, TCP, PacketBlock, Rows, format_addresses

BURST_GAP_NS = SECOND // 2  # a longer silence of the client ends its message
MIN_MESSAGE_COUNT, MIN_HELD_NS = 4, 10 * SECOND
MAX_CONNECTION_COUNT = 1 << 16  # 22 MB
_BUCKET_SIZE = 8
_SAMPLE_SIZE = 64  # gaps per connection
_BATCH_ROWS = 1 << 13
_EVICTION_DELAY_NS = 3600 * SECOND  # for a held connection, relative to the others
_GAP_TOLERANCE = 0.25
_ENDPOINTS = ("src_high", "src_low", "dst_high", "dst_low", "src_port", "dst_port")
# `src` is the client. `first` and `last` are the starts of messages.
_CONNECTION = np.dtype(
    [(name, "i8") for name in (*_ENDPOINTS, "first", "last", "last_segment", "next_seq")]
    + [("count", "i4"), ("reported_count", "i4"), ("gaps", "f4", _SAMPLE_SIZE)]
)


class MessageExtractor:
    """Takes blocks of packets, and calls `on_events` with "messages" events in EVENT_SCHEMA."""

    def __init__(self, on_events: Callable[[pl.DataFrame], None]) -> None:
        self._on_events, self._clients = on_events, allocate_client_table()
        self._keys = np.zeros(MAX_CONNECTION_COUNT, np.int64)  # 0 marks a free slot
        self._connections = np.zeros(MAX_CONNECTION_COUNT, _CONNECTION)
        self._ended, self._ended_count = np.zeros(_BATCH_ROWS, _CONNECTION), 0

    def add(self, block: PacketBlock) -> None:
        start, tables = 0, (self._keys, self._connections, self._clients, self._ended)
        while start < len(block.packets):
            start, self._ended_count = _track_messages(
                start, block.packets, *tables, self._ended_count
            )
            if self._ended_count == len(self._ended):
                self._emit(self._ended[:0])

    def flush(self) -> None:
        """An open connection is reported again, from its start, once its count has doubled."""
        slots = np.flatnonzero(self._keys)
        counts, reported_counts, first, last = (
            self._connections[name][slots] for name in ("count", "reported_count", "first", "last")
        )
        is_due = counts >= np.maximum(MIN_MESSAGE_COUNT, 2 * reported_counts)
        slots = slots[is_due & (last - first >= MIN_HELD_NS)]
        self._connections["reported_count"][slots] = self._connections["count"][slots]
        self._emit(self._connections[slots])

    def _emit(self, open_connections: Rows) -> None:
        connections = np.concatenate([self._ended[: self._ended_count], open_connections])
        self._ended_count = 0
        if len(connections):
            self._on_events(_build_events(connections))


@kernel
def _track_messages(
    start: int, packets: Rows, keys: NDArray[np.int64], connections: Rows,
    clients: ClientTable, ended: Rows, ended_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Process `packets[start:]` until `ended` is full. Return the next index and `ended_count`."""
    keys, connections, clients = (
        borrow_array(keys),
        borrow_array(connections),
        borrow_array(clients),
    )
    for index in range(start, len(packets)):
        packet = packets[index]
        if packet["status"] != DECODED or packet["proto"] != TCP or not packet["tcp_header"]:
            continue
        is_boundary = packet["flags"] & (SYN | FIN | RST) != 0
        if not is_boundary and packet["payload_length"] <= 0:
            continue
        if ended_count == len(ended):
            return index, ended_count
        record_client(packet, clients)
        key = hash_direction(packet, False) + hash_direction(packet, True) + 1
        slot = _find_slot(key, keys, connections)
        connection, is_known = connections[slot], keys[slot] == key
        if is_boundary == is_known:  # the connection ends, or a new one takes the slot
            is_unreported = connection["count"] > connection["reported_count"]
            if keys[slot] and is_unreported and _is_held(connection):
                ended[ended_count] = connection
                ended_count += 1
            keys[slot] = 0 if is_boundary else key
            _reset_connection(connection, packet, is_from_client(packet, clients))
        is_client = (packet["src_low"], packet["src_port"]) == (
            connection["src_low"],
            connection["src_port"],
        )
        if is_client and not is_boundary:
            _add_segment(connection, packet)
    return len(packets), ended_count


@inlined
def _find_slot(key: int, keys: NDArray[np.int64], connections: Rows) -> int:
    """Return the slot of `key`, or else a free slot in its bucket, or else the one to evict."""
    base, best = key % (len(keys) // _BUCKET_SIZE) * _BUCKET_SIZE, -1
    for slot in range(base, base + _BUCKET_SIZE):
        if keys[slot] == key:
            return slot
        best = slot if best < 0 and not keys[slot] else best
    if best >= 0:
        return best
    earliest = 0
    for slot in range(base, base + _BUCKET_SIZE):
        time = connections[slot]["last_segment"] + _EVICTION_DELAY_NS * _is_held(connections[slot])
        if best < 0 or time < earliest:
            best, earliest = slot, time
    return best


@inlined
def _is_held(connection: np.void) -> bool:
    duration = connection["last"] - connection["first"]
    return bool(connection["count"] >= MIN_MESSAGE_COUNT and duration >= MIN_HELD_NS)


@inlined
def _reset_connection(connection: np.void, packet: np.void, is_client: bool) -> None:
    src = packet["src_high"], packet["src_low"], packet["src_port"]
    dst = packet["dst_high"], packet["dst_low"], packet["dst_port"]
    connection["src_high"], connection["src_low"], connection["src_port"] = (
        src if is_client else dst
    )
    connection["dst_high"], connection["dst_low"], connection["dst_port"] = (
        dst if is_client else src
    )
    connection["count"] = connection["reported_count"] = 0
    connection["first"] = connection["last"] = connection["last_segment"] = packet["time"]


@inlined
def _add_segment(connection: np.void, packet: np.void) -> None:
    time, count = packet["time"], int64(connection["count"])
    next_seq = int64(packet["seq"]) + packet["payload_length"]
    if count and not 0 < (next_seq - connection["next_seq"]) & 0xFFFFFFFF < 1 << 31:
        return
    if not count:
        connection["first"], connection["last"], connection["count"] = time, time, 1
    elif time - connection["last_segment"] > BURST_GAP_NS:
        # Reservoir sampling, with a hash as the random number so that results are reproducible.
        index = count - 1 if count <= _SAMPLE_SIZE else mix_hash(count, time) % count
        if index < _SAMPLE_SIZE:
            connection["gaps"][index] = (time - connection["last"]) / SECOND
        connection["last"], connection["count"] = time, count + 1
    connection["next_seq"] = next_seq
    connection["last_segment"] = max(time, connection["last_segment"])


def _build_events(connections: Rows) -> pl.DataFrame:
    gap_counts = np.minimum(connections["count"] - 1, _SAMPLE_SIZE)
    is_gap = np.arange(_SAMPLE_SIZE) < gap_counts[:, None]
    gaps = np.sort(np.where(is_gap, connections["gaps"], np.inf).astype(np.float64))
    rows = np.arange(len(gaps))
    medians = (gaps[rows, (gap_counts - 1) // 2] + gaps[rows, gap_counts // 2]) / 2
    is_regular = abs(gaps - medians[:, None]) <= _GAP_TOLERANCE * medians[:, None]
    columns = {
        "time": connections["last"] / SECOND,
        "client": format_addresses(connections, "src"),
        "client_port": connections["src_port"].copy(),
        "server": format_addresses(connections, "dst"),
        "server_port": connections["dst_port"].copy(),
        "message_count": connections["count"].copy(),
        "message_gap": medians.round(3),
        "message_regularity": (is_regular.sum(axis=1) / gap_counts).round(3),
    }
    return normalize_events(
        pl.DataFrame(columns).with_columns(
            kind=pl.lit("messages"), proto=pl.lit("tcp"), name=pl.lit(None, pl.String)
        )
    )
