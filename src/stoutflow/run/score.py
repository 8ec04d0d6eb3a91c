"""Scoring flows with a detector, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

import polars as pl

from stoutflow.execution.dataset import AddRows, Tables
from stoutflow.execution.flows import FlowDataset, open_flows
from stoutflow.features.channel.conversations import hash_conversation
from stoutflow.features.flow.prevalence import (
    NetworkPrevalence,
    collect_observations,
    get_key_expressions,
)
from stoutflow.features.flow.sites import OBSCURITY, with_obscurity
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.attempts import is_attempt
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.zones import unqualify_endpoints
from stoutflow.formatting import format_count
from stoutflow.learn.classifiers import TableClassifier
from stoutflow.learn.detector import DECIDED_AT_ONCE, Detector
from stoutflow.learn.modelfile import Model, load_model
from stoutflow.read.options import Inputs, ReadOptions
from stoutflow.run.captures import open_packet_inputs
from stoutflow.run.empty_columns import (
    CellCounts,
    check_model_columns,
    count_cells,
    explain_unusable_model,
    list_column_warnings,
    warn_of_missing_names,
)
from stoutflow.run.score_table import format_label_metrics, load_table_for_model, score_table
from stoutflow.run.train_table import refuse_flow_options
lazy from stoutflow.features.asnm import Recording
lazy from stoutflow.features.asnm.recording import resolve_capture_files

_FEATURE_BATCH_FLOW_COUNT = 200_000
_LARGE_PARTITION_LOCK = Lock()  # bounds memory, whatever the thread count
# On each side: one for the feature window, and one for flows that a delay could move into it.
_CONTEXT_BUCKET_COUNT = 2


@dataclass(frozen=True)
class Scores[Result]:
    result: Result
    ledger: Ledger
    noun: str  # "flow" or "row"
    outcome: str
    notes: Sequence[str] = ()
    metrics: Sequence[str] = ()  # against a table's labels


def score[Result](
    model: Model | str | Path,
    inputs: Inputs,
    options: ReadOptions,
    consume: Callable[[Iterator[pl.DataFrame]], Result],
) -> Scores[Result]:
    """`consume` gets batches of scored flows in time order, or of a table's rows in input order."""
    loaded_model = model if isinstance(model, Model) else load_model(model)
    detector = loaded_model.detector
    if isinstance(detector, TableClassifier):
        refuse_flow_options(**options.get_flow_options())
        table = load_table_for_model(loaded_model, inputs)
        rows = score_table(detector, table)
        outcome = f"{rows['malicious'].sum():,} flagged, none proven."
        metrics = list(format_label_metrics(detector, table, rows["malicious"]))
        label_notes = table.ledger.list_label_notes()
        return Scores(consume(iter([rows])), table.ledger, "row", outcome, label_notes, metrics)
    totals: Counter[str] = Counter()

    def count_verdicts(batch: pl.DataFrame) -> pl.DataFrame:
        totals.update(
            batch.select(
                pl.sum("malicious", "proven"), nonconforming=_count_nonconforming(batch)
            ).row(0, named=True)
        )
        return batch

    with (
        open_packet_inputs(inputs, bool(detector.packet_features)) as readable_inputs,
        open_flows(readable_inputs, replace(options, names=detector.reads_names)) as dataset,
    ):
        batches = _check_partitions(
            map_scored_partitions(dataset, detector, unqualify_endpoints), loaded_model, dataset
        )
        result = consume(map(count_verdicts, dataset.sort_by_time(batches)))
    notes = [f"Local networks: {', '.join(dataset.local.names())}."]
    if totals["nonconforming"]:
        notes.append(f"{totals['nonconforming']:,} flows fit no application's envelope.")
    outcome = f"{totals['malicious']:,} flagged, {totals['proven']:,} of them proven."
    return Scores(result, dataset.ledger, "flow", outcome, notes)


def _check_partitions(
    batches: Iterator[pl.DataFrame], model: Model, dataset: FlowDataset
) -> Iterator[pl.DataFrame]:
    """Sorting consumes all partitions first, so an InputError precedes any output."""
    cells: CellCounts = Counter()
    for batch in batches:
        cells += count_cells(batch)
        yield batch
    check_model_columns(model, cells, dataset.ledger)
    warn_of_missing_names(model, dataset.has_events, dataset.ledger)


def score_conversations(dataset: FlowDataset, model: Model) -> tuple[pl.DataFrame, list[str]]:
    """For a scan: return the verdicts on each conversation that has flagged flows, and notes."""

    def aggregate_conversations(flows: pl.DataFrame) -> tuple[pl.DataFrame, int, CellCounts]:
        flagged = flows.filter("malicious", is_attempt())
        rows = flagged.select("score", "proven", "reasons", channel=hash_conversation())
        conversations = rows.sort("score", "reasons").group_by("channel")
        sums = pl.sum("proven", "score"), pl.last("reasons")
        verdicts = conversations.agg(
            *sums, flagged=pl.len(), top=pl.max("score"), fpr=model.card.fpr
        )
        return verdicts, flows.select(_count_nonconforming(flows)).item(), count_cells(flows)

    verdicts, nonconforming_counts, cells = zip(
        *map_scored_partitions(dataset, model.detector, aggregate_conversations), strict=True
    )
    note = (
        f"{format_count(sum(nonconforming_counts), 'flow')} fit no application's envelope,"
        " which is no"
        " finding by itself: `score` says which, and why."
    )
    cell_counts = sum(cells, Counter[tuple[str, bool]]())
    if reason := explain_unusable_model(
        model, cell_counts
    ):  # the other signals may not need those columns
        return verdicts[0].clear(), [f"The model was not used, because {reason}."]
    return pl.concat(verdicts), [
        *[note] * any(nonconforming_counts),
        *list_column_warnings(model, cell_counts),
    ]


