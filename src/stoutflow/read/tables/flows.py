"""Reads a known benchmark table that has addresses and timestamps as a flow log."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.schema import LABEL
from stoutflow.read.columns import RawColumns
from stoutflow.read.delimited import normalize_column_name
from stoutflow.read.format import Columns, TextFormat, UnknownFormatError
from stoutflow.read.labels import NO_LABELS, read_labels
from stoutflow.read.tables.detect import TableStructure
from stoutflow.read.tables.labels import classify_rows, find_label_column, map_label_meanings
from stoutflow.read.tables.parsing import parse_block
from stoutflow.read.tables.table import Layout
from stoutflow.read.text import Block


class TableParser:
    """Raises UnknownFormatError if the table lacks a column that flows require."""

    def __init__(self, structure: TableStructure, context: ReadContext) -> None:
        self.name = f"{structure.layout.name} table"
        self._structure, self._context = structure, context
        if not (format := _create_flow_format(structure)):
            required = structure.layout.flows.columns if structure.layout.flows else ()
            missing = [name for name in required if name not in structure.header.names]
            cause = f"has no {', '.join(missing[:3])}" if missing else "is of features"
            raise UnknownFormatError(
                f"{context.name}: this {self.name} {cause}, and without addresses and times it "
                "cannot be read as flows; `train`, `score` and `compare` take it"
            )
        self._format = format

    def parse(self, block: Block) -> Iterator[tuple[TextFormat, RawColumns]]:
        rows = parse_block(block, self._structure, self._context)
        if rows.height:
            yield self._format, RawColumns(rows, self._context.fork(), delimited=True)


def create_frame_flow_format(structure: TableStructure) -> TextFormat | None:
    """Create the flow format for a frame or Parquet file, whose columns are not yet renamed."""
    if not (format := _create_flow_format(structure)):
        return None
    used = {*format.columns, *structure.layout.optional_columns, *structure.layout.labels}
    pairs = zip(structure.originals, structure.header.names, strict=True)
    names = {normalize_column_name(original): name for original, name in pairs if name in used}

    def convert_rows(columns: RawColumns) -> Columns:
        columns.rows = columns.rows.rename(names, strict=False)
        return format.convert(columns)

    return replace(format, convert=convert_rows, columns=tuple(names))


def _create_flow_format(structure: TableStructure) -> TextFormat | None:
    flows = structure.layout.flows
    if flows is None or not set(flows.columns) <= set(structure.header.names):
        return None

    def convert_rows(columns: RawColumns) -> Columns:
        labels = _read_label_columns(structure.layout, columns)
        return flows.convert(columns) | labels

    return replace(flows, convert=convert_rows)


def _read_label_columns(layout: Layout, columns: RawColumns) -> Columns:
    context, rows = columns.context, columns.rows
    label_spec = find_label_column(layout, rows.columns, None, context.name, required=False)
    families, malicious = classify_rows(rows, layout, label_spec, context.name, required=False)
    if label_spec:
        configured = "benign" in context.columns or context.columns.get("label") == NO_LABELS
        if configured or not malicious.count():  # classify as for any flow log
            return read_labels(columns, rows[label_spec.column], families, label_spec.column)
        context.ledger.label_column = label_spec.column
        context.ledger.labels |= map_label_meanings(rows[label_spec.column], malicious)
    label_names = {0: "benign", 1: "malicious"}
    label = malicious.cast(pl.UInt8).replace_strict(label_names, default=None, return_dtype=LABEL)
    return {"label": label, "family": families}
