"""`stoutflow score`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from stoutflow.cli import options
from stoutflow.files import kinds
lazy from stoutflow.report.table import table_format, write_table
lazy from stoutflow.run.score import score as run_score


def score(
    context: Context,
    model: Annotated[Path, Argument(metavar="MODEL", help="A model from `train`.")],
    inputs: options.Inputs,
    output: options.TableFile,
    local: options.Local = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
    cluster: options.Cluster = None,
) -> None:
    """Write the flows, or a table's rows, with a model's verdict on each."""
    table_format(output)
    options.guard(context, [(output, kinds.SCORES)], inputs, model)
    with options.reading(context, local, since, until, tz, cluster=cluster) as how:
        scores = run_score(model, inputs, how, lambda parts: write_table(parts, output))
    written = f"Wrote {scores.result:,} {scores.noun}s to {output}: {scores.outcome}"
    options.account(scores.ledger, *scores.notes, written)
    for line in scores.metrics:
        print(line)
