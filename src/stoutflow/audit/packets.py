"""Recall when the captured packets are obfuscated: measured on rewritten copies, never proved."""

from dataclasses import replace

import polars as pl

from stoutflow.audit.core import unattacked
from stoutflow.audit.recall import MALICIOUS, measure
from stoutflow.audit.result import AuditReport, Recall, TechniqueRecall
from stoutflow.audit.target import Target
from stoutflow.evade.techniques import TECHNIQUES
from stoutflow.features.asnm import Recording
from stoutflow.features.flow.sites import OBSCURITY
from stoutflow.flows.direction import IS_TCP
from stoutflow.flows.networks import LocalNetworks
from stoutflow.formatting import format_count
from stoutflow.learn.copies import obfuscated_copies
from stoutflow.progress import Progress


def audit_connections(
    target: Target, recording: Recording, flows: pl.DataFrame, local: LocalNetworks
) -> AuditReport:
    """The start of the audit of a detector that reads packets, to which padding does not apply."""
    others = flows.filter(~IS_TCP)
    notes = [
        "Padding and timing attacks change flows, not packets, so they were not tried on this"
        " model. Nothing is proven of it."
    ]
    if others.height:
        notes.append(
            f"{format_count(others.height, 'flow')} not scored, being no TCP connections."
            " Malicious ones"
            f" ({others.filter(MALICIOUS).height:,}) count as missed, and benign ones are left out"
            " of the false-positive rate."
        )
    clean = _measured(target, recording, flows, local)
    return unattacked(target.name, flows.filter(IS_TCP | MALICIOUS), clean, notes)


def with_techniques(
    report: AuditReport,
    target: Target,
    recording: Recording,
    flows: pl.DataFrame,
    local: LocalNetworks,
    seed: int,
    progress: Progress,
) -> AuditReport:
    """Both classes are rewritten, so false positives are those of benign traffic on such a path."""
    techniques = []
    for name, copy, origin in obfuscated_copies(recording, flows, seed, "audit"):
        # Labels and sites are the originals': a delayed copy may start outside a rule's times.
        truth = flows.select(pl.col("label", "family", f"^{OBSCURITY}$").gather(origin))
        copies = copy.flows.with_columns(truth).filter(origin.is_not_null())
        recall, conditions = _measured(target, copy, copies, local), TECHNIQUES[name]
        techniques.append(TechniqueRecall(name, conditions.group, conditions.description, recall))
        progress("obfuscating", len(techniques), len(TECHNIQUES))
    worst = min((item.recall for item in techniques), key=lambda recall: recall.mean or 0.0)
    return replace(report, techniques=techniques, recalls={**report.recalls, "obfuscated": worst})


def _measured(
    target: Target, recording: Recording, flows: pl.DataFrame, local: LocalNetworks
) -> Recall:
    if target.packet_features:
        flows = recording.attach(flows.filter(IS_TCP | MALICIOUS), target.packet_features)
    return measure(flows, target.flags(target.describe(flows, target.crowd(flows, local))))
