"""Extraction of Kerberos, NTLM, SMB and DCE-RPC events from packets.

A kernel finds the messages that can give an event, so that file contents never reach Python.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from stoutflow.flows.events import DETAIL_SCHEMA, normalize_events
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel, mix_hash
from stoutflow.meter.layout import (
    DECODED,
    PROTOCOLS,
    SECOND,
    TCP,
    UDP,
    Bytes,
    PacketBlock,
    Rows,
    format_addresses,
)
from stoutflow.meter.windows_parsers import KERBEROS, RPC, SMB1, SMB2, BoundedDict, MessageParser

_BATCH_ROWS = 1 << 15
_SLOT_COUNT = 1 << 12
_MAX_MESSAGE_BYTES = 1 << 14  # a ticket with many groups has 12 KB
_MAX_PARTIAL_MESSAGE_COUNT = 1 << 10
_MAX_PACKET_MESSAGES = 64
_SMB_WRITE_BYTES = 1024  # the headers, and an RPC bind
_RPC_REQUEST_BYTES = 24
_KERBEROS_PORT = 88
_CONTINUATION = 0  # in place of a protocol
# A message that extends past its packet: the sequence number of its end, and the next and the last
# that are needed of it. A newer direction overwrites the slot.
_SLOT = np.dtype([(name, "i8") for name in ("direction", "end_seq", "next_seq", "missing")])
# A byte range of the block, after which `missing` bytes of its message are still needed.
_CHUNK = np.dtype([(name, "i4") for name in ("packet", "protocol", "start", "end", "missing")])
_ENDPOINTS = ["proto", "src_high", "src_low", "src_port", "dst_high", "dst_low", "dst_port"]
_FIELDS = ("operation", "resource", "status", "succeeded", "user", "workstation", "cipher")
_ROW_SCHEMA = pl.Schema(
    dict.fromkeys(("time", *_ENDPOINTS), pl.Int64())
    | {"kind": pl.String()}
    | {name: DETAIL_SCHEMA[name] for name in _FIELDS}
)


class WindowsExtractor:
    """Takes blocks of packets, and calls `on_events` with batches in EVENT_SCHEMA."""

    def __init__(self, on_events: Callable[[pl.DataFrame], None]) -> None:
        self._on_events, self._parser = on_events, MessageParser()
        self._slots, self._chunks = np.zeros(_SLOT_COUNT, _SLOT), np.zeros(1 << 12, _CHUNK)
        self._partial = BoundedDict[tuple[int, ...], tuple[int, bytes]](_MAX_PARTIAL_MESSAGE_COUNT)
        self._seen = BoundedDict[tuple[object, ...], bool](_SLOT_COUNT)

    def add(self, block: PacketBlock) -> None:
        start = 0
        while start < len(block.packets):
            start, count = _find_chunks(start, block.data, block.packets, self._slots, self._chunks)
            if count:
                self._parse_chunks(block, self._chunks[:count])
            if len(self._parser.events) >= _BATCH_ROWS:
                self._emit_events()

    def flush(self) -> None:
        self._parser.emit_unanswered_logins()
        if self._parser.events:
            self._emit_events()

    def _parse_chunks(self, block: PacketBlock, chunks: Rows) -> None:
        packets, data = block.packets[chunks["packet"]], block.data.data
        sequence_numbers = packets["seq"] + (chunks["start"] - packets["payload"])
        columns = chunks, packets[_ENDPOINTS], packets["time"], sequence_numbers
        for chunk, direction, time, seq in zip(*(c.tolist() for c in columns), strict=True):
            _, protocol, start, end, missing = chunk
            message = bytes(data[start:end])
            if protocol == _CONTINUATION:
                protocol, head = self._partial.pop(direction, (_CONTINUATION, b""))
                message = head + message
            if missing:
                self._partial[direction] = protocol, message
            elif direction[0] != TCP or (key := (direction, seq, hash(message))) not in self._seen:
                if direction[0] == TCP:
                    self._seen[key] = True  # to skip its retransmissions
                self._parser.parse_message(protocol, message, direction, time)

    def _emit_events(self) -> None:
        rows = pl.DataFrame(self._parser.events, _ROW_SCHEMA, orient="row")
        self._parser.events.clear()
        addresses = {name: rows[name].to_numpy() for name in _ENDPOINTS}
        rows = rows.select(
            "kind",
            *(name for name in _FIELDS if name != "user"),
            user=pl.col("user").str.replace_all(r"^.*\\|@.*$", ""),  # without its domain
            time=pl.col("time") / SECOND,
            proto=PROTOCOLS.gather(rows["proto"]),
            client=format_addresses(addresses, "src"),
            client_port="src_port",
            server=format_addresses(addresses, "dst"),
            server_port="dst_port",
            name=pl.lit(None, pl.String),
        )
        self._on_events(normalize_events(rows))


@kernel
def _find_chunks(
    start: int, data: Bytes, packets: Rows, slots: Rows, chunks: Rows
) -> tuple[int, int]:
    """Fill `chunks` from `packets[start:]`. Return the next packet's index and the chunk count."""
    data, slots, chunks = borrow_array(data), borrow_array(slots), borrow_array(chunks)
    count = int64(0)
    for index in range(start, len(packets)):
        packet = packets[index]
        is_datagram = packet["proto"] == UDP and _has_kerberos_port(packet)
        if packet["status"] != DECODED or not (packet["proto"] == TCP or is_datagram):
            continue
        if count + _MAX_PACKET_MESSAGES >= len(chunks):
            return index, count
        if packet["payload"] >= 0 and packet["payload_captured"] > 0:
            count = _split_packet(data, packet, index, slots, chunks, count)
    return len(packets), count


