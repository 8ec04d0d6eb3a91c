"""Parsers for the names in DNS messages, TLS handshakes and HTTP requests.

Each reads `data[offset:end]` and validates every length in it. A name is returned as a span
(start, stop), where `start` is ABSENT for an invalid message and INCOMPLETE for a partial one.
"""

import numpy as np

from stoutflow.meter import name_events
from stoutflow.meter.jit import inlined, int64
from stoutflow.meter.layout import MAPPED_IPV4, TCP, Bytes
from stoutflow.meter.links import read_be16, read_be32, read_be64
from stoutflow.meter.name_events import ADDRESS_COUNT, DNS, EVENT_COUNT, TEXT_SIZE, EventBuffer

ABSENT, INCOMPLETE = -1, -2

_DNS_HEADER_BYTES, _MAX_LABEL_BYTES, _POINTER = 12, 63, 0xC0
_MAX_POINTER_COUNT = 16  # compression pointers can form a loop
_A, _AAAA, _RRSIG = 1, 28, 46
_CLASSES = (1, 3, 4, 255)  # Internet, Chaos, Hesiod, any
_RESPONSE, _OPCODE, _RCODE = 0x8000, 0x7800, 0x000F
_HANDSHAKE = 0x1603  # a record's type, and the first byte of its version
_ALT_NAMES, _DNS_NAME = 0x03551D11, 0x82  # in DER: the extension's OID after its tag; a name's tag
_MAX_METHOD_BYTES = 24
_GET, _HEAD, _CONN, _ECT, _HTTP, _SCHEME, _HOST = map(
    int.from_bytes, (b"GET ", b"HEAD", b"CONN", b"ECT ", b"HTTP", b"http", b"host")
)
_SPACE, _SLASH, _AT, _QUERY, _HYPHEN, _UNDERSCORE, _DOT, _COLON, _NEWLINE, _RETURN = b" /@?-_.:\n\r"
_LOWER_CASE = 0x20202020


@inlined
def parse_dns(data: Bytes, start: int, end: int, packet: np.void, buffer: EventBuffer) -> bool:
    """Add events for the messages that start in a payload. Return whether there were any."""
    offset, limit = start, buffer.used[EVENT_COUNT] + name_events.MAX_PACKET_EVENTS
    while packet["proto"] == TCP and offset + 2 < end:  # each message has a length prefix
        stop = offset + 2 + read_be16(data, offset)
        if not _parse_message(data, offset + 2, min(stop, end), packet, buffer, limit):
            break
        offset = stop
    # UDP has no length prefix, and some TCP senders put it in a separate segment.
    return offset > start or _parse_message(data, start, end, packet, buffer, limit)


@inlined
def _parse_message(
    data: Bytes, start: int, end: int, packet: np.void, buffer: EventBuffer, limit: int
) -> bool:
    """Add an event per question until `buffer` has `limit`. Return whether any was added."""
    offset, used = start + _DNS_HEADER_BYTES, buffer.used
    if offset > end or read_be16(data, start + 2) & _OPCODE:
        return False
    flags, first_index = read_be16(data, start + 2), used[EVENT_COUNT]
    for _ in range(read_be16(data, start + 4)):
        name, offset = offset, _skip_name(data, offset, end) + 4
        if (
            offset > end
            or read_be16(data, offset - 2) not in _CLASSES
            or used[EVENT_COUNT] >= limit
        ):
            return bool(used[EVENT_COUNT] > first_index)
        text_end = _decode_name(data, start, name, end, buffer.text, used[TEXT_SIZE])
        if text_end >= 0:
            event = name_events.add_event(packet, int64(DNS), text_end, buffer)
            event["type"] = read_be16(data, offset - 4)
            if flags & _RESPONSE:
                event["rcode"] = flags & _RCODE
                name_events.swap_endpoints(event)
    if flags & _RESPONSE and used[EVENT_COUNT] > first_index:
        _parse_answers(
            data, offset, end, read_be16(data, start + 6), buffer.events[first_index], buffer
        )
    return bool(used[EVENT_COUNT] > first_index)


