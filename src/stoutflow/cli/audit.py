"""`stoutflow audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from stoutflow.cli import options
from stoutflow.errors import InputError
from stoutflow.files import kinds
lazy from stoutflow.audit.result import Gate
lazy from stoutflow.read.tables import TableOptions
lazy from stoutflow.report.audit_files import write_audit_html, write_audit_json
lazy from stoutflow.report.audit_terminal import print_audit
lazy from stoutflow.report.table import table_format, write_table
lazy from stoutflow.run.audit import AuditOptions
lazy from stoutflow.run.audit import audit as run_audit


def audit(
    context: Context,
    model: Annotated[Path, Argument(metavar="MODEL", help="A model from `train`.")],
    inputs: options.Inputs,
    labels: options.Labels = None,
    label: options.Label = None,
    family: options.Family = None,
    budget: Annotated[
        str,
        Option(
            metavar="S,B,P",
            help="The most seconds, bytes each way and packets added to a flow, or a step I to IX.",
        ),
    ] = "120,1024,100",
    fail_on: Annotated[
        list[str] | None,
        Option(metavar="TEST", help="Exit 1 if this holds: 'proven<0.6', 'fpr>0.2%'. Repeatable."),
    ] = None,
    evaded: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the evading flows as a flow table, to train on."),
    ] = None,
    obfuscate: Annotated[
        bool,
        Option(
            "--obfuscate/--no-obfuscate", help="Also rewrite captures under 17 network conditions."
        ),
    ] = True,
    json: options.JsonFile = None,
    html: options.HtmlFile = None,
    seed: options.Seed = 0,
    local: options.Local = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Simulate evasion on flows or a table, and report what a model still finds."""
    gates = [Gate.parse(text) for text in fail_on or ()]
    if not obfuscate and any(gate.figure == "obfuscated" for gate in gates):
        raise InputError("--fail-on needs the figure `obfuscated`, which --no-obfuscate leaves out")
    if evaded:
        table_format(evaded)
    written = [*options.reports(json, html), (evaded, kinds.FLOW_TABLE)]
    options.guard(context, written, inputs, model, labels)
    with options.reading(context, local, since, until, tz) as how:
        choice = TableOptions.given(label, family, columns=how.columns)
        request = AuditOptions(
            how, labels, budget, seed, obfuscate, bool(evaded), table_options=choice
        )
        report, evading = run_audit(model, inputs, request)
    if json:
        write_audit_json(report, json)
    if html:
        write_audit_html(report, html)
    if evaded and evading is not None:
        rows, found = write_table([evading], evaded), report.verdicts["verdict"] == "evaded"
        options.say(f"Wrote {rows:,} flows to {evaded}: {found.sum():,} of them padded to evade.")
    print_audit(report, options.console(json, html, evaded))
    if failures := [failure for gate in gates if (failure := gate.failure(report.figures))]:
        options.say(*failures)
        raise Exit(1)
