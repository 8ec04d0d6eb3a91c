"""What an audit found, and the conditions on its figures that fail a build."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger

# The headline figures, which a gate can name. Recalls are means over families.
FIGURES = {
    "clean": "No attack",
    "fpr": "False positives",
    "grid": "Mean over the 135 fixed paddings",
    "grid_worst": "Worst of the 135 fixed paddings",
    "severity": "Attack Severity, mean over the 135",
    "padded": "No evasion found within the budget",
    "proven_within": "Proven within the budget",
    "proven": "Proven for any padding",
    "evaded": "Flagged, but evaded within the budget",
    "undecided": "Flagged, neither proven nor evaded",
    "jittered": "Start up to 2 min late",
    "slowed": "Make one flow in four",
    "covered": "Start beside the host's other flows",
    "new_port": "Move to the commonest port",
    "new_server": "Spread over 8 fresh servers",
    "split": "Split flows in up to 4",
    "decoys": "Add a decoy beside each flow",
    "outbreak": "Ten more hosts use the servers",
    "proven_decoys": "Proven for any decoys",
    "proven_port": "Proven for any port",
    "proven_delay": "Proven for any such delay",
    "proven_outbreak": "Proven for any such outbreak",
    "obfuscated": "Worst of the 17 network conditions",
}
# The measured attack that is one case of each attack that can be proved against.
PROOFS = {"decoys": "decoys", "new_port": "port", "jittered": "delay", "outbreak": "outbreak"}


@dataclass(frozen=True)
class Recall:
    """A share of the malicious flows, and the false positives that come with it."""

    mean: float | None  # over families; None if no malicious flow is left
    overall: float | None  # over flows
    by_family: dict[str, float]
    fpr: float | None  # None without benign flows
    # With benign flows put through the attack: a rise shows that its traces are what is flagged.
    fpr_transformed: float | None = None


@dataclass(frozen=True)
class TechniqueRecall:
    """What is found when all captured packets are rewritten under one network condition."""

    technique: str
    group: str
    description: str
    recall: Recall


@dataclass(frozen=True)
class GridCell:
    """One of AppCon's attacks: the same padding on every malicious flow."""

    group: str
    step: str
    added: dict[str, float]
    recall: float
    severity: float | None  # 1 - recall / clean recall; None if nothing was found to begin with
    impossible: float  # the share of padded samples that no real flow could be
    recall_of_possible: float | None


@dataclass(frozen=True)
class BudgetPoint:
    """With this much to spend, true recall lies between `proven` and `not_evaded`."""

    seconds: float
    bytes: int
    packets: int
    proven: float
    not_evaded: float


@dataclass(frozen=True)
class Example:
    """A flagged flow, and a padding with which the detector let it pass."""

    family: str
    flow: str
    added: dict[str, float]
    impossible: bool  # no real flow could be padded exactly so


@dataclass(frozen=True)
class AuditReport:
    detector: str
    benign: int
    families: dict[str, int]  # malicious flows
    examined: int  # of those; padding figures are weighted up from them
    recalls: dict[str, Recall]  # by the names of FIGURES
    grid: Sequence[GridCell]  # this and the budgets are empty if padding was not tried
    budgets: Sequence[BudgetPoint]  # rising to the audit's budget
    examples: Sequence[Example]
    # Each examined flow: `row` in the input, or null if it is not known;
    # family, weight, verdict, costs and cheapest evasion.
    verdicts: pl.DataFrame = field(repr=False, compare=False)
    measured: Sequence[str] = ()  # the recalls that come from changed traffic, never from proof
    notes: Sequence[str] = ()
    input: Ledger | None = None
    techniques: Sequence[TechniqueRecall] = ()  # only of captures; measured, never proved
    simulated: bool = False  # the malicious flows are synthetic, as the input had none
    noun: str = "flow"  # or "row", for a table

    @property
    def figures(self) -> dict[str, float | None]:
        """Every one of FIGURES; None where it could not be measured."""
        clean = self.recalls["clean"]
        known = {name: recall.mean for name, recall in self.recalls.items()}
        known |= {"fpr": clean.fpr, "severity": attack_severity(known.get("grid"), clean.mean)}
        return {name: known.get(name) for name in FIGURES}


def attack_severity(after: float | None, before: float | None) -> float | None:
    """The share of detections that an attack removes (Apruzzese et al. 2020, equation 5)."""
    return 1 - after / before if before and after is not None else None


_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORM = re.compile(r"\s*(\w+)\s*([<>]=?)\s*(\d*\.?\d+(?:e-\d{1,2})?)\s*(%?)\s*")


class Gate(NamedTuple):
    figure: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Gate:
        if not (match := _FORM.fullmatch(text)):
            raise InputError(f"--fail-on {text}: write a condition such as 'proven<0.6', in quotes")
        figure, comparison, number, percent = match.groups()
        if figure not in FIGURES:
            raise InputError(f"--fail-on {text}: the figures are {', '.join(FIGURES)}")
        limit = float(Decimal(number) / (100 if percent else 1))
        if limit > 1:
            raise InputError(f"--fail-on {text}: figures run from 0 to 1, or from 0% to 100%")
        return cls(figure, comparison, limit)

    def failure(self, figures: Mapping[str, float | None]) -> str | None:
        """Words for the failure, if the condition holds. What was not measured cannot pass."""
        value = figures[self.figure]
        if value is None:
            return f"Gate failed: {self.figure} could not be measured on this input."
        if _COMPARISONS[self.comparison](value, self.limit):
            return f"Gate failed: {self.figure} is {value:.6g} {self.comparison} {self.limit:g}."
        return None
