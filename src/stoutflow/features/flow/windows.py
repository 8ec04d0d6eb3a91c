"""Compiled loops over sliding windows of sorted flows."""

import numpy as np
from numpy.typing import NDArray

from stoutflow.jit import njit

FloatArray = NDArray[np.float64]
KeyArray = NDArray[np.uint64]
IndexArray = NDArray[np.intp]

CONVERSATION_STATISTICS = (
    *("flows", "contacts", "slots", "span", "gap", "gap_spread", "short_gap", "failures", "alone"),
    *("same_size", "usual_sent", "usual_received"),
)
SLOT_SECONDS = 600.0  # coverage counts the slots of this length that contain a flow
_MIN_CONTACT_GAP_SECONDS = 5.0  # closer flows form one contact
_CONCURRENCY_SECONDS = 2.0  # a page's requests start within this interval
_MAX_DISTANCE_SECONDS = 600.0
_MAX_SAMPLE_SIZE = 64  # quantiles of longer sequences use an evenly spaced sample
GAP_STATISTICS = ("connections", "span", "longest_pause", "shortest_pause", "silent")
PERIODICITY_STATISTICS = (
    *("period", "jitter", "off_beat", "bunching", "batch"),
    *("typical_sent", "typical_received", "sent_repeats", "received_repeats"),
)
_SIZE_LOOKBACK_COUNT = 4  # a check-in may be several requests of different sizes
_SIZE_TOLERANCE = 0.02


@njit(cache=True, nogil=True, boundscheck=True)
def compute_concurrency(
    client: KeyArray, server: KeyArray, time: FloatArray, is_lookup: NDArray[np.bool_]
) -> tuple[FloatArray, FloatArray]:
    """Count each flow's concurrent flows to other servers, and the seconds to the nearest one.

    The flows are sorted by client and time. DNS lookups are excluded, because a program makes its
    own.
    """
    size = len(time)
    concurrent_counts, distances = np.zeros(size), np.full(size, _MAX_DISTANCE_SECONDS)
    for step in (1, -1):
        # The previous flow, and the last flow to a different server than that one.
        previous = previous_other = -1
        for index in range(size) if step == 1 else range(size - 1, -1, -1):
            if previous >= 0 and client[previous] != client[index]:
                previous = previous_other = -1
            is_other_server = previous >= 0 and server[previous] != server[index]
            neighbour = previous if is_other_server else previous_other
            if neighbour >= 0:
                distances[index] = min(distances[index], abs(time[index] - time[neighbour]))
            if not is_lookup[index]:
                previous_other, previous = neighbour, index
    cumulative_counts = np.concatenate((np.zeros(1), np.cumsum(~is_lookup).astype(np.float64)))
    low = high = 0
    for index in range(size):
        while client[low] != client[index] or time[low] < time[index] - _CONCURRENCY_SECONDS:
            low += 1
        while high < size and (
            high <= index
            or (client[high] == client[index] and time[high] <= time[index] + _CONCURRENCY_SECONDS)
        ):
            high += 1
        if distances[index] <= _CONCURRENCY_SECONDS:
            concurrent_counts[index] = cumulative_counts[high] - cumulative_counts[low]
    return concurrent_counts, distances


@njit(cache=True, nogil=True, boundscheck=True)
def compute_conversation_statistics(
    starts: IndexArray,
    key: NDArray[np.int64],
    time: FloatArray,
    failed: NDArray[np.bool_],
    concurrent_counts: FloatArray,
    sent: FloatArray,
    received: FloatArray,
) -> FloatArray:
    """Return CONVERSATION_STATISTICS for each run of one `key`, over it and the adjacent keys."""
    table = np.zeros((len(starts), len(CONVERSATION_STATISTICS)))
    ends = np.append(starts[1:], len(time))
    gaps, scratch = np.empty(len(time)), np.empty(_MAX_SAMPLE_SIZE)
    for run, first in enumerate(starts):
        low, high = first, ends[run]
        if low and key[low - 1] == key[first] - 1:
            low = starts[run - 1]
        if high < len(time) and key[high] == key[first] + 1:
            high = ends[run + 1]
        gap_count = failure_count = 0
        slot_count, isolated_count, contact_start = 1, int(concurrent_counts[low] == 0), time[low]
        median_sent = _estimate_quantile(sent[low:high], 0.5, scratch)
        same_size_count = 0
        for index in range(low, high):
            failure_count += failed[index]
            same_size_count += abs(sent[index] - median_sent) <= 0.05 * median_sent
            if index > low and time[index] - time[index - 1] >= _MIN_CONTACT_GAP_SECONDS:
                gaps[gap_count], contact_start = time[index] - contact_start, time[index]
                gap_count += 1
                isolated_count += concurrent_counts[index] == 0
            if index > low and time[index] // SLOT_SECONDS != time[index - 1] // SLOT_SECONDS:
                slot_count += 1
        flow_count, row = high - low, table[run]
        row[0], row[1], row[2] = flow_count, gap_count + 1, slot_count
        row[3] = time[high - 1] - time[low]
        row[4] = row[5] = row[6] = -1.0  # undefined with too few contacts
        if gap_count:
            row[4] = _estimate_quantile(gaps[:gap_count], 0.5, scratch)
            row[6] = _estimate_quantile(gaps[:gap_count], 0.2, scratch)
        if gap_count > 2:
            row[5] = _estimate_quantile(np.abs(gaps[:gap_count] - row[4]), 0.5, scratch) / row[4]
        row[7], row[8] = failure_count / flow_count, isolated_count / (gap_count + 1)
        row[9] = same_size_count / flow_count
        row[10], row[11] = median_sent, _estimate_quantile(received[low:high], 0.5, scratch)
    return table


