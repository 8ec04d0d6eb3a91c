"""`flows`: the flow table of some inputs, or of a state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset, open_flows
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.zones import unqualify_endpoints
from stoutflow.read.options import Inputs, ReadOptions
from stoutflow.run.captures import open_packet_inputs
lazy from stoutflow.features.asnm import Recording
lazy from stoutflow.features.asnm.recording import resolve_capture_files
lazy from stoutflow.state.migration import read_state
lazy from stoutflow.state.queries import get_coverage, load_flows
lazy from stoutflow.state.store import DATABASE_NAME, FORMAT_1_NAME


def find_state(inputs: Sequence[str | Path], state: Path | None = None) -> Path | None:
    """Return the input that is a state's directory, or `state` if there are no `inputs`."""
    directories = filter(Path.is_dir, map(Path, inputs))
    states = [
        d for d in directories if (d / DATABASE_NAME).exists() or (d / FORMAT_1_NAME).exists()
    ]
    if states and len(inputs) > 1:
        raise InputError(f"{states[0]} is a state, which cannot be read together with other inputs")
    return next(iter(states), None) if inputs else state


def read_flow_table[Result](
    inputs: Inputs,
    options: ReadOptions,
    consume: Callable[[Iterable[pl.DataFrame]], Result],
    asnm: bool = False,
) -> tuple[Result, Ledger]:
    """`consume` gets the flows in time order; with `asnm`, TCP connections with those features."""
    with (
        open_packet_inputs(inputs, asnm) as readable_inputs,
        open_flows(readable_inputs, options) as dataset,
    ):
        if warning := dataset.ledger.describe_unclear_labels():
            dataset.ledger.warn(warning)
        if asnm:
            recording = Recording(resolve_capture_files(dataset.inputs))
            return consume(recording.tables(unqualify_endpoints(dataset.collect()))), dataset.ledger
        return consume(_iter_sorted_flows(dataset)), dataset.ledger


def read_stored_flow_table[Result](
    directory: Path, options: ReadOptions, consume: Callable[[Iterable[pl.DataFrame]], Result]
) -> tuple[Result, Ledger]:
    span = options.get_time_bounds()
    with (
        read_state(directory) as store,
        load_flows(store, [span], replace(options, names=False)) as dataset,
    ):
        if not dataset.ledger.used:
            raise InputError(f"{directory} holds no flows of that time")
        if (expiry := get_coverage(store, span)[2]) > span[0]:
            dataset.ledger.warn(f"the flows until {dataset.period.clock(expiry)} have expired")
        return consume(_iter_sorted_flows(dataset)), dataset.ledger


def _iter_sorted_flows(dataset: FlowDataset) -> Iterator[pl.DataFrame]:
    return dataset.sort_by_time(map(unqualify_endpoints, dataset.iter_flows()))
