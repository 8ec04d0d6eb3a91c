"""Preparing inputs for commands that read packets as well as flows."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from stoutflow.read.options import Inputs, list_input_names

# The meter loads Numba, which flow logs do not need.
lazy from stoutflow.features.asnm.recording import resolve_capture_files, spool_pipes


@contextmanager
def open_packet_inputs(inputs: Inputs, required: bool, optional: bool = False) -> Iterator[Inputs]:
    """Spool pipes so that they can be read twice. If packets are `required`, refuse logs."""
    if isinstance(inputs, pl.DataFrame) or not (required or optional):
        yield inputs
        return
    with spool_pipes(list_input_names(inputs)) as names:
        if required:
            resolve_capture_files(names)
        yield names
