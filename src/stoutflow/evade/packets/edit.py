"""Splitting segments to an MTU, and writing them as pcap or pcapng."""

import mmap
import struct
from typing import BinaryIO

import numpy as np

from stoutflow.errors import InputError
from stoutflow.evade.packets.segments import COPIED, Numbers
from stoutflow.flows.schema import FIN, PSH, RST, SYN
from stoutflow.meter.jit import borrow_array, inlined, int64, kernel
from stoutflow.meter.layout import SECOND, TCP, Bytes, Rows
from stoutflow.meter.links import read_be16

URG, CWR = 0x20, 0x80
ETHERNET = 1  # the link type
MIN_ETHERNET = 60
_END_OF_OPTIONS, _NO_OPERATION, _MSS = 0, 1, 2


def room(frames: Rows, mtu: int | None) -> Numbers:
    """The payload that one piece of each frame may carry."""
    whole: Numbers = np.maximum(frames["size"], 1).astype(np.int64)
    if mtu is None:
        return whole
    fits = mtu - (frames["data"] - frames["ip"])
    return np.where(frames["editable"] & (fits > 0), fits, whole)


def piece_counts(segments: Rows, rooms: Numbers) -> Numbers:
    counts: Numbers = np.maximum(-(-segments["size"] // rooms[segments["frame"]]), 1)
    return counts


def resegment(segments: Rows, rooms: Numbers) -> Rows:
    """Cut each segment into pieces of at most its frame's room, as segmentation offload does."""
    counts = piece_counts(segments, rooms)
    pieces = np.repeat(segments, counts)
    place = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)
    fits, later = rooms[pieces["frame"]], place > 0
    pieces["skip"] = place * fits
    left = pieces["size"] - pieces["skip"]
    pieces["size"] = np.minimum(left, fits)
    pieces["seq"] += (pieces["skip"] + (later & (pieces["flags"] & SYN > 0))).astype(np.uint32)
    pieces["flags"][later] &= 0xFF ^ (SYN | CWR)
    pieces["flags"][left > fits] &= 0xFF ^ (FIN | PSH | RST)
    pieces["opens"] &= ~later
    return pieces


@inlined
def copy_bytes(out: Bytes, data: Bytes) -> None:
    """Slice assignment would take seconds to compile."""
    for at in range(len(data)):
        out[at] = data[at]


@inlined
def _put16(data: Bytes, at: int, value: int) -> None:
    data[at], data[at + 1] = value >> 8 & 0xFF, value & 0xFF


@inlined
def _sum16(data: Bytes) -> int:
    total = int64(data[-1]) << 8 if len(data) % 2 else 0
    for at in range(0, len(data) - 1, 2):
        total += read_be16(data, at)
    return total


@inlined
def _seal(covered: Bytes, at: int, pseudo_header: int) -> None:
    """Write the Internet checksum (RFC 1071)."""
    covered[at] = covered[at + 1] = 0
    total = _sum16(covered) + pseudo_header
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    _put16(covered, at, total ^ 0xFFFF)


@inlined
def _clamp_mss(options: Bytes, most: int) -> None:
    at = 0
    while at + 4 <= len(options) and options[at] != _END_OF_OPTIONS:
        if options[at] == _MSS and options[at + 1] == 4:
            _put16(options, at + 2, min(read_be16(options, at + 2), most))
        at += 1 if options[at] == _NO_OPERATION else max(int(options[at + 1]), 2)


@inlined
def _set_lengths(out: Bytes, frame: np.void, piece: np.void) -> None:
    ip = frame["ip"]
    length = frame["data"] - ip + piece["size"]
    if length > 0xFFFF:  # an offloaded segment, whose header cannot say
        return
    if out[ip] >> 4 == 4:
        _put16(out, ip + 2, length)
    else:
        _put16(out, ip + 4, length - 40)
    # A PPPoE session header states the length too.
    if ip >= 10 and read_be16(out, ip - 8) == 0x1100 and read_be16(out, ip - 2) in (0x21, 0x57):
        _put16(out, ip - 4, length + 2)


@inlined
def lengths(frame: np.void, piece: np.void) -> tuple[int, int]:
    """A piece's captured and wire lengths. Of a snapped frame it holds what was captured."""
    if piece["size"] == frame["size"]:
        return frame["captured"], frame["wire"]
    held = min(max(frame["captured"] - frame["data"] - piece["skip"], 0), piece["size"])
    wire = frame["data"] + piece["size"]
    if frame["link"] == ETHERNET:
        wire = max(wire, MIN_ETHERNET)
    return wire if held == piece["size"] else min(frame["data"], frame["captured"]) + held, wire


@inlined
def build(out: Bytes, recorded: Bytes, frame: np.void, piece: np.void, mtu: int) -> None:
    """Fill `out`, which is zeroed and of the piece's captured length. An `mtu` of 0 is none."""
    ip, tcp, data, skip = frame["ip"], frame["tcp"], frame["data"], piece["skip"]
    if piece["size"] == frame["size"]:
        copy_bytes(out, recorded)
    else:
        copy_bytes(out, recorded[:data])
        copy_bytes(out[data:], recorded[data + skip : data + skip + piece["size"]])
    if not frame["editable"]:
        return
    is_v4 = out[ip] >> 4 == 4
    _set_lengths(out, frame, piece)
    _put16(out, tcp + 4, piece["seq"] >> 16)
    _put16(out, tcp + 6, piece["seq"])
    out[tcp + 13] = piece["flags"]
    if skip and piece["flags"] & URG:
        urgent = max(read_be16(out, tcp + 18) - skip, 0)
        _put16(out, tcp + 18, urgent)
        if not urgent:
            out[tcp + 13] ^= URG
    if mtu and piece["flags"] & SYN:
        _clamp_mss(out[tcp + 20 : data], mtu - (40 if is_v4 else 60))
    if is_v4:
        if skip:
            _put16(out, ip + 4, read_be16(out, ip + 4) + skip // (mtu - (data - ip)))
        _seal(out[ip:tcp], int64(10), int64(0))
    end = data + piece["size"]
    if len(out) >= end:
        addresses = out[ip + 12 : ip + 20] if is_v4 else out[ip + 8 : ip + 40]
        _seal(out[tcp:end], int64(16), _sum16(addresses) + TCP + end - tcp)


@inlined
def damage(out: Bytes, frame: np.void) -> None:
    """Flip a bit of the checksum, so that a reader who checks none still gets the true data."""
    out[frame["tcp"] + 17] ^= 1


BATCH = 4096  # packets built at a time
SNAP_LENGTH = 262_144  # tcpdump's
_ENHANCED_PACKET = 6
_MOST_OVERHEAD = 36  # bytes of a record besides its packet


def write_capture(
    stream: BinaryIO,
    recorded: mmap.mmap,
    frames: Rows,
    segments: Rows,
    seen: Rows,
    mtu: int | None,
    pcapng: bool,
) -> None:
    """Times are in microseconds, which more tools read, unless some time is finer."""
    links = np.unique(frames["link"]).astype(np.int64) if len(frames) else np.array([ETHERNET])
    tick = 1 if (seen["time"] % 1000).any() else 1000
    snap = int(frames["captured"].max(initial=SNAP_LENGTH))
    if seen["time"].min(initial=0) < 0 or seen["time"].max(initial=0) >= 2**32 * SECOND:
        raise InputError("the capture has times outside the years 1970 to 2106")
    if pcapng:
        stream.write(struct.pack("<IIIHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28))
        resolution = struct.pack("<HHB3x4x", 9, 1, 9 if tick == 1 else 6)
        for link in links:
            stream.write(struct.pack("<IIH2xI12sI", 1, 32, link, snap, resolution, 32))
    else:
        magic = 0xA1B23C4D if tick == 1 else 0xA1B2C3D4
        stream.write(struct.pack("<IHH8xII", magic, 2, 4, snap, links[0]))
    data = np.frombuffer(recorded, np.uint8)
    for first in range(0, len(seen), BATCH):
        batch = seen[first : first + BATCH]
        shown = frames.take(batch["frame"])
        interfaces = np.searchsorted(links, shown["link"])
        # A piece is no longer than its frame, unless it is padded.
        longest = np.maximum(shown["captured"], MIN_ETHERNET) + _MOST_OVERHEAD
        out = np.zeros(longest.sum(dtype=np.int64), np.uint8)
        size = _records(out, data, shown, segments, batch, interfaces, mtu or 0, tick, pcapng)
        stream.write(out[:size].data)
        recorded.madvise(mmap.MADV_DONTNEED)  # or all that has been read stays in memory


@inlined
def _put_word(out: Bytes, at: int, word: int) -> None:
    for place in range(4):
        out[at + place] = word >> 8 * place & 0xFF


@kernel
def _records(
    out: Bytes,
    data: Bytes,
    frames: Rows,
    segments: Rows,
    seen: Rows,
    interfaces: Numbers,
    mtu: int,
    tick: int,
    pcapng: bool,
) -> int:
    """Fill `out` with a record for each sighting and its frame. Returns the bytes written."""
    out, data, at = borrow_array(out), borrow_array(data), 0
    for place in range(len(seen)):
        sighting, frame = seen[place], frames[place]
        time, copied = sighting["time"], sighting["segment"] == COPIED
        captured, wire = int64(frame["captured"]), int64(frame["wire"])
        if not copied:
            captured, wire = lengths(frame, segments[sighting["segment"]])
        if pcapng:
            head, total, ticks = 28, 32 + (captured + 3) // 4 * 4, time // tick
            _put_word(out, at, int64(_ENHANCED_PACKET))
            _put_word(out, at + 4, total)
            _put_word(out, at + 8, interfaces[place])
            _put_word(out, at + total - 4, total)
            high, low = ticks >> 32, ticks
        else:
            head, total = 16, 16 + captured
            high, low = time // SECOND, time % SECOND // tick
        for number, word in enumerate((high, low, captured, wire)):  # how both headers end
            _put_word(out, at + head - 16 + 4 * number, word)
        packet = out[at + head : at + head + captured]
        recorded = data[frame["start"] : frame["start"] + frame["captured"]]
        if copied:
            copy_bytes(packet, recorded)
        else:
            build(packet, recorded, frame, segments[sighting["segment"]], mtu)
            if sighting["corrupt"]:
                damage(packet, frame)
        at += total
    return at
