"""`stoutflow demo`."""

from typing import Annotated

from typer import Context, Option

from stoutflow.cli import options
from stoutflow.cli.scan import publish
from stoutflow.cli.serve import Port
lazy from stoutflow.run.demo import open_demo_review, scan_demo
lazy from stoutflow.web.server import listening


def demo(
    context: Context,
    json: options.JsonFile = None,
    html: options.HtmlFile = None,
    serve: Annotated[bool, Option("--serve", help="Open the triage page on it.")] = False,
    port: Port = 0,
) -> None:
    """Scan a small synthetic network that has a few infections."""
    options.guard(context, options.reports(json, html), [])
    if json or html or not serve:
        publish(scan_demo(details=bool(html)), json, html)
    if serve:
        with listening(port) as server, open_demo_review() as review:
            server.run(review)
