"""`stoutflow reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from stoutflow import papers
from stoutflow.cli import options
lazy from stoutflow.papers.render import print_comparison, write_comparison
lazy from stoutflow.report.progress import show_progress


def reproduce(
    context: Context,
    paper: Annotated[str, Argument(help=f"One of: {', '.join(papers.PAPERS)}.")],
    data: Annotated[Path, Option(metavar="DIR", help="A folder that holds the paper's data sets.")],
    json: options.JsonFile = None,
    full: Annotated[
        bool, Option("--full", help="Give slow learners every row. It can take hours.")
    ] = False,
) -> None:
    """Run a paper's protocol, and show its published figures beside ours."""
    options.guard(context, options.reports(json, None), [], data)
    with show_progress() as progress:
        comparison = papers.reproduce(paper, data, progress, full=full)
    if json:
        write_comparison(comparison, json)
    print_comparison(comparison, options.console(json))
