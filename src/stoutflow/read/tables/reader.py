"""Builds a `Table` from files or a frame: layout, labels, features and excluded columns."""

from collections.abc import Sequence

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger, ReadContext, Source
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import LINE, normalize_column_name
from stoutflow.read.mapping import check_settings
from stoutflow.read.tables.generic import GENERIC_LAYOUT, find_text_columns, infer_layout
from stoutflow.read.tables.labels import (
    apply_families,
    classify_rows,
    find_label_column,
    map_label_meanings,
)
from stoutflow.read.tables.leaks import find_content_leaks
from stoutflow.read.tables.parsing import Inputs, concat_partitions, parse_numbers, read_partitions
from stoutflow.read.tables.table import SizeColumns, Table, TableOptions

_CHUNK_CELLS = 4_000_000  # bounds temporary copies while parsing numbers
SCORE_COLUMNS = ("score", "malicious", "proven")  # columns that `score` appends


def read_table(inputs: Inputs, label: str | None = None, *, labelled: bool = True) -> Table:
    """Read a table with the default feature selection."""
    return load_table(inputs, TableOptions(label), labelled=labelled)


def load_table(inputs: Inputs, options: TableOptions, *, labelled: bool = True) -> Table:
    """Read a frame, files, directories or "-" as one table. An unknown layout requires a label.

    If `labelled` is false, labels are optional and unlabelled rows are retained.
    """
    check_settings(options.columns)
    return _TableBuilder(inputs, options, labelled).build_table()


