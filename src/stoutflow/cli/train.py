"""`stoutflow train`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from stoutflow.cli import options
from stoutflow.files import kinds
lazy from stoutflow.learn.card import card_lines
lazy from stoutflow.read.tables import TableOptions
lazy from stoutflow.report.text import plain
lazy from stoutflow.run.train import TrainOptions
lazy from stoutflow.run.train import train as run_train


def train(
    context: Context,
    inputs: options.Inputs,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file.")],
    labels: options.Labels = None,
    label: options.Label = None,
    family: options.Family = None,
    drop: options.DropColumn = None,
    keep: options.KeepColumn = None,
    fpr: Annotated[
        float, Option(metavar="RATE", help="The share of benign flows that may be flagged.")
    ] = 0.001,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The detector. Default: hardened; for tables, wary-forest.",
        ),
    ] = None,
    apps: Annotated[
        Path | None, Option(metavar="PROFILES", help="Application profiles, for AppCon.")
    ] = None,
    seed: options.Seed = 0,
    local: options.Local = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Train a detector on flows, labelled or not, or on a table, for a false-positive rate."""
    options.guard(context, [(output, kinds.MODEL)], inputs, labels, apps)
    with options.reading(context, local, since, until, tz) as how:
        choice = TableOptions.given(label, family, drop, keep, how.columns)
        request = TrainOptions(how, labels, choice, fpr, recipe, apps, seed)
        model, ledger, notes = run_train(inputs, request, options.say)
    model.save(output)
    options.account(ledger, *notes, f"Wrote the model to {output}.")
    print("\n".join(map(plain, card_lines(model.card))))
