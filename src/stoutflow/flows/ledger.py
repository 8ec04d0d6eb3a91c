"""Input accounting: every record is either used or skipped for a stated reason."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import polars as pl

from stoutflow.flows.bpf import Framing
from stoutflow.flows.labels import (
    LabelMeaning,
    are_labels_unambiguous,
    describe_labels,
    format_label_values,
)
from stoutflow.formatting import format_count

MAX_EXAMPLE_COUNT = 3


@dataclass
class SkippedRecords:
    """The records skipped for one reason."""

    count: int = 0
    damaged: bool = True  # False for valid records that are no IP flows, or were filtered out
    examples: list[str] = field(default_factory=list)  # the first few, as "file:line"


@dataclass
class Source:
    """A file or stream that yielded records."""

    name: str
    format: str
    records: int = 0


@dataclass(frozen=True)
class CoverageGap:
    """A part of the traffic that could not be analyzed."""

    kind: str  # the cause in a few words, such as "no names" or "samples"
    why: str  # whole sentences: the cause, and what it hides


@dataclass(frozen=True)
class JoinStatistics:
    """Counts from joining the used records."""

    copies: int = 0  # dropped, because another record counts the same packets
    kept: int = 0
    sampled: int = 0  # of those kept
    sampling_rate: int = 0  # the highest: one packet in this many
    one_way: bool = False  # some records hold only one direction of their connection
    reimported_hours: frozenset[int] = frozenset()  # that have rows which were imported again

    def __add__(self, other: JoinStatistics) -> JoinStatistics:
        return JoinStatistics(
            self.copies + other.copies,
            self.kept + other.kept,
            self.sampled + other.sampled,
            max(self.sampling_rate, other.sampling_rate),
            self.one_way or other.one_way,
            self.reimported_hours | other.reimported_hours,
        )


@dataclass
class Ledger:
    """Filled in while reading; `read` = `used` + `skipped`."""

    used: int = 0
    reasons: dict[str, SkippedRecords] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    ignored_files: list[str] = field(default_factory=list)  # other log types in a directory
    warnings: list[str] = field(default_factory=list)
    event_logs: list[str] = field(default_factory=list)  # files with events and no records
    event_count: int = 0
    known_files: int = 0  # not read, because the state has them already
    unseen: list[CoverageGap] = field(default_factory=list)  # caused by the exporter's format
    framing: Framing = field(default_factory=Framing)
    joining: JoinStatistics = JoinStatistics()  # known after a pass over the flows
    label_column: str = ""
    labels: dict[str, LabelMeaning] = field(default_factory=dict)  # how its values were read

    @property
    def skipped(self) -> int:
        return sum(entry.count for entry in self.reasons.values())

    @property
    def read(self) -> int:
        return self.used + self.skipped

    def skip(
        self, reason: str, count: int, examples: Iterable[str] = (), *, damaged: bool = True
    ) -> None:
        if count:
            entry = self.reasons.setdefault(reason, SkippedRecords(damaged=damaged))
            entry.count += count
            entry.examples = [*entry.examples, *examples][:MAX_EXAMPLE_COUNT]

    def merge(self, other: Ledger) -> None:
        """Add the ledger of a chunk that was read separately."""
        self.used += other.used
        self.sources += other.sources
        self.ignored_files += other.ignored_files
        self.event_logs += other.event_logs
        self.event_count += other.event_count
        for reason, entry in other.reasons.items():
            self.skip(reason, entry.count, entry.examples, damaged=entry.damaged)
        self.merge_warnings(other)

    def sort_files(
        self, get_position: Callable[[str], int], examples: Mapping[str, Sequence[str]]
    ) -> None:
        """Restore the order of the inputs, and merge the sources of a sharded file.

        `examples` has further locations of skipped records, by reason.
        """
        for reason, locations in examples.items():
            entry = self.reasons[reason]
            entry.examples = sorted(
                [*entry.examples, *locations],
                key=lambda location: get_position(location.rpartition(":")[0]),
            )[:MAX_EXAMPLE_COUNT]
        sources: dict[tuple[str, str], Source] = {}
        for source in sorted(self.sources, key=lambda source: get_position(source.name)):
            if (first := sources.setdefault((source.name, source.format), source)) is not source:
                first.records += source.records
        self.sources = list(sources.values())
        self.event_logs = sorted(dict.fromkeys(self.event_logs), key=get_position)
        self.ignored_files = sorted(dict.fromkeys(self.ignored_files), key=get_position)

    def merge_warnings(self, other: Ledger) -> None:
        """Merge everything except the counts. This is idempotent."""
        self.framing |= other.framing
        self.label_column = self.label_column or other.label_column
        self.labels |= other.labels
        self.unseen = list(dict.fromkeys([*self.unseen, *other.unseen]))
        for message in other.warnings:
            self.warn(message)

    def blind_spots(self) -> list[CoverageGap]:
        """Return the coverage gaps, including warnings and malformed records."""
        gaps = [*self.unseen, *(CoverageGap("input warnings", text) for text in self.warnings)]
        if count := sum(entry.count for entry in self.reasons.values() if entry.damaged):
            description = f"The scan left out {format_count(count, 'damaged record')}."
            gaps.append(CoverageGap("damaged records", description))
        return gaps

    def list_label_notes(self) -> list[str]:
        """Describe which label values were classified as malicious."""
        return [describe_labels(self.label_column, self.labels)] if self.labels else []

    def describe_unclear_labels(self) -> str | None:
        """Return an error message if the labels do not identify the benign flows."""
        if are_labels_unambiguous(self.labels):
            return None
        return (
            f"cannot tell which of {self.label_column}'s values"
            f" ({format_label_values(self.labels)}) are benign;"
            ' give benign = "VALUE,…" or label = "none" under [columns] in the configuration'
        )

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


@dataclass
class ReadContext:
    """The file that is being read, its read options, and the ledger that accounts for it."""

    name: str
    ledger: Ledger
    tz: str | None = None
    labels: bool = True  # whether the caller needs them
    columns: Mapping[str, str] = field(default_factory=dict)  # the configuration's [columns]
    names: bool = False  # whether the caller needs events
    modified_time: float | None = None  # of the file, in seconds
    reference_time: datetime | None = None  # a timestamp from the inputs that were read earlier
    max_time: datetime | None = None  # timestamps without a year are in the year before this
    # For concatenated files: the first line of each, its name, and that line's number in the file.
    segments: Sequence[tuple[int, str, int]] = ()
    events: list[pl.DataFrame] = field(default_factory=list)  # also MAC observations
    malformed_count: int = 0
    first_error: str | None = None  # reported if no row is usable

    def fork(self) -> ReadContext:
        """Return a context for the same file with an empty ledger, for use on another thread."""
        return replace(self, ledger=Ledger(), events=[], malformed_count=0, first_error=None)

    def merge(self, other: ReadContext) -> None:
        self.ledger.merge(other.ledger)
        self.events += other.events
        self.malformed_count += other.malformed_count
        self.first_error = self.first_error or other.first_error

    def warn(self, message: str) -> None:
        self.ledger.warn(f"{self.name}: {message}")

    def skip(self, reason: str, lines: pl.Series, *, damaged: bool = True, value: str = "") -> None:
        examples = [self._locate_line(line) for line in lines.head(MAX_EXAMPLE_COUNT)]
        self.ledger.skip(reason, len(lines), examples, damaged=damaged)
        self.malformed_count += len(lines) * damaged
        if examples and damaged and not self.first_error:
            self.first_error = f"line {lines[0]}: {reason}" + (value and f" ({value[:40]!r})")

    def _locate_line(self, line: int) -> str:
        earlier = [segment for segment in self.segments if segment[0] <= line]
        first_line, name, line_in_file = earlier[-1] if earlier else (1, self.name, 1)
        return f"{name}:{line - first_line + line_in_file}"
