"""How results show in a notebook: as the pages that the commands write, with their plots."""

import re
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pkgutil import resolve_name
from typing import Any

from stoutflow.report.text import plain
lazy from stoutflow.learn.card import card_lines
lazy from stoutflow.papers.render import shown


def attach_display(result: object) -> None:
    """Results are plain data that know no writer, so their types get IPython's hooks here."""
    kind: Any = type(result)
    if html := _DISPLAYS.get(f"{kind.__module__}.{kind.__name__}"):
        kind._repr_html_, kind._repr_pretty_ = html, _briefly


def _briefly(result: object, printer: Any, cycle: bool) -> None:
    """A notebook stores this beside the HTML, and a model's `repr` has all its trees."""
    printer.text(f"<stoutflow {type(result).__name__}>")


def _page(writer: str) -> Callable[[Any], str]:
    """In a frame that runs no script, so that the page's style and the notebook's stay apart."""

    def html(result: Any) -> str:
        page = resolve_name(f"stoutflow.{writer}")(result)  # loaded only if it is shown
        # A link within the page would otherwise load the notebook's own address into the frame.
        page = re.sub(r'(<a [^<>]*href=")#', r"\1about:srcdoc#", page)
        style = "width:100%;height:40rem;border:0;resize:vertical"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(page)}"></iframe>'

    return html


def _tag(name: str, *lines: object) -> str:
    text = escape("\n".join(plain(str(line)) for line in lines))
    # But for these classes, a notebook would typeset what stands between dollar signs.
    return f'<{name} class="tex2jax_ignore mathjax_ignore">{text}</{name}>'


def _grid(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_tag("th", head) for head in heads], *([_tag("td", c) for c in row] for row in rows)]
    return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in map(''.join, lines))}</table>"


def _model(model: Any) -> str:
    return _tag("pre", *card_lines(model.card))


def _table(table: Any) -> str:
    rows = len(table.malicious)
    title = f"{table.layout}: {rows:,} rows, {table.malicious.sum():,} of them malicious"
    return "".join([_tag("h4", title), *(_tag("p", note) for note in table.notes)])


def _paper(comparison: Any) -> str:
    parts = [_tag("h3", comparison.paper)]
    for table in comparison.tables:
        rows = ((r.measure, shown(r.published, r.unit), shown(r.ours, r.unit)) for r in table.rows)
        parts += [_tag("h4", table.title), _grid(("Measure", "Published", "Ours"), rows)]
        parts += (_tag("p", note) for note in table.notes)
    return "".join([*parts, *(_tag("p", note) for note in comparison.notes)])


_DISPLAYS: dict[str, Callable[[Any], str]] = {
    "stoutflow.triage.result.ScanReport": _page("report.html:scan_page"),
    "stoutflow.analysis.traffic.ShowReport": _page("report.show_output:show_page"),
    "stoutflow.audit.result.AuditReport": _page("report.audit_files:audit_page"),
    "stoutflow.compare.result.Comparison": _page("compare.report.files:compare_page"),
    "stoutflow.papers.comparison.Comparison": _paper,
    "stoutflow.learn.modelfile.Model": _model,
    "stoutflow.read.tables.table.Table": _table,
}
