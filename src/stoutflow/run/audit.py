"""`audit`: from inputs and a model to a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from stoutflow.audit.core import audit_features, unattacked
from stoutflow.audit.flows import NOTE, audit_flows, evading_flows, infections
from stoutflow.audit.packets import audit_connections, with_techniques
from stoutflow.audit.recall import measure
from stoutflow.audit.result import AuditReport
from stoutflow.audit.target import Target
from stoutflow.errors import InputError
from stoutflow.evade.threat import DEFAULT_BUDGET, Budget, parse_budget
from stoutflow.execution.flows import sort_flows_by_time
from stoutflow.features.asnm import Recording
from stoutflow.features.asnm.recording import are_captures, resolve_capture_files
from stoutflow.features.flow.basic import RAW_SIZES
from stoutflow.features.flow.prevalence import BUCKET_SECONDS, NetworkPrevalence
from stoutflow.features.flow.registry import FEATURES
from stoutflow.features.flow.sites import OBSCURITY
from stoutflow.flows.labels import format_label_values
from stoutflow.flows.schema import ROW_INDEX, ROW_INDICES
from stoutflow.flows.zones import unqualify_endpoints
from stoutflow.learn.classifiers import TableClassifier, truth_of
from stoutflow.learn.handover import FlowColumns, Handover, TableColumns, leak_notes
from stoutflow.learn.labels import Labeller
from stoutflow.learn.modelfile import Model, load_model
from stoutflow.progress import Progress
from stoutflow.read.options import Inputs, ReadOptions, list_input_names
from stoutflow.read.tables import Table, TableOptions, load_table
from stoutflow.run.captures import open_packet_inputs
from stoutflow.run.empty_columns import (
    check_model_columns,
    count_cells,
    require_sizes,
    warn_of_missing_names,
)
from stoutflow.run.labelled import LabelledFlows, read_labelled_flows
from stoutflow.run.score_table import load_table_for_model
from stoutflow.run.train_table import is_table_request, refuse_flow_options
lazy from stoutflow.audit.foreign import Foreign, class_meanings, foreign_target


def create_table_target(external_model: Foreign, table: Table, inputs: Inputs) -> Target:
    names = external_model.columns([table.original_names[name] for name in table.features.columns])
    columns, labels = TableColumns.among(names, table, inputs), table.ledger.labels
    missing_names = [name for name in names if name not in columns.names]
    missing_error = (
        f"the model reads {', '.join(missing_names)}, which the table lacks or has as its label"
    )
    scores = external_model.scorer(columns.rows, missing_error if missing_names else None, labels)
    notes = leak_notes(external_model.name, columns, table)
    if classes := class_meanings(external_model.model, labels):
        attacks = (name for name in classes if classes[name] != "benign")
        notes.append(
            f"The model's classes that count as malicious: {format_label_values(attacks)}."
        )
    return Target(
        external_model.name,
        lambda rows: external_model.verdicts(scores(columns(rows))),
        notes=notes,
    )


def audit_table(
    target: Target, table: Table, budget: Budget, seed: int, progress: Progress
) -> AuditReport:
    """`target` receives rows of the table's features, with a ROW_INDEX column."""
    if not table.malicious.count():
        raise InputError("no row has a label that says whether it is benign: name one with --label")
    features, truth = (
        table.features.with_row_index(ROW_INDEX),
        truth_of(table.malicious, table.classes),
    )
    if table.malicious.any():
        report = _audit_padding(target, features, table, budget, seed, progress)
    else:
        report = unattacked(target.name, truth, measure(truth, target.flags(features)), [])
    notes = [*table.ledger.list_label_notes(), *target.notes, *report.notes]
    return replace(report, notes=notes, input=table.ledger, noun="row")


def _audit_padding(
    target: Target,
    features: pl.DataFrame,
    table: Table,
    budget: Budget,
    seed: int,
    progress: Progress,
) -> AuditReport:
    if not (sizes := table.sizes):
        raise InputError(
            f"an audit pads duration, and bytes and packets each way, and this {table.layout} input"
            " lacks some of those columns; `score` measures a stoutflow model without evasion"
        )
    duration, sent, received, sent_packets, received_packets = (
        pl.col(c).fill_null(0).clip(0) for c in sizes.columns
    )
    raw_sizes = table.features.select(
        duration=duration * sizes.unit,
        sent=sent,
        received=received,
        packets=sent_packets + received_packets,
    )
    padded_columns = sizes.columns[: len(RAW_SIZES)]

    def decide(padded: pl.DataFrame) -> pl.DataFrame:
        added = padded.select(RAW_SIZES) - raw_sizes[padded["row"]]
        return target.decide(sizes.padded(features[padded["row"]], added))

    note = (
        f"Padding raised only {', '.join(padded_columns)}. Other columns that it would move, such"
        " as rates"
        " and means, were not recomputed: so nothing is proven, and the figures under padding may"
        " be too high or too low."
    )
    # Pass only RAW_SIZES, because the table's columns may have the names of flow features.
    padding_target, truth = (
        Target(target.name, decide, notes=[note]),
        truth_of(table.malicious, table.classes),
    )
    report = audit_features(
        padding_target, raw_sizes.with_row_index("row"), truth, budget, seed, progress=progress
    )
    if table.places is None:
        return report
    row_indices = table.places.gather(report.verdicts["row"])
    return replace(report, verdicts=report.verdicts.with_columns(row=row_indices))