@inlined
def _split_packet(
    data: Bytes, packet: np.void, index: int, slots: Rows, chunks: Rows, count: int
) -> int:
    """Append the packet's chunks at `chunks[count:]`. Return the new count."""
    base, seq = int64(packet["payload"]), int64(packet["seq"])
    offset, end = base, base + packet["payload_captured"]
    can_continue = packet["proto"] == TCP and packet["payload_captured"] == packet["payload_length"]
    ports = int64(packet["src_port"]) << 16 | packet["dst_port"]
    direction = mix_hash(mix_hash(ports, packet["src_low"]), packet["dst_low"])
    slot = slots[direction & _SLOT_COUNT - 1]
    if slot["direction"] == direction:
        if slot["missing"] and slot["next_seq"] == seq:
            size = min(end - base, slot["missing"])
            slot["missing"] = (slot["missing"] - size) * can_continue
            slot["next_seq"] = seq + size & 0xFFFFFFFF
            _set_chunk(chunks[count], index, int64(_CONTINUATION), base, size, slot["missing"])
            count += 1
        remaining = slot["end_seq"] - seq & 0xFFFFFFFF
        if remaining <= end - base:
            offset += remaining
    for _ in range(_MAX_PACKET_MESSAGES):
        protocol, start, length, needed = _classify_message(data, offset, end, packet)
        if not protocol:
            break
        needed = min(needed, length, _MAX_MESSAGE_BYTES)
        size = min(needed, end - start)
        missing, offset = (needed - size) * can_continue, start + length
        if size:
            _set_chunk(chunks[count], index, protocol, start, size, missing)
            count += 1
        if offset > end and can_continue:
            slot["direction"], slot["missing"] = direction, missing
            slot["next_seq"] = seq + end - base & 0xFFFFFFFF
            slot["end_seq"] = seq + offset - base & 0xFFFFFFFF
    return count


@inlined
def _set_chunk(
    chunk: np.void, index: int, protocol: int, start: int, size: int, missing: int
) -> None:
    chunk["packet"], chunk["protocol"], chunk["missing"] = index, protocol, missing
    chunk["start"], chunk["end"] = start, start + size


