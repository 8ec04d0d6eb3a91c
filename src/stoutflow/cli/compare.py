"""`stoutflow compare`."""

import time
from typing import Annotated

from typer import Context, Exit, Option

from stoutflow.cli import options
lazy from stoutflow.compare.core import compare_recipes
lazy from stoutflow.compare.names import listing
lazy from stoutflow.compare.report.files import write_compare_html, write_compare_json
lazy from stoutflow.compare.report.summary import print_comparison
lazy from stoutflow.report.progress import show_progress


def _list_recipes(asked: bool) -> None:
    if asked:
        print("\n".join(listing()))
        raise Exit


def compare(
    context: Context,
    inputs: options.Inputs,
    test: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Test on this, in place of folds. Repeatable."),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Repeatable. Also 'default', 'all' or a pattern: 'bagging-*'."),
    ] = None,
    label: options.Label = None,
    family: options.Family = None,
    drop: options.DropColumn = None,
    keep: options.KeepColumn = None,
    labels: options.Labels = None,
    fpr: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="The false-positive rate to aim for. Default: 0.001 for flows, 0.01 for tables.",
        ),
    ] = None,
    folds: Annotated[int | None, Option(metavar="N", help="From 2 to 20. Default: 5.")] = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="Slow recipes are subsampled or left out to keep it.")
    ] = 300,
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Only this attack class against benign; repeatable. Or 'multi', to tell all"
            " classes apart. Default: 'binary'.",
        ),
    ] = None,
    list_recipes: Annotated[
        bool, Option("--list", help="List the recipes.", callback=_list_recipes, is_eager=True)
    ] = False,
    json: options.JsonFile = None,
    html: options.HtmlFile = None,
    seed: options.Seed = 0,
    local: options.Local = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Rank recipes on the same folds of labelled flows or a table."""
    started = time.monotonic()
    options.guard(context, options.reports(json, html), [*inputs, *(test or ())], labels)
    with show_progress() as progress:
        report = compare_recipes(
            inputs,
            test=test,
            recipes=recipe,
            label=label,
            family=family,
            drop=drop or (),
            keep=keep or (),
            labels=labels,
            fpr=fpr,
            folds=folds,
            budget=budget,
            classes=classes or "binary",
            seed=seed,
            local=local or (),
            since=since,
            until=until,
            tz=tz,
            columns=context.obj.columns,
            progress=progress,
            started=started,
        )
    if json:
        write_compare_json(report, json)
    if html:
        write_compare_html(report, html)
    print_comparison(report, options.console(json, html))
