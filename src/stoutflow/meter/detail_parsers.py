"""Parsers for the protocol evidence in HTTP headers, TLS handshakes and SSH banners.

Each reads `data[offset:end]` and validates every length in it. It writes fields at `text[size:]`,
each as a tab, a one-letter tag and an escaped value, and returns the new `size`.
"""

from stoutflow.meter.jit import inlined, int64, kernel
from stoutflow.meter.layout import Bytes
from stoutflow.meter.links import read_be16, read_be32
from stoutflow.meter.name_events import HEX_DIGITS, escape_bytes
from stoutflow.meter.name_parsers import ABSENT, INCOMPLETE

TAGS = b"LARNETBXJC"
START_LINE, AGENT, REFERRER, LENGTH, ENCODING, TYPE, BODY, COMPLETE, JA3, CERTIFICATE = TAGS
MAX_BODY_BYTES = 24  # a chunk's size line, and a file's magic number

MAX_VALUE_BYTES = 512
_TAB, _NEWLINE, _RETURN, _SPACE, _COLON, _COMMA, _HYPHEN, _ZERO = b"\t\n\r :,-0"
_HANDSHAKE = 0x1603
_SERVER_HELLO, _CERTIFICATE_MESSAGE, _GROUPS, _POINT_FORMATS = 2, 11, 10, 11
_NAME_MASK = (1 << 56) - 1
_MAX_HEADER_NAME_BYTES = 17


def _hash_header_name(name: bytes) -> int:
    digest = 0
    for byte in name:
        digest = digest * 67 + (byte | 0x20) & _NAME_MASK
    return digest


_HEADER_TAGS = (
    (_hash_header_name(b"user-agent"), AGENT),
    (_hash_header_name(b"referer"), REFERRER),
    (_hash_header_name(b"content-length"), LENGTH),
    (_hash_header_name(b"transfer-encoding"), ENCODING),
    (_hash_header_name(b"content-type"), TYPE),
)


@inlined
def find_line_end(data: Bytes, offset: int, end: int) -> int:
    """Return the offset of the next line feed, or `end`."""
    while offset < end and data[offset] != _NEWLINE:
        offset += 1
    return offset


@inlined
def write_field(data: Bytes, start: int, end: int, tag: int, text: Bytes, size: int) -> int:
    """Write `data[start:end]` without the white space around it."""
    while start < end and data[start] <= _SPACE:
        start += 1
    while start < end and data[end - 1] <= _SPACE:
        end -= 1
    text[size], text[size + 1] = _TAB, tag
    return escape_bytes(data, start, min(end, start + MAX_VALUE_BYTES), text, size + 2, False)


@inlined
def write_hex_field(data: Bytes, start: int, end: int, tag: int, text: Bytes, size: int) -> int:
    text[size], text[size + 1], size = _TAB, tag, size + 2
    for offset in range(start, end):
        text[size], text[size + 1] = HEX_DIGITS[data[offset] >> 4], HEX_DIGITS[data[offset] & 15]
        size += 2
    return size


@inlined
def write_headers(data: Bytes, offset: int, end: int, text: Bytes, size: int) -> tuple[int, int]:
    """Write an HTTP message's start line and known headers. Also return where its body starts.

    That offset is INCOMPLETE if the headers continue after `end`.
    """
    line = offset
    while line < end:
        stop = find_line_end(data, line, end)
        if stop == end:
            break
        if stop == line or (stop == line + 1 and data[line] == _RETURN):
            text[size], text[size + 1] = _TAB, COMPLETE
            return size + 2, stop + 1
        tag, value = (START_LINE, line) if line == offset else _identify_header(data, line, stop)
        if tag:
            size = write_field(data, value, stop, tag, text, size)
        line = stop + 1
    return size, INCOMPLETE