_FLOW_KEY = ("start", "src_ip", "src_port", "dst_ip", "dst_port", "proto")


@dataclass(frozen=True)
class AuditOptions:
    read_options: ReadOptions
    labels: str | Path | None = None
    budget: str | tuple[float, int, int] = DEFAULT_BUDGET
    seed: int = 0
    obfuscate: bool = True
    evaded: bool = False  # whether to return the flows with their evasive padding
    features: Sequence[str] | None = None  # this and the next two describe an external model
    threshold: float = 0.5
    input_adapters: Sequence[Handover] = (Handover(),)
    table_options: TableOptions = field(default_factory=TableOptions)


def audit(
    model: Any, inputs: Inputs, options: AuditOptions
) -> tuple[AuditReport, pl.DataFrame | None]:
    """Return the report, and the evading flows if `options.evaded` is set."""
    budget = parse_budget(options.budget)
    if not isinstance(model, Model | str | Path):
        return _audit_external_model(model, inputs, budget, options), None
    if options.features is not None or options.threshold != 0.5:
        raise InputError("a stoutflow model brings its own features and threshold")
    file, model = (None, model) if isinstance(model, Model) else (model, load_model(model))
    name = f"{Path(file).name} ({model.card.recipe})" if file else model.card.recipe
    read_options, detector = options.read_options, model.detector
    if isinstance(detector, TableClassifier):
        refuse_flow_options(
            labels=options.labels, evaded=options.evaded, **read_options.get_flow_options()
        )
        table = load_table_for_model(model, inputs, options.table_options)
        target = Target(name, detector.decide)
        report = audit_table(target, table, budget, options.seed, read_options.progress)
        return _add_overlap_note(report, model), None
    if options.table_options.label or options.table_options.family:
        raise InputError("--label and --family are for tables, and this is a model of flows")
    target = Target.of(detector, name)
    if options.evaded and target.packet_features:
        raise InputError("--evaded writes padded flows, which an ASNM model cannot score")
    with open_packet_inputs(
        inputs, required=bool(target.packet_features), optional=True
    ) as readable_inputs:
        needs_all_flows = bool(target.packet_features) or options.evaded
        labelled = _read_flows(
            readable_inputs, options, detector.reads_names, needs_all_flows, target.pane
        )
        check_model_columns(model, count_cells(labelled.flows), labelled.ledger)
        warn_of_missing_names(model, OBSCURITY in labelled.flows, labelled.ledger)
        report = _audit_labelled(target, labelled, budget, options)
    padded_flows = (
        unqualify_endpoints(evading_flows(labelled.flows, report)) if options.evaded else None
    )
    return _add_overlap_note(_add_flow_columns(report, labelled), model), padded_flows


def _audit_external_model(
    model: Any, inputs: Inputs, budget: Budget, options: AuditOptions
) -> AuditReport:
    read_options = options.read_options
    external_model = Foreign(model, options.features, options.threshold, options.input_adapters)
    names = external_model.columns(tuple(FEATURES))
    # A known table with addresses and times can be read either way: the model's columns decide.
    uses_flow_features = external_model.is_estimator and set(names) <= set(FEATURES)
    reads_flows = uses_flow_features and options.table_options.label is None
    flow_options = {"labels": options.labels, **read_options.get_flow_options()}
    if not reads_flows and is_table_request(inputs, options.table_options, None, **flow_options):
        table = load_table(inputs, options.table_options)
        target = create_table_target(external_model, table, inputs)
        return audit_table(target, table, budget, options.seed, read_options.progress)
    columns = FlowColumns.among(names, inputs)
    with open_packet_inputs(inputs, required=False, optional=True) as readable_inputs:
        labelled = _read_flows(
            readable_inputs,
            options,
            names=True,
            needs_all_flows=False,
            bucket_seconds=BUCKET_SECONDS,
        )
        require_sizes(count_cells(labelled.flows), labelled.ledger)
        features = columns.describe(
            labelled.flows, NetworkPrevalence.of(labelled.flows, labelled.local)
        )
        report = _audit_labelled(
            foreign_target(external_model, columns, features), labelled, budget, options
        )
    return _add_flow_columns(report, labelled)