@inlined
def _parse_answers(
    data: Bytes, offset: int, end: int, record_count: int, event: np.void, buffer: EventBuffer
) -> None:
    """Attribute every address to the queried name, regardless of aliases."""
    for _ in range(record_count):
        value = _skip_name(data, offset, end) + 10
        if value > end:
            return
        kind, size = read_be16(data, value - 10), read_be16(data, value - 2)
        offset = value + size
        if not (kind == _A and size == 4) and not (kind == _AAAA and size == 16):
            event["answer_bytes"] += size if kind != _RRSIG else 0  # long, and not what was queried
        elif offset <= end and buffer.used[ADDRESS_COUNT] < len(buffer.addresses):
            row = buffer.addresses[buffer.used[ADDRESS_COUNT]]
            buffer.used[ADDRESS_COUNT] += 1
            event["address_count"] += 1
            if kind == _A:
                row["src_high"], row["src_low"] = 0, MAPPED_IPV4 | read_be32(data, value)
            else:
                row["src_high"], row["src_low"] = read_be64(data, value), read_be64(data, value + 8)


@inlined
def _decode_name(data: Bytes, message: int, offset: int, end: int, text: Bytes, size: int) -> int:
    """Write the escaped name at `offset` to `text[size:]`. Return its end in `text`, or ABSENT."""
    name_length = pointer_count = 0
    while offset < end and pointer_count <= _MAX_POINTER_COUNT:
        length = int64(data[offset])
        if length == 0:
            return size - 1 if name_length else ABSENT
        if length >= _POINTER and offset + 2 <= end:
            offset, pointer_count = message + (read_be16(data, offset) & 0x3FFF), pointer_count + 1
            continue
        name_length, stop = name_length + length + 1, offset + length + 1
        if length > _MAX_LABEL_BYTES or name_length > name_events.MAX_NAME_BYTES or stop > end:
            break
        size = name_events.escape_bytes(data, offset + 1, stop, text, size, True)
        text[size], size, offset = _DOT, size + 1, stop
    return ABSENT


@inlined
def _skip_name(data: Bytes, offset: int, end: int) -> int:
    """Return the end of the DNS name at `offset`, or `end + 1` if it is truncated."""
    while offset < end:
        size = int64(data[offset])
        if size == 0 or size >= _POINTER:
            return offset + (2 if size else 1)
        offset += size + 1
    return end + 1


@inlined
def starts_hello(data: Bytes, offset: int, end: int) -> bool:
    """Return whether this is a TLS handshake record whose first message may be a ClientHello."""
    return (
        offset + 2 <= end
        and read_be16(data, offset) == _HANDSHAKE
        and (offset + 6 > end or data[offset + 5] == 1)
    )


@inlined
def is_ssl2_hello(data: Bytes, offset: int, end: int) -> bool:
    """Return whether this is a complete TLS ClientHello in SSL 2 format, which has no name."""
    return (
        offset + 11 <= end
        and read_be16(data, offset) == 0x8000 + end - offset - 2
        and read_be16(data, offset + 2) == 0x0103
    )