@inlined
def _classify_message(
    data: Bytes, offset: int, end: int, packet: np.void
) -> tuple[int, int, int, int]:
    """Return the protocol (0 for none), start, length and needed bytes of a message at `offset`."""
    if end - offset < 16:
        return 0, 0, 0, 0
    if data[offset] == 5 and _is_rpc(data, offset, end):
        length, pdu_type = (
            _read_integer(data, offset + 8, 2, data[offset + 4] == 0),
            data[offset + 2],
        )
        is_call = pdu_type == 0 and data[offset + 3] & 1  # the first fragment of a request
        needed = length if pdu_type in (11, 14, 16) else _RPC_REQUEST_BYTES if is_call else 0
        return RPC, offset, max(length, 16), needed
    # The length prefix of SMB and Kerberos is absent in UDP, and may be in a segment of its own.
    start = offset + 4 if data[offset] == 0 else offset
    length = _read_integer(data, offset, 4, True) if start > offset else end - start
    if data[start] >= 0xFE and _read_integer(data, start + 1, 3, True) == 0x534D42:  # "SMB"
        if data[start] == 0xFE:
            return SMB2, start, length, _count_smb2_bytes(data, start, end)
        return SMB1, start, length, _count_smb1_bytes(data, start)
    if _has_kerberos_port(packet) and (0x6A <= data[start] <= 0x6D or data[start] == 0x7E):
        if start == offset and data[start + 1] == 0x82:
            length = 4 + _read_integer(data, start + 2, 2, True)
        return KERBEROS, start, length, length
    return 0, 0, 0, 0


@inlined
def _count_smb2_bytes(data: Bytes, start: int, end: int) -> int:
    """Return how many bytes the parser needs of an SMB 2 message."""
    if end - start < 64 or _read_integer(data, start + 20, 4, False):  # split, or compounded
        return _MAX_MESSAGE_BYTES
    command, is_response = data[start + 12], data[start + 16] & 1
    if command in (1, 3, 5):  # SESSION_SETUP, TREE_CONNECT, CREATE
        return 144 if is_response else _MAX_MESSAGE_BYTES
    is_first_write = command == 9 and (
        end - start < 80 or _read_integer(data, start + 72, 7, False) == 0
    )
    is_pipe_write = command == 9 and _is_rpc(data, start + 112, end)
    is_needed = is_first_write or is_pipe_write or command == 11  # IOCTL
    return _SMB_WRITE_BYTES if is_needed and not is_response else 0


@inlined
def _count_smb1_bytes(data: Bytes, start: int) -> int:
    command, is_response = data[start + 4], data[start + 9] & 0x80
    if command in (0x73, 0x75, 0xA2, 0x2D):  # SESSION_SETUP, TREE_CONNECT, NT_CREATE, OPEN
        return _MAX_MESSAGE_BYTES
    return _SMB_WRITE_BYTES if command in (0x25, 0x2F) and not is_response else 0


@inlined
def _is_rpc(data: Bytes, offset: int, end: int) -> bool:
    """Check the version, the PDU type and the data representation."""
    return bool(
        end - offset >= 16
        and data[offset] == 5
        and data[offset + 1] <= 1
        and data[offset + 2] <= 19
        and _read_integer(data, offset + 4, 4, False) | 0x10 == 0x10
    )


@inlined
def _has_kerberos_port(packet: np.void) -> bool:
    return bool(packet["src_port"] == _KERBEROS_PORT or packet["dst_port"] == _KERBEROS_PORT)


@inlined
def _read_integer(data: Bytes, offset: int, size: int, is_big_endian: bool) -> int:
    value = int64(0)
    for index in range(size):
        value = value << 8 | int64(data[offset + (index if is_big_endian else size - 1 - index)])
    return value
