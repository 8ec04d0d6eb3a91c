"""Syslog headers (RFC 3164 and RFC 5424) and their timestamps."""

import time
from datetime import UTC, datetime, timedelta

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import TIME
from stoutflow.read.columns import RawColumns, select_where
from stoutflow.read.timestamps import MAX_TIME, MIN_TIME, localize_times, parse_times

_TIME = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?"
_DAY = r"[A-Z][a-z]{2} +[0-9]{1,2}"
_ISO = rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}T{_TIME}(?:Z|[+-][0-9]{{2}}:?[0-9]{{2}})?"
DATED_TIMESTAMP = rf"{_ISO}|{_DAY} [0-9]{{4}} {_TIME}|[0-9]{{2}}-[A-Z][a-z]{{2}}-[0-9]{{4}} {_TIME}"
YEARLESS_TIMESTAMP = rf"{_DAY} {_TIME}"
_PRIORITY = "(?:[0-9]+ )?<[0-9]{1,3}>"  # over TCP, an octet count may come first
_TOKEN = "[A-Za-z0-9_./-]+"
_TAG = rf"{_TOKEN}(?:\[[0-9]+\])?: "
_RFC_5424 = rf"{_PRIORITY}1 (?:[!-~]+ ){{5}}(?:-|(?:\[(?:[^\]\\]|\\.)*\])+) ?\x{{feff}}?"
_RFC_3164 = (
    rf"(?:{_PRIORITY}(?:1 )?)?(?:{DATED_TIMESTAMP}|{YEARLESS_TIMESTAMP}):? +"
    rf"(?:(?:{_TOKEN} ){{0,2}}?{_TAG}|{_TOKEN} {_TOKEN} [0-9-]+ - - |{_TOKEN} )?"
)
# A relay may prepend its own header to the sender's.
SYSLOG_HEADER = rf"^(?:{_RFC_5424}|{_RFC_3164}|{_PRIORITY}(?:{_TAG})?){{1,2}}(?:@cee: ?)?"


def split_syslog_headers(lines: pl.DataFrame) -> pl.DataFrame:
    """Move the syslog header from `text` to `header`, which otherwise keeps the envelope's time."""
    header = lines["text"].str.extract(SYSLOG_HEADER, 0)
    body = pl.col("text").str.slice(header.str.len_chars().fill_null(0))  # zero-copy
    envelope_time = lines.get_column("header", default=header.clear(1))
    return lines.with_columns(text=body, header=header.fill_null(envelope_time))


def extract_timestamps(headers: pl.Series) -> pl.Series:
    """Return the timestamp in each header, preferring one with a year."""
    timestamps = headers.str.extract(DATED_TIMESTAMP, 0)
    if timestamps.has_nulls():
        return timestamps.fill_null(headers.str.extract(YEARLESS_TIMESTAMP, 0))
    return timestamps


_MONTH_NAME_FORMATS = ("%b %e %Y %H:%M:%S%.f", "%d-%b-%Y %H:%M:%S%.f", "%d/%b/%Y:%H:%M:%S")
_LEAP_YEAR = 2000  # placeholder year, in which 29 February parses
_MAX_CLOCK_SKEW = timedelta(
    days=2
)  # how far a time zone or clock error can put a line after the mtime
_MAX_REFERENCE_DISTANCE, _HALF_YEAR = timedelta(days=31), timedelta(days=183)


def read_log_times(columns: RawColumns, texts: pl.Series | None = None) -> pl.Series:
    """Parse `texts` (default: `timestamp`) to UTC, in a syslog or `read_times` format."""
    texts = columns.get_raw("timestamp") if texts is None else texts
    columns.reject(texts.is_null(), "no time in the line")
    # Consecutive lines often share a timestamp, so each run is parsed once.
    run_starts = texts.ne_missing(texts.shift()).scatter(0, True)
    times = _parse_timestamps(columns, texts.filter(run_starts)).gather(run_starts.cum_sum() - 1)
    columns.reject(~times.is_between(MIN_TIME, MAX_TIME).fill_null(False), "bad time", texts)
    return times.cast(TIME)


def subtract_seconds(times: pl.Series, seconds: pl.Series) -> pl.Series:
    micros = (seconds.fill_null(0) * 1e6).round().cast(pl.Int64, strict=False)
    return times - micros.cast(pl.Duration("us"))


def _parse_timestamps(columns: RawColumns, texts: pl.Series) -> pl.Series:
    has_month_name = texts.str.contains("[A-Z][a-z]{2}")
    if not has_month_name.any():
        return parse_times(columns, texts)
    local = _parse_yearless(texts)
    if local.count():
        latest = columns.context.max_time or _get_latest_time(columns.context.modified_time)
        local = _assign_years(local, latest)
        _warn_if_year_uncertain(local, columns.context)
    for time_format in _MONTH_NAME_FORMATS:
        if local.count() < has_month_name.sum():
            local = local.fill_null(_parse_datetimes(texts, time_format))
    times = localize_times(columns, local)
    if times.has_nulls():
        times = times.fill_null(_parse_datetimes(texts, f"{_MONTH_NAME_FORMATS[-1]} %z").cast(TIME))
    if has_month_name.all():
        return times
    return times.fill_null(parse_times(columns, select_where(~has_month_name, texts)))


def _warn_if_year_uncertain(times: pl.Series, context: ReadContext) -> None:
    sibling = context.reference_time and context.reference_time.replace(tzinfo=None)
    references = filter(None, (_get_latest_time(context.modified_time), sibling))
    if not any(((times - t).abs() < _MAX_REFERENCE_DISTANCE).any() for t in references):
        context.ledger.warn(
            "some times have no year, and are taken to fall in the year before their file's date;"
            " if that is wrong, set the date with `touch -d`"
        )


def infer_latest_time(
    headers: pl.Series, mtime: float | None, reference: datetime | None
) -> datetime:
    """Return the end of the 12-month range in which timestamps without a year are placed.

    It derives from `mtime`, unless `headers` are close to `reference`, a time from another input.
    """
    if reference:
        reference = reference.replace(tzinfo=None)
        yearless = _parse_yearless(extract_timestamps(headers).drop_nulls())
        times = _assign_years(yearless, reference + _HALF_YEAR)
        if ((times - reference).abs() < _MAX_REFERENCE_DISTANCE).any():
            return reference + _HALF_YEAR
    return _get_latest_time(mtime)


def _get_latest_time(mtime: float | None) -> datetime:
    mtime = min(max(mtime or time.time(), 0), MAX_TIME.timestamp())
    return datetime.fromtimestamp(mtime, UTC).replace(tzinfo=None) + _MAX_CLOCK_SKEW


def _parse_yearless(texts: pl.Series) -> pl.Series:
    yearless = select_where(texts.str.contains(f"^{YEARLESS_TIMESTAMP}$"), texts)
    return _parse_datetimes(f"{_LEAP_YEAR} " + yearless, "%Y %b %e %H:%M:%S%.f")


def _assign_years(times: pl.Series, latest: datetime) -> pl.Series:
    """Assign the last year that puts each time before `latest`; a leap year for 29 February."""
    in_latest_year = times <= latest.replace(year=_LEAP_YEAR)
    year = latest.year - 1 + in_latest_year.cast(pl.Int32)
    leap_day = (times.dt.month() == 2) & (times.dt.day() == 29)
    year = select_where(leap_day, (year - year % 4).clip(upper_bound=2096), year)
    return times.dt.replace(year=year.fill_null(_LEAP_YEAR))


def _parse_datetimes(texts: pl.Series, time_format: str) -> pl.Series:
    return texts.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
