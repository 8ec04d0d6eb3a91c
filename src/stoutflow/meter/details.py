"""Extraction of protocol evidence from TCP segments: HTTP, TLS and SSH, on any port.

Each message gives a row of tagged fields, which `detail_events` joins to its request's event.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from stoutflow.flows.events import EVENT_KINDS
from stoutflow.meter import detail_parsers as parsers
from stoutflow.meter import name_events
from stoutflow.meter.directions import (
    ClientTable,
    allocate_client_table,
    hash_direction,
    is_from_client,
    record_client,
)
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel
from stoutflow.meter.layout import DECODED, TCP, Bytes, PacketBlock, Rows
from stoutflow.meter.links import read_be32
from stoutflow.meter.name_events import HTTP, QUIC, TEXT_SIZE, TLS, EventBuffer
from stoutflow.meter.name_parsers import (
    ABSENT,
    INCOMPLETE,
    is_bodiless,
    starts_hello,
    starts_request,
)

_SSH = EVENT_KINDS.index("ssh")
_BATCH_ROWS, _ROW_TEXT_BYTES = 1 << 16, 256
# Messages that await their next segment. A newer one overwrites the slot.
_PENDING = np.dtype([(name, "i8") for name in ("direction", "seq", "size", "message")])
_NO_MESSAGE, _BANNER, _HELLO, _REQUEST, _CERTIFICATE, _RESPONSE, _BODY = range(7)
_SLOT_COUNT = 1 << 10
_MAX_MESSAGE_BYTES = 1 << 13
_HTTP_PREFIX, _SSH_PREFIX, _CONTINUE_STATUS = map(int.from_bytes, (b"HTTP", b"SSH-", b" 100"))
_SLASH = ord("/")


class _State(NamedTuple):
    buffer: EventBuffer
    pending: Rows
    messages: Bytes  # the bytes of `pending`
    clients: ClientTable


class DetailExtractor:
    """Takes blocks of packets, and appends the rows of `drain_rows` to `batches`."""

    def __init__(self) -> None:
        self.batches: list[pl.DataFrame] = []
        self._buffer = name_events.allocate_buffer(_BATCH_ROWS, _ROW_TEXT_BYTES)
        messages = np.zeros(_SLOT_COUNT * _MAX_MESSAGE_BYTES, np.uint8)
        self._arrays = np.zeros(_SLOT_COUNT, _PENDING), messages, allocate_client_table()

    def add(self, block: PacketBlock) -> None:
        arguments, start = (block.data, block.packets, self._buffer, *self._arrays), 0
        while (start := _extract_details(start, *arguments)) < len(block.packets):
            self.flush()

    def add_quic_hello(self, hello: Bytes, packets: Rows, index: int) -> None:
        while not _add_quic_details(hello, packets, index, self._buffer):
            self.flush()

    def flush(self) -> None:
        if self._buffer.used[name_events.EVENT_COUNT]:
            self.batches.append(name_events.drain_rows(self._buffer))


@kernel
def _extract_details(
    start: int, data: Bytes, packets: Rows, buffer: EventBuffer,
    pending: Rows, messages: Bytes, clients: ClientTable,
) -> int:  # fmt: skip
    """Process `packets[start:]` until `buffer` is full. Return the next packet's index."""
    data, buffer = borrow_array(data), name_events.borrow_buffer(buffer)
    state = _State(buffer, borrow_array(pending), borrow_array(messages), borrow_array(clients))
    for index in range(start, len(packets)):
        packet = packets[index]
        if packet["status"] != DECODED or packet["proto"] != TCP:
            continue
        record_client(packet, state.clients)
        offset = int64(packet["payload"])
        end = offset + packet["payload_captured"]
        if 0 <= offset < end:
            if not name_events.has_capacity(buffer):
                return index
            _parse_segment(data, offset, end, packet, state)
    return len(packets)


@kernel
def _add_quic_details(hello: Bytes, packets: Rows, index: int, buffer: EventBuffer) -> bool:
    """Return False if `buffer` is full."""
    if not name_events.has_capacity(buffer):
        return False
    text_end = parsers.write_ja3(hello, int64(0), len(hello), buffer.text, buffer.used[TEXT_SIZE])
    if text_end >= 0:
        name_events.add_event(packets[index], int64(QUIC), text_end, buffer)
    return True


