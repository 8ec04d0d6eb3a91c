"""Labelled flows in bounded memory: all of a small input, or a sample by host and time range."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset, open_flows, sort_flows_by_time
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import (
    BUCKET_SECONDS,
    NetworkPrevalence,
    collect_observations,
)
from stoutflow.features.flow.registry import FEATURES, MAX_DELAY_SECONDS
from stoutflow.features.flow.sites import with_obscurity
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.labels import Labeller
from stoutflow.read.options import Inputs, ReadOptions

MAX_SAMPLE_FLOW_COUNT = 600_000
MAX_RECORD_COUNT = 10_000_000  # unsampled; each takes about 700 bytes with its features
_BUCKETS_PER_RANGE = 6  # a host's time buckets sampled together, plus one each side as context
_SHARD_COUNT = 16  # of a host's servers, so that a very busy host can be sampled partially
_HOST_KEY, _UNIT_KEY = ["host", "time_range"], ["host", "time_range", "shard"]


class FlowSample(NamedTuple):
    flows: pl.DataFrame  # in time order
    excluded_observations: Sequence[pl.DataFrame] = ()  # of the other flows, for prevalence
    notes: Sequence[str] = ()


class LabelledFlows(NamedTuple):
    flows: pl.DataFrame
    local: LocalNetworks
    ledger: Ledger
    notes: list[str]
    inputs: Sequence[str | Path] = ()
    excluded_observations: Sequence[pl.DataFrame] = ()  # as in `FlowSample`


def read_labelled_flows(
    inputs: Inputs,
    options: ReadOptions,
    labeller: Labeller,
    seed: int | None = None,
    bucket_seconds: int = BUCKET_SECONDS,
) -> LabelledFlows:
    """With a `seed`, a large input is sampled."""
    with open_flows(inputs, options) as dataset:
        selected = (
            collect_all_flows(dataset, labeller)
            if seed is None
            else sample_flows(dataset, labeller, seed, bucket_seconds)
        )
        local = dataset.local
    notes = [*selected.notes, *dataset.ledger.list_label_notes(), *labeller.notes()]
    notes.append(f"Local networks: {', '.join(local.names())}.")
    return LabelledFlows(
        selected.flows, local, dataset.ledger, notes, dataset.inputs, selected.excluded_observations
    )


def compute_feature_table(labelled: LabelledFlows) -> pl.DataFrame:
    return add_derived_sizes(
        compute_flow_features(labelled.flows, NetworkPrevalence.of(labelled.flows, labelled.local))
    ).select(*FEATURES)


def collect_all_flows(dataset: FlowDataset, labeller: Labeller) -> FlowSample:
    _require_unambiguous_labels(dataset)
    if dataset.ledger.used > MAX_RECORD_COUNT:
        raise InputError(
            f"{dataset.ledger.used:,} records are more than the {MAX_RECORD_COUNT:,} that this"
            " can hold in memory: choose a period with --since and --until"
        )
    partitions = dataset.map_partitions(
        "joining", partial(with_obscurity, has_names=dataset.has_events)
    )
    return FlowSample(labeller.apply(sort_flows_by_time(pl.concat(partitions))))


def sample_flows(
    dataset: FlowDataset,
    labeller: Labeller,
    seed: int,
    bucket_seconds: int = BUCKET_SECONDS,
    max_count: int = MAX_SAMPLE_FLOW_COUNT,
) -> FlowSample:
    """Sample about `max_count` flows. Up to half are reserved for hosts with malicious flows."""
    if dataset.ledger.used <= max_count:
        return collect_all_flows(dataset, labeller)
    _require_unambiguous_labels(dataset)
    counts = (
        labeller.apply(flows)
        .group_by(_get_unit_keys(bucket_seconds, 0))
        .agg(pl.len(), malicious=pl.col("label").eq_missing("malicious").sum())
        for flows in dataset.iter_flows()
    )
    units = pl.concat(counts).group_by(_UNIT_KEY).sum().cast({"len": pl.Int64})
    selected_units = _select_units(
        units, max_count * _BUCKETS_PER_RANGE // (_BUCKETS_PER_RANGE + 2), seed
    )
    # A shard with no flows in the time range may have some in the adjacent buckets.
    shards = pl.int_range(_SHARD_COUNT, dtype=pl.UInt64, eager=True).to_frame("shard")
    shards = (
        selected_units.select(_HOST_KEY)
        .unique()
        .join(shards, how="cross")
        .join(units, _UNIT_KEY, "anti")
    )
    selected_hashes = (
        pl.concat([selected_units.select(_UNIT_KEY), shards])
        .select(pl.struct(_UNIT_KEY).hash())[:, 0]
        .implode()
    )
    # Feature bounds under delay read slightly further back.
    shifts = 0, -bucket_seconds, bucket_seconds + 3 * MAX_DELAY_SECONDS
    is_sampled, before, after = (
        pl.struct(_get_unit_keys(bucket_seconds, shift)).hash().is_in(selected_hashes)
        for shift in shifts
    )

    def split_partition(partition: FlowPartition) -> tuple[pl.DataFrame, pl.DataFrame]:
        flows = with_obscurity(partition, dataset.has_events)
        is_retained = flows.select(is_sampled | before | after).to_series()
        retained = Labeller(labeller.rules).apply(flows.filter(is_retained))
        retained = retained.with_columns(pl.when(is_sampled).then(pl.col("label", "family")))
        # Copy the strings, because views would retain the whole partition's buffers.
        return retained.with_columns(pl.col(pl.String) + ""), collect_observations(
            flows.filter(~is_retained), bucket_seconds
        )

    tables, excluded_observations = zip(
        *dataset.map_partitions("sampling", split_partition), strict=True
    )
    (flow_count, malicious_count), (total_count, total_malicious_count) = (
        table.select(pl.sum("len", "malicious")).row(0) for table in (selected_units, units)
    )
    note = (
        f"The figures are of a seeded sample of hosts and hours: {flow_count:,} of"
        f" {total_count:,} flows,"
        f" with {malicious_count:,} of the {total_malicious_count:,} malicious ones. Prevalence"
        " counts all flows."
    )
    return FlowSample(sort_flows_by_time(pl.concat(tables)), excluded_observations, [note])


def _require_unambiguous_labels(dataset: FlowDataset) -> None:
    if error_message := dataset.ledger.describe_unclear_labels():
        raise InputError(error_message)


def _get_unit_keys(bucket_seconds: int, shift_seconds: int) -> list[pl.Expr]:
    return [
        pl.col("src_ip").hash().alias("host"),
        (
            (pl.col("start").dt.epoch("s") + shift_seconds) // (bucket_seconds * _BUCKETS_PER_RANGE)
        ).alias("time_range"),
        (pl.col("dst_ip").hash() % _SHARD_COUNT).alias("shard"),
    ]


def _select_units(units: pl.DataFrame, max_count: int, seed: int) -> pl.DataFrame:
    size, is_infected = pl.col("len"), pl.sum("malicious").over(_HOST_KEY) > 0
    units = units.sort(*_HOST_KEY, -pl.col("malicious").cast(pl.Int64), "shard")
    units = units.filter((size.cum_sum() - size).over(_HOST_KEY) < max_count // 8)
    host_ids = units.select(pl.struct(_HOST_KEY).rle_id()).to_series()
    random_ranks = pl.Series(np.random.default_rng(seed).permutation(host_ids.n_unique())).gather(
        host_ids
    )
    units = units.sort(random_ranks, maintain_order=True)
    units = units.with_columns(before=(size * is_infected).cum_sum() - size)
    has_priority = is_infected & (pl.min("before").over(_HOST_KEY) < max_count // 2)
    units = units.sort(~has_priority, maintain_order=True).with_columns(
        before=size.cum_sum() - size
    )
    return units.filter(pl.min("before").over(_HOST_KEY) < max_count)
