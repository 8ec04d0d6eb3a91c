"""The public functions, which `stoutflow` exports. Learners load only when they are needed.

`inputs` are names of files, folders or globs, or one frame of pandas or Polars. A result that is a
frame is of the same kind, and Polars for files. `columns` says which column is which.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from stoutflow.analysis.traffic import ShowReport
from stoutflow.calls import tell
from stoutflow.errors import InputError
from stoutflow.evade.threat import DEFAULT_BUDGET
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.flows.schema import FLOW_SCHEMA, ROW_INDICES
from stoutflow.flows.zones import check_zone_paths
from stoutflow.read.frame_conversion import FRAME_NAME, convert_to_frame_type, normalize_inputs
from stoutflow.read.frames import find_unused_columns
from stoutflow.read.options import ReadOptions, list_input_names
from stoutflow.read.tables import Table, TableOptions, load_table
from stoutflow.read.tables.reader import SCORE_COLUMNS
from stoutflow.run.flows import find_state, read_flow_table, read_stored_flow_table
from stoutflow.run.frames import CallerInput
from stoutflow.run.scan import scan as run_scan
from stoutflow.run.scanner import ScanOptions
from stoutflow.run.selection import OptionValues
from stoutflow.run.show import ShowOptions
from stoutflow.run.show import show as run_show
from stoutflow.signals import Thresholds
from stoutflow.triage.result import ScanReport, unqualify_report
lazy from stoutflow.audit.result import AuditReport
lazy from stoutflow.learn.handover import handovers
lazy from stoutflow.learn.labels import Labeller
lazy from stoutflow.learn.modelfile import Model
lazy from stoutflow.run.audit import AuditOptions, audit
lazy from stoutflow.run.empty_columns import count_cells, list_empty_columns
lazy from stoutflow.run.labelled import compute_feature_table, read_labelled_flows
lazy from stoutflow.run.score import score as run_score
lazy from stoutflow.run.train import TrainOptions
lazy from stoutflow.run.train import train as run_train

Timestamp = str | datetime | None
Columns = Mapping[str, str] | None
Names = str | Sequence[str]
Zones = Mapping[str, str | Path | Sequence[str | Path]] | None


def read_flows(
    inputs: Any,
    *,
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
) -> Any:
    """The flow table, joined and all in memory. That of files is in time order.

    In a frame, each flow takes the place, the index and the other columns of its first row.
    """
    source = _require_rows(inputs)
    read_options = ReadOptions((), since, until, tz, columns=columns or {}, traced=True)
    if state := find_state(list_input_names(source.inputs)):
        flows, ledger = read_stored_flow_table(state, read_options, pl.concat)
    else:
        flows, ledger = read_flow_table(source.inputs, read_options, pl.concat)
    if source.frame_type:
        flows = flows.with_columns(pl.col(ROW_INDICES).list.min()).sort(ROW_INDICES)
        flows = source.append_result(
            flows.drop(ROW_INDICES),
            ledger,
            flows[ROW_INDICES],
            _list_unused_columns(source, read_options),
        )
    tell(ledger)
    return flows


def read_table(
    inputs: Any,
    label: str | None = None,
    *,
    labelled: bool = True,
    family: str | None = None,
    drop: Names = (),
    keep: Names = (),
    columns: Columns = None,
) -> Table:
    """Rows of ready-made features, parted from their labels and from what would leak them.

    `label` is "COLUMN", or "COLUMN=VALUE,…" to name the benign values too, or "none" if every row
    is benign. A table of no known layout needs it. With `labelled` off, a label may be missing, and
    no row is skipped for it.
    """
    source = CallerInput(inputs)
    table = load_table(
        source.inputs, TableOptions.given(label, family, drop, keep, columns), labelled=labelled
    )
    tell(table.ledger, *table.content_leak_notes)
    field_names = ("features", "malicious", "classes", "leaks", "aside", "rows", "hosts", "times")
    values = {name: value for name in field_names if (value := getattr(table, name)) is not None}
    return replace(
        table, **{name: source.convert_result(values[name], table.places) for name in values}
    )


def scan(
    inputs: Any = None,
    *,
    local: Sequence[str] = (),
    model: Model | str | Path | None = None,
    allow: str | Path | None = None,
    ioc: str | Path | None = None,
    assets: str | Path | None = None,
    asn: str | Path | None = None,
    names: bool = True,
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
    cluster: str | None = None,
    thresholds: Thresholds | None = None,
    lists: str | Path | None = None,
    state: str | Path | None = None,
    zones: Zones = None,
) -> ScanReport:
    """Rank the local hosts. `zones` maps each zone's name to the paths of its inputs."""
    inputs = None if inputs is None else normalize_inputs(inputs)
    read_options = ReadOptions(
        local, since, until, tz, names=names, asn=asn, cluster=cluster, columns=columns or {}
    )
    report = run_scan(
        inputs,
        ScanOptions(
            _add_zones(read_options, zones, inputs),
            allow,
            ioc,
            assets,
            model,
            thresholds or {},
            Path(state) if state else None,
            lists=lists,
        ),
    )
    return unqualify_report(report)


def show(
    inputs: Any = None,
    *,
    host: OptionValues = None,
    peer: OptionValues = None,
    port: OptionValues = None,
    top: int = 20,
    local: Sequence[str] = (),
    assets: str | Path | None = None,
    asn: str | Path | None = None,
    names: bool = True,
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
    state: str | Path | None = None,
    zones: Zones = None,
) -> ShowReport:
    """The `top` conversations of some hosts, peers or ports, each with its first `top` flows."""
    inputs = None if inputs is None else normalize_inputs(inputs)
    read_options = ReadOptions(local, since, until, tz, names=names, asn=asn, columns=columns or {})
    return run_show(
        inputs,
        ShowOptions(
            _add_zones(read_options, zones, inputs),
            host,
            peer,
            port,
            top,
            assets=assets,
            state=Path(state) if state else None,
        ),
    )


