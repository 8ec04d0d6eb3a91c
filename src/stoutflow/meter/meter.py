"""The flow meter: aggregates packets into records, in bounded memory."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from stoutflow.flows.ledger import Ledger
from stoutflow.meter.duplicates import DuplicateDetector
from stoutflow.meter.layout import DECODED, FIRST_OF_TUNNEL, LATER_FRAGMENT, PACKET, SECOND, Rows
from stoutflow.meter.table import FLOW, build_records, index_flows, update_flows

MAX_FLOW_COUNT = 1 << 19  # 64 MB
CHUNK_ROWS = 1 << 16
# A packet that is out of time order by at most this much still finds its flow.
MAX_REORDERING_NS = 10 * SECOND
FRAGMENT_TIMEOUT_NS = 30 * SECOND  # Linux's reassembly timeout
MAX_FRAGMENT_COUNT = 1 << 14  # for first fragments, and again for pending later ones
_MAX_TIME_NS = (1 << 63) - 1


class Meter:
    """`add` packets, `take` the records of ended flows, and `finish` at the end of the input."""

    def __init__(self, max_flows: int = MAX_FLOW_COUNT) -> None:
        self.evicted_count = 0  # flows ended early because the table was full
        self.ended_count = 0  # the number of records that `take` would yield
        self._fragments = _FragmentTracker()
        self._flows = np.zeros(max_flows * FLOW.itemsize, np.uint8).view(FLOW)
        self._index = np.zeros(2 << (max_flows - 1).bit_length(), np.int32)
        # Secret, so that no sender can construct hash collisions. No result depends on it.
        self._seed = secrets.randbits(63)
        self._flow_count = self._packets_since_expiry = self._time = 0
        self._ended: list[Rows] = []

    def add(self, packets: Rows) -> None:
        """Add `packets` to their flows, ignoring those whose status is not DECODED."""
        times = packets["time"][packets["status"] == DECODED]
        if not len(times):
            return
        self._update_flows(self._fragments.assign_ports(packets))
        # The median, so that a few wrong timestamps cannot expire every flow.
        times.partition(len(times) // 2)
        self._time = int(times[len(times) // 2])
        self._packets_since_expiry += len(times)
        # Expiry visits every open flow, so its cost is amortized over many more packets.
        if self._packets_since_expiry > max(CHUNK_ROWS, 8 * self._flow_count):
            self.expire(self._time)

    def expire(self, now: int) -> None:
        """End the flows that have timed out by `now`, in nanoseconds of capture time."""
        self._update_flows(self._fragments.expire(now))
        self._end_flows(self._flows["deadline"][: self._flow_count] < now - MAX_REORDERING_NS)
        self._packets_since_expiry = 0

    def take(self) -> Iterator[pl.DataFrame]:
        """Yield the flows that have ended since the last call, in RECORD_SCHEMA."""
        if self._ended:
            flows = np.concatenate([rows.view(np.uint8) for rows in self._ended]).view(FLOW)
            self._ended, self.ended_count = [], 0
            for start in range(0, len(flows), CHUNK_ROWS):
                yield build_records(flows[start : start + CHUNK_ROWS])

    def finish(self, ledger: Ledger | None = None) -> Iterator[pl.DataFrame]:
        """End and yield all flows. `ledger` gets the dropped fragments and the evictions."""
        self.expire(_MAX_TIME_NS)
        ledger = ledger or Ledger()
        reason = "packet is a later fragment of a tunnelled packet, which was counted whole"
        ledger.skip(reason, self._fragments.tunnel_fragment_count, damaged=False)
        if self.evicted_count:
            ledger.warn(
                f"too many flows were open at once, so {self.evicted_count:,} were ended early: "
                "no packet is lost, but a UDP flow may count as two"
            )
        if count := self._fragments.evicted_count:
            ledger.warn(
                f"too many datagrams were in fragments at once, so {count:,} "
                "fragments were let go early: no packet is lost, but some may lack ports"
            )
        return self.take()

    def _update_flows(self, packets: Rows) -> None:
        batch_size = max(1, len(self._flows) // 4)
        for start in range(0, len(packets), batch_size):
            batch = packets[start : start + batch_size]
            if self._flow_count + len(batch) > len(self._flows):
                self._free_rows(self._flow_count + batch_size - len(self._flows))
            self._flow_count = update_flows(
                batch, self._flows, self._flow_count, self._index, self._seed
            )

    def _free_rows(self, min_count: int) -> None:
        """End the expired flows, then those with the earliest deadlines, up to `min_count`."""
        deadlines = self._flows["deadline"][: self._flow_count]
        is_ended = deadlines < self._time - MAX_REORDERING_NS
        if (expired_count := int(is_ended.sum())) < min_count:
            is_ended[np.argpartition(deadlines, min_count - 1)[:min_count]] = True
            self.evicted_count += min_count - expired_count
        self._end_flows(is_ended)

    def _end_flows(self, is_ended: np.ndarray) -> None:
        if not is_ended.any():
            return
        flows = self._flows[: self._flow_count]
        self._ended.append(ended := flows.compress(is_ended))
        self.ended_count += len(ended)
        self._flow_count -= len(ended)
        # As plain bytes, because NumPy copies structured rows field by field.
        retained = flows.compress(~is_ended).view(np.uint8)
        flows.view(np.uint8)[: len(retained)] = retained
        flows.view(np.uint8)[len(retained) :] = 0
        self._index.fill(0)
        index_flows(self._flows[: self._flow_count], self._index)


class _FragmentTracker:
    """Gives later fragments the ports of their first fragment, in either order of arrival.

    Nothing is reassembled: each fragment counts as a packet of its flow.
    """

    def __init__(self) -> None:
        self.evicted_count = 0  # fragments released early because the table was full
        self.tunnel_fragment_count = 0  # dropped: the first had the whole inner packet's length
        self._first: Rows = np.zeros(0, PACKET)
        self._pending: Rows = np.zeros(0, PACKET)

    def assign_ports(self, packets: Rows) -> Rows:
        """Return `packets` without unmatched later fragments, and with newly matched ones."""
        if not packets["fragment"].any():
            return packets
        packets = np.concatenate([self._pending, packets], dtype=PACKET)
        is_later = packets["fragment"] == LATER_FRAGMENT
        new_first = packets.compress((packets["fragment"] > 0) & ~is_later)
        self._first = np.concatenate([self._first, new_first], dtype=PACKET)
        later = np.flatnonzero(is_later & (packets["status"] == DECODED))
        is_matched, first = self._match_first_fragments(packets.take(later))
        matched, unmatched = later[is_matched], later[~is_matched]
        for name in ("proto", "src_port", "dst_port"):
            packets[name][matched] = first[name]
        tunnelled = matched[first["fragment"] == FIRST_OF_TUNNEL]
        self.tunnel_fragment_count += len(tunnelled)
        pending, retained = unmatched[-MAX_FRAGMENT_COUNT:], self._first[-MAX_FRAGMENT_COUNT:]
        self.evicted_count += len(unmatched) - len(pending) + len(self._first) - len(retained)
        self._pending, self._first = packets.take(pending), retained
        return np.delete(packets, np.concatenate([pending, tunnelled]))

    def expire(self, now: int) -> Rows:
        """Return the timed-out fragments whose first fragment is missing. They have no ports."""
        self._first = self._first.compress(self._first["time"] >= now - FRAGMENT_TIMEOUT_NS)
        pending, is_expired = self._pending, self._pending["time"] < now - FRAGMENT_TIMEOUT_NS
        self._pending = pending.compress(~is_expired)
        return pending.compress(is_expired)

    def _match_first_fragments(self, later: Rows) -> tuple[np.ndarray, Rows]:
        """Return a mask over `later`, and the matches: the nearest in time, as IDs are reused."""
        if not (count := len(self._first)):
            return np.zeros(len(later), bool), self._first
        ids, times = (np.concatenate([self._first[f], later[f]]) for f in ("datagram", "time"))
        order = np.lexsort((times, ids))
        sorted_first, ranks = order[order < count], np.empty_like(order)
        ranks[order] = np.cumsum(order < count)
        neighbors = sorted_first[np.clip([ranks[count:] - 1, ranks[count:]], 0, count - 1)]
        gaps = abs(times[neighbors] - times[count:])
        gaps[ids[neighbors] != ids[count:]] = 2 * FRAGMENT_TIMEOUT_NS
        is_matched = gaps.min(axis=0) <= FRAGMENT_TIMEOUT_NS
        return is_matched, self._first.take(np.where(gaps[0] <= gaps[1], *neighbors)[is_matched])


_MAX_OPEN_TAP_COUNT = 16  # each has a flow table


@dataclass
class Tap:
    """The state of files that are consecutive in time, so that a connection may span them."""

    number: int
    last_time: int = 0  # the timestamp of its latest packet
    meter: Meter = field(default_factory=Meter)
    detector: DuplicateDetector = field(default_factory=DuplicateDetector)
    tunnel_detector: DuplicateDetector = field(default_factory=DuplicateDetector)

    def take(self) -> Iterator[pl.DataFrame]:
        return self.set_observer(self.meter.take())

    def set_observer(self, chunks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Joining counts a flow once even if several observers have recorded it."""
        observer = pl.lit(self.number or None, pl.UInt32)
        return (records.with_columns(observer=observer) for records in chunks)


class TapPool:
    """Assigns capture files to taps, so that simultaneous recordings are metered separately."""

    def __init__(self) -> None:
        self._taps: list[Tap] = []

    def assign_tap(self, start: int) -> Tap:
        """Return the first tap that ended at most a second after `start`, or else a new one."""
        if not (tap := next((t for t in self._taps if t.last_time <= start + SECOND), None)):
            self._taps.append(tap := Tap(self._taps[-1].number + 1 if self._taps else 0))
        return tap

    def finish(self, ledger: Ledger, retained_count: int = 0) -> Iterator[pl.DataFrame]:
        """Close all taps but the latest `retained_count`, and yield their records."""
        while len(self._taps) > retained_count:
            tap = self._taps.pop(0)
            yield from tap.set_observer(tap.meter.finish(ledger))

    def trim(self, ledger: Ledger) -> Iterator[pl.DataFrame]:
        return self.finish(ledger, _MAX_OPEN_TAP_COUNT)
