"""Parsing of timestamps, durations and time zones from user input."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import polars as pl

from stoutflow.errors import InputError

_EPOCH = datetime.fromtimestamp(0, UTC)
_OFFSET_PATTERN = re.compile(r"\+(?:(\d+)d )?(\d+):(\d\d)(?::(\d\d))?")
_DURATION_PATTERN = re.compile(r"(\d{1,6})([smhd])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_time_zone(name: str | None) -> tzinfo:
    try:
        if name is None:
            return UTC
        pl.Series([_EPOCH]).dt.convert_time_zone(name)  # Polars has its own zone database
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError, pl.exceptions.PolarsError:
        raise InputError(f"unknown time zone {name!r}: use a name such as Europe/Prague") from None


def parse_duration(text: str) -> float:
    """Convert text such as "90s", "10m", "24h" or "7d" to seconds."""
    match = _DURATION_PATTERN.fullmatch(text.strip())
    if not match or not int(match[1]):
        raise InputError(f"{text!r} is no length of time; write one like 90s, 10m, 24h or 7d")
    return timedelta(**{_UNITS[match[2]]: int(match[1])}).total_seconds()


def parse_timestamp(value: str | datetime, tz: str | None = None) -> datetime:
    """Parse ISO 8601, Unix seconds, an age such as "24h", or "+1d 02:00" in a relative log."""
    if isinstance(value, str):
        text = value.strip()
        try:
            if offset := _OFFSET_PATTERN.fullmatch(text):
                days, hours, minutes, seconds = (int(part or 0) for part in offset.groups())
                return _EPOCH + timedelta(days, seconds, minutes=minutes, hours=hours)
            if age := _DURATION_PATTERN.fullmatch(text):
                return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
            # Eight digits are a date in ISO 8601's basic format.
            if re.fullmatch(r"(?!\d{8}$)\d+(\.\d+)?", text):
                return _EPOCH + timedelta(seconds=float(text))
            value = datetime.fromisoformat(text.replace(" UTC", "Z").replace("/", "-"))
        except ValueError, OverflowError:
            raise InputError(f"{text!r} is no time; write one like 2024-05-17T09:30") from None
    return (value if value.tzinfo else value.replace(tzinfo=parse_time_zone(tz))).astimezone(UTC)
