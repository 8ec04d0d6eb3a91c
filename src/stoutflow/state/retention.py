"""Which time counts as the present in a state, and what is deleted when it grows old."""

import time
from collections import Counter
from dataclasses import dataclass

from stoutflow.errors import InputError
from stoutflow.state.aggregates import DAY, TIMING_KINDS, list_aggregates
from stoutflow.state.records import RECORD_KINDS
from stoutflow.state.store import StateStore

_DEFAULT_LIMITS = {"keep": 30.0 * DAY, "keep_summaries": 365.0 * DAY, "keep_size": 50e9}
_MAX_PAUSE_DAYS = 4  # a long weekend; after a longer gap the timestamps may be wrong
_MIN_DAY_SHARE, _MIN_RESUMED_SHARE = 0.05, 0.25  # of a typical day's rows


@dataclass(frozen=True)
class Retention:
    """Limits in seconds and bytes. One that was given once holds until it is changed."""

    keep: float | None = None  # records and events
    keep_summaries: float | None = None  # aggregates and findings
    keep_size: float | None = None

    def save(self, store: StateStore) -> None:
        for key, value in vars(self).items():
            if value is not None:
                if not value > 0:
                    raise InputError(f"--{key.replace('_', '-')} must be above 0")
                store.settings[key] = str(value)


@dataclass(frozen=True)
class Calendar:
    """The days that have traffic, as runs without a long pause, oldest first."""

    runs: list[list[int]]
    last_starts: dict[int, float]  # by day
    latest_run: list[int]  # the last with enough rows to be more than a wrong clock's

    @classmethod
    def from_store(cls, store: StateStore) -> Calendar | None:
        weights, last_starts = Counter[int](), dict[int, float]()
        for aggregate in list_aggregates(store):
            day = aggregate.day
            weights[day] += aggregate.summary.weight
            last_starts[day] = max(last_starts.get(day, 0), aggregate.summary.last)
        if not weights.total():
            return None
        typical_weight = _get_weighted_median(list(weights.values()))
        days = sorted(
            day for day, weight in weights.items() if weight >= _MIN_DAY_SHARE * typical_weight
        )
        runs: list[list[int]] = []
        for day in [day for day in days if day * DAY < time.time() + DAY] or days:
            if not runs or day - runs[-1][-1] > _MAX_PAUSE_DAYS + 1:
                runs.append([])
            runs[-1].append(day)
        min_weight = _MIN_RESUMED_SHARE * typical_weight
        plausible = [run for run in runs if sum(weights[day] for day in run) >= min_weight]
        return cls(runs, last_starts, (plausible or runs)[-1])

    @property
    def horizon(self) -> float:
        """Rows from this time on are too far ahead of the others to be current."""
        return (self.latest_run[-1] + _MAX_PAUSE_DAYS + 2) * DAY

    @property
    def now(self) -> float:
        """The last start of the latest day with traffic, or of the day that has begun after it."""
        day = self.latest_run[-1]
        return self.last_starts.get(day + 1, self.last_starts[day])


def apply_retention(store: StateStore) -> None:
    """Delete whole days, oldest first, but never the latest one or one with pending records.

    Age counts back from the latest traffic, so neither old logs nor a stopped sensor empty the
    state. Records age across a long pause only once traffic has continued for over a day after it.
    Aggregates age by days with traffic alone, so wrong timestamps cannot expire them.
    """
    if not (calendar := Calendar.from_store(store)):
        return
    limits = {key: float(store.settings.get(key, value)) for key, value in _DEFAULT_LIMITS.items()}
    confirmed = [run for run in calendar.runs if len(run) > 2] or calendar.runs[:1]
    today = confirmed[-1][-1]
    days = [day for run in calendar.runs for day in run]
    summary_days = int(-(-max(limits["keep"], limits["keep_summaries"]) // DAY))
    record_cutoff = min(today, int(today + 1 - limits["keep"] / DAY))
    summary_cutoff = min(record_cutoff, days[-summary_days]) if len(days) > summary_days else 0
    store.flush()
    excess_bytes = sum(file.size for file in store.files.values()) - limits["keep_size"]
    pending_days = {file.first // DAY for file in store.files.values() if file.status == "pending"}
    old_days = sorted({int(file.first // DAY) for file in store.files.values()} - pending_days)
    old_days = [day for day in old_days if day < calendar.latest_run[-1]]
    for is_summary, cutoff in ((False, record_cutoff), (True, summary_cutoff)):
        for day in old_days:
            if day >= cutoff and excess_bytes <= 0:
                break
            for file in [file for file in store.files.values() if file.first // DAY == day]:
                if is_summary or file.kind in (*RECORD_KINDS, *TIMING_KINDS):
                    excess_bytes -= file.size
                    store.increment_counter(
                        "evicted", file.rows * (file.kind == "flows" and day >= cutoff)
                    )
                    store.remove_file(file)
                elif file.kind != "leases":
                    store.set_status(file, "sealed")
            if is_summary:
                store.delete_history((day + 1) * DAY)


def _get_weighted_median(weights: list[int]) -> int:
    """Return the size of the day that holds the median row."""
    remaining = sum(weights) / 2
    for weight in sorted(weights):
        if (remaining := remaining - weight) <= 0:
            break
    return weight
