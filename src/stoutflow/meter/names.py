"""Extraction of name events from packets: DNS on port 53, and TLS, QUIC and HTTP on any port."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.meter import name_events
from stoutflow.meter import name_parsers as parsers
from stoutflow.meter.detail_events import convert_names, join_details
from stoutflow.meter.details import DetailExtractor
from stoutflow.meter.directions import hash_direction
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel
from stoutflow.meter.layout import DECODED, TCP, UDP, Bytes, PacketBlock, Rows
from stoutflow.meter.name_events import CONNECT, HTTP, QUIC, TLS, EventBuffer, add_name
from stoutflow.meter.quic import HelloReassembler, is_initial

_BATCH_ROWS = 1 << 17
_DNS_PORT = 53
# Messages that await their next segment, usually the next packet. A newer one overwrites the slot.
_PENDING = np.dtype([("direction", "i8"), ("seq", "i8"), ("size", "i8"), ("message", "i8")])
_NO_MESSAGE, _HELLO, _CERTIFICATE, _REQUEST = range(4)
_SLOT_COUNT = 1 << 10
_MAX_MESSAGE_BYTES = 1 << 13  # a hello with post-quantum keys, or a certificate, has about 2 KB


class _State(NamedTuple):
    """Each array but `buffer` has a slot for each value of a direction's hash."""

    buffer: EventBuffer
    pending: Rows
    messages: Bytes  # the bytes of `pending`
    quic_senders: NDArray[np.int64]  # directions that have sent a QUIC Initial


class NameExtractor:
    """Takes blocks of packets, and calls `on_events` with batches in EVENT_SCHEMA."""

    def __init__(self, on_events: Callable[[pl.DataFrame], None]) -> None:
        self._on_events, self._quic = on_events, HelloReassembler()
        self._buffer = name_events.allocate_buffer(_BATCH_ROWS)
        self._details = DetailExtractor()
        self._batches: list[pl.DataFrame] = []
        messages = np.zeros(_SLOT_COUNT * _MAX_MESSAGE_BYTES, np.uint8)
        self._arrays = np.zeros(_SLOT_COUNT, _PENDING), messages, np.full(_SLOT_COUNT, -1)

    def add(self, block: PacketBlock) -> None:
        packets, initials, start = block.packets, np.zeros(len(block.packets), np.bool_), 0
        arguments = block.data, packets, initials, self._buffer, *self._arrays
        while (start := _extract_names(start, *arguments)) < len(packets):
            self._drain_buffer()
        self._details.add(block)
        indices = np.flatnonzero(initials).tolist()
        fields = ["src_high", "src_low", "src_port", "dst_high", "dst_low", "dst_port"]
        for index, connection in zip(indices, packets[indices][fields].tolist(), strict=True):
            if hello := self._quic.add(connection, block.payload(index)):
                data = np.frombuffer(hello, np.uint8)
                while not _add_quic_name(data, packets, index, self._buffer):
                    self._drain_buffer()
                self._details.add_quic_hello(data, packets, index)
        # Only between blocks do the names and the details cover the same packets.
        if self._batches or self._details.batches:
            self.flush()

    def flush(self) -> None:
        self._details.flush()
        details = self._details.batches
        if self._batches or details or self._buffer.used[name_events.EVENT_COUNT]:
            self._drain_buffer()
            names = pl.concat(self._batches)
            self._on_events(
                join_details(names, pl.concat(details)) if details else convert_names(names)
            )
            self._batches.clear()
            details.clear()

    def _drain_buffer(self) -> None:
        self._batches.append(name_events.drain_rows(self._buffer))


@kernel
def _extract_names(
    start: int, data: Bytes, packets: Rows, initials: NDArray[np.bool_], buffer: EventBuffer,
    pending: Rows, messages: Bytes, quic_senders: NDArray[np.int64],
) -> int:  # fmt: skip
    """Process `packets[start:]` until `buffer` is full. Return the next packet's index.

    QUIC Initial packets need decryption, so they are only marked in `initials`.
    """
    data, buffer = borrow_array(data), name_events.borrow_buffer(buffer)
    state = _State(
        buffer, borrow_array(pending), borrow_array(messages), borrow_array(quic_senders)
    )
    for index in range(start, len(packets)):
        packet = packets[index]
        offset, proto = int64(packet["payload"]), packet["proto"]
        end = offset + packet["payload_captured"]
        if packet["status"] != DECODED or proto not in (TCP, UDP) or not 0 <= offset < end:
            continue
        if not name_events.has_capacity(buffer):
            return index
        is_dns_port = packet["src_port"] == _DNS_PORT or packet["dst_port"] == _DNS_PORT
        if is_dns_port and parsers.parse_dns(data, offset, end, packet, buffer):
            continue
        if proto == UDP:
            initials[index] = is_initial(data, offset, end) and _track_quic_client(packet, state)
        else:
            _parse_segment(data, offset, end, packet, state)
    return len(packets)


