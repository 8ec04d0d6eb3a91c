"""The layouts in which indicators are published. It finds the texts, and does not judge them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

from stoutflow.errors import InputError
from stoutflow.files.text import check_json_size

MOST_ENTRIES = 5_000_000  # more than the largest file holds of real addresses or names
_MOST_CELLS = 10_000_000
_LONGEST_LINE = 1_000_000
_DEEPEST = 64
WRONG_TYPE = "of a type that is no address, name or URL"
NOT_FOR_DETECTION = "not meant for detection (to_ids, meta.whitelist or revoked)"

_FANGS = (
    (re.compile(r"\s?[\[({]\s?(?:\.|dot)\s?[\])}]\s?|\\\.| dot ", re.IGNORECASE), "."),
    (re.compile(r"\[(://|:|/)\]"), r"\1"),
)
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|$)")
_BARE = re.compile(r"[a-z0-9][a-z0-9.:/_-]{0,300}")  # one cell, with nothing to take off
_CELLS = re.compile(r"[,;\t|]")
_HEADINGS = re.compile(
    r"(^|[ _-])(ioc|indicator|value|ip|ipv[46]|(ip)?address|domain|host(name)?|url|cidr|network"
    r"|ja[34]([ _-](md5|hash))?|fingerprint|thumbprint)"
    r"(e?s)?$"
)
_NOT_INDICATORS = re.compile(r"refer|source|report|link|type|urlhaus")
_TYPE_HEADINGS = ("type", "indicator_type", "ioc_type", "indicator type", "attribute_type")
# MISP has nearly two hundred types, of which these are matched. Other feeds' are less orderly.
_MISP_TYPES = re.compile(r"(ip-src|ip-dst|domain|hostname|url|uri)(\|(ip|port))?")
_FINGERPRINT_TYPES = re.compile(r"ja[34](?!s)|x509|cert")
_OTHER_TYPES = re.compile(r"file|md5|sha\d|hash|e-?mail|mutex|regkey|user_name|software|^link$")
_STIX_VALUE = re.compile(r"(?:ipv[46]-addr|domain-name|url):value\s*(?:=|issubset)\s*'([^']*)'")
_STIX_CERTIFICATE = re.compile(r"x509-certificate:hashes\.\S+?\s*=\s*'([^']*)'")
_YES, _NO = ("1", "t", "true"), ("0", "f", "false")
_PADDED = re.compile(r"\b(?:\d{3}\.){3}\d{3}\b")  # as DShield writes addresses: 203.000.113.009


class Entry(NamedTuple):
    """One row, or one item of JSON."""

    line: int
    cells: list[str]
    declared: bool = False  # a header or a key says that all the cells are indicators
    excluded: str = ""  # why the list itself says not to match it


def entries_of(texts: Sequence[str]) -> Iterator[Entry]:
    """Those of a list's files. Past a limit it raises InputError, without the list's name."""

    def count(*marks: str) -> int:
        return sum(text.count(mark) for text in texts for mark in marks)

    if count("\n", "\r") - count("\r\n") > MOST_ENTRIES:
        raise InputError(f"it holds more lines than the limit of {MOST_ENTRIES:,}")
    cells = count(",", ";", "|")
    for text in (text.replace("\ufeff", "") for text in texts):
        is_json = text.lstrip(" \t\r\n")[:1] in ("[", "{")
        if (cells := cells + (0 if is_json else text.count("\t"))) > _MOST_CELLS:
            raise InputError(f"it holds more cells than the limit of {_MOST_CELLS:,}")
        if is_json and (parsed := _parsed(text)) is not None:
            yield from _in_json(parsed, 1)
        else:
            yield from _in_lines(line[1] for line in _LINE.finditer(text))


def _parsed(text: str) -> object:
    """None if it is not JSON."""
    check_json_size(text, "it", most_values=_MOST_CELLS, most_parts=_MOST_CELLS)
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None


def _is_bare(text: str) -> bool:
    return bool(_BARE.fullmatch(text)) and not _PADDED.search(text)


def _plain(text: str) -> str:
    if len(text) > _LONGEST_LINE:
        raise InputError(f"a line or text is over the limit of {_LONGEST_LINE:,} characters")
    for fang, plain in _FANGS:
        text = fang.sub(plain, text)
    return _PADDED.sub(lambda ip: ".".join(str(int(n)) for n in ip[0].split(".")), text.lower())


def _in_lines(lines: Iterable[str]) -> Iterator[Entry]:
    header: list[str] = []
    separator, begun = ",", False
    for number, given in enumerate(lines, start=1):
        if not given:
            continue
        if not header and _is_bare(given):
            begun = True
            yield Entry(number, [given])  # most lines, at a tenth of the cost
            continue
        if given.lstrip().startswith("{") and (parsed := _parsed(given)) is not None:
            yield from _in_json(parsed, number)
            continue
        line = _plain(given).removeprefix("#fields\t")  # the header of a Zeek intelligence file
        commented = line.lstrip(' "').startswith(("#", "//", "; ")) or line.strip() == ";"
        line = line.lstrip("#; ") if commented else line
        cells = _cells(line if commented else re.split(r"\s#", line)[0])
        if (not begun or given.startswith("#fields")) and _is_header(cells):
            header, separator = cells, max("\t,;|", key=line.count)
        elif any(cells) and not commented:
            begun = True
            row = dict(zip(header, _fields(line, separator), strict=False)) if header else {}
            chosen = [cell for name in row if _holds(name) for cell in _cells(row[name])]
            if block := _netblock(cells, header):
                yield Entry(number, [block], True)
            else:
                # A comment may only look like a header, so a row without its columns is read whole.
                yield Entry(number, chosen or cells, bool(chosen), _exclusion(row))


def _in_json(value: object, line: int, wanted: bool = True, depth: int = 0) -> Iterator[Entry]:
    """Texts in bare arrays, and under keys such as a table's header would have."""
    if depth > _DEEPEST:
        raise InputError(f"its JSON is nested deeper than the limit of {_DEEPEST}")
    if isinstance(value, str) and wanted:
        yield Entry(line, [value] if _is_bare(value) else _cells(_plain(value)), True)
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(item, line, wanted, depth + 1)
    elif isinstance(value, dict):
        row = {key.lower(): item for key, item in value.items()}
        flat = {key: str(item).lower() for key, item in row.items() if isinstance(item, str | int)}
        texts = [text for key, text in flat.items() if _holds(key) and text]
        texts += _STIX_VALUE.findall(flat.get("pattern", ""))
        texts += _STIX_CERTIFICATE.findall(flat.get("pattern", ""))
        if texts:
            cells = [cell for text in texts for cell in _cells(_plain(text))]
            yield Entry(line, cells, True, _exclusion(flat))
        for key, item in row.items():
            if isinstance(item, list | dict) and not _NOT_INDICATORS.search(key):
                listing = _holds(key) or key in ("data", "list", "items", "results")
                yield from _in_json(item, line, listing, depth + 1)


