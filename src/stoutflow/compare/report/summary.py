"""The words and columns of a comparison, and its terminal output."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from stoutflow.compare.report import summary
from stoutflow.compare.result import Comparison, RecipeResult
from stoutflow.formatting import format_count, format_duration
from stoutflow.report.audit_summary import percent
from stoutflow.report.audit_terminal import print_notes
from stoutflow.report.terminal import Lines, print_input
from stoutflow.report.text import plain

_RANKED_BY = {
    "f_measure": "F-measure",
    "padded_f_measure": "F-measure under padding",
    "macro_f_measure": "F-measure, averaged over the classes",
}
_SPLITS = {
    "host": "{} folds grouped by host: no host is both trained and tested on",
    "time": "{} folds split by time, each class in consecutive stretches, as the data has too"
    " few hosts to group by",
    "random": "{} stratified random folds, as the data has no hosts or times to split by;"
    " identical rows share a fold",
    "test": "the test input, so there is no spread across folds",
}


class Column(NamedTuple):
    figure: str
    title: str
    meaning: str = ""
    spread: bool = False  # whether a terminal has room for it


_COLUMNS = (
    Column("padded_f_measure", "padded F", "F-measure with the padded recall", True),
    Column("macro_f_measure", "macro F", "mean of the classes' F-measures", True),
    Column("f_measure", "F", "F-measure of attack against benign", True),
    Column("recall", "recall", spread=True),
    Column("fpr", "false pos.", spread=True),
    Column("class_recall", "by class", "recall with every attack class weighing the same"),
    Column("unseen_recall", "unseen", "recall of attack classes that training never saw"),
    Column(
        "padded_recall",
        "padded",
        "recall when each attack picks the best for it of 135 fixed paddings (measured)",
    ),
    Column("proven_recall", "proven", "recall proven for any padding"),
    Column("accuracy", "accuracy"),
    Column("pr_auc", "PR-AUC"),
    Column("fit_seconds", "fit s", "seconds a fold, with choosing the threshold"),
    Column("score_seconds", "score s"),
)


def columns(report: Comparison) -> list[Column]:
    """Those that some recipe has, with only the F-measure that ranks."""
    hidden = set(_RANKED_BY) - {report.ranked_by}
    if len(report.tested) < 2:
        hidden.add("class_recall")
    present = {figure for result in report.results for figure in result.figures}
    return [column for column in _COLUMNS if column.figure in present - hidden]


def cell(result: RecipeResult, figure: str) -> tuple[str, str]:
    """A figure's mean and its spread, as text."""
    if (found := result.figures.get(figure)) is None:
        return "-", ""
    if figure.endswith("seconds"):
        return f"{found.mean:.2f}", ""
    digits = 3 if figure == "fpr" else 1
    spread = "" if found.sd is None else f"±{100 * found.sd:.{digits}f}"
    return percent(found.mean, digits), spread


def marked(result: RecipeResult) -> str:
    return result.name + "*" * (not result.savable) + "~" * bool(result.subsample)


def legend(report: Comparison) -> str:
    parts = [f"{column.title}: {column.meaning}" for column in columns(report) if column.meaning]
    if report.folds > 1:
        parts.append("±: standard deviation across the folds, in points")
    if not all(result.savable for result in report.results):
        parts.append("*: `train` cannot save it from this input")
    if any(result.subsample for result in report.results):
        parts.append("~: trained on a subsample")
    return "; ".join(parts) + "."


def verdict(report: Comparison) -> str:
    best, first = report.best, report.results[0]
    shown = best or first
    figures = f"{cell(shown, 'recall')[0]} recall at {cell(shown, 'fpr')[0]} false positives"
    if report.fpr is None:  # no such model is saved: the headline is what was ranked
        macro, accuracy, fpr = (cell(first, f)[0] for f in (report.ranked_by, "accuracy", "fpr"))
        return (
            f"{first.name} tells the classes apart best: {macro} macro F-measure,"
            f" {accuracy} accuracy and {fpr} false positives."
        )
    if best is None:
        return f"{first.name} ranks first: {figures}. No savable recipe found attacks."
    return f"The best recipe that can be saved is {best.name}: {figures}."


