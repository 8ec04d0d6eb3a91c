"""Rule files that people type: one rule a line, as `key=value key=value  # reason`."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.files.text import read_lines
from stoutflow.flows.times import parse_timestamp

# Room for a cloud provider's whole address list; anything larger is a log given by mistake.
LARGEST_FILE = 4_000_000
LONGEST_EXCERPT = 60

# Word processors and chat programs turn straight quotes into curly ones.
_DOUBLE, _SINGLE = '"\u201c\u201d\u201e', "'\u2018\u2019"
_WORD = rf"[^\s#=,{_DOUBLE}{_SINGLE}][^\s#=,]*"
_TERM = re.compile(
    rf"""(?:(?P<key>[\w-]+)\s*=\s*)?
    (?: [{_DOUBLE}](?P<double>.*?)[{_DOUBLE}]
      | [{_SINGLE}](?P<single>.*?)[{_SINGLE}]
      | (?P<words>{_WORD}(?:\s*,\s*{_WORD})*) )
    (?:\s+|$|(?=\#))""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class RuleLine:
    """One rule, with its values still as text."""

    where: str  # "file:line"
    text: str  # the rule as it is shown, without its reason
    fields: Mapping[str, str]
    reason: str

    def values[T](self, key: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        """The key's comma-separated values, if any. `parse` raises ValueError with the fix."""
        parsed = []
        for value in self.fields[key].split(",") if key in self.fields else ():
            try:
                parsed.append(parse(value.strip()))
            except ValueError as error:
                raise self.error(f"{_excerpt(value.strip())} {error}") from None
        return tuple(parsed)

    def moment(self, key: str, tz: str | None) -> datetime | None:
        try:
            return parse_timestamp(self.fields[key], tz) if key in self.fields else None
        except InputError:
            raise self.error(f"{key}= takes one time, such as 2024-05-17T09:30") from None

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def read_rules(path: Path, keys: Collection[str], *, bare: str | None = None) -> list[RuleLine]:
    """The file's rules. A value that starts a line without a key gets the key `bare`."""
    rules = []
    for number, line in enumerate(read_lines(path, LARGEST_FILE, "file of rules"), start=1):
        where = f"{path}:{number}"
        try:
            fields, comment = _split(line.strip(), keys, bare)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if fields:
            reason = fields.pop("reason", comment)
            text = " ".join(v if key == bare else f"{key}={v}" for key, v in fields.items())
            rules.append(RuleLine(where, text, fields, reason))
    return rules


def parse_domain(text: str) -> str:
    """A name that stands for itself and all below it."""
    name = text.lower().removeprefix("*").strip(".")
    if not re.fullmatch(r"([a-z0-9_-]+\.)*[a-z][a-z0-9-]*", name):
        raise ValueError("is not a domain name, such as example.com")
    return name


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """A parser of one of these lower-case names, in any case."""

    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"is not known; {_suggestion(text.lower(), names)}")
        return text.lower()

    return parse


def _split(line: str, keys: Collection[str], bare: str | None) -> tuple[dict[str, str], str]:
    """A line's fields and its comment."""
    fields: dict[str, str] = {}
    at = 0
    while at < len(line) and line[at] != "#":
        term = _TERM.match(line, at)
        if not term:
            raise ValueError(
                f"cannot read {_excerpt(line[at:])}: write key=value, and close every quote"
            )
        value = term["double"] or term["single"] or term["words"] or ""
        key = term["key"].lower() if term["key"] else None if fields else bare
        if key is None:
            raise ValueError(
                f"{_excerpt(value)} has no key: write key=value, and put a reason after a #"
            )
        if key not in (*keys, "reason") and (term["key"] or key != bare):
            raise ValueError(f"unknown key {_excerpt(key)}; {_suggestion(key, (*keys, 'reason'))}")
        if key in fields:
            raise ValueError(f"{key} is given twice: write {key}=A,B or use two lines")
        fields[key] = value
        at = term.end()
    if fields.keys() == {"reason"}:
        raise ValueError("a reason without a rule: put it on its rule's line")
    return fields, line[at:].lstrip("#").strip()


def _suggestion(word: str, names: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:LONGEST_EXCERPT], list(names), n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(names)}"


def _excerpt(text: str) -> str:
    """Quoted, short and free of control characters, to stand in a message."""
    return repr(text if len(text) <= LONGEST_EXCERPT else text[:LONGEST_EXCERPT] + "...")
