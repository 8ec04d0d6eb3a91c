"""Detection and decoding of captures that contain NetFlow export datagrams."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from stoutflow.files.streams import Stream, open_stream
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.flows.networks import is_private
from stoutflow.meter import layout
from stoutflow.meter.layout import PacketBlock, format_addresses
from stoutflow.meter.meter import FRAGMENT_TIMEOUT_NS
from stoutflow.meter.netflow import protocol
from stoutflow.meter.netflow.decoder import Decoder
from stoutflow.meter.netflow.exporters import LruTable
from stoutflow.meter.netflow.protocol import IPFIX, V5, V9, Datagram, MalformedError, Mask
from stoutflow.meter.packets import read_packets

_MAX_SAMPLE_BLOCK_COUNT = 8  # buffered to classify a pipe
_UDP_HEADER_BYTES = 8
_IPV6_HEADER_BYTES = 48  # the fixed header and a fragment header
_MAX_FRAGMENT_BYTES = 16 << 20
_FRAGMENT_OVERHEAD_BYTES = 100
_MAX_FRAGMENT_COUNT = 128  # the largest datagram, at an MTU of 576


def detect_exports(
    stream: Stream, blocks: Iterator[PacketBlock]
) -> tuple[bool, Iterator[PacketBlock]]:
    """Return whether most IP packets are export datagrams, and an iterator over all `blocks`.

    A file is classified as a whole, and a pipe by what has arrived when it first pauses.
    """
    sample: list[PacketBlock] = []
    for block in blocks:
        sample.append(block)
        is_paused = stream.paused and _is_ip(block).any()
        if is_paused or len(sample) == _MAX_SAMPLE_BLOCK_COUNT or _count_margin(sample) < 0:
            break
    else:
        return _are_mostly_exports(sample), iter(sample)
    is_export_capture = _are_mostly_exports(sample)
    if is_export_capture and stream.source.path and not stream.piped:
        with open_stream(stream.source) as reopened:
            is_export_capture = _count_margin(read_packets(reopened)) > 0
    return is_export_capture, chain(sample, blocks)


def _count_margin(blocks: Iterable[PacketBlock]) -> int:
    """Return the number of export datagrams minus the number of other IP packets."""
    return sum(2 * int(_is_export(block).sum()) - int(_is_ip(block).sum()) for block in blocks)


def _is_ip(block: PacketBlock) -> Mask:
    return np.asarray(block.packets["status"] == layout.DECODED)


def _is_export(block: PacketBlock) -> Mask:
    """Return a mask of UDP packets that start with a NetFlow version, or are later fragments."""
    packets = block.packets
    first, second = (block.data.take(packets["payload"] + offset, mode="clip") for offset in (0, 1))
    is_export = (packets["payload_captured"] >= 2) & (first == 0) & np.isin(second, (V5, V9, IPFIX))
    is_export |= packets["fragment"] == layout.LATER_FRAGMENT
    return np.asarray(is_export & _is_ip(block) & (packets["proto"] == layout.UDP))


def _are_mostly_exports(blocks: list[PacketBlock]) -> bool:
    """The version is weak evidence, so at least one datagram must also be well-formed."""
    if _count_margin(blocks) <= 0:
        return False
    for datagram in chain.from_iterable(map(ExportCaptureDecoder().extract_datagrams, blocks)):
        with suppress(MalformedError):
            if protocol.parse_message(datagram.payload)[1]:
                return True
    return False


class ExportCaptureDecoder:
    """Decodes all of a run's export captures, so that templates persist across files."""

    def __init__(self) -> None:
        self._decoder = Decoder()
        self._incomplete_count = 0
        # The arrival time of a datagram's first fragment, and its fragments by offset.
        self._fragments: LruTable[int, tuple[float, dict[int, bytes]]] = LruTable(
            _MAX_FRAGMENT_BYTES, self._count_incomplete
        )

    def read(self, block: PacketBlock, context: ReadContext) -> tuple[pl.DataFrame, PacketBlock]:
        """Return the exported records, and the block's other IP packets."""
        exported_records = self._decoder.decode(self.extract_datagrams(block), context.ledger)
        if self._decoder.counts()["sets_held"] and not context.first_error:
            context.first_error = "its NetFlow records need templates that have not been seen"
        is_metered = ~_is_export(block)
        if (is_metered & _is_ip(block)).any():
            context.warn(
                "holds mostly export datagrams, so those were read as the "
                "flows in them; the other packets were metered"
            )
            # Otherwise an upload disguised as NetFlow would hide its server.
            is_metered |= ~is_private(format_addresses(block.packets, "dst")).to_numpy()
        return exported_records, replace(block, packets=block.packets[is_metered & _is_ip(block)])

    def finish(self, ledger: Ledger) -> None:
        self._decoder.finish(ledger)
        incomplete_count = self._incomplete_count + len(self._fragments)
        ledger.skip("datagram lacks some of its fragments", incomplete_count)

    def extract_datagrams(self, block: PacketBlock) -> Iterable[Datagram]:
        indices = np.flatnonzero(_is_export(block))
        packets = block.packets[indices]
        columns = (packets[name].tolist() for name in ("src_port", "time", "fragment"))
        for index, exporter, port, time, fragment in zip(
            indices.tolist(), format_addresses(packets, "src"), *columns, strict=True
        ):
            arrival = time / layout.SECOND
            if not fragment:
                yield Datagram(exporter, port, arrival, block.payload(index))
            elif datagram := self._reassemble(block, index, exporter, arrival):
                yield Datagram(
                    exporter, int.from_bytes(datagram[:2]), arrival, datagram[_UDP_HEADER_BYTES:]
                )

    def _reassemble(
        self, block: PacketBlock, index: int, exporter: str, now: float
    ) -> bytes | None:
        """Return the UDP datagram, including its header, if fragment `index` completes it."""
        packet = block.packets[index]
        start = int(packet["ip"])
        end = min(start + packet["ip_length"], packet["frame"] + packet["captured"])
        start += 4 * int(block.data[start] & 15) if packet["version"] == 4 else _IPV6_HEADER_BYTES
        datagram_id = int(packet["datagram"])
        start_time, fragments = self._fragments.pop(exporter, datagram_id) or (now, {})
        is_expired = now - start_time > FRAGMENT_TIMEOUT_NS / layout.SECOND
        if is_expired or len(fragments) > _MAX_FRAGMENT_COUNT:  # its ID has been reused
            self._count_incomplete()
            start_time, fragments = now, {}
        fragments[int(packet["fragment_offset"])] = block.data[start:end].tobytes()
        datagram = b""
        while fragment := fragments.get(len(datagram)):
            datagram += fragment
        if len(datagram) >= max(_UDP_HEADER_BYTES, int.from_bytes(datagram[4:6])):
            return datagram
        size = sum(len(fragment) + _FRAGMENT_OVERHEAD_BYTES for fragment in fragments.values())
        self._fragments.put(exporter, datagram_id, (start_time, fragments), size)
        return None

    def _count_incomplete(self, *_: object) -> None:
        self._incomplete_count += 1
