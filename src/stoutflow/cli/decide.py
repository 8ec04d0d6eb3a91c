"""`stoutflow decide` and `stoutflow decisions`."""

import getpass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from stoutflow.cli import options
from stoutflow.files import kinds
lazy from stoutflow.files.outputs import write_atomically
lazy from stoutflow.flows.times import parse_duration
lazy from stoutflow.report import decisions as words
lazy from stoutflow.report.decisions import told
lazy from stoutflow.report.terminal import Lines
lazy from stoutflow.run.review import DecisionInput, Review
lazy from stoutflow.state.migration import read_state

State = Annotated[Path, Option("--state", metavar="DIR", help="The state that holds the findings.")]


def decide(
    finding: Annotated[str, Argument(metavar="ID", help="The finding's id.")],
    verdict: Annotated[Literal["harmless", "malicious", "undecided"], Argument()],
    state: State,
    scope: Annotated[
        Literal["finding", "host", "network"],
        Option(help="If harmless: this finding, its target for this host, or for all hosts."),
    ] = "finding",
    expires: Annotated[
        str | None, Option(metavar="TIME", help="If harmless: for how long, such as 30d.")
    ] = None,
    note: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would hide.")] = False,
) -> None:
    """Judge a finding once. `scan --state`, `watch` and `serve` obey."""
    review, out = _review(state), Lines(options.console())
    choice = DecisionInput(
        verdict, scope, note, _user(), parse_duration(expires) if expires else None
    )
    snapshot = review.get_snapshot()
    decision = choice.create_decision(snapshot.get_entry(finding).finding)
    for entry in snapshot.list_hidden_by(decision) if verdict == "harmless" else ():
        out.prose(entry.finding.summary, label="would hide " if dry_run else "hides ")
    if not dry_run:
        out.prose(f"Decision {review.append_decisions([decision])}. {told(decision)}.")


def decisions(
    context: Context,
    state: State,
    undo: Annotated[int | None, Option(metavar="N", help="Undo this decision first.")] = None,
    export_allow: Annotated[
        Path | None, Option(metavar="FILE", help="Write the harmless ones as an allow file.")
    ] = None,
    export_labels: Annotated[
        Path | None, Option(metavar="FILE", help="Write label rules for `train --labels`.")
    ] = None,
) -> None:
    """List, undo and export the decisions on findings."""
    options.guard(
        context, [(export_allow, kinds.RULES), (export_labels, kinds.RULES)], [], state=state
    )
    review, out = _review(state), Lines(options.console(export_allow, export_labels))
    if undo is not None:
        review.undo(undo, _user())
    made = review.get_snapshot().decisions
    for path, rules in ((export_allow, words.allow_file), (export_labels, words.label_rules)):
        if path:
            with write_atomically(path) as draft:
                draft.write_text(rules(made), encoding="utf-8")
    for entry in made.log:
        facts = (words.clock(entry.at), entry.by, words.told(entry), words.fate(entry, made))
        out.prose(" | ".join(filter(None, facts)), label=f"{entry.number:>4}  ", style="bold")
        out.prose(entry.finding.summary * (not entry.undoes), indent=6)
        out.prose(entry.note, label="note  ", indent=6)
    if not made.log:
        out.prose("Nothing has been decided yet. Use `stoutflow serve` or `stoutflow decide`.")


def _review(state: Path) -> Review:
    with read_state(state):  # which refuses a folder that holds none
        return Review(state)


def _user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return ""
