"""What a model says of itself."""

from collections.abc import Iterator

from stoutflow.files.stored import StoredModel
from stoutflow.formatting import format_truncated_list

_FEATURES_SHOWN = 12


class HeldOut(StoredModel):
    """Figures from flows that the scoring model was not fitted on."""

    method: str
    false_positive_rate: float
    recall: float | None = None  # the mean over families; None without recorded malicious flows
    proven_recall: float | None = None
    recall_by_family: dict[str, float] = {}  # noqa: RUF012  (pydantic copies defaults)


class Card(StoredModel):
    """What a model was made from, and what it promises."""

    recipe: str
    stoutflow: str  # the version that trained it
    seed: int
    inputs: list[str]  # file names, without their folders
    exporters: list[str]
    local_networks: list[str]
    period: str
    benign: int
    malicious: dict[str, int]  # by family
    fpr: float  # as asked
    thresholds: dict[str, float]
    threat_model: str
    held_out: HeldOut
    # Format 1 has none of these.
    features: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # how flows came by theirs
    rules: tuple[str, ...] = ()  # of --labels
    profiles: tuple[str, ...] = ()  # AppCon's envelopes
    simulated: str = ""
    cautions: tuple[str, ...] = ()
    empty: tuple[str, ...] | None = None  # the columns that the training input had no values in


def card_lines(card: Card) -> Iterator[str]:
    held = card.held_out
    yield f"Recipe           {card.recipe}, seed {card.seed}"
    yield f"Data             {', '.join(filter(None, [*card.exporters, card.period]))}"
    if card.local_networks:
        yield f"Local networks   {', '.join(card.local_networks)}"
    yield f"Examples         {card.benign:,} benign, {sum(card.malicious.values()):,} malicious"
    yield f"Held out         {held.method}"
    yield f"False positives  {held.false_positive_rate:.3%} (asked: {card.fpr:.3%})"
    if held.recall is not None:
        proven = "" if held.proven_recall is None else f", proven {held.proven_recall:.1%}"
        yield f"Recall           {held.recall:.1%}{proven} (the mean over families)"
    for family, recall in held.recall_by_family.items():
        count = f" of {card.malicious[family]:,}" if family in card.malicious else ""
        yield f"  {family:<14} {recall:.1%}{count}"
    yield f"Evasion          {card.threat_model}"
    for title, lines in (
        ("Features", [format_truncated_list(card.features, _FEATURES_SHOWN)]),
        ("Labels", card.labels),
        ("Rules", card.rules),
        ("Profiles", card.profiles),
        ("Simulated", [card.simulated]),
        ("Caution", card.cautions),
    ):
        for place, line in enumerate(filter(None, lines)):
            yield f"{'' if place else title:<16} {line}"