def _exclusion(row: Mapping[str, str]) -> str:
    kind = next((row[name] for name in _TYPE_HEADINGS if name in row), "")
    is_other_type = (
        not _MISP_TYPES.fullmatch(kind) if "to_ids" in row else _OTHER_TYPES.search(kind)
    )
    if kind and is_other_type and not _FINGERPRINT_TYPES.search(kind):
        return WRONG_TYPE
    withdrawn = any(row.get(name) in _YES for name in ("meta.whitelist", "revoked", "deleted"))
    return NOT_FOR_DETECTION if withdrawn or row.get("to_ids") in _NO else ""


def _netblock(cells: list[str], header: list[str]) -> str | None:
    """A range in two columns, as DShield's: start, end, and the prefix length that confirms it."""
    if len(cells) > 1 and header and _is_range_header(header):
        return f"{cells[0]}-{cells[1]}"
    with suppress(ValueError, IndexError):
        if str((network := ip_network(f"{cells[0]}/{cells[2]}")).broadcast_address) == cells[1]:
            return str(network)
    return None


def _cells(line: str) -> list[str]:
    unquoted = re.sub(r'"[^"]*"', lambda quoted: _CELLS.sub(" ", quoted[0]), line)
    return [cell.strip(" \"'\u201c\u201d\u00a0") for cell in _CELLS.split(unquoted)]


def _fields(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        line = re.split(r"\s#", line)[0] if '"' not in line and separator != "\t" else line
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [field.strip() for field in fields]
    return []


def _holds(heading: str) -> bool:
    return bool(_HEADINGS.search(heading)) and not _NOT_INDICATORS.search(heading)


def _is_range_header(cells: list[str]) -> bool:
    return "start" in cells[0] and "end" in cells[1]


def _is_header(cells: list[str]) -> bool:
    if len(cells) < 2 or any(re.search(r"\d\.\d|://", cell) for cell in cells):
        return False
    named = any(map(_holds, cells)) and not re.fullmatch(r"[\w.-]+\.[a-z]+", cells[0])
    return named or _is_range_header(cells)
