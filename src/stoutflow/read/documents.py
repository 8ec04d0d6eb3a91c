"""Splits JSON arrays, indented JSON and Windows event XML into one record per line."""

import re

import polars as pl

from stoutflow.errors import InputError

MAX_RECORD_BYTES = 16 << 20  # Azure puts one minute of an interface's flows in one object
MAX_DEPTH = 12
MAX_MALFORMED = 100  # each one requires another pass over the remaining text
DOCUMENT_HEAD_BYTES = 4096  # prefix length that suffices to detect a document
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# Keys of the record list in Azure, Elasticsearch, CloudWatch, Splunk and other exports.
_LIST_KEYS = "records|hits|events|logEvents|results|entries|value"


def build_object_pattern(depth: int = MAX_DEPTH) -> str:
    """Return a regex for a JSON object. Bounded `depth` allows one pass without recursion."""
    inner = f"|{build_object_pattern(depth - 1)}" if depth > 1 else ""
    return rf'\{{(?:[^{{}}"]|{_STRING}{inner})*\}}'


def _find_record_list_key(head: str) -> str | None:
    """Return the key of the record list, if the first object is only a wrapper around it."""
    value = rf"{_STRING}|[\w.+-]+|\[[^\[\]{{}}]*\]|{build_object_pattern(2)}"
    members = rf'(?:"[\w@$.-]*"\s*:\s*(?:{value})\s*,\s*)*'
    list_start = r'"\s*:\s*\[\s*\{'
    if indented := re.match(rf'\s*\{{[ \t\r]*\n\s*"(\w+){list_start}', head):
        return indented[1]
    pattern = rf'\s*\{{\s*{members}(?:"hits"\s*:\s*\{{\s*{members})?"({_LIST_KEYS}){list_start}'
    return match[1] if (match := re.match(pattern, head)) else None


class DocumentSplitter:
    """Incremental splitter that returns each record as one line, with its first line number."""

    def __init__(self, record: str, gap: str, start: str, terminator: str = "") -> None:
        """`record` matches a record with its preceding `gap`; it is empty for Windows events."""
        self._record_pattern = record and f"{record}|(?s:.+)"
        self._gap_pattern, self._start_pattern = f"^{gap}", re.compile(start)
        self._terminator = terminator
        self._buffer, self._line, self._malformed_count = "", 1, 0

    @classmethod
    def of(cls, head: str) -> DocumentSplitter | None:
        """Return a splitter for the text that starts with `head`; None if it is line-delimited."""
        if re.match(r"\s*<(\?xml|!--|Events?[\s>])", head) and "<EventID" in head:
            return cls("", r"\s*", r"<Event[\s>]")
        key = _find_record_list_key(head)
        multiline = re.match(r"[^{]*?(?:\A|\n)\s*(?:(\[)\s*\{|\{[ \t]*\r?\n)", head)
        if not (key or multiline):
            return None
        members = rf'(?:[^{{}}"]|{_STRING}|{build_object_pattern(2)})*?'
        gap = rf'(?:[^{{]|\{{{members}"{key}"\s*:)*' if key else "[^{]*"
        start = re.search(rf'"{key}"\s*:\s*\[', head) if key else None
        first = re.search(r'(\n[ \t]*\{)|\{\s*"[^"]*"', head[start.end() if start else 0 :])
        start_pattern = re.escape(first.group() if first else "{")
        terminator = "]" if key or (multiline and multiline[1]) else ""
        return cls(gap + build_object_pattern(), gap, start_pattern, terminator)

    def lines(self, text: str, name: str, *, last: bool = False) -> pl.DataFrame:
        """Append `text`, and return the `line` and `text` of the records that it completes."""
        chunks, self._buffer = [pl.Series(dtype=pl.String)], self._buffer + text
        while self._buffer:
            texts = pl.Series([self._buffer + "\n"]).str
            if self._record_pattern:
                matches = texts.extract_all(self._record_pattern).explode()
            else:
                matches = texts.split("</Event>", inclusive=True).explode()
            chunks.append(matches[:-1])
            self._buffer = matches[-1][:-1]  # remove the appended line feed
            if not last and len(self._buffer) <= MAX_RECORD_BYTES:
                break
            if not (malformed := self._pop_malformed_record(name)):
                break
            chunks.append(pl.Series([malformed]))
        records = pl.concat(chunks)
        body = records.str.replace(self._gap_pattern, "")
        end_lines = _count_line_breaks(records).cum_sum() + self._line
        self._line = end_lines[-1] if len(end_lines) else self._line
        flat = body.str.replace_all("\n", " ", literal=True)
        start_lines = end_lines - _count_line_breaks(body)
        return pl.DataFrame({"line": start_lines, "text": flat}).filter(flat != "")

    def unfinished(self) -> int | None:
        """At the end of input, return the last line number if the document is truncated."""
        tail = self._buffer
        in_record = self._start_pattern.search(tail) or '{"' in tail.replace(" ", "")
        if in_record or self._terminator not in tail:
            return self._line + tail.rstrip().count("\n")
        return None

    def _pop_malformed_record(self, name: str) -> str:
        """Remove and return the buffered text before the start of the next record."""
        first = self._start_pattern.search(self._buffer)
        offset = first.end() if first and "{" not in self._buffer[: first.start()] else 1
        following = self._start_pattern.search(self._buffer, offset)
        self._malformed_count += bool(following)
        if self._malformed_count > MAX_MALFORMED:
            raise InputError(f"{name}: more broken records than the limit of {MAX_MALFORMED}")
        if not following:
            if len(self._buffer) > MAX_RECORD_BYTES:
                limit = f"{MAX_RECORD_BYTES >> 20} MB"
                raise InputError(f"{name}:{self._line}: a record does not end within {limit}")
            return ""
        malformed = self._buffer[: following.start()]
        self._buffer = self._buffer[following.start() :]
        return malformed


def _count_line_breaks(texts: pl.Series) -> pl.Series:
    return texts.str.count_matches("\n", literal=True).cast(pl.Int64)
