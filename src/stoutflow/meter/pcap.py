"""The pcap and pcapng containers: each packet's offset, length and timestamp."""

import struct

import numpy as np

from stoutflow.meter.jit import borrow_array, inlined, int64, kernel, view_memory
from stoutflow.meter.layout import BAD_RECORD, BAD_TIME, DECODED, PACKET, SECOND, Bytes, Rows
from stoutflow.meter.links import read_be32

# Capture tools limit a packet to 256 KB, and Wireshark limits a block to 16 MB.
MAX_RECORD_BYTES = 16 << 20
MAX_INTERFACE_COUNT = 4096
_MAX_EPOCH_SECONDS = 1 << 32  # in 2106, as for logs

# Magic number -> ticks per second, and the record header's size (larger in patched tcpdumps).
_PCAP_VARIANTS = {0xA1B2C3D4: (10**6, 16), 0xA1B23C4D: (SECOND, 16), 0xA1B2CD34: (10**6, 24)}
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
_RESOLUTION_OPTION, _TIME_OFFSET_OPTION = 9, 14
_INTERFACE_ROW = np.dtype([(name, "i8") for name in ("link_type", "snap", "ticks", "offset")])
_ZEROED = np.zeros(PACKET.itemsize, np.uint8).view(PACKET)
# Why a kernel returned: out of bytes or rows, at a header that Python parses, or at corrupt data.
_EXHAUSTED, _AT_HEADER, _CORRUPT = range(3)


class CaptureParser:
    """Parses one file incrementally. Concatenated files are read as one."""

    def __init__(self) -> None:
        self.error: str | None = None  # why parsing cannot continue
        self._order = "<"
        self._record_header_size = 0  # 0 in pcapng
        self._interfaces = np.zeros(MAX_INTERFACE_COUNT, _INTERFACE_ROW)
        self._interface_count = self._last_time = 0
        self._state = _AT_HEADER

    def parse_records(self, data: Bytes, packets: Rows) -> tuple[int, int]:
        """Initialize `packets` from the complete records in `data`. Return bytes and rows used."""
        offset = count = 0
        while not self.error:
            if self._state == _AT_HEADER:
                if not (size := self._parse_header(data[offset:].data)):
                    break
                offset += size
            interfaces = self._interfaces[: self._interface_count]
            arguments = data, offset, packets, count, self._order == ">", interfaces
            if self._record_header_size:
                offset, count, self._state = _parse_pcap(*arguments, self._record_header_size)
            else:
                offset, count, self._state = _parse_pcapng(*arguments, self._last_time)
            self._last_time = int(packets["time"][count - 1]) if count else self._last_time
            if self._state == _CORRUPT:
                self.error = "a record's length is impossible"
            if self._state != _AT_HEADER:
                break
        return offset, count

    def _parse_header(self, data: memoryview) -> int:
        """Parse a file header, section or interface block. Return its size, or 0 if incomplete."""
        if len(data) < 20:
            return 0
        for order in "<>":
            if variant := _PCAP_VARIANTS.get(struct.unpack_from(order + "I", data)[0]):
                if len(data) < 24:
                    return 0
                snap_length, link_type = struct.unpack_from(order + "II", data, 16)
                # The upper bits of the link type describe a frame check sequence.
                self._interfaces[0] = (link_type & 0xFFFF, snap_length, variant[0], 0)
                self._order, self._record_header_size, self._interface_count = order, variant[1], 1
                return 24
        if struct.unpack_from("I", data)[0] == _SECTION and bytes(data[8:12]) in _BYTE_ORDERS:
            self._order = _BYTE_ORDERS[bytes(data[8:12])]
            self._record_header_size = self._interface_count = 0
        kind, size = struct.unpack_from(self._order + "II", data)
        if kind not in (_SECTION, _INTERFACE) or size % 4 or not 20 <= size <= MAX_RECORD_BYTES:
            self.error = "a header is corrupt"
        elif kind == _INTERFACE and self._interface_count == MAX_INTERFACE_COUNT:
            self.error = f"it describes more than {MAX_INTERFACE_COUNT} interfaces"
        if self.error or len(data) < size:
            return 0
        if kind == _INTERFACE:
            self._add_interface(data[8 : size - 4])
        return int(size)

    def _add_interface(self, body: memoryview) -> None:
        link_type, _, snap_length = struct.unpack_from(self._order + "HHI", body)
        ticks, time_offset, offset = 10**6, 0, 8
        while offset + 8 <= len(body):
            code, size = struct.unpack_from(self._order + "HH", body, offset)
            if code == _RESOLUTION_OPTION:
                base = 2 if body[offset + 4] & 0x80 else 10
                ticks = min(base ** (body[offset + 4] & 0x7F), 1 << 62)
            elif code == _TIME_OFFSET_OPTION and offset + 12 <= len(body):
                (time_offset,) = struct.unpack_from(self._order + "q", body, offset + 4)
            offset = offset + 4 + (size + 3) // 4 * 4 if code else len(body)
        self._interfaces[self._interface_count] = (link_type, snap_length, ticks, time_offset)
        self._interface_count += 1


