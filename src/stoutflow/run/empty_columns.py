"""Checks for empty input columns, because a model silently treats a null as zero."""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger
from stoutflow.formatting import format_count
from stoutflow.learn.modelfile import Model

type CellCounts = Counter[tuple[str, bool]]  # by column, and whether the cell has a value

_PORT_COLUMNS, _SIZE_COLUMNS = ("src_port", "dst_port"), ("src_bytes", "dst_bytes")
_CHECKED_COLUMNS = ("duration", "packets", *_PORT_COLUMNS, *_SIZE_COLUMNS)
_REQUIRED_COLUMNS = ("dst_port", *_SIZE_COLUMNS)  # verdicts are meaningless without them
_MAPPING_HINT = (
    "if the input has them under other names, say which under [columns] in the configuration"
)


def count_cells(flows: pl.DataFrame) -> CellCounts:
    """Ports are counted only for TCP and UDP."""
    ports = flows.select(_PORT_COLUMNS).filter(flows["proto"].is_in(["tcp", "udp"]))
    counts: CellCounts = Counter()
    for name in _CHECKED_COLUMNS:
        column = (ports if name in _PORT_COLUMNS else flows)[name]
        counts[name, True], counts[name, False] = column.count(), column.null_count()
    return counts


def list_empty_columns(cells: CellCounts) -> tuple[str, ...]:
    """List the all-null columns, and the required columns that are null in most flows."""
    return tuple(
        name
        for name in _CHECKED_COLUMNS
        if cells[name, False] > cells[name, True]
        and (name in _REQUIRED_COLUMNS or not cells[name, True])
    )


def require_sizes(cells: CellCounts, ledger: Ledger) -> None:
    if reason := _explain_missing_sizes(cells):
        raise InputError(f"{reason}: use `scan`, or {_MAPPING_HINT}")
    if missing_count := max(cells[name, False] for name in _SIZE_COLUMNS):
        ledger.warn(f"no src_bytes or dst_bytes in {format_count(missing_count, 'flow')}")


def check_model_columns(model: Model, cells: CellCounts, ledger: Ledger) -> None:
    """Raise InputError if `model` cannot score the flows. Warn of other empty columns."""
    require_sizes(cells, ledger)
    if reason := explain_unusable_model(model, cells):
        raise InputError(f"{reason}: {_MAPPING_HINT}")
    warn_of_empty_columns(_list_newly_empty_columns(model, cells), ledger)


def explain_unusable_model(model: Model, cells: CellCounts) -> str | None:
    """Return why `model` cannot score the flows, or None if it can."""
    port_error = "most flows have no dst_port, which the model was trained on"
    return _explain_missing_sizes(cells) or (
        port_error if "dst_port" in _list_newly_empty_columns(model, cells) else None
    )


def list_column_warnings(model: Model, cells: CellCounts) -> Iterator[str]:
    """Yield the warning of `check_model_columns`, for a scan's notes."""
    if empty_names := _list_newly_empty_columns(model, cells):
        yield _format_warning(empty_names)


def warn_of_empty_columns(empty_names: list[str], ledger: Ledger) -> None:
    if empty_names:
        ledger.warn(_format_warning(empty_names))


def warn_of_missing_names(model: Model, has_names: bool, ledger: Ledger) -> None:
    if model.detector.reads_names and not has_names:
        ledger.warn(
            "the model was trained with server names and this input has none: it finds less"
        )


def _explain_missing_sizes(cells: CellCounts) -> str | None:
    missing_names = " or ".join(name for name in list_empty_columns(cells) if name in _SIZE_COLUMNS)
    reason = f"most flows have no {missing_names}, and a model needs the bytes of each direction"
    return reason if missing_names else None


def _list_newly_empty_columns(model: Model, cells: CellCounts) -> list[str]:
    empty_in_training, empty_in_input = model.card.empty, list_empty_columns(cells)
    return [
        name
        for name in empty_in_input
        if (
            name in _REQUIRED_COLUMNS
            if empty_in_training is None
            else name not in empty_in_training
        )
    ]


def _format_warning(empty_names: list[str]) -> str:
    return (
        f"Empty in this input, but not in training: {', '.join(empty_names)}."
        " The model's verdicts may be wrong."
    )
