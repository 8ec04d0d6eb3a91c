"""`Table`, the options for reading one, and the `Layout` that describes a dataset's files."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.format import TextFormat
from stoutflow.read.tables.leaks import CONTENT_REASONS


class SizeColumns(NamedTuple):
    """Names of the features that padding or delay increases."""

    duration: str
    src_bytes: str
    dst_bytes: str
    src_packets: str
    dst_packets: str
    unit: float = 1.0  # of `duration`, in seconds

    @property
    def columns(self) -> tuple[str, ...]:
        return self.duration, self.src_bytes, self.dst_bytes, self.src_packets, self.dst_packets

    def padded(self, rows: pl.DataFrame, amounts: Iterable[float | pl.Series]) -> pl.DataFrame:
        """Add `amounts`: seconds, source bytes, destination bytes and source packets."""
        seconds, *counts = amounts
        added = zip(self.columns, (seconds / self.unit, *counts), strict=False)
        return rows.with_columns(
            pl.when(pl.lit(amount) != 0).then(pl.col(name).fill_null(0) + amount).otherwise(name)
            for name, amount in added
        )


@dataclass(frozen=True)
class TableOptions:
    """Column selection, from the user or from a trained model."""

    label: str | None = None  # "COLUMN", "COLUMN=BENIGN,…" or "none"
    family: str | None = None  # column with the attack names
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()  # retained despite leak detection
    only: Sequence[str] | None = None  # exact feature list, from a model or a first table
    columns: Mapping[str, str] = field(default_factory=dict)  # names the size columns

    @classmethod
    def given(
        cls,
        label: str | None = None,
        family: str | None = None,
        drop: str | Sequence[str] | None = None,
        keep: str | Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> TableOptions:
        """Build from CLI or API arguments, where a name may be a number or replace a list."""
        drop_names, keep_names = (
            [names] if isinstance(names, str) else [] if names is None else list(map(str, names))
            for names in (drop, keep)
        )
        label, family = (None if name is None else str(name) for name in (label, family))
        return cls(label, family, drop_names, keep_names, columns=columns or {})

    def list_table_only_options(self) -> list[str]:
        """Return the options that are set and apply only to tables, not to flows."""
        return [f"--{name}" for name in ("family", "drop", "keep") if getattr(self, name)]


@dataclass(frozen=True)
class Table:
    """The usable rows of one or more files, in input order."""

    layout: str
    features: pl.DataFrame  # text, or Float64 within float32's range; null where a cell is empty
    malicious: pl.Series  # null only in a table that was read with labelled=False
    classes: pl.Series  # the name of each row's class
    leaks: pl.DataFrame  # as text: ids, addresses and other columns that leak the label
    aside: pl.DataFrame  # as text: all label columns, which also define row groups
    ledger: Ledger  # used and skipped rows, and a warning per kind of repair
    rows: pl.DataFrame  # as text: every column, under its deduplicated original name
    hosts: pl.Series | None = None  # each row's source address
    times: pl.Series | None = None  # each row's start, in UTC
    time_error: str | None = None  # error that prevented parsing `times`
    sizes: SizeColumns | None = None
    reasons: Mapping[str, str] = field(default_factory=dict)  # exclusion reason by column
    original_names: Mapping[str, str] = field(default_factory=dict)  # original by canonical name
    places: pl.Series | None = None  # input row indexes, if unlabelled rows were skipped

    @property
    def dropped(self) -> list[str]:
        """Names of the excluded columns."""
        return list(self.reasons)

    @property
    def notes(self) -> list[str]:
        """Messages on which labels count as malicious, and which columns were excluded and why."""
        return [*self.ledger.list_label_notes(), *self._describe_exclusions(self.reasons.values())]

    @property
    def content_leak_notes(self) -> list[str]:
        """The subset of `notes` on leaks that were detected by content, not by name."""
        return self._describe_exclusions(r for r in self.reasons.values() if r in CONTENT_REASONS)

    def _describe_exclusions(self, reasons: Iterable[str]) -> list[str]:
        groups = {key: [n for n in self.reasons if self.reasons[n] == key] for key in reasons}
        return [f"Left out of the features ({key}): {', '.join(groups[key])}." for key in groups]


@dataclass(frozen=True)
class Layout:
    """A known family of tables. All column names refer to the result of `rename`."""

    name: str
    matches_header: Callable[[Sequence[str]], bool]  # takes normalized column names
    labels: tuple[str, ...]  # label columns, in lower case; the first one present is the default
    classify: Callable[[pl.Series], pl.DataFrame]  # labels to `class` and `malicious`, or nulls
    leaks: Callable[[str], object]  # truthy for the name of a leaking column
    detect_leak: Callable[[pl.Series], str | None] = lambda column: None  # for other columns
    rename: Callable[[str], str] = str
    text_columns: tuple[str, ...] = ()  # features that are never parsed as numbers
    category: str | None = None  # label column with attack names, if not the default
    # Returns the column names for the first row of a headerless file, if it matches.
    infer_header: Callable[[Sequence[str]], Sequence[str] | None] = lambda cells: None
    host: str | None = None
    start: Callable[[RawColumns], pl.Series | None] | None = None  # from the leaking columns
    sizes: SizeColumns | None = None
    flows: TextFormat | None = None  # applies if the table has all of its columns
    optional_columns: tuple[str, ...] = ()  # additional columns that `flows` reads
    # Defects of the published files. A line that is short by one of `missing_field_counts` is
    # padded with empty fields. `repair` corrects string rows and warns with a count per defect.
    missing_field_counts: tuple[int, ...] = ()
    repair: Callable[[pl.DataFrame, ReadContext], pl.DataFrame] | None = None


def normalize_table_column(name: str) -> str:
    """Normalize `name`, but preserve the ".1" suffix that marks a duplicate column."""
    normalized = normalize_column_name(name)
    return re.sub(r"_(\d)$", r".\1", normalized) if name[-2:-1] == "." else normalized
