"""Timestamp parsing: Unix epoch numbers, or year-first dates with or without a time zone."""

import re
from datetime import UTC, datetime, timedelta

import polars as pl

from stoutflow.flows.schema import TIME
from stoutflow.read.columns import (
    RESAVE_HINT,
    RawColumns,
    matches_majority,
    select_where,
    strip_unset,
)

# One day before the epoch, since a relative log may be read in a time zone east of UTC.
MIN_TIME = datetime(1969, 12, 31, tzinfo=UTC)
MAX_TIME = datetime(2107, 1, 1, tzinfo=UTC)  # where 32-bit seconds end
MIN_EPOCH_MILLISECONDS = 1e11  # as seconds this is the year 5138; as milliseconds, 1973

_DAY_NUMBERS = (35_000, 60_000)  # the years 1995 to 2064, as a spreadsheet stores them
_DATE = r"^(\d{4})[-/](\d\d?)[-/](\d\d?)[T .]"
_FIXED_LAYOUT = re.compile(
    r"\d{4}([-/])\d\d\1\d\d([T ])\d\d:\d\d:\d\d(?:\.(\d{3}|\d{6}|\d{9}))?(Z|[+-][01]\d:?[0-5]\d)?",
    re.ASCII,
)
_NUMBER = r"^[\d.,]+([eE]\+?\d+)?$"
# Patterns that make a whole column unusable, with the error message for each.
_CAUSE_BY_UNUSABLE_PATTERN = {
    r"^X+\.X+$": "the times are masked: use the log as Zeek wrote it",
    r"^\d\d?:\d\d:\d\d([.,]\d+)?$": "the times have no date: from Argus, export with `ra -u`",
    r"^\d\d[/-]\d\d[ .]\d\d:": "the times have no year: from Argus, export with `ra -u`",
    r"^\d\d?[/.-]\d\d?[/.-]\d{2,4}\b": f"day and month cannot be told apart, and {RESAVE_HINT}",
    r"^\d([.,]\d{1,7})?E\+\d\d$|^\d\d?:\d\d([.,]\d)?$|^\d{4}\D\d\d?\D\d\d?( \d\d?:\d\d)?$"
    r"|\p{L}{3}.*\d{4}$|\p{L}{3}\D+\d+ \d\d?:": f"the exact times are lost, and {RESAVE_HINT}",
}


def read_times(columns: RawColumns, *names: str, dated: bool = False) -> pl.Series:
    """Read UTC times. Skip rows without one, and raise InputError if the column is unusable.

    `dated` means that the exporter may write dates, which a spreadsheet can turn into day numbers.
    """
    texts = columns.get_raw(*names)
    sample = strip_unset(texts.filter(columns.usable).head(200)).drop_nulls()
    is_plain = sample.str.contains(r"^\d+\.\d+$").all()
    for pattern, cause in () if is_plain else _CAUSE_BY_UNUSABLE_PATTERN.items():
        if matches_majority(sample, pattern):
            columns.raise_input_error(
                strip_unset(texts).str.contains(pattern), strip_unset(texts), cause
            )
    primary, fallback = (
        (_parse_epochs, _parse_dates)
        if matches_majority(sample, _NUMBER)
        else (_parse_dates, _parse_epochs)
    )
    times = primary(columns, texts)
    if times.has_nulls() and fallback is _parse_dates:
        times = times.fill_null(fallback(columns, select_where(times.is_null(), texts)))
    elif times.has_nulls():  # among dates, a small number is malformed, not a time in 1970
        times = times.fill_null(fallback(columns, texts.str.extract(r"^\d{10}(\.\d+)?$", 0)))
    columns.reject(~times.is_between(MIN_TIME, MAX_TIME).fill_null(False), "bad time", texts)
    if dated and primary is _parse_epochs and _are_day_numbers(times.filter(columns.usable)):
        columns.raise_input_error(
            columns.usable, texts, f"these are day numbers, and {RESAVE_HINT}"
        )
    return times


