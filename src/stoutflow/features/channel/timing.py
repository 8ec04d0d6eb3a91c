"""Timing of single flows: presence, concurrency with other traffic, and periodicity."""

import math

import numpy as np
import polars as pl

from stoutflow.flows.hostnames import CLOCK_TOLERANCE_SECONDS
from stoutflow.flows.sorting import Runs, is_value_change, sort_by_keys

_CONCURRENT_SECONDS = 3.0  # within which a page's other requests start
_CONTROL_SHIFT_SECONDS = 47.0  # preserves the host's rate of flows, but is no program's period
# Half-widths, in log seconds, of the bands around the median gap: a timer, a sleep between
# requests, moderate jitter, and a sleep drawn from half to one and a half times its mean.
_BANDS = (0.04, 0.15, 0.35, 0.7)
_SIZE_TOLERANCE = 0.1  # a request within this share of the median has the same size
# The share of exponential gaps that falls in each band around their median.
_BAND_CHANCES = np.array([2 ** -math.exp(-band) - 2 ** -math.exp(band) for band in _BANDS])
_MIN_LOG_LIKELIHOOD = 3  # about one chance in twenty
_MIN_REGULARITY = 0.3
MIN_GAP_COUNT = 4
PERIODICITY_COLUMNS = ("time", "duration", "src_port", "sent", "received", "failed")


