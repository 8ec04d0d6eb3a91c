"""What every HTML page shares: escaping, the look, and a policy that loads nothing."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from stoutflow import formatting
from stoutflow.files.outputs import write_atomically
from stoutflow.flows.zones import format_zones, join_zone, parse_zone_name, split_zone
from stoutflow.report import account, plots, show_summary, summary
from stoutflow.report.text import plain
from stoutflow.signals.core.finding import get_severity

NAME = re.compile(r"([\w-]{1,63}\.)+[a-zA-Z][\w-]{1,62}")
_WORD = re.compile(r"([\w:.-]*\w(?:%[\w.-]*\w)?)")
_DISPLAYED_ZONE = re.compile(r" \((.*)\)$")


def file_page(template: str, **context: object) -> str:
    """Fill a template of report/templates, which extends base.html, to stand by itself."""
    return render(template, served=False, **context)


def write_page(page: str, path: Path) -> None:
    with write_atomically(path) as draft:
        draft.write_bytes(page.encode())


def render(template: str, served: bool, **context: object) -> str:
    """A page that is `served` links its addresses and names to their own pages. A file does not."""
    return _environment(served).get_template(template).render(context)


def as_address(text: str) -> str | None:
    """Normalize an address, which may have a zone as `%branch` or ` (branch)`."""
    address, zone = split_zone(_DISPLAYED_ZONE.sub(r"%\1", text[:200]))
    if "." not in address and ":" not in address:
        return None
    try:
        return join_zone(str(ip_address(address)), zone and parse_zone_name(zone))
    except ValueError:
        return None


@cache
def policy(served: bool) -> str:
    allowed = f"default-src 'none'; style-src {_digest('style.css')}; base-uri 'none'"
    if not served:
        return f"{allowed}; form-action 'none'"
    script = _digest("web/keys.js")
    return f"{allowed}; form-action 'self'; script-src {script}; connect-src 'self'; img-src data:"


@cache
def _environment(served: bool) -> Environment:
    def link(page: str, key: str, text: str) -> Markup:
        if not served:
            return escape(plain(format_zones(text)))
        query = urlencode({key: text}, errors="replace")
        return Markup('<a href="{}?{}">{}</a>').format(page, query, plain(format_zones(text)))

    def address(ip: str) -> Markup:
        return link("host", "ip", ip)

    def site(name: str) -> Markup:
        return link("site", "name", name)

    def linked(text: str) -> Markup:
        """A sentence, with the addresses and names in it as links."""
        return Markup().join(
            address(word)
            if as_address(word)
            else site(word)
            if NAME.fullmatch(word)
            else plain(word)
            for word in _WORD.split(text)
        )

    environment = Environment(
        loader=PackageLoader("stoutflow.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        formatting=formatting, account=account, summary=summary, show=show_summary, plots=plots
    )
    environment.globals.update(severity_of=get_severity, served=served, policy=policy(served))
    environment.globals.update(style=_asset("style.css"), script=_asset("web/keys.js"))
    environment.filters.update(number="{:,}".format, bars=plots.bars, some=_some)
    environment.filters.update(address=address, site=site, linked=linked, verbatim=_escape_verbatim)
    return environment


def _asset(name: str) -> Markup:
    return Markup((files("stoutflow.report") / "templates" / name).read_text(encoding="utf-8"))


def _digest(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()}'"


def _visible(value: object) -> object:
    """Escaping stops markup; this stops controls and bidi overrides from disguising text."""
    return value if isinstance(value, Markup) else plain(format_zones(str(value)))


def _escape_verbatim(text: str) -> Markup:
    """For commands and form values, in which an address must keep its `%zone`."""
    return escape(plain(text))


def _some(links: Sequence[Markup], total: int) -> Markup:
    """`words.some` for the first few of a list, which are already markup."""
    shown = list(links)
    return Markup(", ").join(shown) + f" and {total - len(shown):,} more" * (total > len(shown))
