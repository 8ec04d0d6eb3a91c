"""The time that a log covers, and how times are written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

# No real log predates 1980: earlier times count from the start of a capture.
RELATIVE_BEFORE = datetime(1980, 1, 1, tzinfo=UTC).timestamp()
TIMELINE_BINS = 96
# Even an idle machine sends something every half hour. In a longer gap, it or the sensor was off.
MAX_IDLE_GAP_SECONDS = 1800.0
_OUTLIER_GAP_SECONDS, _MAX_OUTLIER_SHARE, _MAX_SMALL_LOG_OUTLIERS = 86400.0, 0.01, 5


@dataclass(frozen=True)
class Period:
    """First and last flow start, in seconds since 1970 or since the capture began."""

    start: float
    end: float
    observed: float  # seconds, without the gaps in which the sensor recorded nothing
    strays: int = 0  # records whose times lie far outside it

    @property
    def relative(self) -> bool:
        return self.start < RELATIVE_BEFORE

    def clock(self, seconds: float) -> str:
        """Format a time as "2011-08-16 10:01:46 UTC", or "+2d 03:04:05" in a relative log."""
        if not self.relative:
            return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
        days, remainder = divmod(int(seconds), 86400)
        time = f"{remainder // 3600:02}:{remainder // 60 % 60:02}:{remainder % 60:02}"
        return f"+{days}d {time}" if days else f"+{time}"

    @classmethod
    def from_time_ranges(cls, ranges: pl.DataFrame, since: float = -math.inf) -> Period:
        """Build it from `merge_time_ranges` rows, without a few outliers far from all the rest."""
        minutes, records = merge_time_ranges(ranges), pl.col("count")
        is_after_gap = pl.col("first") - pl.col("end").cum_max().shift() > _OUTLIER_GAP_SECONDS
        minutes = minutes.with_columns(run=is_after_gap.fill_null(False).cum_sum())
        total = int(minutes["count"].sum())
        max_outliers = max(total * _MAX_OUTLIER_SHARE, min(total / 10, _MAX_SMALL_LOG_OUTLIERS))
        core = minutes.filter(
            records.cum_sum() > max_outliers, records.cum_sum(reverse=True) > max_outliers
        )
        # A sensor that is on now and then leaves gaps too, but none longer than all the rest.
        max_distance = max(core["last"][-1] - core["first"][0], _OUTLIER_GAP_SECONDS)
        near = pl.max("end").over("run") >= core["first"][0] - max_distance
        near &= pl.min("first").over("run") <= core["last"][-1] + max_distance
        inliers = minutes.filter(near)
        starts = inliers.select("first", "last").to_numpy().ravel().clip(since)
        observed = float(np.diff(starts).clip(max=MAX_IDLE_GAP_SECONDS).sum())
        return cls(
            float(starts[0]), float(starts[-1]), observed, total - int(inliers["count"].sum())
        )

    def clip_outliers(self, *columns: str) -> list[pl.Expr]:
        """Move the times in `columns` that are far outside the period to its nearer end."""
        near = (self.start - _OUTLIER_GAP_SECONDS, self.end + _OUTLIER_GAP_SECONDS)
        is_outlier = (pl.col("end") < near[0]) | (pl.col(columns[0]) > near[1])
        return [
            pl.when(is_outlier).then(pl.col(name).clip(self.start, self.end)).otherwise(name)
            for name in columns
        ]

    def get_bin(self, seconds: pl.Expr, bins: int = TIMELINE_BINS) -> pl.Expr:
        """Return the index of the period's equal bin that a time falls in."""
        position = (seconds - self.start) * (bins / max(self.end - self.start, 1e-6))
        return position.cast(pl.Int64).clip(0, bins - 1)


def merge_time_ranges(ranges: pl.DataFrame) -> pl.DataFrame:
    """Merge rows of `first` and `last` start, `end` and `count` by the minute of `first`."""
    minutes = ranges.group_by(minute=(pl.col("first") // 60).cast(pl.Int64))
    rows = minutes.agg(pl.min("first"), pl.max("last", "end"), pl.sum("count"))
    return rows.sort("minute").drop("minute")


def build_timeline(bins: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
    """Return all TIMELINE_BINS counts, from those of the bins that are not empty."""
    totals = [0] * TIMELINE_BINS  # not NumPy, which would yield to other threads for each finding
    for position, count in zip(bins, counts, strict=True):
        totals[position] += count
    return tuple(map(int, totals))