@inlined
def find_record_name(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Like `find_server_name`, for a ClientHello inside a TLS record."""
    if offset + 5 > end:
        return INCOMPLETE, 0
    record_end = offset + 5 + read_be16(data, offset + 3)
    start, stop = find_server_name(data, offset + 5, min(end, record_end))
    return (ABSENT, 0) if start == INCOMPLETE and end >= record_end else (start, stop)


@inlined
def find_server_name(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the span of a ClientHello's server name, which is empty if it has none."""
    if offset + 6 > end:
        return INCOMPLETE, 0
    if data[offset + 4] != 3:  # the first byte of the version
        return ABSENT, 0
    hello_end = offset + 4 + (read_be32(data, offset) & 0xFFFFFF)
    failure = INCOMPLETE if end < hello_end else ABSENT
    end = min(end, hello_end)
    offset += 38  # the message's header, the version and the random bytes
    for width in (1, 2, 1):  # of the lengths of the session id, the ciphers and the compressions
        if offset + width > end:
            return failure, 0
        offset += width + (read_be16(data, offset) if width == 2 else int64(data[offset]))
    offset += 2 if offset < hello_end else 0  # the length of the extensions, if there are any
    while offset + 4 <= end:
        if read_be16(data, offset) == 0 and read_be16(data, offset + 2):
            stop = offset + 9 + read_be16(data, offset + 7) if offset + 9 <= end else end + 1
            return (offset + 9, stop) if stop <= end else (failure, 0)
        offset += 4 + read_be16(data, offset + 2)
    return (offset, offset) if offset == hello_end else (failure, 0)


@inlined
def is_address(data: Bytes, offset: int, end: int) -> bool:
    """Return whether a server name is empty, only digits and dots, or has the colons of IPv6."""
    colon_count = other_count = 0
    for index in range(offset, end):
        colon_count += data[index] == _COLON
        other_count += not (0x30 <= data[index] <= 0x39 or data[index] == _DOT)
    return colon_count > 1 or other_count == 0


@inlined
def find_certificate_name(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the span of the first subject alternative name in a server's handshake.

    From TLS 1.3 on, the certificate is encrypted, in records of another type.
    """
    while offset + 5 <= end:
        if read_be16(data, offset) != _HANDSHAKE:
            return ABSENT, 0
        record, offset = offset + 5, offset + 5 + read_be16(data, offset + 3)
        for index in range(record, min(offset, end) - 4):
            if data[index] == 6 and read_be32(data, index + 1) == _ALT_NAMES:
                return _find_dns_name(data, index + 5, end)
    return INCOMPLETE, 0


@inlined
def _find_dns_name(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    while offset + 4 <= end:
        tag, size = int64(data[offset]), int64(data[offset + 1])
        if size > 0x82:  # long form: no length here needs more than two bytes
            break
        offset += 2
        if size > 0x80:
            offset, size = (
                offset + size - 0x80,
                read_be16(data, offset) if size == 0x82 else int64(data[offset]),
            )
        if tag == _DNS_NAME:
            if offset + size > end:
                break
            is_wildcard = size > 2 and read_be16(data, offset) == 0x2A2E
            return offset + 2 * is_wildcard, offset + size
        if tag != 0x04 and tag != 0x30:  # the string and the sequence that hold the names
            offset += size
    return INCOMPLETE, 0


@inlined
def starts_request(data: Bytes, offset: int, end: int) -> bool:
    """Return whether the data starts like an HTTP method: an uppercase word and a space."""
    for index in range(offset, min(end, offset + _MAX_METHOD_BYTES)):
        byte = data[index]
        if not (0x41 <= byte <= 0x5A or byte in (_HYPHEN, _UNDERSCORE)):
            return bool(byte == _SPACE and index >= offset + 3)
    return False


@inlined
def is_connect(data: Bytes, request: int) -> bool:
    return read_be32(data, request) == _CONN and read_be32(data, request + 4) == _ECT


@inlined
def is_bodiless(data: Bytes, request: int) -> bool:
    return read_be32(data, request) in (_GET, _HEAD)


@inlined
def find_http_host(data: Bytes, offset: int, end: int) -> tuple[int, int, int]:
    """Return the span of a request's host, and the end of its headers, or 0 if they continue.

    A CONNECT's target overrides its Host header, because the proxy connects to the target.
    """
    line, start, stop, has_host = offset, 0, 0, False
    for index in range(offset, end):
        if data[index] != _NEWLINE:
            continue
        line_end = index - 1 if data[index - 1] == _RETURN else index
        if line == offset:
            version = line_end - 8  # as in "HTTP/1.1"
            if (
                version < offset + 5
                or read_be32(data, version) != _HTTP
                or data[version - 1] != _SPACE
            ):
                return ABSENT, 0, 0
            has_host = is_connect(data, offset)
            start, stop = (
                (offset + 8, version - 1)
                if has_host
                else _find_authority(data, offset, version - 1)
            )
        elif line_end <= line:  # the body follows
            return start, stop, index + 1
        elif not has_host and line_end > line + 5 and _is_host_header(data, line):
            start, stop, has_host = line + 5, line_end, True
            while start < stop and data[start] <= _SPACE:
                start += 1
            while start < stop and data[stop - 1] <= _SPACE:
                stop -= 1
        line = index + 1
    return (start, stop, 0) if has_host else (INCOMPLETE, 0, 0)


@inlined
def _is_host_header(data: Bytes, header: int) -> bool:
    return bool(read_be32(data, header) | _LOWER_CASE == _HOST and data[header + 4] == _COLON)


@inlined
def _find_authority(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the span of the host in a request line's absolute URI; empty for a path."""
    while offset < end and data[offset] != _SPACE:
        offset += 1
    if offset + 9 > end or read_be32(data, offset + 1) | _LOWER_CASE != _SCHEME:
        return end, end
    start = stop = offset + (8 if data[offset + 5] == _COLON else 9)
    while stop < end and data[stop] != _SLASH and data[stop] != _QUERY:
        start = stop + 1 if data[stop] == _AT else start
        stop += 1
    return start, stop