def basis(report: Comparison) -> str:
    attacks = format_count(sum(report.classes.values()), f"attack {report.unit}")
    threshold = (
        "Each row gets its likeliest class; recall and false positives count any attack class."
        if report.fpr is None
        else f"Thresholds were set for {100 * report.fpr:g}% false positives inside the training"
        " part."
    )
    return (
        f"{report.benign:,} benign and {attacks} in"
        f" {format_count(len(report.classes), 'class', 'classes')}. All recipes were tested on"
        f" {_SPLITS[report.split].format(f'the same {report.folds}')}. {threshold}"
        f" Ranked by {_RANKED_BY[report.ranked_by]}, in {format_duration(report.seconds)} of the"
        f" {format_duration(report.budget)} allowed."
    )


def notes(report: Comparison) -> list[str]:
    return [
        *_close_call(report),
        *(f"{name} was left out: {why}." for name, why in report.left_out.items()),
        *(
            f"{result.name} was trained on about {result.subsample:,} of {report.training_rows:,}"
            f" {report.unit}s, {result.subsample_reason}; it was tested on all."
            for result in report.results
            if result.subsample
        ),
        *report.notes,
        *report.input.warnings,
    ]


def _close_call(report: Comparison) -> list[str]:
    if report.folds == 1 or len(report.results) == 1:
        return []
    first, second = report.results[:2]
    ahead, behind = (result.figures[report.ranked_by].folds for result in (first, second))
    wins = sum(one > other for one, other in zip(ahead, behind, strict=True))
    return [f"{first.name} beat {second.name} in {wins} of {report.folds} folds."]


CLASSES_SHOWN = 12
RECIPES_BY_CLASS = 4


def print_comparison(report: Comparison, console: Console) -> None:
    out = Lines(console)
    out.prose(summary.verdict(report), style="bold")
    if report.train_command:
        out.row((f"  {report.train_command}", "cyan"))
    out.prose(summary.basis(report), style="dim")
    _print_ranking(out, report)
    if len(report.tested) > 1:
        _print_classes(out, report)
    print_notes(out, summary.notes(report))
    print_input(out, report.input, None)


def _print_ranking(out: Lines, report: Comparison) -> None:
    columns = summary.columns(report)
    rows = [["recipe", *(column.title for column in columns)]]
    for result in report.results:
        cells = (summary.cell(result, column.figure)[: 1 + column.spread] for column in columns)
        rows.append([summary.marked(result), *(" ".join(parts).strip() for parts in cells)])
    # Where the lines would wrap, the further figures get a table of their own.
    main = 1 + sum(column.spread for column in columns)
    whole = sum(_widths(rows)) + 2 * len(columns) <= out.console.width
    for part in [rows] if whole else [[r[:main] for r in rows], [[r[0], *r[main:]] for r in rows]]:
        out.row()
        _print_table(out, part)
    out.prose(summary.legend(report), style="dim")


def _print_classes(out: Lines, report: Comparison) -> None:
    out.heading("Recall by class")
    results = report.results[:RECIPES_BY_CLASS]
    rows = [["class", f"{report.unit}s", *(result.name for result in results)]]
    for name, count in list(report.tested.items())[:CLASSES_SHOWN]:
        title = name + " (unseen)" * (name in report.unseen)
        rows.append([title, f"{count:,}", *(percent(r.recall_by_class[name]) for r in results)])
    rows.append(["false positives", "", *(summary.cell(result, "fpr")[0] for result in results)])
    _print_table(out, rows)
    out.more(len(report.tested) - CLASSES_SHOWN, "classes")


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(cell_len(plain(text)) for text in column) for column in zip(*rows, strict=True)]


def _print_table(out: Lines, rows: Sequence[Sequence[str]]) -> None:
    first, *widths = _widths(rows)
    for place, (name, *cells) in enumerate(rows):
        figures = "".join(text.rjust(width + 2) for text, width in zip(cells, widths, strict=True))
        gap = " " * (first - cell_len(plain(name)))
        out.row((name + gap + figures, "" if place else "dim"))
