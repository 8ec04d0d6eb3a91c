"""The interface of a sink of JSON lines, and the sinks for standard output and files."""

import mmap
import os
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoutflow.alerts.ecs import as_ecs


class Shortfall(NamedTuple):
    """Alerts that are done with, yet must not pass for delivered."""

    held_back: int = 0  # by the cap on floods
    unconfirmed: int = 0  # sent where nothing tells whether they arrived


class Sink(ABC):
    name: str  # for messages, so never a secret
    path: Path | None = None
    ecs = False
    batch: int | None = None  # the most lines for one `append`, which a retry may repeat
    takes_all_at_once = False  # all that waits is to come in one `append`
    not_before = 0.0  # by the monotonic clock; only a run's last delivery comes sooner

    @property
    def alerts_only(self) -> bool:
        return self.ecs

    def converted(self, lines: bytes) -> bytes:
        """The outbox keeps EVE, so that what waits can go to whichever sink the next run has."""
        return as_ecs(lines) if self.ecs else lines

    def size(self) -> int:
        """Where the next lines will go, for places that can be read back."""
        return 0

    @abstractmethod
    def append(self, lines: bytes, at: int | None = None) -> Shortfall:
        """Raises OSError if the lines may not have arrived; they can then be given again."""


class OutputSink(Sink):
    name = "-"

    def append(self, lines: bytes, at: int | None = None) -> Shortfall:
        sys.stdout.flush()
        sys.stdout.buffer.write(lines)
        sys.stdout.buffer.flush()
        return Shortfall()


class FileSink(Sink):
    """Opened anew each time, so that it can be rotated like any log."""

    path: Path

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name)

    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def append(self, lines: bytes, at: int | None = None) -> Shortfall:
        """If an earlier attempt, when the file ended at `at`, got some way, the rest is added."""
        if at is not None and self.size():
            # A file that may be written but not read just gets it all.
            with (
                suppress(PermissionError),
                self.path.open("rb") as old,
                mmap.mmap(old.fileno(), 0, access=mmap.ACCESS_READ) as written,
            ):
                lines = _unwritten(lines, written, at)
        with self.path.open("ab") as file:
            file.write(lines)
            file.flush()
            if self.path.is_file():
                os.fsync(file.fileno())
        return Shortfall()


def _unwritten(lines: bytes, written: mmap.mmap, at: int) -> bytes:
    """Others may have appended since, and a file that is now shorter than `at` was rotated."""
    start = written.find(lines[: lines.find(b"\n") + 1], at if at <= len(written) else 0)
    if start >= 0 and lines.startswith(done := written[start : start + len(lines)]):
        return lines[len(done) :]
    unended = written[written.rfind(b"\n", 0) + 1 :]
    return lines[len(unended) :] if lines.startswith(unended) else b"\n" + lines
