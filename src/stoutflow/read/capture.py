"""Packet captures. The meter, and with it Numba, is imported only when one is read."""

from collections.abc import Iterator
from typing import Protocol

import polars as pl

from stoutflow.files.streams import Stream
from stoutflow.flows.ledger import Ledger, ReadContext, Source
from stoutflow.meter.frames import (
    ClientPackets,
    build_mac_observations,
    get_framing,
    select_client_packets,
)
from stoutflow.meter.layout import PacketBlock, is_capture
lazy from stoutflow.meter.messages import MessageExtractor
lazy from stoutflow.meter.meter import CHUNK_ROWS, TapPool
lazy from stoutflow.meter.names import NameExtractor
lazy from stoutflow.meter.netflow.capture import ExportCaptureDecoder, detect_exports
lazy from stoutflow.meter.packets import (
    add_outer_packets,
    count_skipped_packets,
    peek_first_timestamp,
    prefetch_packets,
)
lazy from stoutflow.meter.windows import WindowsExtractor

_OPENING_BLOCK_COUNT = 64  # blocks whose MAC addresses are converted in one call


class EventExtractor(Protocol):
    """Passes batches of EVENT_SCHEMA to the function that it was created with."""

    def add(self, block: PacketBlock) -> None: ...

    def flush(self) -> None: ...


class CaptureReader:
    """Meters all the captures of a run, and extracts their events if the context asks for them."""

    name = "capture"

    def __init__(self) -> None:
        self.has_pending_records = False
        self._extractors: list[EventExtractor] = []
        self._events: list[pl.DataFrame] = []
        self._openings: list[ClientPackets] = []
        self._taps: TapPool | None = None
        self._exports: ExportCaptureDecoder | None = None
        self._ledger = Ledger()

    def matches(self, head: bytes) -> bool:
        return is_capture(head)

    def read(
        self, stream: Stream, context: ReadContext, source: Source
    ) -> Iterator[pl.DataFrame | None]:
        """A capture of mostly export datagrams yields their flows, and sets `source.format`."""
        # Peeking would block on a live pipe.
        start = peek_first_timestamp(stream) if self._taps and not stream.piped else 0
        self._taps = self._taps or TapPool()
        tap = self._taps.assign_tap(start)
        self._ledger, self.has_pending_records, meter = context.ledger, False, tap.meter
        yield from self._taps.trim(context.ledger)
        has_exports, blocks = detect_exports(stream, prefetch_packets(stream, tap.detector))
        if has_exports:
            source.format = "NetFlow capture"
        for block in blocks:
            count_skipped_packets(block, context)
            tap.last_time = int(block.packets["time"][-1])
            if has_exports:
                self._exports = self._exports or ExportCaptureDecoder()
                records, block = self._exports.read(block, context)
                yield records
                if not len(block.packets):
                    continue
            if context.names:
                self._extract_events(block)
                self._emit_events(context, flush=stream.paused)
            context.ledger.framing |= get_framing(block)
            self.has_pending_records = self.has_pending_records or bool(block.has_valid_ip.any())
            meter.add(add_outer_packets(block, tap.tunnel_detector))
            if paused := stream.paused:
                meter.expire(tap.last_time)
            if paused or meter.ended_count >= CHUNK_ROWS // 2:
                yield from tap.take()
            yield None

    def _extract_events(self, block: PacketBlock) -> None:
        self._openings.append(select_client_packets(block))
        self._extractors = self._extractors or [
            NameExtractor(self._events.append),
            WindowsExtractor(self._events.append),
            MessageExtractor(self._events.append),
        ]
        for extractor in self._extractors:
            extractor.add(block)

    def _emit_events(self, context: ReadContext, *, flush: bool) -> None:
        for extractor in self._extractors if flush else ():
            extractor.flush()
        if self._openings and (flush or len(self._openings) >= _OPENING_BLOCK_COUNT):
            self._events.append(build_mac_observations(self._openings))
            self._openings.clear()
        context.events += self._events
        self._events.clear()

    def finish(self, context: ReadContext) -> Iterator[pl.DataFrame]:
        self._emit_events(context, flush=True)
        if self._exports:
            self._exports.finish(self._ledger)
        if self._taps:
            yield from self._taps.finish(self._ledger)
