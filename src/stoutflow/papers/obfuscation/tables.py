"""The paper's published figures, and the experiments' verdicts as its tables."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean

from sklearn.metrics import f1_score

from stoutflow.papers.comparison import Figure, Row, Table
from stoutflow.papers.obfuscation.corpus import Corpus, Mask
from stoutflow.papers.obfuscation.experiments import FOLDS, Flags, Validated, divergence

Percentages = Mapping[str, tuple[float, ...]]

CONNECTIONS = {"Legitimate connections": 10_805, "Direct attacks": 162, "Obfuscated attacks": 478}
TABLE_3: Percentages = {
    "recall": (98.15, 97.53, 95.68, 82.72, 70.99),
    "false positives": (0.02, 8.14, 0.09, 0.01, 0.20),
    "F1": (98.45, 26.33, 94.80, 90.24, 76.92),
    "average recall": (99.07, 94.70, 97.80, 91.36, 85.40),
}
TABLE_4: Percentages = {"recall": (64.38, 86.09, 52.03, 26.25, 66.25)}  # 4b: of all attacks
TABLE_5A: Percentages = {
    "recall": (93.28, 60.31, 67.34, 80.31, 74.69),
    "false positives": (0.73, 1.87, 0.36, 0.05, 0.33),
    "F1": (90.73, 62.87, 77.65, 88.70, 82.85),
    "average recall": (96.28, 79.22, 83.49, 90.13, 87.18),
}
TABLE_5B: Percentages = {
    "recall": (98.75, 98.59, 98.44, 99.53, 97.50),
    "false positives": (0.99, 3.75, 0.19, 0.13, 1.68),
    "F1": (91.66, 75.30, 97.60, 98.68, 86.37),
    "average recall": (98.88, 97.42, 99.13, 99.70, 97.91),
}
UNKNOWN_INSTANCE: Percentages = {
    **dict.fromkeys("abjp", (100,) * 5),
    **dict.fromkeys("dh", (100, 100, 96.67, 96.67, 100)),
    "c": (96.67, 100, 100, 100, 100),
    "e": (100, 100, 96.15, 100, 100),
    "f": (92.86, 96.43, 92.86, 100, 96.43),
    "g": (100, 100, 100, 100, 96.15),
    "i": (100, 100, 100, 96.30, 100),
    "k": (66.67, 100, 100, 100, 100),
    "l": (81.48, 100, 92.59, 100, 100),
    "m": (92.59, 100, 92.59, 100, 100),
    "n": (70.37, 77.78, 48.15, 55.56, 74.07),
    "o": (100, 92.86, 92.86, 100, 96.43),
    "q": (100, 97.14, 97.14, 97.14, 100),
}
UNKNOWN_TECHNIQUE: Percentages = {
    **{letter: UNKNOWN_INSTANCE[letter] for letter in "dh"},
    "abc": (98.75, 100, 100, 100, 100),
    "efg": (97.50, 98.75, 95.00, 100, 97.50),
    "ij": (100, 100, 100, 94.44, 100),
    "klmn": (75.93, 92.59, 83.33, 61.11, 93.52),
    "opq": (100, 96.88, 96.88, 96.88, 98.96),
}
EVADED: Percentages = {
    "Apache": (55.21, 4.91, 55.83, 88.34, 93.87),
    "DistCC": (39.13, 17.39, 95.65, 47.83, 17.39),
    "MSSQL": (18.45, 23.30, 71.84, 100, 12.62),
    "PostgreSQL": (66.67, 0, 88.89, 100, 0),
    "Samba": (70.45, 0, 50.00, 100, 2.27),
    "Server": (49.00, 0, 54.00, 44.00, 5.00),
}
DIVERGENT = {"DL": 72.80, "DOL": 66.33}


_MEAN = "The mean of the five classifiers, with their range."


def tables(
    corpus: Corpus,
    found: Validated,
    instances: Mapping[str, Flags],
    techniques: Mapping[str, Flags],
) -> Iterator[Table]:
    def table(title: str, rows: Iterable[Row], *notes: str) -> Table:
        shown = (row if corpus.published else replace(row, published=None) for row in rows)
        return Table(f"{corpus.title}: {title}", tuple(shown), notes)

    plain, every = ~corpus.obfuscated, corpus.obfuscated | True
    unnamed = ["No row names one of the 17 obfuscations, so none can be left out."] * (
        not instances
    )
    yield table("data", _sizes(corpus), *corpus.notes, *unnamed)
    for title, flags, rows, theirs in (
        ("Table 3, nothing obfuscated", found.unaware, plain, TABLE_3),
        ("Table 4, the same models on everything", found.unaware, every, TABLE_4),
        ("Table 5a, retrained on all, DL features", found.retrained, every, TABLE_5A),
        ("Table 5b, retrained on all, DOL features", found.aware, every, TABLE_5B),
    ):
        yield table(title, _scores(corpus, flags, rows, theirs))
    if instances:
        rows_a = _unknown(corpus, instances, UNKNOWN_INSTANCE)
        yield table("Table 6a, one instance unseen", rows_a, _MEAN)
        rows_b = _unknown(corpus, techniques, UNKNOWN_TECHNIQUE)
        yield table("Table 6b, one technique unseen", rows_b, _MEAN)
    yield table("Table 7, evasion of Table 3's models", _evasions(corpus, found.unaware), _MEAN)
    yield table(
        "Table 8, obfuscated attacks with a divergent value",
        _divergences(corpus, found),
        "Kernel naive Bayes's features. The mean is over all folds' choices; a feature that only"
        " one fold chose is not listed.",
    )


def _sizes(corpus: Corpus) -> Iterator[Row]:
    bad, changed = corpus.malicious, corpus.obfuscated
    kinds = (~bad & ~changed, bad & ~changed, bad & changed)
    for rows, (kind, theirs) in zip(kinds, CONNECTIONS.items(), strict=True):
        yield Row(kind, "count", Figure(int(rows.sum())), Figure(theirs))
    if copies := int((~bad & changed).sum()):
        yield Row("Obfuscated legitimate connections", "count", Figure(copies))
    yield Row("Candidate features", "count", Figure(corpus.features.width))


def _scores(corpus: Corpus, flags: Flags, rows: Mask, theirs: Percentages) -> Iterator[Row]:
    attacks, legitimate = rows & corpus.malicious, rows & ~corpus.malicious
    for place, (name, flagged) in enumerate(flags.items()):
        recall, alarms = flagged[attacks].mean(), flagged[legitimate].mean()
        ours = {
            "recall": recall,
            "false positives": alarms,
            "F1": f1_score(corpus.malicious[rows], flagged[rows]),
            "average recall": (recall + 1 - alarms) / 2,
        }
        for measure, among in (("recall", attacks), ("false positives", legitimate)):
            if (changed := among & corpus.obfuscated).any():
                ours[f"{measure}, obfuscated only"] = flagged[changed].mean()
        for measure, value in ours.items():
            figure = Figure(theirs[measure][place] / 100) if measure in theirs else None
            yield Row(f"{name}: {measure}", "share", Figure(float(value)), figure)


def _unknown(corpus: Corpus, results: Mapping[str, Flags], theirs: Percentages) -> Iterator[Row]:
    for letters, flags in results.items():
        title, unseen = f"({', '.join(letters)})", corpus.where("instance", letters)
        recall = _share(flags, unseen & corpus.malicious)
        yield Row(f"{title} recall", "share", recall, _theirs(theirs, letters))
        # Where legitimate traffic went through the same conditions, that is the fair control.
        control = unseen & ~corpus.malicious
        alarms = _share(flags, control if control.any() else ~corpus.malicious)
        yield Row(f"{title} false positives", "share", alarms)


def _evasions(corpus: Corpus, flags: Flags) -> Iterator[Row]:
    disguised = corpus.malicious & corpus.obfuscated
    missed = {name: ~flagged for name, flagged in flags.items()}
    for service in corpus.facts["service"].filter(disguised).unique().sort():
        rows = corpus.where("service", [service])
        title = f"{service}: evaded, of {(rows & disguised).sum():,}"
        yield Row(title, "share", _share(missed, rows & disguised), _theirs(EVADED, service))
        yield Row(f"{service}: false positives", "share", _share(flags, rows & ~corpus.malicious))


def _divergences(corpus: Corpus, found: Validated) -> Iterator[Row]:
    for kind, selections in found.selections.items():
        features = divergence(corpus, selections)
        folds, shares = zip(*features.values(), strict=True)
        mean, theirs = Figure(fmean(shares, folds)), Figure(DIVERGENT[kind] / 100)
        yield Row(f"{kind}: mean", "share", mean, theirs)
        for name, (count, share) in features.items():
            if count > 1:
                yield Row(f"{kind}: {name}, in {count} of {FOLDS} folds", "share", Figure(share))


def _share(flags: Flags, rows: Mask) -> Figure | None:
    return (
        Figure.mean([float(each[rows].mean()) for each in flags.values()]) if rows.any() else None
    )


def _theirs(figures: Percentages, key: str) -> Figure | None:
    return Figure.mean([value / 100 for value in figures[key]]) if key in figures else None