@inlined
def _identify_header(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    """Return a header's tag, or 0 if it has none, and the offset of its value."""
    digest = 0
    for index in range(offset, min(end, offset + _MAX_HEADER_NAME_BYTES + 1)):
        if data[index] == _COLON:
            for expected, tag in _HEADER_TAGS:
                if digest == expected:
                    return tag, index + 1
            break
        digest = digest * 67 + (int64(data[index]) | 0x20) & _NAME_MASK
    return 0, 0


@kernel
def write_ja3(data: Bytes, offset: int, end: int, text: Bytes, size: int) -> int:
    """Write the JA3 string of a ClientHello message, or return ABSENT or INCOMPLETE."""
    stop = offset + 4 + (read_be32(data, offset) & 0xFFFFFF if offset + 4 <= end else 0)
    if stop > end:
        return INCOMPLETE
    ciphers = offset + 41 + (int64(data[offset + 38]) if offset + 39 <= stop else 0)
    compressions = ciphers + (read_be16(data, ciphers - 2) if ciphers <= stop else 0)
    if compressions >= stop:
        return ABSENT
    text[size], text[size + 1] = _TAB, JA3
    size = _end_list(text, _write_numbers(data, offset + 4, offset + 6, 2, text, size + 2))
    size = _end_list(text, _write_numbers(data, ciphers, compressions, 2, text, size))
    offset, groups, formats = compressions + 3 + int64(data[compressions]), (0, 0), (0, 0)
    while offset + 4 <= stop:
        kind, following = read_be16(data, offset), offset + 4 + read_be16(data, offset + 2)
        if following > stop:
            return ABSENT
        size = _write_numbers(data, offset, offset + 2, 2, text, size)
        groups = (offset + 6, following) if kind == _GROUPS else groups
        formats = (offset + 5, following) if kind == _POINT_FORMATS else formats
        offset = following
    size = _write_numbers(data, groups[0], groups[1], 2, text, _end_list(text, size))
    size = _write_numbers(data, formats[0], formats[1], 1, text, _end_list(text, size))
    return _end_list(text, size) - 1


@inlined
def _write_numbers(data: Bytes, start: int, end: int, width: int, text: Bytes, size: int) -> int:
    """Write each integer of `width` bytes in decimal, with a hyphen. Skip GREASE (RFC 8701)."""
    for offset in range(start, end - width + 1, width):
        value = read_be16(data, offset) if width == 2 else int64(data[offset])
        if value & 0x0F0F == 0x0A0A and value >> 8 == value & 0xFF:
            continue
        for unit in (10_000, 1000, 100, 10, 1):
            if value >= unit or unit == 1:
                text[size], size = _ZERO + value // unit % 10, size + 1
        text[size], size = _HYPHEN, size + 1
    return size


@inlined
def _end_list(text: Bytes, size: int) -> int:
    if text[size - 1] == _HYPHEN:
        size -= 1
    text[size] = _COMMA
    return size + 1


@inlined
def starts_server_hello(data: Bytes, offset: int, end: int) -> bool:
    return bool(
        offset + 6 <= end
        and read_be16(data, offset) == _HANDSHAKE
        and data[offset + 5] == _SERVER_HELLO
    )


@inlined
def write_certificate(data: Bytes, offset: int, end: int, text: Bytes, size: int) -> int:
    """Write the first certificate in a server's TLS records, or return ABSENT or INCOMPLETE."""
    while offset + 5 <= end:
        if read_be16(data, offset) != _HANDSHAKE:
            return ABSENT
        message, offset = offset + 5, offset + 5 + read_be16(data, offset + 3)
        while message + 10 <= min(offset, end):
            if data[message] == _CERTIFICATE_MESSAGE:
                stop = message + 10 + (read_be32(data, message + 6) & 0xFFFFFF)
                if stop > min(offset, end):
                    return ABSENT if stop > offset else INCOMPLETE
                return write_hex_field(data, message + 10, stop, int64(CERTIFICATE), text, size)
            message += 4 + (read_be32(data, message) & 0xFFFFFF)
    return INCOMPLETE
