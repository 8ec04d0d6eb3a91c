"""The forms that record and undo decisions. Each gives a page, or the address to go on to."""

from collections.abc import Sequence
from typing import cast, get_args

from stoutflow.errors import InputError
from stoutflow.flows.times import parse_duration
from stoutflow.run.review import DecisionInput, Review, Snapshot
from stoutflow.triage.decisions import Scope, Verdict, behaviours, scopes_of
from stoutflow.triage.queue import QueueEntry
from stoutflow.web.listing import worst_first
from stoutflow.web.views import Fields, Page, incident_of, number, of_host


def decide(review: Review, snapshot: Snapshot, fields: Fields) -> Page | str:
    verdict, seen = fields.get("verdict"), number(fields, "seen")
    if verdict not in (get_args(Verdict) if "finding" in fields else ["malicious"]):
        raise InputError("the form has no verdict that can be saved")
    if "finding" in fields:
        entries: Sequence[QueueEntry] = [snapshot.get_entry(fields["finding"])]
    elif "incident" in fields:
        entries = incident_of(snapshot, fields["incident"]).entries
    elif not (entries := of_host(snapshot, fields.get("host", ""))):
        raise InputError("that host has no serious finding that awaits a decision")
    note, by, item = fields.get("note", ""), fields.get("by", ""), entries[0].finding
    if verdict == "harmless" and "scope" not in fields:
        proposed = (
            DecisionInput("harmless", scope).create_decision(item) for scope in scopes_of(item)
        )
        scopes = {made.scope: worst_first(snapshot.list_hidden_by(made)) for made in proposed}
        shown = {"entry": entries[0], "scopes": scopes, "behaviours": sorted(behaviours(item))}
        return "harmless", shown | {"note": note, "by": by, "seen": seen}
    lasts = parse_duration(fields["expires"]) if fields.get("expires") else None
    scope = cast(Scope, fields.get("scope", "finding"))
    choice = DecisionInput(cast(Verdict, verdict), scope, note, by, lasts)
    saved = review.append_decisions([choice.create_decision(entry.finding) for entry in entries])
    return "decisions" if entries[1:] else f"./?saved={saved}&seen={seen}"


def undo(review: Review, _: Snapshot, fields: Fields) -> Page | str:
    review.undo(number(fields, "number"))
    return "decisions"