def parse_times(columns: RawColumns, texts: pl.Series) -> pl.Series:
    """Return null for invalid times, without skipping rows or raising."""
    is_numeric = texts.str.contains(r"^[0-9]{9,19}(\.[0-9]+)?$")
    if is_numeric.all():
        return _parse_epochs(columns, texts)
    times = _parse_dates(columns, select_where(~is_numeric, texts))
    return (
        times.fill_null(_parse_epochs(columns, select_where(is_numeric, texts)))
        if is_numeric.any()
        else times
    )


def read_milliseconds(columns: RawColumns, name: str) -> pl.Series:
    """Read integer milliseconds since the Unix epoch."""
    return (
        columns.read_count(name, max_value=int(MAX_TIME.timestamp()) * 1000, description="time")
        * 1000
    ).cast(TIME)


def _are_day_numbers(times: pl.Series) -> bool:
    # A relative log has these numbers too, but does not stay within one minute.
    seconds = times.dt.epoch("s")
    return seconds.is_between(*_DAY_NUMBERS).all() and 0 < seconds.n_unique() < 60


def _parse_epochs(columns: RawColumns, texts: pl.Series) -> pl.Series:
    numbers, _ = columns.parse_decimals(texts)
    micros = numbers * 1e6
    for _ in ("ms", "us", "ns"):  # no two units give a time in range for one number
        if (is_finer_unit := micros >= MIN_EPOCH_MILLISECONDS * 1e6).any():
            micros = select_where(is_finer_unit, micros / 1e3, micros)
    return select_where(numbers >= 0, micros).round().cast(pl.Int64, strict=False).cast(TIME)


def _parse_dates(columns: RawColumns, texts: pl.Series) -> pl.Series:
    times = _parse_fixed_layout(columns, texts)
    if times.null_count() > texts.null_count():
        unparsed = strip_unset(select_where(times.is_null(), texts)).str.replace(
            ",", ".", literal=True
        )
        unparsed = unparsed.str.replace(_DATE, "$1-$2-$3 ").str.replace(r"\s*UTC$", "Z")
        times = times.fill_null(
            localize_times(columns, _parse_layout(unparsed, "%Y-%m-%d %H:%M:%S%.f"))
        )
        times = times.fill_null(_parse_layout(unparsed, "%Y-%m-%d %H:%M:%S%.f%#z").cast(TIME))
    return times


def _parse_fixed_layout(columns: RawColumns, texts: pl.Series) -> pl.Series:
    """Parse with the first value's layout: most files have one, and it is six times faster."""
    match = _FIXED_LAYOUT.fullmatch(str(texts.drop_nulls().first()))
    if not match:
        return pl.Series(dtype=TIME).clear(len(texts))
    date_separator, time_separator, fraction, zone = match.groups("")
    fraction = fraction and f".%{len(fraction)}f"
    times = _parse_layout(
        texts, f"%Y{date_separator}%m{date_separator}%d{time_separator}%H:%M:%S{fraction}{zone}"
    )
    if not zone:
        return localize_times(columns, times)
    return times.cast(TIME) - (datetime.strptime(zone, "%z").utcoffset() or timedelta())


def _parse_layout(texts: pl.Series, layout: str) -> pl.Series:
    return texts.str.to_datetime(layout, time_unit="us", strict=False, cache=False)


def localize_times(columns: RawColumns, times: pl.Series) -> pl.Series:
    tz = columns.context.tz
    if tz is None:
        return times.cast(TIME)
    local = times.dt.replace_time_zone(tz, ambiguous="null", non_existent="null")
    if local.null_count() > times.null_count():
        columns.context.warn(
            f"some times fall in an hour that {tz} repeats or skips; "
            "they were read with the offset from before the clocks changed"
        )
        # Clocks shift by at most two hours, so the old offset applied three hours earlier.
        step = timedelta(hours=3)
        before = (times - step).dt.replace_time_zone(tz, ambiguous="earliest", non_existent="null")
        local = local.fill_null(before + step)
    return local.dt.convert_time_zone("UTC")
