"""The buffer to which kernels append name events, and its conversion to a frame."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.flows.events import EVENT_KINDS, NAME_KINDS
from stoutflow.meter.jit import borrow_array, inlined, int64
from stoutflow.meter.layout import SECOND, TCP, Bytes, Rows, format_addresses

DNS, TLS, QUIC, HTTP, CONNECT = map(NAME_KINDS.index, ("dns", "tls", "quic", "http", "connect"))
EVENT_COUNT, ADDRESS_COUNT, TEXT_SIZE = range(3)  # indices into `EventBuffer.used`
MAX_NAME_BYTES = 255  # the limit of DNS
MAX_PACKET_EVENTS = 256
_MAX_PACKET_ADDRESSES = 1 << 12  # 64 KB of the shortest records
_MAX_PACKET_TEXT_BYTES = MAX_PACKET_EVENTS * (4 * MAX_NAME_BYTES + 1)
_DOT, _BACKSLASH, _NEWLINE, _LETTER_X = b".\\\nx"
HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
# `src` is the client and `dst` the server.
_EVENT = np.dtype(
    [(name, "i8") for name in ("time", "src_high", "src_low", "dst_high", "dst_low")]
    + [(name, "i4") for name in ("src_port", "dst_port", "address_count", "answer_bytes", "type")]
    + [("reply_seq", "u4")]  # the TCP sequence number at which the server's reply starts
    + [("rcode", "i1"), ("proto", "u1"), ("kind", "u1"), ("from_server", "?")]
)
_ADDRESS = np.dtype([("src_high", "i8"), ("src_low", "i8")])


class EventBuffer(NamedTuple):
    events: Rows
    addresses: Rows  # of the events' DNS answers
    text: Bytes  # the events' escaped names or fields, one per line
    used: NDArray[np.int64]


def allocate_buffer(capacity: int, row_text_bytes: int = 32) -> EventBuffer:
    text = np.zeros(row_text_bytes * capacity + _MAX_PACKET_TEXT_BYTES, np.uint8)
    addresses = np.zeros(capacity + _MAX_PACKET_ADDRESSES, _ADDRESS)
    return EventBuffer(np.zeros(capacity, _EVENT), addresses, text, np.zeros(3, np.int64))


@inlined
def borrow_buffer(buffer: EventBuffer) -> EventBuffer:
    events, addresses, text, used = buffer
    return EventBuffer(
        borrow_array(events), borrow_array(addresses), borrow_array(text), borrow_array(used)
    )


@inlined
def has_capacity(buffer: EventBuffer) -> bool:
    """Return whether `buffer` can hold the largest output of one more packet."""
    return bool(
        buffer.used[EVENT_COUNT] + MAX_PACKET_EVENTS <= len(buffer.events)
        and buffer.used[ADDRESS_COUNT] + _MAX_PACKET_ADDRESSES <= len(buffer.addresses)
        and buffer.used[TEXT_SIZE] + _MAX_PACKET_TEXT_BYTES <= len(buffer.text)
    )


@inlined
def escape_bytes(data: Bytes, start: int, end: int, text: Bytes, size: int, is_label: bool) -> int:
    r"""Write `data[start:end]` at `text[size:]`, unprintable bytes as \xNN. Return the new size.

    A dot within a DNS label is escaped too, because it would fake a subdomain.
    """
    for offset in range(start, end):
        byte = int64(data[offset])
        if 0x20 <= byte < 0x7F and not (is_label and byte == _DOT):
            text[size], size = byte, size + 1
        else:
            text[size], text[size + 1] = _BACKSLASH, _LETTER_X
            text[size + 2], text[size + 3] = HEX_DIGITS[byte >> 4], HEX_DIGITS[byte & 15]
            size += 4
    return size


@inlined
def add_event(packet: np.void, kind: int, text_end: int, buffer: EventBuffer) -> np.void:
    """Append an event with the sender as client. Its name is already written, up to `text_end`."""
    event: np.void = buffer.events[buffer.used[EVENT_COUNT]]
    buffer.used[EVENT_COUNT] += 1
    buffer.text[text_end], buffer.used[TEXT_SIZE] = _NEWLINE, text_end + 1
    event["time"], event["proto"], event["kind"] = packet["time"], packet["proto"], kind
    event["address_count"], event["answer_bytes"], event["from_server"] = 0, 0, False
    event["type"] = event["rcode"] = -1
    event["reply_seq"] = packet["ack"] if packet["proto"] == TCP else 0
    event["src_high"], event["dst_high"] = packet["src_high"], packet["dst_high"]
    event["src_low"], event["dst_low"] = packet["src_low"], packet["dst_low"]
    event["src_port"], event["dst_port"] = packet["src_port"], packet["dst_port"]
    return event


@inlined
def add_name(
    data: Bytes, start: int, end: int, packet: np.void, kind: int, buffer: EventBuffer
) -> np.void:
    """Append an event for `data[start:end]`. An overlong name keeps its suffix, with the site."""
    start = max(start, end - MAX_NAME_BYTES)
    text_end = escape_bytes(data, start, end, buffer.text, buffer.used[TEXT_SIZE], False)
    return add_event(packet, kind, text_end, buffer)


@inlined
def swap_endpoints(event: np.void) -> None:
    event["src_high"], event["dst_high"] = event["dst_high"], event["src_high"]
    event["src_low"], event["dst_low"] = event["dst_low"], event["src_low"]
    event["src_port"], event["dst_port"] = event["dst_port"], event["src_port"]


def drain_rows(buffer: EventBuffer) -> pl.DataFrame:
    """Return the buffered events for `normalize_events`, with their `text`, and empty `buffer`."""
    event_count, address_count, text_size = buffer.used.tolist()
    events, addresses = buffer.events[:event_count], buffer.addresses[:address_count]
    buffer.used[:] = 0
    names = pl.Series([buffer.text[:text_size].tobytes().decode("ascii")]).str.split("\n")[0][:-1]
    event_indices = np.repeat(np.arange(len(events), dtype=np.uint32), events["address_count"])
    answers = pl.DataFrame({"event": event_indices, "answers": format_addresses(addresses, "src")})
    fields = ("src_port", "dst_port", "answer_bytes", "type", "rcode", "proto", "from_server")
    rows = pl.DataFrame({name: events[name].copy() for name in fields}).with_columns(text=names)
    rows = rows.with_row_index("event").join(
        answers.group_by("event").agg("answers"), on="event", how="left", maintain_order="left"
    )
    return rows.select(
        "text",
        "from_server",
        "answers",
        "answer_bytes",
        time=events["time"] / SECOND,
        kind=pl.Series(EVENT_KINDS).gather(events["kind"]),
        proto=pl.when(pl.col("proto") == TCP).then(pl.lit("tcp")).otherwise(pl.lit("udp")),
        client=format_addresses(events, "src"),
        client_port="src_port",
        server=format_addresses(events, "dst"),
        server_port="dst_port",
        reply_seq=events["reply_seq"].copy(),
        query_type=pl.when(pl.col("type") >= 0).then("type"),
        rcode=pl.when(pl.col("rcode") >= 0).then("rcode"),
    )