def _count_nonconforming(scores: pl.DataFrame) -> pl.Expr:
    return (~pl.col("conforming")).sum() if "conforming" in scores else pl.lit(0)


def score_flows(
    flows: pl.DataFrame,
    detector: Detector,
    prevalence: NetworkPrevalence,
    is_selected: pl.Series | None = None,
) -> pl.DataFrame:
    """Append verdicts and `reasons`. `flows` must include all flows of their clients."""
    features = detector.describe(flows, prevalence)
    if is_selected is not None:  # the other flows only provide context
        flows, features = flows.filter(is_selected), features.filter(is_selected)
    verdicts = pl.concat(map(detector.decide, features.iter_slices(DECIDED_AT_ONCE)))
    if "proven_against" not in verdicts:
        verdicts = verdicts.with_columns(proven_against=pl.lit(""))
    flagged = verdicts["malicious"]
    reasons = pl.Series("reasons", dtype=pl.String).clear(flows.height)
    if flagged.any():
        reasons = reasons.scatter(flagged.arg_true(), detector.reasons(features.filter(flagged)))
    flows = flows.drop(OBSCURITY, strict=False).hstack(verdicts.drop("proven_against"))
    return flows.hstack([reasons, verdicts["proven_against"]])


def score_by_time_range(
    flows: pl.DataFrame,
    detector: Detector,
    prevalence: NetworkPrevalence,
    batch_flow_count: int = _FEATURE_BATCH_FLOW_COUNT,
) -> pl.DataFrame:
    """Like `score_flows`, but unordered. One busy client can make a partition very large."""
    if flows.height <= 2 * batch_flow_count:
        return score_flows(flows, detector, prevalence)
    buckets = flows.select(get_key_expressions(prevalence.pane)["pane"]).to_series()
    counts = buckets.alias("bucket").value_counts().sort("bucket")
    time_ranges = counts.group_by(pl.col("count").cum_sum() // batch_flow_count).agg(
        first=pl.min("bucket"), last=pl.max("bucket")
    )
    batches = []
    with _LARGE_PARTITION_LOCK:
        for first, last in time_ranges.select("first", "last").sort("first").rows():
            is_context = buckets.is_between(
                first - _CONTEXT_BUCKET_COUNT, last + _CONTEXT_BUCKET_COUNT
            )
            is_selected = buckets.filter(is_context).is_between(first, last)
            batches.append(score_flows(flows.filter(is_context), detector, prevalence, is_selected))
    return pl.concat(batches)


def map_scored_partitions[Result](
    dataset: FlowDataset, detector: Detector, work: Callable[[pl.DataFrame], Result]
) -> Iterator[Result]:
    """Apply `work` to the scored flows of each partition of the clients."""
    if detector.packet_features:
        yield from _score_connections(dataset, detector, work)
        return
    has_names, bucket_seconds = dataset.has_events and detector.reads_names, detector.pane

    def add_flows(add: AddRows, partition: FlowPartition) -> pl.DataFrame:
        add("flows", with_obscurity(partition, has_names))
        return collect_observations(partition.flows, bucket_seconds)

    def score_clients(tables: Tables) -> Result:
        return work(score_by_time_range(tables["flows"], detector, prevalence))

    by_client = dataset.create_dataset(pl.col("src_ip").hash())
    observations = list(dataset.repartition("joining", add_flows, by_client))
    prevalence = NetworkPrevalence.combine(
        observations, dataset.local, bucket_seconds, dataset.ledger.joining.one_way
    )
    del observations
    yield from by_client.map("scoring", score_clients)


def _score_connections[Result](
    dataset: FlowDataset, detector: Detector, work: Callable[[pl.DataFrame], Result]
) -> Iterator[Result]:
    """Score with a detector that reads packets. It holds the captures in memory."""
    recording, names = Recording(resolve_capture_files(dataset.inputs)), detector.packet_features
    flows, batches = dataset.collect(), []
    prevalence = NetworkPrevalence.of(flows, dataset.local, detector.pane)
    for batch in flows.iter_slices(DECIDED_AT_ONCE):
        batches.append(
            score_flows(recording.attach(batch, names), detector, prevalence).drop(names)
        )
        dataset.progress("scoring", sum(map(len, batches)), flows.height)
    verdicts = pl.concat(batches)
    if unscored_count := int((~verdicts["scored"]).sum()):
        dataset.ledger.warn(
            f"{format_count(unscored_count, 'flow')} not scored: the model judges only TCP"
        )
    yield work(verdicts)