def measure_presence(flows: pl.DataFrame, **max_gaps: float | str) -> pl.DataFrame:
    """Return each `group`'s `contacts`, and its seconds of presence for each of `max_gaps`.

    Presence is the time in which a connection was open, or had been within the gap, which is a
    number of seconds or a column. It needs no periodicity, and cannot fall when a flow is longer.
    """
    rows = sort_by_keys(flows, "group", "time")
    groups, times = Runs(rows, "group"), rows["time"].to_numpy()
    # Complex numbers compare by their real part first, which restarts the maximum in each group.
    keyed_ends = np.empty(rows.height, np.complex128)
    keyed_ends.real = np.repeat(np.arange(len(groups.starts)), groups.lengths)
    keyed_ends.imag = ends = times + rows["duration"].to_numpy()
    previous_ends = np.roll(np.maximum.accumulate(keyed_ends).imag, 1)
    previous_ends[groups.starts] = times[groups.starts]
    idle_seconds = (times - previous_ends).clip(0)
    open_seconds = (ends - np.maximum(times, previous_ends)).clip(0)
    is_contact = np.diff(times // CLOCK_TOLERANCE_SECONDS, prepend=0) != 0
    is_contact[groups.starts] = True
    totals = {"contacts": is_contact.astype(np.int64)}
    if "requests" in rows:
        totals["contacts"] += rows["requests"].fill_null(1).to_numpy().astype(np.int64) - 1
    for name, gap in max_gaps.items():
        max_gap = rows[gap].to_numpy() if isinstance(gap, str) else gap
        totals[name] = open_seconds + np.minimum(idle_seconds, max_gap)
    return groups.first("group").with_columns(
        pl.Series(name, np.add.reduceat(values, groups.starts)) for name, values in totals.items()
    )


def measure_concurrency(flows: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """Return each `group`'s `concurrency`: how far beyond chance its flows start with `others`.

    Only flows of the same `client` are compared.
    """
    times = pl.concat(rows["time"] for rows in (flows, others)).to_numpy()
    # Clients get disjoint ranges of one integer axis, so a single binary search serves them all.
    margin = 2 * (_CONTROL_SHIFT_SECONDS + _CONCURRENT_SECONDS)
    clients = pl.concat(rows["client"] for rows in (flows, others)).to_numpy()
    distinct_clients = flows["client"].unique().sort().to_numpy()
    indices = distinct_clients.searchsorted(clients)
    is_known = distinct_clients.take(indices, mode="clip") == clients
    stride = np.ptp(times) + margin
    ticks_per_second = min(1e6, 2**61 / (stride * (len(distinct_clients) + 1)))
    ticks = ((times - times.min()) * ticks_per_second).round().astype(np.int64)
    ticks += indices * int(stride * ticks_per_second)
    other_ticks = np.append(np.sort(ticks[flows.height :][is_known[flows.height :]]), 2**62)

    def is_concurrent(shift_seconds: float) -> pl.Series:
        starts = ticks[: flows.height] + int(shift_seconds * ticks_per_second)
        tolerance = int(_CONCURRENT_SECONDS * ticks_per_second)
        return pl.Series(
            other_ticks[other_ticks.searchsorted(starts - tolerance)] <= starts + tolerance
        )

    shares = flows.select(
        "group", observed=is_concurrent(0), chance=is_concurrent(_CONTROL_SHIFT_SECONDS)
    )
    excess = (pl.col("observed") - pl.col("chance")) / (1.01 - pl.col("chance"))
    return shares.group_by("group").mean().select("group", concurrency=excess.clip(0))


def measure_periodicity(flows: pl.DataFrame, burst_seconds: float) -> pl.DataFrame | None:
    """Describe each periodic `series` and `window` of `flows`, sorted by series and time.

    Flows less than `burst_seconds` apart are one contact, which merges retries and parallel
    connections. `log_likelihood` is the ratio for the gaps' best band against a Poisson process;
    `regularity` scales that band's share from chance to 1. None means that none is periodic.
    """
    gap, is_run_start = pl.col("time").diff(), pl.col("is_run_start")
    # An exporter that splits long flows starts a segment as soon as the previous one ends.
    is_segment = ~is_value_change("src_port") & pl.col("src_port").is_not_null()
    is_segment &= gap <= 1.1 * pl.col("duration").shift()
    contacts = (
        flows.with_columns(is_run_start=is_value_change("series") | is_value_change("window"))
        .filter(is_run_start | ((gap >= burst_seconds) & ~is_segment.fill_null(False)))
        .with_columns(gap=pl.when(~is_run_start).then(gap), run=is_run_start.cum_sum())
    )
    run_lengths = Runs(contacts, "run").lengths
    contacts = contacts.select("series", "run", "gap", "sent", "received", "failed")
    contacts = contacts.filter(pl.Series(np.repeat(run_lengths > MIN_GAP_COUNT, run_lengths)))
    if contacts.is_empty() or (contacts := _select_periodic(contacts, burst_seconds)).is_empty():
        return None
    gap, period, size = pl.col("gap"), pl.col("period"), pl.col("size")
    size_key = 2 * pl.col("run") + pl.col("failed")
    contacts = contacts.with_columns(size=pl.median("sent").over(size_key)).with_columns(
        # One missed contact does not end a beacon; a longer idle gap is not covered.
        covered=gap.clip(upper_bound=3 * period),
        same_size=((pl.col("sent") - size).abs() <= _SIZE_TOLERANCE * size) & (size > 0),
        jitter=(gap / period).log().abs(),
    )
    windows = contacts.group_by("run").agg(
        pl.first("series", "period", "log_likelihood", "regularity"),
        pl.mean("same_size", "failed"),
        pl.sum("covered"),
        pl.median("size", "received", "jitter"),
        contacts=pl.len(),
    )
    return windows.sort("run").drop("run")


def _select_periodic(contacts: pl.DataFrame, burst_seconds: float) -> pl.DataFrame:
    """Select the periodic runs' contacts, and add `period`, `log_likelihood` and `regularity`."""
    runs, gaps = Runs(contacts, "run"), contacts["gap"].to_numpy()  # NaN at each run's start
    periods = contacts.group_by("run").agg(pl.median("gap")).sort("run")["gap"].to_numpy()
    # No gap is below `burst_seconds`, which alone would make random contacts look regular.
    ratios = (gaps - burst_seconds) / np.repeat(periods - burst_seconds + 1e-9, runs.lengths)
    deviations = np.abs(np.log(ratios.clip(1e-300)))
    counts = [np.add.reduceat(deviations <= band, runs.starts, dtype=np.int32) for band in _BANDS]
    shares, chances = np.array(counts) / (runs.lengths - 1), _BAND_CHANCES[:, None]
    clipped = shares.clip(chances, 1 - 1e-9)
    divergences = clipped * np.log(clipped / chances)
    divergences += (1 - clipped) * np.log((1 - clipped) / (1 - chances))
    log_likelihoods = divergences.max(axis=0) * (runs.lengths - 2)
    regularities = ((shares - chances) / (1 - chances)).clip(0, 1).max(axis=0)
    is_periodic = (log_likelihoods >= _MIN_LOG_LIKELIHOOD) & (regularities >= _MIN_REGULARITY)
    columns = {"period": periods, "log_likelihood": log_likelihoods, "regularity": regularities}
    return contacts.filter(pl.Series(np.repeat(is_periodic, runs.lengths))).with_columns(
        pl.Series(name, np.repeat(values, runs.lengths * is_periodic))
        for name, values in columns.items()
    )
