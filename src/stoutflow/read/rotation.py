"""Timestamps that log rotation adds to file names."""

import re
from datetime import date
from typing import NamedTuple

_DATE = r"(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?(?:[0-2]\d|3[01])"
_TIME = r"[0-2]\d[:_.-]?[0-5]\d(?:[:_.-]?[0-5]\d)?"
_TIMESTAMP = re.compile(
    rf"(?<!\d)(?<!\d-)(?:({_DATE})[T_.-]?|(?!{_DATE}))({_TIME})(?:-({_TIME}))?(?!\d)"
)
_ROTATION_SUFFIX = re.compile(
    rf"[._-]*({_TIMESTAMP.pattern}|{_DATE}|\d{{10}})|\bcurrent\b|(\.\d+|\.(gz|bz2|xz|zst|old))+$"
)
_MINUTE_SECONDS, _HOUR_SECONDS, _DAY_SECONDS = 60, 3600, 86400


class FileTimeRange(NamedTuple):
    """A file name without its timestamp, and the time range that the file covers, in seconds."""

    rest: str
    start: int
    end: int

    def overlaps(self, other: FileTimeRange) -> bool:
        return self.start < other.end and other.start < self.end


def get_rotation_series(path: str) -> str:
    """Return `path` without rotation suffixes, which identifies all files of one log."""
    return _ROTATION_SUFFIX.sub("", path)


def parse_file_timestamp(name: str) -> FileTimeRange | None:
    """Parse the time range in `name`. Without an end time, it extends to the next full hour."""
    if not (match := _TIMESTAMP.search(name)):
        return None
    day, start_text, end_text = match.groups()
    try:
        midnight = date.fromisoformat(day).toordinal() * _DAY_SECONDS if day else 0
    except ValueError:
        return None
    start = midnight + _parse_seconds(start_text)
    if end_text:
        duration = (midnight + _parse_seconds(end_text) - start) % _DAY_SECONDS or _DAY_SECONDS
    else:
        duration = max(_HOUR_SECONDS - start % _HOUR_SECONDS, _MINUTE_SECONDS)
    return FileTimeRange(_TIMESTAMP.sub("*", name, 1), start, start + duration)


def _parse_seconds(time_of_day: str) -> int:
    parts = zip(re.findall(r"\d\d", time_of_day), (_HOUR_SECONDS, _MINUTE_SECONDS, 1), strict=False)
    return sum(int(part) * unit for part, unit in parts)