@inlined
def _read_u32(data: Bytes, offset: int, big_endian: bool) -> int:
    if big_endian:
        return read_be32(data, offset)
    field = view_memory(data, offset, int64(4), data.dtype)
    return int64(field[3]) << 24 | int64(field[2]) << 16 | int64(field[1]) << 8 | int64(field[0])


@kernel
def _parse_pcap(
    data: Bytes, offset: int, packets: Rows, count: int, big_endian: bool, interfaces: Rows,
    header_size: int,
) -> tuple[int, int, int]:  # fmt: skip
    data, nanoseconds_per_tick = borrow_array(data), SECOND // interfaces[0]["ticks"]
    while count < len(packets) and offset + header_size <= len(data):
        seconds = _read_u32(data, offset, big_endian)
        fraction = _read_u32(data, offset + 4, big_endian)
        # A concatenated file's magic number and version 2.4, in the same byte order.
        if seconds >> 16 == 0xA1B2 and fraction == (0x20004 if big_endian else 0x40002):
            return offset, count, _AT_HEADER
        frame, captured = offset + header_size, _read_u32(data, offset + 8, big_endian)
        if captured > MAX_RECORD_BYTES:
            return offset, count, _CORRUPT
        if frame + captured > len(data):
            break
        packets[count] = _ZEROED[0]
        packet = packets[count]
        packet["time"] = seconds * SECOND + fraction * nanoseconds_per_tick
        packet["link_type"] = interfaces[0]["link_type"]
        packet["frame"], packet["captured"] = frame, captured
        packet["wire"] = max(captured, _read_u32(data, offset + 12, big_endian))
        offset, count = frame + captured, count + 1
    return offset, count, _EXHAUSTED


@kernel
def _parse_pcapng(
    data: Bytes, offset: int, packets: Rows, count: int, big_endian: bool, interfaces: Rows,
    last_time: int,
) -> tuple[int, int, int]:  # fmt: skip
    data, interfaces = borrow_array(data), borrow_array(interfaces)
    while count < len(packets) and offset + 12 <= len(data):
        kind, size = _read_u32(data, offset, big_endian), _read_u32(data, offset + 4, big_endian)
        if kind in (_SECTION, _INTERFACE):
            return offset, count, _AT_HEADER
        if size < 12 or size % 4 or size > MAX_RECORD_BYTES:
            return offset, count, _CORRUPT
        if offset + size > len(data):
            break
        if _read_u32(data, offset + size - 4, big_endian) != size:
            return offset, count, _CORRUPT
        if kind in (_PACKET, _OLD_PACKET, _SIMPLE_PACKET):
            packets[count] = _ZEROED[0]
            packet = packets[count]
            packet["status"], packet["time"] = BAD_RECORD, last_time
            if kind != _SIMPLE_PACKET and size >= 32:
                _parse_packet_block(data, offset, size, packet, big_endian, interfaces)
            elif kind == _SIMPLE_PACKET and size >= 16 and len(interfaces):  # has no timestamp
                wire, snap_length = _read_u32(data, offset + 8, big_endian), interfaces[0]["snap"]
                packet["status"], packet["link_type"] = DECODED, interfaces[0]["link_type"]
                packet["frame"], packet["wire"] = offset + 12, wire
                packet["captured"] = min(wire, snap_length if snap_length else wire, size - 16)
            last_time, count = packet["time"], count + 1
        offset += size
    return offset, count, _EXHAUSTED


@inlined
def _parse_packet_block(
    data: Bytes, offset: int, size: int, packet: np.void, big_endian: bool, interfaces: Rows
) -> None:
    interface_id = _read_u32(data, offset + 8, big_endian)
    if _read_u32(data, offset, big_endian) == _OLD_PACKET:  # the other 16 bits count drops
        interface_id = interface_id >> 16 if big_endian else interface_id & 0xFFFF
    captured = _read_u32(data, offset + 20, big_endian)
    if interface_id >= len(interfaces) or captured > size - 32:
        return
    interface = interfaces[interface_id]
    packet["link_type"], packet["frame"] = interface["link_type"], offset + 28
    packet["captured"] = captured
    packet["wire"] = max(captured, _read_u32(data, offset + 24, big_endian))
    high, low = _read_u32(data, offset + 12, big_endian), _read_u32(data, offset + 16, big_endian)
    timestamp, ticks = np.uint64(high << 32 | low), np.uint64(interface["ticks"])
    seconds = int64(timestamp // ticks) + interface["offset"]
    packet["status"], packet["bad_time"] = DECODED, not 0 <= seconds < _MAX_EPOCH_SECONDS
    if not packet["bad_time"]:
        packet["time"] = seconds * SECOND + int64((timestamp % ticks) * (SECOND / ticks))
    elif not packet["time"]:
        packet["status"] = BAD_TIME
