"""The words and arrangements that every form of an audit's report shares."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from stoutflow.audit.result import (
    FIGURES,
    PROOFS,
    AuditReport,
    BudgetPoint,
    Example,
    GridCell,
    Recall,
)
from stoutflow.formatting import format_count

# A cell is marked when more than this share of its samples could not be real flows.
MOSTLY = 0.5
GRID_CAPTION = (
    "Recall in percent when every malicious flow is padded alike: AppCon's 15 groups in 9 steps."
    " A * marks attacks in which most samples could not be real flows."
)
TRANSFORMED_CAPTION = (
    "Benign too: false positives when benign flows are put through the same change. A rate well"
    " above the usual one means that the detector flags the change itself."
)
_UNITS = {"duration": "s", "sent": "B sent", "received": "B received", "packets": "pkt"}
_PADDING = ("grid", "grid_worst", "padded", "proven_within", "proven")


class Row(NamedTuple):
    name: str
    title: str
    recall: Recall


def percent(share: float | None, digits: int = 1) -> str:
    """Rounding never makes all of nearly all, nor none of a few."""
    if share is None:
        return "n/a"
    least = 10.0 ** -(digits + 2)
    if 0 < share < least / 2:
        return f"<{least:.{digits}%}"
    return f"{min(share, 1 - least) if share < 1 else share:.{digits}%}"


def rate(fpr: float | None) -> str:
    return percent(fpr, 3)


def transformed(recall: Recall) -> str:
    return "" if recall.fpr_transformed is None else rate(recall.fpr_transformed)


def budget(point: BudgetPoint) -> str:
    size, packets = format_count(point.bytes, "byte"), format_count(point.packets, "packet")
    return f"{point.seconds:g} s, {size} each way and {packets}"


def added(amounts: Mapping[str, float]) -> str:
    parts = (f"+{amount:,.7g} {_UNITS[name]}" for name, amount in amounts.items() if amount)
    return ", ".join(parts) or "nothing: padding the conversation's other flows is enough"


def evasion(example: Example) -> str:
    return added(example.added) + (" (no real flow could be exactly so)" * example.impossible)


def verdict(report: AuditReport) -> str:
    figures = report.figures
    if not report.families:
        return (
            f"Flags {rate(figures['fpr'])} of benign {report.noun}s. None is labelled malicious,"
            " so recall and evasion were not measured."
        )
    kind = "synthetic malicious" if report.simulated else "malicious"
    proven = f"{percent(figures['proven_within'])} is proven to survive padding within the budget"
    return (
        f"Finds {percent(figures['clean'])} of {kind} {report.noun}s at {rate(figures['fpr'])}"
        f" false positives; {proven if report.budgets else 'nothing is proven'}."
    )


def weakest(report: AuditReport) -> str:
    """A proof about padding must not hide what other attacks do."""
    attacks = [(FIGURES[name].lower(), report.recalls[name]) for name in report.measured]
    attacks += [(item.description, item.recall) for item in report.techniques]
    left = [(words, recall) for words, recall in attacks if recall.mean is not None]
    if not left:
        return ""
    words, recall = min(left, key=lambda attack: attack[1].mean or 0.0)
    return (
        f"The strongest measured attack ({words}) leaves {percent(recall.mean)},"
        f" at {rate(recall.fpr)} false positives."
    )


def basis(report: AuditReport) -> str:
    families = format_count(len(report.families), "family", "families")
    most = f" The budget is {budget(report.budgets[-1])} a {report.noun}." if report.budgets else ""
    return (
        f"{report.detector} on {report.benign:,} benign and {sum(report.families.values()):,}"
        f" malicious {report.noun}s of {families}. Recall is the mean over families.{most}"
    )


def outcome(report: AuditReport) -> str:
    figures = report.figures
    return (
        f"Within the budget, {percent(figures['proven_within'])} of malicious {report.noun}s are"
        f" proven, {percent(figures['evaded'])} evaded and {percent(figures['undecided'])}"
        " undecided; the rest were missed anyway. Mean Attack Severity is"
        f" {severity(figures['severity'])}."
    )


def severity(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def sections(report: AuditReport) -> Iterator[tuple[str, list[Row]]]:
    """The table of recalls, in titled parts."""
    paired = [
        figure
        for name, attack in PROOFS.items()
        if name in report.measured
        for figure in (name, f"proven_{attack}")
    ]
    for title, names in (
        ("As recorded", ("clean",)),
        ("Padded", _PADDING if report.budgets else ()),
        ("Changed traffic: each attack as run, then its proof", paired),
        ("Changed traffic: measured, not proved", [n for n in report.measured if n not in PROOFS]),
    ):
        if names:
            yield title, [Row(name, FIGURES[name], report.recalls[name]) for name in names]
    if report.techniques:
        rows = [Row("", f"{t.technique}: {t.description}", t.recall) for t in report.techniques]
        worst = Row("obfuscated", FIGURES["obfuscated"], report.recalls["obfuscated"])
        yield "Obfuscated packets, both classes: measured, not proved", [*rows, worst]


def family_columns(report: AuditReport) -> list[str]:
    """The figures that a table of families shows."""
    attacked = ("padded", "proven_within", "proven") if report.budgets else ("obfuscated",)
    return ["clean", *(name for name in attacked if name in report.recalls)]


def grid_rows(report: AuditReport) -> list[list[GridCell]]:
    return [list(cells) for _, cells in groupby(report.grid, lambda cell: cell.group)]


def cell_text(cell: GridCell) -> str:
    return percent(cell.recall, 0).removesuffix("%") + ("*" if cell.impossible > MOSTLY else "")


def notes(report: AuditReport) -> list[str]:
    found = [*report.notes, *(report.input.warnings if report.input else ())]
    if report.examined < (malicious := sum(report.families.values())):
        found.append(
            f"Padding within the budget, and the grid, were tried on a seeded sample of"
            f" {report.examined:,} of the {malicious:,} malicious {report.noun}s, and weighted up"
            f" by family. The other figures count every {report.noun}."
        )
    if not report.benign:
        found.append(f"There are no benign {report.noun}s, so false positives were not measured.")
    return found