@inlined
def _identify_message(data: Bytes, offset: int, end: int, packet: np.void, state: _State) -> int:
    if starts_hello(data, offset, end):
        return _HELLO
    if parsers.starts_server_hello(data, offset, end):
        return _CERTIFICATE
    prefix = read_be32(data, offset) if offset + 5 <= end else 0
    if prefix == _HTTP_PREFIX and data[offset + 4] == _SLASH:
        return _RESPONSE
    if prefix == _SSH_PREFIX:
        return _BANNER if is_from_client(packet, state.clients) else _NO_MESSAGE
    return _REQUEST if starts_request(data, offset, end) else _NO_MESSAGE


@inlined
def _parse_segment(data: Bytes, offset: int, end: int, packet: np.void, state: _State) -> None:
    """Append the segment to its direction's pending message, or start one, and parse that."""
    direction, size = hash_direction(packet, False), 0
    slot = state.pending[direction % _SLOT_COUNT]
    message = _identify_message(data, offset, end, packet, state)
    is_expected = slot["direction"] == direction and slot["seq"] == packet["seq"]
    # A response without a body is followed by the next response.
    if is_expected and not (slot["message"] == _BODY and message == _RESPONSE):
        message, size = slot["message"], slot["size"]
    if message == _NO_MESSAGE:
        return
    slot["direction"], base = -1, direction % _SLOT_COUNT * _MAX_MESSAGE_BYTES
    copied = min(end - offset, _MAX_MESSAGE_BYTES - size)
    for index in range(copied):
        state.messages[base + size + index] = data[offset + index]
    can_continue = copied == packet["payload_length"] and size + copied < _MAX_MESSAGE_BYTES
    span = base, base + size, base + size + copied
    message = _parse_message(state.messages, span, message, can_continue, packet, state.buffer)
    if message != _NO_MESSAGE and can_continue:
        slot["direction"], slot["seq"] = direction, int64(packet["seq"]) + copied & 0xFFFFFFFF
        slot["size"], slot["message"] = size + copied, message


@inlined
def _parse_message(
    data: Bytes, span: tuple[int, int, int], message: int, can_continue: bool,
    packet: np.void, buffer: EventBuffer,
) -> int:  # fmt: skip
    """Add the rows of a message. Return the type of message that the next segment continues.

    `span` has the offsets of the message, of `packet`'s part of it, and of its end.
    """
    (offset, segment, end), text = span, buffer.text
    for _ in range(name_events.MAX_PACKET_EVENTS):  # pipelined requests and interim responses
        size, kind, body, following = buffer.used[TEXT_SIZE], HTTP, ABSENT, _NO_MESSAGE
        if message == _BANNER:
            stop = parsers.find_line_end(data, offset, end)
            size, kind = parsers.write_field(data, offset, stop, parsers.AGENT, text, size), _SSH
        elif message == _HELLO:
            size, kind = parsers.write_ja3(data, offset + 5, end, text, size), TLS
        elif message == _CERTIFICATE:
            size, kind = parsers.write_certificate(data, offset, end, text, size), TLS
        else:
            size, body = parsers.write_headers(data, offset, end, text, size)
            if (
                message != _REQUEST
                and body >= offset + 12
                and read_be32(data, offset + 8) == _CONTINUE_STATUS
            ):
                offset = body  # an interim response precedes the final one
                continue
            if body == INCOMPLETE and can_continue:
                size = INCOMPLETE
            elif body >= 0 and message != _REQUEST:
                stop = min(end, body + parsers.MAX_BODY_BYTES)
                size = parsers.write_hex_field(data, body, stop, parsers.BODY, text, size)
                following = _BODY if stop - body < parsers.MAX_BODY_BYTES else _NO_MESSAGE
        if size < 0:
            return message if size == INCOMPLETE else _NO_MESSAGE
        event = name_events.add_event(packet, kind, size, buffer)
        if message >= _CERTIFICATE:
            name_events.swap_endpoints(event)
            event["from_server"] = True
            event["reply_seq"] = int64(packet["seq"]) - (segment - span[0]) & 0xFFFFFFFF
        is_pipelined = message == _REQUEST and body >= offset + 4 and is_bodiless(data, offset)
        if not (is_pipelined and starts_request(data, body, end)):
            return following
        offset, can_continue = body, False
    return _NO_MESSAGE
