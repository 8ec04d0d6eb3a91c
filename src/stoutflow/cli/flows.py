"""`stoutflow flows`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Literal

from typer import Context, Option

from stoutflow.cli import options
from stoutflow.errors import InputError
from stoutflow.files import kinds
lazy from stoutflow.report.table import table_format, write_table
lazy from stoutflow.run.flows import find_state, read_flow_table, read_stored_flow_table


def flows(
    context: Context,
    output: options.TableFile,
    inputs: options.InputsOrState = None,
    state: options.StateFolder = None,
    features: Annotated[
        Literal["asnm"] | None,
        Option(help="Write only the TCP connections of captures, with their ASNM features."),
    ] = None,
    local: options.Local = None,
    zone: options.Zones = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Write the flow table: one row a connection, client first, in time order."""
    gc.set_threshold(1_000_000)  # more objects than loading Numba makes, none of them garbage
    table_format(output)
    if (state := find_state(inputs or (), state)) and features:
        raise InputError("--features needs captures, and a state keeps no packets")
    inputs = [] if state else inputs or []
    options.guard(context, [(output, kinds.FLOW_TABLE)], inputs, state=state)
    zones = options.parse_zones(context, zone, inputs)
    write = partial(write_table, path=output)
    with (
        _without("scipy", "cffi"),
        options.reading(context, local, since, until, tz, zones=zones) as how,
    ):
        if state:
            rows, ledger = read_stored_flow_table(state, how, write)
        else:
            rows, ledger = read_flow_table(inputs, how, write, bool(features))
    what = "TCP connections" if features else "flows"
    options.account(ledger, f"Wrote {rows:,} {what} to {output}.")


@contextmanager
def _without(*packages: str) -> Iterator[None]:
    """Make imports of these fail. Numba loads its optional packages if it can, which is slow."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