@njit(cache=True, nogil=True, boundscheck=True)
def compute_gap_statistics(
    lows: IndexArray, highs: IndexArray, time: FloatArray, received: FloatArray
) -> FloatArray:
    """Return GAP_STATISTICS for each range of flows from `lows` to `highs`."""
    table = np.zeros((len(lows), len(GAP_STATISTICS)))
    for run in range(len(lows)):
        low, high, row = lows[run], highs[run], table[run]
        for index in range(low, high):
            row[0], row[1] = index - low + 1, time[index] - time[low]
            row[4] += received[index] == 0
            if index > low:
                gap = time[index] - time[index - 1]
                row[2], row[3] = max(row[2], gap), min(row[3], gap) if index > low + 1 else gap
    return table


@njit(cache=True, nogil=True, boundscheck=True)
def compute_periodicity_statistics(
    lows: IndexArray, highs: IndexArray, time: FloatArray, sent: FloatArray, received: FloatArray
) -> FloatArray:
    """Return PERIODICITY_STATISTICS for each range from `lows` to `highs`; -1 is undefined."""
    table = np.full((len(lows), len(PERIODICITY_STATISTICS)), -1.0)
    gaps, scratch = np.empty(len(time)), np.empty(_MAX_SAMPLE_SIZE)
    for run in range(len(lows)):
        low, high, row = lows[run], highs[run], table[run]
        if low == high:
            continue
        gap_count, contact_start = 0, time[low]
        for index in range(low + 1, high):
            if time[index] - time[index - 1] >= _MIN_CONTACT_GAP_SECONDS:
                gaps[gap_count], contact_start = time[index] - contact_start, time[index]
                gap_count += 1
        # Too few gaps count as irregular, so that a lower value always means more regular.
        row[1] = row[2] = row[3] = 1.0
        row[4] = (high - low) / (gap_count + 1)
        if gap_count:
            row[0] = _estimate_quantile(gaps[:gap_count], 0.5, scratch)
        if gap_count > 2:
            short_gap = _estimate_quantile(gaps[:gap_count], 0.2, scratch)
            row[2] = _compute_phase_dispersion(gaps[:gap_count], short_gap, row[0])
            span, elapsed, row[3] = contact_start - time[low], 0.0, 0.0
            for index in range(gap_count):
                elapsed += gaps[index]
                row[3] = max(row[3], abs(elapsed / span - (index + 1) / gap_count))
            deviation = _estimate_quantile(np.abs(gaps[:gap_count] - row[0]), 0.6, scratch)
            row[1] = min(deviation / row[0], 1.0)
        row[5] = _estimate_quantile(sent[low:high], 0.5, scratch)
        row[6] = _estimate_quantile(received[low:high], 0.5, scratch)
        row[7] = _compute_repeat_ratio(sent[low:high])
        row[8] = _compute_repeat_ratio(received[low:high])
    return table


@njit(cache=True, nogil=True, boundscheck=True)
def _compute_phase_dispersion(gaps: FloatArray, short_gap: float, median_gap: float) -> float:
    """Return 0 if all `gaps` are multiples of a period, as with skipped check-ins; 1 if random."""
    best = 0.0
    for period in (short_gap, short_gap / 2, median_gap):
        total, sample = 0.0, gaps[:: len(gaps) // _MAX_SAMPLE_SIZE + 1]
        for gap in sample:
            total += np.cos(2 * np.pi * gap / period) if gap > 0.75 * period else -1.0
        # The period is itself one of the gaps, so that match is discounted.
        best = max(best, (total - 1) / len(sample))
    return 1 - best


@njit(cache=True, nogil=True, boundscheck=True)
def _compute_repeat_ratio(sizes: FloatArray) -> float:
    repeat_count = 0
    for index in range(len(sizes)):
        for earlier in range(max(index - _SIZE_LOOKBACK_COUNT, 0), index):
            if abs(sizes[index] - sizes[earlier]) <= _SIZE_TOLERANCE * sizes[index]:
                repeat_count += 1
                break
    return repeat_count / len(sizes)


@njit(cache=True, nogil=True, boundscheck=True)
def _estimate_quantile(values: FloatArray, fraction: float, scratch: FloatArray) -> float:
    count = min(len(values), _MAX_SAMPLE_SIZE)
    for index in range(count):
        value, slot = values[index * len(values) // count], index
        while slot and scratch[slot - 1] > value:
            scratch[slot] = scratch[slot - 1]
            slot -= 1
        scratch[slot] = value
    return float(scratch[int(fraction * count)])