@kernel
def _add_quic_name(hello: Bytes, packets: Rows, index: int, buffer: EventBuffer) -> bool:
    """Return False if `buffer` is full."""
    if not name_events.has_capacity(buffer):
        return False
    start, stop = parsers.find_server_name(hello, 0, len(hello))
    if start >= 0:
        add_name(hello, start, stop, packets[index], int64(QUIC), buffer)
    return True


@inlined
def _track_quic_client(packet: np.void, state: _State) -> bool:
    """Return False for an Initial from the lower port that answers one from the higher port."""
    forward, reverse = hash_direction(packet, False), hash_direction(packet, True)
    senders = state.quic_senders
    if packet["src_port"] < packet["dst_port"] and senders[reverse % _SLOT_COUNT] == reverse:
        return False
    senders[forward % _SLOT_COUNT] = forward
    return True


@inlined
def _parse_segment(data: Bytes, offset: int, end: int, packet: np.void, state: _State) -> None:
    direction = hash_direction(packet, False)
    slot, message, size = state.pending[direction % _SLOT_COUNT], _NO_MESSAGE, 0
    if slot["direction"] == direction and slot["seq"] == packet["seq"]:
        message, size = slot["message"], slot["size"]
    elif parsers.starts_hello(data, offset, end):
        message = _HELLO
    elif parsers.is_ssl2_hello(data, offset, end):
        add_name(data, offset, offset, packet, int64(TLS), state.buffer)
    elif parsers.starts_request(data, offset, end):
        offset = _parse_requests(data, offset, end, packet, state.buffer)
        message = _REQUEST if offset < end else _NO_MESSAGE
    if message != _NO_MESSAGE:
        _reassemble_message(data[offset:end], packet, offset, message, size, state)


@inlined
def _parse_requests(
    data: Bytes, offset: int, end: int, packet: np.void, buffer: EventBuffer
) -> int:
    """Parse a segment's pipelined requests. Return the offset of an incomplete one, or `end`."""
    for _ in range(name_events.MAX_PACKET_EVENTS):
        limit = min(end, offset + _MAX_MESSAGE_BYTES)
        start, stop, body = parsers.find_http_host(data, offset, limit)
        if start < 0:
            return offset if start == parsers.INCOMPLETE else end
        kind = CONNECT if parsers.is_connect(data, offset) else HTTP
        add_name(data, start, stop, packet, kind, buffer)
        if not (
            body and parsers.is_bodiless(data, offset) and parsers.starts_request(data, body, end)
        ):
            break
        offset = body
    return end


@inlined
def _reassemble_message(
    segment: Bytes, packet: np.void, offset: int, message: int, size: int, state: _State
) -> None:
    """Append `segment`, from `offset` in the block, to a message of `size` bytes, and parse it.

    If a TLS client sends no name, the one in the server's certificate is used.
    """
    direction, data = hash_direction(packet, False), state.messages
    state.pending[direction % _SLOT_COUNT]["direction"] = -1
    base = direction % _SLOT_COUNT * _MAX_MESSAGE_BYTES
    copied = min(len(segment), _MAX_MESSAGE_BYTES - size)
    for index in range(copied):
        data[base + size + index] = segment[index]
    start, stop, kind, end = parsers.ABSENT, 0, TLS, base + size + copied
    if message == _CERTIFICATE:
        start, stop = parsers.find_certificate_name(data, base, end)
    elif message == _REQUEST:
        start, stop, _ = parsers.find_http_host(data, base, end)
        kind = CONNECT if parsers.is_connect(data, base) else HTTP
    elif parsers.starts_hello(data, base, end):
        start, stop = parsers.find_record_name(data, base, end)
    length = packet["payload_length"]
    if start == parsers.INCOMPLETE and offset + copied == packet["payload"] + length:
        _expect_segment(direction, int64(packet["seq"]) + length, end - base, message, state)
    elif start >= 0:
        event = add_name(data, start, stop, packet, kind, state.buffer)
        if message == _CERTIFICATE:
            event["from_server"] = True
            name_events.swap_endpoints(event)
        elif message == _HELLO and parsers.is_address(data, start, stop):
            reverse = hash_direction(packet, True)
            _expect_segment(reverse, int64(packet["ack"]), int64(0), int64(_CERTIFICATE), state)


@inlined
def _expect_segment(direction: int, seq: int, size: int, message: int, state: _State) -> None:
    slot = state.pending[direction % _SLOT_COUNT]
    slot["direction"], slot["seq"] = direction, seq & 0xFFFFFFFF
    slot["size"], slot["message"] = size, message