def train(
    inputs: Any,
    *,
    labels: str | Path | None = None,
    label: str | None = None,
    family: str | None = None,
    drop: Names = (),
    keep: Names = (),
    fpr: float = 0.001,
    recipe: str | None = None,
    apps: str | Path | None = None,
    seed: int = 0,
    local: Sequence[str] = (),
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
) -> Model:
    """Train a detector; `.save(path)` keeps it, and `.card` says how it did on held-out flows.

    `labels` is a file of rules, for flows. `label`, `family`, `drop` and `keep` are for a table.
    """
    read_options = ReadOptions(local, since, until, tz, columns=columns or {})
    table_options = TableOptions.given(label, family, drop, keep, columns)
    options = TrainOptions(read_options, labels, table_options, fpr, recipe, apps, seed)
    model, ledger, _ = run_train(normalize_inputs(inputs), options)
    tell(ledger)
    return model


def score(
    model: Model | str | Path,
    inputs: Any,
    *,
    local: Sequence[str] = (),
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
    cluster: str | None = None,
) -> Any:
    """The input with `score`, `malicious` and `proven`, and for flows `reasons` too.

    A frame comes back as it is, each row with its flow's verdict, or nulls if it was skipped.
    Files give the flow table in time order, or a table's rows in theirs.
    """
    source = _require_rows(inputs)
    read_options = ReadOptions(
        local, since, until, tz, cluster=cluster, columns=columns or {}, traced=True
    )
    scores = run_score(model, source.inputs, read_options, pl.concat)
    result = scores.result
    if ROW_INDICES in result:
        verdicts = result.drop(FLOW_SCHEMA, strict=False)
        verdicts, indices = source.expand_to_rows(
            verdicts, all_rows=since is None and until is None
        )
        result = source.append_result(verdicts, scores.ledger, indices)
    elif source.frame_type:
        result = source.append_result(result.select(SCORE_COLUMNS), scores.ledger)
    tell(scores.ledger)
    return result


def flow_features(
    inputs: Any,
    *,
    labels: str | Path | None = None,
    local: Sequence[str] = (),
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
) -> Any:
    """Each flow's features, then `label` and `family`: a table to fit a model on.

    A frame keeps its rows, and those of its columns that the features are not made from.
    Files give their flows in time order.
    """
    source = _require_rows(inputs)
    read_options = ReadOptions(
        local, since, until, tz, names=True, columns=columns or {}, traced=True
    )
    labelled = read_labelled_flows(source.inputs, read_options, Labeller.read(labels, tz))
    result = compute_feature_table(labelled).hstack(
        labelled.flows.select("label", "family", f"^{ROW_INDICES}$")
    )
    if source.frame_type:
        rows, indices = source.expand_to_rows(result, all_rows=since is None and until is None)
        result = source.append_result(
            rows, labelled.ledger, indices, _list_unused_columns(source, read_options)
        )
    empty = list_empty_columns(count_cells(labelled.flows))
    if empty := tuple(name for name in empty if not name.endswith("_packets")):
        labelled.ledger.warn(f"The flows have no {', '.join(empty)}: the features take them as 0.")
    tell(labelled.ledger)
    return result


def audit_model(
    model: Any,
    inputs: Any,
    *,
    features: Sequence[str] | None = None,
    threshold: float = 0.5,
    labels: str | Path | None = None,
    label: str | None = None,
    family: str | None = None,
    local: Sequence[str] = (),
    budget: str | tuple[float, int, int] = DEFAULT_BUDGET,
    seed: int = 0,
    since: Timestamp = None,
    until: Timestamp = None,
    tz: str | None = None,
    columns: Columns = None,
    obfuscate: bool = True,
) -> AuditReport:
    """Simulate evasion on flows or, with `label`, on a table, and report what a model still finds.

    `model` is ours or its path; or a fitted scikit-learn or LightGBM model, a pipeline or a
    function, which flags scores above `threshold`. It gets the columns that it was fitted on: of
    `flow_features` and the flow table, or the table's own.
    """
    source = _require_rows(inputs)
    read_options = ReadOptions(local, since, until, tz, columns=columns or {}, traced=True)
    external_options = (
        None if features is None else list(map(str, features)),
        threshold,
        handovers(inputs),
    )
    table_options = TableOptions.given(label, family, columns=columns)
    options = AuditOptions(
        read_options, labels, budget, seed, obfuscate, False, *external_options, table_options
    )
    report = audit(model, source.inputs, options)[0]
    if report.simulated or "row" not in report.verdicts:
        return replace(report, verdicts=convert_to_frame_type(report.verdicts, source.frame_type))
    return replace(report, verdicts=source.convert_result(report.verdicts, report.verdicts["row"]))


def _add_zones(options: ReadOptions, zones: Zones, inputs: Any) -> ReadOptions:
    pairs = [
        (name, path) for name, paths in (zones or {}).items() for path in list_input_names(paths)
    ]
    names = () if inputs is None else list_input_names(inputs)
    return replace(options, zones=check_zone_paths(pairs, names))


def _require_rows(inputs: Any) -> CallerInput:
    source = CallerInput(inputs)
    if isinstance(source.inputs, pl.DataFrame) and source.inputs.is_empty():
        raise InputError(f"{FRAME_NAME} has no rows")
    return source


def _list_unused_columns(source: CallerInput, read_options: ReadOptions) -> list[str]:
    assert isinstance(source.inputs, pl.DataFrame)
    return find_unused_columns(
        source.inputs, ReadContext(FRAME_NAME, Ledger(), columns=read_options.columns)
    )