class _TableBuilder:
    def __init__(self, inputs: Inputs, options: TableOptions, labelled: bool) -> None:
        self.options, self.labelled, self.ledger = options, labelled, Ledger()
        any_layout = options.label is not None or not labelled
        self.partitions = read_partitions(inputs, self.ledger, any_layout=any_layout)
        self.first = first = self.partitions[0]
        self.name, self.layout = first.context.name, first.layout
        # The original rows need a separate copy only if the layout repairs them.
        self.unrepaired = concat_partitions(self.partitions) if first.layout.repair else None
        for partition in self.partitions:
            if partition.layout.repair:
                partition.texts = partition.layout.repair(partition.texts, partition.context)
        self.texts = concat_partitions(self.partitions)
        self.originals = {name: first.originals.get(name, name) for name in self.texts.columns}
        if first.layout is GENERIC_LAYOUT:
            self.layout = infer_layout(self.texts, options.columns)

    def build_table(self) -> Table:
        classification, labels = self._read_labels()
        usable = classification["malicious"].is_not_null() | (not self.labelled)
        self._filter_rows(usable)
        texts, host, classification = self.texts, self.layout.host, classification.filter(usable)
        features, reasons = self._select_features(labels, classification["malicious"])
        times, time_error = self._read_start_times()
        rows = texts if self.unrepaired is None else self.unrepaired.filter(usable)
        return Table(
            self.layout.name,
            features,
            classification["malicious"],
            classification["class"],
            texts.select(list(reasons)),
            texts.select(labels),
            self.ledger,
            rows.rename(self.first.originals),
            hosts=texts[host].fill_null("") if host and host in texts else None,
            times=times,
            time_error=time_error,
            sizes=self._validate_sizes(features),
            reasons=reasons,
            original_names=self.originals,
            places=None if usable.all() else usable.arg_true(),
        )

    def _read_labels(self) -> tuple[pl.DataFrame, list[str]]:
        """Return each row's `class` and `malicious`, and the names of all label columns."""
        texts, layout, label, required = self.texts, self.layout, self.options.label, self.labelled
        if label is not None and label not in self.originals:
            column, separator, benign = label.partition("=")
            label = f"{self._find_column(column) or column}{separator}{benign}"
        spec = find_label_column(layout, texts.columns, label, self.name, required=required)
        classification = classify_rows(texts, layout, spec, self.name, required=required)
        labels = [name for name in layout.labels if name in texts]
        if spec and spec.column not in labels:
            labels.insert(0, spec.column)
        if (family := self.options.family) and (required or self._find_column(family)):
            (family,) = self._resolve_columns([family], "--family")
            classification = apply_families(classification, texts[family])
            labels += [family] * (family not in labels)
        if spec:
            self.ledger.label_column = self.originals[spec.column]
            self.ledger.labels = map_label_meanings(texts[spec.column], classification["malicious"])
        return classification, labels

    def _filter_rows(self, usable: pl.Series) -> None:
        """Retain the `usable` rows of each partition, and record used and skipped rows."""
        del self.texts  # otherwise filtering would hold two copies of every cell
        offset = 0
        for partition in self.partitions:
            mask = usable.slice(offset, partition.texts.height)
            offset += len(mask)
            partition.context.skip("bad label", partition.lines.filter(~mask))
            partition.texts = partition.texts.filter(mask)
            partition.lines = lines = partition.lines.filter(mask)
            self.ledger.used += len(lines)
            self.ledger.sources.append(Source(partition.context.name, self.layout.name, len(lines)))
        if not usable.any():
            raise InputError(f"{self.name}: no usable row: {self.first.context.first_error}")
        self.texts = concat_partitions(self.partitions)

    def _select_features(
        self, labels: Sequence[str], malicious: pl.Series
    ) -> tuple[pl.DataFrame, dict[str, str]]:
        """Return the features, and the reason for excluding each other non-label column."""
        layout, only = self.layout, self.options.only
        drop = self._resolve_columns(self.options.drop, "--drop")
        keep = self._resolve_columns(self.options.keep, "--keep")
        if conflicts := [name for name in keep if name in (*drop, *labels)]:
            raise InputError(f"--keep {conflicts[0]}: it is a label, or --drop names it too")
        reasons = self._find_exclusions(self.texts.drop(*labels, *keep), drop)
        texts = self.texts.drop(*reasons, *labels)
        if opaque := [self.originals[name] for name in self.first.opaque_columns if name in texts]:
            raise InputError(f"{self.name}: {opaque[0]} holds neither numbers nor text: drop it")
        features = self._parse_features(texts) if texts.width or not only else texts
        if only is None:
            exempt = [*keep, *layout.text_columns, *(layout.sizes.columns if layout.sizes else ())]
            reasons |= find_content_leaks(features, malicious, exempt)
            features = features.drop(reasons, strict=False)
            if not features.width:
                cause = "no feature is left, as every column gives the label away"
                raise InputError(f"{self.name}: {cause}")
        return features, reasons

    def _find_exclusions(self, texts: pl.DataFrame, drop: Sequence[str]) -> dict[str, str]:
        """Return the reason for each column that can be excluded without examining the labels."""
        only, scored = self.options.only, set(SCORE_COLUMNS) <= set(texts.columns)

        def get_reason(column: pl.Series) -> str | None:
            if only is not None:
                return None if column.name in only else "not trained on"
            if column.name in drop:
                return "as asked"
            if scored and column.name in SCORE_COLUMNS:
                return "is a verdict of `score`"
            if self.layout.leaks(column.name):
                return f"leaks in {self.layout.name}"
            return self.layout.detect_leak(column)

        return {column.name: reason for column in texts if (reason := get_reason(column))}

    def _find_column(self, name: str) -> str | None:
        """Find a column by its original or canonical name, ignoring case."""
        key, pairs = normalize_column_name(name), self.originals.items()
        matches = (pair[0] for pair in pairs if key in map(normalize_column_name, pair))
        return name if name in self.originals else next(matches, None)

    def _resolve_columns(self, names: Sequence[str], option: str) -> list[str]:
        resolved = {name: self._find_column(name) for name in names}
        if absent := [name for name in resolved if resolved[name] is None]:
            raise InputError(f"{self.name}: no column {absent[0]!r}, which {option} names")
        return list(dict.fromkeys(filter(None, resolved.values())))

    def _parse_features(self, texts: pl.DataFrame) -> pl.DataFrame:
        if not texts.width:
            raise InputError(f"{self.name}: no column is left to use as a feature")
        text_columns = {*self.layout.text_columns, *find_text_columns(texts)}
        if not (numeric := [name for name in texts.columns if name not in text_columns]):
            return texts
        chunk_rows, chunks = max(_CHUNK_CELLS // len(numeric), 1), []
        for partition in self.partitions:
            clipped = 0
            for offset in range(0, len(partition.lines), chunk_rows):
                cells = partition.texts[numeric].slice(offset, chunk_rows)
                lines = partition.lines.slice(offset, chunk_rows)
                values, count = parse_numbers(cells, lines, partition.context.name)
                chunks.append(values)
                clipped += count
            if clipped:
                partition.context.warn(f"values beyond float32, clipped: {clipped:,}")
        return texts.with_columns(pl.concat(chunks, rechunk=True))

    def _validate_sizes(self, features: pl.DataFrame) -> SizeColumns | None:
        numeric = {name for name, dtype in features.schema.items() if dtype.is_float()}
        if not (sizes := self.layout.sizes) or not set(sizes.columns) <= numeric:
            return None
        return sizes._replace(unit=1.0) if sizes.duration in self.first.duration_columns else sizes

    def _read_start_times(self) -> tuple[pl.Series | None, str | None]:
        """Return start times or an error message. They only order rows, so errors are not fatal."""
        context = ReadContext(self.name, Ledger())
        columns = RawColumns(self.texts.with_row_index(LINE, 1), context)
        try:
            times = self.layout.start(columns) if self.layout.start else None
        except InputError as error:
            return None, str(error)
        if not columns.usable.all():
            return None, f"{self.name}: {context.first_error}".replace(": line ", ": row ", 1)
        return None if times is None else times.alias("start"), None
