"""Handing rows to someone else's model: the kind of frame and the columns that it was fitted on."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from stoutflow.errors import InputError
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.features.flow.registry import FEATURES
from stoutflow.flows.schema import FLOW_SCHEMA, LABELS, ROW_INDEX
from stoutflow.read.columns import matches_majority
from stoutflow.read.frame_conversion import (
    FrameType,
    convert_to_frame_type,
    drop_index_columns,
    get_frame_type,
)
from stoutflow.read.tables import Table

FLOW_COLUMNS = tuple(name for name in FLOW_SCHEMA if name not in (*FEATURES, *LABELS))
# These are kept as their distance from a feature, so that padding the feature moves them too.
_FOLLOWS = {"src_bytes": "sent", "dst_bytes": "received", "src_packets": "packets"}


@dataclass(frozen=True)
class Handover:
    """Makes one kind of frame."""

    kind: FrameType = "polars"
    categories: Mapping[str, Any] = field(default_factory=dict)  # pandas's types, by column

    def __call__(self, rows: pl.DataFrame) -> Any:
        frame = convert_to_frame_type(rows, self.kind)
        types = {name: dtype for name, dtype in self.categories.items() if name in rows}
        return frame.astype(types) if types else frame


def handovers(given: Any = None) -> list[Handover]:
    """A model does not say which library it was fitted with. The input's is the likeliest."""
    if get_frame_type(given) == "pandas":
        types = {str(n): dtype for n, dtype in given.dtypes.items() if dtype.name == "category"}
        return [Handover("pandas", types), Handover()]
    return [Handover(), *[Handover("pandas")] * ("pandas" in sys.modules)]


def first_taken[Result](ways: Sequence[Handover], attempt: Callable[[Handover], Result]) -> Result:
    """The first attempt that works. If none does, the first one's error is raised."""
    errors = []
    for way in ways:
        try:
            return attempt(way)
        except Exception as error:  # a user's code may fail in any way on the wrong kind
            errors.append(error)
    raise errors[0]


def fitted_names(model: Any) -> tuple[str, ...]:
    if hasattr(model, "feature_name"):
        names = model.feature_name()
    else:
        names = getattr(model, "feature_names_in_", ())
    # LightGBM makes up names for the columns of an array.
    return () if len(names) and names[0] == "Column_0" else tuple(map(str, names))


@dataclass(frozen=True)
class FlowColumns:
    """Features of flows, and columns of the flow table beside them."""

    names: tuple[str, ...]

    @classmethod
    def among(cls, names: Sequence[str], given: object = None) -> FlowColumns:
        """Those of the names that flows have. `given` is the input, which may be a frame."""
        columns = cls(tuple(name for name in names if name in (*FEATURES, *FLOW_COLUMNS)))
        if isinstance(given, pl.DataFrame) and columns._recorded:
            _refuse_respelt(given, columns.names)
        return columns

    @property
    def _recorded(self) -> list[str]:
        return [name for name in self.names if name in FLOW_COLUMNS]

    def describe(self, flows: pl.DataFrame, crowd: NetworkPrevalence) -> pl.DataFrame:
        features = compute_flow_features(flows, crowd, self.names)
        return features.with_columns(
            flows[name] - features[_FOLLOWS[name]] if name in _FOLLOWS else flows[name]
            for name in self._recorded
        )

    def __call__(self, described: pl.DataFrame) -> pl.DataFrame:
        moved = (pl.col(name) + pl.col(_FOLLOWS[name]) for name in self.names if name in _FOLLOWS)
        return add_derived_sizes(described).with_columns(moved).select(self.names)


def _refuse_respelt(frame: pl.DataFrame, names: Collection[str]) -> None:
    """A model that learnt "TCP" would take our "tcp" for a new value, and say nothing."""
    for name in {"proto", "duration"} & set(names) & set(frame.columns):
        column = frame[name]
        if name == "proto":
            alike = matches_majority(column.cast(pl.String), "^[a-z]")
        else:
            alike = column.dtype.is_float()
        if not alike:
            raise InputError(
                f"the model reads {name}, which the frame does not hold as the flow table does:"
                " fit it on what read_flows gives, or give label= to take the frame as a table"
            )


@dataclass(frozen=True)
class TableColumns:
    """Columns of a table as the user holds them, for rows of its features beside their PLACE."""

    rows: pl.DataFrame
    sizes: Mapping[str, str]  # for each that padding raises, its name among the features

    @classmethod
    def among(cls, names: Sequence[str], table: Table, given: object = None) -> TableColumns:
        """Those of the names that the table has, but for its labels."""
        ours = {name: name for name in table.original_names}
        ours |= {own: name for name, own in table.original_names.items()}
        found = {name: ours[name.strip()] for name in names if name.strip() in ours}
        found = {name: our for name, our in found.items() if our not in table.aside}
        frame = drop_index_columns(given) if isinstance(given, pl.DataFrame) else pl.DataFrame()

        def column(name: str) -> pl.Series:
            if name in frame:
                return frame[name] if table.places is None else frame[name].gather(table.places)
            if found[name] in table.features:
                return table.features[found[name]]
            texts = table.leaks[found[name]]
            numbers = texts.cast(pl.Float64, strict=False)
            return numbers if numbers.count() == texts.count() else texts

        raised = table.sizes.columns if table.sizes else ()
        sizes = {name: our for name, our in found.items() if our in raised}
        return cls(pl.DataFrame({name: column(name) for name in found}), sizes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.rows.columns)

    def __call__(self, features: pl.DataFrame) -> pl.DataFrame:
        rows = self.rows[features[ROW_INDEX]]
        return rows.with_columns(
            _typed_like(features[our], rows.schema[name]).alias(name)
            for name, our in self.sizes.items()
        )


def _typed_like(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Duration:
        return (values * 1e9).round().cast(pl.Int64).cast(pl.Duration("ns")).cast(dtype)
    return values.cast(dtype) if dtype.is_float() else values


def leak_notes(name: str, columns: TableColumns, table: Table) -> list[str]:
    """A model keeps the columns that it was fitted on, though ours would not get them."""
    read = {column.strip() for column in columns.names}
    leaks = [our for our in table.dropped if {our, table.original_names[our]} & read]
    note = f"{name} is given {', '.join(leaks)}, which may give the label away."
    return [note] if leaks else []