def _read_flows(
    inputs: Inputs, options: AuditOptions, names: bool, needs_all_flows: bool, bucket_seconds: int
) -> LabelledFlows:
    # Do not sample: captures are rewritten in full, and --evaded writes every flow.
    seed = None if needs_all_flows or are_captures(list_input_names(inputs)) else options.seed
    labeller = Labeller.read(options.labels, options.read_options.tz)
    labelled = read_labelled_flows(
        inputs, replace(options.read_options, names=names), labeller, seed, bucket_seconds
    )
    if not (labelled.flows["label"] == "malicious").any():
        if any(rule.verdict == "malicious" for rule in labeller.rules):
            raise InputError(
                f"no flow is labelled malicious: no malicious rule in {options.labels} matches"
                " these flows, or a later rule overrules it"
            )
        if options.evaded:
            raise InputError("--evaded needs malicious flows: name them with --labels RULES")
    return labelled


def _add_flow_columns(report: AuditReport, labelled: LabelledFlows) -> AuditReport:
    """Add each verdict's flow key. Its `row` becomes a frame's row index, or null in a sample."""
    verdicts = report.verdicts
    if verdicts.is_empty():
        return report
    if report.simulated:
        return replace(report, verdicts=verdicts.with_columns(row=pl.lit(None, pl.UInt32)))
    flows = labelled.flows[verdicts["row"]]
    verdicts = verdicts.hstack(unqualify_endpoints(flows.select(_FLOW_KEY)))
    if ROW_INDICES in flows:
        weight = pl.col("weight") / flows[ROW_INDICES].list.len()
        verdicts = (
            verdicts.with_columns(row=flows[ROW_INDICES], weight=weight).explode("row").sort("row")
        )
    elif labelled.excluded_observations:  # a sample
        verdicts = verdicts.with_columns(row=pl.lit(None, pl.UInt32))
    return replace(report, verdicts=verdicts)


def _add_overlap_note(report: AuditReport, model: Model) -> AuditReport:
    """A gate passes easily on the training data, so add a note if the counts equal the card's."""
    if (report.benign, report.families) != (model.card.benign, model.card.malicious):
        return report
    note = f"These seem to be the {report.noun}s that the model was trained on: audit it on others."
    return replace(report, notes=[note, *report.notes])


def _audit_labelled(
    target: Target, labelled: LabelledFlows, budget: Budget, options: AuditOptions
) -> AuditReport:
    seed, progress, obfuscate = options.seed, options.read_options.progress, options.obfuscate
    flows, local = labelled.flows, labelled.local
    target = replace(target, one_way=labelled.ledger.joining.one_way)
    if target.packet_features:
        recording = Recording(resolve_capture_files(labelled.inputs))
        report = audit_connections(target, recording, flows, local)
        if obfuscate:
            report = with_techniques(report, target, recording, flows, local, seed, progress)
    else:
        report = _audit_flows(target, labelled, budget, options)
        if obfuscate and are_captures(labelled.inputs):
            recording = Recording(resolve_capture_files(labelled.inputs))
            try:
                report = with_techniques(report, target, recording, flows, local, seed, progress)
            except InputError as error:  # too large to rewrite: the other results remain valid
                note = f"Obfuscation was not measured: {error}"
                report = replace(report, notes=[*report.notes, note])
    return replace(report, notes=[*report.notes, *labelled.notes], input=labelled.ledger)


def _audit_flows(
    target: Target, labelled: LabelledFlows, budget: Budget, options: AuditOptions
) -> AuditReport:
    """If no flow is malicious, inject synthetic ones."""
    flows, local, seed = (
        labelled.flows.drop(ROW_INDICES, strict=False),
        labelled.local,
        options.seed,
    )
    run_audit = partial(audit_flows, target, local=local, budget=budget, seed=seed)
    run_audit = partial(
        run_audit, progress=options.read_options.progress, others=labelled.excluded_observations
    )
    if (flows["label"] == "malicious").any():
        return run_audit(flows)
    if (injected_flows := infections(flows, local, target.pane, seed)).is_empty():
        return run_audit(flows)
    report = run_audit(sort_flows_by_time(pl.concat([flows, injected_flows])))
    # The injected flows change the real ones' features, and must not change the reported FPR.
    flagged = target.flags(
        target.describe(flows, target.crowd(flows, local, labelled.excluded_observations))
    )
    clean = replace(report.recalls["clean"], fpr=measure(flows, flagged).fpr)
    recalls, notes = report.recalls | {"clean": clean}, [NOTE, *report.notes]
    return replace(report, recalls=recalls, notes=notes, simulated=True)
