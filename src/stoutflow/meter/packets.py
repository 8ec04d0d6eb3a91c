"""Reading of captures as blocks of decoded packets."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.files.streams import Stream, open_stream
from stoutflow.flows.ledger import MAX_EXAMPLE_COUNT, Ledger, ReadContext
from stoutflow.flows.networks import is_private
from stoutflow.meter import layout
from stoutflow.meter.decode import MAX_TUNNEL_DEPTH, decode_packets
from stoutflow.meter.duplicates import DuplicateDetector
from stoutflow.meter.layout import (
    MAGIC_BYTES,
    PACKET,
    Bytes,
    PacketBlock,
    Rows,
    format_addresses,
    is_capture,
    is_capture_file,
)
from stoutflow.meter.pcap import CaptureParser

# Small enough to be decoded while it is still in the processor's cache.
BLOCK_BYTES = 1 << 21
BLOCK_ROWS = 1 << 13
_PREFETCH_BLOCK_COUNT = 6
_MALLOC_THRESHOLD_BYTES = 30 << 20


def read_packets(stream: Stream) -> Iterator[PacketBlock]:
    """Yield every packet record of a capture in file order; from a pipe, as they arrive.

    Sets `stream.broken` if the capture is truncated or corrupt.
    """
    parser, packet_count = CaptureParser(), 0
    unparsed: Bytes = np.empty(0, np.uint8)
    while not parser.error:
        buffer = np.empty(len(unparsed) + max(BLOCK_BYTES, len(unparsed)), np.uint8)
        buffer[: len(unparsed)] = unparsed
        if not (size := stream.read_into(buffer[len(unparsed) :].data)):
            break
        unparsed, row_count = buffer[: len(unparsed) + size], BLOCK_ROWS
        while row_count == BLOCK_ROWS:
            rows = np.empty(BLOCK_ROWS, PACKET)
            offset, row_count = parser.parse_records(unparsed, rows)
            if row_count:
                decode_packets(unparsed, rows[:row_count], MAX_TUNNEL_DEPTH)
                yield PacketBlock(
                    unparsed[:offset], rows[:row_count], stream.name, packet_count + 1
                )
            unparsed, packet_count = unparsed[offset:], packet_count + row_count
    if parser.error or len(unparsed):
        error = parser.error or "the capture is cut short"
        stream.broken = stream.broken or f"{error} after packet {packet_count:,}"


def prefetch_packets(stream: Stream, detector: DuplicateDetector) -> Iterator[PacketBlock]:
    """Like `read_packets`, with duplicates marked. Two background threads do this for a file."""
    blocks = read_packets(stream)
    if stream.piped:  # a thread that blocks on a pipe could not be stopped
        yield from map(detector.mark, blocks)
        return
    # glibc retains twice as much free memory as the largest allocation that it has freed. Without
    # this it unmaps and remaps the blocks' memory, which causes half of all page faults.
    np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as marker:

        def submit_block() -> Future[PacketBlock | None]:
            future = reader.submit(next, blocks, None)
            return marker.submit(lambda: (block := future.result()) and detector.mark(block))

        pending = deque(submit_block() for _ in range(_PREFETCH_BLOCK_COUNT))
        while block := pending.popleft().result():
            pending.append(submit_block())
            yield block


def peek_first_timestamp(stream: Stream) -> int:
    """Return the timestamp of the first packet without consuming it, or 0 if there is none."""
    head = Stream(io.BytesIO(stream.peek(BLOCK_BYTES)), Input(None))
    return next((int(block.packets["time"][0]) for block in read_packets(head)), 0)


def sort_captures(items: Sequence[Input]) -> list[Input]:
    """Sort the capture files among `items` by first timestamp, as rotated names do not sort."""
    starts: dict[int, int] = {}
    for index, item in enumerate(items if len(items) > 1 else ()):
        if is_capture_file(item):
            with open_stream(item) as stream:
                starts[index] = peek_first_timestamp(stream)
    permutation = dict(zip(starts, sorted(starts, key=starts.__getitem__), strict=True))
    return [items[permutation.get(index, index)] for index in range(len(items))]


def packets_of(inputs: Sequence[str | Path], ledger: Ledger | None = None) -> Iterator[PacketBlock]:
    """Yield the packets of files, directories, globs or "-". `ledger` gets any warnings.

    Raises InputError if an explicitly named file is not a capture, or if no input is one.
    """
    ledger, has_capture = ledger or Ledger(), False
    for item in sort_captures(expand_inputs(inputs)):
        with open_stream(item) as stream:
            if is_capture(stream.peek(MAGIC_BYTES)):
                has_capture = True
                yield from read_packets(stream)
            elif item.named:
                raise InputError(f"{item.name}: {stream.broken or 'not a pcap or pcapng capture'}")
            else:
                ledger.ignored_files.append(item.name)
            if stream.broken:
                ledger.warn(f"{item.name}: {stream.broken}; the part before that was read")
    if not has_capture:
        raise InputError(f"{', '.join(map(str, inputs[:3]))}: no pcap or pcapng capture")


# Status -> the ledger's reason, and whether it means corrupt input.
_SKIP_REASONS = {
    layout.NOT_IP: ("packet is not IP", False),
    layout.DUPLICATE: ("packet is a copy of one that was captured before", False),
    layout.TRUNCATED: ("packet ends before its IP header does", True),
    layout.BAD_HEADER: ("packet has a bad IP header", True),
    layout.BAD_TIME: ("packet has a bad time", True),
    layout.BAD_RECORD: ("packet has a bad length or interface", True),
}
# The most common unsupported link types.
_LINK_NAMES = {
    6: "Token Ring", 10: "FDDI", 105: "802.11", 107: "Frame Relay", 119: "802.11 Prism",
    127: "802.11 radiotap", 163: "802.11 AVS", 187: "Bluetooth HCI", 189: "USB", 192: "PPI",
    195: "802.15.4", 197: "ERF", 201: "Bluetooth HCI", 220: "USB", 227: "CAN", 249: "USBPcap",
    252: "Wireshark upper PDU", 253: "netlink", 258: "PKTAP",
}  # fmt: skip


def count_skipped_packets(block: PacketBlock, context: ReadContext) -> None:
    """Count the packets that the meter ignores in `context.ledger`, by reason."""
    if block.packets["bad_time"].any():
        context.warn("packets dated outside 1970 to 2106 took the time of the packet before")
    indices = np.flatnonzero(block.packets["status"] != layout.DECODED)
    if not len(indices):
        return
    statuses, link_types = block.packets["status"][indices], block.packets["link_type"][indices]
    causes = statuses + 256 * link_types.astype(int) * (statuses == layout.UNSUPPORTED_LINK)
    for cause in sorted(set(causes.tolist())):
        link_type, status = divmod(cause, 256)
        name = f" ({_LINK_NAMES[link_type]})" if link_type in _LINK_NAMES else ""
        unsupported = f"link type {link_type}{name} is not supported", True
        reason, is_corrupt = _SKIP_REASONS.get(status, unsupported)
        numbers = block.first_number + indices[causes == cause]
        examples = (f"{context.name}:{number}" for number in numbers[:MAX_EXAMPLE_COUNT].tolist())
        context.ledger.skip(reason, len(numbers), examples, damaged=is_corrupt)
        if is_corrupt and not context.first_error:
            context.first_error = f"packet {numbers[0]}: {reason.removeprefix('packet ')}"


def add_outer_packets(block: PacketBlock, detector: DuplicateDetector) -> Rows:
    """Return the block's packets, and the outer packet of each tunnel with a public endpoint.

    Any program can encapsulate its traffic in VXLAN or GRE with arbitrary inner addresses, so
    metering only the inner packet would hide both sender and server. Tunnels between private
    addresses are mirrors and overlays, which would all look like floods.

    `detector` is for the outer packets, which may be new even if the inner one is a duplicate.
    """
    if not (max_depth := int(block.packets["tunnels"].max(initial=0))):
        return block.packets
    inner, outer_batches = block.packets.copy(), []
    for depth in range(max_depth):
        indices = np.flatnonzero(inner["tunnels"] > depth)
        outer = np.zeros(len(indices), PACKET)
        for name in ("time", "wire", "frame", "captured", "link_type"):
            outer[name] = inner[name][indices]
        decode_packets(block.data, outer, depth)
        src, dst = (is_private(format_addresses(outer, side)).to_numpy() for side in ("src", "dst"))
        is_public = ~(src & dst)
        outer_batches.append(detector.mark(replace(block, packets=outer[is_public])).packets)
        # The later fragments of these tunnel packets now belong to the outer flow.
        fragmented = indices[is_public & (outer["fragment"] > 0)]
        is_first = inner["fragment"][fragmented] == layout.FIRST_OF_TUNNEL
        inner["fragment"][fragmented[is_first]] = layout.UNFRAGMENTED
    return np.concatenate([inner, *outer_batches], dtype=PACKET)
